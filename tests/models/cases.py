"""Other people's models, unchanged. Each case loads its model and returns it with a function that runs it.

Loading belongs inside `portable()` too: constructors compute buffers, such as rotary frequencies.
"""

import torch
import transformers

from cosmos_ref.checkpoint.source import EMBEDDED


def _load(kind, name, dtype, device):
    return kind.from_pretrained(name, dtype=dtype).to(device).eval()


def picture(dtype, device):
    """Rings and stripes, made of integers."""
    y, x = torch.meshgrid(torch.arange(224), torch.arange(224), indexing="ij")
    channels = torch.stack((((x - 90) ** 2 + (y - 120) ** 2) // 40, x * 3 + y, (x // 28 + y // 28) * 128))
    return ((channels % 256 - 128) / 128)[None].to(device, dtype)


def smollm(dtype, device):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, tokenizer = (
        _load(transformers.AutoModelForCausalLM, name, dtype, device),
        transformers.AutoTokenizer.from_pretrained(name),
    )
    turns = [{"role": "user", "content": "Tell me about gravity."}]
    prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt").to(device)

    def run(seed):
        options = {"max_new_tokens": 12, "output_logits": True, "return_dict_in_generate": True}
        greedy = model.generate(**prompt, do_sample=False, **options)
        torch.manual_seed(seed)
        sampled = model.generate(**prompt, do_sample=True, temperature=1.2, top_p=0.95, **options)
        return {
            "greedy": tokenizer.decode(greedy.sequences[0, -12:]),
            "logits": torch.stack(greedy.logits),
            "sampled": tokenizer.decode(sampled.sequences[0, -12:]),
            "sampled logits": torch.stack(sampled.logits),
        }

    return model, run


def _classifier(name):
    def case(dtype, device):
        model = _load(transformers.AutoModelForImageClassification, name, dtype, device)
        return model, lambda seed: {"logits": model(picture(dtype, device)).logits}

    return case


def whisper(dtype, device):
    model = _load(transformers.WhisperForConditionalGeneration, "openai/whisper-tiny", dtype, device)
    extractor = transformers.WhisperFeatureExtractor.from_pretrained("openai/whisper-tiny")
    time = torch.arange(32_000)
    sound = (time * time // 400 % 512 - 256).abs() / 512 - 0.25  # A rising triangle wave.

    def run(seed):
        features = extractor(sound.numpy(), sampling_rate=16_000, return_tensors="pt").input_features.to(device, dtype)
        encoded = model.get_encoder()(features)
        tokens = model.generate(encoder_outputs=encoded, language="en", max_new_tokens=6)
        logits = model(encoder_outputs=encoded, decoder_input_ids=tokens).logits
        return {"features": features, "encoded": encoded.last_hidden_state, "tokens": tokens, "logits": logits}

    return model, run


def diffusers_cosmos3(dtype, device):
    from diffusers import Cosmos3OmniPipeline

    pipeline = Cosmos3OmniPipeline.from_pretrained(EMBEDDED / "tiny-edge", dtype=dtype).to(device)
    pipeline.set_progress_bar_config(disable=True)
    if dtype is torch.float64:  # diffusers holds it at float32.
        pipeline.transformer.time_embedder.float()

    def run(seed, latents=None):
        options = {"num_frames": 5, "height": 64, "width": 96, "num_inference_steps": 5, "output_type": "pt"}
        return {
            "video": pipeline(
                "a red circle", generator=torch.Generator(device).manual_seed(seed), latents=latents, **options
            ).video
        }

    return {"transformer": pipeline.transformer, "vae": pipeline.vae}, run


CASES = {
    "smollm2": smollm,
    "resnet18": _classifier("microsoft/resnet-18"),
    "vit-base": _classifier("google/vit-base-patch16-224"),
    "whisper-tiny": whisper,
    "diffusers-cosmos3": diffusers_cosmos3,
}
SEEDED = ("smollm2", "diffusers-cosmos3")
