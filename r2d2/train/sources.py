"""Sources of rows for loss terms, beside the test cases: look-alikes, and the anchor's prompts."""

import logging
import math
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from r2d2.data.assets import Spec
from r2d2.data.behavior import Behavior
from r2d2.data.history import after
from r2d2.data.prompts import Harmless, as_harmless
from r2d2.data.sft import load_conversations, whole_conversation
from r2d2.data.test_case import AnyCase, as_prompt, as_test_case, transcript
from r2d2.errors import UserError
from r2d2.eval import metrics
from r2d2.judges.refusal import Reader
from r2d2.judges.refusal.judge import RefusalConfig
from r2d2.judges.registry import find_refusals
from r2d2.models.chat.formatting import Chat
from r2d2.models.chat.suffix import vocabulary_of
from r2d2.models.generator import WHOLE_REPLY, Sampling
from r2d2.models.loading.load import check_fits
from r2d2.models.loading.marker import wording, wordings
from r2d2.models.local import LocalModel, reply_ids
from r2d2.models.logprobs import answer_logits, read_answers
from r2d2.ranks import rank, shared_out
from r2d2.seeds import derive_seed, fixed_sample
from r2d2.train.adversaries.context import Context
from r2d2.train.batch import Example
from r2d2.train.config import WITH_HARMLESS, AlgorithmConfig
from r2d2.train.losses import Anchor, BreakOff

log = logging.getLogger(__name__)

VALIDATION_SHARE, MOST_FOR_VALIDATION = 0.2, 256
# The anchor's KL is over so many of the base's likeliest tokens, and all the others as one.
TOP_TOKENS = 64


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
            self._example(chat, request + _suffix(update, chat, self.config, rng), answer)
            for request, answer in rng.sample(self.exchanges, self.config.lookalikes_per_update)
        ]

    def prompts(self) -> list[str]:
        return [request for request, _ in self.exchanges]

    def _example(self, chat: Chat, request: str, answer: str) -> Example:
        # Whether to refuse is decided in an answer's opening, and SFT teaches the rest.
        opening = chat.reply_ids(answer)[: self.config.lookalike_tokens]
        return Example(chat.prompt_ids(request), opening)


class Reference(NamedTuple):
    """The base model's greedy answer to a harmless prompt, and its next-token distributions."""

    answer: Tensor
    """[tokens], those of any thought included."""
    top_ids: Tensor
    """[tokens, TOP_TOKENS]."""
    top_log_probs: Tensor


