"""The flags of `cosmos-ref infer`, its seeds and batches, and what it does when a sample fails."""

import errno
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from cosmos_ref import Settings
from cosmos_ref.checkpoint.source import EMBEDDED, find_checkpoint
from cosmos_ref.cli import main
from cosmos_ref.model.network import Cosmos3
from cosmos_ref.plan import make_plan
from tests.support import DATA, image


def infer(out, *flags):
    return main(
        [
            "infer",
            "-o",
            str(out),
            "--num-steps",
            "2",
            "--max-new-tokens",
            "4",
            "--device",
            "cpu",
            *map(str, ("--checkpoint-path", "tiny-edge", *flags)),
        ]
    )


def record(folder):
    return json.loads((folder / "sample_outputs.json").read_text())


def test_a_drawn_seed_is_printed_recorded_and_reproduces(tmp_path, capsys):
    assert infer(tmp_path / "a", "--prompt", "x") == 0
    first, shown = record(tmp_path / "a/sample"), capsys.readouterr().err
    assert f"seed {first['seed']}" in shown and "2/2" in shown
    assert infer(tmp_path / "b", "-i", tmp_path / "a/sample/sample_args.json") == 0
    assert record(tmp_path / "b/sample")["md5"] == first["md5"]


def test_output_i_uses_seed_plus_i(tmp_path):
    assert (
        infer(tmp_path / "a", "--prompt", "x", "--seed", 5, "-n", 2)
        == infer(tmp_path / "b", "--prompt", "x", "--seed", 6)
        == 0
    )
    first, second = (record(tmp_path / "a/sample" / i)["md5"] for i in "01")
    assert first != second == record(tmp_path / "b/sample")["md5"]


def test_flags_reach_the_model(tmp_path, monkeypatch):
    seen, forward = [], Cosmos3.forward
    monkeypatch.setattr(Cosmos3, "forward", lambda model, *args: seen.append(len(args[1])) or forward(model, *args))
    assert infer(tmp_path, "--prompt", "x", "--use-batched-cfg", "--guidance-interval", 900, 1000) == 0
    assert seen == [2, 1]
    assert infer(tmp_path, "--prompt", "x", "--normalize-cfg", "False", "--dtype", "float32") == 0
    assert seen[2:] == [1] * 4
    assert record(tmp_path / "sample")["settings"]["dtype"] == "float32"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "-i, or a --prompt"),
        (["-i", DATA / "inputs/omni/t2i.json", "--guidance", "9"], "guidance"),
        (["-i", DATA / "absent.json"], "absent.json"),
        (["--prompt", "x", "--checkpoint-path", "Cosmos3-Huge"], "Cosmos3-Edge"),
        (["--prompt", "x", "--checkpoint-path", DATA], "neither a DCP"),
        (["--prompt", "x", "--device", "tpu"], "cuda:N"),
        (["--prompt", "x", "--dtype", "int8"], "dtype"),
        (
            ["--prompt", "x", "--sampler", "edm", "--prompt-upsampling"],
            "not supported: --sampler edm, --prompt-upsampling",
        ),
        (["--prompt", "x", "--quantization-method", "nvfp4"], "not supported: --quantization-method"),
        (["--prompt", "x", "--num-iterations", "2"], "needs benchmark"),
        (["--prompt", "x", "--diffusion-cache-thresh", "0.1"], "need diffusion_cache"),
        (["--prompt", "x", "--enable-sound", "--checkpoint-path", "tiny-edge"], "no sound heads"),
        (["--prompt", "x", "--cfgp-size", "2"], "world size"),
        (["--prompt", "x", "--model-mode", "reasoner", "--max-new-tokens", "999999"], "the limit is 131072"),
    ],
)
def test_bad_input_exits_2_with_one_message(tmp_path, capsys, flags, message):
    assert infer(tmp_path, *flags) == 2
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert not list(tmp_path.glob("*/*"))


def test_duplicate_names_are_refused_and_invalid_samples_can_be_skipped(tmp_path):
    lines = tmp_path / "in.jsonl"
    lines.write_text('{"name": "a", "num_frames": 1}\n{"name": "A", "num_frames": 1}')
    assert infer(tmp_path, "-i", lines) == 2
    lines.write_text('{"name": "a", "num_frames": 1}\n{"name": "../b"}')
    assert infer(tmp_path, "-i", lines, "--skip-invalid-samples") == 0
    assert [record(tmp_path / name)["status"] for name in ("a", "in_1")] == ["success", "skip"]


