"""Starts pytest in another process, for rechecks, `regress compare` and `regress gate`."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from .probe import VARIABLE, Probe

_NOT_INHERITED = ("PYTEST_XDIST_", "PYTEST_CURRENT_TEST", "PYTHONHASHSEED")
_LOG_TAIL = 3000


@dataclass(frozen=True)
class Finished:
    status: int
    log: str
    """The end of what pytest printed, if that was captured."""


def run_pytest(
    arguments: Sequence[str],
    *,
    cwd: Path | None = None,
    variables: Mapping[str, str] | None = None,
    probe: Probe | None = None,
    driver: Path | None = None,
) -> Finished:
    """Run pytest with these arguments and environment variables, by default this process's own.

    With a `probe`, the run reports its results there and prints to a log beside them, and hash seeds are drawn afresh.
    A `driver` is a script to run in place of pytest. It and all that it starts end when this process does.
    """
    command = [sys.executable, *(("-P", str(driver)) if driver else ("-m", "pytest")), *arguments]
    if probe is None:
        return Finished(subprocess.run(command, cwd=cwd, env=variables).returncode, "")
    request, log = (Path(probe.results).with_name(name) for name in ("probe.json", "pytest.log"))
    request.write_text(json.dumps(asdict(probe)), encoding="utf-8")
    inherited = {name: x for name, x in (variables or os.environ).items() if not name.startswith(_NOT_INHERITED)}
    with (
        log.open("wb") as output,
        subprocess.Popen(
            command,
            cwd=cwd,
            env=inherited | {VARIABLE: str(request)},
            stdin=subprocess.PIPE if driver else subprocess.DEVNULL,  # A driver ends itself when this pipe closes.
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=bool(driver),
        ) as process,
    ):
        try:
            status = process.wait()
        finally:
            process.kill()
            if driver:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
    return Finished(status, log.read_text(encoding="utf-8", errors="replace")[-_LOG_TAIL:])
