"""Each covered op against stock torch in float64, forward and backward."""

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from regression import digest, portable
from tests.regression.portable.cases import DTYPES, FLAT, Inputs, evaluate
from tests.support import relative_error

TOLERANCE = {"float32": 1e-5, "bfloat16": 0.06, "float16": 0.008}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", FLAT)
def test_close_to_float64(name, dtype):
    grad = dtype == "float32"  # In 16 bits, rounding moves inputs across the kinks of a gradient.
    expected = evaluate(FLAT[name], Inputs(torch.float64, grad=grad, like=DTYPES[dtype]))
    with portable():
        actual = evaluate(FLAT[name], Inputs(DTYPES[dtype], grad=grad))
    for got, want in zip(actual, expected, strict=True):
        assert got.dtype is DTYPES[dtype] or name == "elementwise/ranges"
        assert relative_error(got, want) < TOLERANCE[dtype]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", FLAT)
def test_the_same_bits_in_every_grad_mode(name, dtype):
    results = set()
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode(), portable():
            results.add(digest(FLAT[name](Inputs(DTYPES[dtype], grad=mode is torch.enable_grad))))
    assert len(results) == 1


MODULES = {
    "encoder": lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 24, batch_first=True), 2),
    "lstm": lambda: nn.LSTM(16, 8, 2, batch_first=True, bidirectional=True),
    "lstm-projected": lambda: nn.LSTM(16, 8, 2, bias=False, proj_size=3),
    "gru": lambda: nn.GRU(16, 8, batch_first=True, bidirectional=True),
    "rnn": lambda: nn.RNN(16, 8, 2, nonlinearity="relu"),
}


@pytest.mark.parametrize("name", MODULES)
def test_modules_with_fused_fast_paths(name):
    def output(module, x):
        return torch.cat([y.flatten() for y in tree_leaves(module(x))])

    torch.manual_seed(0)
    module, x = MODULES[name]().eval(), torch.randn(2, 5, 16)
    with portable():
        trained = output(module, x)
        with torch.inference_mode():
            assert torch.equal(output(module, x), trained)
    assert relative_error(trained.detach(), output(module.double(), x.double()).detach()) < 1e-5


@pytest.mark.parametrize("foreach", [False, True])
def test_training_follows_stock_torch(foreach):
    def train(dtype):
        r = Inputs(dtype)
        model = nn.Sequential(
            nn.Conv1d(2, 4, 3, bias=False), nn.BatchNorm1d(4), nn.GELU(), nn.Flatten(), nn.Linear(24, 3)
        ).to(dtype)
        for parameter in model.parameters():
            parameter.data = r.values(*parameter.shape) / 4
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, foreach=foreach)
        for _ in range(3):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(r.values(6, 2, 8)), r.index(3, 6)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5, foreach=foreach)
            optimizer.step()
        return torch.cat([value.flatten().to(dtype) for value in model.state_dict().values()])

    expected = train(torch.float64)
    with portable():
        actual = train(torch.float32)
    assert relative_error(actual, expected) < 1e-5


def test_spectrogram():
    x = Inputs(torch.float32)(2, 2000)

    def power(x):
        return torch.stft(x, 400, 160, window=torch.hann_window(400, dtype=x.dtype), return_complex=True).abs() ** 2

    with portable():
        actual = power(x)
    assert relative_error(actual, power(x.double())) < 1e-5


@pytest.mark.parametrize("shapes", [((2, 2), (2,)), ((3, 5, 5), (3, 5)), ((6, 6), (2, 6, 3))])
def test_linear_systems(shapes):
    r = Inputs(torch.float32)
    a, b = (r(*shape) for shape in shapes)
    a[..., 0, 0] = 0  # Needs pivoting.
    with portable():
        actual = torch.linalg.solve(a, b)
        with pytest.raises(torch.linalg.LinAlgError, match="singular"):
            torch.linalg.solve(a * 0, b)
    assert relative_error(actual, torch.linalg.solve(a.double(), b.double())) < 1e-6


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_next", "mamba2", "gemma2"])
@torch.no_grad()
def test_other_language_model_families(kind):
    """Between them: routed experts, triangular solves, state-space scans and capped logits."""
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"vocab_size": 100, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 4, "head_dim": 16}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_heads": 8, "n_groups": 1}
    sizes |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes)).eval()
    ids = Inputs(torch.float32).index(100, 2, 12)
    with portable():
        actual = model(ids).logits
    assert relative_error(actual, model(ids).logits) < 1e-4
