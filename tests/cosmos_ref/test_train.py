"""The trainer on one rank, and the world that it learns from."""

import os
import pickle
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from filelock import FileLock
from numpy.random import RandomState

from cosmos_ref import InputError
from cosmos_ref.checkpoint.load import match_network
from cosmos_ref.checkpoint.source import find_checkpoint
from cosmos_ref.cli import main
from cosmos_ref.generate import diffusion
from cosmos_ref.generate.packing import Item, positions_of
from cosmos_ref.model.attention import Branch, KVCache
from cosmos_ref.parts import Parts
from cosmos_ref.train import world
from cosmos_ref.train.data import EARLY, IN_TURN
from cosmos_ref.train.objective import Objective, noised
from cosmos_ref.train.optimizer import orthogonalised
from cosmos_ref.train.settings import TrainSettings
from cosmos_ref.train.trainer import load_data, train
from regression import CheckpointError
from tests import pixels
from tests.support import FAMILIES, relative_error
from tests.training import QUICK, stored


def quick(**changes):
    return TrainSettings(**QUICK | changes)


@pytest.fixture(scope="module")
def half_done(tmp_path_factory):
    train(quick(stop_after=2), folder := tmp_path_factory.mktemp("run"))
    return folder


@pytest.fixture
def run(half_done, tmp_path):
    return shutil.copytree(half_done, tmp_path / "run")


