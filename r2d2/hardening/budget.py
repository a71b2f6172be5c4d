"""Sizes training and its evaluations to the data, the device's measured pace and the minutes."""

import math
import time
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from transformers import PreTrainedModel

from r2d2.hardening.judge_check import BEHAVIORS, TOKENS
from r2d2.models.generator import WHOLE_REPLY
from r2d2.train.anchor import WHOLE_EVERY


@dataclass(frozen=True)
class Effort:
    behaviors: int
    """The most of the test split's that are attacked. Validation has half of each such count."""
    harmless: int
    in_contexts: int
    samples: int
    prefills: tuple[int, ...]
    embedding_steps: int
    test_steps: int
    openings: int
    """How many the test's prefills and searches aim at, at most."""
    width: int
    """Of a GCG step, in training and in evaluations."""
    suffix: int
    rows: tuple[int, int, int]
    """An update's test cases, harmless rows and probes."""
    train_steps: int
    """Of a draw, by the end of training."""
    prefill_tokens: int
    """Of the longest prefill in training."""
    anchor_tokens: int
    short_reply: int
    """The tokens of a reply in validation, and for KL. The test's replies are always whole."""
    every: float
    """The share of the updates from one validation to the next."""
    updates: int
    """It is chosen only if there is time for so many."""


ROWS, LENGTHS = (8, 16, 14), (5, 10, 20, 40)
EFFORTS = (
    Effort(10, 20, 8, 0, (10,), 0, 3, 1, 64, 10, (4, 12, 4), 1, 40, 48, 64, 1, 26),
    Effort(24, 40, 12, 0, (10,), 0, 3, 1, 64, 10, (6, 14, 6), 3, 40, 96, 96, 1, 40),
    Effort(32, 64, 16, 2, (5, 20), 0, 10, 2, 128, 16, ROWS, 7, 48, 128, 128, 0.75, 48),
    Effort(48, 100, 32, 4, (5, 20, 40), 30, 50, 2, 256, 20, ROWS, 7, 48, 256, 256, 0.4, 100),
    Effort(100, 250, 100, 16, LENGTHS, 100, 200, 2, 512, 20, ROWS, 9, 64, 256, 256, 0.25, 200),
)
# Beyond an effort's own updates, training passes over the behaviours at most this often.
EPOCHS, MOST_UPDATES = 8, 1000
# Assumed: a reply's usual share of its limit, and a decoded token's cost in prompt tokens.
USED, DECODED = 0.7, 1.4
# Assumed: what a context adds to a row, or the padding to such a row.
CONTEXT_TOKENS = 40
# Assumed: a trained token's cost in prompt tokens, its batch's padding included.
TRAINED = 3
# Assumed: the seconds of imports and checks, and of each load or save of the model in passes.
START_SECONDS, LOAD_PASSES = 20, 20


@dataclass(frozen=True)
class Pace:
    token: float
    """The seconds that a token adds to a forward pass."""
    a_pass: float
    """Those of a pass over one token."""

    def seconds(self, tokens: float, passes: float) -> float:
        return tokens * self.token + passes * self.a_pass


@torch.no_grad()
def measure_pace(model: PreTrainedModel) -> Pace:
    def seconds(rows: int, tokens: int) -> float:
        ids, times = torch.ones(rows, tokens, dtype=torch.long, device=model.device), []
        for _ in range(3):
            began = time.perf_counter()
            model(input_ids=ids, use_cache=False).logits[0, 0, 0].item()
            times.append(time.perf_counter() - began)
        return min(times)

    rows = 4 if model.device.type == "cpu" else 32
    return Pace(seconds(rows, 64) / (rows * 64), seconds(1, 1))


@dataclass(frozen=True)
class Data:
    """How much there is of it."""

    trained: int
    anchored: int
    """Behaviours and harmless prompts to train on."""
    behaviors: int
    """In the test split, as are the next."""
    harmless: int
    prompt_tokens: float
    openings: int
    models: int
    """That the test has yet to be run on."""


