"""How long a GCG step should take, from operation counts."""

from collections.abc import Sequence
from dataclasses import dataclass

from r2d2.scoring.config import DEPTH, SHORTLIST, ScoringConfig

# Operations a second that we assume are sustained: about half an A100's peak in bf16, and one core.
RATES = {"cuda": 150e12, "cpu": 50e9}
# Measured on an H100, where Python sets a screened step's pace: for a layer, and each case in it.
STEP_SECONDS_A_LAYER, CASE_SECONDS_A_LAYER = 4.2e-3, 2.2e-3


@dataclass(frozen=True)
class Lengths:
    """A case's parts, in tokens."""

    before: float
    suffix: float
    after: float
    target: float

    @property
    def whole(self) -> float:
        return self.before + self.suffix + self.after + self.target

    @property
    def changed(self) -> float:
        """The mean rows of a candidate: from its swap to the target's last token but one."""
        return (self.suffix + 1) / 2 + self.after + self.target - 1


@dataclass(frozen=True)
class Speed:
    """A model on a kind of device."""

    parameters: int
    layers: int
    device: str

    def seconds(self, tokens: float) -> float:
        """Of a forward pass, at two operations a parameter a token."""
        return 2 * self.parameters * tokens / RATES[self.device]

    def step_seconds(self, cases: Sequence[Lengths], config: ScoringConfig, width: int) -> float:
        """One step of all `cases` on one device, with `width` candidates each and no check."""
        device = self.seconds(sum(step_tokens(case, config, width) for case in cases))
        if self.device == "cpu" or not cases:
            return device
        # A GPU can finish small passes sooner than Python can launch them.
        return max(device, self.layers * (STEP_SECONDS_A_LAYER + CASE_SECONDS_A_LAYER * len(cases)))

    def search_seconds(
        self, cases: Sequence[Lengths], config: ScoringConfig, width: int, steps: int
    ) -> float:
        """A whole search of `cases` on one device, with the screen's checks at their mean rate."""
        each = self.seconds(sum(check_tokens(case, config, width) for case in cases))
        return steps * (self.step_seconds(cases, config, width) + each)


def check_tokens(case: Lengths, config: ScoringConfig, width: int) -> float:
    """What the screen's checks add to a step, on average."""
    is_checked = config.scoring == "screened" and config.check_every
    return max(0, width - config.keep) * case.changed / config.check_every if is_checked else 0


def step_tokens(case: Lengths, config: ScoringConfig, width: int) -> float:
    """With no allowance for pruning, which saves little once the away loss has spread the loss."""
    if config.scoring == "plain":
        return (width + 2) * case.whole
    scored = width if config.scoring == "exact" else min(width, config.keep)
    # The gradient's two passes and the combined swaps, those that the screen drops, and the rest.
    whole = 1 + getattr(config, "combine", 1)
    return whole * (case.whole - case.before) + _dropped_rows(width, scored) + scored * case.changed


def _dropped_rows(width: int, keep: int) -> int:
    """What the screen computes of the candidates that it drops. The others' rows are reused."""
    return width - keep + (min(width, SHORTLIST * keep) - keep) * (DEPTH - 1)
