"""Runs several samples in lockstep, so that they share each forward.

Each sample is a generator that yields a request for a forward and is sent the response. Its settings and its state stay
inside that generator.
"""

from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeVar

Request = TypeVar("Request")
Response = TypeVar("Response")
Outcome = TypeVar("Outcome")


def run_batched(
    jobs: Sequence[Generator[Request, Response, Outcome]],
    serve: Callable[[list[Request]], Sequence[Response]],
    started: Callable[[], object] = lambda: None,
) -> list[Outcome]:
    """Run the `jobs` to their ends, and return what each one returns.

    In each round, one call of `serve` answers the requests of all unfinished jobs. `started` is called once, when every
    job has run up to its first request.
    """
    outcomes: dict[int, Outcome] = {}

    def resume(responses: dict[int, Any]) -> dict[int, Request]:
        requests = {}
        for index, response in responses.items():
            try:
                requests[index] = jobs[index].send(response)
            except StopIteration as end:
                outcomes[index] = end.value
        return requests

    requests = resume(dict.fromkeys(range(len(jobs))))  # Sending None starts a generator.
    started()
    while requests:
        requests = resume(dict(zip(requests, serve(list(requests.values())), strict=True)))
    return [outcomes[index] for index in range(len(jobs))]
