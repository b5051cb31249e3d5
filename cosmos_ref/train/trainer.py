"""The training loop: FSDP2 on the training mesh, an EMA of the weights, and checkpoints to resume from."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from regression import digest, portable, stage

from .._compat import lerp_all_
from ..checkpoint.extras import match_encoder
from ..checkpoint.load import DTYPES, digests_by_part, match_network, match_vae
from ..checkpoint.names import Layout, ema_name, stored_name
from ..checkpoint.source import Checkpoint, find_checkpoint
from ..errors import InputError
from ..generate.prompting import Prompter
from ..model.network import Cosmos3
from ..parallel.dims import ParallelDims
from ..parallel.ranks import backend_for, process_group, world_size
from ..parts import Parts
from ..runtime.device import pick_device
from . import store
from .data import WorldData
from .objective import Objective
from .optimizer import Optimizers
from .schedule import rate_factor
from .settings import MAY_CHANGE, TrainSettings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trained:
    """The result of `train`."""

    checkpoint: Path
    """The last `checkpoints/iter_N` folder."""
    losses: list[dict[str, float]]
    """This rank's losses by name, for each step of this call."""


@contextmanager
def training_group(size: int, device: torch.device) -> Iterator[None]:
    """Run the block in a process group. The training mesh needs one even on a single rank, which skips rendezvous."""
    if size > 1 or dist.is_initialized():
        with process_group(size, device):
            yield
        return
    dist.init_process_group(backend_for(device), store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()


def load_data(
    checkpoint: Checkpoint, settings: TrainSettings, device: torch.device
) -> tuple[WorldData, dict[str, str]]:
    """Load the frozen VAE and vision encoder. Return the source of batches, and the digests of those two modules."""
    prompter = Prompter(checkpoint)
    tokenizer, processor = prompter.tokenizer, prompter.processor
    vae, encoder = match_vae(checkpoint, "float32"), match_encoder(checkpoint, "float32")
    weights = {"vae": digest(vae.load(device)), "encoder": digest(encoder.load(device))}
    vision = (processor, encoder.module)
    return WorldData(checkpoint.config, tokenizer, vae.module, vision, settings), weights


class Trainer:
    """Trains the network under FSDP2, inside a process group. Each rank draws its own batch; gradients are averaged."""

    def __init__(self, net: Cosmos3, settings: TrainSettings, dims: ParallelDims) -> None:
        self.settings, self.objective = settings, Objective(net.requires_grad_())
        mesh = dims.build_meshes(net.embed_tokens.weight.device.type)["dp"]
        policy = MixedPrecisionPolicy(DTYPES[settings.dtype], torch.float32, cast_forward_inputs=False)
        if dims.dp_replicate <= 1:
            mesh = mesh["dp_shard"]
        for layer in (*net.reasoner.layers, *net.generator.layers):
            fully_shard(layer, mesh=mesh, mp_policy=policy, reshard_after_forward=dims.dp_shard > 1)
        fully_shard(self.objective, mesh=mesh, mp_policy=policy)
        self._weights = {stored_name(name, Layout.DCP): p for name, p in net.named_parameters()}
        self._ema = {ema_name(name): p.detach().clone() for name, p in self._weights.items()}
        self._optimizers = Optimizers(self._weights, settings)
        self._done = torch.zeros((), dtype=torch.int64)

    @property
    def done(self) -> int:
        """The number of completed steps."""
        return int(self._done)

    def state(self) -> store.State:
        """Return the tensors that a checkpoint holds. They are not copies, so `store.load` can fill them."""
        return {
            "model": {name: p.detach() for name, p in self._weights.items()} | self._ema,
            "optim": self._optimizers.state(),
            "scheduler": {"last_epoch": self._done},
            "trainer": {"iteration": self._done},
        }

    def step(self, data: WorldData) -> dict[str, float]:
        """Train on one batch, update the EMA, and return this rank's losses by name."""
        settings, step = self.settings, self.done
        losses = self.objective(data.batch(step, dist.get_rank()))
        stage("losses", losses)
        torch.stack([*losses.values()]).sum().backward()
        norm = nn.utils.clip_grad_norm_(self._weights.values(), settings.max_grad_norm, foreach=True)
        if not norm.isfinite().item():
            raise FloatingPointError(f"the gradient of step {step + 1} is not finite; lower the learning rate")
        self._optimizers.step(rate_factor(step, settings.steps, settings.warmup_steps))
        with torch.no_grad():
            decay = min(settings.ema_decay, (step + 1) / (step + 10))
            lerp_all_([*self._ema.values()], [*self._weights.values()], 1 - decay)
        self._done += 1
        return {name: loss.item() for name, loss in losses.items()}


def _report(step: int, steps: int, losses: list[dict[str, float]]) -> None:
    """Log the mean of each loss over `losses`."""
    by_name = defaultdict(list)
    for each in losses:
        for name, loss in each.items():
            by_name[name].append(loss)
    log.info("step %d of %d: %s", step, steps, ", ".join(f"{name} {fmean(x):.4f}" for name, x in by_name.items()))


def train(settings: TrainSettings, output: Path) -> Trained:
    """Start a run in `output`, or resume the one that is there."""
    world = dist.get_world_size() if dist.is_initialized() else world_size()
    device, folder = pick_device(settings.device, world), store.RunFolder(output)
    dims = ParallelDims.for_training(world, settings.dp_shard_size, settings.dp_replicate_size)
    checkpoint = find_checkpoint(settings.checkpoint_path, settings.config_file)
    if not checkpoint.has_generator or checkpoint.fixed_sigmas:
        raise InputError(f"{checkpoint.name} is distilled or holds the reasoner alone, so it cannot be trained here")
    if settings.numerics == "portable" and world > 2:
        raise InputError("portable arithmetic trains on one or two ranks: on more, the order of summation would matter")
    chosen = settings.model_dump(mode="json", exclude=set(MAY_CHANGE))
    folder.check(chosen)
    data, weights = load_data(checkpoint, settings, device)
    network = match_network(checkpoint, Parts(), "float32")
    weights |= digests_by_part(network.load(device))
    description = chosen | {"weights": digest(weights)}

    on_device = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
    arithmetic = portable if settings.numerics == "portable" else nullcontext
    with on_device, training_group(world, device), nullcontext() if dist.get_rank() else folder.claimed():
        folder.check(description)
        trainer, is_first = Trainer(network.module, settings, dims), dist.get_rank() == 0
        if saved := folder.latest():
            store.load(saved, trainer.state())
        dist.barrier()
        if is_first:
            folder.begin(description)
        last, losses = min(settings.stop_after or settings.steps, settings.steps), []
        while trainer.done < last:
            with arithmetic():
                losses.append(trainer.step(data))
            if is_first and (trainer.done % settings.log_every == 0 or trainer.done == last):
                _report(trainer.done, settings.steps, losses[-settings.log_every :])
            if trainer.done % settings.save_every == 0 or trainer.done == last:
                saved = folder.save(trainer.done, trainer.state())
    assert saved is not None
    return Trained(saved, losses)
