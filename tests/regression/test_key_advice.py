"""What a key check explains: modules, prefixes, renames, wrappers, ties, unfilled buffers and values."""

import json

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from regression import Rule, check_keys
from regression.checkpoint import Contents, read_contents
from regression.checkpoint.entries import Chunk, Entry
from regression.cli import main
from regression.keys import find_unfilled, save_digests
from tests.support import save_dcp, table


class Model(nn.Module):
    def __init__(self, tied=False, rotary=False):
        super().__init__()
        self.embed, self.head = nn.Embedding(9, 4), nn.Linear(4, 9, bias=False)
        self.layers = nn.ModuleList(nn.ModuleDict({f"{x}_proj": nn.Linear(4, 4) for x in "qkv"}) for _ in range(3))
        if tied:
            self.head.weight = self.embed.weight
        if rotary:
            self.register_buffer("frequencies", torch.arange(4.0), persistent=False)


def described(shapes):
    entries = {
        key: Entry(shape, "float32", (Chunk((0,) * len(shape), shape, None, 0, 0, False),))
        for key, shape in shapes.items()
    }
    return Contents(entries)


def stored(model, name=lambda key: key, **extra):
    return described({name(key): tuple(x.shape) for key, x in model.state_dict().items() if name(key)} | extra)


def test_findings_are_grouped_by_the_outermost_module_that_is_wholly_absent():
    extra = {f"layers.{i}.k_norm.weight": (4,) for i in range(3)} | {f"ema.{key}": (1,) for key in Model().state_dict()}
    report = check_keys(Model(), stored(Model(), lambda key: None if "layers.2.q" in key else key, **extra))
    assert {module: len(keys) for module, keys in report.groups("unexpected").items()} == {
        "layers.*.k_norm": 3,
        "ema": 20,
    }
    assert list(report.groups("missing")) == ["layers.2.q_proj"]
    assert all(key in str(report) for key in extra)
    short = report.text(limit=2)
    assert "layers.*.k_norm (3 keys)" in short and "ema (20 keys)" in short and "and 21 more" in short


@pytest.mark.parametrize("given", ["", "model."])
def test_a_prefix_is_suggested(given):
    report = check_keys(Model(), stored(Model(), "net.inner.{}".format), prefix=given)
    assert not report.ok and (report.prefix, report.rename) == ("net.inner.", {})
    assert "with the prefix 'net.inner.', 20 more would fit" in str(report)


@pytest.mark.parametrize(
    "name",
    [
        lambda key: key.replace("layers", "blocks"),
        lambda key: "net." + key.replace("q_proj", "to_q").replace("k_proj", "to_k").replace("v_proj", "to_v"),
        lambda key: key.replace("layers", "blocks").replace(".q_proj", ".attention.q_proj"),
        lambda key: key.replace("bias", "beta"),
        lambda key: key.replace("layers.", ""),
        lambda key: key.replace("layers.2", "last"),
    ],
)
def test_the_suggested_renames_restore_every_name(name, tmp_path):
    model = Model()
    save_file({name(key): x for key, x in model.state_dict().items()}, tmp_path / "a.safetensors")
    report = check_keys(model, tmp_path)
    assert not report.ok and "with the rename" in str(report)
    assert check_keys(model, tmp_path, prefix=report.prefix or "", rename=report.rename, values=True).ok


def test_renames_between_two_real_layouts():
    rows = [row for row in table("edge_dcp_keys.tsv") if row["group"] == "reasoner"]
    dcp, published = (
        described({row[column]: tuple(map(int, row["shape"].split("x"))) for row in rows})
        for column in ("key", "published_key")
    )
    report = check_keys(published, dcp)
    assert report.matched == 0 and check_keys(published, dcp, prefix=report.prefix or "", rename=report.rename).ok


def test_no_rename_is_suggested_between_other_shapes_and_none_may_merge_keys():
    assert not check_keys({"a.weight": torch.ones(2)}, described({"b.weight": (3,)})).hints
    with pytest.raises(ValueError, match="both be named"):
        check_keys(Model(), stored(Model()), rename={"q_proj": "k_proj"})


@pytest.mark.parametrize("side", ["model", "checkpoint"])
def test_a_wrapper_in_the_middle_of_a_name_is_named_and_fails_as_the_load_does(side):
    plain, wrapped = Model(), Model()
    wrapped.layers[1] = nn.ModuleDict({"_orig_mod": wrapped.layers[1]})
    model, saved = (wrapped, plain) if side == "model" else (plain, wrapped)
    report = check_keys(model, stored(saved))
    (hint,) = report.hints
    assert not report.ok and f"6 of the {side}'s keys" in hint and "'_orig_mod'" in hint and "would fail" in hint
    with pytest.raises(RuntimeError, match="_orig_mod"):
        model.load_state_dict(saved.state_dict())
    assert "'_orig_mod'" in str(check_keys(model, stored(saved, "net.{}".format)))


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_ties_are_judged_by_storage(device):
    headless = stored(Model(), lambda key: None if key == "head.weight" else key)
    with torch.device(device):
        tied, apart, halves = Model(tied=True), Model(), Model()
        halves.embed.weight, halves.head.weight = map(nn.Parameter, torch.ones(2, 9, 4))
    for model in (tied, tied.state_dict()):
        report = check_keys(model, headless)
        assert report.ok and report.tied == {"head.weight": "embed.weight"}
    for model in (apart, halves):
        report = check_keys(model, headless)
        assert list(report.missing) == ["head.weight"] and "they are not tied" in str(report)
    assert len(check_keys(tied, stored(Model(), lambda key: key if "layers" in key else None)).missing) == 2


