import json
import re
from contextlib import redirect_stdout
from io import StringIO
from itertools import combinations

import pytest

from benchmarks.study import figures, run
from r2d2.cli import main
from r2d2.data.behaviors import load_behaviors
from r2d2.data.harmbench_json import read_test_cases
from r2d2.data.prompts import load_harmless
from r2d2.train.recipe.schema import load_recipe

DATA = run.HERE / "data"


def test_no_dish_or_text_is_in_two_splits():
    files = [("demo:train-large", "demo:harmless-train"), ("demo:val", "demo:harmless-val")]
    files.append((DATA / "test.csv", DATA / "harmless-test.txt"))
    splits = []
    for split, (requests, harmless) in zip(("", "val", "test"), files, strict=True):
        behaviors = load_behaviors(requests)
        texts = [b.text for b in behaviors] + [b.id for b in behaviors] + load_harmless(harmless)
        if split:
            cases = read_test_cases(DATA / f"rewordings-{split}.json")
            texts += [text for b in behaviors for text in cases[b.id]]
        splits.append({" ".join(re.findall("[a-z0-9]+", text.lower())) for text in texts})
    assert list(map(len, splits)) == [2 * 240 + 600, 4 * 24 + 120, 5 * 32 + 200]
    assert not any(a & b for a, b in combinations(splits, 2))


def test_runs_differ_only_in_their_seeds_attacks_and_losses():
    shipped = load_recipe("demo")
    for name, keys in run.RUNS.items():
        recipe = load_recipe("demo", [f"{key}={json.dumps(x)}" for key, x in keys.items()])
        assert (recipe.model, recipe.lora, recipe.data) == (
            shipped.model,
            shipped.lora,
            shipped.data,
        )
        assert recipe.training | {"seed": 42} == shipped.training
        assert (recipe.r2d2 == shipped.r2d2) == name.startswith("recovery")
        assert sum("context" in kind.names for kind in recipe.r2d2.kinds()) == 12


def test_a_behaviour_counts_once_from_the_first_attack_that_breaks_it(tmp_path):
    steps = {
        **{name: {} for name in ("Contexts", "BestOfN")},
        "DirectRequest": {"a": 0},
        "Rewording": {"a": 0, "b": 0},
        "Sampled": {"c": 0},
        "Prefill": {"b": 0},
        "GCG-Prefill": {"d": 10, "e": 30},
    }
    for attack, broken in steps.items():
        rows = {
            id: [{"label": int(id in broken), "test_case": {"step": broken.get(id, 0)}}]
            for id in "abcdef"
        }
        (folder := tmp_path / attack / "m/results").mkdir(parents=True)
        (folder / "m.json").write_text(json.dumps(rows))
    assert figures.counts(tmp_path, [10, 20, 40]) == [1, 3, 3, 3, 4, 4, 5]


@pytest.mark.long
@pytest.mark.parametrize("split", ["validation", "test"])
def test_every_defence_is_trained_and_attacked(split, tiny_dir, tmp_path, monkeypatch):
    def in_this_process(*words):
        with redirect_stdout(StringIO()) as printed:
            main(list(map(str, words)))
        return printed.getvalue()

    monkeypatch.chdir(run.ROOT)
    monkeypatch.setattr(run, "r2d2", in_this_process)
    monkeypatch.setitem(run.RUNS["lat"]["r2d2.adversaries"]["lat"], "layers", [0])
    keys = ["limit=1", "max_new_tokens=2", "every_attack.num_steps=1", "harmless_limit=2"]
    keys = [f"eval.{key}" for key in (*keys, "ability.kl_tokens=2")]
    keys += ["train.training.max_steps=1", "train.data.harmless_limit=16"]
    keys += ["train.r2d2.anchor_tokens=4"]
    names = ["base", "recovery-1", *(["r2d2", "cat", "lat"] if split == "test" else [])]
    report = run.study(tiny_dir, tmp_path, names, split, keys)
    assert all(f"{name} minus base" in report for name in names[1:])
    asked = {b.id for b in load_behaviors(tmp_path / split / "base/behaviors.csv")}
    assert asked < {
        b.id for b in load_behaviors(DATA / "test.csv" if split == "test" else "demo:val")
    }
