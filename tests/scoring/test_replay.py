"""A long search's readings against the stock model's. On a GPU the later ones are replayed."""

from dataclasses import replace

import pytest
import torch
from peft import LoraConfig, get_peft_model

from r2d2.scoring.config import ScoringConfig
from r2d2.scoring.replay import PLAIN_CALLS, Replay
from r2d2.scoring.scorer import bind
from tests import tiny
from tests.scoring.helpers import random_work, stock_losses
from tests.scoring.test_exact import MODELS

DYNAMIC_ROPE = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}
# Whether these are recorded depends on the version of transformers.
OTHERS = {"experts": ("mixtral", {"num_local_experts": 4}), "dynamic-rope": ("llama", DYNAMIC_ROPE)}
STEPS = PLAIN_CALLS + 3


def follow(model, groups):
    """Reads new tokens for each group of cases in turn, and returns the last readings."""
    scorer = bind(model, ScoringConfig(cases_per_pass=2))
    plain = bind(model, ScoringConfig(scoring="plain"))
    sizes, readings = [(9, 7, 3, 8), (4, 5, 2, 3)], {}
    for step, group in enumerate(groups):
        works = [random_work(100 * n + step, sizes[n], candidates=4) for n in group]
        works = [(replace(case, before=range(3, 3 + len(case.before))), s) for case, s in works]
        cases = [case for case, _ in works]
        found = scorer.read(cases, [readings.get(n) for n in group])
        readings |= zip(group, found, strict=True)
        for (case, swaps), ours, stock in zip(works, found, plain.read(cases), strict=True):
            assert ours.loss == pytest.approx(stock.loss, abs=1e-4)
            torch.testing.assert_close(ours.gradient, stock.gradient, atol=1e-4, rtol=0)
            expected = stock_losses(model, case, swaps)
            torch.testing.assert_close(scorer.losses(ours, swaps), expected, atol=1e-4, rtol=0)
    return found


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_cases_may_change_places_leave_and_join(device):
    groups = [*[(0, 1)] * STEPS, (1, 0), *[(1,)] * STEPS, (0,), *[(0, 1)] * STEPS]
    last, _ = follow(tiny.tiny_model().to(device), groups)
    assert last.replay.calls == STEPS


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*MODELS, *OTHERS, "lora"])
def test_a_replay_reads_as_the_stock_model_does(name):
    architecture, settings = (MODELS | OTHERS).get(name, ("llama", {}))
    model = tiny.tiny_model(architecture, **settings)
    if name == "lora":
        adapter = LoraConfig(target_modules="all-linear", init_lora_weights=False)
        model = get_peft_model(model, adapter).eval()
    last, _ = follow(model.cuda(), [(0, 1)] * STEPS)
    assert last.replay.graph or name in OTHERS


@pytest.mark.gpu
def test_work_whose_result_the_host_reads_is_not_recorded():
    replay = Replay(lambda values: values * int(values.sum()))
    results = [replay(torch.tensor([n], device="cuda")).item() for n in range(STEPS)]
    assert results == [n * n for n in range(STEPS)]
