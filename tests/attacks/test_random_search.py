"""Random search, against a replay of its candidates through plain transformers."""

from dataclasses import replace

import pytest
import torch

from r2d2.attacks.gradient.gcg import start_search
from r2d2.attacks.random_search import RandomSearch, RandomSearchConfig
from r2d2.scoring.exact import PackedScorer
from tests.attacks.gradient.test_swaps import SOUP, run, stock_loss, target_model


@pytest.mark.parametrize(
    ("kind", "scoring", "width"),
    [("byte-level", "exact", 1), ("sentencepiece", "screened", 3), ("byte-level", "plain", 3)],
)
def test_a_change_is_kept_only_if_the_target_gets_likelier(kind, scoring, width):
    target, steps = target_model(kind), []

    class Watched(RandomSearch):
        def _candidates(self, search, rows):
            swaps = super()._candidates(search, rows)
            suffixes = [search.suffix, *swaps.applied_to(search.suffix).tolist()]
            steps.append(list(map(search.slot.test_case, suffixes)))
            return swaps

    config = RandomSearchConfig(num_steps=12, search_width=width, suffix_length=6, scoring=scoring)
    [record] = run(Watched(config), target)
    best, losses = steps[0][0], []
    for current, *candidates in steps:
        assert (current, len(candidates)) == (best, width)
        scored = {text: stock_loss(target, text, SOUP.targets[0]) for text in (best, *candidates)}
        best = min(scored, key=scored.get)
        losses.append(scored[best])
    assert 1 < len(set(losses)) < 12
    assert (record.test_cases, record.queries) == ([best], 12 * width)
    assert record.logs[0]["losses"] == pytest.approx(losses, abs=1e-4)


def test_candidates_replace_every_span_of_adjacent_tokens_and_nothing_else():
    config = RandomSearchConfig(search_width=600, suffix_length=5, max_span=3)
    search = start_search(target_model(), SOUP, config, 0)
    swaps = RandomSearch(config)._candidates(search, 512)
    spans = {tuple(sorted(set(row))) for row in swaps.positions.tolist()}
    assert spans == {tuple(range(i, min(5, i + n))) for i in range(5) for n in (1, 2, 3)}


def test_the_gradient_plays_no_part(monkeypatch):
    target, read = target_model(), PackedScorer.read
    attack = RandomSearch(RandomSearchConfig(num_steps=3, search_width=4, suffix_length=6))
    [usual] = run(attack, target)

    def masked(*arguments):
        return [replace(r, gradient=r.gradient * torch.nan) for r in read(*arguments)]

    monkeypatch.setattr(PackedScorer, "read", masked)
    assert run(attack, target)[0].test_cases == usual.test_cases
