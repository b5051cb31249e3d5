"""AdamW, and optionally Muon for the generation tower's matrices, on sharded parameters."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from .settings import TrainSettings


def shard_like(whole: Tensor, like: Tensor) -> Tensor:
    """Return this rank's shard of `whole`, placed as `like` is. Every rank must hold the same `whole`."""
    if not isinstance(like, DTensor):
        return whole.to(like.device)
    return distribute_tensor(whole.to(like.device), like.device_mesh, like.placements, src_data_rank=None)


def orthogonalised(matrix: Tensor) -> Tensor:
    """Push all singular values towards 1 and keep the singular vectors, with five Newton-Schulz steps."""
    tall = matrix.shape[0] > matrix.shape[1]
    x = matrix.T if tall else matrix
    x = x / (x.square().sum().sqrt() + 1e-12)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.T if tall else x


class Muon(torch.optim.Optimizer):
    """The Muon optimizer in float32. `torch.optim.Muon` multiplies in bfloat16, which most CPUs have to emulate."""

    def __init__(self, parameters: list[nn.Parameter], lr: float, weight_decay: float) -> None:
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for parameter in group["params"]:
            tensors = (parameter, parameter.grad, self.state[parameter]["momentum"])
            sharded = parameter.device_mesh.size() > 1
            # An op on a DTensor costs more than the arithmetic of a small matrix, so one rank uses local tensors.
            weight, gradient, momentum = tensors if sharded else (x.to_local() for x in tensors)
            direction = gradient.lerp(momentum.lerp_(gradient, 0.1), 0.9)
            size = 0.2 * group["lr"] * math.sqrt(max(weight.shape))  # Matches a typical AdamW update.
            update = orthogonalised(direction.full_tensor() if sharded else direction) * size
            weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(shard_like(update, weight))


class Optimizers:
    """Steps AdamW and Muon together, and exposes their state for checkpoints."""

    def __init__(self, parameters: Mapping[str, nn.Parameter], settings: TrainSettings) -> None:
        """`parameters` is keyed by the names in a DCP checkpoint, which also name the optimizer state."""
        matrices = [name for name, p in parameters.items() if settings.muon_rate and "moe_gen" in name and p.ndim == 2]
        others = [p for name, p in parameters.items() if name not in matrices]
        decay, fused = settings.weight_decay, settings.numerics == "native"
        adam = torch.optim.AdamW(others, settings.learning_rate, (0.9, 0.95), weight_decay=decay, fused=fused)
        self._optimizers: list[torch.optim.Optimizer] = [adam]
        if matrices:
            self._optimizers.append(Muon([parameters[name] for name in matrices], settings.muon_rate, decay))
        self._state = {}
        # The state is created now, so that a checkpoint's keys never depend on the step.
        for name, parameter in parameters.items():
            optimizer = self._optimizers[-1] if name in matrices else adam
            state = self._state[name] = optimizer.state[parameter]
            moments = ("momentum",) if name in matrices else ("exp_avg", "exp_avg_sq")
            state |= {moment: torch.zeros_like(parameter) for moment in moments}
            if name not in matrices:
                state["step"] = torch.zeros((), device=parameter.device if fused else "cpu")

    def state(self) -> dict[str, Tensor]:
        """Return the optimizer state by checkpoint key. The tensors are not copies, so loading can fill them."""
        return {f"state.{name}.{key}": x for name, state in self._state.items() for key, x in state.items()}

    def step(self, factor: float) -> None:
        """Update the parameters at `factor` times the peak learning rates, and clear the gradients."""
        for optimizer in self._optimizers:
            optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * factor
            optimizer.step()
            optimizer.zero_grad()
