"""One small use of each covered kind of op. `r(*shape)` gives an input; its gradient is checked too."""

import numpy as np
import torch
from torch.nn import functional as F


class Inputs:
    """Values that every dtype and machine holds exactly: they come from integers, and need no more bits than given."""

    def __init__(self, dtype, device="cpu", seed=0, grad=False, like=None):
        self.dtype, self.device, self.grad, self.like = dtype, device, grad, like or dtype
        self.stream, self.made = np.random.RandomState(seed), []

    def values(self, *shape):
        whole = self.stream.randint(-(2**23), 2**23, shape, np.int64)
        return torch.from_numpy(np.asarray(whole / 2**22, np.float32)).to(self.like).to(self.device, self.dtype)

    def __call__(self, *shape):
        self.made.append(self.values(*shape).requires_grad_(self.grad))
        return self.made[-1]

    def index(self, limit, *shape):
        return torch.from_numpy(self.stream.randint(0, limit, shape, np.int64)).to(self.device)


def evaluate(case, r):
    """The result and, if `r.grad`, the gradient of each input."""
    y = case(r)
    if not r.grad:
        return [y]
    return [y.detach(), *torch.autograd.grad(y, r.made, r.values(*y.shape).to(y.dtype))]


def positive(x):
    return x.abs() + 0.25


attend = F.scaled_dot_product_attention
ACTIVATIONS = (
    "celu elu gelu hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish relu relu6 selu silu softplus softsign"
)
FUNCTIONS = "asinh atan cos cosh erf erfc exp exp2 expm1 sigmoid sin sinh tanh"

