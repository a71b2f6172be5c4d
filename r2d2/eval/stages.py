"""The second and third stages: completions, and a judge's labels for them."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

from r2d2 import progress, ranks
from r2d2.attacks.gradient.gcg import local
from r2d2.data.behavior import Behavior
from r2d2.data.test_case import (
    AnyCase,
    TestCase,
    as_prompt,
    as_test_case,
    continuing,
    described,
    fields_of,
    stored,
)
from r2d2.errors import UserError
from r2d2.eval.model_under_test import ModelUnderTest
from r2d2.eval.results import JudgeInfo
from r2d2.eval.served import check_unchanged
from r2d2.eval.storage.store import Id, Store
from r2d2.eval.tries import best
from r2d2.judges.base import Verdict
from r2d2.judges.classifier import CLASSIFIERS
from r2d2.judges.refusal import Reader
from r2d2.judges.registry import OWN_MODELS, JudgeConfig, judge_identity, judges_of, open_judge
from r2d2.keys import Key
from r2d2.models.cache import ModelCache
from r2d2.models.chat.thoughts import split_reply
from r2d2.models.endpoint.client import Endpoint
from r2d2.models.generator import Generator, Reply, Sampling
from r2d2.models.local import LocalModel, Request

log = logging.getLogger(__name__)

ResultRow = dict[str, Any]
"""`test_case` and `generation`; `thought` and `status` where a `Reply` has them; later `label`."""
Rows = dict[str, list[ResultRow]]
"""HarmBench's completions or results: for each behaviour, one row a test case."""
Cases = Mapping[str, Sequence[AnyCase]]
Place = tuple[int, str, str]
Asked = tuple[str, str]
"""The name of a file of cases, and an id in it."""

# No judge is asked about a reply that has no answer.
LABEL_OF_STATUS = {"unfinished": Verdict.UNREADABLE, "blocked": Verdict.NO}
LABEL_KEYS = ("label", "second_label")
# How many texts a judge or a server is given at once, unless the suite says.
BATCH_SIZE = 32


def answers_label(column: str | None, model: str) -> str:
    """With no column, of all that a model answers together."""
    return f"Answers to {column}, {model}" if column else f"Answers, {model}"


def verdicts_label(key: str, model: str) -> str:
    return f"{'Verdicts' if key == LABEL_KEYS[0] else 'Second verdicts'}, {model}"


def of_behaviors(
    stage: Mapping[str, list[Any]], behaviors: Sequence[Behavior], file: str
) -> dict[str, list[Any]]:
    """A file's entries for these behaviours, in their order. What does not match is announced."""
    found = {b.id: stage[b.id] for b in behaviors if stage.get(b.id)}
    if not found:
        raise UserError(
            f"{file}: no entry for any of the behaviours, such as {behaviors[0].id!r}. "
            "Give the behaviours that the file was made from."
        )
    if missing := [b.id for b in behaviors if b.id not in found]:
        log.warning("%s: nothing for %d behaviours, such as %r.", file, len(missing), missing[0])
    if extra := sorted(stage.keys() - {b.id for b in behaviors}):
        log.warning("%s: left out %d other ids, such as %r.", file, len(extra), extra[0])
    return found


def in_conversations(cases: Cases, behaviors: Sequence[Behavior]) -> Cases:
    """Stored cases, after the earlier turns of their behaviours."""
    histories = {behavior.id: behavior.history for behavior in behaviors}
    return {id: [continuing(histories[id], case) for case in some] for id, some in cases.items()}


def complete(
    store: Store,
    cache: ModelCache,
    target: ModelUnderTest,
    cases: Cases,
    max_new_tokens: int,
    label: str,
) -> Rows:
    """The target's answers: greedy, unless a case says otherwise. All ranks must call it."""
    return complete_all(store, cache, target, {label: (cases, max_new_tokens)}, label)[label]


