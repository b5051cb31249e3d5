"""Naming the stage, step and module that differ, and why a run does not repeat."""

import gc
import warnings
import weakref

import pytest
import torch
from torch import nn

from regression import check_native, digest, portable, stage
from regression.golden.module_hooks import module_calls
from regression.golden.record import Record
from regression.golden.verdict import Kind, judge
from regression.plugin.recorder import recording
from regression.rerun import diagnosis
from tests.project import run as run_pytest


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.scale = nn.Linear(8, 8), nn.Linear(8, 8), lambda: 1

    def forward(self, x):
        up, down = self.children()
        return x + down(up(x).tanh() * self.scale())


class Net(nn.Module):
    def __init__(self, depth=3):
        super().__init__()
        with torch.random.fork_rng(devices=()):
            torch.manual_seed(0)
            self.blocks = nn.Sequential(*(Block() for _ in range(depth)))
        self.step = 0

    def sample(self, steps=4, between=lambda x: x):
        x = torch.arange(16.0).view(2, 8) / 16
        for self.step in range(1, steps + 1):
            x = self.blocks(between(x) / 2)
            stage("state", x)
        return x


def record(run, traced=True):
    with recording(traced) as recorder, torch.no_grad():
        return Record.loads(recorder.record({"x": run()}, {}).dumps())


def verdict(run):
    return str(judge(record(Net().sample), record(run)))


def rename(net):
    for block in net.blocks:
        block._modules = {"fc1": block.up, "fc2": block.down}
    return net


def test_a_weight_is_traced_to_its_module():
    net = Net()
    net.blocks[1].up.bias.data += 1e-4
    assert "first stage that differs: 'state', step 1" in verdict(net.sample)
    assert "first module that differs: Net.blocks.1.up (given the same tensors" in verdict(net.sample)
    assert "first module that differs: Net.blocks.1.fc1 (given the same tensors" in verdict(rename(net).sample)


def test_a_late_fault_between_two_children_is_traced_to_their_parent():
    net = Net()
    net.blocks[2].scale = lambda: 1.01 if net.step >= 3 else 1
    assert "'state', step 3" in verdict(net.sample)
    assert "first module that differs: Net.blocks.2 (before it calls down)" in verdict(net.sample)


def test_a_fault_outside_the_modules_is_not_blamed_on_one():
    assert "Net.blocks.0.up (it is given other tensors" in verdict(lambda: Net().sample(between=torch.sin))


def test_a_module_that_is_gone_is_named():
    net = Net()
    net.blocks[1] = nn.Identity()
    assert "no longer called: Net.blocks.1.up" in verdict(net.sample)


def test_a_difference_that_dies_out_is_passed_over():
    net, probe = Net(), nn.Tanh()

    def run(unused):
        return net.sample(between=lambda x: (probe(x + unused), x)[1])

    golden = record(lambda: run(0))
    net.blocks[1].up.bias.data += 1e-4
    assert "first module that differs: Net.blocks.1.up " in str(judge(golden, record(lambda: run(1))))


def test_a_dated_trace_passes_with_a_note_and_can_be_refreshed(torch_project, monkeypatch):
    monkeypatch.setattr("regression.rerun.repeat.Repeater.check", lambda *_: None)
    source = "import torch\ndef test_case(golden):\n    assert torch.nn.ReLU()(torch.arange(3.0)) == golden"
    run_pytest(torch_project, "--snapshot-update", source=source)
    status, output = run_pytest(torch_project, source=source.replace("ReLU", "ReLU6"))
    assert status == 0 and "the module calls have changed" in output
    run_pytest(torch_project, "--snapshot-update")
    assert "the module calls have changed" not in run_pytest(torch_project)[1]


def test_traces_never_decide():
    assert judge(record(Net().sample), record(rename(Net()).sample)).kind is Kind.IDENTICAL
    assert record(Net().sample).results == record(Net().sample, traced=False).results


def test_a_deep_model_and_a_long_run_have_a_small_golden():
    deep = record(lambda: Net(400).sample(3))
    long, other = record(lambda: Net().sample(300)), record(lambda: Net().sample(301))
    assert max(len(deep.dumps()), len(long.dumps())) < 20_000
    assert "'state', steps 257-512" in str(judge(long, other))


def test_tracing_leaves_odd_models_and_torch_alone():
    net, x, seen = Net(), torch.ones(2, 8), []
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1).eval()
    padding = torch.tensor([[False, True]])

    @torch.no_grad()
    def run():
        assert Net().to("meta").blocks(x.to("meta")).is_meta
        with warnings.catch_warnings(action="ignore"):
            nested = encoder(x[None], src_key_padding_mask=padding)
        return digest(
            [torch.vmap(net.blocks)(x), nested, torch.compile(net.blocks, backend="eager", fullgraph=True)(x)]
        )

    with (
        warnings.catch_warnings(action="error", category=UserWarning),
        module_calls(lambda *call: seen.append(call[0])),
    ):
        traced = run()
        (brief := nn.Linear(8, 8))(x)
        reference = weakref.ref(brief)
        del brief
        gc.collect()
        assert reference() is None
    assert traced == run() == record(run).previews["x"].strip("'") and "Linear" in seen
    assert not nn.modules.module._has_any_global_hook()


class Racy(nn.Module):
    """Stands in for a kernel whose sums are in a new order each time."""

    def __init__(self, obeys):
        super().__init__()
        self.obeys, self.calls = obeys, 0

    def forward(self, x):
        self.calls += 1
        return x + (0 if self.obeys and torch.are_deterministic_algorithms_enabled() else self.calls)


@pytest.mark.parametrize(
    ("run", "cause"),
    [
        (lambda: torch.randn(4), "the global RNG"),
        (lambda: torch.empty(4).isnan(), "uninitialised memory"),
        (lambda racy=Racy(True): racy(torch.ones(4)), "a kernel is not deterministic"),  # noqa: B008
        (lambda racy=Racy(False): racy(torch.ones(4)), "a kernel with no deterministic form"),  # noqa: B008
    ],
)
def test_diagnosis(run, cause):
    records = {}
    with torch.random.fork_rng(devices=()):
        for name, variant in diagnosis.TRIALS.items():
            with variant.applied():
                records[name] = record(run, variant.traced)
    found = diagnosis.causes(records)
    (only,) = (line for line in found if line.startswith("cause"))
    assert cause in only
    assert ("first module that differs: Racy" in str(found)) == ("kernel" in cause)
    assert not torch.are_deterministic_algorithms_enabled()


@torch.no_grad()
def test_native_against_portable():
    net = Net()
    report = check_native(net.sample)
    assert report.ok and 0 < report.error < 1e-5
    assert not check_native(net.sample, tolerance=0)

    def broken(fault):
        faults = iter([fault] * 4 + [1] * 4)  # The native run comes first.
        net.blocks[1].scale = lambda: next(faults)
        return check_native(net.sample)

    assert "first stage beyond it: 'state', step 1" in str(broken(1.1))
    assert "first module beyond it: Net.blocks.1.down, call 1" in str(broken(1.1))
    assert not broken(torch.nan)
    tokens = iter([[100_000, 7], [100_001, 7]])
    assert not check_native(lambda: torch.tensor(next(tokens)))
    assert "is constant" in str(check_native(lambda: torch.zeros(3)))
    with portable(), pytest.raises(ValueError, match="could not fail"):
        check_native(Net().sample)
