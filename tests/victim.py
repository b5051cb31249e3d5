"""Runs a command in a process of its own, which meets a real fault just before a chosen change to the disk.

`python -m tests.victim FAULT PATTERN N MODULE ARGUMENT...` calls that module's `main`. A change is described as
`open PATH`, `os.rename FROM TO`, `os.remove PATH`, `os.mkdir PATH` or `os.rmdir PATH`; the Nth match is struck.
"""

import io
import os
import re
import resource
import signal
import sys
from contextlib import redirect_stderr, redirect_stdout
from importlib import import_module

ROOM = {"tear": 100, "full": 100, "filling": 10_000}
"""The bytes of each file that still fit. `tear` is a kill when they are used up; `filling` outlasts a write buffer."""
STATUS = {"kill": -9, "tear": -9, "full": 2, "filling": 2, "interrupt": 130}
"""How our commands must end."""


def _kill(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def _strike(fault):
    if fault == "kill":
        _kill()
    elif fault == "interrupt":
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job inherits it ignored.
        signal.raise_signal(signal.SIGINT)
    else:
        signal.signal(signal.SIGXFSZ, _kill if fault == "tear" else signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (ROOM[fault], ROOM[fault]))


def main(fault, pattern, nth, module, *arguments):
    command, left = import_module(module).main, int(nth)

    def watch(event, details):
        nonlocal left
        writes = event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR)
        if writes or event in ("os.rename", "os.remove", "os.mkdir", "os.rmdir"):
            paths = details[: 2 if event == "os.rename" else 1]
            if re.search(pattern, " ".join(map(str, (event, *paths)))) and (left := left - 1) == 0:
                _strike(fault)

    sys.dont_write_bytecode = True
    sys.addaudithook(watch)
    return command(list(arguments))


def forked(pipe, *arguments):
    """Sends what it printed, since the file that would capture it lies on the full disk."""
    with redirect_stdout(text := io.StringIO()), redirect_stderr(text):
        status = main(*arguments)
    pipe.send(text.getvalue()[-4000:])
    sys.exit(status)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