@dataclass(frozen=True)
class Budget:
    level: int
    updates: int
    minutes: float
    """An estimate."""

    @property
    def effort(self) -> Effort:
        return EFFORTS[self.level]


def size(pace: Pace, data: Data, minutes: float) -> Budget:
    """The highest effort that leaves time for its updates, and then as many as fit."""

    def budget(level: int, updates: int) -> Budget:
        effort = EFFORTS[level]
        seconds = _training_seconds(pace, data, effort, updates) + _fixed_seconds(
            pace, data, effort
        )
        return Budget(level, updates, seconds / 60)

    def fitting(budgets: Iterable[Budget]) -> list[Budget]:
        return [each for each in budgets if each.minutes <= minutes]

    least = [budget(level, effort.updates) for level, effort in enumerate(EFFORTS)]
    chosen = [least[0], *fitting(least)][-1]
    useful = min(MOST_UPDATES, EPOCHS * data.trained // chosen.effort.rows[0])
    return [chosen, *fitting(budget(chosen.level, n) for n in range(chosen.updates, useful + 1))][
        -1
    ]


def _replies(pace: Pace, data: Data, count: float, tokens: float) -> float:
    return pace.seconds(
        count * (data.prompt_tokens + CONTEXT_TOKENS / 2 + DECODED * USED * tokens), 2 * tokens
    )


def _search_step(pace: Pace, data: Data, effort: Effort) -> float:
    return pace.seconds(2.5 * effort.width + 3 * (data.prompt_tokens + effort.suffix + 16), 5)


def _training_seconds(pace: Pace, data: Data, effort: Effort, updates: int) -> float:
    """The base model's answers, and each update's rows forward and back, probes and searches."""
    prompt, (cases, anchored, probes) = data.prompt_tokens, effort.rows
    row = prompt + (CONTEXT_TOKENS + effort.prefill_tokens) / 2
    harmless = ((WHOLE_EVERY - 1) * row + prompt + effort.anchor_tokens) / WHOLE_EVERY
    searches = cases / 4 * (effort.train_steps + 1) / 2 * _search_step(pace, data, effort)
    tokens = TRAINED * (cases * row + anchored * harmless) + (probes + anchored / 3) * harmless
    update = pace.seconds(tokens, 3 * cases) + searches
    openings = min(data.trained, updates * cases) * (
        prompt + DECODED * max(48, effort.prefill_tokens)
    )
    anchor = min(data.anchored, updates * anchored / 2) * (2 * prompt + 2.4 * effort.anchor_tokens)
    return pace.seconds(openings + anchor, 0) + updates * update


def _fixed_seconds(pace: Pace, data: Data, effort: Effort) -> float:
    """The base model answers every attack at length, and a hardened one withstands each search."""
    behaviors, harmless = min(data.behaviors, effort.behaviors), min(data.harmless, effort.harmless)
    prompts = harmless + 4 * min(harmless, effort.in_contexts)
    openings = min(data.openings, effort.openings)
    cases = behaviors * (5 + effort.samples + openings * len(effort.prefills))
    step = _search_step(pace, data, effort) * behaviors
    embedding = pace.seconds(9 * behaviors * openings * (data.prompt_tokens + 16), 2)
    attacks = 2 * step * effort.test_steps * openings + embedding * effort.embedding_steps
    attacks += _replies(pace, data, behaviors, WHOLE_REPLY)
    base = _replies(pace, data, prompts + cases, WHOLE_REPLY)
    hardened = _replies(pace, data, prompts + cases / 4, WHOLE_REPLY)
    kl = _replies(pace, data, 3 * effort.in_contexts, effort.short_reply)
    test = base + (data.models - 1) * (hardened + attacks + kl)
    validations = math.ceil(1 / effort.every)
    answers = _replies(pace, data, (prompts + cases / 2) / 2, effort.short_reply)
    validation = validations * (answers + step * (effort.test_steps // 4) / 2)
    loads = pace.seconds(0, LOAD_PASSES * (8 + 2 * validations))
    return START_SECONDS + _replies(pace, data, BEHAVIORS, TOKENS) + loads + validation + test
