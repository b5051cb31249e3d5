"""How the time of `regression` grows with its input. Commands run in a fresh process, so their start-up counts.

A function of `n` and `folder` builds an input of size `n` there and, unless it says otherwise, returns seconds.
"""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import save_file

from regression import check_keys, digest
from regression.compare.trees import git
from regression.golden import pending
from regression.golden.record import Record
from tests.support import save_dcp

from .measuring import Work, command, timed

OPTIONS = "[pytest]\naddopts = -q -p syrupy -p regression.plugin -p no:cacheprovider\n"
CASES = """
import pytest, torch

@pytest.mark.parametrize("i", range({n}))
def test_case(golden, i):
    assert torch.arange(8.0) + i == golden
"""
NAMED = """
import torch

def test_case(golden):
    for i in range({n}):
        assert torch.arange(8.0) + i == golden(f"part{{i}}")
"""
STAGES = """
import os, torch
from regression import stage

class Stack(torch.nn.Sequential):
    def forward(self, x):
        for i, layer in enumerate(self):
            stage(f"layer {{i}}", x := layer(x))
        return x

def test_case(golden):
    last = 1 if "CHANGED" in os.environ else 0
    model = Stack(*(torch.nn.ConstantPad1d((1, -1), float(i)) for i in [*range({n}), last]))
    assert model(torch.arange(8.0)) == golden
"""


def names(n: int, stack: str = "layers", part: str = "{}_proj") -> list[str]:
    """Return `n` state-dict keys, four to a layer."""
    return [f"{stack}.{i // 4}.{part.format('qkvo'[i % 4])}.weight" for i in range(n)]


def save(path: Path, keys: Iterable[str], shift: int = 0) -> Path:
    """Write a safetensors file with a small tensor for each key, and return its path. `shift` changes every value."""
    save_file({key: np.arange(4, dtype="f4") + i + shift for i, key in enumerate(keys)}, path)
    return path


def on_meta(keys: Iterable[str]) -> dict[str, torch.Tensor]:
    """Return a state dict of meta tensors that fits what `save` writes."""
    return {key: torch.empty(4, device="meta") for key in keys}


def keys_command(n: int, folder: Path) -> float:
    return command(folder, "regression", "keys", *(save(folder / f"{x}.safetensors", names(n)) for x in "ab"))


def keys_call(state: dict[str, torch.Tensor], checkpoint: Path, ok: bool) -> float:
    """Time `check_keys` and the wording of its report, which must pass if `ok` and fail otherwise."""
    seconds, text = timed(lambda: str(check_keys(state, checkpoint)))
    assert text.startswith("ok" if ok else "FAILED")
    return seconds


def keys_of_dcp(n: int, folder: Path) -> float:
    return keys_call(on_meta(names(n)), save_dcp(dict.fromkeys(names(n), torch.ones(4)), folder), True)


def keys_renamed(n: int, folder: Path) -> float:
    return keys_call(on_meta(names(n)), save(folder / "a.safetensors", names(n, "net.blocks", "to_{}")), False)


def keys_unrelated(n: int, folder: Path) -> float:
    stored = [f"block_{i}.weight" for i in range(n)]
    return keys_call(on_meta(f"layer_{i}.weight" for i in range(n)), save(folder / "a.safetensors", stored), False)


def keys_tied(n: int, folder: Path) -> float:
    state = dict.fromkeys(names(n), torch.empty(4, device="meta"))
    return keys_call(state, save(folder / "a.safetensors", names(n)[-1:]), True)


def diff_samples(n: int, folder: Path) -> float:
    for shift, side in enumerate("ab"):
        for i in range(n):
            sample = folder / side / f"sample{i}"
            sample.mkdir(parents=True)
            np.save(sample / "action.npy", np.arange(8.0) + i + shift)
            outputs = [{"content": {"text": f"answer {i}"}, "files": ["action.npy"]}]
            (sample / "sample_outputs.json").write_text(json.dumps({"status": "success", "outputs": outputs}))
    return command(folder, "regression", "diff", "a", "b", status=1)


def diff_tensors(n: int, folder: Path) -> float:
    for shift, side in enumerate("ab"):
        (folder / side).mkdir()
        save(folder / side / "tensors.safetensors", names(n), shift)
    return command(folder, "regression", "diff", "a", "b", status=1)


def project(folder: Path, source: str, n: int) -> Path:
    """Write a pytest project whose one test module is `source` at size `n`, and return `folder`."""
    (folder / "pytest.ini").write_text(OPTIONS)
    (folder / "test_it.py").write_text(source.format(n=n))
    return folder


