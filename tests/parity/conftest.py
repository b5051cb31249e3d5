"""Small checkpoints that diffusers and transformers wrote themselves."""

import pytest
import torch

from cosmos_ref.checkpoint.source import EMBEDDED

SIZES = {
    "num_hidden_layers": 3,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": 512,
}
FAMILY = {
    "edge": {"hidden_act": "relu2", "rms_norm_eps": 1e-5},
    "qwen": {"hidden_act": "silu", "rms_norm_eps": 1e-6},
}
THETA = {"edge": 1e8, "qwen": 5e6}
SECTIONS = [6, 5, 5]


def stir(module):
    """Library initialisation leaves norms at one and most weights tiny, which would hide a swapped or missing one."""
    generator = torch.Generator().manual_seed(1)
    for name, parameter in module.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        scale = 1 if "embed_tokens" in name else 0.2 if parameter.ndim == 1 else parameter[0].numel() ** -0.5
        parameter.data = 1 + 0.3 * noise if "norm" in name else noise * scale
    return module.eval()


def tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(EMBEDDED / "tiny-edge/text_tokenizer")


def make_pipeline(family, **changes):
    from diffusers import AutoencoderKLWan, Cosmos3OmniPipeline, Cosmos3OmniTransformer, UniPCMultistepScheduler

    special = {
        "edge": {"qk_norm_for_text": False, "use_und_k_norm_for_gen": True},
        "qwen": {"sound_gen": True, "sound_dim": 8},
    }[family]
    config = {
        "rope_theta": THETA[family],
        "rope_scaling": {"mrope_section": SECTIONS},
        "action_gen": True,
        "action_dim": 8,
    }
    config |= {"latent_channel": 6, "patch_latent_dim": 24}
    vae = AutoencoderKLWan(
        base_dim=4,
        z_dim=6,
        num_res_blocks=1,
        is_residual=True,
        in_channels=12,
        out_channels=12,
        patch_size=2,
        scale_factor_spatial=16,
        latents_mean=[0.1, -0.2, 0.3, 0.0, 0.5, -0.4],
        latents_std=[0.5, 1.1, 0.7, 0.9, 1.6, 0.4],
    )
    return Cosmos3OmniPipeline(
        transformer=stir(Cosmos3OmniTransformer(**SIZES | FAMILY[family] | special | config | changes)),
        text_tokenizer=tokenizer(),
        vae=stir(vae),
        scheduler=UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0),
        enable_safety_checker=False,
        use_native_flow_schedule=True,
    )


def make_reasoner(family):
    import transformers

    rope = {"rope_type": "default", "rope_theta": THETA[family], "mrope_section": SECTIONS}
    text = SIZES | FAMILY[family] | {"rope_parameters": rope, "pad_token_id": None}
    vision = {"hidden_size": 16, "intermediate_size": 16}
    pads = tokenizer().convert_tokens_to_ids(["<|image_pad|>", "<|video_pad|>"])
    shared = {"text_config": text, "image_token_id": pads[0], "video_token_id": pads[1]}
    if family == "edge":
        vision |= {"num_hidden_layers": 1, "num_attention_heads": 2}
        config = transformers.Cosmos3EdgeConfig(vision_config=vision, projector_hidden_size=16, **shared)
        return stir(transformers.Cosmos3EdgeForConditionalGeneration(config))
    vision |= {"depth": 3, "num_heads": 2, "out_hidden_size": 48, "deepstack_visual_indexes": [0, 2]}
    config = transformers.Cosmos3OmniConfig(vision_config=vision, **shared)
    return stir(transformers.Cosmos3OmniForConditionalGeneration(config))


@pytest.fixture(params=FAMILY)
def family(request):
    return request.param
