"""Builds the config files of each checkpoint layout."""

from copy import deepcopy
from pathlib import Path
from typing import Any

from regression.digest import dtype_name

from ..checkpoint.export import UNIPC, pipeline_index
from ..checkpoint.source import (
    LANGUAGE_MODELS,
    NETWORK_CONFIG,
    RELEASES,
    SCHEDULER_CONFIG,
    optional_config,
    usual_resolution,
)
from ..errors import InputError
from .collect import Source

Fields = dict[str, Any]
_VISION_LANGUAGE_ARCHITECTURES = {
    "cosmos3_edge": "Cosmos3EdgeForConditionalGeneration",
    "cosmos3_omni": "Cosmos3ForConditionalGeneration",
    "qwen3_vl": "Qwen3VLForConditionalGeneration",
}
# (activation, has q/k norms) -> the transformers model with the same architecture.
_TEXT_ARCHITECTURES = {("silu", False): "Llama", ("silu", True): "Qwen3", ("relu2", False): "Arcee"}


def _as_written(fields: Fields, source: Source) -> Fields:
    """Return `fields` with each dtype set to the written one, and embeddings untied, as `lm_head` is always written."""
    dtype = dtype_name(source.network["embed_tokens.weight"].like.dtype)
    facts = {"dtype": dtype, "torch_dtype": dtype, "tie_word_embeddings": False}
    return {k: _as_written(v, source) if isinstance(v, dict) else facts.get(k, v) for k, v in fields.items()}


def root_config(source: Source, qwen_type: str = "cosmos3_omni") -> Fields:
    """Return the root `config.json` that transformers reads, or an empty dict if the source has none of that kind."""
    fields = _as_written(optional_config(source.root / "config.json"), source)
    if fields.get("model_type") in LANGUAGE_MODELS and not source.checkpoint.has_generator:
        return fields
    if "text_config" not in fields:
        if source.encoder:
            raise InputError(f"{source.root} has no config.json with the sizes of the vision encoder")
        return {}
    fields.pop("model", None)
    if not source.checkpoint.has_generator:
        fields.pop("allow_patterns_overrides", None)
    kind = "cosmos3_edge" if source.checkpoint.config.is_nemotron else qwen_type
    if fields.get("model_type") != kind or "architectures" not in fields:
        fields |= {"model_type": kind, "architectures": [_VISION_LANGUAGE_ARCHITECTURES[kind]]}
    return fields


def language_model_config(source: Source) -> Fields:
    """Return the config of the transformers language model that matches a reasoner with no vision encoder."""
    config, root = source.checkpoint.config, root_config(source)
    if (name := _TEXT_ARCHITECTURES.get((config.hidden_act, config.qk_norm_for_text))) is None:
        raise InputError("transformers has no language model with relu2 and q/k norms")
    kept = """hidden_act num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads
        head_dim vocab_size max_position_embeddings attention_bias rms_norm_eps"""
    text_config = root.get("text_config", root)
    fields = {
        "model_type": name.lower(),
        "architectures": [f"{name}ForCausalLM"],
        **{size: getattr(config, size) for size in kept.split()},
        "rope_parameters": {"rope_type": "default", "rope_theta": config.rope_theta},
        **{key: text_config.get(key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")},
    }
    return _as_written(fields | dict.fromkeys(("dtype", "tie_word_embeddings")), source)


def _sampler(source: Source) -> Fields | None:
    """Return a distilled model's `fixed_step_sampler_config`, or None for any other model."""
    sigmas = source.checkpoint.fixed_sigmas
    return {"t_list": list(sigmas), "sample_type": "sde"} if sigmas else None


def pipeline_configs(source: Source) -> dict[str, Fields]:
    """Return the published layout's config files that the source lacks or that must change, by relative path."""
    checkpoint, files = source.checkpoint, source.files
    is_published = checkpoint.description is not None and checkpoint.description.match(NETWORK_CONFIG)
    network = optional_config(source.root / NETWORK_CONFIG) if is_published else checkpoint.config.export()
    if checkpoint.resolution != usual_resolution(checkpoint.config):
        network["default_resolution"] = checkpoint.resolution
    configs = {NETWORK_CONFIG: _as_written(network, source)}

    scheduler = optional_config(files["scheduler"] / "scheduler_config.json") if "scheduler" in files else {}
    if (sampler := _sampler(source)) and not (is_published and scheduler.get("fixed_step_sampler_config")):
        euler = {"_class_name": "FlowMatchEulerDiscreteScheduler", "shift": 1.0, "stochastic_sampling": True}
        configs[SCHEDULER_CONFIG] = euler | {"fixed_step_sampler_config": sampler}
    elif not scheduler:
        configs[SCHEDULER_CONFIG] = UNIPC

    if SCHEDULER_CONFIG in configs or "model_index.json" not in files:
        index = optional_config(files["model_index.json"]) if "model_index.json" in files else {}
        index = index or pipeline_index("sound_tokenizer" in files)
        name = configs.get(SCHEDULER_CONFIG, scheduler).get("_class_name")
        configs["model_index.json"] = index | {"scheduler": ["diffusers", name]}
    return configs


def _source_model_section(source: Source) -> Fields | None:
    """Return the `model` section of the source's upstream config, if it has one that applies to these weights."""
    checkpoint = source.checkpoint
    places = [checkpoint.description] if checkpoint.description else []
    weights = checkpoint.weights
    if isinstance(weights, Path) and checkpoint.assets in (weights, weights.parent):
        places.append(weights / "config.json")
    models = (optional_config(place).get("model") for place in places)
    return next((m for m in models if isinstance(m, dict) and isinstance(m.get("config"), dict)), None)


def upstream_config(source: Source) -> Fields:
    """Return a config with upstream's `model.config` section, in which the EMA copy is switched off."""
    if model := deepcopy(_source_model_section(source)):
        if isinstance(ema := model["config"].get("ema"), dict):
            ema["enabled"] = False
        return {"model_type": "cosmos3_omni", "model": model}
    config = source.checkpoint.config

    def pick(*names: str) -> Fields:
        return {name: getattr(config, name) for name in names}

    release = next((release for release in RELEASES if release.has_towers_of(config)), None)
    tower = pick("qk_norm_for_text", "use_und_k_norm_for_gen") | {
        "include_visual": bool(source.encoder) and not config.is_nemotron,
        "base_config": {"json_file": release.backbone if release else None},
    }
    positions = pick("unified_3d_mrope_reset_spatial_ids", "unified_3d_mrope_temporal_modality_margin")
    fields = pick("action_gen", "num_embodiment_domains", "sound_gen", "sound_dim", "sound_latent_fps") | {
        "diffusion_expert_config": {
            **pick("base_fps", "enable_fps_modulation"),
            **positions,
            "patch_spatial": config.latent_patch_size,
        },
        "ema": {"enabled": False},
        "fixed_step_sampler_config": _sampler(source),
        "max_action_dim": config.action_dim,
        "resolution": source.checkpoint.resolution,
        "state_ch": config.latent_channel,
        "vlm_config": {"model_instance": {"config": tower}},
    }
    return {"model_type": "cosmos3_omni", "model": {"config": fields}}
