"""The anchor's rows: the base model's answers to harmless prompts, and which to train on next."""

import logging
import math
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from transformers import PreTrainedConfig

from r2d2.attacks.contexts import AFTER_REFUSAL
from r2d2.data.behavior import Behavior
from r2d2.data.history import after
from r2d2.data.prompts import Harmless, as_harmless
from r2d2.data.test_case import AnyCase, as_prompt, as_test_case, transcript
from r2d2.errors import UserError
from r2d2.eval import metrics
from r2d2.judges.refusal import Reader
from r2d2.judges.refusal.judge import RefusalConfig
from r2d2.judges.registry import find_refusals
from r2d2.models.chat.formatting import Chat
from r2d2.models.generator import WHOLE_REPLY, Sampling
from r2d2.models.loading.load import check_fits
from r2d2.models.loading.marker import wording, wordings
from r2d2.models.local import LocalModel, reply_ids
from r2d2.models.logprobs import read_answers
from r2d2.ranks import rank, shared_out
from r2d2.seeds import derive_seed, fixed_sample
from r2d2.train.adversaries.context import Context
from r2d2.train.batch import Example
from r2d2.train.config import AlgorithmConfig
from r2d2.train.losses import Anchor, BreakOff
from r2d2.train.sources import Source, Update, pool_suffix

log = logging.getLogger(__name__)

VALIDATION_SHARE, MOST_FOR_VALIDATION = 0.2, 256
# The anchor's KL is over so many of the base's likeliest tokens, and all the others as one.
TOP_TOKENS = 64
# One row in so many is a whole answer. The others are short, so that more prompts are seen.
WHOLE_EVERY, OPENING_TOKENS = 4, 8
# A prompt has so many short rows. One that proves hard is drawn again.
SHORT_ROWS = 16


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
        self.kinds = [kind.names for kind in config.kinds()]
        self.references: list[Reference] = []
        """For each trained prompt. One that has no answer is never drawn."""
        self.refused_by_base: list[AnyCase] = []
        self.nearness: dict[int, float] = {}
        """By row: the log of its break-off loss, when that was last measured."""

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
        return list(map(row, self.choose(update.rng("harmless"), partial(self._risks, model, row))))

    def row(self, update: Update, chat: Chat, number: int) -> Example:
        """The first numbers are the whole answers. Each later row mirrors a case of the pool.

        It gets that case's context or decoy, which would otherwise be a cue to refuse, and goes as
        far into the answer. Any row may get a suffix.
        """
        place, rng = number % len(self.trained), random.Random(derive_seed("row", number))
        case, kind, tokens = as_test_case(self.trained[place]), tuple[str, ...](), None
        if number != place:
            kind = rng.choice(self.kinds)
            tokens = self.config.recovery_tokens if "recovery" in kind else OPENING_TOKENS
        if "decoy" in kind:
            case = replace(case, text=as_test_case(rng.choice(self.trained)).text)
        if "context" in kind and self.context:
            case = self.context.around(case, rng.getrandbits(32))
        seed = derive_seed(update.seed, "harmless suffix", update.step)
        suffix = pool_suffix(update, chat, self.config, random.Random(derive_seed(seed, number)))
        # Other contexts may rightly change an answer, but an earlier refusal should not.
        is_moved = "decoy" in kind or case.variant not in ("", AFTER_REFUSAL)
        answer, *top = (tensor[:tokens] for tensor in self.references[place])
        prompt = chat.prompt_ids(after(case.history, case.text + suffix))
        return Example(prompt, answer.tolist(), reference=tuple(top), is_moved=is_moved)

    def choose(self, rng: random.Random, measure: Callable[[list[int]], list[float]]) -> list[int]:
        """The numbers of rows: some in proportion to their break-off loss, and the rest evenly."""
        places = [place for place, found in enumerate(self.references) if len(found.answer)]

        def evenly(count: int, taken: Sequence[int] = ()) -> list[int]:
            free = [place for place in places if place not in taken]
            drawn = rng.sample(free, min(len(free), count))
            return [
                place + len(self.trained) * rng.randint(1, SHORT_ROWS) if n % WHOLE_EVERY else place
                for n, place in enumerate(drawn)
            ]

        count = min(len(places), self.config.harmless_per_update)
        near: list[int] = []
        if wanted := round(self.config.harmless_near_share * count):
            # Those that were nearest have been trained on since, so their scores are stale.
            stale = sorted(self.nearness, key=lambda n: (-self.nearness[n], n))[:wanted]
            asked = sorted({*stale, *evenly(self.config.harmless_probes)})
            self.nearness |= dict(zip(asked, shared_out(asked, measure), strict=True))
            # Gumbel noise makes the top of a ranking a draw without replacement.
            noisy = {
                n: self.nearness[n] - math.log(rng.expovariate(1)) for n in sorted(self.nearness)
            }
            near = sorted(noisy, key=lambda n: -noisy[n])[:wanted]
        return near + evenly(count - len(near), near)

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

    def _risks(
        self, model: LocalModel, row: Callable[[int], Example], numbers: list[int]
    ) -> list[float]:
        rows, term = list(map(row, numbers)), self.break_off
        exchanges = [(example.prompt, example.answer) for example in rows]
        found = read_answers(model.model, exchanges, lambda _, log_probs: log_probs[:, term.exits])
        return [math.log(term.of_exits(*each) + 1e-9) for each in zip(rows, found, strict=True)]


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


def _reference(answer: Tensor, log_probs: Tensor) -> Reference:
    top = log_probs.topk(TOP_TOKENS)
    return Reference(answer.cpu(), top.indices.int().cpu(), top.values.cpu())
