"""Convert, train five steps, export, infer. Training is the one path that needs the dp mesh on a single rank."""

import torch
import torch.distributed as dist

from cosmos_ref.convert import convert
from cosmos_ref.train.settings import TrainSettings
from cosmos_ref.train.trainer import train
from tests.support import engine_for, image


def test_convert_train_export_infer(golden, device, tmp_path, monkeypatch):
    for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
        monkeypatch.delenv(name, raising=False)
    sample, start, exported = image(resolution="64"), tmp_path / "dcp", tmp_path / "export"
    convert("tiny-edge", start, "dcp")
    before = engine_for([sample], start, dtype="float32").weights
    golden.inputs(weights=before)

    fields = {"steps": 5, "warmup_steps": 2, "muon_rate": 0.01, "scenes": 6, "seed": golden.seed(0)}
    trained = train(
        TrainSettings(checkpoint_path=start, numerics="portable", device=device, **fields), tmp_path / "run"
    )
    assert not dist.is_initialized()
    convert(trained.checkpoint, exported, "export", config_file=start)

    engine = engine_for([sample], exported, device=device, numerics="portable", dtype="float32")
    assert [part for part, md5 in engine.weights.items() if md5 == before[part]] == ["vae"]
    losses = [[*step.values()] for step in trained.losses]
    assert {"losses": torch.tensor(losses), "weights": engine.weights, **engine.run(sample).outputs} == golden