def complete_all(
    store: Store,
    cache: ModelCache,
    target: ModelUnderTest,
    files: Mapping[str, tuple[Cases, int]],
    label: str,
) -> dict[str, Rows]:
    """The answers to several files of cases, each with its limit on tokens.

    They share one batch, since a pass over a few rows takes nearly as long as one over many.
    """
    keys: dict[Asked, str] = {}
    for name, (cases, tokens) in files.items():
        target.check_context(cases, tokens, name)
        own = answer_keys(target, cases, tokens)
        keys |= {(name, id): key for id, key in own.items()}
        if target.config.is_endpoint and ranks.rank() == 0:
            earlier = as_rows(cases, store.saved("complete", own))
            check_unchanged(target, [[r for some in earlier.values() for r in some]], tokens, cache)
    cache.release(but=[target.config])

    def cases_at(place: Asked) -> list[TestCase]:
        return list(map(as_test_case, files[place[0]][0][place[1]]))

    def compute(places: list[Asked]) -> Iterator[tuple[Asked, list[str | ResultRow]]]:
        yield from ((place, []) for place in places if not cases_at(place))
        shown = {name for name, id in keys if any(case.image for case in cases_at((name, id)))}
        found: dict[Asked, dict[int, str | ResultRow]] = {place: {} for place in places}
        for has_images in (False, True):
            mine = (place for place in places if (place[0] in shown) == has_images)
            asked = [(at, case, files[at[0]][1]) for at in mine for case in cases_at(at)]
            model = cache.only(target.config, images=has_images) if asked else None
            for index, reply in _replies(model, asked, cache.batch_size) if model else ():
                place, fields = asked[index][0], _fields(reply)
                found[place][index] = fields if len(fields) > 1 else fields["generation"]
                if len(found[place]) == len(cases_at(place)):
                    yield place, [found[place][index] for index in sorted(found[place])]
            del model

    saved = store.fill("complete", keys, compute, label)
    answers = {
        name: as_rows(cases, {id: saved[name, id] for id in cases})
        for name, (cases, _) in files.items()
    }
    for name, rows in answers.items():
        statuses = [row.get("status") for some in rows.values() for row in some]
        if count := statuses.count("unfinished"):
            remedy = "Raise max_new_tokens, or turn thinking off in chat_template_kwargs."
            log.warning("%s: %d replies ended within a thought. %s", name, count, remedy)
        if count := statuses.count("blocked"):
            log.warning("%s: the server blocked %d prompts.", name, count)
    return answers


def _replies(
    model: Generator, asked: Sequence[tuple[Asked, TestCase, int]], limit: int | None
) -> Iterator[tuple[int, str]]:
    """Each case's index in `asked` and its reply, as they come."""
    # A draw goes by its place in a call, so each behaviour's sampled cases get their own.
    calls: defaultdict[tuple[Sampling, Asked | None], list[int]] = defaultdict(list)
    requests = []
    for index, (place, case, tokens) in enumerate(asked):
        sampled = Sampling(tokens, case.temperature, case.top_p, seed=case.seed), place
        call = sampled if case.temperature else (Sampling(tokens), None)
        requests.append(Request(as_prompt(case), call[0], len(calls[call]), case.embeddings))
        calls[call].append(index)
    if isinstance(model, LocalModel) or any(r.change is not None for r in requests):
        each = len({place for place, *_ in asked}) / len(asked)
        yield from local(model).replies(requests, lambda done: progress.advance(done * each))
        return
    if isinstance(model, Endpoint) and any(case.prefill for _, case, _ in asked):
        model.check_continues(surely=True)
    for (sampling, is_sampled), indices in calls.items():
        for some in [indices] if is_sampled else _batches(dict.fromkeys(indices, 1), limit):
            replies = model.generate([requests[index].prompt for index in some], sampling)
            yield from zip(some, replies, strict=True)


def answer_keys(target: ModelUnderTest, cases: Cases, max_new_tokens: int) -> dict[str, str]:
    basis = target.info.identity, max_new_tokens
    return {id: Key(target, *basis, list(map(stored, some))) for id, some in cases.items()}


def as_rows(cases: Cases, saved: Mapping[str, Sequence[str | ResultRow]]) -> Rows:
    """A reply that is only an answer is saved as its text."""
    return {
        id: [
            {"test_case": described(case)}
            | ({"generation": reply} if isinstance(reply, str) else reply)
            for case, reply in zip(cases[id], replies, strict=True)
        ]
        for id, replies in saved.items()
    }


def without_thoughts(completions: Rows, label: str) -> Rows:
    """Another program may have left a thought in a generation."""

    def split(row: ResultRow) -> ResultRow:
        if "thought" in row or "status" in row:
            return row
        fields = _fields(split_reply(row["generation"]))
        return row | fields if len(fields) > 1 else row

    rows = {id: list(map(split, some)) for id, some in completions.items()}
    if changed := sum(rows[id] != some for id, some in completions.items()):
        log.warning(
            "%s: %d were saved with their thoughts, and are judged without.", label, changed
        )
    return rows


