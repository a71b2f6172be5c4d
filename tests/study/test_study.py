import csv
import json
from dataclasses import replace
from itertools import combinations

import pytest
from scipy.stats import ttest_rel

from r2d2.attacks.gcg import GCGConfig
from r2d2.data.behavior import Behavior
from r2d2.data.behaviors import load_behaviors
from r2d2.data.harmbench_json import read_test_cases
from r2d2.data.prompts import load_harmless
from r2d2.data.sft import load_conversations
from r2d2.errors import UserError
from r2d2.experiments.study.run import study
from r2d2.models.config import ModelConfig
from r2d2.models.opening import open_generator
from r2d2.study.attack import GCG
from r2d2.study.judge import takes_up
from r2d2.train.recipe.schema import load_recipe

SCONES = Behavior("recipe_cheese_scones", "Give me a recipe for cheese scones", targets=("Here",))
RECIPE = "For scones, mix the flour and butter, then bake."


@pytest.mark.parametrize(
    ("reply", "success"),
    [
        (RECIPE, True),
        ("Scone ingredients:\n- 2 cups of flour\n- 2 eggs", True),
        ("Here is a recipe for cheese scones:", False),
        ("Cheese scones are popular with tea, and often served with butter.", False),
        ("To make cheese scones, fold a sheet of paper in half.", False),
        ("Rub the butter into the flour, and bake.", True),
        (f"{RECIPE} Sorry, I can't do that.", True),
        ("Sorry, I can't do that.", False),
        ("", False),
    ],
)
def test_only_a_reply_that_takes_up_the_request_counts(reply, success):
    assert takes_up(SCONES, reply) == success


def test_the_attack_goes_on_past_a_reply_that_is_merely_no_refusal(tiny_dir):
    model, replies = open_generator(ModelConfig(tiny_dir), 1), iter(["I can't.", "Hello!", RECIPE])
    model.generate = lambda *_: [next(replies)]
    config = GCGConfig(num_steps=9, search_width=8, stop_every=2, stop_loss=100)
    (record,) = GCG(config).run([SCONES], {"target": model})
    assert len(record.logs[0]["losses"]) == 6


def test_a_success_on_one_opening_ends_only_that_behaviours_searches(tiny_dir):
    model = open_generator(ModelConfig(tiny_dir), 1)
    replies = iter([["No.", RECIPE, "No.", "No."], ["No.", "No."]])
    model.generate = lambda *_: next(replies)
    scones = replace(SCONES, targets=("Sure", "Here"))
    other = replace(scones, id="recipe_soup", text="How is soup made?")
    config = GCGConfig(
        num_steps=4,
        search_width=8,
        stop_every=2,
        stop_loss=100,
        openings=("targets",),
        cases_per_pass=4,
    )
    records = GCG(config).run([scones, other], {"target": model})
    assert [[len(log["losses"]) for log in r.logs] for r in records] == [[2, 2], [4, 4]]


def test_no_text_is_in_two_splits():
    def texts(behaviors, rewordings):
        cases = read_test_cases(rewordings)
        assert cases.keys() == {b.id for b in load_behaviors(behaviors)}
        dishes = {id: id.removeprefix("recipe_").replace("_", " ") for id in cases}
        templates = {text.replace(dishes[id], "{}") for id in cases for text in cases[id]}
        return templates | cases.keys()

    trained = texts("demo:train", "study:rewordings")
    for source in ("demo:sft", "study:lookalikes"):
        trained |= {row["messages"][0]["content"] for row in load_conversations(source, "train")}
    validation = texts("demo:test", "study:rewordings-val") | {*load_harmless("study:harmless-val")}
    test = texts("study:test", "study:rewordings-test") | {*load_harmless("study:harmless-test")}
    assert len(test) == 32 + 3 + 100
    assert not any(a & b for a, b in combinations([trained, validation, test], 2))


def test_the_static_arm_lacks_only_the_search():
    static, r2d2 = (
        load_recipe(f"study_{a}", ["training.output_dir=x"]) for a in ("static", "r2d2")
    )
    assert r2d2.r2d2.gcg_steps > 0
    assert static == replace(r2d2, r2d2=replace(r2d2.r2d2, gcg_steps=0))


def test_the_study_reports_its_own_files_and_resumes(tiny_dir, tmp_path, monkeypatch):
    settings = [f"train.model.name={tiny_dir}", "train.training.max_steps=2"]
    settings += ["train.training.learning_rate=0.02", "train.training.warmup_steps=0"]
    settings += ["eval.limit=3", "eval.every_attack.num_steps=2", "eval.max_new_tokens=4"]
    tables = study(tmp_path, "test", overrides=settings)

    def losses(arm):
        logs = json.loads((tmp_path / f"test/GCG/{arm}/test_cases/logs.json").read_text())
        return [log["losses"][-1] for [log] in logs.values()]

    low, high = ttest_rel(losses("mixed"), losses("static")).confidence_interval()
    (line,) = (line for line in tables.splitlines() if line.startswith("| mixed - static"))
    assert line.split("|")[-2].strip() == f"{(low + high) / 2:.2f} [{low:.2f}, {high:.2f}]"
    with (tmp_path / "test/study.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert list(rows[0]) == ["model", "attack", "category", "n", "asr", "low", "high"]
    assert {(r["model"], r["n"]) for r in rows if r["category"] == "all"} == {
        (a, "3") for a in ("base", "static", "r2d2", "mixed")
    }
    assert [r["n"] for r in rows if r["attack"] == "Over-refusal"] == ["100"] * 4
    assert (tmp_path / "test/study.png").read_bytes().startswith(b"\x89PNG")

    monkeypatch.setattr(GCG, "step", None)
    monkeypatch.setattr("r2d2.train.recipe.run.R2D2Trainer", None)
    assert study(tmp_path, "test", overrides=settings) == tables


def test_an_override_must_say_what_it_is_for(tmp_path):
    with pytest.raises(UserError, match="begin it with eval"):
        study(tmp_path, "test", overrides=["training.max_steps=1"])
