"""The reasoner's vision encoder and its processor, from transformers. Generation sees pixels through the VAE."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._compat import model_from_config
from ..errors import InputError
from .tokenizer import Tokenizer

_QWEN_PROCESSOR = {"patch_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_QWEN_PIXELS = {"image": (1 << 16, 1 << 24), "video": (1 << 12, 24 << 20)}
"""The least and the most pixels that Qwen's processors resize to, if the checkpoint has no config for them."""


class VisionEncoder(nn.Module):
    def __init__(self, config: Mapping[str, Any], nemotron: bool) -> None:
        """`config` is the checkpoint's root `config.json`."""
        super().__init__()
        sizes = {name: value for name, value in config["vision_config"].items() if name != "model_type"}
        self.projector: nn.Module | None = None
        if nemotron:
            from transformers.models.cosmos3_edge import modeling_cosmos3_edge as edge

            wanted = {name: config[name] for name in ("text_config", "projector_hidden_size") if name in config}
            edge_config = edge.Cosmos3EdgeConfig(vision_config=sizes, **wanted)
            self.visual = model_from_config(edge.Cosmos3EdgeVisionModel, edge_config.vision_config)
            self.projector = edge.Cosmos3EdgePatchMerger(edge_config)
        else:
            from transformers.models.qwen3_vl import modeling_qwen3_vl as qwen

            self.visual = model_from_config(qwen.Qwen3VLVisionModel, qwen.Qwen3VLVisionConfig(**sizes))
            del self.visual.rotary_emb  # `forward` builds it.

    def forward(self, patches: Tensor, grid: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return an embedding for each merged patch, and the DeepStack features, which only Qwen has.

        The reasoner tower adds one of those features after each of its first layers.
        """
        like = next(self.parameters())
        if self.projector is not None:
            return self.projector(self.visual(patches.to(like), grid.to(like.device)).last_hidden_state), []
        from transformers.models.qwen3_vl.modeling_qwen3_vl import Qwen3VLVisionRotaryEmbedding

        # No checkpoint stores the rotary frequencies. Building them here keeps them in float32, and computes them with
        # whichever arithmetic is active, native or portable.
        self.visual.rotary_emb = Qwen3VLVisionRotaryEmbedding(self.visual.config)
        output = self.visual(patches.to(like), grid.to(like.device))
        return output.pooler_output, output.deepstack_features


@dataclass(frozen=True)
class VisionInputs:
    """An image or a video, as the vision encoder takes it."""

    patches: Tensor
    grid: Tensor
    """The number of frames, rows and columns of patches, as a [1, 3] tensor."""
    merge: int
    """Each token stands for merge x merge patches."""
    pad: int
    """The id of the placeholder token that marks where the vision features go in the prompt."""


class Processor:
    """Resizes frames and cuts them into patches, and tokenizes the prompt with placeholders for them."""

    def __init__(self, root: Path, tokenizer: Tokenizer, nemotron: bool) -> None:
        import transformers

        def build(kind: str, cls: Any, file: str) -> Any:
            if (root / file).is_file() or (root / "processor_config.json").is_file():
                return cls.from_pretrained(root, local_files_only=True)
            size = dict(zip(("shortest_edge", "longest_edge"), _QWEN_PIXELS[kind], strict=True))
            return cls() if nemotron else cls(**_QWEN_PROCESSOR, size=size)

        if nemotron:
            processor_class = transformers.Cosmos3EdgeProcessor
            image_class, video_class = transformers.Cosmos3EdgeImageProcessor, transformers.Cosmos3EdgeVideoProcessor
        else:
            processor_class = transformers.Qwen3VLProcessor
            image_class, video_class = transformers.Qwen2VLImageProcessor, transformers.Qwen3VLVideoProcessor
        self._tokenizer = tokenizer
        self._inner = processor_class(
            image_processor=build("image", image_class, "preprocessor_config.json"),
            video_processor=build("video", video_class, "video_preprocessor_config.json"),
            tokenizer=tokenizer.inner,
        )
        if getattr(self._inner.video_processor, "cap_pixels_per_frame", False) is None:
            self._inner.video_processor.cap_pixels_per_frame = False  # As upstream; transformers' default may change.

    def __call__(self, text: str, frames: np.ndarray, fps: float | None) -> tuple[list[int], VisionInputs]:
        """Return the prompt's token ids and the vision encoder's inputs. `fps` is None for an image."""
        inner = self._inner
        kind = "video" if fps else "image"
        for token in (inner.image_token, inner.video_token):
            if token in text:
                raise InputError(f"the prompt holds {token}, which marks the place of the media")
        prompt = self._tokenizer.render([{"type": kind}, {"type": "text", "text": text}])
        if prompt.count(getattr(inner, f"{kind}_token")) != 1:
            raise InputError(f"the checkpoint's chat template has no place for the {kind}")
        pixels = torch.from_numpy(frames).permute(0, 3, 1, 2)
        media: dict[str, Any]
        if fps:
            metadata = {"fps": fps, "total_num_frames": len(frames), "frames_indices": [*range(len(frames))]}
            media = {
                "videos": [pixels],
                "video_metadata": [metadata],
                "do_sample_frames": False,
                "return_metadata": True,  # The timestamps in the prompt are made from it.
            }
        else:
            media = {"images": [pixels[0]]}
        try:
            done = inner(
                text=[prompt],
                **media,
                input_data_format="channels_first",
                add_special_tokens=False,
                return_tensors="pt",
            )
        except ValueError as error:
            raise InputError(f"the vision encoder cannot take this {kind}: {error}") from None
        patches = done["pixel_values_videos" if fps else "pixel_values"]
        merge, pad = getattr(inner, f"{kind}_processor").merge_size, getattr(inner, f"{kind}_token_id")
        return done["input_ids"][0].tolist(), VisionInputs(patches, done[f"{kind}_grid_thw"], merge, pad)
