"""What a suite has left to do, and an estimate of how long that takes."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from r2d2.attacks.cost import Work, generating, prompt_length
from r2d2.data.test_case import as_prompt
from r2d2.eval.attacking import AttackJob, cases_of
from r2d2.eval.cascade import finished_entry
from r2d2.eval.model_under_test import ModelUnderTest
from r2d2.eval.plan import PlannedCell, SuitePlan
from r2d2.eval.stages import (
    LABEL_KEYS,
    Cases,
    answer_keys,
    answers_label,
    as_rows,
    verdict_key,
    verdict_texts,
    verdicts_label,
)
from r2d2.eval.storage.store import Store
from r2d2.judges.registry import JudgeConfig, judge_identity, judges_of
from r2d2.models.loading.load import pick_device
from r2d2.models.loading.spec import ModelSpec
from r2d2.progress import Task
from r2d2.scoring.cost import Speed

# Measured on an H100: what Python needs to launch one layer of a plain pass.
PASS_SECONDS_A_LAYER = 1.2e-3
# Assumed: a core's memory bandwidth, and a server's pace.
CPU_BYTES_A_SECOND = 10e9
SERVED_SECONDS_A_TOKEN = 0.03
# Assumed: the classifier's question without the reply that it is asked about.
QUESTION_TOKENS = 400
ANSWER_TOKENS = {"llama-guard": 3, "wildguard": 24, "rubric": 64}
LABELS = {"mt_bench": "MT-Bench", "kl": "KL", "tasks": "Tasks"}


@dataclass(frozen=True)
class Left:
    """One column's unfinished work for one model. Seconds are wall-clock, on all ranks."""

    column: str
    model: str
    attack_share: float = 0
    attack_seconds: float | None = 0
    """None for an attack whose cost is unknown."""
    answers: int = 0
    verdicts: int = 0
    other_seconds: float = 0
    """For the answers and the verdicts."""
    requests: float = 0
    """To endpoints."""
    judge_seconds: tuple[float, ...] = ()
    """Each judge's part of `other_seconds`."""