@pytest.mark.parametrize("keep_going", [False, True])
def test_a_failure_is_recorded_and_leaves_no_stale_success(tmp_path, keep_going):
    broken = (
        shutil.copytree(EMBEDDED / "tiny-edge", tmp_path / "broken") / "transformer/diffusion_pytorch_model.safetensors"
    )
    state = {key: value.clone() for key, value in load_file(broken).items()}
    state["proj_out.bias"][0] = torch.nan
    save_file(state, broken)
    lines = tmp_path / "in.jsonl"
    lines.write_text('{"name": "a", "num_frames": 1}\n{"name": "b", "model_mode": "reasoner", "prompt": "x"}')
    assert infer(tmp_path, "-i", lines) == 0
    shutil.rmtree(tmp_path / "b")
    assert infer(tmp_path, "-i", lines, "--checkpoint-path", tmp_path / "broken", *["--keep-going"] * keep_going) == 1
    assert record(tmp_path / "a")["status"] == "error" and "NaN" in record(tmp_path / "a")["message"]
    (previous,) = tmp_path.glob("a/previous-*")
    assert not (tmp_path / "a/vision.jpg").exists() and (previous / "vision.jpg").exists()
    assert record(previous)["status"] == "success"
    assert (tmp_path / "b/reasoner_text.txt").exists() == keep_going


def test_a_full_disk_leaves_the_earlier_result_whole(tmp_path, monkeypatch, capsys):
    def files():
        return {path: path.read_bytes() for path in (tmp_path / "sample").iterdir() if path.is_file()}

    def write_bytes(path, data, write=Path.write_bytes):
        if path.name == "sample_outputs.json":
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, data)

    assert infer(tmp_path, "--prompt", "x") == 0
    before = files()
    monkeypatch.setattr(Path, "write_bytes", write_bytes)
    assert infer(tmp_path, "--prompt", "y") != 0
    assert "No space left" in capsys.readouterr().err and files() == before


def test_the_benchmark_times_each_batch_and_changes_no_byte(tmp_path):
    flags = ("--prompt", "x", "--seed", 0, "-n", 2, "--resolution", 64)
    assert infer(tmp_path / "a", *flags, "--benchmark", "--warmup", 1, "--num-iterations", 2, "--profile") == 0
    assert infer(tmp_path / "b", *flags) == 0
    assert record(tmp_path / "a/sample/1")["md5"] == record(tmp_path / "b/sample/1")["md5"]
    report, timer = json.loads((tmp_path / "a/benchmark.json").read_text()), "OmniMoTModel.decode"
    assert [batch["samples"] for batch in report["batches"]] == [["sample/0"], ["sample/1"]]
    assert (len(report["all"][timer]), len(report["all"][f"[warmup] {timer}"])) == (4, 2)
    assert report["average"][timer] == pytest.approx(sum(report["all"][timer]) / 4)
    assert report["batches"][0]["peak_memory_bytes"] > 1 << 20 and (tmp_path / "a/sample/0/profile.json.gz").exists()


def test_batches_fill_in_order_by_samples_or_tokens():
    samples = [image(name=name, resolution=tier) for name, tier in zip("abcd", ("256", "64", "480", "64"), strict=True)]

    def batches(**settings):
        plan = make_plan(samples, Settings(**settings), find_checkpoint("tiny-edge"))
        return ["".join(job.sample.name for job in batch) for batch in plan.batches()]

    assert (batches(), batches(max_num_seqs=3), batches(max_model_len=68)) == (
        [*"abcd"],
        ["abc", "d"],
        ["ab", "c", "d"],
    )


def test_a_blocked_prompt_costs_no_forward_and_spares_its_batch(tmp_path, monkeypatch):
    lines = tmp_path / "in.jsonl"
    lines.write_text("\n".join(image(name=word, prompt=word).model_dump_json() for word in ("porn", "corn")))
    seen, encode = [], Cosmos3.encode_text
    monkeypatch.setattr(Cosmos3, "encode_text", lambda model, ids: seen.append(ids) or encode(model, ids))
    assert infer(tmp_path, "-i", lines, "--max-num-seqs", 2, "--keep-going") == 1
    assert "blocklist" in record(tmp_path / "porn")["message"] and record(tmp_path / "corn")["status"] == "success"
    assert len(seen) == 2
