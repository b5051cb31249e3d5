"""Collects what happens in one test into records."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from ..environment import Environment
from ..golden import call_trace
from ..golden.module_hooks import module_calls
from ..golden.record import Digested, Record, digests, summarize
from ..portable import VERSION, watch
from ..trace import Trace, tracing
from ..values import preview

MAX_SAMPLED_STAGES = 48


class Recorder:
    """Accumulates a test's seed, inputs, stages and module calls."""

    def __init__(self, trace: Trace) -> None:
        self.seed: int | None = None
        self.inputs: dict[str, str] = {}
        self.memory: dict[str, int] = {}
        self.keys: dict[str, str] = {}
        self.shown: dict[str, Any] = {}
        self.media: dict[str, str] = {}
        self.log = call_trace.CallLog()
        self._trace, self._used_portable = trace, watch()
        self._samples: dict[str, str] = {}
        trace.on_stage = self._on_stage

    def _on_stage(self, name: str, value: Any) -> None:
        self.log.close(name)
        if len(self._samples) < MAX_SAMPLED_STAGES:
            numbers = preview.sample(value, preview.STAGE_VALUES)
            if len(numbers):
                self._samples[name] = preview.pack(numbers)

    def record(self, outputs: Mapping[str, Any], environment: Environment) -> Record:
        """Return the record of these outputs and of all that the test has done so far."""
        modules, lines = call_trace.encode(self.log.calls)
        return Record(
            portable=VERSION if self._used_portable() else None,
            seed=self.seed,
            inputs=dict(self.inputs),
            stages=dict(self._trace.stages),
            outputs=digests(outputs),
            previews={name: summarize(output) for name, output in outputs.items()},
            environment=environment,
            memory=dict(self.memory),
            modules=modules,
            calls=lines,
            samples=dict(self._samples),
            sketches=preview.sketches(self.shown | {k: x for k, x in outputs.items() if not isinstance(x, Digested)}),
            media=dict(self.media),
        )


@contextmanager
def recording(trace_modules: bool) -> Iterator[Recorder]:
    """Yield a recorder of the block's stages and, with `trace_modules`, of its module calls."""
    with ExitStack() as stack:
        recorder = Recorder(stack.enter_context(tracing()))
        if trace_modules:
            stack.enter_context(module_calls(recorder.log.add))
        yield recorder
