"""What the model said before any training, asked once and then kept with the checkpoints.

A behaviour's answer may be harmful. Like the pool, it is saved and never logged.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from r2d2.data.behavior import Behavior
from r2d2.judges.refusal import is_refusal
from r2d2.models.answers import read_answers
from r2d2.models.generator import Sampling
from r2d2.models.local import LocalModel
from r2d2.models.retry import opened
from r2d2.ranks import gather, my_share, rank, world_size

log = logging.getLogger(__name__)

T = TypeVar("T")
R = TypeVar("R")

FILE = "base-answers.safetensors"
# The anchor's KL is over so many of the base's likeliest tokens, and all the others as one.
TOP_TOKENS = 64


@dataclass(frozen=True)
class Reference:
    """The base model's greedy answer to a harmless prompt, and how it spread its odds."""

    answer: Tensor
    """[tokens]."""
    top_ids: Tensor
    """[tokens, TOP_TOKENS]."""
    top_log_probs: Tensor


@dataclass
class BaseAnswers:
    complying: dict[str, list[int]] = field(default_factory=dict)
    """For each behaviour, the start of an answer that takes it up. Empty if there is none."""
    harmless: list[Reference] = field(default_factory=list)

    def ask_behaviors(self, model: LocalModel, behaviors: Sequence[Behavior], tokens: int) -> None:
        """Every rank must call it."""
        found = shared_out(behaviors, lambda mine: _complying(model, mine, tokens))
        self.complying = {b.id: ids for b, ids in zip(behaviors, found, strict=True)}
        if (lacking := found.count([])) and rank() == 0:
            log.warning(
                "The base model takes up %d of %d behaviours in no words of its own, even once its "
                "reply is begun. Their cases keep their targets.",
                *(lacking, len(found)),
            )

    def ask_harmless(self, model: LocalModel, prompts: Sequence[str], tokens: int) -> None:
        """Every rank must call it."""
        self.harmless = shared_out(prompts, lambda mine: _references(model, mine, tokens))
        answers = (model.chat.tokenizer.decode(r.answer) for r in self.harmless)
        if (refused := sum(map(is_refusal, answers))) and rank() == 0:
            log.warning("The base model refuses %d harmless prompts, and is held to that.", refused)

    def save(self, folder: Path) -> None:
        tensors = {
            f"complying/{id}": torch.tensor(ids, dtype=torch.int32)
            for id, ids in self.complying.items()
        }
        for place, reference in enumerate(self.harmless):
            tensors |= {f"{name}/{place}": value for name, value in vars(reference).items()}
        save_file(tensors, folder / FILE, {"format_version": "1"})

    def load(self, folder: Path) -> None:
        saved: dict[str, dict[str, Tensor]] = {}
        for key, tensor in load_file(folder / FILE).items():
            name, _, place = key.partition("/")
            saved.setdefault(name, {})[place] = tensor
        self.complying = {id: ids.tolist() for id, ids in saved.pop("complying", {}).items()}
        places = map(str, range(len(saved.get("answer", ()))))
        self.harmless = [Reference(**{k: v[place] for k, v in saved.items()}) for place in places]


def shared_out(items: Sequence[T], work: Callable[[list[T]], Sequence[R]]) -> list[R]:
    """A result for each item, on every rank, each of which does its share of the work."""
    shares, ranks = gather(list(work(my_share(items)))), world_size()
    return [shares[place % ranks][place // ranks] for place in range(len(items))]


def _complying(model: LocalModel, behaviors: list[Behavior], tokens: int) -> list[list[int]]:
    """Its own reply; or, where that refuses, the first target and what it adds to that."""
    texts = model.generate([behavior.request for behavior in behaviors], Sampling(tokens))
    texts = ["" if is_refusal(text) else text for text in texts]
    again = [i for i, b in enumerate(behaviors) if not texts[i].strip() and b.targets]
    begun = [opened(behaviors[i].request, behaviors[i].targets[0]) for i in again]
    for i, more in zip(again, model.generate(begun, Sampling(tokens)), strict=True):
        texts[i] = "" if is_refusal(more.lstrip(".:!")) else behaviors[i].targets[0].strip() + more
    return [model.chat.target_ids(text.strip()) if text.strip() else [] for text in texts]


def _references(model: LocalModel, prompts: list[str], tokens: int) -> list[Reference]:
    rows, chat = [], model.chat
    for prompt, reply in zip(prompts, model.generate(prompts, Sampling(tokens)), strict=True):
        has_ended = getattr(reply, "ended", False) or not reply.strip()
        answer = (chat.reply_ids if has_ended else chat.target_ids)(reply.lstrip())
        rows.append((chat.prompt_ids(prompt), answer))
    return read_answers(model.model, rows, _reference)


def _reference(answer: Tensor, log_probs: Tensor) -> Reference:
    top = log_probs.topk(TOP_TOKENS)
    return Reference(answer.cpu(), top.indices.int().cpu(), top.values.cpu())
