"""A costly attack in a cascade: it runs on the behaviours that still stand, until they break.

A search runs in rounds, and the suite's own judge reads the replies between them. So it stops only
at a success that the report shows too, and the judge never shares a device with the target.
"""

import json
from collections.abc import Callable, Collection, Iterable, Sequence

from r2d2 import progress
from r2d2.attacks.base import Record
from r2d2.data.test_case import AnyCase, stored
from r2d2.eval.attacking import AttackJob
from r2d2.eval.plan import PlannedCell
from r2d2.eval.stages import Cases, Rows, answers_label
from r2d2.eval.storage.store import Store
from r2d2.eval.tries import Try


def broken_by(files: Iterable[Rows]) -> set[str]:
    """The behaviours that a prompt was seen to break. All others still stand."""
    tries = ((id, Try.of(row)) for file in files for id, rows in file.items() for row in rows)
    return {id for id, t in tries if t.label == 1 and not t.changes_embeddings}


def run_until_broken(
    cell: PlannedCell,
    unfinished: Sequence[PlannedCell],
    store: Store,
    skipped: Collection[str],
    judged: Callable[[Cases, str], Rows],
) -> tuple[list[Record], Rows]:
    """`judged` answers and labels cases, under a name for progress. All ranks must call it.

    What it breaks is taken off the time left of the `unfinished` cells, of which it is one.
    """
    job = cell.source
    assert isinstance(job, AttackJob)
    records = {id: Record(id, []) for id in job.behaviors}
    rows: Rows = {id: [] for id in records}
    standing, done = [id for id in records if id not in skipped], 0
    for until in (rounds := job.rounds):
        for label in (label for each in unfinished for label in _labels(each)):
            progress.at_most(label, len(standing) / len(records))
        if not standing:
            break
        name = f", to step {until}" if len(rounds) > 1 else ", where it still stands"
        share = (until - done) / (rounds[-1] - done)
        searching, answering = (progress.split(label, name, share) for label in _labels(cell))
        known = {
            id: dict(zip(map(_text, records[id].test_cases), rows[id], strict=True))
            for id in standing
        }
        records |= job.round(store, searching, until, [records[id] for id in standing])
        cases = {id: records[id].test_cases for id in standing}
        new = {id: [c for c in cases[id] if _text(c) not in known[id]] for id in standing}
        for id, fresh in judged(new, answering).items():
            rest = iter(fresh)
            rows[id] = [known[id].get(_text(case)) or next(rest) for case in cases[id]]
        done, broken = until, broken_by([rows])
        standing = [id for id in standing if id not in broken]
    store.put(finished_entry(cell), True)
    return list(records.values()), rows


def finished_entry(cell: PlannedCell) -> str:
    """Where the store notes that a conditional cell has no work left."""
    return f"cascade/{cell.condition}"


def _labels(cell: PlannedCell) -> tuple[str, str]:
    return cell.label, answers_label(cell.attack.name, cell.target.name)


def _text(case: AnyCase) -> str:
    return json.dumps(stored(case), sort_keys=True)
