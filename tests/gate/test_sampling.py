import json

import pytest
import torch

from cosmos_ref.generate import unipc
from cosmos_ref.generate.diffusion import initial_noise
from cosmos_ref.generate.guidance import Guidance
from cosmos_ref.generate.reasoner import penalise, probabilities
from regression import digest
from tests.support import DATA, decoded, engine_for, image, question, run, solve


@pytest.mark.parametrize("case", json.loads((DATA / "unipc_vectors.json").read_text()), ids=lambda case: case["steps"])
def test_unipc_matches_upstreams_vectors(case):
    schedule = unipc.make_schedule(case["steps"], case["shift"])
    assert (schedule.timesteps, schedule.sigmas) == (case["timesteps"], case["sigmas"])
    x = solve(unipc.steps(torch.linspace(-1, 1, 6), schedule), lambda x, t: torch.sin(3 * x) + t / 1000)
    assert x.tolist() == pytest.approx(case["x_final"], abs=1e-6)


@pytest.mark.parametrize(("steps", "shift"), [(200, 10), (1000, 100), (1000, 0.01)])
def test_unipc_solves_a_known_flow_when_timesteps_repeat(steps, shift):
    """For data drawn from N(0, s^2) the exact flow scales x by the ratio of the marginal deviations."""
    schedule, s = unipc.make_schedule(steps, shift), 0.5
    assert len(set(schedule.timesteps)) < steps
    sigmas = iter(schedule.sigmas)

    def variance(sigma):
        return ((1 - sigma) * s) ** 2 + sigma**2

    def velocity(x, _):
        sigma = next(sigmas)
        return x * (sigma - (1 - sigma) * s**2) / variance(sigma)

    start = torch.tensor([-1.0, 0.3, 2.0])
    expected = start * s / variance(schedule.sigmas[0]) ** 0.5
    assert solve(unipc.steps(start, schedule), velocity).tolist() == pytest.approx(expected.tolist(), rel=0.03)


def test_noise_is_upstreams_stream():
    assert initial_noise((1, 3), 0)[0].tolist() == pytest.approx([1.7640524, 0.4001572, 0.978738])


def test_guidance_interval_is_strict():
    assert [Guidance(4, (200, 800)).applies(t) for t in (200, 201, 799, 800)] == [False, True, True, False]
    assert not Guidance(1).applies(500)


def test_guidance_normalisation_only_shrinks():
    conditional, unconditional = torch.tensor([3.0, 4.0]), torch.tensor([3.0, 0.0])
    assert Guidance(2).combine(conditional, unconditional).tolist() == [3, 8]
    capped = Guidance(2, normalize=True).combine(conditional, unconditional)
    assert capped.tolist() == pytest.approx([3 * 5 / 73**0.5, 8 * 5 / 73**0.5])
    assert Guidance(0.5, normalize=True).combine(conditional, unconditional).tolist() == [3, 2]


def test_an_interval_that_no_step_meets_is_no_guidance():
    assert digest(run(image(guidance_interval=(0, 10)))) == digest(run(image(guidance=1))) != digest(run(image()))


def test_penalties():
    sample = question(repetition_penalty=2, presence_penalty=0.5)
    assert penalise(torch.tensor([4.0, -1, 4, 4]), [0, 1], [2, 2], sample).tolist() == [2, -2, 1.5, 4]


def test_top_k_keeps_ties_and_top_p_keeps_the_token_that_crosses():
    assert (probabilities(torch.tensor([1.0, 3, 2, 2]), question(top_k=2)) > 0).tolist() == [False, True, True, True]
    kept = probabilities(torch.tensor([0.1, 0.5, 0.3, 0.1]).log(), question(top_p=0.6)) > 0
    assert kept.tolist() == [False, True, True, False]


def test_decoding_stops_at_eos():
    model = engine_for([question()]).model
    with torch.inference_mode():
        tokens = decoded(model, question(), [1, 2, 3])
        assert len(tokens) == 16
        assert decoded(model, question(), [1, 2, 3], tokens[5]) == tokens[: tokens.index(tokens[5]) + 1]


@pytest.mark.parametrize("numerics", ["native", "portable"])
def test_sampling_follows_its_seed(numerics):
    first, again, other = (digest(run(question(do_sample=True, seed=seed), numerics=numerics)) for seed in (1, 1, 2))
    assert first == again != other
