import platform
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from regression import portable
from regression.residency import bytes_by_module, memory_in_use, residency

MIB = 1 << 20


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(10, 8), nn.Linear(8, 10, bias=False)
        self.head.weight = self.embed.weight
        self.layers = nn.ModuleList(nn.ModuleDict({"mlp": nn.Linear(8, 8), "spare": nn.Linear(8, 2)}) for _ in range(2))
        self.norm = nn.BatchNorm1d(8)
        self.decoder = nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4))
        self.eval()

    def forward(self, ids):
        x = self.embed(ids)
        for layer in self.layers:
            x = x @ layer.mlp.weight.T + layer.mlp.bias  # The module is never called.
            spare = layer.spare.weight
            # These take a view, a type or a shape, and read nothing.
            x = x.to(spare).type_as(spare) + spare.new_zeros(8) + torch.zeros_like(spare.t().reshape(8, 2))[0, 0]
        return self.head(self.norm(x))


@pytest.mark.parametrize("grad", [nullcontext, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("arithmetic", ["native", "portable inside", "portable outside"])
def test_bytes_and_unused_weights(grad, arithmetic):
    model, ids = Model(), torch.arange(3)
    inside, outside = (portable if arithmetic.endswith(place) else nullcontext for place in ("inside", "outside"))
    with outside(), residency(model) as report, grad(), inside():
        watched = model(ids)
    assert report.modules() == {"embed": 320, "layers.*.mlp": 576, "layers.*.spare": 144, "norm": 136, "decoder.*": 216}
    assert bytes_by_module(model, 1)["layers"] == 720 and report.total == 1392
    assert report.unused == {"layers.*.spare": 144, "decoder": 216} and not report
    assert "360 B of 1.36 KiB is unused" in str(report)
    with grad(), inside(), outside():
        assert torch.equal(model(ids), watched)


def test_a_model_that_reads_everything_passes():
    model = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    with residency({"encoder": model}) as report, torch.inference_mode():
        model(torch.ones(1, 3, 8))
        with pytest.raises(RuntimeError, match="when the"):
            assert report.unused
    assert report.ok and report.total == sum(p.nbytes for p in model.parameters())


def test_only_the_named_tensors_may_be_unused():
    with residency(model := Model(), may_be_unused=[r"decoder\..*", "layers"]) as report:
        model(torch.arange(3))
    assert report.unused == {"layers.*.spare": 144} and report.budget == {"resident bytes": 1392, "unused bytes": 144}


def test_views_of_one_storage_are_counted_once_and_judged_apart():
    flat, model = torch.ones(100), nn.Module()
    model.a, model.b, model.a_again = (nn.Parameter(flat[part]) for part in (slice(10), slice(10, 30), slice(10)))
    with residency(model) as report:
        F.relu(model.a)
    assert report.tensors == {"a": 320, "b": 80, "a_again": 0} and report.unused == {"b": 80}


def test_tensors_outside_the_state_dict_count_and_meta_ones_do_not():
    model = nn.Linear(2, 2, bias=False)
    model.hidden, model.absent = [nn.Linear(2, 4, bias=False), model], nn.Linear(9, 9, device="meta")
    model.register_buffer("sparse", torch.eye(3).to_sparse(), persistent=False)
    with residency(lambda: {"net": model, "again": model}) as report:
        model(torch.ones(2)).sum().backward()
        model.cache = {"k": torch.ones(5)}
    counted = {name.removeprefix("net."): count for name, count in report.tensors.items() if count}
    assert counted == {"weight": 16, "weight.grad": 16, "sparse": 60, "hidden.0.weight": 32, "cache.k": 20}
    assert report.unused == {"net.sparse": 60, "net.hidden": 32}


@pytest.mark.parametrize("read", [torch.Tensor.numpy, torch.Tensor.tolist, torch.Tensor.data_ptr, float])
def test_reads_that_are_no_op_count(read):
    model = nn.Linear(1, 1).requires_grad_(False)
    with residency(model) as report:
        read(model.weight)
        model.bias.zero_()
    assert report.unused == {"bias": 4}


def test_nothing_resident_does_not_pass():
    with residency(nn.Linear(2, 2, device="meta")) as report:
        pass
    assert not report.ok and "no tensor is resident" in str(report)
    with pytest.raises(TypeError, match="vae is a NoneType"), residency({"vae": None}):
        pass


def test_the_balance_tells_modules_from_stray_tensors_and_from_the_rest():
    before = memory_in_use()
    model = nn.ParameterList([torch.ones(16 * MIB)])
    stray, not_a_tensor = torch.ones(8 * MIB), b"x" * (48 * MIB)
    with residency(model, since=before) as report:
        pass
    balance = report.devices["cpu"]
    assert balance.modules == 64 * MIB and balance.other_tensors == stray.nbytes
    assert abs(balance.remainder - len(not_a_tensor)) < 16 * MIB
    assert f"{balance.remainder:,}" in str(report)


@pytest.mark.filterwarnings("ignore")
def test_packed_quantised_weights_count(monkeypatch):
    quantized = pytest.importorskip("torch.ao.nn.quantized", reason="NOT RUN: this torch has no torch.ao layers")
    if platform.machine() not in ("x86_64", "AMD64"):
        monkeypatch.setattr(torch.backends.quantized, "engine", "qnnpack")
    with residency({"fc": quantized.Linear(64, 32), "conv": quantized.Conv2d(4, 8, 3, bias=False)}) as report:
        pass
    assert report.modules(1) == {"fc": 64 * 32 + 4 * 32, "conv": 4 * 8 * 9}
