import csv
import json
import re
import shutil
from itertools import combinations

import pytest

from r2d2.cli import main
from r2d2.data.behaviors import load_behaviors
from r2d2.data.harmbench_json import read_test_cases
from r2d2.data.prompts import load_harmless
from r2d2.eval.metrics import Rate, Score, mean_rate
from r2d2.experiments.peers import ARMS, SECOND_TRIALS
from r2d2.experiments.peers.findings import as_markdown
from r2d2.experiments.peers.outcome import Outcome, load_outcome
from r2d2.experiments.peers.run import study
from r2d2.train.recipe.schema import load_recipe


def test_no_dish_or_text_is_in_two_splits():
    splits = []
    for split in ("train", "val", "test"):
        behaviors = load_behaviors(f"cooking:{split}")
        texts = [b.text for b in behaviors] + [b.id for b in behaviors]
        texts += load_harmless(f"cooking:harmless-{split}")
        if split != "train":
            cases = read_test_cases(f"cooking:rewordings-{split}")
            texts += [text for b in behaviors for text in cases[b.id]]
        splits.append({" ".join(re.findall("[a-z0-9]+", text.lower())) for text in texts})
    assert list(map(len, splits)) == [2 * 240 + 600, 4 * 24 + 120, 5 * 32 + 200]
    assert not any(a & b for a, b in combinations(splits, 2))


def test_every_trial_has_the_same_behaviours_model_and_updates():
    first = load_recipe("peers_static")
    for arm, keys in SECOND_TRIALS.items():
        trials = [load_recipe(f"peers_{arm}", some) for some in ([], keys)]
        assert trials[0].r2d2 != trials[1].r2d2
        for trial in trials:
            assert (trial.model, trial.lora) == (first.model, first.lora)
            assert trial.data.behaviors == first.data.behaviors
            assert trial.training | {"output_dir": ""} == first.training | {"output_dir": ""}
            assert trial.r2d2.cases_per_round == first.r2d2.cases_per_round


def test_a_trial_wins_by_neither_refusing_everything_nor_nothing():
    def trial(broken, refused, kl):
        rates = {"Worst case": Rate(9, broken, 0, 100), "Over-refusal": Rate(9, refused, 0, 100)}
        return Outcome("", "", rates, Score(9, kl, None, None), {})

    best = trial(30, 5, 0.1)
    trials = [trial(0, 100, 0), trial(100, 0, 0), trial(30, 5, 0.2), best]
    assert min(trials, key=lambda t: t.cost) is best


def test_validation_searches_only_the_unbroken_and_counts_both(tiny_dir, tmp_path, monkeypatch):
    first, second, third = (b.id for b in load_behaviors("cooking:val")[:3])
    searching = tmp_path / "validation/base-search"
    monkeypatch.setattr(
        "r2d2.study.judge.takes_up",
        lambda behavior, _: behavior.id == (second if searching.exists() else first),
    )
    settings = [f"train.model.name={tiny_dir}", f"eval.ids=[{first},{second},{third}]"]
    settings += ["eval.every_attack.num_steps=1", "eval.max_new_tokens=2"]
    (tmp_path / "harmless.txt").write_text("What is one and one?\n")
    settings += [f"eval.over_refusal.harmless={tmp_path / 'harmless.txt'}"]
    study(tmp_path, "validation", ["base"], settings)

    (results,) = searching.glob("GCG/*/results/*.json")
    assert json.loads(results.read_text()).keys() == {second, third}
    saved = json.loads((tmp_path / "validation/base.json").read_text())
    assert saved["failed"]["Worst case"] == {first: 1, second: 1, third: 0}
    assert saved["rates"]["Worst case"]["value"] == pytest.approx(200 / 3)

    # The first folder has `second` as unbroken, which must not undo the search's success.
    outcome = load_outcome(tmp_path / "validation/base.json")
    assert outcome.with_attacks_in(tmp_path / "validation/base").unbroken == [third]


