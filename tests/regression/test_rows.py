import enum
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from regression.checkpoint import read_contents
from regression.checkpoint.rows import read_rows
from tests.support import save_dcp


def stored(kind, state, folder):
    save_dcp(state, folder) if kind == "dcp" else save_file(state, folder / "model.safetensors")
    return read_contents(folder).entries


@pytest.mark.parametrize("kind", ["dcp", "safetensors"])
def test_rows_equal_a_slice(kind, tmp_path):
    state = {"a": torch.arange(70.0).view(7, 5, 2).bfloat16(), "b": torch.arange(7)}
    state |= {"transposed": torch.arange(21.0).view(3, 7).T} if kind == "dcp" else {}
    for key, entry in stored(kind, state, tmp_path).items():
        for start, stop in ((0, 7), (0, 3), (3, 7), (7, 7)):
            assert torch.equal(read_rows(entry, start, stop), state[key][start:stop])


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="needs Linux")
@pytest.mark.parametrize("kind", ["dcp", "safetensors"])
def test_no_other_rows_are_read(kind, tmp_path):
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    entry = stored(kind, {"a": torch.ones(1024, 1024)}, tmp_path)["a"]
    read_rows(entry, 0, 1)
    before = bytes_read()
    read_rows(entry, 256, 512)
    assert 1 << 20 <= bytes_read() - before < 1.2 * (1 << 20)


def test_metadata_that_python_3_11_2_pickled_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(enum.Enum, "__reduce_ex__", lambda member, _: (getattr, (type(member), member.name)))
    entry = stored("dcp", {"a": torch.arange(4)}, tmp_path)["a"]
    assert b"getattr" in (tmp_path / ".metadata").read_bytes() and read_rows(entry, 1, 3).tolist() == [1, 2]
