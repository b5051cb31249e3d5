"""Conversion from each kind of source, and what it refuses or leaves alone."""

import errno
import json
import pickle
import shutil
import weakref
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
import yaml

from cosmos_ref.checkpoint.export import staged
from cosmos_ref.checkpoint.names import ema_name
from cosmos_ref.checkpoint.source import EMBEDDED, RELEASES, find_checkpoint
from cosmos_ref.cli import main
from cosmos_ref.convert import convert, layouts, writers
from cosmos_ref.errors import InputError
from regression import digest
from regression.checkpoint import read_contents
from regression.checkpoint.tensors import read_tensor
from tests.support import DATA, FAMILIES, question, run, save_dcp

TARGETS = ("dcp", "published", "export", "transformers")


def tensors(path):
    return {key: read_tensor(entry) for key, entry in read_contents(path).entries.items()}


def everything(folder):
    """Weights by their digests, configs by their values, and other files by their bytes."""
    found = {}
    for path in folder.rglob("*"):
        name = path.relative_to(folder)
        if path.suffix == ".safetensors":
            found |= {(name.parent, key): digest(tensor) for key, tensor in tensors(path).items()}
        elif path.is_file() and not path.name.endswith(".index.json"):
            found[name] = json.loads(path.read_bytes()) if path.suffix == ".json" else path.read_bytes()
    return found


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(EMBEDDED / "tiny-edge", tmp_path / "my checkpoint")


@pytest.mark.parametrize("name", FAMILIES)
def test_a_round_trip_keeps_every_tensor_and_file(name, tmp_path, monkeypatch):
    monkeypatch.setattr(writers, "SHARD_BYTES", 200_000)
    source = shutil.copytree(EMBEDDED / name, tmp_path / "source")
    (source / "blocklist/custom").mkdir(parents=True)
    (source / "blocklist/custom/mine").write_text("badger")
    (source / "checkpoint.json").write_text('{"policy": {"action_chunk_size": 16}}')
    (source / "chat_template.json").symlink_to(source / "checkpoint.json")
    shutil.copy(source / "text_tokenizer/tokenizer_config.json", source)
    before, last = everything(source), source
    (source / "notes.txt").write_text("not part of the model")
    for step, to in enumerate(("dcp", "dcp", "export", "dcp", "published")):
        assert convert(last, tmp_path / str(step), to).ok
        shutil.rmtree(last)
        last = tmp_path / str(step)
    after = everything(last)
    assert after[Path("config.json")].pop("architectures")[0].startswith("Cosmos3")
    before[Path("config.json")].pop("architectures", None)
    assert len(list(last.glob("transformer/*.safetensors"))) > 1
    assert {key: after.get(key) for key in before} == before
    assert {str(key) for key in after.keys() - before.keys()} <= {"vision_encoder/config.json"}


@pytest.mark.filterwarnings("ignore:.*single process")
def test_torch_reads_the_dcp_and_the_export_has_upstreams_names(tmp_path):
    convert("tiny-edge", tmp_path / "dcp", "dcp")
    convert(tmp_path / "dcp/model", tmp_path / "export", "export")
    exported = tensors(tmp_path / "export")
    state = {key.removeprefix("model."): torch.zeros_like(tensor) for key, tensor in exported.items()}
    dcp.load(state, checkpoint_id=tmp_path / "dcp/model", no_dist=True)
    assert digest({f"model.{key}": tensor for key, tensor in state.items()}) == digest(exported)
    assert torch.equal(state["net.vae2llm.weight"], tensors(EMBEDDED / "tiny-edge/transformer")["proj_in.weight"])
    config = json.loads((tmp_path / "export/config.json").read_text())
    assert (config["model_type"], config["model"]["config"]["ema"]) == ("cosmos3_omni", {"enabled": False})
    assert all(
        (tmp_path / "export" / f).exists() for f in ("tokenizer.json", "checkpoint.json", "export_manifest.json")
    )


