"""Each kind of file decodes to the values that were written, under the names that goldens store."""

import av
import numpy as np
import pytest
from PIL import Image

from regression.outputs import lossy
from regression.outputs.decoding import Decoded, decode, file_md5
from regression.values import preview
from tests import media
from tests.gate.judges.test_files import PIXELS, animation, appended, deep_png, diff, folders, record, sample, video


def values(path):
    return {name: x.tolist() if hasattr(x, "tolist") else x for name, x in decode(path, "f").values.items()}


def test_arrays(tmp_path):
    appended(tmp_path, 1)
    assert values(tmp_path / "a.npy") == {"f": [0, 1, 2], "f: array 2": [1, 2, 3]}
    np.savez(tmp_path / "a.npz", x=[1], y=[2.5])
    assert values(tmp_path / "a.npz") == {"f: x": [1], "f: y": [2.5]}
    np.savez(tmp_path / "a.npz", x=np.array([{}]))
    np.save(tmp_path / "a.npy", np.array([{}]))
    for name in ("a.npz", "a.npy"):
        with pytest.raises(ValueError, match="pickle"):
            values(tmp_path / name)


def test_json_text_and_other_files(tmp_path):
    for name, data in (("a.json", '{"b":1, "a":"é"}'.encode()), ("a.txt", b"a\r\nb"), ("a.bin", b"12"), ("e.bin", b"")):
        (tmp_path / name).write_bytes(data)
    assert values(tmp_path / "a.json") == {"f": '{\n "a": "é",\n "b": 1\n}'}
    assert values(tmp_path / "a.txt") == {"f": "a\nb"}
    assert values(tmp_path / "a.bin") == {"f": f"2 bytes, md5 {file_md5(tmp_path / 'a.bin')}"}
    assert values(tmp_path / "e.bin") == {"f": ""}


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_16_bit_pictures_keep_every_bit(tmp_path, channels):
    deep_png(tmp_path, 1, channels)
    expected = np.dstack([PIXELS, PIXELS])[..., :channels].astype(int) * 256 + 1
    assert np.array_equal(np.atleast_3d(decode(tmp_path / "a.png", "f").values["f"]), expected)


def test_pillow_alone_reads_8_bit_colour_and_16_bit_grey(tmp_path, monkeypatch):
    monkeypatch.delattr(av, "open")
    Image.fromarray(PIXELS).save(tmp_path / "b.png")
    deep_png(tmp_path, 0, 1)
    assert values(tmp_path / "b.png") == {"f": PIXELS.tolist()} and values(tmp_path / "a.png")


@pytest.mark.parametrize(("degrees", "matrix"), [(90, "[0.0, -1.0, 1.0, 0.0]"), (180, "[-1.0, 0.0, 0.0, -1.0]")])
def test_the_rotation_of_a_video(tmp_path, degrees, matrix):
    video(edit=lambda stream: stream.set_display_rotation(degrees))(tmp_path)
    assert decode(tmp_path / "a.mov", "f").properties["f: rotation and mirroring"] == matrix


def outline(value, **fields):
    kind, _, text = lossy.outlines(Decoded({"x": value}, **fields), True)["x"].partition(" ")
    assert kind == lossy.FINE
    return preview.unpack(text, "u1").tolist()


def test_an_outline_holds_the_mean_colours_and_the_loudness():
    pixels = np.zeros((8, 16, 3), np.uint8)
    pixels[:, 8:] = (10, 100, 255)
    assert outline(pixels) == [0, 0, 0, 10, 100, 255]
    assert outline(np.array([[1, 0.1, 0], [0.01, -1, 2]]), sounds=["x"]) == [240, 80, 160, 240, 0, 240]


@pytest.mark.parametrize(("kind", "worst", "mean"), [(lossy.FINE, 4, 1), (lossy.COARSE, 20, 4)])
def test_the_limits_of_an_encoders_noise(kind, worst, mean):
    def has_moved(*levels):
        then, now = (preview.pack(np.array(x, np.uint8)) for x in ([0] * 10, [*levels, *[0] * (10 - len(levels))]))
        return bool(lossy.moved({"x": f"{lossy.FINE} {then}"}, {"x": f"{kind} {now}"}))

    assert not has_moved(worst) and has_moved(worst + 1)
    assert not has_moved(*[mean] * 10) and has_moved(*[mean] * 9, mean + 1)


@pytest.mark.parametrize(("flags", "status"), [((), 1), (("--tolerance", 0.1), 0), (("--min-psnr", 30), 0)])
def test_differing_md5s_fail_unless_a_limit_lets_the_values_decide(tmp_path, flags, status):
    a, b = folders(tmp_path, "a", "b")
    for folder, md5 in ((a, "0"), (b, "1")):
        record(folder, {"content": {"action": [0.5, 1.0]}}, md5={"action": md5 * 32})
    assert diff(a, b, *flags) == status


def test_the_properties_of_media(tmp_path):
    """Goldens store these texts, so they must not change."""
    video(times=(0, 1, 2, 4, 5, 6))(tmp_path)
    assert decode(tmp_path / "a.mov", "f").properties == {
        "f: frame times": "[0.0, 0.1, 0.2, 0.4, 0.5, 0.6]",
        "f: rotation and mirroring": "[1.0, 0.0, 0.0, 1.0]",
        "f: shape of a pixel": "1",
        "f: other streams": "[]",
    }
    for count, start in ((8, "[0.0, 0.1, "), (9, "9 from 0.0 to 0.8, ")):
        video(frames=media.frames(count, 32, 32), times=range(count))(tmp_path)
        assert decode(tmp_path / "a.mov", "f").properties["f: frame times"].startswith(start)
    media.write_sound(tmp_path / "a.wav", 100, 8000, 2)
    sound = decode(tmp_path / "a.wav", "f")
    assert (sound.values["f: sample rate"], sound.sounds) == (8000, ["f: sound"])
    assert (sound.properties["f: channels of sound"], sound.properties["f: start of sound"]) == ("2", "0.0")
    animation("a.gif", duration=[40, 90], loop=2)(tmp_path)
    shown = decode(tmp_path / "a.gif", "f").properties
    assert [shown[f"f: {name}"] for name in ("frame durations", "loops", "orientation")] == ["[40, 90]", "2", "1"]


@pytest.mark.parametrize(("noise", "status"), [(2, 0), (12, 1)])
def test_fine_noise_that_no_outline_shows_still_counts(tmp_path, noise, status):
    checks = np.indices((32, 32)).sum(0) % 2 * 2 - 1
    a, b = folders(tmp_path, "a", "b")
    for folder, level in ((a, 0), (b, noise)):
        Image.fromarray((128 + level * checks).astype(np.uint8)).convert("RGB").save(
            file := folder / "x.jpg", quality=100
        )
        sample(folder, "x.jpg", file.read_bytes())
    assert diff(a, b) == status