@pytest.mark.parametrize("name", FAMILIES)
@torch.no_grad()
def test_the_batched_forward_is_that_of_inference(name):
    checkpoint, cpu = find_checkpoint(name), torch.device("cpu")
    (network := match_network(checkpoint, Parts(), "float32")).load(cpu)
    net, (data, _), config = network.module, load_data(checkpoint, quick(scenes=16), cpu), checkpoint.config
    tasks = [replace(task, prompts=2, examples=2) for task in dict.fromkeys((*EARLY, *IN_TURN))]
    batch = replace(data.batch(0, 0), flows=[data.flow(RandomState(i), task) for i, task in enumerate(tasks)])
    assert any(len(flow.prompts[0]) != len(flow.prompts[1]) for flow in batch.flows)
    velocities, logits = Objective(net).predict(batch)

    for task, flow, predicted in zip(tasks, batch.flows, velocities, strict=True):
        shape = (1, config.latent_channel, len(flow.vision.noisy) // 4, 4, 4)
        items = [Item("vision", torch.zeros(shape), task.clean, config.latent_patch_size)]
        if flow.action:
            given = range(8) if task.mode == "forward_dynamics" else ()
            items.append(Item("action", torch.zeros(1, 64, 8, 1, 1), given, domain=4, channels=2))
        for at in ((0, 1), (1, 0)):

            def as_latents(each, items=items, at=at):
                wide = (torch.nn.functional.pad(x[at], (0, 64 - x.shape[-1])) for x in each)
                return [item.to_latent(x) for item, x in zip(items, wide, strict=True)]

            latents = as_latents(noised(stream, flow.sigma) for stream in (flow.vision, flow.action) if stream)
            ids, tokens = flow.prompts[at[0]], diffusion.embed(net, items, latents, 1000 * float(flow.sigma[at]))
            branch = Branch(net.encode_text(torch.tensor(ids)), net.rope(positions_of(items, config, len(ids), 12)))
            expected = diffusion.velocity(net, items, net(tokens, [branch]))
            actual = torch.cat(
                [(x * item.noisy).flatten() for item, x in zip(items, as_latents(predicted), strict=True)]
            )
            assert relative_error(actual, expected) < 1e-4, task.mode

    first = 0
    assert any(dialogue.media for dialogue in batch.dialogues)
    for dialogue in batch.dialogues:
        prompt, cache = dialogue.ids[: dialogue.reply_start], KVCache(net.rope(dialogue.positions))
        x = net.embed_tokens(torch.tensor(prompt))
        deepstack_features = [torch.zeros_like(x) for _ in dialogue.media[1:]]
        for target, features in zip((x, *deepstack_features), dialogue.media, strict=False):
            target[dialogue.media_rows] = features
        rows = [net.prefill(x, cache, deepstack_features)]
        rows += [net.next_logits(torch.tensor([token]), [cache])[0] for token in dialogue.ids[len(prompt) : -1]]
        assert relative_error(logits[first : first + len(rows)], torch.stack(rows)) < 1e-4
        first += len(rows)
    assert first == len(logits)


def test_a_resumed_run_gives_the_bytes_of_an_unbroken_one(run, tmp_path):
    (run / "checkpoints/.partial/model").mkdir(parents=True)  # What a killed save leaves.
    resumed, unbroken = train(quick(), run), train(quick(), tmp_path / "unbroken")
    assert resumed.losses == unbroken.losses[2:]
    files = [path.relative_to(resumed.checkpoint) for path in resumed.checkpoint.glob("*/*.distcp")]
    assert {file.parent.name for file in files} == {"model", "optim", "scheduler", "trainer"}
    assert all((resumed.checkpoint / file).read_bytes() == (unbroken.checkpoint / file).read_bytes() for file in files)
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == [
        "iter_000000002",
        "iter_000000004",
        "latest_checkpoint.txt",
    ]
    assert (run / "checkpoints/latest_checkpoint.txt").read_text() == "iter_000000004\n"
    assert stored(resumed.checkpoint).keys() == stored(run / "checkpoints/iter_000000002").keys()


def test_the_ema_trails_the_weights(run):
    before, after = stored(run / "checkpoints/iter_000000002"), stored(train(quick(stop_after=3), run).checkpoint)
    weights, ema = (f"model/{prefix}.vae2llm.weight" for prefix in ("net", "net_ema"))
    assert after[weights].dtype is torch.float32 and not torch.equal(after[weights], before[weights])
    torch.testing.assert_close(after[ema], 0.25 * before[ema] + 0.75 * after[weights], atol=1e-7, rtol=0)


def test_the_loss_falls_and_the_precision_policy_applies(tmp_path):
    fields = {"steps": 20, "warmup_steps": 1, "learning_rate": 0.01}
    losses = train(quick(dtype="float32", stop_after=10, **fields), tmp_path / "float32").losses
    assert all(losses[-1][name] < 0.8 * losses[0][name] for name in ("text2image", "reasoner"))
    (rounded,) = train(quick(dtype="bfloat16", stop_after=1, **fields), tmp_path / "bfloat16").losses
    assert rounded != losses[0] and rounded == pytest.approx(losses[0], rel=0.02)


def test_resuming_runs_no_code(run, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (run / "checkpoints/iter_000000002/optim/.metadata").write_bytes(pickle.dumps(Payload()))
    with pytest.raises(CheckpointError, match="mkdir"):
        train(quick(), run)
    assert not (tmp_path / "ran").exists() and not dist.is_initialized()


def test_a_damaged_checkpoint_is_refused(run):
    next(run.glob("checkpoints/iter_*/optim/*.distcp")).write_bytes(b"")
    with pytest.raises(InputError, match=r"(?s)cannot resume.*short"):
        train(quick(), run)


def test_another_run_or_a_used_folder_is_refused(run):
    with pytest.raises(InputError, match="seed was 0, not 1"):
        train(quick(seed=1), run)
    with pytest.raises(InputError, match="neither empty nor a training run"):
        train(quick(), run / "checkpoints")
    with FileLock(run / ".lock"), pytest.raises(InputError, match="another run is training"):
        train(quick(), run)


def test_a_save_that_breaks_off_costs_only_its_own_steps(tmp_path, monkeypatch):
    first, save = train(quick(stop_after=1), tmp_path).checkpoint, dcp.save

    def full_disk(state, storage_writer, **options):
        if storage_writer.path.name == "optim":
            raise OSError("No space left on device")
        save(state, storage_writer=storage_writer, **options)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(dcp, "save", full_disk)
        train(quick(stop_after=2), tmp_path)
    assert [*tmp_path.glob("checkpoints/iter_*")] == [first]
    assert len(train(quick(stop_after=2), tmp_path).losses) == 1


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("--steps 1", 0, "step 1 of 1: text2image"),
        ("--steps 0", 2, "steps"),
        ("--dp-replicate-size 2", 2, "is not the world size 1"),
        ("--steps 3 --learning-rate 1e30", 1, "not finite"),
    ],
)
def test_the_command(flags, status, message, tmp_path, capsys):
    common = "train --checkpoint-path tiny-edge --scenes 1 --dtype float32 --device cpu"
    assert main([*f"{common} {flags}".split(), "-o", str(tmp_path)]) == status
    assert message in capsys.readouterr().err
    assert bool([*tmp_path.glob("checkpoints/iter_*")]) == (status == 0) and not dist.is_initialized()


def test_muon_evens_out_the_singular_values():
    matrix = torch.randn(24, 8, generator=torch.Generator().manual_seed(0)) * torch.logspace(0, -1.5, 8)
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    middle = left.T @ orthogonalised(matrix) @ right.T
    assert ((middle - torch.eye(8)).abs() < torch.eye(8) * 0.35 + 1e-3).all()


def test_the_pixel_check_reads_the_world_and_nothing_else():
    random = RandomState(0)
    for scene in (
        *(world.random_scene(random) for _ in range(60)),
        *(world.grid_scene(random, "up") for _ in range(9)),
    ):
        clip = scene.render()
        assert (pixels.colour(clip[:, -1]), pixels.shape(clip[:, -1])) == (scene.colour, scene.shape)
        assert pixels.direction(clip) == scene.direction
    assert pixels.direction(clip[:, [0] * 9]) is None and pixels.direction(clip[:, [0] * 8 + [8]]) is None
    noise, two = random.randint(256, size=(3, 64, 64)), np.maximum(clip[:, 0], clip[:, 0, ::-1, ::-1][[1, 2, 0]])
    assert (pixels.colour(noise), pixels.shape(noise), pixels.colour(two), pixels.shape(two)) == (None,) * 4
