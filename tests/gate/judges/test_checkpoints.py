"""`check_keys` on DCP and safetensors files, sound and damaged."""

import json
import os
import pickle
from pathlib import Path

import pytest
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from regression import CheckpointError, Rule, check_keys, digest, save_digests
from regression.checkpoint import read_contents
from regression.checkpoint.tensors import read_tensor
from regression.cli import main
from tests.support import python, save_dcp

STATE = {
    "a.weight": torch.arange(12.0).view(4, 3),
    "a.bias": torch.ones(4).bfloat16(),
    "n": torch.tensor(3),
    "e": torch.ones(0, 2),
}


def save_sharded(state, folder):
    folder.mkdir()
    places = {key: f"part-{index % 2}.safetensors" for index, key in enumerate(state)}
    for name in set(places.values()):
        save_file({key: state[key] for key in state if places[key] == name}, folder / name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


@pytest.fixture(params=[save_dcp, save_sharded])
def saved(request, tmp_path):
    return request.param(STATE, tmp_path / "saved")


def test_a_match(saved):
    report = check_keys({key: value.to("meta") for key, value in STATE.items()}, saved)
    assert report.ok and report.matched == 4
    assert digest({key: read_tensor(entry) for key, entry in read_contents(saved).entries.items()}) == digest(STATE)


def test_every_difference_is_named(saved):
    report = check_keys(
        {"a.weight": torch.ones(3, 4), "a.bias": torch.ones(4), "new": torch.ones(1), "e": STATE["e"]}, saved
    )
    assert not report.ok and not report
    assert [list(keys) for keys in (report.shape, report.dtype, report.missing, report.unexpected)] == [
        ["a.weight"],
        ["a.bias"],
        ["new"],
        ["n"],
    ]
    assert "a.bias: expected float32, stored bfloat16" in str(report)


def test_rules_excuse_only_their_kind_and_must_match(saved):
    layer, rest = torch.nn.ModuleDict({"a": torch.nn.Linear(3, 4)}), Rule("bookkeeping", "n|e")
    assert check_keys(layer, saved, rules=[rest, Rule("widened", r"a\.bias", "dtype")]).ok
    assert not check_keys(layer, saved, rules=[rest, Rule("wrong kind", r"a\.bias")]).ok
    stale = check_keys(STATE, saved, rules=[Rule("stale", "gone.*")])
    assert not stale.ok and "rule 'stale' matches no unexpected key" in str(stale)
    assert not check_keys({}, saved, rules=[Rule("everything", ".*")]).ok


def test_missing_and_short_files(saved):
    file = next(chunk.file for chunk in read_contents(saved).entries["a.weight"].chunks)
    file.write_bytes(file.read_bytes()[:-1])
    assert f"{file} is short" in str(report := check_keys(STATE, saved)) and not report.ok
    file.unlink()
    assert f"{file} is missing" in str(report := check_keys(STATE, saved)) and not report.ok


def test_nested_state_and_objects_are_named_as_dcp_names_them(tmp_path):
    state = {
        "net": {"w": torch.ones(2), "list": [torch.ones(1), {"x": torch.ones(3)}]},
        "step": 4,
        "betas": [0.9, 0.99],
    }
    assert check_keys(state, save_dcp(state, tmp_path)).matched == 5
    assert check_keys(state, tmp_path).ok


def test_metadata_cannot_run_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / ".metadata").write_bytes(pickle.dumps(Payload()))
    with pytest.raises(CheckpointError, match="mkdir"):
        check_keys({}, tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["../other.safetensors", "/other.safetensors", "..\\other.safetensors"])
def test_an_index_cannot_point_outside(tmp_path, name):
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": name}}))
    with pytest.raises(CheckpointError, match="outside"):
        check_keys({}, tmp_path)


def test_an_index_that_disagrees_with_its_shards_fails(tmp_path):
    index = save_sharded(STATE, tmp_path / "saved") / "model.safetensors.index.json"
    index.write_text(index.read_text().replace('"n": "part-0', '"n": "part-1'))
    assert "places n in part-1.safetensors" in str(check_keys(STATE, index))


def test_the_command(tmp_path, capsys):
    plain = str(save_sharded(STATE, tmp_path / "plain"))
    nested = str(save_dcp({"net": STATE, "step": 1}, tmp_path / "run/model").parent)
    assert main(["keys", plain, nested, "--prefix", "net."]) == 1
    assert "step: object" in capsys.readouterr().out
    assert main(["keys", plain, nested, "--prefix", "net.", "--allow-unexpected", "trainer state=step"]) == 0
    assert (
        main(["keys", plain, nested, "--allow-missing", "bad=("]) == main(["keys", plain, str(tmp_path / "none")]) == 2
    )


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="it needs the kernel's count of bytes read")
@pytest.mark.parametrize("save", [save_dcp, save_sharded])
def test_no_tensor_is_read(save, tmp_path):
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    state = {key: torch.ones(1 << 16) for key in "abc"}
    folder = save(state, tmp_path / "saved")
    assert check_keys(state, folder).ok  # Whatever it imports is read now.
    chunks = [entry.chunks[0] for entry in read_contents(folder).entries.values()]
    metadata = sum(path.stat().st_size for path in folder.iterdir()) - sum(chunk.length for chunk in chunks)
    before = bytes_read()
    assert check_keys(state, folder).ok
    assert 0 <= bytes_read() - before - metadata < 200  # What is over is the counter's own text.


