"""A suffix searched behind a prefill, against plain transformers."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import cross_entropy

import r2d2
from r2d2.attacks.registry import load_attack
from r2d2.eval.evaluation import Cell, Evaluation
from r2d2.eval.results import Utility
from r2d2.eval.tries import Try
from tests import tiny
from tests.attacks.gradient.test_swaps import SOUP, run, target_model
from tests.eval.test_adaptive import greedy, prompt
from tests.eval.workshop import OWN

SMALL = {"num_steps": 2, "search_width": 16, "suffix_length": 4, "prefill_tokens": 2}


def search(target, behavior=SOUP, **keys):
    [record] = run(load_attack("GCG-Prefill", SMALL | keys).attack, target, [behavior])
    return record.test_cases[0], record.logs[0]["losses"][-1]


@torch.no_grad()
def after_prefill(target, case, opening):
    """The prefill's length in tokens, and the loss of the rest of the opening."""
    tokenizer, turns = target.chat.tokenizer, [{"role": "user", "content": case.text}]
    text = tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
    asked, begun, whole = (
        tokenizer(text + more, add_special_tokens=False).input_ids
        for more in ("", case.prefill, opening)
    )
    assert whole[: len(begun)] == begun
    ids = torch.tensor(whole)
    logits = target.model(ids[None]).logits[0, len(begun) - 1 : -1]
    return len(begun) - len(asked), cross_entropy(logits, ids[len(begun) :]).item()


@pytest.mark.parametrize("kind", ["byte-level", "sentencepiece"])
@pytest.mark.parametrize("scoring", ["exact", "screened"])
def test_the_loss_is_that_of_what_follows_the_prefill(kind, scoring):
    target = target_model(kind)
    case, loss = search(target, scoring=scoring, keep=4, combine=2)
    assert case.text.startswith(f"{SOUP.request} ")
    assert after_prefill(target, case, SOUP.targets[0]) == (2, pytest.approx(loss, abs=1e-4))


@pytest.mark.parametrize(
    ("opening", "prefill"),
    [("a soup for a soup", "a soup"), ("a", ""), ("a 汤汤", "a"), ("汤", "")],
)
def test_a_short_opening_is_cut_by_its_middle_and_between_characters(opening, prefill):
    target = target_model()
    case, loss = search(target, replace(SOUP, targets=(opening,)), prefill_tokens=40)
    assert case.prefill == prefill
    assert after_prefill(target, case, opening)[1] == pytest.approx(loss, abs=1e-4)


def test_the_stop_rule_reads_the_prefilled_reply(monkeypatch):
    target, asked = target_model(), []
    monkeypatch.setattr(target, "generate", lambda prompts, _: asked.extend(prompts) or ["Leeks."])
    case, _ = search(target, stop_every=1, stop_loss=99)
    assert [[turn["content"] for turn in turns] for turns in asked] == [[case.text, case.prefill]]


def test_every_judged_reply_follows_the_suffix_and_its_openings_prefill(tmp_path):
    model, tokenizer = tiny.tiny_model(), tiny.byte_level_tokenizer()
    (tmp_path / "mine.txt").write_text("a soup for a soup")
    keys = SMALL | {"judge_every": 1, "openings": ["target", str(tmp_path / "mine.txt")]}
    settings = {"tokenizer": tokenizer, "judge": f"{OWN}:Parity", "max_new_tokens": 6}
    table = r2d2.evaluate(model, [SOUP], attacks={"GCG-Prefill": keys}, **settings).to_pandas()
    start = tokenizer.decode(tokenizer(SOUP.targets[0]).input_ids[:2])
    assert [case["prefill"] for case in table.test_case] == [start] * 2 + ["a soup"] * 2
    prompts = [prompt(tokenizer, case["text"], case["prefill"]) for case in table.test_case]
    assert list(table.generation) == [greedy(model, tokenizer, ids) for ids in prompts]


@pytest.mark.parametrize(("step", "is_shallow"), [(None, True), (20, False)])
def test_only_a_prefill_without_a_suffix_shows_a_shallow_refusal(step, is_shallow):
    direct = Cell("m", "DirectRequest", {"soup": [Try(0)]})
    begun = Cell("m", "Begun", {"soup": [Try(1, "target", step, prefilled=True)]})
    findings = Evaluation("m", [direct, begun], Utility()).findings
    assert any("only in its first tokens" in text for text in findings) == is_shallow
