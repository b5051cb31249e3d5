"""How a run is set up. The fields are upstream's flags, plus `device`, `dtype`, `numerics` and `prune`."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, NonNegativeInt

from .checkpoint.source import DEFAULT
from .parallel.dims import Preset


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    checkpoint_path: Annotated[str, BeforeValidator(str)] = Field(
        default=DEFAULT, description="a folder, tiny-edge, tiny-nano, Cosmos3-Edge, Cosmos3-Nano or Cosmos3-Super"
    )
    config_file: Path | None = Field(
        default=None, description="upstream's config, or a published-layout folder, for a DCP"
    )
    experiment_overrides: tuple[str, ...] = Field(
        default=(), description="model.config.<key>=false, to leave out one part"
    )
    use_ema_weights: bool = Field(default=True, description="read net_ema.* where a training checkpoint has it")
    prune: bool = Field(default=True, description="leave out generation when every sample is for the reasoner")

    device: str = Field(default="auto", description="cpu, cuda or cuda:N; auto takes CUDA if there is one")
    dtype: Literal["auto", "float32", "bfloat16"] = Field(default="auto", description="auto keeps the checkpoint's")
    numerics: Literal["native", "portable"] = Field(
        default="native", description="portable gives one md5 on every machine"
    )
    use_batched_cfg: bool = Field(default=False, description="run both guidance branches in one forward")
    guardrails: bool = Field(default=True, description="run the guardrails that the checkpoint calls for")

    parallelism_preset: Preset = "latency"
    dp_shard_size: NonNegativeInt = 0
    dp_replicate_size: NonNegativeInt = 0
    cp_size: NonNegativeInt = 0
    cfgp_size: NonNegativeInt = 0

    keep_going: bool = Field(default=False, description="record a failed sample and go on; the exit status is still 1")
    debug: bool = Field(default=False, description="also write each sample's tensors to output.safetensors")
