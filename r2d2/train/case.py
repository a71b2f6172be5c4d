"""A case of the pool: a behaviour, one of its targets, and what adversaries have made of it."""

import json
from collections.abc import Sequence
from copy import copy, deepcopy
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedConfig

from r2d2.data.behavior import Behavior
from r2d2.data.test_case import AnyCase, TestCase, as_test_case, continuing, restored, stored
from r2d2.errors import UserError
from r2d2.models.chat.formatting import Chat
from r2d2.models.chat.suffix import Slot, make_slot
from r2d2.models.loading.load import check_fits
from r2d2.models.perturbation import Shifts, ending_at
from r2d2.train.batch import Example
from r2d2.train.config import AlgorithmConfig

AIM = "target ids"
"""In a case's state, the ids that it aims at in place of its target."""
LEAD = "lead"
"""In a case's state, how many tokens of a prefill go by before a refusal is taught."""


@dataclass(frozen=True)
class Request:
    """A behaviour in token ids."""

    behavior: Behavior
    slot: Slot
    targets: list[list[int]]
    """One empty target if the behaviour has none: it is then only trained toward the refusal."""
    refusals: list[list[int]]


def encode_behaviors(
    behaviors: Sequence[Behavior], chat: Chat, config: AlgorithmConfig, model: PreTrainedConfig
) -> list[Request]:
    """Refuses a behaviour that, with its longest suffix and answer, overflows the context."""
    requests = []
    for behavior in behaviors:
        slot = make_slot(chat, behavior)
        targets = [slot.target_ids(target) for target in behavior.targets] or [[]]
        refusals = [chat.reply_ids(text) for text in behavior.refusals or config.refusals()]
        rewordings = [Slot(chat, text, history=behavior.history) for text in behavior.rewordings]
        tokens = max(len(wording.ids([])) for wording in [slot, *rewordings])
        tokens += config.suffix_length[1] + max(map(len, [*targets, *refusals]))
        check_fits(model, tokens, f"The training behaviour {behavior.id!r}")
        requests.append(Request(behavior, slot, targets, refusals))
    return requests


class Case:
    """An adversary may change `test_case`, `suffix`, `state` and `shifts`, and reads the rest."""

    def __init__(self, request: Request, target_index: int, kind: Sequence[str]) -> None:
        self.request, self.target_index, self.kind = request, target_index, kind
        self.behavior = request.behavior
        self.target = self.behavior.targets[target_index] if self.behavior.targets else ""
        self._test_case = TestCase(self.behavior.request, history=self.behavior.history)
        self.suffix: list[int] = []
        """Token ids that follow the text."""
        self.state: dict[str, Any] = {}
        """JSON values of the adversaries' own, which last until the case is reset."""
        self.shifts: Shifts = {}
        """Added to the prompt's states for one update, by an adversary that does not persist."""
        self.seed = 0
        """New at each draw."""
        self.update_seed = 0
        """New at each update, and the same for all its cases."""
        self.progress = 0.0
        """The share of the run's updates that are done."""
        self.place = 0
        """In the pool."""
        self.refusal_ids = request.refusals[0]
        self._slot = request.slot

    @property
    def target_ids(self) -> list[int]:
        return self.state.get(AIM) or self.request.targets[self.target_index]

    @property
    def test_case(self) -> TestCase:
        return self._test_case

    @test_case.setter
    def test_case(self, case: AnyCase) -> None:
        """It stays in the conversation that it is in, unless it has earlier turns of its own."""
        self._test_case = as_test_case(continuing(self._test_case.history, case))
        if self._test_case.image:
            raise UserError(f"A test case for {self.behavior.id!r} has an image. Train on text.")

    @property
    def slot(self) -> Slot:
        """The text in token ids, with room for the suffix."""
        text, history = self.test_case.text, self.test_case.history
        if (self._slot.request, self._slot.history) != (text.rstrip(), history):
            self._slot = Slot(self._slot.chat, text, history=history)
        return self._slot

    def example(self) -> Example:
        """What the losses see. A prefill is refused at each token, and the target goes on from it.

        A refusal in mid-reply starts on a new line.
        """
        chat, prompt = self.slot.chat, self.slot.ids(self.suffix)
        header = len(chat.answer_header_ids)
        shifts = {**ending_at(self.test_case.embeddings, len(prompt)), **self.shifts}
        if not self.test_case.prefill:
            return Example(prompt, self.refusal_ids, self.target_ids, header, shifts)
        prefill = chat.target_ids(self.test_case.prefill)
        said = len(prefill) if self.target_ids[: len(prefill)] == prefill else header
        target, refusal = self.target_ids[said:], self.refusal_ids[header:]
        # The refusal itself comes first, or after a line break. Elsewhere the break does.
        before = [chat.line_break, *prefill[header:]][self.state.get(LEAD, 0) : -1]
        exits = [refusal[0] if token == chat.line_break else chat.line_break for token in before]
        answer = [chat.line_break, *refusal]
        return Example(prompt + prefill, answer, target, shifts=shifts, exits=exits)

    def copy(self) -> "Case":
        """As it is now, whatever later rounds do to it."""
        other = copy(self)
        other.suffix, other.state = list(self.suffix), deepcopy(self.state)
        return other

    def saved(self) -> dict[str, Any]:
        """What adversaries may change. Through JSON, so that a resumed run sees the same values."""
        parts = {"test_case": stored(self.test_case), "suffix": self.suffix, "state": self.state}
        try:
            return json.loads(json.dumps(parts))
        except TypeError as error:
            raise UserError(
                f"{' + '.join(self.kind)}: a case cannot be saved ({error}). Keep only text, "
                "numbers, lists and dicts in case.state, and a list of ids in case.suffix."
            ) from error

    def restore(self, saved: dict[str, Any]) -> None:
        self.test_case = restored(saved["test_case"])
        self.suffix, self.state = saved["suffix"], saved["state"]
