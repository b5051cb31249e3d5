"""Whatever a parser of ours is given, it returns something usable or raises its own error.

The examples are seeded. `FUZZ_EXAMPLES=20000` searches further.
"""

import json
import os
from contextlib import suppress
from dataclasses import asdict

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from cosmos_ref import InputError, Sample, load_samples
from cosmos_ref.guardrails.blocklist import BUILT_IN, Blocklist
from cosmos_ref.samples.actions import read_actions
from cosmos_ref.samples.media import read_frames, read_sound
from cosmos_ref.samples.prompts import Canvas, negative_prompt, positive_prompt
from cosmos_ref.samples.schema import Mode
from regression.golden.pending import Pending
from regression.golden.record import DamagedGolden, Record
from regression.golden.verdict import Kind, judge
from regression.plugin.command import CommandCase
from tests import media
from tests.support import ROOT

fuzz = settings(
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", 100)),
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
WORDS = [
    *Mode.__args__,
    "",
    "~nobody/a.png",
    "a.png",
    "http://[",
    "http://a:b/c.mp4",
    "\0",
    "\ud800",
    "{",
    "{fps!z}",
    "{}",
]
LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8) | st.sampled_from(WORDS)
VALUES = st.recursive(
    LEAVES, lambda x: st.lists(x, max_size=3) | st.dictionaries(st.text(max_size=3), x, max_size=3), max_leaves=5
)
FIELDS = st.dictionaries(
    st.sampled_from([*Sample.model_fields, "defaults_file", "negative_prompt_file", "edge"]), VALUES, max_size=3
)
GOLDEN = (ROOT / "golden/tests/gate/test_goldens/test_reasoner[tiny-edge-sampled].json").read_text()


@st.composite
def damaged(draw, data, pieces=(b"\0", b"\xff\xff", b"0", b"-", b'"', b"\n")):
    for _ in range(draw(st.integers(1, 3))):
        at, piece = draw(st.integers(0, len(data))), draw(st.sampled_from(pieces) | st.binary(max_size=3))
        data = data[:at] + piece + data[at + draw(st.sampled_from([len(piece), len(piece), 0, 40, len(data)])) :]
    return data


def check_samples(path):
    try:
        samples, _ = load_samples([path])
    except InputError as error:
        assert path.name in str(error)
        return
    for sample in samples:
        assert Sample(**json.loads(json.dumps(sample.model_dump(mode="json")))).model_dump() == sample.model_dump()
        canvas = Canvas(sample.num_frames, (64, 64), sample.aspect_ratio)
        (positive_prompt(sample, canvas) + negative_prompt(sample, canvas)).encode()  # As the tokenizer will.


@fuzz
@given(FIELDS, st.sampled_from(["json", "jsonl", "yaml"]))
def test_sample_fields(tmp_path, fields, kind):
    (path := tmp_path / f"a.{kind}").write_text(yaml.safe_dump(fields) if kind == "yaml" else json.dumps(fields))
    check_samples(path)


@fuzz
@given(
    damaged(
        b"prompt: &p a\nseed: 1\nextra:\n  b: [*p, 2001-01-01]\n", (b"!!int ", b"!!binary ", b"!!set ", b"<<: ", b"? ")
    )
)
def test_yaml_text(tmp_path, text):
    (tmp_path / "a.yaml").write_bytes(text)
    check_samples(tmp_path / "a.yaml")


@fuzz
@given(VALUES)
def test_actions(tmp_path, value):
    (tmp_path / "a.json").write_text(json.dumps(value))
    with suppress(InputError):
        assert {type(x) for row in read_actions(tmp_path / "a.json", 1, None) for x in row} == {float}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.mp4", "a.wav"])
@fuzz
@given(data=st.data())
def test_media(tmp_path, name, data):
    write = {"a.mp4": lambda x: media.write_video(x, 2, 8, 8), "a.wav": lambda x: media.write_sound(x, 20)}
    if not (whole := tmp_path / f"whole-{name}").exists():
        write.get(name, lambda x: media.write_image(x, 4, 6))(whole)
    (path := tmp_path / name).write_bytes(data.draw(damaged(whole.read_bytes())))
    with suppress(InputError):
        if name == "a.wav":
            assert read_sound(str(path), 48000, 2, 9).shape == (2, 9)
        else:
            assert read_frames(str(path), 2).shape[3] == 3


@fuzz
@given(st.text(max_size=40), st.text(max_size=40))
def test_the_blocklist_finds_a_word_in_any_company(before, after):
    assert Blocklist(BUILT_IN)(f"{before} nsfw {after}")


@fuzz
@given(damaged(GOLDEN.encode()), st.sampled_from([*json.loads(GOLDEN)]), VALUES)
def test_a_damaged_golden_never_passes_another_result(text, field, value):
    whole = Record.loads(GOLDEN)
    other = Record(**asdict(whole) | {"stages": whole.stages | {"logits": "0" * 32}})
    for candidate in (text.decode(errors="replace"), json.dumps(json.loads(GOLDEN) | {field: value})):
        with suppress(DamagedGolden):
            assert judge(Record.loads(candidate), other).kind is not Kind.IDENTICAL


@fuzz
@given(st.sampled_from([*Pending.__dataclass_fields__, *CommandCase.__dataclass_fields__]), VALUES)
def test_pending_goldens_and_command_cases(field, value):
    stored = {"format": 1, **asdict(Pending("a", "b", "c", "", GOLDEN, None)), field: value}
    with suppress(ValueError):
        assert isinstance(Pending.loads(json.dumps(stored).encode(), "a").golden, str)
    with suppress(ValueError):
        assert all(
            isinstance(word, str) for word in CommandCase.parse("a", {"command": ["{out}"], field: value}).command
        )
