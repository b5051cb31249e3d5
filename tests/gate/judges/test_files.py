"""Whatever a written file holds counts, for `regress diff` and for a gated command alike."""

import json
import shutil
import struct
import zlib
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from PIL import Image, ImageCms

from cosmos_ref.outputs.encode import jpeg, mp4
from regression.cli import main
from regression.golden.record import Record
from regression.outputs.decoding import file_md5
from regression.plugin.command import CommandCase
from regression.rerun import launch
from tests import media
from tests.project import fails, run

FRAMES = media.frames(6, 32, 32)
PIXELS = FRAMES[0]


def deep_png(folder, changed, channels=3):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    values = (np.dstack([PIXELS, PIXELS])[..., :channels].astype(int) * 256 + changed).astype(">u2")
    header = struct.pack(">IIBBBBB", 32, 32, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.tobytes() for row in values))
    (folder / "a.png").write_bytes(
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")
    )


def deep_tiff(folder, changed):
    encoder = av.CodecContext.create("tiff", "w")
    encoder.width, encoder.height, encoder.pix_fmt = 32, 32, "rgb48le"
    (packet,) = encoder.encode(av.VideoFrame.from_ndarray(PIXELS.astype("u2") * 256 + np.uint16(changed), "rgb48le"))
    (folder / "a.tiff").write_bytes(bytes(packet))


def picture(name, pixels=PIXELS, mode=None, **options):
    return lambda folder: Image.fromarray(pixels, mode).save(folder / name, **options)


def rotated(orientation):
    (exif := Image.Exif())[274] = orientation
    return picture("a.jpg", exif=exif)


def animation(name, **options):
    return picture(name, save_all=True, append_images=[Image.fromarray(255 - PIXELS)], **options)


def video(name="a.mov", frames=FRAMES, form="rgb24", codec="png", stored=None, times=range(6), more=(), edit=None):
    def write(folder):
        with av.open(folder / name, "w") as container:
            streams = [container.add_stream(codec, 10, width=32, height=32, pix_fmt=stored or form) for _ in (0, *more)]
            if edit:
                edit(streams[0])
            for stream, pictures in zip(streams, (frames, *more), strict=True):
                for time, pixels in zip(times, pictures, strict=True):
                    (frame := av.VideoFrame.from_ndarray(pixels, form)).pts = time
                    container.mux(stream.encode(frame))
                container.mux(stream.encode(None))

    return write


def with_alpha(level):
    return np.concatenate([FRAMES, np.full((6, 32, 32, 1), level, np.uint8)], -1)


def stretched(stream):
    stream.codec_context.sample_aspect_ratio = Fraction(2, 1)


def linked(folder, changed):
    (real := folder.with_name(f"{folder.name}-real")).mkdir()
    np.save(real / "y.npy", np.arange(4) + changed)
    (real / "back").symlink_to(folder)
    (folder / "images").symlink_to(real)


def appended(folder, changed):
    with (folder / "a.npy").open("wb") as file:
        for array in (np.arange(3), np.arange(3) + changed):
            np.save(file, array)


def record(folder, *outputs, **fields):
    (folder / "sample_outputs.json").write_text(json.dumps({"status": "success", "outputs": outputs} | fields))


def interleaved(folder, changed):
    media.write_sound(folder / "a.wav", 100, channels=2)
    data = bytearray((folder / "a.wav").read_bytes())
    if changed:  # The same samples, as one channel.
        struct.pack_into("<HIIH", data, 22, 1, 48000, 96000, 2)
    (folder / "a.wav").write_bytes(data)


def either(one, other):
    return lambda folder, changed: (other if changed else one)(folder)


def pages(*arrays):
    return picture("a.tif", arrays[0], save_all=True, append_images=[*map(Image.fromarray, arrays[1:])])


PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
DEEP = FRAMES.astype("u2") * 256
CHANGES = {
    **{f"16-bit PNG of {n} channels": lambda *given, n=n: deep_png(*given, n) for n in (1, 2, 3, 4)},
    "16-bit TIFF": deep_tiff,
    "alpha": either(*(picture("a.png", with_alpha(level)[0]) for level in (255, 254))),
    "a transparent colour": either(picture("a.png"), picture("a.png", transparency=tuple(PIXELS[0, 0].tolist()))),
    "a colour profile": either(picture("a.png"), picture("a.png", icc_profile=PROFILE)),
    "a later page": either(*(pages(PIXELS[..., 0], with_alpha(level)[0]) for level in (255, 0))),
    "EXIF rotation": either(rotated(1), rotated(6)),
    **{
        f"{x} speed": either(*(animation(f"a.{x}", duration=[40, n]) for n in (40, 900)))
        for x in ("gif", "png", "webp")
    },
    "loops": either(animation("a.gif", loop=0), animation("a.gif", loop=2)),
    "video alpha": either(*(video(frames=with_alpha(level), form="rgba") for level in (255, 0))),
    "WebM alpha": either(*(video("a.webm", with_alpha(x), "rgba", "libvpx-vp9", "yuva420p") for x in (255, 0))),
    "16-bit video": either(*(video(frames=DEEP + np.uint16(n), form="rgb48le", stored="rgb48be") for n in (0, 1))),
    "video rotation": either(video(), video(edit=lambda stream: stream.set_display_rotation(90))),
    "stretched pixels": either(video(), video(edit=stretched)),
    "uneven timing": either(video(times=(0, 1, 2, 4, 5, 6)), video(times=(0, 2, 3, 4, 5, 6))),
    "a second video": either(video(more=[FRAMES]), video(more=[255 - FRAMES])),
    "channels of sound": interleaved,
    "a linked folder": linked,
    "an appended array": appended,
    "a first output": lambda x, changed: record(x, {"content": {"a": [1 + changed, 5]}}, {"content": {"a": [3, 4]}}),
    "a later output": lambda x, changed: record(x, {"content": {"a": [1, 5]}}, {"content": {"a": [3, 4 + changed]}}),
}


@pytest.fixture
def gate(unchecked_project, monkeypatch):
    """Gates a command that writes what the given folder holds."""
    unchecked_project.makefile(".toml", regress='[cases.a]\ncommand = ["{out}"]')

    def call(folder, *flags):
        def write(_case, _here, values):
            shutil.copytree(folder, values["{out}"], symlinks=True, dirs_exist_ok=True)

        monkeypatch.setattr(CommandCase, "_run", write)
        return run(unchecked_project, *flags)

    return call


def diff(*arguments):
    return main(["diff", *map(str, arguments)])


def folders(root, *names):
    for name in names:
        (root / name).mkdir()
    return [root / name for name in names]


@pytest.mark.parametrize("write", CHANGES.values(), ids=CHANGES)
def test_a_change_is_seen(write, gate, tmp_path):
    a, same, changed = folders(tmp_path, "a", "same", "changed")
    for folder in (a, same, changed):
        write(folder, int(folder is changed))
    assert (diff(a, same), diff(a, changed)) == (0, 1)
    if write is linked:
        (tmp_path / "a-real/back").unlink()
        (tmp_path / "changed-real/back").unlink()
    assert gate(a, "--snapshot-update")[0] == 0
    fails(gate(changed), "code changed")


SOUND = torch.sin(torch.arange(9600) * torch.tensor([[0.05], [0.11]])) * torch.tensor([[0.5], [0.1]])
CLIP = torch.from_numpy(media.frames(9, 64, 96)).permute(3, 0, 1, 2) / 255


def sample(folder, name, data, **args):
    """A sample whose md5 from before the encoder is always the same."""
    (folder / name).write_bytes(data)
    record(folder, {"files": [name]}, md5={"vision": "0" * 32}, file_md5={name: file_md5(folder / name)}, args=args)
    return folder


WRONG_FILES = {
    "upside down": ("vision.jpg", lambda: jpeg(CLIP.flip(2), 95)),
    "BGR": ("vision.jpg", lambda: jpeg(CLIP.flip(0), 95)),
    "darker": ("vision.jpg", lambda: jpeg(CLIP * 0.96, 95)),
    "cropped": ("vision.jpg", lambda: jpeg(CLIP[..., :-2], 95)),
    "two frames swapped": ("vision.mp4", lambda: mp4(CLIP[:, [0, 1, 2, 4, 3, 5, 6, 7, 8]], 12, 10, SOUND, 48000)),
    "a frame lost": ("vision.mp4", lambda: mp4(CLIP[:, :-1], 12, 10, SOUND, 48000)),
    "too fast": ("vision.mp4", lambda: mp4(CLIP, 24, 10, SOUND, 48000)),
    "no sound": ("vision.mp4", lambda: mp4(CLIP, 12, 10)),
    "channels swapped": ("vision.mp4", lambda: mp4(CLIP, 12, 10, SOUND.flip(0), 48000)),
}
RIGHT_FILES = {"vision.jpg": lambda q: jpeg(CLIP, 9 * q + 5), "vision.mp4": lambda q: mp4(CLIP, 12, q, SOUND, 48000)}


@pytest.mark.parametrize(("name", "wrong"), WRONG_FILES.values(), ids=WRONG_FILES)
def test_a_wrong_file_fails_although_its_record_is_right(gate, tmp_path, name, wrong):
    a, b = folders(tmp_path, "a", "b")
    assert diff(sample(a, name, RIGHT_FILES[name](10)), sample(b, name, wrong())) == 1
    assert gate(a, "--snapshot-update")[0] == 0
    fails(gate(b), "code changed", f"file '{name}")


