import os
import sys
from importlib.util import find_spec
from pathlib import Path


def main() -> int:
    """Run `cosmos-ref`. The command is installed even without the [cosmos] extra, so check for its packages first."""
    if missing := [name for name in ("pydantic", "transformers", "diffusers") if find_spec(name) is None]:
        print(f"cosmos-ref: {missing[0]} is missing; install this project with its [cosmos] extra", file=sys.stderr)
        return 2
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        # Huge pages give large tensors fewer page faults. torch reads this variable only once, so set it early.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    from . import cli

    return cli.main()


if __name__ == "__main__":
    raise SystemExit(main())
