import os
import sys
from importlib.util import find_spec
from pathlib import Path


def main() -> int:
    """The command's entry point. It is installed with `regression`, which needs fewer packages."""
    if missing := [name for name in ("pydantic", "transformers", "diffusers") if find_spec(name) is None]:
        print(f"cosmos-ref: {missing[0]} is missing; install this project with its [cosmos] extra", file=sys.stderr)
        return 2
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch reads it once. Large tensors then fault less.
    from . import cli

    return cli.main()


if __name__ == "__main__":
    raise SystemExit(main())