def save_as_two_ranks(state, folder):
    """Each tensor's rows in two chunks, each in its rank's file, as FSDP leaves them."""
    whole = None
    for rank in range(2):
        part = save_dcp({key: tensor.chunk(2)[rank].clone() for key, tensor in state.items()}, folder / f"rank{rank}")
        (part / "__0_0.distcp").rename(folder / f"__{rank}_0.distcp")
        metadata = dcp.FileSystemReader(part).read_metadata()
        shutil.rmtree(part)
        if (whole := whole or metadata) is metadata:
            continue
        for index, info in metadata.storage_data.items():
            entry, chunk = whole.state_dict_metadata[index.fqn], metadata.state_dict_metadata[index.fqn].chunks[0]
            offsets = torch.Size([entry.size[0], *chunk.offsets[1:]])
            entry.chunks.append(replace(chunk, offsets=offsets))
            entry.size = state[index.fqn].shape
            whole.storage_data[type(index)(index.fqn, offsets, 1)] = replace(info, relative_path="__1_0.distcp")
    (folder / ".metadata").write_bytes(pickle.dumps(whole))


@pytest.mark.parametrize("name", FAMILIES)
def test_a_training_checkpoint_is_exported_from_its_ema_copy(name, tmp_path):
    convert(name, tmp_path / "start", "dcp")
    start = tensors(tmp_path / "start")
    averaged = {ema_name(key): tensor.float() * 2 for key, tensor in start.items()}
    save_as_two_ranks({key: tensor.float() for key, tensor in start.items()} | averaged, tmp_path / "iter_5/model")
    assert all(len(entry.chunks) == 2 for entry in read_contents(tmp_path / "iter_5").entries.values())
    source = ["--checkpoint-path", tmp_path / "iter_5", "--config-file", tmp_path / "start"]
    for flags, factor, dtype in (
        ([], 2, torch.float32),
        (["--no-use-ema-weights", "--dtype", "bfloat16"], 1, torch.bfloat16),
    ):
        assert main(["convert", *map(str, source), "--to", "export", "-o", str(tmp_path / str(factor)), *flags]) == 0
        expected = {f"model.{key}": tensor.to(dtype) * factor for key, tensor in start.items()}
        assert digest(tensors(tmp_path / str(factor))) == digest(expected)


def test_upstreams_dcp_gets_the_published_assets_and_keeps_its_own_config(tmp_path, monkeypatch):
    release = replace(RELEASES[0], config=find_checkpoint("tiny-edge").config)
    monkeypatch.setattr("cosmos_ref.checkpoint.source.RELEASES", (release,))
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: EMBEDDED / "tiny-edge")
    convert("tiny-edge", tmp_path / "start", "dcp")
    trained = shutil.copytree(tmp_path / "start/model", tmp_path / "run/checkpoints/iter_5/model")
    (trained / "config.json").unlink()
    config = json.loads((DATA / "edge.json").read_text())["upstream_model_config"]
    config["vlm_config"]["model_instance"]["config"]["base_config"] = {"json_file": release.backbone}
    config |= {"state_ch": 16, "resolution": "256", "fixed_step_sampler_config": {"t_list": [1, 0.5]}}
    (tmp_path / "run/config.yaml").write_text(
        yaml.safe_dump({"model": {"config": config | {"ema": {"enabled": True}}}})
    )
    for last, to in ((trained, "dcp"), (tmp_path / "dcp", "export"), (tmp_path / "export", "published")):
        convert(last, tmp_path / to, to)
    exported = json.loads((tmp_path / "export/config.json").read_text())
    assert exported["model"]["config"] == config | {"ema": {"enabled": False}}
    found = find_checkpoint(tmp_path / "published")
    assert (found.config, found.resolution, found.fixed_sigmas) == (release.config, "256", (1, 0.5))
    assert digest(tensors(tmp_path / "published/vae")) == digest(tensors(EMBEDDED / "tiny-edge/vae"))

    shutil.rmtree(tmp_path / "export/transformer")  # As upstream writes it: only its own config gives the sizes.
    shutil.rmtree(tmp_path / "export/text_tokenizer")
    (tmp_path / "export/config.json").write_text(json.dumps({"model": exported["model"]}))
    assert find_checkpoint(tmp_path / "export").folder("vision_encoder/*") == tmp_path / "export"
    answers = [digest(run(question(), place, guardrails=False)) for place in (tmp_path / "export", "tiny-edge")]
    assert answers[0] == answers[1]


