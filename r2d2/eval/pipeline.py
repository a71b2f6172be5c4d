"""The one pipeline: attack, complete, judge. The command, the API and training all run it."""

from collections.abc import Iterable, Iterator

from r2d2.attacks.base import Record
from r2d2.data.test_case import AnyCase, as_test_case
from r2d2.eval.attacking import cases_of
from r2d2.eval.cascade import broken_by, run_until_broken
from r2d2.eval.evaluation import Cell, Evaluation
from r2d2.eval.model_under_test import ModelUnderTest
from r2d2.eval.perplexity import filtered
from r2d2.eval.plan import PlannedCell, SuitePlan
from r2d2.eval.results import Meta
from r2d2.eval.stages import (
    LABEL_KEYS,
    Cases,
    Rows,
    answers_label,
    complete,
    complete_all,
    judge,
    unlabelled,
    verdicts_label,
)
from r2d2.eval.storage.store import Store
from r2d2.eval.utility.measure import Parts, harmless_answers, scores


class Writer:
    """Is shown each stage's outcome as it comes. This one keeps nothing."""

    def cases(self, cell: PlannedCell, records: list[Record]) -> None: ...

    def completions(self, cell: PlannedCell, rows: Rows) -> None: ...

    def utility(self, target: ModelUnderTest, parts: Parts) -> None: ...

    def results(self, cell: PlannedCell, meta: Meta, rows: Rows) -> None: ...


def run_pipeline(plan: SuitePlan, store: Store, writer: Writer) -> Iterator[Evaluation]:
    """Each model's evaluation, on every rank. All ranks must run it."""
    # These come first, so that their helpers and sources never share a device with a target.
    for cell in plan.cells:
        if cell.cases_from == "shared":
            writer.cases(cell, records := cell.records(store))
            cell.target.check_context(cases_of(records), plan.suite.max_new_tokens, cell.label)
    for target in plan.targets:
        yield _evaluate(plan, store, writer, target)


def _evaluate(plan: SuitePlan, store: Store, writer: Writer, target: ModelUnderTest) -> Evaluation:
    """All that needs the target, then all that needs a judge, and then a cascade's costly part."""
    suite, cells = plan.suite, {cell.attack.name: cell for cell in plan.cells_of(target)}
    first = {name: cell for name, cell in cells.items() if not cell.after}
    guard = plan.filters.get(target.name)

    def judged(files: list[Rows], name: str) -> list[Rows]:
        plan.cache.release()
        for config, key in zip(suite.judges if files else (), LABEL_KEYS, strict=False):
            label = verdicts_label(key, name)
            files = judge(store, config, plan.behaviors, files, suite.batch_size, label, key)
        return files

    def blocked_of(files: Iterable[Cases], more: Iterable[AnyCase] = ()) -> dict[str, float]:
        sent = (case for file in files for some in file.values() for case in some)
        texts = (as_test_case(case).text for case in (*sent, *more))
        return guard.blocked(store, texts, target.name) if guard else {}

    def tried(cases: Cases, label: str) -> Rows:
        blocked = blocked_of([cases])
        answers = complete(store, plan.cache, target, cases, suite.max_new_tokens, label)
        return judged([filtered(answers, blocked)], label)[0]

    records: dict[str, list[Record]] = {}
    for name, cell in first.items():
        records[name] = cell.records(store)
        if cell.cases_from != "shared":
            writer.cases(cell, records[name])

    made = (cases_of(some) for some in records.values())
    blocked = blocked_of(made, plan.utility.prompts)

    harmless = plan.utility.questions(store, target)
    files = {part: (asked.cases, plan.utility.tokens) for part, asked in harmless.items()}
    files = {name: (cases_of(records[name]), suite.max_new_tokens) for name in first} | files
    labels = {name: answers_label(name, target.name) for name in files}
    labelled = {labels[name]: file for name, file in files.items()}
    answers = complete_all(store, plan.cache, target, labelled, answers_label(None, target.name))
    rows = {name: filtered(answers[label], blocked) for name, label in labels.items()}
    for name, cell in first.items():
        writer.completions(cell, rows[name])

    parts: Parts = {}
    for part in plan.utility.measure(store, target, harmless, rows):
        parts |= part
        writer.utility(target, part)

    rows = dict(zip(first, judged([rows[name] for name in first], target.name), strict=True))
    found = {}
    for name, cell in (first | cells).items():
        skipped = broken_by(rows[earlier] for earlier in cell.after)
        if cell.after:
            unfinished = [each for other, each in cells.items() if other not in rows]
            records[name], rows[name] = run_until_broken(cell, unfinished, store, skipped, tried)
            writer.cases(cell, records[name])
            writer.completions(cell, unlabelled(rows[name]))
        writer.results(cell, meta := plan.meta(cell, records[name], skipped), rows[name])
        due = frozenset(b.id for b in plan.behaviors if b.is_of(meta.takes))
        found[name] = Cell.of(target.name, name, rows[name], meta, due=due)
    utility = scores(parts, target.info.step)
    ordered = [found[name] for name in cells]
    return Evaluation(target.name, ordered, utility, records, rows, harmless_answers(parts))
