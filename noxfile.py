"""The project's tasks. Arguments after `--` are passed on. All share one environment, so torch is installed once."""

import hashlib
import os
import shutil
import sys
from pathlib import Path

import nox

nox.options.sessions = ["lint", "regression", "tests"]
nox.options.default_venv_backend = "none"

ROOT = Path(__file__).parent
ENVIRONMENT = ROOT / ".nox" / "shared"
PYTHON = str(ENVIRONMENT / ("Scripts" if os.name == "nt" else "bin") / "python")
INSTALLS = (
    ("--editable", ".[cosmos,dev]"),
    ("--no-deps", "retinaface-pytorch==0.0.7"),  # Its network needs none of the 41 packages that it declares.
)
INSTALLED_FROM = ("pyproject.toml", "regression/plugin/entry.py")  # Even an editable install copies the second.
# Prints "cuda", or else torch's own reason, such as a driver that is too old or a GPU that it has no kernels for.
CUDA_PROBE = """
import torch
try:
    torch.ones(1, device="cuda").add(1).item()
    print("cuda")
except Exception as error:
    print(error)
"""


def _python(session: nox.Session, *arguments: str, silent: bool = False) -> str:
    """Run the shared environment's Python, after installing whatever has changed."""
    sources = [(ROOT / name).read_bytes() for name in INSTALLED_FROM]
    wanted = hashlib.sha256(repr((sources, INSTALLS, ROOT)).encode()).hexdigest()
    stamp = ENVIRONMENT / "installed"
    if not stamp.exists() or stamp.read_text() != wanted:
        session.run(sys.executable, "-m", "venv", str(ENVIRONMENT))
        for install in INSTALLS:
            session.run(PYTHON, "-m", "pip", "install", *install, silent=True)
        stamp.write_text(wanted)
    return str(session.run(PYTHON, *arguments, silent=silent))


def _pytest(session: nox.Session, default: str, *options: str) -> None:
    """Run `default`, unless the extra arguments name tests. In a worker, even a test that exits with 0 fails."""
    workers = ("-n", "auto", "--maxprocesses", "4", "--dist", "worksteal")
    _python(session, "-m", "pytest", "-o", f"testpaths={default}", *workers, *options, *session.posargs)


@nox.session
def tests(session: nox.Session) -> None:
    """Every test but the gate. `-- --download` adds those that need real models."""
    _pytest(session, "tests/distributed tests/regression tests/cosmos_ref tests/repository tests/parity tests/models")


@nox.session
def lint(session: nox.Session) -> None:
    """ruff on all code, mypy on the source, and zizmor and actionlint on the workflows."""
    _python(session, "-m", "ruff", "check", *session.posargs)
    _python(session, "-m", "ruff", "format", "--check")
    _python(session, "-m", "mypy")
    session.run(str(Path(PYTHON).with_name("zizmor")), "--offline", "--quiet", ".github")
    if shutil.which("actionlint"):
        session.run("actionlint")
    else:
        session.warn("NOT RUN: actionlint is not on PATH")


@nox.session
def regression(session: nox.Session) -> None:
    """The gate, on CPU. `-- --snapshot-update` records goldens."""
    _pytest(session, "tests/gate")


@nox.session
def gpu_regression(session: nox.Session) -> None:
    """The gate on CUDA, with the GPU-only cases. Without CUDA it runs on CPU and ends skipped; in CI, failed."""
    answer = _python(session, "-c", CUDA_PROBE, silent=True).strip()
    has_cuda = "cuda" in answer.splitlines()
    _pytest(session, "tests/gate", "--device", "cuda" if has_cuda else "cpu")
    if not has_cuda:
        stop = session.error if os.environ.get("CI", "").lower() in ("true", "1") else session.skip
        stop(f"the cases passed on CPU, but none ran on a GPU, since torch cannot use CUDA: {answer}")


@nox.session
def compare(session: nox.Session) -> None:
    """Base against head on this machine, as a table for a PR: `-- --base main`."""
    _python(session, "-m", "regression", "compare", *session.posargs)


@nox.session
def faults(session: nox.Session) -> None:
    """Plant faults and harmless changes, and count what the gate makes of them."""
    _python(session, "-m", "tools.faults", *session.posargs)


@nox.session
def mutants(session: nox.Session) -> None:
    """Draw 100 mutants at random, and count those that the gate and the tests catch: `-- --seed N`."""
    _python(session, "-m", "pip", "install", "cosmic-ray>=8.4", silent=True)  # Nothing else needs it.
    _python(session, "-m", "tools.mutants", *session.posargs)


@nox.session
def portability(session: nox.Session) -> None:
    """The portable goldens on other instruction sets, thread counts, emulated CPUs and torch versions."""
    _python(session, "-m", "tools.portability", *session.posargs)


@nox.session
def bench(session: nox.Session) -> None:
    """Speed and memory at Edge size, beside diffusers and transformers. `-- --help` lists the sections."""
    _python(session, "-m", "benchmarks", *session.posargs)


@nox.session
def bench_portable(session: nox.Session) -> None:
    """The time that portable arithmetic takes against stock float32."""
    _python(session, "-m", "benchmarks.portable_speed", *session.posargs)


@nox.session
def bench_memory(session: nox.Session) -> None:
    """The memory that portable arithmetic takes on long sequences, on video and at Edge size."""
    _python(session, "-m", "benchmarks.portable_memory", *session.posargs)
