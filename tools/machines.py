"""Other interpreters to run the goldens with: another torch, and Arm under qemu. Each is installed once, in .nox/."""

import shutil
import subprocess
import sys
import tomllib
from collections.abc import Callable
from pathlib import Path

from tests.support import ROOT

HOME = ROOT / ".nox/portability"
OLDEST_TORCH = "2.10.0"
ARM_TORCH, ARM_TORCHVISION = "2.10.0", "0.25.0"  # The last Arm wheel that comes without 3 GB of CUDA libraries.
ARM_PLATFORMS = ("manylinux_2_34_aarch64", "manylinux_2_28_aarch64", "manylinux_2_27_aarch64", "manylinux2014_aarch64")
Command = list[str | Path]
"""A command line that starts a Python interpreter."""


class Unavailable(Exception):
    """This host cannot provide the machine."""


def need(*programs: str) -> None:
    """Raise `Unavailable` unless every program is on the PATH."""
    for program in programs:
        if not shutil.which(program):
            raise Unavailable(f"needs {program}")


def _call(*command: str | Path) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{' '.join(map(str, command))} failed:\n{done.stderr[-2000:]}")
    return done.stdout


def _requirements() -> list[str]:
    """Return the packages that the golden cases import, except torch and those that would pull it in."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    listed = [*project["dependencies"], *extras["media"], *extras["cosmos"], "hypothesis"]
    return [name for name in listed if not name.startswith(("torch", "accelerate", project["name"]))]


def _once(name: str, install: Callable[[Path], None]) -> Path:
    """Return the folder of an installation. `install` fills it, unless an earlier call has finished doing so."""
    folder = HOME / name
    if not (folder / "installed").exists():
        print(f"installing {folder}", file=sys.stderr)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        install(folder)
        (folder / "installed").touch()
    return folder


def oldest_torch() -> Command:
    """Return the Python of a virtual environment that has the oldest supported torch."""

    def install(folder: Path) -> None:
        _call(sys.executable, "-m", "venv", folder)
        with_torch = ("torchvision", "accelerate")
        _call(folder / "bin/python", "-m", "pip", "install", f"torch=={OLDEST_TORCH}", *with_torch, *_requirements())

    return [_once(f"torch-{OLDEST_TORCH}", install) / "bin/python"]


def haswell() -> Command:
    """Return this Python on an emulated Haswell processor, which has AVX2 but not AVX-512."""
    need("qemu-x86_64")
    return ["qemu-x86_64", "-cpu", "Haswell", sys.executable]


def arm() -> Command:
    """Return Debian's arm64 Python under qemu. It is unpacked into a folder, so it needs no root access."""
    need("qemu-aarch64", "apt-get", "dpkg")

    def install(folder: Path) -> None:
        # apt gets its own state and cache, which leaves the host's packages alone.
        apt, system = folder / "apt", folder / "system"
        for part in ("lists/partial", "archives/partial"):
            (apt / part).mkdir(parents=True)
        (apt / "status").touch()
        settings = (
            "APT::Architecture=arm64",
            "APT::Architectures=arm64",
            "Debug::NoLocking=1",
            "APT::Sandbox::User=root",
        )
        places = (f"Dir::State={apt}", f"Dir::Cache={apt}", f"Dir::State::status={apt / 'status'}")
        options = [f"-o{option}" for option in (*settings, *places)]
        _call("apt-get", *options, "update")
        download = ("install", "-y", "--download-only", "--no-install-recommends")
        _call("apt-get", *options, *download, "python3", "libstdc++6")
        for package in (apt / "archives").glob("*.deb"):
            _call("dpkg", "-x", package, system)
        if not (system / "lib").exists():
            (system / "lib").symlink_to("usr/lib")
        version = (system / "usr/bin/python3").resolve().name.removeprefix("python")
        site = str(folder / "site")
        pip = [sys.executable, "-m", "pip", "install", "--target", site, "--only-binary=:all:", "--upgrade"]
        pip += [f"--python-version={version}", *(f"--platform={name}" for name in ARM_PLATFORMS)]
        # pip evaluates torch's environment markers for the host, and would ask for x86 CUDA libraries.
        _call(*pip, "--no-deps", f"torch=={ARM_TORCH}", f"torchvision=={ARM_TORCHVISION}", "accelerate")
        _call(*pip, "fsspec", "networkx", "psutil", "sympy", *_requirements())

    folder = _once(f"arm-{ARM_TORCH}", install)
    system, site = folder / "system", folder / "site"
    return ["qemu-aarch64", "-cpu", "neoverse-n1", "-L", system, "-E", f"PYTHONPATH={site}", system / "usr/bin/python3"]