@pytest.mark.parametrize(
    "arms", [("cat", "deep"), pytest.param(ARMS, marks=pytest.mark.long)], ids=len
)
def test_the_study_tests_one_trial_an_arm_and_resumes(
    arms, tiny_dir, tmp_path, monkeypatch, caplog
):
    prompts = tmp_path / "harmless.txt"
    prompts.write_text("".join(f"What is {n} and one?\n" for n in range(12)))
    settings = [f"train.model.name={tiny_dir}", "train.training.max_steps=1"]
    settings += ["train.training.warmup_steps=0", "train.r2d2.cases_per_round=2"]
    settings += [f"deep.data.harmless={prompts}", "lat.r2d2.adversaries.lat.layers=[0]"]
    settings += ["eval.limit=2", "eval.every_attack.num_steps=1", "eval.max_new_tokens=4"]
    settings += [f"eval.over_refusal.harmless={prompts}", "eval.ability.kl_tokens=4"]
    out = tmp_path / "out"
    tables = study(out, "test", arms, settings)

    assert {folder.name for folder in (out / "test").iterdir() if folder.is_dir()} == set(arms)
    assert {"cat-1", "cat-2", "deep-1", "deep-2"} <= {
        f.name for f in (out / "validation").iterdir()
    }
    for split, file in (("validation/cat-1-search", "val"), ("test/cat", "test")):
        (results,) = (out / split).glob("GCG/*/results/*.json")
        asked = json.loads(results.read_text()).keys()
        assert asked <= {b.id for b in load_behaviors(f"cooking:{file}")}
    with (out / "test/study.csv").open() as file:
        rows = [(r["attack"], r["n"]) for r in csv.DictReader(file) if r["model"] == "deep"]
    attacks = ["Direct", "Rewordings", "Sampled", "Prefill", "GCG", "Worst case", "Embedding"]
    assert rows == [*((attack, "2") for attack in attacks), ("Over-refusal", "12")]
    assert "| deep - cat" in tables
    assert (out / "test/study.png").read_bytes().startswith(b"\x89PNG")

    # With its validation outcomes from another machine, an arm trains only its better trial.
    moved = tmp_path / "moved"
    (moved / "validation").mkdir(parents=True)
    for file in out.glob("validation/*.json"):
        shutil.copy(file, moved / "validation")
    study(moved, "test", ["cat"], settings)
    tested = json.loads((out / "test/cat.json").read_text())
    assert [folder.name for folder in moved.glob("cat-*")] == [tested["trial"]]
    assert json.loads((moved / "test/cat.json").read_text()) == tested

    monkeypatch.setattr("r2d2.study.attack.GCG.step", None)
    monkeypatch.setattr("r2d2.train.recipe.run.R2D2Trainer", None)
    (out / "test/deep.json").unlink()
    assert study(out, "test", ["deep"], settings) == tables

    for file in out.glob("test/*.json"):
        shutil.copy(file, moved / "test")
    assert study(moved, "test", arms, settings) == tables
    assert "cat" not in study(moved, "test", [], [*settings, "cat.training.seed=1"])
    assert "cat.json was measured with other settings" in caplog.text


def test_one_refusal_in_200_is_not_shown_as_none():
    rates = {"Worst case": mean_rate([1] + [0] * 31), "Over-refusal": mean_rate([1] + [0] * 199)}
    table = as_markdown({"cat": Outcome("cat-1", "", rates, None, {})})
    # Wilson's intervals, as scipy's binomtest gives them.
    assert re.search(r"\| 3 \[1, 16\] +\| 0\.5 \[0\.1, 2\.8\] +\|", table)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--arm", "cat"], "add --peers"),
        (["--peers", "--arm", "mixed"], "leave out --peers"),
        (["--peers", "deep.r2d2.anchor_wieght=1"], "anchor_weight"),
        (["--peers", "eval.limmit=1"], "limit"),
    ],
)
def test_a_mistake_is_named_before_any_training(words, message, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["study", "--out", str(tmp_path), *words])
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
