"""The transformer stack. One class serves the reasoner and the generator, in both families."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .config import ModelConfig

Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]
"""Computes one layer's attention: (layer index, q, k, v) -> output, each tensor being [heads, tokens, head_dim].

It applies RoPE and decides which tokens attend to which. attention.py has the implementations.
"""


class RMSNorm(nn.Module):
    """Normalises in float32. Nemotron applies the weight before casting back to the input's dtype, and Qwen after."""

    def __init__(self, config: ModelConfig, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps, self.scale_before_cast = config.rms_norm_eps, config.is_nemotron

    def forward(self, x: Tensor) -> Tensor:
        if self.scale_before_cast or x.dtype is torch.float32:
            return F.rms_norm(x.float(), self.weight.shape, self.weight.float(), self.eps).to(x.dtype)
        return F.rms_norm(x.float(), self.weight.shape, None, self.eps).to(x.dtype) * self.weight


class MLP(nn.Module):
    """The feed-forward block: squared ReLU in Nemotron, and SwiGLU in Qwen."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        outer, inner = config.hidden_size, config.intermediate_size
        self.gate_proj = None if config.is_nemotron else nn.Linear(outer, inner, bias=False)
        self.up_proj = nn.Linear(outer, inner, bias=False)
        self.down_proj = nn.Linear(inner, outer, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        up = self.up_proj(x)
        return self.down_proj(F.relu(up).square() if self.gate_proj is None else F.silu(self.gate_proj(x)) * up)


class Attention(nn.Module):
    """The projections and QK norms around attention. The `Attend` that is passed in computes attention itself."""

    def __init__(self, config: ModelConfig, index: int, qk_norm: bool) -> None:
        super().__init__()
        self.index, self.head_dim = index, config.head_dim
        width, bias = config.hidden_size, config.attention_bias
        queries, keys = config.num_attention_heads * config.head_dim, config.num_key_value_heads * config.head_dim
        self.q_proj = nn.Linear(width, queries, bias)
        self.k_proj = nn.Linear(width, keys, bias)
        self.v_proj = nn.Linear(width, keys, bias)
        self.o_proj = nn.Linear(queries, width, bias)
        self.q_norm = RMSNorm(config, config.head_dim) if qk_norm else nn.Identity()
        self.k_norm = RMSNorm(config, config.head_dim) if qk_norm else nn.Identity()

    def forward(self, x: Tensor, attend: Attend) -> Tensor:
        q, k, v = (proj(x).view(len(x), -1, self.head_dim) for proj in (self.q_proj, self.k_proj, self.v_proj))
        mixed = attend(self.index, self.q_norm(q).transpose(0, 1), self.k_norm(k).transpose(0, 1), v.transpose(0, 1))
        return self.o_proj(mixed.transpose(0, 1).flatten(1))


class Layer(nn.Module):
    def __init__(self, config: ModelConfig, index: int, qk_norm: bool) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config, config.hidden_size)
        self.self_attn = Attention(config, index, qk_norm)
        self.post_attention_layernorm = RMSNorm(config, config.hidden_size)
        self.mlp = MLP(config)

    def forward(self, x: Tensor, attend: Attend) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), attend)
        return x + self.mlp(self.post_attention_layernorm(x))


class Tower(nn.Module):
    def __init__(self, config: ModelConfig, qk_norm: bool) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Layer(config, index, qk_norm) for index in range(config.num_hidden_layers))
        self.norm = RMSNorm(config, config.hidden_size)

    def forward(self, x: Tensor, attend: Attend, deepstack_features: Sequence[Tensor] = ()) -> Tensor:
        """Run the layers and the final norm on `x`, [tokens, hidden]. A batch's sequences are packed, with no padding.

        `deepstack_features[i]` is added after layer i. That is how Qwen's vision encoder feeds in the features of its
        intermediate layers.
        """
        for index, layer in enumerate(self.layers):
            x = layer(x, attend)
            if index < len(deepstack_features):
                x = x + deepstack_features[index]
        return self.norm(x)
