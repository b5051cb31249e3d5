import hashlib
import io
import struct

import numpy as np
import pytest
import torch
from PIL import Image

from regression import digest, stage
from regression.environment import environment
from regression.trace import tracing
from tests.support import python

X = torch.arange(6.0).view(2, 3)


def test_the_encoding_is_the_documented_one():
    assert digest(X) == hashlib.md5(b"tensor float32 [2, 3]\n" + struct.pack("<6f", *range(6))).hexdigest()
    assert digest("é") == hashlib.md5("str\né".encode()).hexdigest()
    assert digest([1]) == hashlib.md5(b"sequence\n" + hashlib.md5(b"int\n1").hexdigest().encode()).hexdigest()


def test_every_difference_counts():
    values = [
        X,
        X.view(3, 2),
        X.view(torch.int32),
        X.bfloat16(),
        X.nextafter(X + 1),
        X * -1,
        X.neg().abs() * 0,
        X * -0.0,
    ]
    values += [
        X[:0],
        X[:0].T,
        X[0, 0],
        [X],
        {"a": X},
        {"b": X},
        ["ab"],
        ["a", "b"],
        [["a"], "b"],
        "1",
        b"1",
        1,
        1.0,
        True,
        None,
    ]
    assert len({digest(value) for value in values}) == len(values)


def test_representation_does_not_count():
    same = (X.T.contiguous().T, torch.arange(9.0)[:6].view(2, 3), X.clone().requires_grad_(), X.numpy().astype(">f4"))
    assert {digest(value) for value in same} == {digest(X)}
    assert digest(X[:, :1][:1]) == digest(torch.zeros(1, 1)) and digest(X[0, 1].expand(3)) == digest(torch.ones(3))
    assert digest({"a": 1, "b": 2}) == digest({"b": 2, "a": 1})
    assert digest(torch.tensor([torch.nan])) == digest(-torch.tensor([torch.nan]))
    layer = torch.nn.Linear(2, 2)
    assert digest(layer) == digest(layer.state_dict())


def test_an_image_is_its_pixels_not_its_encoding():
    picture, files = Image.fromarray(np.arange(192, dtype=np.uint8).reshape(8, 8, 3)), (io.BytesIO(), io.BytesIO())
    for level, file in zip((0, 9), files, strict=True):
        picture.save(file, "PNG", compress_level=level)
    assert files[0].getvalue() != files[1].getvalue()
    assert digest(Image.open(files[0])) == digest(Image.open(files[1]))


@pytest.mark.parametrize(
    "value", [object(), {1, 2}, X.to("meta"), X.to_sparse()], ids=["object", "set", "meta", "sparse"]
)
def test_what_has_no_stable_bytes_is_refused(value):
    with pytest.raises(TypeError):
        digest(value)


def test_stages_are_recorded_only_while_tracing():
    stage("ignored", object())
    with tracing() as trace:
        stage("step", 1)
        stage("step", 2)
    stage("late", 3)
    assert trace.stages == {"step": digest(1), "step #2": digest(2)}


def test_the_environment_names_what_moves_bits_and_no_secret(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hunter2")
    monkeypatch.setenv("MKL_CBWR", "AVX2")
    record = environment()
    assert (record["torch"], record["MKL_CBWR"]) == (torch.__version__, "AVX2")
    assert "hunter2" not in str(record)


def test_the_plugin_and_the_command_import_neither_torch_nor_the_model():
    program = "import sys, regression.plugin, regression.cli; print({'torch', 'cosmos_ref'} & {*sys.modules})"
    assert python("-c", program).strip() == "set()"


def test_a_masked_array_counts_with_its_mask():
    values = np.arange(3.0)
    assert len({digest(np.ma.array(values, mask=mask)) for mask in ([0, 0, 0], [1, 0, 0], [0, 1, 0])}) == 3
    assert digest(np.ma.array(values)) == digest(values)