@pytest.mark.parametrize("name", RIGHT_FILES)
def test_another_quality_passes_only_if_it_was_asked_for(gate, tmp_path, name):
    a, asked, unasked = folders(tmp_path, "a", "asked", "unasked")
    sample(a, name, RIGHT_FILES[name](10))
    sample(asked, name, RIGHT_FILES[name](6), image_save_quality=59, video_save_quality=6)
    assert (diff(a, asked), diff(a, sample(unasked, name, RIGHT_FILES[name](6)))) == (0, 1)
    assert gate(a, "--snapshot-update")[0] == gate(asked)[0] == 0


def test_a_golden_of_format_2_passes_until_it_is_refreshed(gate, unchecked_project, tmp_path):
    a, b = folders(tmp_path, "a", "b")
    rotated(1)(a), rotated(6)(b)
    gate(a, "--snapshot-update")
    stored = json.loads((path := unchecked_project.path / "golden/regress.toml/a.json").read_bytes())
    assert stored["format"] == 3 and stored.pop("media")
    path.write_text(json.dumps(stored | {"format": 2}))
    status, output = gate(a)
    assert status == 0 and "lacks a file's properties" in output
    assert gate(a, "--snapshot-update")[0] == 0 and Record.loads(path.read_text()).outputs == stored["outputs"]
    fails(gate(b), "file 'a.jpg: orientation': 1 -> 6")


def test_a_tolerance_does_not_cover_alpha_labels_or_what_only_an_md5_shows(tmp_path):
    def differs(one, other, *flags):
        shutil.rmtree(tmp_path)
        tmp_path.mkdir()
        a, b = folders(tmp_path, "a", "b")
        one(a), other(b)
        return diff(a, b, *flags) == 1

    opaque, clear = picture("a.png", with_alpha(255)[0]), picture("a.png", with_alpha(0)[0] ^ np.uint8(1))
    assert differs(opaque, clear, "--min-psnr", 30) and differs(opaque, clear, "--tolerance", 0.1)
    assert differs(picture("a.png", PIXELS[..., 0]), picture("a.png", PIXELS[..., 0] ^ 1), "--tolerance", 0.1)
    assert not differs(picture("a.png"), picture("a.png", PIXELS ^ 1), "--tolerance", 1 / 255)
    assert differs(picture("a.png"), picture("a.png", PIXELS ^ 1), "--tolerance", 0.99 / 255)
    spiked = np.where(np.arange(32)[:, None] == 0, 1e9, PIXELS / 255)
    for values in (PIXELS.astype(int) * 1000, spiked):
        assert differs(*(lambda x, v=v: np.save(x / "a.npy", v) for v in (values, values + 1)), "--min-psnr", 30)

    def with_md5(md5, *outputs):
        return lambda folder: record(folder, *outputs, md5={"vision": "a"} | md5)

    text, loose = {"content": {"text": "a"}}, ("--tolerance", 0.1)
    assert not differs(with_md5({"latents": "a"}, text), with_md5({"latents": "b"}, text), *loose)
    assert differs(with_md5({"latents": "a"}), with_md5({"latents": "b"}), *loose)
    assert differs(with_md5({"latents": "a"}, text), with_md5({}, text), *loose)
    assert differs(with_md5({"token_ids": "a"}, text), with_md5({"token_ids": "b"}, text), *loose)


def test_what_cannot_be_read_is_an_error(tmp_path, capsys):
    a, b = folders(tmp_path, "a", "b")
    for folder in (a, b):
        (folder / "same.txt").write_text("x")
        (folder / "a.safetensors").write_text(f"damaged {folder.name}")
    assert diff(a, b) == 2 and "not a readable safetensors file" in capsys.readouterr().err
    assert diff(a, b, "--ignore", "a.*") == 0 and "left out      a.safetensors" in capsys.readouterr().out
    (b / "gone.png").symlink_to(tmp_path / "absent")
    assert diff(a, b) == 2 and "gone.png is a broken link" in capsys.readouterr().err


def test_a_gate_that_checked_nothing_fails(unchecked_project, monkeypatch):
    unchecked_project.makefile(".toml", regress='[cases.a]\ncommand = ["echo", "a"]\nstdout = true\nnative = true')

    def in_this_process(arguments):
        return launch.Finished(run(unchecked_project, *arguments)[0], "")

    monkeypatch.setattr(launch, "run_pytest", in_this_process)
    assert main(["gate", "--update"]) == main(["gate"]) == 1
