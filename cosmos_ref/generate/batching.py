"""Runs several samples in step. Each is a generator that yields what it needs, and keeps its own settings."""

from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeVar

Ask = TypeVar("Ask")
Answer = TypeVar("Answer")
Outcome = TypeVar("Outcome")


def together(
    jobs: Sequence[Generator[Ask, Answer, Outcome]], serve: Callable[[list[Ask]], Sequence[Answer]]
) -> list[Outcome]:
    """Each round, `serve` answers all the jobs that have not finished."""
    outcomes: dict[int, Outcome] = {}
    answers: dict[int, Any] = dict.fromkeys(range(len(jobs)))
    while answers:
        asks = {}
        for index, answer in answers.items():
            try:
                asks[index] = jobs[index].send(answer)
            except StopIteration as end:
                outcomes[index] = end.value
        answers = dict(zip(asks, serve([*asks.values()]), strict=True)) if asks else {}
    return [outcomes[index] for index in range(len(jobs))]