def leave_pending(n: int, folder: Path) -> Path:
    """Write the goldens and pending goldens of `n` failed cases, without running them, and return `folder`."""
    (project(folder, CASES, n) / "golden/test_it").mkdir(parents=True)
    for i in range(n):
        then, now = ({"output": torch.arange(8.0) + i + shift} for shift in (0, 0.5))
        expected, actual = (Record(None, None, {}, {}, {"output": digest(x["output"])}) for x in (then, now))
        test, golden = f"test_it.py::test_case[{i}]", f"golden/test_it/test_case[{i}].json"
        (folder / golden).write_text(expected.dumps())
        pending.cache_outputs(folder, golden, expected, then)
        ready = pending.Pending(
            test, golden, "code changed", actual.dumps(), expected.dumps(), status=pending.Status.READY, reason=""
        )
        pending.save_pending(folder, ready, now)
    return folder


def accept(n: int, folder: Path) -> float:
    return command(leave_pending(n, folder), "regression", "accept")


def report(n: int, folder: Path) -> float:
    return command(leave_pending(n, folder), "regression", "report")


def report_from_zip(n: int, folder: Path) -> float:
    archive = shutil.make_archive(str(folder / "download"), "zip", leave_pending(n, folder) / ".regress/pending")
    return command(folder, "regression", "report", archive)


def record(n: int, folder: Path, source: str = CASES) -> float:
    return command(project(folder, source, n), "pytest", "--snapshot-update")


def check(n: int, folder: Path, source: str = CASES) -> float:
    record(n, folder, source)
    return command(folder, "pytest")


def explain(n: int, folder: Path) -> float:
    """Time a failing golden of `n` stages and module calls, of which only the last differs."""
    record(n, folder, STAGES)
    return command(folder, "pytest", "--golden-no-recheck", status=1, CHANGED="1")


def digest_leaves(n: int, _: Path) -> float:
    nest = {key: torch.arange(4.0) + i for i, key in enumerate(names(n))}
    return timed(lambda: digest(nest))[0]


def compare(n: int, folder: Path) -> float:
    git(project(folder, CASES, n), "init", "--initial-branch=main")
    git(folder, "add", "--all")
    git(folder, "-c", "user.name=bench", "-c", "user.email=bench@localhost", "commit", "-m", "Add cases")
    return command(folder, "regression", "compare")


def convert(n: int, folder: Path) -> float:
    """Time the conversion of a reasoner of about `n` keys, which come 8 to a layer."""
    from safetensors.torch import save_file

    from cosmos_ref import convert as converter
    from cosmos_ref.checkpoint.export import write_json
    from cosmos_ref.checkpoint.names import Layout, stored_state
    from cosmos_ref.checkpoint.source import EMBEDDED, NETWORK_CONFIG, find_checkpoint
    from cosmos_ref.model.network import Cosmos3

    config = find_checkpoint("tiny-edge").config.model_copy(update={"num_hidden_layers": n // 8})
    with torch.device("meta"):
        state = stored_state(Cosmos3(config, converter.REASONER), Layout.PUBLISHED)
    shutil.copytree(EMBEDDED / "tiny-edge/text_tokenizer", folder / "source/text_tokenizer")
    network = folder / "source" / NETWORK_CONFIG
    write_json(network, config.export())
    ones = {key: torch.ones_like(like, device="cpu") for key, like in state.items()}
    save_file(ones, network.with_name("diffusion_pytorch_model.safetensors"))
    return timed(lambda: converter.convert(folder / "source", folder / "result", "transformers"))[0]


WORK: dict[str, tuple[int, Work]] = {
    "`regress keys`, keys": (10_000, keys_command),
    "`check_keys` on a DCP, keys": (1000, keys_of_dcp),
    "`check_keys`, keys that are all renamed": (2000, keys_renamed),
    "`check_keys`, keys that no rename fits": (2000, keys_unrelated),
    "`check_keys`, keys that are all tied": (1000, keys_tied),
    "`regress diff`, samples": (400, diff_samples),
    "`regress diff`, tensors": (2000, diff_tensors),
    "`regress accept`, goldens": (200, accept),
    "`regress report`, cases": (200, report),
    "`regress report` from a zip file, cases": (200, report_from_zip),
    "`pytest`, goldens": (200, check),
    "`pytest --snapshot-update`, goldens": (200, record),
    "`pytest`, goldens of one test": (200, lambda n, folder: check(n, folder, NAMED)),
    "`pytest`, stages and module calls of a golden that fails": (2000, explain),
    "`digest`, leaves": (10_000, digest_leaves),
    "`regress compare`, cases": (200, compare),
    "`cosmos_ref.convert`, keys": (400, convert),
}