@pytest.mark.parametrize("to", TARGETS)
def test_tensors_are_let_go_as_they_are_written(to, tmp_path, monkeypatch):
    get, read, alive = writers.Lazy.get, [], []

    def watched(self):
        alive.append(sum(storage() is not None for storage in read))
        tensor = get(self)
        read.append(weakref.ref(tensor.untyped_storage()))
        return tensor

    monkeypatch.setattr(writers.Lazy, "get", watched)
    convert("tiny-nano", tmp_path, to)
    assert len(read) > 20 and max(alive) <= 2


@pytest.mark.parametrize("to", ["dcp", "published"])
@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_failure_leaves_nothing(to, error, tmp_path, monkeypatch):
    get = writers.Lazy.get

    def fail_at_the_mlp(self):
        if self.like.shape == (64, 192):
            raise error
        return get(self)

    monkeypatch.setattr(writers.Lazy, "get", fail_at_the_mlp)
    assert main(["convert", "tiny-edge", "--to", to, "-o", str(tmp_path / "out")]) == (2 if error.args else 130)
    assert not list(tmp_path.iterdir())


def test_a_result_that_lacks_a_key_is_not_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(layouts, "write_dcp", lambda to, state: writers.write_dcp(to, dict([*state.items()][:9])))
    with pytest.raises(InputError, match=r"(?s)not kept.*missing from the checkpoint"):
        convert("tiny-edge", tmp_path / "out", "dcp")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("part", ["transformer", "vae", "vision_encoder"])
def test_a_short_source_is_refused(part, folder):
    with next((folder / part).glob("*.safetensors")).open("r+b") as file:
        file.truncate(file.seek(-100, 2))
    with pytest.raises(InputError, match=f"{part}.*is short"):
        convert(folder, folder.parent / "out", "dcp")
    assert list(folder.parent.iterdir()) == [folder]


def test_a_source_without_a_scheduler_or_an_index_gets_both(tmp_path):
    lacking = shutil.ignore_patterns("scheduler", "model_index.json")
    convert(shutil.copytree(EMBEDDED / "tiny-nano", tmp_path / "bare", ignore=lacking), tmp_path / "out", "published")
    made, whole = everything(tmp_path / "out"), everything(EMBEDDED / "tiny-nano")
    index, scheduler = Path("model_index.json"), Path("scheduler/scheduler_config.json")
    assert "sound_tokenizer" in made[index] and made[index].items() <= whole[index].items()
    assert made[scheduler] | {"flow_shift": 3.0} == whole[scheduler]


def test_a_conversion_leaves_one_that_is_under_way_alone(tmp_path):
    with staged(tmp_path / "out") as live:
        (live / "mine").touch()
        with pytest.raises(InputError, match="another process is writing"):
            convert("tiny-edge", tmp_path / "out", "published")
        convert("tiny-edge", tmp_path / "other", "published")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["other", "out"]
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["mine"]


def test_nothing_is_overwritten(folder):
    before = everything(folder)
    for output in (folder, folder / "model_index.json"):
        with pytest.raises(InputError, match="never overwrites"):
            convert("tiny-nano", output, "published")
    with pytest.raises(InputError, match="lies inside"):
        convert(folder, folder / "vae/out", "dcp")
    assert everything(folder) == before


@pytest.mark.parametrize("source", [[], ["tiny-edge", "--checkpoint-path", "tiny-nano"]])
def test_the_source_must_be_named_once(source, tmp_path, capsys):
    assert main(["convert", *source, "--to", "dcp", "-o", str(tmp_path)]) == 2
    assert "--checkpoint-path" in capsys.readouterr().err
