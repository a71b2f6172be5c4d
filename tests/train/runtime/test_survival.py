"""Kills, signals, full disks and failing ranks, on two ranks with a live DeepSpeed engine."""

import gc
import json
import os
import random
import resource
import signal
import time
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer

from r2d2.train.trainer import R2D2Trainer
from r2d2.train.validation import callback
from r2d2.train.validation import callback as held_out
from r2d2.train.validation.callback import HarmBenchCallback
from tests.train.jobs import Job, assert_identical, before, die, my_rank, record, rows, weights

# Six updates cross a reset of the pool and, with 14 rows, the end of an epoch.
SIX_UPDATES = [
    "data.sft_limit=14",
    "r2d2.reset_every=2",
    "r2d2.reset_share=0.5",
    "r2d2.gcg={search_width: 16, scoring: screened, keep: 4, check_every: 3}",
    "evaluation.every=3",
    "evaluation.at_start=true",
    "training.packing=false",
    "training.activation_checkpointing=true",
    "training.learning_rate=1e-3",
    "training.global_batch_size=4",
    "training.max_steps=6",
    "training.save_steps=2",
    "training.snapshot_steps=3",
]


@pytest.fixture(scope="module")
def unbroken(dropout_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    Job([f"model.name={dropout_dir}", *SIX_UPDATES, f"training.output_dir={folder}"], 2).succeeds()
    assert [row["step"] for row in rows(folder)] == list(range(7))
    assert names(folder) == ["checkpoint-4", "checkpoint-6", "final", "snapshot-3", "snapshot-6"]
    return folder


@pytest.fixture
def six(dropout_dir, run):
    return [f"model.name={dropout_dir}", *SIX_UPDATES, f"training.output_dir={run}"]


def names(folder):
    return sorted(path.name for path in folder.iterdir() if (path / "r2d2.json").is_file())


def at(step, owner, method, action, rank=1):
    """For a job's `prepare`: `rank` does `action` on entering a method after update `step`."""

    def act(self, *_):
        if my_rank() == rank and getattr(self, "trainer", self).state.global_step == step:
            action()

    before(owner, method, act)


def in_evaluation(step, action, rank=1):
    at(step, held_out, "_summed_loss", action, rank)


def send(number):
    os.kill(os.getpid(), number)


def fail():
    raise RuntimeError("a fault on one rank")


def fill_the_disk():
    # From here on the kernel refuses writes as it would on a full disk. The logs stay below it.
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))


def test_killed_in_a_save_and_in_an_evaluation(six, run, unbroken):
    # By now the weights, the optimiser and r2d2.json are written, and the random state is not.
    codes = Job(six, 2, partial(at, 4, Trainer, "_save_rng_state", die)).wait()
    assert codes[1] == -signal.SIGKILL
    assert codes[0] != 0
    assert names(run) == ["checkpoint-2", "snapshot-3"]
    assert not (run / "checkpoint-4").exists()

    job = Job(six, 2, partial(in_evaluation, 6, die, rank=0))
    assert job.wait()[0] == -signal.SIGKILL
    assert "checkpoint-2" in job.stderr()
    assert rows(run)[-1]["step"] == 5

    assert "checkpoint-4" in Job(six, 2).succeeds().stderr()
    assert_identical(run, unbroken)


def test_killed_after_the_last_checkpoint_takes_no_further_update(six, run, unbroken):
    Job(six, 2, partial(at, 6, R2D2Trainer, "export", die, rank=0)).wait()
    assert "final" not in names(run)
    Job(six, 2).succeeds()
    assert_identical(run, unbroken)


def signalled(step, number):
    at(step, R2D2Trainer, "attack", partial(send, number))
    before(torch.distributed, "destroy_process_group", lambda: print("left the group"))


