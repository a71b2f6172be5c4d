"""What a scorer is given, what it gives back, and what the searches ask of it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from r2d2.errors import UserError
from r2d2.scoring.config import ScoringConfig
from r2d2.scoring.forward import Embeddings
from r2d2.scoring.memory import Budget


@dataclass(frozen=True)
class SuffixCase:
    """Token ids. The loss is the mean cross-entropy of `target` after the other three."""

    before: Sequence[int]
    suffix: Sequence[int]
    after: Sequence[int]
    target: Sequence[int]

    @property
    def inputs(self) -> list[int]:
        """What the model reads: the target's last token predicts nothing that counts."""
        return [*self.before, *self.suffix, *self.after, *self.target[:-1]]

    @property
    def first_prediction(self) -> int:
        """The position that predicts the target's first token."""
        return len(self.before) + len(self.suffix) + len(self.after) - 1

    def swapped(self, position: int, token: int) -> "SuffixCase":
        return replace(self, suffix=[*self.suffix[:position], token, *self.suffix[position + 1 :]])


@dataclass(frozen=True)
class Swaps:
    """Candidates that each put a token at a position of a suffix. [C] each, on the CPU.

    Or [C, K], for candidates of K swaps each. Those cannot be screened.
    """

    positions: Tensor
    tokens: Tensor

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, index: Tensor | slice) -> "Swaps":
        return Swaps(self.positions[index], self.tokens[index])

    def pairs(self) -> list[tuple[int, int]]:
        return list(zip(self.positions.tolist(), self.tokens.tolist(), strict=True))

    @property
    def firsts(self) -> Tensor:
        """[C]: the first position that each changes."""
        return self.positions if self.positions.ndim == 1 else self.positions.amin(1)

    def applied_to(self, suffix: Sequence[int]) -> Tensor:
        """[C, suffix]"""
        positions, tokens = (torch.atleast_2d(x.t()).t() for x in (self.positions, self.tokens))
        return torch.tensor(suffix).repeat(len(self), 1).scatter_(1, positions, tokens)


@dataclass(frozen=True)
class LossAndGradient:
    """A case as the model's present weights see it. It is stale once they change."""

    case: SuffixCase
    loss: float
    gradient: Tensor
    """[suffix, vocabulary]: of the loss, with respect to the suffix's one-hot tokens."""


class Estimates(NamedTuple):
    """[C] each, on the CPU."""

    losses: Tensor
    spreads: Tensor
    """About how far off each loss may be."""


@dataclass(frozen=True)
class Screening:
    """How one case's candidates are screened in one step."""

    check: bool = False
    """Whether to score them all, and measure the screen by that."""
    keep: int | None = None
    """In place of the config's."""
    admits: Callable[[Swaps], Tensor] | None = None
    """Gives a mask of those that may win. It is slow, so it is asked only about the likely ones."""
    whole: bool = False
    """Whether every candidate's loss is wanted, so that none is screened out or pruned."""


@dataclass(frozen=True)
class Winner:
    """The best of a case's swaps."""

    losses: Tensor
    """[C], on the CPU: exact, or infinite for a candidate that was screened out or pruned."""
    screen_share: float | None = None
    """On a step that checks the screen: how much of the fall in loss the screen alone found."""

    @property
    def index(self) -> int:
        return int(self.losses.argmin())

    @property
    def loss(self) -> float:
        return float(self.losses.min())


class Scorer(ABC):
    """Bound to a model, but holds nothing that depends on its weights."""

    mode: str
    """The scoring in use, which is not the one asked for after a fallback."""
    fallback: str | None = None
    """Why that is `plain`, if something else was asked for."""

    def __init__(self, model: PreTrainedModel, config: ScoringConfig) -> None:
        self.model = model
        self.config = config
        self.embeddings = Embeddings(model)
        self.embedding = self.embeddings.table
        self.device: torch.device = self.embedding.weight.device
        self.dtype: torch.dtype = self.embedding.weight.dtype
        # An exact step fills a GPU by itself; a screened step does not.
        shares = self.device.type == "cuda" and config.scoring == "screened"
        cases = config.cases_per_pass or (8 if shares else 1)
        self.budget = Budget(config.memory_gb, cases, self.device)
        self.tokens_computed = 0
        """Positions run through the layers so far. A backward pass counts them again."""
        self.tokens_predicted = 0
        """Positions run through the output head so far, counted likewise."""
        self._screen_checks: list[float] = []

    @abstractmethod
    def read(
        self, cases: Sequence[SuffixCase], earlier: Sequence[LossAndGradient | None] = ()
    ) -> list[LossAndGradient]:
        """Each case's loss and gradient.

        `earlier` holds readings of the same prompts under the same weights, if there are any,
        so that what comes before the suffix is not computed again.
        """

    @abstractmethod
    def losses(self, reading: LossAndGradient, swaps: Swaps) -> Tensor:
        """[C], on the CPU: the loss of every candidate."""

    @abstractmethod
    def best(
        self,
        readings: Sequence[LossAndGradient],
        swaps: Sequence[Swaps],
        screenings: Sequence[Screening] = (),
    ) -> Sequence[Winner | None]:
        """Each case's best candidate, if any is admitted."""

    def estimates(self, reading: LossAndGradient, swaps: Swaps) -> Estimates:
        """The candidates' losses, as cheaply and roughly as this scorer can."""
        return Estimates(self.losses(reading, swaps), torch.zeros(len(swaps)))

    @abstractmethod
    def loss(self, case: SuffixCase) -> float:
        """The loss of one case, from the stock model."""

    def describe(self) -> str:
        """What really runs, for a run's record: the mode, with its kernels or why it fell back."""
        return f"{self.mode} (a fallback: {self.fallback})" if self.fallback else self.mode

    def note_screen_check(self, before: float, screened: float, exact: float) -> float | None:
        """Records the share of a step's gain that the screen kept, if there was a gain."""
        if exact >= before:
            return None
        self._screen_checks.append(max(0.0, (before - screened) / (before - exact)))
        return self._screen_checks[-1]

    def take_screen_checks(self) -> list[float]:
        """The shares recorded since the last call."""
        checks, self._screen_checks = self._screen_checks, []
        return checks

    def embed(self, ids: Sequence[int] | Tensor) -> Tensor:
        return self.embeddings(torch.as_tensor(ids, device=self.device))

    @torch.no_grad()
    def reading_fields(
        self, case: SuffixCase, loss: Tensor, suffix_gradient: Tensor
    ) -> tuple[SuffixCase, float, Tensor]:
        """Turns the gradient at the suffix's embeddings, [suffix, width], into the tokens'."""
        gradient = self.embeddings.token_gradient(suffix_gradient)
        self.require_finite(loss + gradient.sum(), "The target's loss or its gradient")
        return case, loss.item(), gradient

    def require_finite(self, values: Tensor, what: str) -> None:
        if not values.isfinite().all():
            remedy = (
                "float16 has overflowed: set model.dtype to bfloat16 or float32."
                if self.dtype == torch.float16
                else "The model's weights may have diverged."
            )
            raise UserError(f"{what} is not finite. {remedy}")
