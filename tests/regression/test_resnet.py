"""The example of docs/goldens.md, in a repository of its own."""

import re
import subprocess

import torch
import torchvision
from safetensors.torch import save_file

from tests.project import fails, goldens, run
from tests.support import ROOT


def test_ten_lines_gate_resnet18(torch_project):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/goldens.md").read_text("utf-8"), re.DOTALL)
    (source,) = (block for block in blocks if "resnet18" in block)
    assert len(source.splitlines()) <= 10
    subprocess.run(["git", "init", "-q"], cwd=torch_project.path, check=True)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        state = torchvision.models.resnet18().state_dict()
        save_file(state, path := torch_project.path / "resnet18.safetensors")
        assert run(torch_project, "--snapshot-update", source=source)[0] == 0 == run(torch_project)[0]
        assert goldens(torch_project) == ["test_resnet18.json"]
        state["layer3.1.bn1.bias"] += 1e-3
        save_file(state, path)
        fails(
            run(torch_project, "--golden-no-recheck"), "first module that differs: ResNet.layer3.1.bn1 (given the same"
        )
        save_file(state | {"head.weight": torch.ones(1)}, path)
        fails(run(torch_project), "unexpected in the checkpoint", "head.weight")
    untracked = subprocess.check_output(["git", "status", "--porcelain"], cwd=torch_project.path, text=True)
    assert "golden/" in untracked and ".regress" not in untracked
