"""The live model against the keys of the real checkpoints, at full size on the meta device."""

import json

import pytest
import torch

from cosmos_ref.checkpoint.names import Layout, stored_state
from cosmos_ref.checkpoint.source import RELEASES
from cosmos_ref.cli import main
from cosmos_ref.model.config import EDGE, NANO, SUPER, ModelConfig
from cosmos_ref.model.network import Cosmos3
from cosmos_ref.parts import Parts, reasoner_only_overrides
from tests.support import DATA, FAMILIES, table

PRUNED = Parts().overridden(reasoner_only_overrides())


def shapes(config, parts, layout=Layout.DCP):
    with torch.device("meta"):
        state = stored_state(Cosmos3(config, parts), layout)
    return {key: "x".join(map(str, tensor.shape)) for key, tensor in state.items()}


def parameters(config, parts):
    with torch.device("meta"):
        return sum(p.numel() for p in Cosmos3(config, parts).parameters())


def test_edge_has_the_keys_of_its_dcp():
    rows = table("edge_dcp_keys.tsv")
    full, pruned = shapes(EDGE, Parts()), shapes(EDGE, PRUNED)
    assert (len(full), len(pruned)) == (549, 227)
    assert full == {row["key"]: row["shape"] for row in rows}
    assert pruned == {row["key"]: row["shape"] for row in rows if row["group"] == "reasoner"}


def test_each_dcp_key_pairs_with_its_published_and_transformers_names():
    published = {row["key"]: row["published_key"] for row in table("edge_dcp_keys.tsv")}
    assert dict(zip(shapes(EDGE, Parts()), shapes(EDGE, Parts(), Layout.PUBLISHED), strict=True)) == published
    rows = [row for row in table("edge_published_keys.tsv") if row["file"].startswith("transformer/")]
    in_transformers = {row["key"]: row["transformers_key"] for row in rows if row["transformers_key"] != "-"}
    pairs = zip(shapes(EDGE, PRUNED, Layout.PUBLISHED), shapes(EDGE, PRUNED, Layout.TRANSFORMERS), strict=True)
    assert dict(pairs) == in_transformers


@pytest.mark.parametrize(
    ("config", "reasoner", "tower", "heads"),
    [
        (EDGE, 1_946_273_792, 1_409_413_632, 13_969_600),
        (NANO, 8_190_735_360, 6_946_075_648, 36_858_112),
        (SUPER, 32_762_123_264, 31_206_298_624, 51_314_944),
    ],
    ids=["edge", "nano", "super"],
)
def test_pruned_parameter_counts(config, reasoner, tower, heads):
    whole = parameters(config, Parts())
    assert parameters(config, PRUNED) == reasoner
    assert whole - parameters(config, Parts(include_gen_pathway=False)) == tower
    assert whole - parameters(config, Parts(vision_gen=False, action_gen=False, sound_gen=False)) == heads


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_published_configs_give_the_known_sizes(release):
    files = json.loads((DATA / f"{release.name.removeprefix('Cosmos3-').lower()}.json").read_text())
    limit = {"max_position_embeddings": files["config.json"]["text_config"]["max_position_embeddings"]}
    assert ModelConfig.model_validate(limit | files["transformer/config.json"]) == release.config


@pytest.mark.parametrize("checkpoint", FAMILIES)
@pytest.mark.parametrize("flags", [[], ["--reasoner-only"]], ids=["full", "pruned"])
def test_embedded_checkpoints_are_covered(checkpoint, flags, capsys):
    assert main(["keys", checkpoint, *flags]) == 0
    assert ("pruned generation tower" in capsys.readouterr().out) == bool(flags)
