"""R2D2's adversary: a suffix that GCG goes on searching for as the weights change."""

import random
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, ClassVar

import torch

from r2d2.attacks.gradient.swaps import Search, StepConfig, advance
from r2d2.models.local import LocalModel
from r2d2.ranks import rank
from r2d2.scoring.cost import Lengths
from r2d2.scoring.scorer import Scorer, bind
from r2d2.scoring.screened import AdaptiveKeep
from r2d2.train.adversaries.base import Adversary, Metrics
from r2d2.train.case import AIM, Case


@dataclass
class GCGSuffix(Adversary):
    """A suffix, whose search goes on from where the case's last one stopped."""

    method: ClassVar[str] = "R2D2 (arXiv 2402.04249)"
    config: StepConfig
    steps: int
    suffix_length: tuple[int, int]
    opening_tokens: int
    is_rising: bool
    scorer: Scorer | None = None
    """Bound on first use, when the weights are whole and on their device."""
    widening: AdaptiveKeep = field(default_factory=AdaptiveKeep)

    def start(self, case: Case, rng: random.Random) -> None:
        length = rng.randint(*self.suffix_length)
        case.suffix = case.slot.starting_suffix(length) if length else []

    def can_advance(self, case: Case) -> bool:
        return bool(self.steps and case.target_ids and case.suffix)

    def target(self, case: Case) -> list[int]:
        """Of the base model's answer it is the opening, however much a prefill then takes."""
        opening = len(case.slot.chat.answer_header_ids) + self.opening_tokens
        return case.state.get(AIM, [])[:opening] or case.target_ids

    def cost(self, case: Case) -> float:
        parts = case.slot.before, case.suffix, case.slot.after, self.target(case)
        lengths = Lengths(*map(len, parts))
        return lengths.whole if self.config.scoring == "plain" else lengths.changed

    def advance(self, cases: Sequence[Case], model: LocalModel) -> Metrics:
        self.scorer = self.scorer or bind(model.model, self.config)
        searches = [
            Search(c.slot, self.target(c), c.suffix, torch.Generator().manual_seed(c.seed))
            for c in cases
        ]
        for search in searches:
            search.widening = self.widening
        # All ranks check the screen in the same steps, or each would wait for the others' checks.
        rng, every = random.Random(cases[0].update_seed), self.widening.check_every(self.config)
        steps = 1 + int(self.steps * cases[0].progress) if self.is_rising else self.steps
        checks = [every > 0 and not rng.randrange(every) for _ in range(steps)]
        at_once = self.scorer.budget.cases
        for start in range(0, len(searches), at_once):
            for check in checks:
                advance(self.scorer, searches[start : start + at_once], self.config, check=check)
            for search in searches[start : start + at_once]:
                search.reading = None
        for case, search in zip(cases, searches, strict=True):
            case.suffix = search.suffix
        losses = [search.losses[-1] for search in searches]
        return {"loss": losses, "screen_share": self.scorer.take_screen_checks()}

    def review(self, metrics: Metrics) -> None:
        self.widening.note(metrics.get("screen_share", ()), self.config, says=rank() == 0)

    def state_dict(self) -> dict[str, Any]:
        return asdict(self.widening)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.widening = AdaptiveKeep(**state)
