"""How a run is set up. The fields are upstream's flags, plus `device`, `dtype`, `numerics` and `prune`."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, NonNegativeInt, PositiveInt, model_validator

from .checkpoint.source import DEFAULT
from .parallel.dims import Preset

Budget = Annotated[PositiveInt | None, BeforeValidator(lambda value: None if value == "None" else value)]
"""A limit on a batch's size. On the command line, the word None turns it off."""


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    checkpoint_path: Annotated[str, BeforeValidator(str)] = Field(
        default=DEFAULT, description="a folder, an embedded checkpoint, or a published one such as Cosmos3-Edge"
    )
    config_file: Path | None = Field(
        default=None, description="upstream's config, or a published-layout folder, for a DCP"
    )
    experiment_overrides: tuple[str, ...] = Field(
        default=(), description="model.config.<key>=false, to leave out one part"
    )
    use_ema_weights: bool = Field(default=True, description="read net_ema.* where a training checkpoint has it")
    prune: bool = Field(default=True, description="hold only the weights that the samples need")

    device: str = Field(default="auto", description="cpu, cuda or cuda:N; auto takes CUDA if there is one")
    dtype: Literal["auto", "float32", "bfloat16"] = Field(default="auto", description="auto keeps the checkpoint's")
    numerics: Literal["native", "portable"] = Field(
        default="native", description="portable gives one md5 on every machine"
    )
    use_batched_cfg: bool = Field(default=False, description="run both guidance branches in one forward")
    use_torch_compile: bool = Field(default=False, description="compile the generation tower and the decoding step")
    use_cuda_graphs: bool = Field(default=False, description="compile them, and replay them as CUDA graphs")
    guardrails: bool = Field(default=True, description="run the guardrails that the checkpoint calls for")
    offload_guardrail_models: bool = Field(default=False, description="keep the guardrails' networks off the GPU")
    max_num_seqs: Budget = Field(default=1, description="samples in a batch")
    max_model_len: Budget = Field(default=None, description="tokens in a batch, instead of --max-num-seqs")

    diffusion_cache: bool = Field(default=False, description="skip steps that change little; this is lossy")
    diffusion_cache_thresh: float = Field(default=0.35, ge=0, allow_inf_nan=False)
    diffusion_cache_residual_order: int = Field(default=1, ge=0, le=8)

    benchmark: bool = Field(default=False, description="write timers and peak memory to benchmark.json")
    warmup: NonNegativeInt = Field(default=0, description="passes over each batch before it is measured")
    num_iterations: PositiveInt = Field(default=1, description="measured passes over each batch")
    profile: bool = Field(default=False, description="write a Chrome trace of each batch")

    parallelism_preset: Preset = "latency"
    dp_shard_size: NonNegativeInt = 0
    dp_replicate_size: NonNegativeInt = 0
    cp_size: NonNegativeInt = 0
    cfgp_size: NonNegativeInt = 0

    resume: bool = Field(default=True, description="keep a result if nothing that it came from has changed")
    keep_going: bool = Field(default=False, description="record a failed sample and go on; the exit status is still 1")
    debug: bool = Field(default=False, description="also write each sample's tensors to output.safetensors")
    skip_invalid_samples: bool = Field(default=False, description="record a sample that is not valid, and go on")

    @property
    def compiles(self) -> bool:
        return self.use_torch_compile or self.use_cuda_graphs

    @model_validator(mode="before")
    @classmethod
    def _one_budget(cls, given: Any) -> Any:
        """Drop the default of `max_num_seqs` when `max_model_len` is given, since only one of them may be set."""
        if isinstance(given, dict) and given.get("max_model_len"):
            return {"max_num_seqs": None} | given
        return given

    @model_validator(mode="after")
    def _consistent(self) -> "Settings":
        if self.max_num_seqs and self.max_model_len:
            raise ValueError("set max_num_seqs or max_model_len, not both")
        if self.compiles and self.numerics == "portable":
            raise ValueError("portable arithmetic cannot be compiled; leave out use_torch_compile and use_cuda_graphs")
        if self.num_iterations > 1 and not self.benchmark:
            raise ValueError("num_iterations needs benchmark")
        if not self.diffusion_cache and any(
            getattr(self, name) != field.default
            for name, field in Settings.model_fields.items()
            if name.startswith("diffusion_cache_")
        ):
            raise ValueError("the diffusion cache's settings need diffusion_cache, which is off by default")
        return self
