"""Runs several samples in step. Each is a generator that yields what it needs, and keeps its own settings."""

from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeVar

Ask = TypeVar("Ask")
Answer = TypeVar("Answer")
Outcome = TypeVar("Outcome")


def run_batched(
    jobs: Sequence[Generator[Ask, Answer, Outcome]],
    serve: Callable[[list[Ask]], Sequence[Answer]],
    started: Callable[[], object] = lambda: None,
) -> list[Outcome]:
    """Each round, `serve` answers all the jobs that have not finished. `started` is called before the first."""
    outcomes: dict[int, Outcome] = {}

    def resume(answers: dict[int, Any]) -> dict[int, Ask]:
        asks = {}
        for index, answer in answers.items():
            try:
                asks[index] = jobs[index].send(answer)
            except StopIteration as end:
                outcomes[index] = end.value
        return asks

    asks = resume(dict.fromkeys(range(len(jobs))))
    started()
    while asks:
        asks = resume(dict(zip(asks, serve([*asks.values()]), strict=True)))
    return [outcomes[index] for index in range(len(jobs))]
