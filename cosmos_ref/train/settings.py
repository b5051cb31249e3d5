"""The settings of a training run. Each field is also a flag of `cosmos-ref train`."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt

from ..checkpoint.source import DEFAULT

MAY_CHANGE = frozenset(("device", "dp_shard_size", "dp_replicate_size", "save_every", "log_every", "stop_after"))
"""The settings that may change when a run is resumed."""


class TrainSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    checkpoint_path: Annotated[str, BeforeValidator(str)] = Field(
        default=DEFAULT, description="the weights to start from, with their tokenizer, VAE and vision encoder"
    )
    config_file: Path | None = Field(default=None, description="as for infer")

    steps: PositiveInt = Field(default=100, description="the length of the learning rate's schedule")
    learning_rate: PositiveFloat = Field(default=1e-3, description="AdamW's peak learning rate")
    muon_rate: float = Field(default=0.0, ge=0, description="above 0, Muon trains the generation tower's matrices")
    warmup_steps: NonNegativeInt = 20
    weight_decay: float = Field(default=0.0, ge=0, le=1)
    max_grad_norm: PositiveFloat = 1.0
    ema_decay: float = Field(default=0.998, ge=0, lt=1, description="the EMA's decay; the first steps use less")

    seed: int = Field(default=0, ge=0, lt=2**32, description="seeds the scenes, the prompts and the noise")
    batch_size: PositiveInt = Field(default=1, description="multiplies the 36 examples and 3 dialogues of a rank")
    image_share: float = Field(default=0.5, ge=0, le=1, description="the share of early steps that is mostly images")
    scenes: int = Field(default=8192, ge=1, description="about how many different clips there are")

    dtype: Literal["bfloat16", "float32"] = Field(
        default="bfloat16", description="the compute dtype; weights stay float32"
    )
    numerics: Literal["native", "portable"] = Field(default="native", description="as for infer")
    device: str = Field(default="auto", description="cpu or cuda; auto takes CUDA if there is one")
    dp_shard_size: NonNegativeInt = Field(default=0, description="0 takes the ranks that the replicas leave")
    dp_replicate_size: NonNegativeInt = 0

    save_every: PositiveInt = Field(default=1000, description="the last step is always saved")
    log_every: PositiveInt = 50
    stop_after: PositiveInt | None = Field(default=None, description="save and stop at this step, to resume later")