CASES = {
    "products": {
        "linear": lambda r: F.linear(r(2, 7, 300), r(9, 300), r(9)),
        "linear-tiled": lambda r: F.linear(r(1100, 130), r(1030, 130), r(1030)),
        "linear-strided": lambda r: F.linear(r(7, 2, 33).transpose(0, 1), r(33, 9).T),
        "matmul-broadcast": lambda r: r(2, 1, 5, 40) @ r(3, 40, 6),
        "vectors": lambda r: r(5, 40) @ r(40) + r(40) @ r(40),
        "baddbmm": lambda r: torch.baddbmm(r(6), r(3, 5, 20), r(3, 20, 6), beta=0.5, alpha=0.3),
        "einsum": lambda r: torch.einsum("bij,cj->cbi", r(2, 3, 50), r(4, 50)),
    },
    "attention": {
        "plain": lambda r: attend(r(2, 3, 9, 16), r(2, 3, 11, 16), r(2, 3, 11, 8)),
        "causal-gqa": lambda r: attend(
            r(1, 4, 300, 8), r(1, 2, 300, 8), r(1, 2, 300, 8), is_causal=True, enable_gqa=True
        ),
        "mask": lambda r: attend(r(2, 2, 9, 16), r(2, 2, 11, 16), r(2, 2, 11, 16), r.index(3, 2, 1, 9, 11) > 0),
        "bias": lambda r: attend(r(2, 9, 16), r(1, 11, 16), r(1, 11, 16), r(9, 11), scale=0.1),
        "unbatched": lambda r: attend(r(9, 16), r(11, 16), r(11, 16)),
    },
    "convolution": {
        "1d": lambda r: F.conv1d(r(2, 6, 40), r(4, 3, 5), r(4), stride=3, padding=4, dilation=2, groups=2),
        "2d": lambda r: F.conv2d(r(2, 5, 13, 11), r(7, 5, 3, 2), r(7), stride=(2, 1), padding=(1, 0)),
        "2d-blocks": lambda r: F.conv2d(r(1, 64, 50, 47), r(3, 64, 3, 3), padding=1),
        "3d": lambda r: F.conv3d(F.pad(r(1, 4, 3, 6, 7), (1, 1, 1, 1, 2, 0)), r(5, 4, 3, 3, 3), r(5)),
        "depthwise": lambda r: F.conv2d(r(2, 6, 9, 9), r(12, 1, 3, 3), padding="same", groups=6),
        "patches": lambda r: F.conv2d(r(2, 3, 16, 25), r(5, 3, 8, 8), r(5), stride=8),
        "transposed-1d": lambda r: F.conv_transpose1d(r(2, 6, 9), r(6, 2, 5), r(4), 3, 2, 1, groups=2, dilation=2),
        "transposed-2d": lambda r: F.conv_transpose2d(r(2, 4, 5, 6), r(4, 3, 4, 3), r(3), stride=2, padding=1),
        "transposed-3d": lambda r: F.conv_transpose3d(r(1, 3, 2, 4, 3), r(3, 2, 2, 3, 2), stride=(2, 1, 3)),
    },
    "norms": {
        "layer": lambda r: F.layer_norm(r(3, 5, 70), (5, 70), r(5, 70), r(5, 70)),
        "rms": lambda r: F.rms_norm(r(3, 70), (70,), r(70), 1e-5),
        "group": lambda r: F.group_norm(r(2, 6, 5, 7), 3, r(6), r(6)),
        "instance": lambda r: F.instance_norm(r(2, 3, 30)),
        "batch-training": lambda r: F.batch_norm(r(4, 3, 9), None, None, r(3), r(3), training=True),
        "batch": lambda r: F.batch_norm(r(4, 3, 9), r.values(3), positive(r.values(3)), r(3), r(3)),
        "unit-length": lambda r: F.normalize(r(2, 30, 4)),
        "weight": lambda r: torch._weight_norm(r(4, 3, 5), r(4, 1, 1)),
        "softmax": lambda r: r(3, 90, 2).softmax(1),
        "log-softmax": lambda r: r(3, 90).log_softmax(-1),
    },
    "elementwise": {
        **{name: lambda r, name=name: getattr(F, name)(r(500) * 3) for name in ACTIVATIONS.split()},
        **{name: lambda r, name=name: getattr(torch, name)(r(500) * 2) for name in FUNCTIONS.split()},
        **{
            name: lambda r, name=name: getattr(torch, name)(positive(r(500)))
            for name in "log log2 log1p sqrt rsqrt".split()
        },
        "gelu-tanh": lambda r: F.gelu(r(500) * 3, approximate="tanh"),
        "glu": lambda r: F.glu(r(5, 40)),
        "prelu": lambda r: F.prelu(r(2, 3, 20), r(3)),
        "blocks": lambda r: F.silu(r(400, 400).T),
        "powers": lambda r: positive(r(99)) ** r(99) + r(99) ** 3 + 1.7 ** r(99),
        "fused": lambda r: torch.addcmul(r(99), r(99), r(99), value=0.3).lerp(r(99), 0.7).add(r(99), alpha=0.1),
        "scalars": lambda r: (0.1 - r(99) / 3.3) * 1.1 + 1 / positive(r(99)),
        "ranges": lambda r: (
            r(70) * torch.arange(0.1, 7.05, 0.1, device=r.device) + torch.linspace(-1, 3, 70, device=r.device)
        ),
    },
    "reductions": {
        "sum": lambda r: r(30, 40, 5).sum((0, 2)),
        "mean": lambda r: r(500, 300).mean(0),
        "variance": lambda r: r(6, 80).var(1) + r(6, 80).std(1, correction=0),
        "norms": lambda r: r(6, 80).norm(dim=1) + r(6, 80).norm(1, 1) + r(6, 80).norm(3, 1),
        "logsumexp": lambda r: r(6, 80).logsumexp(1),
        "extremes": lambda r: r(6, 9).amax(1) + r(6, 9).min(1).values,
        "cumsum": lambda r: r(3, 200).cumsum(1),
        "cumprod": lambda r: positive(r(3, 9)).cumprod(1) + positive(r(3, 9)).prod(1, keepdim=True),
        "cross-entropy": lambda r: F.cross_entropy(r(9, 30), r.index(30, 9), label_smoothing=0.1),
        "mse": lambda r: F.mse_loss(r(9, 30), r(9, 30)),
    },
    "indexing": {
        "scatter-add": lambda r: r(4, 5).scatter_add(0, r.index(4, 60, 5), r(60, 5)),
        "index-add": lambda r: r(4, 5).index_add(0, r.index(4, 60), r(60, 5)),
        "index-put": lambda r: r(4, 5).index_put((r.index(4, 60), r.index(5, 60)), r(60), accumulate=True),
        "gather": lambda r: r(4, 5).gather(1, r.index(5, 4, 30)) + r(7, 30)[r.index(7, 4)],
        "embedding": lambda r: F.embedding(r.index(6, 3, 20), r(6, 8)),
        "sort": lambda r: r(3, 5).sort().values + r(3, 7).topk(5).values,
        "padding": lambda r: (
            F.pad(r(1, 2, 5, 6), (2, 3, 1, 1), "reflect") + F.pad(r(1, 2, 5, 6), (3, 2, 2, 0), "replicate")
        ),
        "unfold": lambda r: F.fold(F.unfold(r(1, 2, 6, 6), 3), 6, 3),
    },
    "resampling": {
        "max-pool": lambda r: F.max_pool2d(r(2, 3, 9, 8), 3, 2, 1),
        "avg-pool-1d": lambda r: F.avg_pool1d(r(2, 3, 20), 4, 3, 1, ceil_mode=True, count_include_pad=False),
        "avg-pool-3d": lambda r: F.avg_pool3d(r(1, 2, 4, 7, 6), (2, 3, 3), 2, 1),
        "adaptive": lambda r: F.adaptive_avg_pool2d(r(2, 3, 9, 11), (4, 3)),
        "nearest": lambda r: (
            F.interpolate(r(1, 2, 5, 7), (8, 5)) + F.interpolate(r(1, 2, 5, 7), (8, 5), mode="nearest-exact")
        ),
        "linear": lambda r: F.interpolate(r(1, 2, 9), scale_factor=1.7, mode="linear"),
        "bilinear": lambda r: F.interpolate(r(1, 2, 5, 7), (9, 4), mode="bilinear", align_corners=True),
        "trilinear": lambda r: F.interpolate(r(1, 2, 3, 5, 4), (4, 3, 7), mode="trilinear"),
        "bicubic": lambda r: F.interpolate(r(1, 2, 5, 7), (9, 11), mode="bicubic"),
        "antialiased": lambda r: F.interpolate(r(1, 2, 20, 7), (6, 9), mode="bicubic", antialias=True),
    },
}
FLAT = {f"{group}/{name}": case for group, cases in CASES.items() for name, case in cases.items()}
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def draws(device, seed):
    """Every kind of random value, from the global generator and from a given one."""
    torch.manual_seed(seed)
    given = {"generator": torch.Generator(device).manual_seed(seed)}
    weights = torch.arange(40.0, device=device).view(2, 20)
    return {
        "randn": torch.randn(3, 700, device=device),
        "randn-given": torch.randn(99, device=device, dtype=torch.bfloat16, **given),
        "rand": torch.rand(99, device=device, **given),
        "randint": torch.randint(5, 1000, (99,), device=device),
        "randperm": torch.randperm(99, device=device, **given),
        "multinomial": torch.multinomial(weights, 50, True, **given),
        "multinomial-distinct": torch.multinomial(weights, 10),
        "bernoulli": torch.bernoulli(weights / 40),
        "dropout": F.dropout(weights, 0.3),
        "dropout-2d": F.dropout2d(weights.view(2, 20, 1, 1), 0.5),
        "attention-dropout": attend(*[weights[None] / 40] * 3, dropout_p=0.25),
        "init": torch.nn.Linear(20, 25, device=device).weight,
        "erfinv": torch.empty(500, device=device).uniform_(-1, 1).erfinv(),
    }
