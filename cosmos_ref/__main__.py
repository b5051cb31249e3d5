import sys
from importlib.util import find_spec


def main() -> int:
    """The command's entry point. It is installed with `regression`, which needs fewer packages."""
    if missing := [name for name in ("pydantic", "transformers", "diffusers") if find_spec(name) is None]:
        print(f"cosmos-ref: {missing[0]} is missing; install this project with its [cosmos] extra", file=sys.stderr)
        return 2
    from . import cli

    return cli.main()


if __name__ == "__main__":
    raise SystemExit(main())
