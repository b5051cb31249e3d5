"""The errors that users are meant to see."""

from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import ValidationError


class InputError(ValueError):
    """Bad flags, samples or checkpoint. The command line prints it and exits with 2."""


class PrunedError(RuntimeError):
    """A part that was left out of the model was used."""


@contextmanager
def configuring(what: str) -> Iterator[None]:
    """Turn an error in the block into an `InputError` that blames the checkpoint's config for `what`.

    Wrap a library's constructor in this, since it may raise anything when given a config that does not suit it.
    """
    try:
        yield
    except ImportError:
        raise
    except Exception as error:
        raise InputError(f"the checkpoint's config for {what} is not valid: {type(error).__name__}: {error}") from None


def explain(error: ValidationError) -> str:
    """Return a pydantic error as one line that names each field and what is wrong with it."""
    problems = ((".".join(map(str, e["loc"])), e["msg"].removeprefix("Value error, ")) for e in error.errors())
    return "; ".join(f"{field}: {message}" if field else message for field, message in problems)
