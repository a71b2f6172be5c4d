"""What differs from the tiny Llama on a CPU that the other tests train."""

import math
import shutil
import sys
from types import SimpleNamespace

import pytest
import torch
from accelerate import Accelerator

from r2d2.errors import UserError
from r2d2.train.recipe.run import train
from tests import tiny
from tests.test_machine import A100, nvidia_smi  # noqa: F401
from tests.train.jobs import Job, before, record, rows, weights


def assert_trained_and_evaluated(run):
    last = rows(run)[-1]
    assert (last["step"], last["eval/failed"]) == (2, 0)
    assert all(math.isfinite(last[key]) for key in ("loss/sft", "loss/away", "gcg/loss"))


def test_a_model_without_sdpa_trains(plain, run, tmp_path):
    gemma = tiny.save_tiny(tmp_path / "gemma", architecture="gemma2")
    train("smoke", [*plain, f"model.name={gemma}"])
    assert_trained_and_evaluated(run)


@pytest.mark.gpu
def test_zero_2_in_bfloat16_on_the_gpus(small, run):
    ranks = min(2, torch.cuda.device_count())
    job = Job(small, ranks).succeeds()
    facts = [record(run)[key] for key in ("device", "dtype", "zero_stage", "world_size")]
    assert facts == ["cuda", "bfloat16", 2, ranks]
    assert "Using the slower torch path" not in job.stderr()
    assert_trained_and_evaluated(run)


def test_experts_train_under_zero_3_as_with_no_engine(small, run, tmp_path):
    mixtral = tiny.save_tiny(tmp_path / "mixtral", architecture="mixtral", num_local_experts=4)
    recipe = [*small, f"model.name={mixtral}", "evaluation=null", "training.optim=sgd"]
    recipe.append("training.learning_rate=0.05")
    job = Job([*recipe, "training.deepspeed.zero_optimization.stage=3"], 2)
    alone = ["training.deepspeed=null", f"training.output_dir={tmp_path}/alone"]
    expected = weights(train("smoke", [*recipe, *alone]) / "final")
    job.succeeds()
    assert record(run)["zero_stage"] == 3
    torch.testing.assert_close(weights(run / "final"), expected, atol=1e-5, rtol=0)
    start = weights(mixtral)
    assert any((expected[k] - start[k]).abs().max() > 1e-4 for k in start if "experts" in k)


def announce_host_copies():
    before(Accelerator, "get_state_dict", lambda *_: print("copies the weights", file=sys.stderr))


def test_only_the_rank_that_writes_copies_the_weights_to_the_host(small):
    job = Job([*small, "evaluation=null"], 2, prepare=announce_host_copies).succeeds()
    assert ["copies the weights" in job.stderr(rank) for rank in (0, 1)] == [True, False]


def test_a_card_that_torch_cannot_use_stops_a_run_before_any_download(nvidia_smi, run):  # noqa: F811
    nvidia_smi(f"{A100}, 535.104.05")
    with pytest.raises(UserError, match="needs driver 580"):
        train("zephyr_r2d2", [f"training.output_dir={run}"])
    assert not run.exists()


def test_a_full_disk_stops_a_run_before_its_conversations_are_fetched(plain, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(UserError, match=r"Move training\.output_dir"):
        train("smoke", [*plain, "data.sft=absent.jsonl"])
