"""Encodes pixels and sound as the bytes of a JPEG or an MP4."""

import io

import torch
from PIL import Image
from torch import Tensor

AAC_BIT_RATE = 256_000
MAX_CRF = 51


def _frame(pixels: Tensor, index: int) -> Tensor:
    return (pixels[:, index] * 255).to(torch.uint8).permute(1, 2, 0).contiguous()


def jpeg(pixels: Tensor, quality: int) -> bytes:
    """Encode `pixels`, [3, 1, height, width] in [0, 1], as a JPEG."""
    buffer = io.BytesIO()
    Image.fromarray(_frame(pixels, 0).numpy()).save(buffer, "JPEG", quality=quality)
    return buffer.getvalue()


def mp4(pixels: Tensor, fps: int, quality: int, sound: Tensor | None = None, rate: int = 0) -> bytes:
    """Encode `pixels`, [3, frames, height, width] in [0, 1], as H.264 in an MP4. `quality` is from 0 to 10.

    `sound`, [channels, samples] at the sample rate `rate`, becomes an AAC track.
    """
    import av

    buffer = io.BytesIO()
    with av.open(buffer, "w", format="mp4") as container:
        # A constant rate factor (CRF) of 0 would switch to a lossless profile, which browsers do not play.
        video = container.add_stream("libx264", fps, {"crf": str(max(MAX_CRF * (10 - quality) // 10, 1))})
        codec = video.codec_context
        codec.height, codec.width, codec.pix_fmt = pixels.shape[2], pixels.shape[3], "yuv420p"
        if sound is not None:
            layout = ("mono", "stereo")[len(sound) - 1]
            audio = container.add_stream("aac", rate, layout=layout, bit_rate=AAC_BIT_RATE)
            track = av.AudioFrame.from_ndarray(sound.numpy(), format="fltp", layout=layout)
            track.sample_rate, track.pts = rate, 0
            container.mux([*audio.encode(track), *audio.encode(None)])
        for index in range(pixels.shape[1]):
            container.mux(video.encode(av.VideoFrame.from_ndarray(_frame(pixels, index).numpy(), format="rgb24")))
        container.mux(video.encode(None))
    return buffer.getvalue()
