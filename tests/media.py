"""Media for tests: lossless, asymmetric, not square, and the same on every machine."""

import json
import threading
import wave
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
from PIL import Image


def frames(count, height, width):
    t, y, x, c = np.ogrid[:count, :height, :width, :3]
    return ((x * (3 + c) + y * y // 5 + t * (17 + 5 * c) + 90 * ((x + 2 * t) // 11 % 2) + 60 * c) % 256).astype("uint8")


def write_image(path, height=45, width=70):
    Image.fromarray(frames(1, height, width)[0]).save(path)
    return path


def write_video(path, count=9, height=44, width=70, fps=6, rotation=0):
    import av

    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264rgb", fps, {"crf": "0", "preset": "ultrafast"})
        codec = stream.codec_context
        codec.height, codec.width, codec.pix_fmt = height, width, "rgb24"
        if rotation:
            stream.set_display_rotation(rotation)
        for frame in frames(count, height, width):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode(None))
    return path


def write_sound(path, length=9000, rate=48000, channels=2):
    t, c = np.ogrid[:length, :channels]
    samples = (t * (131 + 200 * c) % 20011 - 10000 + t * t % 997).astype("<i2")
    with wave.open(str(path), "wb") as file:
        file.setparams((channels, 2, rate, 0, "NONE", ""))
        file.writeframes(samples.tobytes())
    return path


def write_actions(path, steps=8, width=2):
    path.write_text(json.dumps([[(step * 7 + i * 3) % 11 / 8 - 0.5 for i in range(width)] for step in range(steps)]))
    return path


def modes(folder):
    """The fields of a small sample for each way to run, with its media in `folder`."""
    image, video = write_image(folder / "image.png"), write_video(folder / "video.mp4")
    clip = {"resolution": "64", "num_frames": 9, "fps": 12, "num_steps": 3, "negative_prompt": "blur"}
    action = {"domain_name": "pusht", "image_size": 64, "action_chunk_size": 8, "fps": 5, "num_steps": 3}
    question = {"model_mode": "reasoner", "prompt": "What is this?", "max_new_tokens": 8}
    each = {
        "text2video": clip,
        "image2video": clip | {"vision_path": image},
        "video2video": clip | {"vision_path": video, "condition_video_keep": "last"},
        "image2image": {"vision_path": image, "resolution": "64", "aspect_ratio": "4,3", "num_steps": 3},
        "sound": clip | {"model_mode": "text2video", "enable_sound": True, "fps": 30},
        "audio_image2video": clip | {"vision_path": image, "sound_path": write_sound(folder / "sound.wav"), "fps": 30},
        "forward_dynamics": action | {"vision_path": image, "action_path": write_actions(folder / "actions.json")},
        "inverse_dynamics": action | {"vision_path": video},
        "wam": action | {"vision_path": video, "guidance": 2},
        "reasoner_image": question | {"vision_path": image},
        "reasoner_video": question | {"vision_path": video},
    }
    return {name: {"name": name, "model_mode": name, "prompt": "it moves", "seed": 0} | f for name, f in each.items()}


MODES = (
    "text2video image2video video2video image2image forward_dynamics inverse_dynamics wam reasoner_image reasoner_video"
).split()
SOUND_MODES = ["sound", "audio_image2video"]
EVERY_MODE = [("tiny-edge", mode) for mode in MODES] + [("tiny-nano", mode) for mode in MODES + SOUND_MODES]


class QuietFiles(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@contextmanager
def serving(folder, handler=QuietFiles):
    """The URL of a server on the loopback interface."""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
