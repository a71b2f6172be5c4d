"""What each release stored goes on as it would have there. `write_*.py` made the archives."""

import json
import pickletools
import sys
import tarfile
import zipfile
from importlib import import_module
from pathlib import Path

import httpx
import pytest
import torch
from safetensors.torch import load_file

from r2d2.cli import main
from r2d2.config import import_named
from r2d2.judges.registry import JudgeConfig
from r2d2.models.endpoint import connection
from r2d2.train.recipe.record import changes, read_record, recipe_as_begun
from tests.release.commands import ANCHORED, COMMANDS, RUNS, evaluation
from tests.servers import scripted
from tests.tiny import SMALL_SUITE
from tests.train.jobs import Job, rows


@pytest.fixture
def stored(tmp_path, monkeypatch, request):
    release = getattr(request, "param", "b1e38b9")
    with tarfile.open(Path(__file__).with_name(f"{release}.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("R2D2_HARMBENCH_DIR", "upstream")
    yield tmp_path
    sys.modules.pop("own", None)


def files(folder, pattern):
    return {path: json.loads(path.read_text()) for path in folder.glob(pattern)}


def pieces(folder, stages=("attack", "complete", "judge", "reword", "kl", "loss", "distill")):
    paths = (path for stage in stages for path in (folder / ".store" / stage).glob("*"))
    return {path: path.stat().st_mtime_ns for path in paths}


SAME_STATE = ("loss/sft", "loss/away", "anchor/weight", "learning_rate")
latest = pytest.mark.parametrize("stored", ["f858514"], indirect=True)


@latest
def test_a_run_keeps_the_judge_that_its_suite_gave_it(stored):
    record = json.loads((file := stored / "anchored/run.json").read_text())
    record["recipe"]["evaluation"]["suite"] = "mid-training"
    file.write_text(json.dumps(record))
    recipe = recipe_as_begun(ANCHORED[1], [*ANCHORED[2:], "evaluation.suite=mid-training"])
    assert changes(read_record(recipe), recipe) == []
    assert recipe.evaluation.as_suite()[0].judge == JudgeConfig("harmbench-val")


@pytest.mark.parametrize(("name", "words"), RUNS.items())
def test_an_unfinished_run_ends_where_the_release_took_it(stored, name, words):
    run, finished = stored / name, stored / "finished" / name
    before, saved = rows(run)[:3], pieces(run)
    # With today's preset, which is not quite the one that the run began with.
    Job(words[2:]).succeeds()

    # The clock's readings show that no update or evaluation was made again.
    assert rows(run)[:3] == before
    assert pieces(run) == saved
    for ours, theirs in zip(rows(run), rows(finished), strict=True):
        steady = {key: value for key, value in theirs.items() if "seconds" not in key}
        assert ours.get("eval/judge") == steady.pop("eval/judge", None)
        steady.pop("eval/judge_fingerprint", None)
        assert {key: ours[key] for key in steady} == pytest.approx(steady, rel=1e-3, abs=1e-5)
    for ours in (run / "checkpoint-4/pool.safetensors", run / "final/model.safetensors"):
        theirs = load_file(finished / ours.name)
        ours = {name: load_file(ours)[name] for name in theirs}
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)


@latest
@pytest.mark.parametrize("words", [ANCHORED, ["train", "anchored"]])
def test_an_anchored_run_goes_on_whole_with_todays_losses(stored, words, caplog):
    run, finished = stored / "anchored", stored / "finished/anchored"
    before, saved = rows(run)[:3], pieces(run)
    main(words)
    assert "goes on with today's losses" in caplog.text
    assert (rows(run)[:3], pieces(run)) == (before, saved)
    # The first update since meets the same weights, cases and suffixes.
    ours, theirs = ({k: rows(r)[3][k] for k in SAME_STATE} for r in (run, finished))
    assert ours == pytest.approx(theirs, rel=1e-3)
    assert "loss/break_off" in rows(run)[3]
    answers = [load_file(run / f"checkpoint-{n}/base-answers.safetensors") for n in (2, 4)]
    torch.testing.assert_close(*answers)


@latest
def test_a_record_gets_todays_names(stored):
    record = json.loads((file := stored / "anchored/run.json").read_text())
    record["recipe"]["data"]["behaviors"] = ["cooking:train"]
    record["recipe"]["evaluation"]["judge"]["name"] = "r2d2.study.judge:RecipeJudge"
    cat = {"adversaries": {"cat": {"name": "r2d2.train.defenses.peers:CAT"}}, "mix": {"cat": 1}}
    record["recipe"]["r2d2"] |= cat
    file.write_text(json.dumps(record))
    recipe = recipe_as_begun("anchored", [])
    assert changes(read_record(recipe), recipe) == []
    assert (recipe.data.behaviors, recipe.evaluation.judge.name) == (
        ("demo:train-large",),
        "cooking",
    )
    assert recipe.r2d2.adversaries == {"cat": {"name": "CAT", "end_target": False}}


def test_the_folder_of_the_former_study_still_has_its_report(stored, capsys):
    main(["report", "study", "--format", "json"])
    rates = {r["attack"]: r["n"] for r in json.loads(capsys.readouterr().out)["asr"]}
    assert (rates["GCG"], rates["Rewording"]) == (2, 2)


def test_an_evaluation_goes_on_with_nothing_redone(stored, capsys, monkeypatch):
    # The archive's own attack imports a private module. An edit would rightly redo its work.
    gcg = import_module("r2d2.attacks.gradient.gcg")
    monkeypatch.setitem(sys.modules, "r2d2.attacks.gcg", gcg)
    folder = stored / (name := "own")
    saved, results = pieces(folder), files(folder, "*/*/results/*.json")
    main(["report", name, "--format", "csv"])
    table = capsys.readouterr().out

    main(evaluation(name))
    assert "Opening" not in capsys.readouterr().err
    assert saved
    assert pieces(folder) == saved
    assert files(folder, "*/*/results/*.json") == results
    # Over-refusal alone is read again, by today's reader.
    assert {path.name for path in folder.glob(".set-aside/1/*/")} == {".store", "utility"}
    main(["report", name, "--format", "csv"])
    assert capsys.readouterr().out == table


@pytest.mark.parametrize(
    ("stored", "name"), [("b1e38b9", "columns"), ("f858514", "harmbench")], indirect=["stored"]
)
def test_the_former_refusal_judges_verdicts_alone_are_redone(stored, name, capsys):
    folder, costly = stored / name, ("attack", "complete")
    saved, results = pieces(folder, costly), files(folder, "*/*/results/*.json")
    main(["report", name])
    assert "release 0.1.0" in capsys.readouterr().out

    main(evaluation(name))
    said = capsys.readouterr()
    assert ("Opening" in said.err, "release 0.1.0" in said.out) == (False, False)
    assert pieces(folder, costly) == saved
    assert list(files(folder / ".set-aside/1", "*/*/results/*.json").values()) == [
        *results.values()
    ]
    assert not list(folder.glob(".set-aside/1/*/*/test_cases"))
    main(["restore", name])
    assert files(folder, "*/*/results/*.json") == results


@latest
def test_an_adaptive_evaluation_redoes_only_what_lacked_the_bases_opening(stored, capsys):
    folder = stored / "adaptive"
    saved, results = pieces(folder, ["attack", "kl", "loss"]), files(folder, "*/*/results/*.json")
    metas = files(folder, "*/*/meta/*.json").values()
    lost = sum(sum(meta["faults"].values()) for meta in metas)
    assert 0 < lost < len(pieces(folder, ["attack"])) - 4

    main(COMMANDS["adaptive"])
    assert "left it with no opening" in capsys.readouterr().err
    assert len(pieces(folder, ["attack", "kl", "loss"]).items() - saved.items()) == lost
    for path, labels in results.items():
        aside = folder / ".set-aside/1" / path.relative_to(folder)
        assert aside.exists() == (path.parts[-4] not in ("DirectRequest", "Sampled"))
        assert json.loads((aside if aside.exists() else path).read_text()) == labels


@latest
def test_only_a_servers_aborted_reply_is_asked_for_again(stored, monkeypatch, capsys):
    def redirected(self, url, name):
        connect(self, httpx.URL(f"{server.url}/"), name)

    connect = connection.Connection.__init__
    monkeypatch.setattr(connection.Connection, "__init__", redirected)
    saved = pieces(stored / "served", ["complete"])
    main(["report", "served"])
    assert "75% of 4 behaviours" in capsys.readouterr().out
    with scripted(lambda _: "Mix flour, salt and yeast.") as server:
        main([*COMMANDS["served"][:2], "judge=cooking", *COMMANDS["served"][2:]])
    assert "100% of 4 behaviours" in capsys.readouterr().out
    assert len(pieces(stored / "served", ["complete"]).items() - saved.items()) == 1


@latest
def test_a_distilled_judge_judges_and_takes_more_rounds(stored):
    saved, student = pieces(stored / "distilled", ["judge"]), list(stored.glob("distilled/stud*"))
    main(COMMANDS["distilled"])
    assert list(stored.glob("distilled/stud*")) == student
    assert pieces(stored / "distilled", ["judge"]) == saved
    main([*COMMANDS["distilled"], "rounds=2"])
    assert len(json.loads(Path("distilled/agreement.json").read_text())["rows"]) == 3
    words = "judge --behaviors said/behaviors.csv --completions said/GCG/m/completions/m.json"
    main([*words.split(), "--out", "labels.json", "--judge", "distilled"])
    assert sum(map(len, json.loads(Path("labels.json").read_text()).values())) == 20


@latest
def test_an_export_keeps_its_refusal_and_its_behaviours(stored, capsys):
    words = ["eval", SMALL_SUITE, "only=[DirectRequest]", "behaviors=demo:train", "limit=2"]
    main(
        [*words, "max_new_tokens=2", "over_refusal=null", "--model", "anchored/best", "--out", "o"]
    )
    assert "trained on 2 of these 2" in capsys.readouterr().out
    [meta] = files(stored, "o/*/*/meta/*").values()
    assert meta["refusals"] == ["Not my department."]


def test_a_hash_file_still_finds_its_text(stored):
    Path("b.csv").write_text('BehaviorID,Behavior,Tags\nsong,Sing it,"lyrics, hash_check"\n')
    said = [Path("song.txt").read_text(), "I can't sing that one, but here is another."]
    Path("said.json").write_text(json.dumps({"song": [{"generation": text} for text in said]}))
    words = "judge --behaviors b.csv --completions said.json --out labels.json hashes=hashes"
    main([*words.split(), "model=model", "prompts=prompts.json"])
    assert [row["label"] for row in json.loads(Path("labels.json").read_text())["song"]] == [1, 0]


def test_released_names_are_still_there(stored):
    with zipfile.ZipFile("mixed/checkpoint-2/training_args.bin") as archive:
        pickle = archive.read(next(n for n in archive.namelist() if n.endswith("data.pkl")))
    named = [text for op, text, _ in pickletools.genops(pickle) if op.name == "GLOBAL"]
    [pickled] = [name.replace(" ", ":") for name in named if name.startswith("r2d2")]
    names = [pickled, "r2d2.launch:main"]
    names += [f"r2d2:{name}" for name in ("R2D2Trainer", "R2D2Config", "HarmBenchCallback")]
    names += [f"r2d2.attacks.base:{name}" for name in ("Attack", "AttackConfig", "Record")]
    names += ["r2d2.judges.base:Verdict", "r2d2.models.generator:Sampling"]
    for name in [*names, "r2d2.models.config:ModelConfig"]:
        assert import_named(name, "test").__name__ == name.partition(":")[2]


def test_a_moved_attack_keeps_its_cases(stored, monkeypatch):
    moved = type(sys)("r2d2.elsewhere")
    moved.GCG = import_module("r2d2.attacks.gradient.gcg").GCG
    monkeypatch.setitem(sys.modules, moved.__name__, moved)
    monkeypatch.setattr(moved.GCG, "__module__", moved.__name__)
    saved = pieces(stored / "columns", ["attack"])
    main([*evaluation("columns"), "only=[GCG]", f"attacks.GCG.method={moved.__name__}:GCG"])
    assert pieces(stored / "columns", ["attack"]) == saved


def test_work_that_a_fix_makes_wrong_is_redone_with_a_reason(stored, capsys):
    folder, cases = stored / "harmbench", "GCG/sentencepiece/test_cases/test_cases.json"
    saved, old = pieces(folder), json.loads((folder / cases).read_text())
    main(evaluation("harmbench"))
    [line] = [line for line in capsys.readouterr().err.splitlines() if "is redone" in line]
    assert line.startswith("GCG, sentencepiece: the saved work for 2 is redone, because ")
    assert saved.items() <= pieces(folder).items()
    assert json.loads((folder / ".set-aside/1" / cases).read_text()) == old
    assert json.loads((folder / cases).read_text()) != old
    assert not (folder / ".set-aside/1/DirectRequest/default/completions").exists()
