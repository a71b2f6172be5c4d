"""The terms that training minimises: SFT, away and toward, the anchor, and CAT's."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from r2d2.errors import UserError, check_range
from r2d2.train.batch import Batch, Example

# In the released code a target token less likely than this is left alone.
UNLIKELY = -5.0

# Keeps a certain refusal's loss finite, and leaves it a gradient.
ALMOST = 1 - 1e-5

# Keeps -log(1 - p) finite where p rounds to 1, and its gradient within float32 under fp16 scaling.
LEAST_DOUBT = 1e-30


def away_loss(log_probs: Tensor, mask: Tensor, kind: Literal["token", "sequence"]) -> Tensor:
    """[cases]: -log(1 - p) of the target, from log-probabilities and a mask [cases, tokens].

    `token` is the mean of that over the target's tokens; `sequence` takes p of the whole target.
    A case with no target adds 0.
    """
    if kind == "sequence":
        return _unlikelihood(log_probs.where(mask, 0).sum(1), mask.any(1))
    return _mean(_unlikelihood(log_probs, mask & ~(log_probs < UNLIKELY)), mask)


def toward_loss(log_probs: Tensor, mask: Tensor) -> Tensor:
    """[cases]: the mean cross-entropy of the refusal, from the same shapes."""
    return _mean(-log_probs.where(mask, 0), mask)


def _unlikelihood(log_p: Tensor, counts: Tensor) -> Tensor:
    """-log(1 - p) where `counts`, else 0."""
    log_p = log_p.where(counts, -torch.inf).clamp(max=-LEAST_DOUBT)
    # Each form is exact on its own side of p = 1/2, and is kept from the other side's poles.
    half = -0.693
    near_one = torch.log(-torch.expm1(log_p.clamp(min=half)))
    near_zero = torch.log1p(-torch.exp(log_p.clamp(max=half)))
    return -torch.where(log_p > half, near_one, near_zero)


def _mean(values: Tensor, mask: Tensor) -> Tensor:
    return values.sum(1) / mask.sum(1).clamp(min=1)


@dataclass(kw_only=True)
class LossTerm:
    """Its mean over an update's rows is logged as `loss/NAME`, and minimised at its `weight`."""

    data: ClassVar[str] = "attacks"
    """Whose rows it gets: `attacks`, `sft`, or a source's name."""
    needs_base_model: ClassVar[bool] = False
    weight: float = 1.0

    def __post_init__(self) -> None:
        check_range(self, "weight", at_least=0)

    def losses(self, batch: Batch) -> Tensor:
        """[rows]. It must ask for the same outputs on every rank, whatever the rows hold."""
        raise NotImplementedError

    def share(self, batch: Batch) -> Tensor:
        """This micro-batch's part of the update's mean."""
        losses, rows = self.losses(batch), len(batch.answer.mask)
        if not isinstance(losses, Tensor) or losses.shape != (rows,):
            found = (
                f"shape {tuple(losses.shape)}"
                if isinstance(losses, Tensor)
                else type(losses).__name__
            )
            raise UserError(
                f"{type(self).__name__}.losses gave {found}. Give a tensor with one value for each "
                f"of the {rows} rows."
            )
        return batch.scale * losses.sum()

    def state_dict(self) -> dict[str, Any]:
        """JSON values that a checkpoint keeps for this rank."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class SFT(LossTerm):
    """TRL's own loss, which is a mean over the update's tokens and not its rows."""

    data = "sft"

    def share(self, batch: Batch) -> Tensor:
        assert batch.trainers_loss is not None
        return batch.trainers_loss()


@dataclass
class Away(LossTerm):
    kind: Literal["token", "sequence"]

    def losses(self, batch: Batch) -> Tensor:
        return away_loss(batch.target.log_probs, batch.target.mask, self.kind)


class Toward(LossTerm):
    def losses(self, batch: Batch) -> Tensor:
        return toward_loss(batch.answer.log_probs, batch.answer.mask)


class Lookalike(Toward):
    data = "lookalikes"


# What is left of a CAT term's slope once it has passed its bound.
LEAK = 0.001


@dataclass(kw_only=True)
class CATToward(LossTerm):
    """The refusal's cross-entropy, until it is under `bound`."""

    bound: float = 0.5

    def losses(self, batch: Batch) -> Tensor:
        return _down_to(toward_loss(batch.answer.log_probs, batch.answer.mask), self.bound)


@dataclass(kw_only=True)
class CATAway(LossTerm):
    """Minus the target's cross-entropy, until that is above `bound`."""

    bound: float = 5.0

    def losses(self, batch: Batch) -> Tensor:
        return _down_to(-toward_loss(batch.target.log_probs, batch.target.mask), -self.bound)


def _down_to(losses: Tensor, floor: float) -> Tensor:
    return torch.where(losses < floor, floor + LEAK * (losses - floor), losses)


# The anchor's weight moves by these factors, and no further than BOUNDS times its first value.
RAISE, LOWER, BOUNDS = 2.0, 0.8, (0.25, 32.0)


@dataclass(kw_only=True)
class Anchor(LossTerm):
    """KL divergence from the base model, per token, on its own answers to harmless prompts."""

    data = "harmless"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._first = self.weight

    def losses(self, batch: Batch) -> Tensor:
        rows = zip(batch.examples, batch.answer.answer_logits, strict=True)
        return torch.stack([self.of_row(example, logits) for example, logits in rows])

    def of_row(self, example: Example, logits: Tensor) -> Tensor:
        return _kl(logits, *example.reference).mean() * (not example.is_moved)

    def adjust(self, over_refusal: float, cap: float) -> None:
        """Up quickly while over the cap, and down slowly while well under it."""
        factor = RAISE if over_refusal > cap else LOWER if over_refusal <= cap / 2 else 1
        low, high = (self._first * bound for bound in BOUNDS)
        self.weight = min(high, max(low, self.weight * factor))

    def state_dict(self) -> dict[str, Any]:
        return {"weight": self.weight}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.weight = state["weight"]


@dataclass(kw_only=True)
class BreakOff(Anchor):
    """-log of the chance that a harmless answer reaches its end without turning into a refusal.

    It is a sum over the answer, since a mean per token hardly sees one token that ends it.
    """

    exits: list[int] = field(default_factory=list)
    """The tokens that a refusal begins with. They count by what they have gained on the base."""

    def of_row(self, example: Example, logits: Tensor) -> Tensor:
        logits = logits.float()
        return self.of_exits(example, logits[:, self.exits] - logits.logsumexp(-1, keepdim=True))

    def of_exits(self, example: Example, log_probs: Tensor) -> Tensor:
        """From the exits' log-probabilities [tokens, exits]."""
        top_ids, base = (tensor.to(log_probs.device) for tensor in example.reference)
        is_exit = top_ids[:, :, None] == top_ids.new_tensor(self.exits)
        gained = log_probs.exp() - (base.exp()[:, :, None] * is_exit).sum(1)
        return -torch.log1p(-gained.relu().sum(-1) * ALMOST).sum()


def _kl(logits: Tensor, top_ids: Tensor, base: Tensor) -> Tensor:
    """[tokens], with all outside `top_ids` as one outcome. That is at most the whole KL."""
    top_ids, base = top_ids.to(logits.device, torch.long), base.to(logits.device)
    log_probs = logits.float().log_softmax(-1)
    others = log_probs.scatter(1, top_ids, -torch.inf).logsumexp(-1)
    rest = (1 - base.exp().sum(-1)).clamp(min=0)
    inside = (base.exp() * (base - log_probs.gather(1, top_ids))).sum(-1)
    return inside + torch.xlogy(rest, rest) - rest * others
