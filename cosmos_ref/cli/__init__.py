"""The `cosmos-ref` command. It exits with 0 on success, 1 if a sample or check failed, and 2 for bad flags or input."""

import logging
import sys
from collections.abc import Sequence

from pydantic import ValidationError

from regression import CheckpointError
from regression.cli import parser_for

from ..errors import InputError, explain
from . import commands


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = parser_for(commands, "cosmos-ref", "A reference implementation of Cosmos3 inference.", arguments)
    options = parser.parse_args(arguments)
    log, console = logging.getLogger("cosmos_ref"), logging.StreamHandler()
    console.setLevel(logging.INFO)
    log.addHandler(console)
    try:
        return options.run(options)
    except (InputError, CheckpointError, ValidationError, OSError) as error:
        print(f"cosmos-ref: {explain(error) if isinstance(error, ValidationError) else error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    finally:
        log.removeHandler(console)