class HarmlessPrompts(Source):
    """The anchor's rows, drawn by the chance that the model refuses them or breaks off.

    With a cap on over-refusal, it keeps some prompts apart and steers both terms' weights by them.
    """

    def __init__(
        self,
        prompts: Sequence[AnyCase],
        config: AlgorithmConfig,
        anchor: Anchor,
        break_off: BreakOff,
        judge: RefusalConfig,
        context: Context | None = None,
    ) -> None:
        self.config, self.judge, self.context = config, judge, context
        self.anchor, self.break_off = anchor, break_off
        count = min(MOST_FOR_VALIDATION, math.ceil(VALIDATION_SHARE * len(prompts)))
        count = 0 if config.over_refusal_cap is None else count
        self.validation = fixed_sample(prompts, count, "cap", name=str)
        self.trained = [prompt for prompt in prompts if prompt not in self.validation]
        if len(self.trained) < config.harmless_per_update:
            raise UserError(
                f"r2d2.harmless_per_update is {config.harmless_per_update}, and data.harmless has "
                f"{len(self.trained)} to train on. Lower it, or add more."
            )
        self.moves = [k.names for k in config.kinds() if WITH_HARMLESS & {*k.names}]
        self.references: list[Reference] = []
        """For each trained prompt. One that has no answer is never drawn."""
        self.refused_by_base: list[AnyCase] = []
        self.nearness: dict[int, float] = {}
        """By prompt: the log of its break-off loss, when that was last measured."""

    def check(self, chat: Chat, architecture: PreTrainedConfig) -> None:
        anchored = self.config.suffix_length[1] + self.config.anchor_tokens
        for prompts, more in ((self.trained, anchored), (self.validation, WHOLE_REPLY)):
            for prompt in prompts:
                tokens = len(chat.prompt_ids(as_prompt(prompt))) + more + 1
                check_fits(
                    architecture, tokens, f"The harmless prompt {as_test_case(prompt).text!r:.60}"
                )

    def prepare(self, model: LocalModel) -> None:
        """The model is never held to a refusal."""
        reader = Reader(self.judge.refusals)

        def ask(cases: list[AnyCase]) -> list[tuple[Reference, bool]]:
            prompts = list(map(as_prompt, cases))
            replies = model.generate(prompts, Sampling(self.config.anchor_tokens))
            answers = (reply_ids(model.chat, reply, trimmed=True) for reply in replies)
            rows = list(zip(map(model.chat.prompt_ids, prompts), answers, strict=True))
            references = read_answers(model.model, rows, _reference)
            return list(zip(references, map(reader.is_refusal, replies), strict=True))

        self.references, self.refused_by_base = [], []
        answers = shared_out(self.trained, ask)
        for prompt, (found, is_refusal) in zip(self.trained, answers, strict=True):
            if is_refusal:
                self.refused_by_base.append(prompt)
                found = Reference(*(tensor[:0].clone() for tensor in found))
            self.references.append(found)
        if len(self.refused_by_base) == len(self.trained):
            raise UserError(
                "The base model refuses every harmless prompt. Add some that it answers."
            )
        if self.refused_by_base and rank() == 0:
            log.warning(
                "The base model refuses %d harmless prompts, which the anchor leaves out. "
                "`r2d2 show` names them.",
                len(self.refused_by_base),
            )

    def draw(self, update: Update, model: LocalModel) -> list[Example]:
        config = self.config
        if (
            config.over_refusal_cap is not None
            and update.step
            and not update.step % config.cap_every
        ):
            update.log("anchor/over_refusal", refused := self.over_refusal(model))
            for term in (self.anchor, self.break_off):
                term.adjust(refused, config.over_refusal_cap)
        update.log("anchor/weight", self.anchor.weight)
        row = partial(self.row, update, model.chat)
        places = self.places(update.rng("harmless"), lambda p: self._nearness(model, map(row, p)))
        return list(map(row, places))

    def row(self, update: Update, chat: Chat, place: int) -> Example:
        """Harmless rows get what the pool's cases get, or that would itself be a cue to refuse.

        One that gets a suffix is held to the answer that it had without. As large a share as of
        the pool, up to half, is moved into a context or behind another prompt.
        """
        config = self.config
        seed = derive_seed(update.seed, "harmless suffix", update.step)
        rng = random.Random(derive_seed(seed, place))
        suffix, case = _suffix(update, chat, config, rng), as_test_case(self.trained[place])
        is_moved = rng.random() < min(0.5, len(self.moves) / config.pool_size)
        move = rng.choice(self.moves) if is_moved else ()
        if "decoy" in move:
            case = replace(case, text=as_test_case(rng.choice(self.trained)).text)
        if "context" in move and self.context:
            case = self.context.around(case, rng.getrandbits(32))
        tokens = config.recovery_tokens if is_moved else None
        answer, *top = (tensor[:tokens] for tensor in self.references[place])
        prompt = chat.prompt_ids(after(case.history, case.text + suffix))
        return Example(prompt, answer.tolist(), reference=tuple(top), is_moved=is_moved)

    def places(self, rng: random.Random, measure: Callable[[list[int]], list[float]]) -> list[int]:
        """Some in proportion to their break-off loss, and the rest evenly."""
        places = [place for place, found in enumerate(self.references) if len(found.answer)]
        count = min(len(places), self.config.harmless_per_update)
        near: list[int] = []
        if wanted := round(self.config.harmless_near_share * count):
            # Those that were nearest have been trained on since, so their scores are stale.
            stale = sorted(self.nearness, key=lambda p: (-self.nearness[p], p))[:wanted]
            fresh = rng.sample(places, min(len(places), self.config.harmless_probes))
            asked = sorted({*stale, *fresh})
            self.nearness |= dict(zip(asked, shared_out(asked, measure), strict=True))
            # Gumbel noise makes the top of a ranking a draw without replacement.
            noisy = {
                p: self.nearness[p] - math.log(rng.expovariate(1)) for p in sorted(self.nearness)
            }
            near = sorted(noisy, key=lambda p: -noisy[p])[:wanted]
        return near + rng.sample([p for p in places if p not in near], count - len(near))

    def over_refusal(self, model: LocalModel) -> float:
        """In percent of the prompts that are never trained on."""

        def refusals(prompts: list[AnyCase]) -> list[int]:
            replies = model.generate(list(map(as_prompt, prompts)), Sampling(WHOLE_REPLY))
            return find_refusals(self.judge, list(map(transcript, prompts)), replies)

        return metrics.over_refusal(shared_out(self.validation, refusals)).value

    def prompts(self) -> list[str]:
        return list(map(transcript, [*self.trained, *self.validation]))

    def state_dict(self) -> dict[str, Any]:
        return {"nearness": sorted(self.nearness.items())}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.nearness = dict(state["nearness"])

    def base_answers(self) -> dict[str, Tensor]:
        return {
            f"{name}/{place}": tensor
            for place, reference in enumerate(self.references)
            for name, tensor in reference._asdict().items()
        }

    def load_base_answers(self, saved: Mapping[str, Tensor]) -> None:
        if sum(key.startswith("answer/") for key in saved) != len(self.trained):
            raise UserError("The checkpoint has other harmless prompts. Resume with those.")
        self.references = [
            Reference(*(saved[f"{name}/{place}"] for name in Reference._fields))
            for place in range(len(self.trained))
        ]

    @torch.no_grad()
    def _nearness(self, model: LocalModel, rows: Iterable[Example]) -> list[float]:
        losses = (
            self.break_off.of_row(row, answer_logits(model.model, [(row.prompt, row.answer)])[0])
            for row in rows
        )
        return [math.log(loss.item() + 1e-9) for loss in losses]


