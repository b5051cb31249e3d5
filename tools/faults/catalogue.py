"""The faults to plant. Each lists the cases that should catch it, and what they must say about where it is."""

import re

from .changes import Change, StateDict, Trial, configure, edit, rename, weights

IMAGE = "test_goldens.py::test_text2image[tiny-edge-float32]"
TEXT = "test_goldens.py::test_reasoner[tiny-nano-float32]"
KEYS = "test_keys.py::test_embedded_checkpoints_are_covered[full-tiny-edge]"
NATIVE = "test_native.py::test_native_golden[reasoner-tiny-edge]"
BATCHED = "test_equivalence.py::test_batched_cfg_equals_sequential[float32-tiny-edge]"
PINNED = ("-o", "golden_pinned=system=*", "--golden-no-recheck")
MLP = "F.relu(up).square() if"
ATTEND = "    return F.scaled_dot_product_attention(q[None]"


def mode(name: str, checkpoint: str = "tiny-edge") -> str:
    """Return the gate's case for one model mode."""
    return f"test_modes.py::test_mode[{checkpoint}-{name}]"


def at(
    stage: str | None = None, module: str | None = None, step: int | None = None, verdict: str = "code changed"
) -> tuple[str, ...]:
    """Return the patterns of a verdict that traces a fault to a stage and, if given, to a step and a module.

    With no `stage`, the difference begins after the last stage.
    """
    place = "every stage is equal" if stage is None else f"first stage that differs: '{stage}'"
    if step:
        place += f", step {step}:"
    if module:
        return verdict, place, rf"first module that differs: \S*{re.escape(module)} \((given|before)"
    return verdict, place


def fault(
    name: str,
    change: Change | list[Change],
    test: str | list[str],
    says: tuple[str, ...],
    options: tuple[str, ...] = Trial.options,
) -> Trial:
    """Make the trial of a fault from one change or several, and one case or several."""
    changes = change if isinstance(change, list) else [change]
    tests = test if isinstance(test, list) else [test]
    return Trial(name, changes, tests, says, options)


def _one_ulp(state: StateDict) -> None:
    import torch

    state["layers.1.mlp_moe_gen.up_proj.weight"].view(torch.int16)[5, 7] += 1


def _surplus(state: StateDict) -> None:
    """Add a third layer, which the model does not have."""
    for key in [key for key in state if key.startswith("layers.1.")]:
        state[key.replace("layers.1.", "layers.2.")] = state[key].clone()


def _compiled(state: StateDict) -> None:
    """Name one layer's keys as `torch.compile` does when it wraps that layer."""
    for key in [key for key in state if key.startswith("layers.1.")]:
        state[key.replace("layers.1.", "layers.1._orig_mod.")] = state.pop(key)


PAD_TEXTS = """        if isinstance(self.branches[0], Branch):
            most = max(branch.text.keys[0].shape[1] for branch in self.branches)
            for text in (branch.text for branch in self.branches):
                for cache in (text.keys, text.values):
                    cache[layer] = F.pad(cache[layer], (0, 0, 0, most - cache[layer].shape[1]))
        lengths = [branch.length"""