def test_modules_and_optimisers_in_a_mapping_stand_for_their_state_as_in_dcp(tmp_path):
    model = torch.nn.Linear(2, 3)
    state = {"model": model, "optimiser": torch.optim.SGD(model.parameters())}
    assert check_keys(state, save_dcp(state, tmp_path), values=True).ok
    model.register_buffer("table", torch.ones(2, device="meta"), persistent=False)
    assert list(check_keys(state, tmp_path).unfilled) == ["model.table"]


def test_an_object_needs_its_bytes_and_never_stands_for_a_tensor(tmp_path):
    state = {"w": torch.ones(2), "step": 4}
    path = save_dcp(state, tmp_path) / ".metadata"
    report = check_keys(state | {"step": torch.tensor(5)}, tmp_path, rules=[Rule("cast", ".*", "dtype")], values=True)
    assert list(report.dtype) == ["step"]
    metadata = pickle.loads(path.read_bytes())
    metadata.storage_data = {index: info for index, info in metadata.storage_data.items() if index.fqn != "step"}
    path.write_bytes(pickle.dumps(metadata))
    assert list(check_keys(state, tmp_path).gaps) == ["step"]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_dcp_that_torch_cannot_load_is_refused(tmp_path):
    import torch.distributed.checkpoint as dcp

    save_dcp(STATE, tmp_path, serialization_format=dcp.filesystem.SerializationFormat.SAFETENSORS)
    with pytest.raises(dcp.CheckpointException):
        dcp.load({key: value.clone() for key, value in STATE.items()}, checkpoint_id=tmp_path, no_dist=True)
    with pytest.raises(CheckpointError, match="SAFETENSORS"):
        check_keys(STATE, tmp_path)
    dcp.save(STATE, checkpoint_id=tmp_path / "ranks", no_dist=True, use_collectives=False)
    with pytest.raises(CheckpointError, match="use_collectives"):
        check_keys(STATE, tmp_path / "ranks")


def pair(begin, dtype="F32"):
    return {"dtype": dtype, "shape": [2], "data_offsets": [begin, begin + 8]}


@pytest.mark.parametrize(
    ("header", "size", "message"),
    [
        ({"a": pair(0), "b": pair(8)}, 17, "1 bytes after its last tensor"),
        ({"a": pair(0), "b": pair(4)}, 12, "b starts at byte"),
        ({"a": pair(0), "b": pair(12)}, 20, "b starts at byte"),
        ({"a": pair(0), "b": pair(8, "float32")}, 16, "unknown dtype"),
        ({"a": pair(0), "b": pair(8), "__metadata__": {"step": 1}}, 16, "other than text"),
    ],
)
def test_a_file_that_the_safetensors_library_refuses_does_not_pass(tmp_path, header, size, message):
    file, text = tmp_path / "a.safetensors", json.dumps(header).encode()
    file.write_bytes(len(text).to_bytes(8, "little") + text + bytes(size))
    with pytest.raises(SafetensorError):
        load_file(file)
    report = check_keys({key: torch.ones(2) for key in "ab"}, file)
    assert not report.ok and message in str(report)


def test_each_dtype_of_safetensors_has_the_name_and_shape_that_torch_gives_it(tmp_path):
    names = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 bfloat16 float16 float32 float64 complex64"
    names += " float4_e2m1fn_x2 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu"
    state = {name: torch.ones(3, 16, dtype=torch.uint8).view(getattr(torch, name)) for name in names.split()}
    save_file(state, tmp_path / "a.safetensors")
    assert (report := check_keys(state, tmp_path, values=True)).ok and report.verified == len(state)


def test_an_index_that_places_keys_in_an_empty_shard_fails(tmp_path):
    save_file({}, save_sharded(STATE, tmp_path / "saved") / "part-0.safetensors")
    assert "places n in part-0.safetensors" in str(check_keys(tmp_path / "saved", tmp_path / "saved"))


def test_the_command_imports_neither_torch_nor_numpy(saved):
    program = "import sys, regression.cli; regression.cli.main(); print({'torch', 'numpy'} & {*sys.modules})"
    assert python("-c", program, "keys", saved, saved).splitlines() == ["ok: 4 keys match", "set()"]


@pytest.mark.parametrize("text", ["{", "{}", "[1]", '{"format": 1, "digests": 3}', '{"format": 2, "digests": {}}'])
def test_a_file_that_holds_no_digests_is_neither_read_nor_replaced(tmp_path, text):
    folder, path = save_sharded(STATE, tmp_path / "saved"), tmp_path / "other.json"
    path.write_text(text)
    for call in (lambda: save_digests(folder, path), lambda: check_keys(STATE, folder, digests=path)):
        with pytest.raises(CheckpointError, match=r"not a file of digests|has format 2"):
            call()
    assert path.read_text() == text
