"""`cosmos-ref infer` as users run it: lean, mapped, in bfloat16, with guardrails, and down to the files it writes."""

import io
import json
import math
import os
import shutil
import sys
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from PIL import Image

from cosmos_ref import Engine, Sample, Settings, infer, load, load_samples
from cosmos_ref.checkpoint import mapped, seeded
from cosmos_ref.checkpoint.source import EMBEDDED
from cosmos_ref.cli import main
from cosmos_ref.speed import few_rows
from regression import digest
from regression.trace import tracing
from tests.support import image, question, relative_error, run

SMALL = {"resolution": "64", "aspect_ratio": "16,9", "num_steps": 2}


def command(samples, folder, *flags):
    """Run the command on a file of these samples, and return the record of each output by its folder."""
    lines = [sample.model_dump_json(include={"name", *sample.model_fields_set}) for sample in samples]
    (folder / "samples.jsonl").write_text("\n".join(lines))
    assert main(["infer", "-i", str(folder / "samples.jsonl"), "-o", str(folder / "out"), *map(str, flags)]) == 0
    records = sorted(folder.glob("out/**/sample_outputs.json"))
    return {path.parent.relative_to(folder / "out").as_posix(): json.loads(path.read_bytes()) for path in records}


def blocks(pixels):
    """The mean colours of 8 x 8 blocks of [frames, height, width, 3], which chroma subsampling hardly moves."""
    frames, height, width, _ = pixels.shape
    return pixels.reshape(frames, height // 8, 8, width // 8, 8, 3).mean((2, 4))


def luma_psnr(one, other):
    """That of the worst frame."""
    gap = (one.astype(float) - other) @ [0.299, 0.587, 0.114]
    return -10 * math.log10(np.square(gap / 255).mean((1, 2)).max())


def check_picture(path, pixels, quality):
    Image.fromarray(pixels[0]).save(expected := io.BytesIO(), "JPEG", quality=quality)
    with Image.open(path) as written:
        assert written.format == "JPEG" and np.array_equal(written, Image.open(expected)), "the JPEG is not the picture"


def check_video(path, pixels, fps, sound):
    with av.open(path) as container:
        stream, frames = container.streams.video[0], list(container.decode(video=0))
        codec = stream.codec_context
        assert (codec.name, codec.pix_fmt, codec.profile, stream.average_rate) == ("h264", "yuv420p", "High", fps)
        assert [frame.time * fps for frame in frames] == pytest.approx(range(len(pixels)))
        assert len(container.streams.audio) == (sound is not None)
    seen = np.stack([frame.to_ndarray(format="rgb24") for frame in frames])
    colour_error = np.abs(blocks(seen) - blocks(pixels)).mean((1, 2)).max()
    assert luma_psnr(seen, pixels) > 35 and colour_error < 4, "the MP4 is not the clip"
    if sound is not None:
        with av.open(path) as container:
            codec = container.streams.audio[0].codec_context
            assert (codec.name, codec.sample_rate) == ("aac", 48000)
            heard = np.concatenate([frame.to_ndarray() for frame in container.decode(audio=0)], 1)
        assert len(heard) == len(sound) and 0 <= heard.shape[1] - sound.shape[1] <= 1024  # AAC fills its last frame.
        noise = np.square(heard[:, : sound.shape[1]] - sound.numpy()).sum(1) / sound.square().sum(1).numpy()
        assert noise.max() < 0.1, "the MP4's sound is not the sound"


def check_files(folder, record, result):
    """Each file is decoded by a library, and set against the tensors of an engine that holds the whole model."""
    outputs, sample, ((content, files),) = result.outputs, result.sample, (x.values() for x in record["outputs"])
    assert record["md5"] == {name: digest(value) for name, value in outputs.items()}, "infer differs from the engine"
    assert (record["status"], record["guardrails"], record["seed"]) == ("success", ["blocklist"], sample.seed)
    assert load_samples([folder / "sample_args.json"])[0][0].model_dump() == sample.model_dump()
    (path,) = map(Path, files)
    assert {x.name for x in folder.glob("[!.]*")} == {path.name, "sample_args.json", "sample_outputs.json"}
    if sample.model_mode == "reasoner":
        assert {"reasoner_text": path.read_bytes().decode()} == content == {"reasoner_text": outputs["reasoner_text"]}
        return
    assert content == ({"action": outputs["action"].tolist()} if "action" in outputs else {})
    pixels = np.floor(outputs["vision"].permute(1, 2, 3, 0).numpy() * 255).astype(np.uint8)
    if len(pixels) == 1:
        check_picture(folder / "vision.jpg", pixels, sample.image_save_quality)
    else:
        check_video(folder / "vision.mp4", pixels, sample.fps, outputs.get("sound"))


def check_run(samples, folder, **settings):
    records = command(samples, folder, *(x for name, value in settings.items() for x in (f"--{name}", value)))
    whole = load(Settings(prune=False, **{name.replace("-", "_"): value for name, value in settings.items()}))
    outputs = {
        f"{sample.name}/{i}" if sample.num_outputs > 1 else sample.name: {"seed": sample.seed + i, "num_outputs": 1}
        for sample in samples
        for i in range(sample.num_outputs)
    }
    assert records.keys() == outputs.keys()
    for name, fields in outputs.items():
        sample = next(sample for sample in samples if sample.name == name.partition("/")[0])
        check_files(folder / "out" / name, records[name], whole.run(sample.model_copy(update=fields)))
    assert len({digest(record["md5"]) for record in records.values()}) == len(records)
    return records


@pytest.mark.parametrize("kind", ["images", "clips", "answers"])
def test_golden(golden, device, sample_of, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(mapped, "MIN_BYTES", 1)
    seed = golden.seed(0)
    samples = {
        "images": [image(seed=seed, num_outputs=2, **SMALL)],
        "clips": [sample_of("sound", seed=seed, num_frames=5, num_steps=1), sample_of("wam", seed=seed, num_steps=1)],
        "answers": [question(seed=seed, do_sample=True, max_new_tokens=4, num_outputs=2)],
    }[kind]
    records = command(samples, tmp_path, "--checkpoint-path", "tiny-nano", "--numerics", "portable", "--device", device)
    assert {record["settings"]["dtype"] for record in records.values()} == {"bfloat16"}
    golden.inputs(weights=next(iter(records.values()))["weights"]["md5"]["reasoner"])
    assert {name: record["md5"] for name, record in records.items()} == golden


def test_every_kind_of_file_holds_its_output(device, sample_of, tmp_path):
    samples = [
        image(name="pictures", seed=5, num_outputs=3, **SMALL),
        image(name="coarse", image_save_quality=40, **SMALL),
        sample_of("sound"),
        sample_of("wam"),
        sample_of("reasoner_image", do_sample=True, num_outputs=2),
    ]
    check_run(samples, tmp_path, **{"checkpoint-path": "tiny-nano", "device": device})


def test_the_default_checkpoint(device, tmp_path):
    samples = [image(num_outputs=2), Sample(name="clip", prompt="A green square moving up.", num_steps=4, seed=0)]
    check_run(samples, tmp_path, device=device)


def test_a_lower_video_quality_gives_a_smaller_file(sample_of, tmp_path):
    qualities = (0, 5, 9, 10)
    command([sample_of("text2video", name=str(q), num_steps=1, video_save_quality=q) for q in qualities], tmp_path)
    files = [(tmp_path / f"out/{quality}/vision.mp4").read_bytes() for quality in qualities]
    assert all(f" crf={crf}.0 ".encode() in file for crf, file in zip((51, 25, 5, 1), files, strict=True))
    assert [*map(len, files)] == sorted({*map(len, files)})


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A checkpoint whose MLPs are large enough to be mapped and to take the kernel for a few rows."""
    folder = tmp_path_factory.mktemp("wide")
    seeded.build(
        seeded.CONFIGS["tiny-edge"].model_copy(update={"hidden_size": 512, "intermediate_size": 2048}), folder, "w"
    )
    return folder


WIDE_SAMPLES = [image(num_steps=1, prompt="a red circle " * 60), question(max_new_tokens=3)]


def test_large_weights_are_mapped_and_take_the_fast_kernels(wide, tmp_path, monkeypatch):
    pytest.importorskip("numba", reason="NOT RUN: needs numba")
    rows, is_mapped, product, run_batch = [], [], few_rows.product, Engine.run_batch
    monkeypatch.setattr(few_rows, "product", lambda x, weight: rows.append(len(x)) or product(x, weight))

    def watched(*arguments):
        is_mapped.append(sys.platform == "linux" and str(wide) in Path("/proc/self/maps").read_text())
        return run_batch(*arguments)

    monkeypatch.setattr(Engine, "run_batch", watched)
    check_run(WIDE_SAMPLES, tmp_path, **{"checkpoint-path": wide, "device": "cpu"})
    with next(wide.glob("transformer/*.safetensors")).open("rb") as file:
        assert 1 in rows and is_mapped[0] == mapped._take_lease(file)


@pytest.mark.parametrize("sample", WIDE_SAMPLES, ids=["image", "text"])
def test_the_fast_path_is_as_near_to_float32_as_plain_bfloat16_is(wide, device, sample):
    pytest.importorskip("numba", reason="NOT RUN: needs numba")

    def values(**settings):
        seen = {}
        with tracing() as trace:
            trace.on_stage = seen.setdefault
            seen |= run(sample, wide, device=device, **settings)
        return [seen[name].cpu() for name in ("logits", "logits #2", "latents", "vision") if name in seen]

    fast, plain, exact = values(), values(numerics="portable"), values(dtype="float32")
    for ours, theirs, expected in zip(fast, plain, exact, strict=True):
        assert 0 < (ours - expected).norm() < 2 * (theirs - expected).norm(), "the fast path is less accurate"
        assert relative_error(ours, expected) < 0.1


@pytest.mark.parametrize("place", ["sample/vision.jpg", "sample/previous-result/vision.jpg", "other/1/vision.jpg"])
@pytest.mark.parametrize("is_linked", [False, True])
def test_a_run_that_would_replace_its_own_input_is_refused(tmp_path, capsys, place, is_linked):
    (picture := tmp_path / "out" / place).parent.mkdir(parents=True)
    Image.new("RGB", (64, 64)).save(picture)
    before, given = picture.read_bytes(), tmp_path / "link.jpg" if is_linked else picture
    (tmp_path / "link.jpg").symlink_to(picture)
    lines = [{"name": "sample", "vision_path": str(given)}, {"name": "other", "num_frames": 1, "num_outputs": 2}]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, lines)))
    assert main(["infer", "-i", str(tmp_path / "a.jsonl"), "-o", str(tmp_path / "out")]) == 2
    assert "which this run would replace" in capsys.readouterr().err and picture.read_bytes() == before


def test_an_input_in_the_output_folder_that_is_not_replaced_may_be_used(tmp_path):
    assert infer([image(name="first", num_steps=1)], tmp_path)
    kept = shutil.copy(tmp_path / "first/vision.jpg", tmp_path / "first/mine.jpg")
    for name, path in (("second", tmp_path / "first/vision.jpg"), ("first", kept)):
        assert infer([question(name=name, vision_path=path, max_new_tokens=2)], tmp_path) and path.exists()
    with pytest.raises(ValueError, match=r"prompt_path is .* which this run would replace"):
        infer([Sample(name="first", num_frames=1, prompt_path=tmp_path / "first/reasoner_text.txt")], tmp_path)


def test_a_sample_reads_its_prompt_path(tmp_path):
    (path := tmp_path / "prompt.txt").write_text("\ufeffa red café\r\n", encoding="utf-8")
    assert (
        Sample(prompt_path=path).prompt == Sample(model_mode="reasoner", prompt_path=str(path)).prompt == "a red café"
    )
    assert Sample(prompt="mine", prompt_path=path).prompt == "mine"
    with pytest.raises(ValueError, match=r"cannot read .*absent"):
        Sample(prompt_path=tmp_path / "absent")


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_a_reply_ends_at_any_listed_eos_id(tmp_path, file):
    ids = run(question())["token_ids"].tolist()
    folder = shutil.copytree(EMBEDDED / "tiny-edge", tmp_path / "copy")
    fields = json.loads((folder / file).read_bytes()) if (folder / file).exists() else {}
    for listed in ([434, ids[5]], ids[5]):
        fields.get("text_config", fields)["eos_token_id"] = listed
        (folder / file).write_text(json.dumps(fields))
        assert run(question(), folder)["token_ids"].tolist() == ids[: ids.index(ids[5]) + 1] != ids
    (folder / "generation_config.json").write_text('{"eos_token_id": ["</s>"]}')
    with pytest.raises(ValueError, match="eos_token_id must be a token id"):
        run(question(), folder)


def test_weights_that_change_while_they_are_read_are_refused(tmp_path, monkeypatch, capsys):
    folder = shutil.copytree(EMBEDDED / "tiny-edge", tmp_path / "copy")
    file, empty = next(folder.glob("transformer/*.safetensors")), torch.empty
    monkeypatch.setattr(torch, "empty", lambda *sizes, **how: os.utime(file) or empty(*sizes, **how))
    for words in (["infer", "--prompt", "a"], ["convert", "--to", "export"]):
        assert main([*words, "--checkpoint-path", str(folder), "-o", str(tmp_path / words[0])]) == 2
        assert "was written to while it was being read" in capsys.readouterr().err
