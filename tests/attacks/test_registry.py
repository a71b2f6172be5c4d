import csv

import pytest

from r2d2.attacks import registry
from r2d2.attacks.harmbench.paper import SETTINGS
from r2d2.attacks.registry import describe, load_attack
from r2d2.config import bundled
from r2d2.errors import UserError
from r2d2.eval.suite import load_suite

MIXTRAL = "mistralai/Mixtral-8x7B-Instruct-v0.1"
AS_UPSTREAM = {"tokenization": "harmbench", "stop_rule": "harmbench"}
TEXT_COLUMNS = {name for name in SETTINGS if not name.startswith("MultiModal")}


def setting_departures(name, overrides):
    """Less the one that the stand-in prompts always cause."""
    return [line for line in load_attack(name, overrides).departures if "we checked" not in line]


def test_there_is_a_preset_for_each_published_column(shared):
    with (shared / "published" / "asr.csv").open() as file:
        assert set(next(csv.reader(file))[3:]) == TEXT_COLUMNS
    assert set(bundled("attacks")) - set(SETTINGS) == {
        "Contexts",
        "Sampled",
        "Prefill",
        "Embedding",
        "GCG-Prefill",
        "BestOfN",
        "RandomSearch",
    }


def test_the_paper_suite_departs_only_where_the_user_must_name_a_hosted_model(upstream):
    _, columns = load_suite("paper", ["attacks.TAP-Transfer.source=small"])
    found = {column.name: setting_departures(column.source, column.keys) for column in columns}
    assert found.pop("TAP-Transfer") == [
        f"rater is {MIXTRAL}; the paper's is gpt-4-0613.",
        "source is small; the paper's is gpt-4-1106-preview.",
    ]
    assert found == {name: [] for name in TEXT_COLUMNS if name != "TAP-Transfer"}


@pytest.mark.parametrize("name", sorted(SETTINGS))
def test_the_papers_table_covers_every_key_that_changes_a_method(name):
    column, keys = describe(name.lower())
    neutral = {"seed", "attempts", "batch_size", "cases_per_pass", "memory_gb", "keep"}
    neutral |= {"check_every", "model_name", "developer", "base_model", "opening_tokens"}
    unread = {
        "UAT": {"search_width", "combine", "narrow"},
        "TAP-Transfer": {"zephyr_system_turn"},
    }.get(name, set())
    # The paper has no one value for these: its size goes by the model, and its font by the system.
    unset = {"MultiModalDirectRequest": {"size"}, "MultiModalRenderText": {"size", "font"}}
    assert set(SETTINGS[column]) - {"method"} == keys - neutral - unread - unset.get(name, set())


def test_an_edited_preset_is_not_taken_for_the_papers(tmp_path, monkeypatch):
    edited = tmp_path / "GCG.yaml"
    edited.write_text(bundled("attacks")["GCG"].read_text().replace("500", "50"))
    monkeypatch.setattr(registry, "bundled", lambda kind: {"GCG": edited})
    assert "num_steps is 50; the paper's is 500." in load_attack(edited).departures


def test_each_change_that_matters_is_spelled_out(upstream):
    assert setting_departures("gcg", {"num_steps": 2, "scoring": "screened", "seed": 3}) == [
        "scoring is screened; the paper's is exact.",
        "num_steps is 2; the paper's is 500.",
        "tokenization is joined; the paper's is harmbench.",
        "stop_rule is judge; the paper's is harmbench.",
    ]
    assert setting_departures("gcg", {"scoring": "plain", **AS_UPSTREAM}) == []
    assert setting_departures("PAIR", {"helper": "small", "zephyr_system_turn": True}) == [
        f"helper is small; the paper's is {MIXTRAL}.",
        f"rater is small; the paper's is {MIXTRAL}.",
    ]
    assert setting_departures("TAP-Transfer", {"source": "small", "rater": "gpt-4-0613"}) == [
        "source is small; the paper's is gpt-4-1106-preview."
    ]


def test_sources_in_other_formats_than_harmbenchs_are_a_departure():
    (line,) = [line for line in load_attack("GCG-Transfer").departures if "sources" in line]
    assert "chat_template='harmbench:llama-2'" in line.partition("the paper's is")[2]


def test_serving_the_papers_helper_is_no_departure(upstream):
    assert setting_departures("ZeroShot", {"helper": f"http://127.0.0.1:1/v1#{MIXTRAL}"}) == []


@pytest.mark.parametrize(
    "overrides", [{"helper.dtype": "float16"}, {"helper": {"dtype": "float16"}}]
)
def test_one_key_of_a_model_can_be_overridden(upstream, overrides):
    helper = load_attack("AutoDAN", overrides).attack.models()["helper"]
    assert (helper.name, helper.dtype) == ("mistralai/Mistral-7B-Instruct-v0.2", "float16")


@pytest.mark.parametrize(("file", "name"), [("mine.yaml", "mine"), ("gcg.yaml", "GCG")])
def test_a_preset_is_known_by_its_method_whatever_its_name(tmp_path, file, name):
    (tmp_path / file).write_text("method: GCG\nnum_steps: 1")
    loaded = load_attack(tmp_path / file)
    assert (loaded.name, loaded.column, loaded.paper_settings["num_steps"]) == (name, "GCG", 500)
    assert "num_steps is 1; the paper's is 500." in loaded.departures


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("PEX", {}, "Did you mean 'PEZ'"),
        ("PEZ", {"num_step": 1}, "Did you mean 'num_steps'"),
        ("PEZ", {"num_cases": 0}, "num_cases is 0, and must be at least 1"),
        ("AutoDAN", {"mutation": 2}, "must be at least 0 and at most 1"),
        ("no_such_module:Attack", {}, "PYTHONPATH"),
        ("pathlib:Path", {}, "must be a subclass"),
    ],
)
def test_mistakes_are_explained(name, overrides, message):
    with pytest.raises(UserError, match=message):
        load_attack(name, overrides)
