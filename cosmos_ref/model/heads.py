"""The projections between each generated modality and the generation tower."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .config import ModelConfig

TIME_FREQUENCIES = 128
LOG_MAX_PERIOD = 9.210340371976184  # ln(10000), written out so that no math library is involved.


class TimeEmbedder(nn.Module):
    """A sinusoidal timestep embedding followed by an MLP. It computes in float32, whatever its weights' dtype."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.scale = config.timestep_scale
        self.linear_1 = nn.Linear(2 * TIME_FREQUENCIES, config.hidden_size)
        self.linear_2 = nn.Linear(config.hidden_size, config.hidden_size)

    def forward(self, timesteps: Tensor) -> Tensor:
        steps = torch.arange(TIME_FREQUENCIES, dtype=torch.float32, device=timesteps.device)
        angles = (timesteps.float() * self.scale)[:, None] * (steps * -LOG_MAX_PERIOD / TIME_FREQUENCIES).exp()
        x = torch.cat((angles.cos(), angles.sin()), -1)
        x = F.silu(F.linear(x, self.linear_1.weight.float(), self.linear_1.bias.float()))
        return F.linear(x, self.linear_2.weight.float(), self.linear_2.bias.float())


class VisionHeads(nn.Module):
    """Projects latent patches into and out of the tower, and holds the time embedder that all modalities share.

    `embed` and `project_out` take a domain, which they ignore, so that they can be called as `ModalityHeads` are.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.time_embedder = TimeEmbedder(config)
        self.proj_in = nn.Linear(config.patch_latent_dim, config.hidden_size)
        self.proj_out = nn.Linear(config.hidden_size, config.patch_latent_dim)

    def embed(self, tokens: Tensor, _domain: int) -> Tensor:
        return self.proj_in(tokens)

    def project_out(self, hidden: Tensor, _domain: int) -> Tensor:
        return self.proj_out(hidden)


class DomainLinear(nn.Module):
    """A linear layer for each embodiment domain. A domain's row of `fc` is its matrix, stored as (in, out)."""

    def __init__(self, domains: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.fc = embedding(domains, inputs * outputs)
        self.bias = embedding(domains, outputs)

    def forward(self, x: Tensor, domain: int) -> Tensor:
        return x @ self.fc.weight[domain].view(x.shape[-1], -1) + self.bias.weight[domain]


class ModalityHeads(nn.Module):
    """The heads for action or sound: projections into and out of the tower, and an embedding of the modality."""

    def __init__(self, proj_in: nn.Module, proj_out: nn.Module, width: int) -> None:
        super().__init__()
        self.proj_in, self.proj_out = proj_in, proj_out
        self.modality_embed = nn.Parameter(torch.zeros(width))

    def embed(self, tokens: Tensor, domain: int) -> Tensor:
        return _project(self.proj_in, tokens, domain) + self.modality_embed

    def project_out(self, hidden: Tensor, domain: int) -> Tensor:
        return _project(self.proj_out, hidden, domain)


def _project(layer: nn.Module, x: Tensor, domain: int) -> Tensor:
    return layer(x, domain) if isinstance(layer, DomainLinear) else layer(x)


def action_heads(config: ModelConfig) -> ModalityHeads:
    assert config.action_dim is not None
    domains, raw, width = config.num_embodiment_domains, config.action_dim, config.hidden_size
    return ModalityHeads(DomainLinear(domains, raw, width), DomainLinear(domains, width, raw), width)


def sound_heads(config: ModelConfig) -> ModalityHeads:
    assert config.sound_dim is not None
    raw, width = config.sound_dim, config.hidden_size
    return ModalityHeads(nn.Linear(raw, width), nn.Linear(width, raw), width)


def embedding(rows: int, width: int) -> nn.Embedding:
    """Return an embedding of zeros.

    Random initialisation on the meta device would import torch's compiler, which takes a second.
    """
    return nn.Embedding.from_pretrained(torch.zeros(rows, width), freeze=False)
