"""`cosmos-ref memory`."""

import argparse
import json
from dataclasses import asdict

from ...errors import InputError
from .infer import add_input_flags, read_input

HELP = "run samples, and show the bytes that each module holds and the weights that were never read"
_DEFAULT_SAMPLE = {"model_mode": "reasoner", "prompt": "What is a robot?", "max_new_tokens": 4}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-i FILE [FILE ...] | --prompt TEXT] [flags]"
    parser.epilog = "With no sample, it asks the reasoner one short question. No output is written."
    parser.add_argument(
        "--levels", type=int, default=2, choices=range(1, 10), metavar="N", help="how deep to list modules"
    )
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    parser.add_argument("--fail-on-unused", action="store_true", help="exit with 1 if any weight is never read")
    add_input_flags(parser)


def run(options: argparse.Namespace) -> int:
    if not (options.input_files or vars(options).keys() & {"prompt", "vision_path"}):
        options = argparse.Namespace(**_DEFAULT_SAMPLE | vars(options))
    settings, samples, _ = read_input(options)
    from regression.residency import memory_in_use, residency

    from ...api import load
    from ...guardrails import Blocked

    before = memory_in_use()
    engine = load(settings, samples)
    if not (batches := engine.plan.batches()):
        raise InputError("there is no sample to run")
    try:
        with residency(engine.resident, since=before) as report:
            for batch in batches:
                engine.run_batch([job.sample for job in batch])
    except (Blocked, FloatingPointError) as error:
        print(f"FAILED: a sample did not finish: {error}")
        return 1
    if options.json:
        devices = {name: asdict(x) | {"remainder": x.remainder} for name, x in report.devices.items()}
        figures = {"modules": report.modules(options.levels), "total": report.total, "unused": report.unused}
        print(json.dumps({"format": 1, **figures, "devices": devices}, indent=2))
    else:
        print(report.text(options.levels))
    return 1 if options.fail_on_unused and not report.ok else 0