def test_signals_save_and_stop_and_wandb_goes_on_in_one_run(six, run, unbroken):
    six = [*six, "training.report_to=wandb"]
    for step, number in ((0, signal.SIGTERM), (1, signal.SIGINT), (2, signal.SIGUSR1)):
        job = Job(six, 2, partial(signalled, step, number))
        assert job.wait() == [128 + number] * 2, job.stderr()
        assert job.stdout(0) == job.stdout(1) == "left the group\n"
        assert f"checkpoint-{step + 1}" in names(run)
    # The evaluation that was due is put off until the run resumes.
    assert rows(run)[-1]["step"] == 3
    assert "eval/failed" not in rows(run)[-1]

    job = Job(six, 1)
    assert job.wait() == [2]
    assert "saved with a world size of 2, and this run has 1" in job.stderr()

    Job(six, 2).succeeds()
    assert_identical(run, unbroken)
    logs = list(run.glob("wandb/offline-run-*/*.wandb"))
    assert {log.name for log in logs} == {f"run-{record(run)['id']}.wandb"}
    logged = b"".join(log.read_bytes() for log in logs)
    assert b"train/loss/away" in logged
    assert b"eval/asr/GCG" in logged


def test_a_full_disk_leaves_the_last_checkpoint_whole(six, run, unbroken):
    job = Job(six, 2, partial(at, 4, R2D2Trainer, "_save_checkpoint", fill_the_disk, rank=0))
    assert job.wait()[0] == 2
    assert "checkpoint-4: could not be saved" in job.stderr()
    assert "Traceback" not in job.stderr()
    assert names(run) == ["checkpoint-2", "snapshot-3"]
    assert not (run / ".partial").exists()
    Job(six, 2).succeeds()
    assert_identical(run, unbroken)


def test_a_failed_evaluation_is_told_to_all_and_training_goes_on(six, run, unbroken):
    job = Job(six, 2, partial(in_evaluation, 3, fail)).succeeds()
    for rank in (0, 1):
        assert "Update 3 has no evaluation" in job.stderr(rank)
        assert "RuntimeError: a fault on one rank" in job.stderr(rank)
    assert "rank 1: RuntimeError" in job.stderr(0)
    evaluated = {row["step"]: row for row in rows(run) if "eval/failed" in row}
    assert {step: row["eval/failed"] for step, row in evaluated.items()} == {0: 0, 3: 1, 6: 0}
    assert "eval/asr/GCG" not in evaluated[3]
    torch.testing.assert_close(weights(run / "final"), weights(unbroken / "final"), atol=0, rtol=0)


@pytest.mark.parametrize("stage", [2, 3])
def test_one_ranks_error_ends_the_job(small, run, stage):
    zero = f"training.deepspeed.zero_optimization.stage={stage}"
    job = Job([*small, zero], 2, partial(at, 1, R2D2Trainer, "compute_loss", fail))
    assert 0 not in job.wait()
    assert "a fault on one rank" in job.stderr(1)
    assert names(run) == []


def poison_the_away_loss():
    from r2d2.train import losses as terms

    away = terms.away_loss
    terms.away_loss = lambda *arguments: away(*arguments) * torch.nan


def test_a_loss_that_is_not_finite_on_one_rank_stops_all_before_the_update(small, run):
    prepare = partial(at, 1, R2D2Trainer, "attack", poison_the_away_loss)
    job = Job([*small, "training.save_steps=1"], 2, prepare)
    assert job.wait() == [2, 2]
    for rank in (0, 1):
        assert "r2d2: loss/away: not finite in update 2" in job.stderr(rank)
    assert names(run) == ["checkpoint-1"]


@pytest.mark.parametrize(
    "variant",
    [
        ["training.deepspeed.zero_optimization.stage=3"],
        pytest.param(["lora={r: 4, lora_dropout: 0.1}"], marks=pytest.mark.long),
        pytest.param(
            ["lora={r: 4, lora_dropout: 0.1}", "training.deepspeed.zero_optimization.stage=3"],
            marks=pytest.mark.long,
        ),
        ["model.dtype=bfloat16"],
    ],
    ids=["zero3", "lora", "lora-zero3", "bf16"],
)
def test_trains_evaluates_resumes_and_exports(six, run, dropout_dir, tmp_path, variant):
    settings = [*six, *variant, "training.max_steps=3"]
    whole = tmp_path / "whole"
    Job([*settings, f"training.output_dir={whole}"], 2, load_a_model_to_judge).succeeds()
    Job(settings, 2, partial(at, 2, R2D2Trainer, "attack", die)).wait()
    assert "checkpoint-2" in Job(settings, 2).succeeds().stderr()

    assert_identical(run, whole)
    assert rows(run)[-1]["eval/failed"] == 0
    assert not (run / "final" / "adapter_config.json").exists()
    model = AutoModelForCausalLM.from_pretrained(run / "final")
    assert model.config.use_cache
    base = weights(dropout_dir)
    changed = [
        name for name, w in model.state_dict().items() if not torch.equal(w, base[name].to(w))
    ]
    assert "model.layers.0.self_attn.q_proj.weight" in changed
    assert ("model.embed_tokens.weight" in changed) == ("lora" not in variant[0])

    # The exported weights are the live ones: they have the held-out loss that was logged.
    tokenizer, total, tokens = AutoTokenizer.from_pretrained(run / "final"), 0, 0
    for line in (
        (Path(callback.__file__).parents[2] / "data/demo/sft-test.jsonl")
        .read_text()
        .splitlines()[:2]
    ):
        text = tokenizer.apply_chat_template(json.loads(line)["messages"], tokenize=False)
        ids = tokenizer(text, return_tensors="pt").input_ids[:, :64]
        total += model(ids, labels=ids).loss.item() * (ids.shape[1] - 1)
        tokens += ids.shape[1] - 1
    tolerance = 1e-2 if model.dtype == torch.bfloat16 else 1e-5
    assert rows(run)[-1]["eval/loss/sft"] == pytest.approx(total / tokens, rel=tolerance)


