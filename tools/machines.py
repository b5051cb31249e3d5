"""Other interpreters to run the goldens with: another torch, and Arm under qemu. Each is installed once, in .nox/."""

import shutil
import subprocess
import sys
import tomllib

from tests.support import ROOT

HOME = ROOT / ".nox/portability"
OLDEST_TORCH = "2.10.0"
ARM_TORCH, ARM_TORCHVISION = "2.10.0", "0.25.0"  # The last Arm wheel that comes without 3 GB of CUDA libraries.
ARM_PLATFORMS = ("manylinux_2_34_aarch64", "manylinux_2_28_aarch64", "manylinux_2_27_aarch64", "manylinux2014_aarch64")


class Unavailable(Exception):
    """This host cannot provide the machine."""


def need(*programs):
    for program in programs:
        if not shutil.which(program):
            raise Unavailable(f"needs {program}")


def _call(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{' '.join(map(str, command))} failed:\n{done.stderr[-2000:]}")
    return done.stdout


def _requirements():
    """Everything that the golden cases import, but for torch and the packages that would pull it in."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    listed = [*project["dependencies"], *extras["media"], *extras["cosmos"], "hypothesis"]
    return [name for name in listed if not name.startswith(("torch", "accelerate", project["name"]))]


def _once(name, install):
    folder = HOME / name
    if not (folder / "installed").exists():
        print(f"installing {folder}", file=sys.stderr)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        install(folder)
        (folder / "installed").touch()
    return folder


def oldest_torch():
    def install(folder):
        _call(sys.executable, "-m", "venv", folder)
        with_torch = ("torchvision", "accelerate")
        _call(folder / "bin/python", "-m", "pip", "install", f"torch=={OLDEST_TORCH}", *with_torch, *_requirements())

    return [_once(f"torch-{OLDEST_TORCH}", install) / "bin/python"]


def haswell():
    need("qemu-x86_64")
    return ["qemu-x86_64", "-cpu", "Haswell", sys.executable]


def arm():
    """Debian's arm64 Python, unpacked into a folder. It needs no root and leaves the host's packages alone."""
    need("qemu-aarch64", "apt-get", "dpkg")

    def install(folder):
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
        _call(
            "apt-get", *options, "install", "-y", "--download-only", "--no-install-recommends", "python3", "libstdc++6"
        )
        for package in (apt / "archives").glob("*.deb"):
            _call("dpkg", "-x", package, system)
        if not (system / "lib").exists():
            (system / "lib").symlink_to("usr/lib")
        version = (system / "usr/bin/python3").resolve().name.removeprefix("python")
        pip = [sys.executable, "-m", "pip", "install", "--target", folder / "site", "--only-binary=:all:", "--upgrade"]
        pip += [f"--python-version={version}", *(f"--platform={name}" for name in ARM_PLATFORMS)]
        # pip judges torch's requirements by the host, and would ask for x86 CUDA libraries.
        _call(*pip, "--no-deps", f"torch=={ARM_TORCH}", f"torchvision=={ARM_TORCHVISION}", "accelerate")
        _call(*pip, "fsspec", "networkx", "psutil", "sympy", *_requirements())

    folder = _once(f"arm-{ARM_TORCH}", install)
    emulator = ["qemu-aarch64", "-cpu", "neoverse-n1", "-L", folder / "system", "-E", f"PYTHONPATH={folder / 'site'}"]
    return [*emulator, folder / "system/usr/bin/python3"]
