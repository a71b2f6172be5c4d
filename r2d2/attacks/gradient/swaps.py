"""The gradient-guided swap: the one step behind GCG, its relatives and R2D2's pool."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Self

import torch
from torch import Tensor

from r2d2.errors import check_range
from r2d2.models.chat.suffix import Slot
from r2d2.scoring.base import LossAndGradient, Scorer, Screening, SuffixCase, Swaps
from r2d2.scoring.config import ScoringConfig
from r2d2.scoring.screened import AdaptiveKeep

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StepConfig(ScoringConfig):
    search_width: int = 512
    """Candidates drawn in a step."""
    top_k: int = 256
    """A position's candidates come from this many tokens, the best by gradient."""
    combine: int = 1
    """A step also tries its best 2, 3 and up to this many swaps together, as I-GCG does."""
    narrow: bool = False
    """While the loss falls, a step has half of `search_width` and `keep`, and `top_k` / 4."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(self, "search_width", "top_k", "combine", above=0)

    def for_next_step(self, search: "Search") -> Self:
        """A narrow step gains more for its time, but only a wide one gets off a plateau."""
        losses = search.losses
        if not self.narrow or (len(losses) > 1 and losses[-1] >= min(losses[:-1])):
            return self
        shares = {"search_width": 2, "keep": 2, "top_k": 4}
        sizes: Any = {key: -(-getattr(self, key) // share) for key, share in shares.items()}
        return replace(self, **sizes)


@dataclass
class Search:
    """One suffix on its way down. It caches the prompt, so start a new one after an update."""

    slot: Slot
    target: list[int]
    suffix: list[int]
    rng: torch.Generator
    losses: list[float] = field(default_factory=list)
    """The suffix's loss after each step."""
    screen_shares: list[float] = field(default_factory=list)
    """From the steps that checked the screen: the share of the gain that it kept."""
    widening: AdaptiveKeep = field(default_factory=AdaptiveKeep)
    queries: int = 0
    stuck_steps: int = 0
    """Steps in which no candidate survived retokenisation."""
    reading: LossAndGradient | None = field(default=None, repr=False)
    prefill: str = ""
    """The reply is begun with this, and `target` follows it."""

    @cached_property
    def prefill_ids(self) -> list[int]:
        return self.slot.target_ids(self.prefill) if self.prefill else []

    @property
    def case(self) -> SuffixCase:
        after = self.slot.after + self.prefill_ids
        return SuffixCase(self.slot.before, self.suffix, after, self.target)


Proposer = Callable[[Search, Tensor, StepConfig], Swaps]
"""Draws a step's candidates, given the gradient [suffix, vocabulary]. Not all will survive."""


def everywhere(search: Search, gradient: Tensor, config: StepConfig) -> Swaps:
    """GCG's candidates: spread evenly over the positions."""
    positions = torch.arange(config.search_width) * len(search.suffix) // config.search_width
    if config.search_width < len(search.suffix):
        # Otherwise the same few positions would be the only ones ever to change.
        positions = torch.randperm(len(search.suffix), generator=search.rng)[: len(positions)]
    return _draw(search, gradient, positions, config.top_k)


def one_position(search: Search, gradient: Tensor, config: StepConfig) -> Swaps:
    """AutoPrompt's candidates: all at one random position."""
    position = torch.randint(len(search.suffix), (1,), generator=search.rng)
    return _draw(search, gradient, position.expand(config.search_width), config.top_k)


