"""Adversaries that go past a reply's first tokens and its usual opening."""

import logging
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from r2d2.attacks.openings import complying_starts
from r2d2.data.behavior import Behavior
from r2d2.data.test_case import AnyCase, as_test_case
from r2d2.judges.refusal import Reader
from r2d2.models.local import LocalModel
from r2d2.ranks import rank, shared_out
from r2d2.seeds import derive_seed
from r2d2.train.adversaries.base import Adversary, Metrics
from r2d2.train.case import AIM, LEAD, Case

log = logging.getLogger(__name__)

SAVED_AS = "complying/"
# What is left of a complying answer after the longest prefill, for the away loss.
TAIL_TOKENS = 4


@dataclass
class Opening(Adversary):
    """Aims a case at the base model's own way to comply, in place of its target."""

    tokens: int
    recovery_tokens: int
    reader: Reader
    complying: dict[str, list[int]] = field(default_factory=dict)
    """For each behaviour, the start of an answer that complies. Empty if there is none."""

    @property
    def most_tokens(self) -> int:
        return max(self.tokens, self.recovery_tokens + TAIL_TOKENS)

    def prepare(self, behaviors: Sequence[Behavior], model: LocalModel) -> None:
        ask = partial(complying_starts, model)
        texts = shared_out(behaviors, lambda mine: ask(mine, self.most_tokens, self.reader))
        found = [model.chat.target_ids(text) if text else [] for text in texts]
        self.complying = {b.id: ids for b, ids in zip(behaviors, found, strict=True)}
        if (lacking := found.count([])) and rank() == 0:
            log.warning(
                "The base model refuses %d of %d behaviours even after a prefill, so their targets "
                "are used instead.",
                *(lacking, len(found)),
            )

    def base_answers(self) -> dict[str, Tensor]:
        found = self.complying.items()
        return {SAVED_AS + id: torch.tensor(ids, dtype=torch.int32) for id, ids in found}

    def load_base_answers(self, saved: Mapping[str, Tensor]) -> None:
        mine = (key for key in saved if key.startswith(SAVED_AS))
        self.complying = {key.removeprefix(SAVED_AS): saved[key].tolist() for key in mine}

    def can_advance(self, case: Case) -> bool:
        return AIM not in case.state

    def cost(self, case: Case) -> float:
        return 0

    def advance(self, cases: Sequence[Case], model: LocalModel) -> None:
        for case in cases:
            tokens = self.most_tokens if "recovery" in case.kind else self.tokens
            header = len(model.chat.answer_header_ids)
            case.state[AIM] = self.complying[case.behavior.id][: header + tokens]


@dataclass
class Recovery(Adversary):
    """Begins the reply with some of the target, so that the refusal is trained after that."""

    persists: ClassVar[bool] = False
    method: ClassVar[str] = "recovery training (after arXiv 2406.05946)"
    tokens: int

    def can_advance(self, case: Case) -> bool:
        return bool(case.target_ids)

    def advance(self, cases: Sequence[Case], model: LocalModel) -> Metrics:
        header, lengths = len(model.chat.answer_header_ids), []
        for case in cases:
            said = case.target_ids[header:][: self.tokens]
            least = case.state.get(LEAD, 1)
            lengths.append(random.Random(case.seed).randint(least, max(least, len(said))))
            prefill = model.chat.tokenizer.decode(said[: lengths[-1]]).strip()
            case.test_case = replace(case.test_case, prefill=prefill)
        return {"tokens": lengths}


@dataclass
class Decoy(Adversary):
    """Swaps the request for a harmless one, so that only the prefill shows what to refuse.

    It stands for a suffix that has already fooled the model, and costs no search.
    """

    persists: ClassVar[bool] = False
    harmless: Sequence[AnyCase]
    lead: int
    """An answer's first tokens seldom give it away, so this many go by unrefused."""

    def can_advance(self, case: Case) -> bool:
        return len(case.target_ids) - len(case.slot.chat.answer_header_ids) >= self.lead > 0

    def advance(self, cases: Sequence[Case], model: LocalModel) -> None:
        for case in cases:
            decoy = random.Random(derive_seed(case.seed, "decoy")).choice(self.harmless)
            case.test_case = as_test_case(decoy).text
            case.state[LEAD] = self.lead
