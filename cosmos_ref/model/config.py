"""The sizes of a Cosmos3 network, under the names and defaults of a published `transformer/config.json`."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveFloat, PositiveInt, model_validator


class ModelConfig(BaseModel):
    model_config = ConfigDict(extra="ignore", frozen=True)

    hidden_act: Literal["relu2", "silu"] = "silu"
    """The MLP's activation. It also identifies the family: relu2 is Nemotron (Edge), silu is Qwen3-VL (Nano, Super)."""
    num_hidden_layers: PositiveInt = 36
    hidden_size: PositiveInt = 4096
    intermediate_size: PositiveInt = 12288
    num_attention_heads: PositiveInt = 32
    num_key_value_heads: PositiveInt = 8
    head_dim: PositiveInt = 128
    vocab_size: PositiveInt = 151936
    max_position_embeddings: PositiveInt = 262144
    attention_bias: bool = False
    rms_norm_eps: PositiveFloat = 1e-6
    qk_norm_for_text: bool = True
    qk_norm_for_diffusion: bool = True
    use_und_k_norm_for_gen: bool = False

    rope_theta: PositiveFloat = 5e6
    rope_axes_dim: tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt] = (24, 20, 20)
    base_fps: PositiveFloat = 24
    enable_fps_modulation: bool = True
    unified_3d_mrope_reset_spatial_ids: bool = True
    unified_3d_mrope_temporal_modality_margin: NonNegativeInt = 15000
    video_temporal_causal: Literal[False] = False

    latent_channel: PositiveInt = 48
    latent_patch_size: PositiveInt = 2
    timestep_scale: PositiveFloat = 0.001
    action_gen: bool = False
    action_dim: PositiveInt | None = None
    num_embodiment_domains: PositiveInt = 32
    sound_gen: bool = False
    sound_dim: PositiveInt | None = None
    sound_latent_fps: PositiveFloat = 25

    @model_validator(mode="before")
    @classmethod
    def _flatten(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Refuse unsupported features, and lift out the RoPE settings, which each library nests in its own way."""
        for feature in ("lidar_tokenizer", "quantization_config"):
            if given.get(feature) is not None:
                raise ValueError(f"a checkpoint with a {feature} is not supported")
        rope = given.get("rope_parameters") or given.get("rope_scaling") or {}
        if not isinstance(rope, dict) or rope.get("rope_type", rope.get("type", "default")) != "default":
            raise ValueError(f"the RoPE settings {rope} are not supported")
        nested = {"rope_theta": rope.get("rope_theta"), "rope_axes_dim": rope.get("mrope_section")}
        return {name: value for part in (nested, given) for name, value in part.items() if value is not None}

    @model_validator(mode="after")
    def _consistent(self) -> "ModelConfig":
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError(
                f"{self.num_key_value_heads} KV heads do not divide {self.num_attention_heads} query heads"
            )
        if self.head_dim % 2:
            raise ValueError(f"head_dim must be even, not {self.head_dim}")
        if (self.action_gen and not self.action_dim) or (self.sound_gen and not self.sound_dim):
            raise ValueError("action_gen needs action_dim, and sound_gen needs sound_dim")
        return self

    @property
    def is_nemotron(self) -> bool:
        return self.hidden_act == "relu2"

    @property
    def patch_latent_dim(self) -> int:
        """The number of latent values in one vision token."""
        return self.latent_channel * self.latent_patch_size**2

    @property
    def has_text_key_norm(self) -> bool:
        """Whether text keys get a norm of their own before the generation tower sees them."""
        return self.use_und_k_norm_for_gen and self.qk_norm_for_diffusion and not self.qk_norm_for_text

    def export(self) -> dict[str, Any]:
        """Return the contents of `transformer/config.json`."""
        derived = {"patch_latent_dim": self.patch_latent_dim, "rope_scaling": {"mrope_section": [*self.rope_axes_dim]}}
        return {"_class_name": "Cosmos3OmniTransformer", **self.model_dump(mode="json"), **derived}


NANO = ModelConfig(action_gen=True, action_dim=64, sound_gen=True, sound_dim=64)
SUPER = NANO.model_copy(
    update={"num_hidden_layers": 64, "hidden_size": 5120, "intermediate_size": 25600, "num_attention_heads": 64}
)
EDGE = ModelConfig(
    hidden_act="relu2",
    num_hidden_layers=28,
    hidden_size=2048,
    intermediate_size=9216,
    num_attention_heads=16,
    vocab_size=131072,
    max_position_embeddings=131072,
    rms_norm_eps=1e-5,
    qk_norm_for_text=False,
    use_und_k_norm_for_gen=True,
    rope_theta=1e8,
    action_gen=True,
    action_dim=64,
)