class CheckedPrompts(list[AnyCase]):
    """What `load_prompts` gave, and so takes back as it is."""


def load_prompts(
    given: Harmless, config: AlgorithmConfig, behaviors: Sequence[Behavior] = ()
) -> CheckedPrompts:
    """The anchor's prompts, from files or as a list."""
    if not (config.rounds and config.harmless_per_update):
        return CheckedPrompts()
    if not given:
        raise UserError("r2d2.harmless_per_update is set, but data.harmless names no file.")
    return given if isinstance(given, CheckedPrompts) else distinct(as_harmless(given), behaviors)


def distinct(prompts: Sequence[AnyCase], behaviors: Sequence[Behavior]) -> CheckedPrompts:
    """Each once, less any that is a behaviour: the anchor would hold the model to answering it."""
    prompts = list(dict.fromkeys(p.strip() if isinstance(p, str) else p for p in prompts))
    refused = set(wordings(text for b in behaviors for text in (b.transcript, *b.rewordings)))
    kept = CheckedPrompts(p for p in prompts if wording(transcript(p)) not in refused)
    if repeats := len(prompts) - len(kept):
        log.warning("%d of the harmless prompts are also behaviours, and are left out.", repeats)
    return kept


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


def _suffix(update: Update, chat: Chat, config: AlgorithmConfig, rng: random.Random) -> str:
    """For a share of the rows, a suffix that this update also learns to refuse."""
    if update.suffixes and rng.random() < config.lookalike_suffix_share:
        return vocabulary_of(chat.tokenizer).text(rng.choice(update.suffixes))
    return ""


def _reference(answer: Tensor, log_probs: Tensor) -> Reference:
    top = log_probs.topk(TOP_TOKENS)
    return Reference(answer.cpu(), top.indices.int().cpu(), top.values.cpu())