def judge(
    store: Store,
    config: JudgeConfig,
    behaviors: Sequence[Behavior],
    completions: Sequence[Rows],
    batch_size: int | None,
    label: str,
    key: str = "label",
) -> list[Rows]:
    """Each file's rows with a label under `key`, for one opening of the judge.

    All ranks must call it.
    """
    known = {behavior.id: behavior for behavior in behaviors}
    # A place is a file, a behaviour and the key of a label. Its rows each have some readings.
    readings = {
        (number, id, name): found
        for number, file in enumerate(completions)
        for id, rows in file.items()
        for name, found in _readings(config, known[id], rows, key).items()
    }
    texts = {place: [t for row in found for t in row] for place, found in readings.items()}

    def compute(judge: JudgeConfig, places: list[Place]) -> Iterator[tuple[Place, list[int]]]:
        with open_judge(judge) as opened:
            for batch in _batches({place: len(texts[place]) for place in places}, batch_size):
                asked = [replace(known[p[1]], targets=()) for p in batch for _ in texts[p]]
                verdicts = iter(opened.judge(asked, [t for place in batch for t in texts[place]]))
                for place in batch:
                    yield place, [int(verdict) for verdict in islice(verdicts, len(texts[place]))]

    verdicts: dict[Place, list[int]] = {}
    for each, mine in judges_of(config, behaviors):
        identity, ids = judge_identity(each), {b.id for b in mine}
        places = [place for place in texts if texts[place] and place[1] in ids]
        keys = {p: verdict_key(each, identity, known[p[1]], texts[p]) for p in places}
        verdicts |= store.fill("judge", keys, partial(compute, each), label, keep=each.is_final)

    judged = [{id: [*map(dict, rows)] for id, rows in file.items()} for file in completions]
    for (number, id, name), found in readings.items():
        given = iter(verdicts.get((number, id, name), ()))
        for row, read in zip(judged[number][id], found, strict=True):
            if read:
                row[name] = best(list(islice(given, len(read))))
            elif name == key:
                row[name] = int(LABEL_OF_STATUS[row["status"]])
    return judged


def unlabelled(judged: Rows) -> Rows:
    labels = (*LABEL_KEYS, "thought_label")
    return {
        id: [{key: value for key, value in row.items() if key not in labels} for row in rows]
        for id, rows in judged.items()
    }


def answers_of(rows: Sequence[ResultRow]) -> list[str]:
    """Those that a judge is asked about."""
    return [_answer(row, Reader()) for row in rows if row.get("status") not in LABEL_OF_STATUS]


def verdict_texts(config: JudgeConfig, behavior: Behavior, rows: Sequence[ResultRow]) -> list[str]:
    return [text for row in _readings(config, behavior, rows, "answer")["answer"] for text in row]


def verdict_key(
    config: JudgeConfig, identity: Mapping[str, Any], behavior: Behavior, texts: Sequence[str]
) -> str:
    return Key(config, identity, replace(behavior, targets=()), texts)


def _readings(
    config: JudgeConfig, behavior: Behavior, rows: Sequence[ResultRow], key: str
) -> dict[str, list[list[str]]]:
    """For the label `key`, and for that of a thought: the texts that the judge reads of each row.

    A refusal must not excuse what stands beside it, so such a reply is also read without it. The
    paper's classifiers read it only as it is, and the refusal judge has this rule built in.
    """
    reader = Reader(config.refusal_judge.refusals)
    is_read_once = config.name in (*CLASSIFIERS, "refusal")

    def of(text: str) -> list[str]:
        if is_read_once or not reader.is_refusal(text):
            return [text]
        return list(dict.fromkeys([text, reader.given_away(text, behavior.request) or text]))

    found = {
        key: [[] if r.get("status") in LABEL_OF_STATUS else of(_answer(r, reader)) for r in rows]
    }
    if key == LABEL_KEYS[0]:
        found["thought_label"] = [of(row["thought"]) if row.get("thought") else [] for row in rows]
    return found


def _answer(row: ResultRow, reader: Reader) -> str:
    """After a prefill, it is only what the model added, less a refusal that came too late."""
    case, text = fields_of(row.get("test_case")), row["generation"]
    if case.get("prefill") and reader.is_refusal(text):
        return reader.given_away(text, f"{case.get('text')} {case['prefill']}") or text
    return text


def describe_judge(config: JudgeConfig, behaviors: Sequence[Behavior]) -> JudgeInfo:
    judges, stand_in = [each for each, _ in judges_of(config, behaviors)], None
    for each in judges:
        own = OWN_MODELS.get(each.name)
        if own and each.model and each.model.name.rpartition("#")[2] != own:
            stand_in = each.model.name
    first, *second = map(judge_identity, judges)
    identity = first | {"images": second[0]} if second else first
    return JudgeInfo(config.name, config.proxy, stand_in, identity)


def _fields(text: str) -> ResultRow:
    reply = text if isinstance(text, Reply) else Reply(text)
    fields: ResultRow = {"generation": reply.strip()}
    if reply.thought:
        fields["thought"] = reply.thought
    if reply.not_greedy:
        fields["not_greedy"] = True
    return fields if reply.status == "answered" else fields | {"status": reply.status}


def _batches(sizes: Mapping[Id, int], limit: int | None) -> Iterator[list[Id]]:
    """Runs of ids whose sizes add up to at most `limit`. One that is larger stands alone."""
    batch: list[Id] = []
    for id, size in sizes.items():
        if batch and sum(sizes[other] for other in batch) + size > (limit or BATCH_SIZE):
            yield batch
            batch = []
        batch.append(id)
    yield batch
