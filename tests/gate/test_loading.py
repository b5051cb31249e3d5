import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file

from cosmos_ref.checkpoint.names import Layout, ema_name, stored_state
from cosmos_ref.checkpoint.source import EMBEDDED, RELEASES, VARIANTS, find_checkpoint
from cosmos_ref.cli import main
from cosmos_ref.errors import InputError
from regression import digest
from tests.support import DATA, FAMILIES, engine_for, image, question, run, save_dcp

WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"


@pytest.fixture
def folder(tmp_path):
    return Path(shutil.copytree(EMBEDDED / "tiny-edge", tmp_path / "my checkpoint"))


def dcp_state(checkpoint="tiny-edge"):
    return stored_state(engine_for([image()], checkpoint).model, Layout.DCP)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_dcp_gives_the_same_bytes(name, tmp_path):
    save_dcp(
        dcp_state(name) | {"net.language_model.visual.pos_embed.weight": torch.ones(2)},
        tmp_path / "model",
        thread_count=3,
    )
    for sample in (image(), question()):
        assert digest(run(sample, tmp_path, config_file=EMBEDDED / name)) == digest(run(sample, name))
    with pytest.raises(InputError, match="--config-file"):
        run(question(), tmp_path)


def test_ema_weights_are_read_unless_declined(tmp_path):
    state = dcp_state()
    save_dcp(
        {key: -value for key, value in state.items()} | {ema_name(key): value for key, value in state.items()}, tmp_path
    )
    config = EMBEDDED / "tiny-edge/transformer/config.json"
    ema, plain = (digest(run(question(), tmp_path, config_file=config, use_ema_weights=use)) for use in (True, False))
    assert ema == digest(run(question())) != plain


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


@pytest.mark.parametrize("layout", ["published", "dcp"])
def test_a_pruned_load_reads_no_byte_of_what_it_left_out(layout, folder):
    """The generation bytes are wiped out, and the kernel's count of bytes read has no room for them."""
    from cosmos_ref.checkpoint.load import match_network

    if layout == "dcp":
        save_dcp(dcp_state(), folder / "model")
    match = match_network(find_checkpoint(folder), engine_for([question()]).plan.parts)
    chunks = {key: entry.chunks[0] for key, entry in match.contents.entries.items()}
    assert all(chunk.archived == (layout == "dcp") for chunk in chunks.values())
    needed = sum(chunks.pop(name).length for name in match.names.values())
    assert sum(chunk.length for chunk in chunks.values()) > needed
    for chunk in chunks.values():
        with chunk.file.open("r+b") as file:
            file.seek(chunk.start)
            file.write(b"\xff" * chunk.length)
    shutil.rmtree(folder / "vae")
    assert digest(run(question(), folder)) == digest(run(question()))
    if Path("/proc/self/io").exists():
        match = match_network(find_checkpoint(folder), match.module.parts)
        before = bytes_read()
        match.load(torch.device("cpu"))
        assert 0 <= bytes_read() - before - needed < 200  # What is over is the counter's own text.


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda state: state.pop("layers.1.self_attn.k_norm_und_for_gen.weight"), "missing.*\n.*k_norm_und_for_gen"),
        (lambda state: state.update(stray=torch.ones(1)), "unexpected.*\n.*stray"),
        (lambda state: state.update({"norm.weight": state["norm.weight"].float()}), "another dtype.*\n.*norm.weight"),
        (lambda state: state.update({"norm.weight": state["norm.weight"][:3]}), "another shape.*\n.*norm.weight"),
    ],
    ids=["missing", "unexpected", "dtype", "shape"],
)
def test_a_checkpoint_that_does_not_fit_is_refused(change, named, folder):
    state = {key: value.clone() for key, value in load_file(folder / WEIGHTS).items()}
    change(state)
    save_file(state, folder / WEIGHTS)
    with pytest.raises(InputError, match=named):
        run(image(), folder)
    assert main(["keys", str(folder)]) == 1


def test_a_short_file_is_named(folder):
    with (folder / WEIGHTS).open("r+b") as file:
        file.truncate(100_000)
    with pytest.raises(InputError, match="safetensors is short"):
        run(question(), folder)