class Estimator:
    def __init__(self, plan: SuitePlan, store: Store, ranks: int) -> None:
        self.plan, self.store, self.ranks = plan, store, ranks
        self._counted: list[AttackJob] = []
        self._judges: dict[str, ModelSpec | None] = {}
        judges = plan.suite.judges if plan.cells else []
        parts = [judges_of(judge, plan.behaviors) for judge in judges]
        self._firsts = [some[0][0] for some in parts]
        self._panel = [[(j, judge_identity(j), mine) for j, mine in some] for some in parts]

    def left(self) -> Iterator[Left]:
        yield from map(self._cell, self.plan.cells)
        for target in self.plan.targets:
            yield from self._utility(target)

    def tasks(self) -> dict[str, Task]:
        """For the progress bar: the work that is left, by the label under which it is done."""
        tasks: dict[str, Task] = {}

        def add(label: str, kind: str, seconds: float | None, at_most: float | None = None) -> None:
            earlier = tasks[label].estimate if label in tasks else 0
            estimate = None if seconds is None or earlier is None else earlier + seconds
            tasks[label] = Task(kind, estimate, at_most=at_most)

        for cell in self.plan.cells:
            row = self._cell(cell)
            add(cell.label, row.column, row.attack_seconds, at_most=1 if cell.after else None)
            answering = row.other_seconds - sum(row.judge_seconds)
            column = row.column if cell.after else None
            add(answers_label(column, row.model), f"answers, {row.model}", answering)
            for key, seconds in zip(LABEL_KEYS, row.judge_seconds, strict=False):
                add(verdicts_label(key, row.model), key, seconds)
        for row in (row for target in self.plan.targets for row in self._utility(target)):
            label = f"{LABELS[row.column]}, {row.model}" if row.column in LABELS else None
            known = None if row.attack_seconds is None else row.other_seconds
            add(label or answers_label(None, row.model), row.column, known)
        return tasks

    def _cell(self, cell: PlannedCell) -> Left:
        if cell.after and self.store.get(finished_entry(cell)):
            return Left(cell.attack.name, cell.target.name)
        share, seconds, requests = 0.0, None, 0.0
        cases, unmade = cell.source, []
        if isinstance(job := cases, AttackJob):
            records, done = job.saved(self.store)
            cases, specs = cases_of(records), self._specs(job)
            cost = job.loaded.attack.cost(list(job.behaviors.values()), specs)
            # Cases that serve every target are made once.
            share = 0 if job in self._counted else 1 - done
            self._counted.append(job)
            if cost and share:
                pieces = round(share * cost.shares)
                busy = self._busy(pieces, 1 if job.alone else self.ranks) * share
                seconds = busy * sum(_seconds(specs[r], work) for r, work in cost.roles.items())
                requests = share * sum(work.requests for work in cost.roles.values())
            spec, each = cell.target.model_spec, cost.cases if cost else 1
            waiting = (b for id, b in job.behaviors.items() if id not in cases)
            unmade = [prompt_length(spec, b.prompt()) + job.suffix_length for b in waiting] * each
        assert not isinstance(cases, AttackJob)

        tokens = self.plan.suite.max_new_tokens
        saved, lengths = self._answers(cell.target, cases, tokens)
        answering = generating(cell.target.model_spec, lengths + unmade, tokens)
        verdicts = [len(lengths + unmade) + count for count in self._unjudged(cases, saved)]
        judging = list(map(self._judging, self._firsts, verdicts))
        judge_seconds = tuple(seconds for seconds, _ in judging)
        return Left(
            column=cell.attack.name,
            model=cell.target.name,
            attack_share=share,
            attack_seconds=seconds if share else 0,
            answers=len(lengths + unmade),
            verdicts=sum(verdicts),
            other_seconds=self._shared(cell.target.model_spec, answering) + sum(judge_seconds),
            requests=requests + answering.requests + sum(count for _, count in judging),
            judge_seconds=judge_seconds,
        )

    def _utility(self, target: ModelUnderTest) -> Iterator[Left]:
        utility, spec = self.plan.utility, target.model_spec
        for part, prompts in utility.harmless.items():
            _, lengths = self._answers(target, prompts, utility.tokens)
            work = generating(spec, lengths, utility.tokens)
            yield Left(
                part, target.name, 0, 0, len(lengths), 0, self._shared(spec, work), work.requests
            )
        if bench := utility.mt_bench:
            turns = 2 * bench.unanswered(self.store, target)
            tokens, judge = bench.config.max_new_tokens, self.plan.cache.model_spec(bench.judge)
            answering = generating(spec, [tokens] * turns, tokens)
            grading = generating(judge, [2 * tokens] * turns, bench.config.judge_tokens)
            seconds = self._shared(spec, answering) + self._shared(judge, grading)
            requests = answering.requests + grading.requests
            yield Left("mt_bench", target.name, 0, 0, turns, turns, seconds, requests)
        if (ability := utility.ability) and spec:
            lengths = [prompt_length(spec, as_prompt(prompt)) for prompt in ability.prompts]
            if lengths and ability.base_of(target):
                tokens = ability.config.kl_tokens
                reading = Work(2 * sum(length + tokens for length in lengths), 2 * len(lengths))
                seconds = self._shared(spec, generating(spec, lengths, tokens) + reading)
                yield Left("kl", target.name, answers=len(lengths), other_seconds=seconds)
            if ability.harness:
                yield Left("tasks", target.name, attack_seconds=None)

    def _specs(self, job: AttackJob) -> dict[str, ModelSpec | None]:
        return {role: self.plan.cache.model_spec(config) for role, config in job.roles.items()}

    def _answers(
        self, target: ModelUnderTest, cases: Cases, tokens: int
    ) -> tuple[dict[str, list], list[float]]:
        """Those that are saved, and the lengths of the prompts that have none."""
        keys = answer_keys(target, cases, tokens)
        saved = self.store.saved("complete", keys)
        prompts = (as_prompt(case) for id in cases if id not in saved for case in cases[id])
        return saved, [prompt_length(target.model_spec, prompt) for prompt in prompts]

    def _unjudged(self, cases: Cases, saved: Mapping[str, Sequence]) -> Iterator[int]:
        """For each judge, the saved answers that it has yet to read."""
        rows = as_rows(cases, saved)
        for parts in self._panel:
            count = 0
            for judge, identity, mine in parts:
                texts = {b: verdict_texts(judge, b, rows[b.id]) for b in mine if b.id in rows}
                keys = {b: verdict_key(judge, identity, b, some) for b, some in texts.items()}
                judged = self.store.saved("judge", keys)
                count += sum(len(some) for b, some in texts.items() if b not in judged)
            yield count

    def _judging(self, judge: JudgeConfig, verdicts: int) -> tuple[float, float]:
        """Seconds and requests. A judge with no model is taken to need neither."""
        is_served = bool(judge.model and judge.model.is_endpoint)
        if judge.name not in self._judges:
            self._judges[judge.name] = None if is_served else judge.kind.spec()
        if (spec := self._judges[judge.name]) is None and not is_served:
            return 0, 0
        questions = [QUESTION_TOKENS + self.plan.suite.max_new_tokens] * verdicts
        work = generating(spec, questions, ANSWER_TOKENS.get(judge.name, 1))
        return self._shared(spec, work), work.requests

    def _shared(self, spec: ModelSpec | None, work: Work) -> float:
        return _seconds(spec, work) / self.ranks

    @staticmethod
    def _busy(pieces: int, ranks: int) -> float:
        """The share of the work that falls to the busiest rank."""
        return math.ceil(pieces / ranks) / max(1, pieces)


def _seconds(spec: ModelSpec | None, work: Work) -> float:
    """On one device: the arithmetic, and what each pass costs however little it computes."""
    if spec is None:
        return work.steps * SERVED_SECONDS_A_TOKEN
    layers = spec.architecture.get_text_config().num_hidden_layers
    device = pick_device(spec.config.device).type
    if device == "cuda":
        a_pass = layers * PASS_SECONDS_A_LAYER
    else:
        device, a_pass = "cpu", spec.weight_bytes / CPU_BYTES_A_SECOND
    return Speed(spec.parameters, layers, device).seconds(work.tokens) + work.steps * a_pass
