"""Random search (Andriushchenko et al., 2024): a suffix search that no gradient guides."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from r2d2.attacks.cost import Work
from r2d2.attacks.gradient.gcg import GCG, GCGConfig
from r2d2.attacks.gradient.swaps import Search, move, stay, surviving
from r2d2.errors import check_range
from r2d2.scoring.base import Scorer, Screening, Swaps
from r2d2.scoring.cost import Lengths


@dataclass(frozen=True)
class RandomSearchConfig(GCGConfig):
    suffix_length: int = 25
    search_width: int = 32
    max_span: int = 4
    """A candidate replaces from one to this many adjacent tokens."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(self, "max_span", above=0)


class RandomSearch(GCG):
    """GCG's openings, rounds and stop rule, around a step of its own."""

    config_class = RandomSearchConfig
    config: RandomSearchConfig

    def step(self, scorer: Scorer, searches: Sequence[Search]) -> None:
        """Moves each search to its best candidate, if that lowers the loss."""
        # A reading holds the cache that candidates share. Its gradient is not used.
        stale = [s for s in searches if s.reading is None or s.reading.case != s.case]
        fresh = scorer.read([s.case for s in stale], [s.reading for s in stale])
        for search, reading in zip(stale, fresh, strict=True):
            search.reading = reading

        moving, readings, candidates = [], [], []
        for search in searches:
            assert search.reading is not None
            loss = search.losses[-1] if search.losses else search.reading.loss
            if swaps := self._candidates(search, len(scorer.embedding.weight)):
                moving.append((search, loss))
                readings.append(search.reading)
                candidates.append(swaps)
            else:
                stay(search, loss)

        winners = scorer.best(readings, candidates, [Screening(whole=True)] * len(moving))
        for (search, loss), swaps, winner in zip(moving, candidates, winners, strict=True):
            search.queries += len(swaps)
            if winner and winner.loss < loss:
                move(search, swaps, winner.index)
                loss = winner.loss
            search.losses.append(loss)

    def _candidates(self, search: Search, rows: int) -> Swaps:
        """Spans of uniformly drawn tokens. Spares are drawn, as many fail retokenisation."""
        width, span, rng = self.config.search_width, self.config.max_span, search.rng
        count, length = 3 * width + 32, len(search.suffix)
        allowed = search.slot.allowed(length, rows, torch.device("cpu"))
        choices = allowed[-1].nonzero()[:, 0]
        starts = torch.randint(length, (count, 1), generator=rng)
        lasts = torch.randint(span, (count, 1), generator=rng).minimum(length - 1 - starts)
        tokens = choices[torch.randint(len(choices), (count, span), generator=rng)]
        # A shorter span repeats its last swap to fill its row.
        offsets = torch.arange(span).minimum(lasts)
        swaps = Swaps(starts + offsets, tokens.gather(1, offsets))
        swaps = swaps[allowed[swaps.positions, swaps.tokens].all(1)]
        return surviving(search, swaps)[:width] if swaps else swaps

    def step_work(self, case: Lengths) -> Work:
        width = self.config.search_width
        if self.config.scoring == "plain":
            return Work((width + 2) * case.whole, 3)
        return Work(2 * (case.whole - case.before) + width * case.changed, 3)
