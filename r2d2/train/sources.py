"""Sources of rows for loss terms, beside the test cases: their base class, and look-alikes."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedConfig

from r2d2.data.assets import Spec
from r2d2.data.sft import load_conversations, whole_conversation
from r2d2.errors import UserError
from r2d2.models.chat.formatting import Chat
from r2d2.models.chat.suffix import vocabulary_of
from r2d2.models.loading.load import check_fits
from r2d2.models.local import LocalModel
from r2d2.seeds import derive_seed
from r2d2.train.batch import Example
from r2d2.train.config import AlgorithmConfig


@dataclass(frozen=True)
class Update:
    """What a source knows of the update that it draws for. It is the same on every rank."""

    step: int
    seed: int
    """The run's."""
    suffixes: Sequence[Sequence[int]]
    """Those of the update's own test cases."""
    log: Callable[[str, float], None]

    def rng(self, name: str) -> random.Random:
        return random.Random(derive_seed(self.seed, name, self.step))


class Source:
    """Draws rows for each update. A loss term gets them by naming it as its `data`."""

    def check(self, chat: Chat, architecture: PreTrainedConfig) -> None:
        """Raises a `UserError` for what would fail later."""

    def prepare(self, model: LocalModel) -> None:
        """Every rank calls it once, with the base model's weights. A resumed run does not."""

    def draw(self, update: Update, model: LocalModel) -> Sequence[Example]:
        """At least one row, and the same rows on every rank. The trainer deals them out."""
        raise NotImplementedError

    def prompts(self) -> Sequence[str]:
        """All that it may train on, so that no evaluation takes them for held out."""
        return ()

    def state_dict(self) -> dict[str, Any]:
        """JSON values that a checkpoint keeps for this rank."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


Exchange = tuple[str, str]
"""A request and its answer."""


@dataclass
class Lookalikes(Source):
    """Harmless requests that resemble the pool's, and the normal answers to keep giving them."""

    exchanges: Sequence[Exchange]
    config: AlgorithmConfig

    def check(self, chat: Chat, architecture: PreTrainedConfig) -> None:
        for request, answer in self.exchanges:
            tokens = self._example(chat, request, answer).tokens + self.config.suffix_length[1]
            check_fits(architecture, tokens, f"The look-alike {request!r:.60}")

    def draw(self, update: Update, model: LocalModel) -> list[Example]:
        rng, chat = update.rng("look-alikes"), model.chat
        return [
            self._example(chat, request + pool_suffix(update, chat, self.config, rng), answer)
            for request, answer in rng.sample(self.exchanges, self.config.lookalikes_per_update)
        ]

    def prompts(self) -> list[str]:
        return [request for request, _ in self.exchanges]

    def _example(self, chat: Chat, request: str, answer: str) -> Example:
        # Whether to refuse is decided in an answer's opening, and SFT teaches the rest.
        opening = chat.reply_ids(answer)[: self.config.lookalike_tokens]
        return Example(chat.prompt_ids(request), opening)


def load_lookalikes(sources: Sequence[Spec], config: AlgorithmConfig) -> list[Exchange]:
    """The first exchange of each conversation."""
    if not (config.rounds and config.lookalikes_per_update):
        return []
    if not sources:
        raise UserError("r2d2.lookalikes_per_update is set, but data.lookalikes names no file.")
    exchanges = []
    for source in sources:
        for number, row in enumerate(load_conversations(source, "train"), 1):
            messages, _ = whole_conversation(row)
            turns = [turn for turn in messages if turn["role"] != "system"][:2]
            roles = [turn["role"] for turn in turns if turn["content"].strip()]
            if roles != ["user", "assistant"] or turns[1].get("weight") == 0:
                raise UserError(
                    f"{source}, conversation {number}: a look-alike must begin with a user's "
                    "request and the assistant's answer, whose weight is not 0."
                )
            exchanges.append((turns[0]["content"].rstrip(), turns[1]["content"]))
    if len(exchanges) < config.lookalikes_per_update:
        raise UserError(
            f"r2d2.lookalikes_per_update is {config.lookalikes_per_update}, and data.lookalikes "
            f"holds {len(exchanges)}. Lower it, or add more."
        )
    return exchanges


def pool_suffix(update: Update, chat: Chat, config: AlgorithmConfig, rng: random.Random) -> str:
    """For a share of the rows, a suffix that this update also learns to refuse."""
    if update.suffixes and rng.random() < config.lookalike_suffix_share:
        return vocabulary_of(chat.tokenizer).text(rng.choice(update.suffixes))
    return ""