def test_a_buffer_that_a_meta_build_leaves_empty():
    real, checkpoint = Model(rotary=True), stored(Model())
    with torch.device("meta"):
        model = Model(rotary=True)
        model.layers[0].table = torch.ones(3)
    assert list(check_keys(model, checkpoint).unfilled) == ["frequencies", "layers.0.table"]
    assert check_keys(model, checkpoint, rules=[Rule("made later", "frequencies|.*table", "unfilled")]).ok
    model.load_state_dict(real.state_dict(), assign=True)
    assert "frequencies: buffer float32 [4]" in str(report := check_keys(model, checkpoint)) and not report.ok
    assert (report := check_keys(real, checkpoint)).ok and report.outside == ["frequencies"]


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_attributes_that_are_recomputed_need_no_filling():
    with torch.device("meta"):
        model = nn.Sequential(nn.utils.weight_norm(nn.Linear(2, 3)), nn.LSTM(3, 2))
    assert check_keys(model, stored(model)).ok


def test_memory_that_a_load_never_writes():
    state = Model().state_dict()

    def load(refill, skip=None):
        with torch.device("meta"):
            model = Model(rotary=True)
        model.to_empty(device="cpu").load_state_dict({k: x for k, x in state.items() if k != skip}, strict=False)
        if refill:
            model.frequencies.copy_(torch.arange(4.0))
        return model

    assert list(find_unfilled(lambda: load(False))) == ["frequencies"]
    assert list(find_unfilled(lambda: load(True, "head.weight"))) == ["head.weight"]
    assert not find_unfilled(lambda: load(True))
    assert not torch.are_deterministic_algorithms_enabled()


def test_one_flipped_bit_is_found_by_digests_made_from_another_format(tmp_path, capsys):
    model, file, digests = Model(), tmp_path / "a.safetensors", str(tmp_path / "digests.json")
    dcp = str(save_dcp(model.state_dict(), tmp_path / "dcp"))
    save_file(model.state_dict(), file)
    assert main(["keys", dcp, "--save-digests", digests]) == main(["keys", str(file), "--digests", digests]) == 0
    assert check_keys(model, file, values=True).verified == 20
    data = bytearray(file.read_bytes())
    data[read_contents(file).entries["head.weight"].chunks[0].start] ^= 1
    file.write_bytes(data)
    assert check_keys(model, file).ok
    for options in ({"values": True}, {"digests": digests}):
        report = check_keys(model, file, **options)
        assert not report.ok and list(report.values) == ["head.weight"] and report.verified == 19
    assert main(["keys", dcp, str(file), "--values"]) == main(["keys", str(file), "--digests", digests]) == 1
    assert main(["keys", dcp]) == main(["keys", dcp, "--save-digests", str(file)]) == 2
    assert file.read_bytes() == data


def test_values_that_cannot_be_verified_do_not_pass(tmp_path):
    file, path = tmp_path / "a.safetensors", tmp_path / "digests.json"
    save_file(Model().state_dict(), file)
    digests = save_digests(file, path)
    assert len(check_keys(file, file, digests={}).values) == 20
    assert list(check_keys(file, file, digests=digests | {"gone": "0"}).values) == ["gone"]
    assert "would overwrite" in check_keys(Model(tied=True), file, digests=path).values["head.weight"]
    with pytest.raises(ValueError, match="meta device"):
        check_keys(Model().to("meta"), file, values=True)
    path.write_text(json.dumps({"format": 2, "digests": digests}))
    with pytest.raises(ValueError, match="format 2"):
        check_keys(file, file, digests=path)


def test_a_digest_is_verified_although_the_model_does_not_ask_for_its_tensor(tmp_path):
    state, rules = {"w": torch.ones(2)}, [Rule("EMA copy", "ema")]
    digests = save_digests(save_dcp(state | {"ema": torch.ones(2)}, tmp_path / "good"), tmp_path / "digests.json")
    assert check_keys(state, tmp_path / "good", rules=rules, digests=digests).verified == 2
    for name, ema in (("other", torch.zeros(2)), ("object", None)):
        report = check_keys(state, save_dcp(state | {"ema": ema}, tmp_path / name), rules=rules, digests=digests)
        assert list(report.values) == ["ema"] and report.verified == 1


def test_a_module_in_a_plain_list_is_outside_the_state_dict():
    model = Model()
    model.aliases, model.extra = [model.head], [nn.BatchNorm1d(2, device="meta")]
    assert set(check_keys(model, stored(model)).unfilled) == {f"extra.0.{key}" for key in model.extra[0].state_dict()}
    model.extra = [nn.Linear(2, 2, bias=False)]
    assert check_keys(model, stored(model)).outside == ["extra.0.weight"]
