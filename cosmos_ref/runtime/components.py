"""Loads the networks that a plan calls for, and applies pruning, sharding, fast kernels and compiling to them."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from regression import digest

from ..checkpoint.extras import match_encoder, match_sound
from ..checkpoint.load import Match, digests_by_part, match_network, match_vae
from ..checkpoint.mapped import MappedFiles
from ..generate.prompting import Prompter
from ..guardrails import Guardrails, load_guardrails
from ..model.encoder import VisionEncoder
from ..model.network import Cosmos3
from ..model.pruned import Pruned
from ..model.sound import SoundTokenizer
from ..parallel.ranks import Replica
from ..parts import why_absent
from ..plan import Plan
from ..speed.allocator import recycle_activations
from ..speed.compiled import Compiled
from ..speed.layers import accelerate

if TYPE_CHECKING:
    from ..parallel.sharding import Shards


class Components:
    """Everything that is loaded for a plan: the tokenizer, the guardrails, the network, the VAE and the encoders."""

    def __init__(self, plan: Plan, device: torch.device, prune_to_samples: bool = False) -> None:
        """Load the components that `plan` calls for.

        `prune_to_samples` also drops the submodules that the plan's samples do not use and, on CPU, memory-maps the
        weights. Only those samples may then run, and no other code may touch the weights.
        """
        settings, checkpoint = plan.settings, plan.checkpoint
        self.plan, self.device = plan, device
        self.prompter = Prompter(checkpoint)
        for sample in plan.samples:  # Bad input is refused before a weight is read.
            if not any("://" in media for media in sample.media.values()):
                self.prompter.check(sample)
        self.meshes = plan.dims.build_meshes(device.type)
        self.replica = Replica(plan.dims)
        self.guardrails = self._load_guardrails()

        prune_to_samples = prune_to_samples and settings.prune
        self._unused_modules = plan.unused_modules() if prune_to_samples else {}
        self._files = MappedFiles() if prune_to_samples and device.type == "cpu" else None
        self.weights: dict[str, str] = {}
        """The digest of the weights of each loaded part, by the part's name."""
        network = match_network(checkpoint, plan.parts, settings.dtype, settings.use_ema_weights)
        if any(sample.model_mode == "reasoner" and sample.vision_path for sample in plan.samples):
            _ = self.encoder  # Reading the cached property loads it.
        if any(sample.enable_sound for sample in plan.samples):
            _ = self.sound_tokenizer
        self.vae: Any = Pruned(why_absent("load_vision_tokenizer"))
        if plan.parts.load_vision_tokenizer:
            self.vae = self._load("vae", match_vae(checkpoint, settings.dtype))
        self.model = network.module
        self.shards = self._load_network(network)
        if device.type == "cpu":
            recycle_activations()
        self.compiled = Compiled(self.model, settings.use_cuda_graphs) if settings.compiles else None

    def _load_guardrails(self) -> Guardrails | None:
        settings = self.plan.settings
        if not (settings.guardrails and self.replica.is_leader):
            return None
        options = {"include_video": self.plan.parts.include_video, "offload": settings.offload_guardrail_models}
        return load_guardrails(self.plan.checkpoint, self.device, **options)

    def _load(self, name: str, match: Match) -> Any:
        accelerate(match.module)
        self.weights[name] = digest(match.load(self.device, self._files, self._unused_modules.get(name, ())))
        return match.module

    def _load_network(self, match: Match[Cosmos3]) -> "Shards | None":
        """Fill the network with its weights, or with this rank's shards of them."""
        accelerate(match.module)
        if "dp_shard" not in self.meshes:
            digests = match.load(self.device, self._files, self._unused_modules.get("network", ()))
            self.weights |= digests_by_part(digests)
            return None
        from ..parallel.sharding import Shards  # FSDP takes a second to import.

        shards = Shards(match.module, self.meshes["dp_shard"], self.plan.dims.dp_shard > self.replica.size)
        self.weights |= digests_by_part(shards.load(match, self.device))
        return shards

    @cached_property
    def encoder(self) -> VisionEncoder:
        """The vision encoder, which is loaded when a sample first needs it."""
        settings = self.plan.settings
        return self._load("encoder", match_encoder(self.plan.checkpoint, settings.dtype, settings.use_ema_weights))

    @cached_property
    def sound_tokenizer(self) -> SoundTokenizer:
        """The sound tokenizer, which is loaded when a sample first needs it."""
        return self._load("sound_tokenizer", match_sound(self.plan.checkpoint, self.plan.settings.dtype))

    @cached_property
    def config_digest(self) -> str:
        """A digest of what shapes a result apart from the model's weights: configs, tokenizer and guardrails."""
        guardrails = self.guardrails and (self.guardrails.blocklist.lists, self.guardrails.state_dict())
        checkpoint = self.plan.checkpoint
        return digest([checkpoint.config.model_dump(), checkpoint.fixed_sigmas, self.prompter.assets(), guardrails])

    def resident(self) -> dict[str, nn.Module]:
        """Return every module that is loaded."""
        return {name: x for name, x in vars(self).items() if isinstance(x, nn.Module) and not isinstance(x, Pruned)}

    def release_pages(self) -> None:
        """Hand mapped weights back to the file cache between stages.

        The VAE and the two towers run in turn, so their weights need not be resident at the same time.
        """
        if self._files:
            self._files.release()

    def check_files(self) -> None:
        """Raise if a file of mapped weights has been opened for writing."""
        if self._files:
            self._files.check()
