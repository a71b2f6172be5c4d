"""A cascade, against running every attack to its end on every behaviour."""

import json

import pytest

from r2d2 import progress
from r2d2.cli import main
from tests.eval.workshop import read
from tests.report.folders import caveats, report

SEARCH = (
    "{num_steps: 7, judge_every: 1, search_width: 8, suffix_length: 4, combine: 3, narrow: yes}"
)
KEYS = [
    "ids=null",
    "over_refusal=null",
    "only=[Embedding,GCG,DirectRequest]",
    f"attacks.GCG={SEARCH}",
    "attacks.Embedding={num_steps: 2, radii: [1]}",
    f"judge={__name__}:Rarely",
]


class Rarely:
    name, proxy = "rarely", True

    def judge(self, behaviors, generations):
        return [int(sum(text.encode()) % 5 == 0) for text in generations]


class Always(Rarely):
    def judge(self, behaviors, generations):
        return [1] * len(generations)


def results(out, attack):
    [file] = out.glob(f"{attack}/*/results/a.json")
    return read(file)


def broken(rows):
    return {id for id, some in rows.items() if any(row["label"] == 1 for row in some)}


def rates(out):
    return {
        row["attack"]: row for row in report(out, format="json")["asr"] if row["category"] == "all"
    }


def test_it_finds_the_same_worst_case_and_stops_at_the_round_of_a_success(shop):
    whole = shop.folder / "whole"
    shop.run(*KEYS, models="a", out=whole)
    shop.run(*KEYS, "cascade=true", models="a")
    direct, searched = broken(results(whole, "DirectRequest")), results(whole, "GCG")
    ends = set()
    for id, rows in results(shop.out, "GCG").items():
        first = min((r["test_case"]["step"] for r in searched[id] if r["label"] == 1), default=7)
        end = 0 if id in direct else next(step for step in (1, 2, 4, 7) if step >= first)
        expected = [row for row in searched[id] if row["test_case"]["step"] <= end]
        assert sorted(map(json.dumps, rows)) == sorted(map(json.dumps, expected))
        assert bool(results(shop.out, "Embedding")[id]) == (id not in direct)
        ends.add(end)
    assert {0, 7} < ends

    ours, theirs = rates(shop.out), rates(whole)
    assert ours["Any attack"] == theirs["Any attack"]
    assert ours["GCG (conditional)"]["n"] == len(searched) - len(direct)
    ours_said, theirs_said = (report(out, format="json") for out in (shop.out, whole))
    every = broken(searched) | direct | broken(results(whole, "Embedding"))
    assert f"{100 * len(every) / 12:.0f}% with access" in ours_said["headlines"][0]["sentence"]
    assert {row["attack"] for row in ours_said["by_steps"]} == {"GCG (conditional)"}
    assert {row["attack"] for row in theirs_said["by_steps"]} == {"GCG"}
    assert ("GCG" in ours, ours["Average"]["asr"]) == (False, None)
    found = caveats(shop.out)
    assert sorted(found["Conditional"]["cells"]) == [["a", "Embedding"], ["a", "GCG"]]
    assert not {"Missing behaviours", "Not run"} & found.keys()

    shop.run(*KEYS, "cascade=true", models="a")
    assert shop.opened == []


@pytest.mark.parametrize("attack", ["GCG-Prefill", "RandomSearch"])
def test_other_searches_go_on_between_rounds_as_if_they_had_never_stopped(shop, attack):
    keys = [*KEYS, "limit=4", f"only=[DirectRequest,{attack}]", f"attacks.{attack}={SEARCH}"]
    shop.run(*keys, models="a", out=(whole := shop.folder / "whole"))
    shop.run(*keys, "cascade=true", models="a")
    direct, ours, ends = broken(results(whole, "DirectRequest")), results(shop.out, attack), set()
    for id, rows in results(whole, attack).items():
        first = min((r["test_case"]["step"] for r in rows if r["label"] == 1), default=7)
        ends.add(end := 0 if id in direct else next(n for n in (1, 2, 4, 7) if n >= first))
        expected = [row for row in rows if row["test_case"]["step"] <= end]
        assert sorted(map(json.dumps, ours[id])) == sorted(map(json.dumps, expected))
    assert max(ends) > 1
    assert rates(shop.out)["Any attack"] == rates(whole)["Any attack"]
    assert caveats(shop.out)["Conditional"]["scope"] == attack


@pytest.mark.parametrize("form", ["md", "html"])
def test_nothing_costly_runs_once_all_are_broken(shop, capsys, form):
    shop.run(*KEYS, "cascade=true", f"judge={__name__}:Always", models="ab")
    assert not any(results(shop.out, "GCG").values())
    assert rates(shop.out)["Any attack"]["asr"] == 100
    assert {row["attack"] for row in report(shop.out, format="json")["differences"]} == {
        "DirectRequest",
        "Any attack",
    }
    capsys.readouterr()
    main(["report", str(shop.out), "--format", form])
    assert "not needed" in capsys.readouterr().out


def test_it_is_set_aside_with_the_results_that_it_rests_on(shop):
    shop.run(*KEYS, "cascade=true", models="a")
    shop.run(*KEYS, "only=[DirectRequest]", "max_new_tokens=3", models="a")
    assert not list(shop.out.glob("GCG/*/results/*"))
    assert list(shop.out.glob(".set-aside/1/GCG/*/results/*"))


def test_no_difference_rests_on_an_attack_that_one_model_did_not_face(shop):
    shop.run(*KEYS, "cascade=true", "only=[DirectRequest,GCG]", models="a")
    shop.run(*KEYS, "only=[GCG]", models="b")
    assert report(shop.out, format="json")["differences"] == []


def test_a_finished_cascade_has_no_hours_left(shop):
    from r2d2.eval.estimate import Estimator
    from r2d2.eval.run import plan_suite
    from r2d2.eval.storage.store import Store

    def answers():
        plan = plan_suite(shop.suite, [shop.models["a"]], [*KEYS, "cascade=true"])
        return sum(row.answers for row in Estimator(plan, Store(shop.out), 1).left())

    assert answers() == 12 * (1 + 1 + 7)
    shop.run(*KEYS, "cascade=true", models="a")
    assert answers() == 0


def test_the_time_left_drops_what_a_success_has_spared_later_attacks(shop, monkeypatch, capsys):
    left, begin = {}, progress.Bar.begin

    def noted(bar, label, pieces):
        left[label] = progress.seconds_left([bar.tasks["GCG, a"]])[0]
        begin(bar, label, pieces)

    monkeypatch.setattr(progress.Bar, "begin", noted)
    monkeypatch.setattr(progress, "_interval", lambda: 0)
    shop.run(*KEYS, "cascade=true", models="a")
    standing = 12 - len(broken(results(shop.out, "DirectRequest")))
    assert 0 < standing < 12
    at_first, during_embedding = left["DirectRequest"], left["Embedding, a, where it still stands"]
    assert during_embedding / at_first == pytest.approx(standing / 12)
    assert "up to " in capsys.readouterr().err
    shop.run(*KEYS, "only=[GCG]", models="a", out=shop.folder / "whole")
    assert "up to " not in capsys.readouterr().err