REPORTED = [
    fault(
        "a single-process load builds the training mesh",
        edit("parallel/dims.py", "cfgp, enable_inference_mode=True)", "cfgp, enable_inference_mode=False)"),
        "test_mesh.py::test_commands_create_no_process_group[reasoner]",
        (r"FAILED \S*test_commands_create_no_process_group\[reasoner\]", "RANK expected"),
    ),
    fault(
        "--use-batched-cfg never reaches the model",
        edit("runtime/pipelines.py", "if components.plan.settings.use_batched_cfg else", "if False else"),
        BATCHED,
        (r"FAILED \S*test_batched_cfg_equals_sequential", "changed nothing that it should have"),
    ),
    *(
        fault(
            f"a reasoner run builds {what}",
            edit(
                "parts.py",
                "for key in OVERRIDE_KEYS.values()]",
                f"for key in OVERRIDE_KEYS.values() if {flag!r} not in key]",
            ),
            "test_memory.py::test_pruning_drops_exactly_what_the_reasoner_never_reads[tiny-edge]",
            (rf"resident and unused:\nE +{module} +[\d,]+ ",),
        )
        for what, flag, module in (
            ("the VAE", "load_vision_tokenizer", "vae"),
            ("the generation tower", "include_gen_pathway", r"model\.generator"),
        )
    ),
    fault(
        "k_norm_und_for_gen is not built",
        edit("model/network.py", "if config.has_text_key_norm else", "if False else"),
        KEYS,
        ("unexpected in the checkpoint", r"layers\.0\.self_attn\.k_norm_und_for_gen"),
    ),
    fault(
        "k_norm_und_for_gen is loaded but not applied",
        edit("model/attention.py", "if self.key_norms is None else", "if True else"),
        IMAGE,
        (*at("text keys and values", step=1), r"no longer called: \S*text_key_norms\.0"),
    ),
    fault(
        "the sigma grid is Karras's",
        edit("generate/unipc.py", "(1 - i / steps) for", "(1 - 0.6 * i / steps) ** 7 for"),
        IMAGE,
        at("schedule"),
    ),
    fault("the sigma grid has another end point", edit("generate/unipc.py", "0.999", "0.9999"), IMAGE, at("schedule")),
    fault(
        "image patches are in another order",
        edit(
            "model/encoder.py",
            "        merge, pad = ",
            '        columns = int(done[f"{kind}_grid_thw"][0, 2])\n'
            "        blocks = patches.view(-1, 2, columns // 2, 2, patches.shape[1]).transpose(1, 2)\n"
            "        patches = blocks.reshape_as(patches)\n"
            "        merge, pad = ",
        ),
        mode("reasoner_image"),
        at("vision input"),
    ),
    fault(
        "batched CFG attends to the shorter prompt's padding",
        edit("model/attention.py", "        lengths = [branch.length", PAD_TEXTS),
        [BATCHED, "test_goldens.py::test_text2image[tiny-edge-json-batched]"],
        ("AssertionError: batched differs from sequential", *at("velocity", "generator.layers.0.self_attn", 1)),
    ),
    fault(
        "a sampler ignores its generator",
        edit("generate/reasoner.py", ", 1, generator=generator)", ", 1)"),
        "test_goldens.py::test_reasoner[tiny-edge-sampled]",
        ("not repeatable\n +cause: the global RNG was used",),
        options=(),
    ),
    fault(
        "a fast kernel fails and returns noise",
        edit(
            "model/attention.py",
            ATTEND,
            "    if not causal and not torch._C._len_torch_dispatch_stack():\n"
            f"        return torch.randn_like(q)\n{ATTEND}",
        ),
        "test_native.py::test_native_is_within_tolerance_of_portable[text2image-tiny-edge]",
        ("native is outside the tolerance of portable", r"first module beyond it: \S*generator\.layers\.0\.self_attn"),
    ),
    fault(
        "the checkpoint holds a layer more than the model",
        weights(_surplus),
        KEYS,
        ("unexpected in the checkpoint", r"layers\.2 \(\d+ keys\)"),
    ),
    fault(
        "a float32 weight would be narrowed to bfloat16",
        weights(lambda state: state.update({"norm.weight": state["norm.weight"].float() + 1e-4})),
        KEYS,
        ("of another dtype", r"norm\.weight: expected bfloat16, stored float32"),
    ),
    fault(
        "_orig_mod sits in the middle of names",
        weights(_compiled),
        KEYS,
        ("wrapper segment '_orig_mod'", "The real load would fail"),
    ),
    fault(
        "the head is tied in the config but not in memory",
        [
            weights(lambda state: state.pop("lm_head.weight")),
            edit(
                "checkpoint/embedded/tiny-edge/config.json", '"model_type"', '"tie_word_embeddings": true, "model_type"'
            ),
        ],
        KEYS,
        (r"missing from the checkpoint:\n +lm_head\.weight", "does not share its memory"),
    ),
    fault(
        "a buffer outside the state dict is never filled",
        edit(
            "model/heads.py",
            "        self.scale = config",
            '        self.register_buffer("periods", torch.ones(8), persistent=False)\n        self.scale = config',
        ),
        "test_filled.py::test_loading_fills_every_tensor[tiny-edge]",
        (r"time_embedder\.periods': 'buffer",),
    ),
    fault(
        "TF32 is on in another container",
        configure('import torch\ntorch.backends.cuda.matmul.fp32_precision = "tf32"'),
        NATIVE,
        ("environment changed\n +tf32_matmul: False -> True",),
        options=PINNED,
    ),
]

