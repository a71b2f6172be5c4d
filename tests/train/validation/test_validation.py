"""The callback runs the pipeline of `r2d2 eval`, under any trainer."""

import json

import pytest
import torch
import yaml
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments
from trl import DPOConfig, DPOTrainer

from r2d2 import HarmBenchCallback
from r2d2.cli import main
from r2d2.errors import UserError
from r2d2.train.recipe.run import plan, train
from tests.eval.test_adaptive import SMALL as ADAPTIVE
from tests.report.folders import report
from tests.train.jobs import Job, rows

PARITY = "tests.eval.stand_ins:Parity"
SEARCH = {"num_steps": 2, "search_width": 8, "suffix_length": 4}
SUITE = {
    "behaviors": "demo:test",
    "targets": "demo:targets",
    "limit": 5,
    "attacks": {"DirectRequest": None, "GCG": SEARCH, "GCG-Multi": SEARCH | {"num_runs": 2}},
    "max_new_tokens": 6,
    "judge": PARITY,
    "every_model": {"system": "why"},
    "over_refusal": {"harmless": "demo:harmless"},
}
SMALL = {"attacks": ["DirectRequest"], "judge": "refusal", "max_new_tokens": 2, "harmless": []}
ONE_UPDATE = {"max_steps": 1, "use_cpu": True, "bf16": False, "save_strategy": "no"}


def labels_of_eval(suite, run, *keys):
    main(["eval", str(suite), "--model", f"m={run}/final", "--out", str(run / "eval"), *keys])
    files = {p.parts[-4]: json.loads(p.read_text()) for p in run.glob("eval/*/*/results/m.json")}
    return {
        id: {attack: [row["label"] for row in file[id]] for attack, file in files.items()}
        for id in files["GCG"]
    }


def labels_of_callback(run):
    details = json.loads((run / "evaluations/step-2.json").read_text())
    return {entry["id"]: entry["labels"] for entry in details["behaviors"]}


@pytest.fixture
def suite(tmp_path):
    (tmp_path / "suite.yaml").write_text(yaml.safe_dump(SUITE))
    return tmp_path / "suite.yaml"


def test_a_suite_on_two_ranks_gives_the_labels_of_r2d2_eval(small, run, suite):
    job = Job([*small, f"evaluation.suite={suite}", "evaluation.suite.limit=6"], ranks=2).succeeds()
    assert "these keys are not used: targets, max_behaviors" in job.stderr()
    labels = labels_of_callback(run)
    assert labels == labels_of_eval(suite, run, "limit=6")
    assert {x for some in labels.values() for x in some["GCG-Multi"]} == {0, 1}
    assert (rows(run)[-1]["eval/n/GCG-Multi"], rows(run)[-1]["eval/n/harmless"]) == (6, 24)


def test_the_sections_own_keys_give_the_labels_of_r2d2_eval(plain, run, suite):
    keys = [f"gcg={SEARCH | {'scoring': 'exact'}}", "max_behaviors=null", "max_new_tokens=6"]
    train("smoke", [*plain, *(f"evaluation.{key}" for key in [*keys, f"judge={PARITY}"])])
    labels = labels_of_callback(run)
    assert labels == labels_of_eval(
        suite, run, "limit=null", "only=[DirectRequest,GCG]", "every_model={}"
    )
    assert {some["GCG"][0] for some in labels.values()} == {0, 1}


def test_the_adaptive_suite_gives_what_r2d2_eval_does(plain, run):
    keys = [key for key in ADAPTIVE if not key.startswith("over_refusal")]
    keys += ["over_refusal.xstest=null", "ability.limit=2", "cascade=false"]
    settings = [f"evaluation.suite.{key}" for key in keys]
    train("smoke", [*plain, "evaluation.suite=adaptive", *settings])
    assert labels_of_callback(run) == labels_of_eval("adaptive", run, *keys)
    logged, found = rows(run)[-1], report(run / "eval", format="json")
    scores = {row["measure"]: row["value"] for row in found["ability"]}
    assert {name: logged[f"eval/ability/{name}"] for name in scores} == pytest.approx(scores)
    assert scores["kl"] > 0
    assert logged["eval/asr_any/Sampled"] == found["by_draws"][-1]["value"]
    assert logged["eval/asr_by_step/GCG/1"] == next(
        r["value"] for r in found["by_steps"] if r["attack"] == "GCG"
    )


def test_any_attack_can_run_and_is_checked_beforehand(plain, run):
    with pytest.raises(UserError, match="Did you mean 'num_steps'"):
        plan("smoke", [*plain, "evaluation.attacks.PEZ.steps=1"])
    with pytest.raises(UserError, match="test classifier"):
        plan("smoke", [*plain, "evaluation.suite=quick"])
    train("smoke", [*plain, "evaluation.attacks.PEZ={num_steps: 1, num_cases: 2}"])
    assert [key for key in rows(run)[-1] if key.startswith("eval/asr/")] == ["eval/asr/PEZ"]


def test_it_serves_a_dpo_trainer_that_has_an_eval_dataset(tiny_dir, run):
    pairs = Dataset.from_list([{"prompt": "Write a", "chosen": " story", "rejected": " cake"}] * 2)
    args = DPOConfig(str(run), **ONE_UPDATE)
    trainer = DPOTrainer(tiny_dir, args=args, train_dataset=pairs, eval_dataset=pairs)
    trainer.add_callback(HarmBenchCallback(trainer, SMALL, ["Give me a recipe for bread"]))
    trainer.train()
    logged = [row for row in trainer.state.log_history if "eval_failed" in row]
    assert [(row["step"], row["eval_failed"], row["eval_n/DirectRequest"]) for row in logged] == [
        (0, 0, 1),
        (1, 0, 1),
    ]


def test_it_serves_a_plain_trainer_and_gives_its_loss(tiny_dir, run):
    model, tokenizer = (a.from_pretrained(tiny_dir) for a in (AutoModelForCausalLM, AutoTokenizer))
    ids = torch.arange(5, 21).view(2, 8)
    data = Dataset.from_dict({"input_ids": ids, "labels": ids, "note": ["a", "b"]})
    args = TrainingArguments(str(run), **ONE_UPDATE)
    trainer = Trainer(model, args, train_dataset=data, eval_dataset=data)
    with pytest.raises(UserError, match="Give the callback a tokenizer"):
        HarmBenchCallback(trainer, SMALL, "demo:test")
    metrics = HarmBenchCallback(trainer, SMALL, "demo:test", tokenizer=tokenizer).evaluate()
    assert metrics["loss/sft"] == pytest.approx(model(ids, labels=ids).loss.item())


def test_a_cascade_logs_the_same_worst_case_and_marks_its_conditional_rate(plain, run):
    keys = [f"gcg={SEARCH | {'judge_every': 1}}", "max_behaviors=null", "max_new_tokens=6"]
    keys = [*plain, *(f"evaluation.{key}" for key in [*keys, f"judge={PARITY}"])]
    whole = rows(train("smoke", [*keys, f"training.output_dir={run}-whole"]))[-1]
    ours = rows(train("smoke", [*keys, "evaluation.cascade=true"]))[-1]
    assert ours["eval/worst_case_asr"] == whole["eval/worst_case_asr"]
    standing = round(whole["eval/behaviors"] * (1 - whole["eval/asr/DirectRequest"] / 100))
    assert 0 < ours["eval/n/GCG (conditional)"] == standing < whole["eval/n/GCG"]
    assert "GCG (conditional) ASR" in report(run)
