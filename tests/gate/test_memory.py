"""Each kind of run has a budget, and a reasoner run holds nothing that it does not read."""

import json

import pytest

from cosmos_ref.cli import main
from regression import portable
from regression.residency import memory_in_use, residency
from tests.support import FAMILIES, engine_for, image, question

SAMPLES = {"reasoner": question(max_new_tokens=8), "text2image": image(num_steps=1)}


@pytest.mark.parametrize("mode", SAMPLES)
@pytest.mark.parametrize("checkpoint", FAMILIES)
def test_budget(golden, device, checkpoint, mode):
    engine = engine_for([SAMPLES[mode]], checkpoint, device=device, numerics="portable")
    with portable(), residency(engine.resident) as report:
        outputs = engine.run(SAMPLES[mode]).outputs
    golden.memory(report.modules())
    golden.keys({f"{name}.{k}": x for name, part in engine.resident().items() for k, x in part.state_dict().items()})
    assert outputs | report.budget == golden


@pytest.mark.parametrize("checkpoint", FAMILIES)
def test_pruning_drops_exactly_what_the_reasoner_never_reads(device, checkpoint):
    def audit(prune):
        engine = engine_for([SAMPLES["reasoner"]], checkpoint, device=device, prune=prune)
        with residency(engine.resident) as report:
            engine.run(SAMPLES["reasoner"])
        return report

    pruned, full = audit(True), audit(False)
    assert pruned.ok, str(pruned)
    assert {"vae", "model.generator", "model.vision"} <= full.unused.keys()
    assert full.total - pruned.total == sum(full.unused.values())


def test_the_command(device, capsys):
    flags = ["memory", "--checkpoint-path", "tiny-edge", "--device", device, "--fail-on-unused"]
    assert main([*flags, "--json"]) == 0
    figures = json.loads(capsys.readouterr().out)
    assert sum(x["modules"] for x in figures["devices"].values()) == figures["total"] > 0 and not figures["unused"]
    assert main([*flags, "--no-prune"]) == 1
    assert "model.generator" in capsys.readouterr().out.partition("resident and unused:")[2]


@pytest.mark.gpu
def test_the_allocator_holds_little_but_the_modules(device):
    engine_for([SAMPLES["reasoner"]], "tiny-nano", device=device).run(SAMPLES["reasoner"])  # cuBLAS keeps a workspace.
    before = memory_in_use()
    engine = engine_for([SAMPLES["reasoner"]], "tiny-nano", device=device)
    with residency(engine.resident, since=before) as report:
        engine.run(SAMPLES["reasoner"])
    balance = report.devices["cuda:0"]
    assert balance.modules == report.total and balance.other_tensors == 0, report
    assert 0 <= balance.remainder < 512 * len(report.tensors), report  # The allocator rounds each up to 512 bytes.