OTHERS = [
    fault(
        "one weight moves by one ulp",
        weights(_one_ulp),
        IMAGE,
        at("velocity", "generator.layers.1.mlp.up_proj", 1, "inputs or weights changed"),
    ),
    fault(
        "one activation moves by one ulp",
        edit(
            "model/heads.py",
            "        return F.linear(x, self.linear_2.weight.float(), self.linear_2.bias.float())",
            "        x = F.linear(x, self.linear_2.weight.float(), self.linear_2.bias.float())\n"
            "        return x.nextafter(x + 1)",
        ),
        IMAGE,
        at("velocity", "vision.time_embedder", 1),
    ),
    fault(
        "RMSNorm has another epsilon",
        edit("model/tower.py", "= config.rms_norm_eps,", "= 2 * config.rms_norm_eps,"),
        TEXT,
        at("logits", "reasoner.layers.0.input_layernorm", 1),
    ),
    fault(
        "bfloat16 is rounded after the norm's weight, not before",
        edit("model/tower.py", "if self.scale_before_cast or x.dtype is torch.float32:", "if True:"),
        "test_goldens.py::test_reasoner[tiny-nano-bfloat16]",
        at("logits", "reasoner.layers.0.input_layernorm", 1),
    ),
    fault(
        "the MLP's ReLU is not squared",
        edit("model/tower.py", MLP, "F.relu(up) if"),
        IMAGE,
        at("text keys and values", "reasoner.layers.0.mlp", 1),
    ),
    fault(
        "the same, while the classes and a module are renamed",
        [
            edit("model/tower.py", MLP, "F.relu(up) if"),
            rename("Cosmos3(?=[().:,\\]\\n])", "Network"),
            rename("text_key_norms", "norms"),
        ],
        IMAGE,
        (*at("text keys and values", step=1), r"first module that differs: \S*reasoner\.layers\.0\.mlp"),
    ),
    fault(
        "a residual connection is lost",
        edit("model/tower.py", "return x + self.mlp(", "return self.mlp("),
        TEXT,
        at("logits", "reasoner.layers.0", 1),
    ),
    fault(
        "RoPE turns the other way",
        edit("model/rope.py", "(-sin, sin)", "(sin, -sin)"),
        TEXT,
        at("logits", "reasoner.layers.0.self_attn", 1),
    ),
    fault(
        "decoding misses the newest key",
        edit(
            "model/attention.py",
            "keys[:, : self.filled], values[:, : self.filled]",
            "keys[:, : self._start or self.filled], values[:, : self._start or self.filled]",
        ),
        TEXT,
        at("logits", "reasoner.layers.0.self_attn", 2),
    ),
    fault(
        "decoding reads a cache row that was never written",
        [
            edit(
                "model/attention.py",
                "= k.new_empty(shape), v.new_empty(shape)",
                "= k.new_zeros(shape), v.new_empty(shape)",
            ),
            edit(
                "model/attention.py",
                "        values[:, self._start : self.filled] = v",
                "        values[:, 1 + self._start : self.filled] = v[:, 1:]",
            ),
        ],
        TEXT,
        (r"cause: uninitialised memory|first module that differs: \S*reasoner\.layers\.0\.self_attn ",),
        options=(),
    ),
    fault(
        "the last layer is skipped",
        edit("model/tower.py", "enumerate(self.layers)", "enumerate(self.layers[:-1])"),
        TEXT,
        (*at("logits", step=1), r"no longer called: \S*reasoner\.layers\.1\."),
    ),
    fault(
        "the vision encoder's deeper features are dropped",
        edit("model/tower.py", "if index < len(deepstack_features):", "if False:"),
        mode("reasoner_image", "tiny-nano"),
        at("logits", "Cosmos3.reasoner", 1),
    ),
    fault(
        "late timesteps are clamped",
        edit("model/heads.py", "(timesteps.float() *", "(timesteps.float().clamp(min=600) *"),
        IMAGE,
        at("velocity", "vision.time_embedder", 4),
    ),
    fault(
        "the action head takes the wrong domain's bias",
        edit("model/heads.py", "self.bias.weight[domain]", "self.bias.weight[0]"),
        mode("wam"),
        at("velocity", "action.proj_in", 1),
    ),
    fault(
        "guidance starts from the conditional branch",
        edit("generate/guidance.py", "guided = unconditional +", "guided = conditional +"),
        IMAGE,
        (*at("velocity", step=1), "no traced module differs"),
    ),
    fault(
        "the noise comes from another generator",
        edit("generate/diffusion.py", "np.random.RandomState(seed)", "np.random.default_rng(seed)"),
        IMAGE,
        at("noise"),
    ),
    fault(
        "the prompt loses its closing token",
        edit("model/tokenizer.py", "self.eos, start]", "start]"),
        IMAGE,
        at("prompt ids"),
    ),
    fault(
        "the sampler's second-order term is halved",
        edit("generate/unipc.py", "(0.5 / r)", "(0.25 / r)"),
        IMAGE,
        (*at("velocity", step=3), r"vision\.proj_in \(it is given other tensors"),
    ),
    fault(
        "the VAE's latents are not denormalised",
        edit("model/vae.py", "/ scale + mean)", "/ scale)"),
        IMAGE,
        (*at(), r"post_quant_conv \(it is given other tensors"),
    ),
    fault(
        "pixels are scaled by 128",
        edit("generate/conditioning.py", "/ 127.5", "/ 128"),
        mode("image2video"),
        at("conditioning pixels"),
    ),
    fault(
        "the sound posterior's mean replaces its sample",
        edit("model/sound.py", ".sample(generator)", ".mode()"),
        mode("audio_image2video", "tiny-nano"),
        at("conditioning sound latents"),
    ),
]
FILES = "test_infer.py::test_every_kind_of_file_holds_its_output"
TEXT_GUARD = "test_guardrails.py::test_each_text_guardrail_acts_on_the_prompt_the_negative_prompt_and_the_reply"
DEFAULT_PATH = [
    fault(
        "the kernel for a few rows swaps the halves of a word",
        edit("speed/few_rows.py", "b[0] * even + b[1] * odd", "b[0] * odd + b[1] * even"),
        "test_kernels.py::test_linear[emulated-(1030, 1028, False)-True]",
        ("Tensor-likes are not close",),
    ),
    fault(
        "a widened block takes the first block's bias",
        edit("speed/layers.py", "bias[start : start + step]", "bias[: len(block)]"),
        "test_kernels.py::test_linear[absent-(1024, 4100, True)-True]",
        ("Tensor-likes are not close",),
    ),
    fault(
        "attention in blocks has another scale",
        edit("speed/attention.py", "q.shape[2] ** -0.5", "(q.shape[2] + 1) ** -0.5"),
        "test_kernels.py::test_attention_is_as_exact_as_the_fused_kernel[emulated-70-600]",
        (r"FAILED \S*test_attention_is_as_exact",),
    ),
    fault(
        "a mapped weight starts one word early",
        edit("checkpoint/mapped.py", "offset=chunk.start,", "offset=chunk.start - 4,"),
        "test_infer.py::test_large_weights_are_mapped_and_take_the_fast_kernels",
        ("infer differs from the engine",),
    ),
    fault(
        "compiled decoding does not see the newest key",
        edit("speed/compiled.py", "<= places[:, None]", "< places[:, None]"),
        "test_compiled.py::test_answers_of_mixed_length_come_from_one_graph[tiny-edge]",
        ("compiled decoding differs from eager",),
    ),
    fault(
        "the reply is not shown to the guardrails",
        edit("runtime/engine.py", 'result, result.outputs["reasoner_text"])', "result, result.sample.prompt)"),
        f"{TEXT_GUARD}[qwen3guard]",
        ("the reply was not blocked",),
    ),
    fault(
        "only the first frame is blurred",
        edit("guardrails/face_blur.py", "in pixels.unbind(1):", "in pixels.unbind(1)[:1]:"),
        "test_face_blur.py::test_every_saved_frame_is_blurred_unless_it_is_turned_off[5-vision.mp4]",
        ("a saved frame is not blurred",),
    ),
    fault(
        "the JPEG is upside down",
        edit("outputs/encode.py", "_frame(pixels, 0).numpy()", "_frame(pixels, 0).flip(0).numpy()"),
        FILES,
        ("the JPEG is not the picture",),
    ),
    fault(
        "the MP4 swaps red and blue",
        edit("outputs/encode.py", 'format="rgb24"', 'format="bgr24"'),
        FILES,
        ("the MP4 is not the clip",),
    ),
    fault(
        "every output has the first one's seed",
        edit("plan.py", "sample.seed + i,", "sample.seed,"),
        FILES,
        ("infer differs from the engine",),
    ),
    fault(
        "conversion takes the EMA weights although they are declined",
        edit("cli/commands/convert.py", "use_ema_weights=settings.use_ema_weights", "use_ema_weights=True"),
        "test_convert.py::test_the_ema_choice_and_the_cast[tiny-edge-no-ema]",
        ("does not hold the weights that were chosen",),
    ),
]
FAULTS = REPORTED + OTHERS + DEFAULT_PATH
