"""Reading the images, videos, sound and actions that samples name."""

import io

import av
import numpy as np
import pytest
import torch
from PIL import Image

from cosmos_ref import InputError
from cosmos_ref.outputs.encode import mp4
from cosmos_ref.samples.actions import read_actions
from cosmos_ref.samples.media import read_frames, read_sound, sample_frames
from tests import media

PICTURE = media.frames(1, 21, 34)


def saved(path, image, **options):
    image.save(path, **options)
    return read_frames(str(path))


def test_images_as_people_save_them(tmp_path):
    rgb, grey = Image.fromarray(PICTURE[0]), PICTURE[0, ..., 0]
    turned = Image.Exif()
    turned[0x0112] = 6
    assert (saved(tmp_path / "a b.PNG", rgb.convert("RGBA")) == PICTURE).all()
    assert (saved(tmp_path / "é.webp", rgb, lossless=True) == PICTURE).all()
    assert (saved(tmp_path / "c.png", rgb.rotate(90, expand=True), exif=turned) == PICTURE).all()
    for image in (Image.fromarray(grey), Image.fromarray(grey.astype("uint16") * 257)):
        assert (saved(tmp_path / "d.png", image) == PICTURE[..., :1]).all()


def test_videos_of_odd_size_from_either_end_and_rotated(tmp_path):
    path, frames = str(media.write_video(tmp_path / "a.mp4", 7, 21, 35)), media.frames(7, 21, 35)
    assert (read_frames(path, 5) == frames[:5]).all() and (read_frames(path, 5, "last") == frames[2:]).all()
    assert len(read_frames(path, 99)) == 7
    chosen, fps = sample_frames(path, 2)
    assert (chosen == frames[::2]).all() and fps == pytest.approx(4 / 7 * 6)
    rotated = str(media.write_video(tmp_path / "b.mp4", 1, 21, 35, rotation=90))
    assert (read_frames(rotated)[0] == np.rot90(frames[0])).all()


def test_a_variable_rate_video_gives_each_frame_once(tmp_path):
    frames = media.frames(6, 16, 24)
    with av.open(str(tmp_path / "a.mp4"), "w") as container:
        stream = container.add_stream("libx264rgb", 30, {"crf": "0"}, height=16, width=24, pix_fmt="rgb24")
        for pixels, tick in zip(frames, (0, 1, 2, 20, 21, 59), strict=True):
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts = tick
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    assert (read_frames(str(tmp_path / "a.mp4"), 9) == frames).all()
    assert sample_frames(str(tmp_path / "a.mp4"), 2)[1] == pytest.approx(2, rel=0.1)  # Four frames of two seconds.


def test_sound_is_resampled_and_fitted(tmp_path):
    sound = read_sound(str(media.write_sound(tmp_path / "a.wav", 2400, 24000, 1)), 48000, 2, 6000)
    assert sound.shape == (2, 6000) and (sound[0] == sound[1]).all()
    assert sound[0, 4700:4790].any() and not sound[:, 4810:].any()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.png", b""),
        ("a.png", b"\x89PNG\r\n\x1a\n"),
        ("a.mp4", b"text"),
        ("a.mp4", b"ffconcat version 1.0\nfile b.mp4\n"),
    ],
)
def test_damaged_media_and_playlists_are_named(tmp_path, name, content):
    media.write_video(tmp_path / "b.mp4")
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"cannot read .*{name}"):
        read_frames(str(tmp_path / name))


def test_too_many_pixels_are_refused_before_decoding(tmp_path):
    with pytest.raises(InputError, match="9000x9000; the limit"):
        saved(tmp_path / "a.png", Image.new("1", (9000, 9000)))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[[1, 2]]", "holds 1 steps, but action_chunk_size is 2"),
        ("[[1, 2], [3]]", "step 1 has 1 values, but the action width is 2"),
        ("[[1, 2], [3, NaN]]", "finite"),
        ('{"a": 1}', "not an array"),
    ],
)
def test_bad_actions(tmp_path, text, message):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(InputError, match=message):
        read_actions(tmp_path / "a.json", 2, 2)


def test_an_mp4_plays_back_its_frames_and_sound():
    pixels = torch.linspace(0.1, 0.9, 15).view(3, 5, 1, 1).expand(3, 5, 32, 48)
    tone = torch.sin(torch.arange(24000) * torch.tensor([[0.05], [0.11]])) / 2
    data = mp4(pixels, 10, 10, tone, 48000)
    with av.open(io.BytesIO(data)) as container:
        assert (container.streams.video[0].average_rate, container.streams.video[0].codec_context.profile) == (
            10,
            "High",
        )
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
    with av.open(io.BytesIO(data)) as container:
        heard = np.concatenate([frame.to_ndarray() for frame in container.decode(audio=0)], 1)
    assert np.abs(frames - 255 * pixels.permute(1, 2, 3, 0).numpy()).max() < 5
    assert np.abs(heard[:, 2000:22000] - tone[:, 2000:22000].numpy()).mean() < 0.01
