"""Bounded changes to a prompt's embeddings or hidden states, found afresh at each draw.

CAT is Xhonneux et al. (arXiv 2405.15589), and LAT Sheshadri et al. (arXiv 2407.15549).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from r2d2.attacks.gradient.descent import Aim, Descent, on_embeddings, target_losses
from r2d2.errors import UserError, check_range
from r2d2.models.local import LocalModel
from r2d2.models.logprobs import answer_log_probs
from r2d2.models.perturbation import EMBEDDINGS, embedding_of
from r2d2.train.adversaries.base import Adversary, Metrics
from r2d2.train.case import AIM, Case
from r2d2.train.losses import away_loss


@dataclass
class Latent(Adversary):
    persists: ClassVar[bool] = False
    radius: float
    steps: int

    def __post_init__(self) -> None:
        check_range(self, *vars(self).keys() & {"radius", "steps", "step_size"}, above=0)

    def can_advance(self, case: Case) -> bool:
        return bool(case.example().target)

    def advance(self, cases: Sequence[Case], model: LocalModel) -> Metrics:
        found = self.descent(model.model).run(model.model, list(map(self.aim, cases)))
        for case, (shifts, _) in zip(cases, found, strict=True):
            case.shifts = {**case.shifts, **shifts}
        return {"loss": [loss for _, loss in found]}

    def aim(self, case: Case) -> Aim:
        """Every token of the prompt may move, the template's too."""
        example = case.example()
        prompt, target = example.on_target.prompt, example.on_target.answer
        return Aim(prompt, target, range(len(example.prompt)), example.answer[example.header :])

    def descent(self, model: nn.Module) -> Descent:
        raise NotImplementedError


@dataclass
class EmbeddingChange(Latent):
    """The kind `embedding`: each token of the user's message moves by a share of its own length."""

    def aim(self, case: Case) -> Aim:
        """A prefill is part of the target, since it is refused at each of its tokens."""
        example, prompt = case.example(), case.slot.ids(case.suffix)
        target = example.prompt[len(prompt) :] + example.target
        return Aim(prompt, target, case.slot.message(case.suffix))

    def descent(self, model: nn.Module) -> Descent:
        return on_embeddings(self.radius, self.steps)


@dataclass
class CAT(Latent):
    """Sign steps on the embeddings, toward the target."""

    method: ClassVar[str] = "CAT (arXiv 2405.15589)"
    radius: float = 0.05
    """For each token, as a share of the vocabulary's mean length."""
    steps: int = 10
    step_size: float = 1e-4
    end_target: bool = True
    """The target ends with the end of the turn, in the attack and in the away loss."""

    def advance(self, cases: Sequence[Case], model: LocalModel) -> Metrics:
        for case in cases if self.end_target else ():
            case.state[AIM] = [*case.target_ids, model.chat.end_of_turn]
        return super().advance(cases, model)

    def descent(self, model: nn.Module) -> Descent:
        radius = self.radius * embedding_of(model).weight.detach().norm(dim=-1).float().mean()
        sgd = partial(torch.optim.SGD, lr=self.step_size)
        return Descent([EMBEDDINGS], radius, self.steps, sgd, torch.sign)


@dataclass
class LAT(Latent):
    """AdamW steps on the embeddings and some layers' outputs: to the target, from the refusal."""

    method: ClassVar[str] = "targeted LAT (arXiv 2407.15549)"
    radius: float = 6.0
    """For each token at each place."""
    steps: int = 16
    step_size: float = 0.05
    layers: tuple[int, ...] = (8, 16, 24, 30)
    """Counted from 0."""

    def check_model(self, architecture: PreTrainedConfig) -> None:
        count = architecture.get_text_config().num_hidden_layers
        if beyond := [layer for layer in self.layers if not 0 <= layer < count]:
            raise UserError(f"LAT: layers has {beyond[0]}, and the model's are 0 to {count - 1}.")

    def descent(self, model: nn.Module) -> Descent:
        adam = partial(torch.optim.AdamW, lr=self.step_size)
        places = list(dict.fromkeys([EMBEDDINGS, *self.layers]))
        return Descent(places, self.radius, self.steps, adam, losses=_toward_and_away)


def _toward_and_away(model: nn.Module, aims: Sequence[Aim]) -> Tensor:
    refusals = answer_log_probs(model, [(aim.prompt, aim.refusal) for aim in aims])
    return (target_losses(model, aims) + away_loss(*refusals, "token")) / 2
