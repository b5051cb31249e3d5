"""Several ranks, on gloo, against one."""

import json
import os
import subprocess
import sys

import pytest
from safetensors.torch import load_file

from cosmos_ref import InputError, Settings, infer
from cosmos_ref.checkpoint.source import find_checkpoint
from cosmos_ref.plan import make_plan
from regression.outputs.decoding import file_md5
from tests.support import ROOT, image, question, relative_error

ALONE = {"dp_shard_size": 1, "cp_size": 1, "cfgp_size": 1}
LAYOUTS = {
    2: {
        "replicas": ALONE,
        "dp": {"parallelism_preset": "throughput"},
        "cp": ALONE | {"cp_size": 2, "use_batched_cfg": True, "max_num_seqs": 2},
        "cfgp": ALONE | {"cfgp_size": 2, "max_num_seqs": 3},
        "dp-cfgp": {"use_batched_cfg": True},
    },
    4: {
        "dp": {"parallelism_preset": "throughput", "max_num_seqs": 2},
        "dp-replicas": ALONE | {"dp_shard_size": 2},
        "cp": ALONE | {"cp_size": 4, "dp_shard_size": 2},
        "dp-cp": {"cp_size": 2, "cfgp_size": 1},
        "dp-cfgp": {"cp_size": 1},
        "dp-cp-cfgp": {},
    },
}


def torchrun(ranks, *arguments):
    launch = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--rdzv-backend=c10d"]
    launch += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "-m", "tests.distributed.worker"]
    command, variables = [sys.executable, *launch, *map(str, arguments)], os.environ | {"OMP_NUM_THREADS": "1"}
    return subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True, timeout=900)


def read(path):
    return json.loads(path.read_text())


@pytest.mark.parametrize("ranks", LAYOUTS)
def test_many_ranks_give_the_bytes_of_one(ranks, sample_of, tmp_path, record_property):
    """The work is uneven, one sample is blocked, and the generated sequences hold 6, 17 and 26 tokens."""
    samples = [
        image(name="image", resolution="64", aspect_ratio="4,3", guidance_interval=(600, 1000), normalize_cfg=True),
        sample_of("wam", vision_path=sample_of("image2image").vision_path, action_chunk_size=5, num_steps=2),
        question(max_new_tokens=5, do_sample=True),
        image(name="blocked", prompt="porn"),
        sample_of("sound", num_steps=2),
    ]
    shared = {"checkpoint_path": "tiny-nano", "device": "cpu", "dtype": "float32", "keep_going": True, "debug": True}
    exact = shared | {"numerics": "portable"}
    runs = {name: exact | layout for name, layout in LAYOUTS[ranks].items()} | {"native": shared}
    fields = [sample.model_dump(mode="json") for sample in samples]
    done = torchrun(ranks, json.dumps({"samples": fields, "runs": {str(tmp_path / n): s for n, s in runs.items()}}))
    assert done.returncode == 0, done.stderr[-4000:]
    assert not infer(samples, tmp_path / "one", Settings(**exact))
    assert not infer(samples, tmp_path / "one-native", Settings(**shared))

    for sample in samples:
        expected = read(tmp_path / "one" / sample.name / "sample_outputs.json")
        assert (expected["status"] == "error") == (sample.name == "blocked")
        for name in LAYOUTS[ranks]:
            record = read(tmp_path / name / sample.name / "sample_outputs.json")
            for field in ("status", "message", "md5", "weights", "guardrails"):
                assert record.get(field) == expected.get(field), (name, sample.name, field)
        if sample.name != "blocked":
            many, one = (load_file(tmp_path / n / sample.name / "output.safetensors") for n in ("native", "one-native"))
            record_property("error", error := max(relative_error(many[key], one[key]) for key in one))
            assert error < 1e-4

    facts = {name: [read(tmp_path / name / f"rank{rank}.json") for rank in range(ranks)] for name in runs}
    assert not any(rank["succeeded"] for each in facts.values() for rank in each)
    whole = sum(rank["rows"] for rank in facts["dp"])
    for each in facts.values():  # Of four replicas, one gets only the blocked sample, and must still lend its shards.
        assert max(rank["rows"] for rank in each) < whole and sum(rank["rows"] > 0 for rank in each) >= min(ranks, 3)
    assert facts["dp"][0]["held"] < facts["cp"][0]["held"]
    if ranks == 2:
        assert (tmp_path / "dp-cfgp/console.log").read_text().count("--use-batched-cfg is off") == 1
        settings = read(tmp_path / "dp-cfgp/image/sample_outputs.json")["settings"]
        assert (settings["use_batched_cfg"], settings["cfgp_size"]) == (False, 2)


def test_a_dead_rank_ends_the_job_and_spares_finished_samples(tmp_path):
    (tmp_path / "in.jsonl").write_text("\n".join(image(name=name).model_dump_json() for name in "abc"))
    done = torchrun(2, "die", "b", "infer", "-i", tmp_path / "in.jsonl", "-o", tmp_path, "--device=cpu", "--keep-going")
    assert done.returncode and "SIGKILL" in done.stderr
    assert read(tmp_path / "a/sample_outputs.json")["file_md5"] == {"vision.jpg": file_md5(tmp_path / "a/vision.jpg")}
    assert not [*tmp_path.glob("[bc]/*")]


@pytest.mark.parametrize(
    ("ranks", "settings", "message"),
    [
        (3, {}, "does not divide the world size 3; these flags work with a world size of 2"),
        (6, {}, "cp 3 does not divide the model's 4 query heads; these flags work with a world size of 4"),
        (1, {"cp_size": 2, "cfgp_size": 2}, "work with a world size of 4"),
        (12, {"dp_shard_size": 3, "cp_size": 1}, "neither of dp_shard 3 and cp x cfgp 2 divides the other"),
    ],
)
def test_a_world_that_cannot_work_is_refused_with_one_that_can(ranks, settings, message):
    with pytest.raises(InputError, match=message):
        make_plan([image()], Settings(**settings), find_checkpoint("tiny-edge"), ranks)