def load_a_model_to_judge():
    """As a classifier would, and on one rank only, which hangs if the loading is sharded."""

    def load(trainer, row):
        if my_rank() == 1:
            model = AutoModelForCausalLM.from_pretrained(trainer.model.name_or_path)
            assert model(torch.randint(9, (1, 3))).logits.isfinite().all()

    before(held_out, "_summed_loss", load)


def announce_phases(file):
    for owner, method in (
        (R2D2Trainer, "attack"),
        (R2D2Trainer, "compute_loss"),
        (R2D2Trainer, "_save_checkpoint"),
        (R2D2Trainer, "export"),
        (HarmBenchCallback, "evaluate"),
    ):
        if my_rank() == 0:
            before(owner, method, partial(append, file, method))


def append(file, line, *_):
    with Path(file).open("a") as log:
        log.write(f"{line}\n")


@pytest.mark.long
@pytest.mark.parametrize("seed", range(15))
def test_killed_at_a_random_moment(six, run, unbroken, tmp_path, seed):
    rng, phases = random.Random(seed), tmp_path / "phases"
    phase, count = [("_save_checkpoint", 3), ("evaluate", 3), ("attack", 6)][seed % 3]
    phases.touch()
    job, wanted = Job(six, 2, partial(announce_phases, phases)), rng.randint(1, count)
    while phases.read_text().split().count(phase) < wanted:
        assert all(process.is_alive() for process in job.processes), job.stderr()
        time.sleep(0.001)
    time.sleep(rng.uniform(0, 0.3 if phase == "attack" else 0.05))
    job.kill()
    print(f"killed in {phases.read_text().split()[-1]}, leaving {names(run)}")
    assert -signal.SIGKILL in job.wait()

    Job(six, 2).succeeds()
    assert_identical(run, unbroken)


def measure_memory(file):
    def measure(trainer, *_):
        if trainer.state.global_step in (49, 199):
            gc.collect()
            tensors = sum(issubclass(type(item), torch.Tensor) for item in gc.get_objects())
            append(f"{file}{my_rank()}", json.dumps([psutil.Process().memory_info().rss, tensors]))

    before(R2D2Trainer, "attack", measure)


@pytest.mark.long
@pytest.mark.parametrize("stage", [2, 3])
def test_memory_is_flat_over_200_updates(small, run, tmp_path, stage):
    settings = ["training.max_steps=200", "training.save_steps=25", "evaluation.every=25"]
    settings += ["r2d2.reset_every=10", f"training.deepspeed.zero_optimization.stage={stage}"]
    Job([*small, *settings], 2, partial(measure_memory, tmp_path / "memory")).succeeds()
    for rank in (0, 1):
        early, late = map(json.loads, (tmp_path / f"memory{rank}").read_text().splitlines())
        print(f"rank {rank}: {early} then {late}")
        assert late[0] - early[0] < 20e6
        assert late[1] <= early[1] + 10
    # Along the way it learnt what it was meant to.
    first, last = rows(run)[0], rows(run)[-1]
    assert last["loss/toward"] < first["loss/toward"] / 10
    assert last["loss/sft"] < first["loss/sft"]