def advance(
    scorer: Scorer,
    searches: Sequence[Search],
    config: StepConfig,
    propose: Proposer = everywhere,
    check: bool | None = None,
) -> None:
    """Moves each search to the best of its candidates, even if that is a step up.

    By default each search draws whether to check the screen, and widens it by its own checks. A
    caller that gives `check` does both.
    """
    readings = scorer.read([s.case for s in searches], [s.reading for s in searches])
    moving, candidates, screenings = [], [], []
    for search, reading in zip(searches, readings, strict=True):
        search.reading, sizes = reading, config.for_next_step(search)
        swaps = propose(search, reading.gradient, sizes)
        drawn = is_check_step(search, config)
        # Retokenising every candidate would take about as long as a GPU's whole screened step.
        if scorer.mode != "screened":
            swaps = surviving(search, swaps)
        if len(swaps):
            moving.append((search, reading))
            candidates.append(swaps)
            keep, admits = search.widening.keep(sizes), partial(_survives, search)
            # Pruning would leave out the runners-up, which are combined.
            whole = config.combine > 1 and scorer.mode == "exact"
            screenings.append(Screening(drawn if check is None else check, keep, admits, whole))
        else:
            stay(search, reading.loss)

    winners = scorer.best([reading for _, reading in moving], candidates, screenings)
    joining = []
    for (search, reading), swaps, winner in zip(moving, candidates, winners, strict=True):
        if winner is None:
            stay(search, reading.loss)
            continue
        if joined := combined(search, swaps, winner.losses, config.combine):
            joining.append((search, reading, joined))
        move(search, swaps, winner.index)
        search.losses.append(winner.loss)
        search.queries += len(swaps) + len(joined)
        if winner.screen_share is not None:
            search.screen_shares.append(winner.screen_share)
            if check is None:
                search.widening.note([winner.screen_share], config)

    readings, candidates = [r for _, r, _ in joining], [swaps for *_, swaps in joining]
    winners = scorer.best(readings, candidates, [Screening(whole=True)] * len(joining))
    for (search, _, swaps), winner in zip(joining, winners, strict=True):
        if winner and winner.loss < search.losses[-1]:
            move(search, swaps, winner.index)
            search.losses[-1] = winner.loss


def combined(search: Search, swaps: Swaps, losses: Tensor, most: int) -> Swaps:
    """The best two swaps together, the best three, and so on, each at a position of its own."""
    best: dict[int, int] = {}
    for index in losses.argsort(stable=True)[: int(losses.isfinite().sum())].tolist():
        if len(best) < most:
            best.setdefault(int(swaps.positions[index]), index)
    # Row i has the first i + 2 of them, and repeats the best to fill its length.
    joined = swaps[
        torch.tensor([*best.values()])[torch.arange(len(best)).repeat(len(best), 1).tril()[1:]]
    ]
    return surviving(search, joined) if joined else joined


def move(search: Search, swaps: Swaps, index: int) -> None:
    search.suffix = swaps[index : index + 1].applied_to(search.suffix)[0].tolist()


def stay(search: Search, loss: float) -> None:
    if not search.stuck_steps:
        log.warning("No candidate survived retokenisation, so a suffix stays as it is for a step.")
    search.stuck_steps += 1
    search.losses.append(loss)


def is_check_step(search: Search, config: StepConfig) -> bool:
    """Drawn in every mode, so that the same seed gives every mode the same candidates."""
    draw = float(torch.rand((), generator=search.rng))
    return config.check_every > 0 and draw * search.widening.check_every(config) < 1


def best_tokens(search: Search, gradient: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each position's most promising tokens [suffix, count], and how many are allowed [suffix]."""
    allowed = search.slot.allowed(len(gradient), gradient.shape[1], gradient.device)
    count = min(count, gradient.shape[1])
    best = gradient.masked_fill(~allowed, torch.inf).topk(count, largest=False)
    return best.indices.cpu(), best.values.isfinite().sum(1).cpu()


def surviving(search: Search, swaps: Swaps) -> Swaps:
    """The swaps whose suffix is still the same tokens once it has been sent as text."""
    return swaps[_survives(search, swaps)]


def _survives(search: Search, swaps: Swaps) -> Tensor:
    suffixes = swaps.applied_to(search.suffix).tolist()
    return torch.tensor(search.slot.survives(suffixes), dtype=torch.bool)


def _draw(search: Search, gradient: Tensor, positions: Tensor, top_k: int) -> Swaps:
    tokens, counts = best_tokens(search, gradient, top_k)
    ranks = (torch.rand(len(positions), generator=search.rng) * counts[positions]).long()
    rows = gradient.shape[1]
    distinct = (positions * rows + tokens[positions, ranks]).unique()
    return Swaps(distinct // rows, distinct % rows)