def test_a_distilled_checkpoint_gives_its_sigmas(folder):
    def sigmas(**sampler):
        (folder / "scheduler/scheduler_config.json").write_text(json.dumps({"fixed_step_sampler_config": sampler}))
        return find_checkpoint(folder).fixed_sigmas

    assert find_checkpoint(folder).fixed_sigmas is None
    assert sigmas(t_list=[1, 0.5]) == sigmas(t_list=[1, 0.5, 0], sample_type="sde") == (1, 0.5)
    with pytest.raises(InputError, match="'ode' is not supported"):
        sigmas(t_list=[1, 0.5], sample_type="ode")
    for bad in (None, [], [0], [0.5, 1], [999, 500], ["1"], [float("nan")]):
        with pytest.raises(InputError, match="t_list must descend"):
            sigmas(t_list=bad)
    (folder / "scheduler/scheduler_config.json").unlink()
    (folder / "modular_model_index.json").write_text('{"distilled_sigmas": [1, 0.25]}')
    assert find_checkpoint(folder).fixed_sigmas == (1, 0.25)


@pytest.mark.parametrize("release", VARIANTS, ids=lambda release: release.name)
def test_a_four_step_name_is_distilled_whatever_its_scheduler_says(release, monkeypatch):
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: EMBEDDED / "tiny-nano")
    assert len(find_checkpoint(release.name).fixed_sigmas or ()) == 4 * release.name.endswith("4Step")


def upstream_config(folder, **fields):
    tower = {"base_config": {"json_file": RELEASES[0].backbone}}
    path = folder / "upstream.json"
    path.write_text(json.dumps({"model": {"config": {"vlm_config": {"model_instance": {"config": tower}}, **fields}}}))
    return path


def test_a_config_without_the_optional_fields_loads(folder):
    for fields in ({}, {"lidar_tokenizer": None, "quantization": {"method": None}}):
        assert find_checkpoint(folder, upstream_config(folder, **fields)).config == RELEASES[0].config


@pytest.mark.parametrize("fields", [{"lidar_tokenizer": {}}, {"quantization": {"method": "nvfp4"}}])
def test_lidar_and_quantisation_in_a_config_are_refused(fields, folder):
    with pytest.raises(InputError, match=r"(lidar_tokenizer|nvfp4).* is not supported"):
        find_checkpoint(folder, upstream_config(folder, **fields))


def test_quantised_weights_are_refused(folder):
    state = {key: value.clone() for key, value in load_file(folder / WEIGHTS).items()}
    state["layers.0.mlp.up_proj.weight"] = state["layers.0.mlp.up_proj.weight"].to(torch.float8_e4m3fn)
    save_file(state, folder / WEIGHTS)
    with pytest.raises(InputError, match="quantised, which is not supported"):
        run(question(), folder)
    (folder / "hf_quant_config.json").write_text("{}")
    with pytest.raises(InputError, match="quantised, which is not supported"):
        find_checkpoint(folder)


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
@pytest.mark.parametrize("place", ["checkpoints/iter_1/model/config.json", "config.yaml"])
def test_upstreams_config_is_found_and_gives_the_sizes(release, place, tmp_path):
    size = release.name.removeprefix("Cosmos3-").lower()
    config = json.loads((DATA / f"{size}.json").read_text())["upstream_model_config"]
    config["vlm_config"]["model_instance"]["config"]["base_config"] = {"json_file": f"configs/{release.backbone}"}
    save_dcp({"a": torch.ones(1)}, tmp_path / "checkpoints/iter_1/model")
    dump = json.dumps if place.endswith("json") else yaml.safe_dump
    (tmp_path / place).write_text(dump({"model": {"_target_": "os.system", "config": config}}))
    found = find_checkpoint(tmp_path / "checkpoints/iter_1")
    assert (found.config, found.resolution, found.assets) == (release.config, config["resolution"], release)


def test_a_name_is_fetched_at_its_pinned_revision_and_the_reasoner_skips_the_vae(monkeypatch):
    calls = []

    def download(repository, revision, allow_patterns):
        calls.append((repository, revision, allow_patterns))
        return EMBEDDED / "tiny-edge"

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert digest(run(question(), "Cosmos3-Edge")) == digest(run(question()))
    assert {call[:2] for call in calls} == {("nvidia/Cosmos3-Edge", RELEASES[0].revision)}
    assert not any("vae/*" in call[2] for call in calls)
    engine_for([image()], "Cosmos3-Edge")
    assert any("vae/*" in call[2] for call in calls)
