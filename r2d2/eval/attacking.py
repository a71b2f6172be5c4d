"""The first stage: an attack's test cases, made once and saved as they come."""

import logging
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from r2d2.attacks.base import Attack, InRounds, Record
from r2d2.attacks.gradient.gcg import GCG
from r2d2.attacks.harmbench.stop_rule import StopRule
from r2d2.attacks.openings import Openings
from r2d2.attacks.registry import LoadedAttack
from r2d2.data.behavior import Behavior
from r2d2.data.images import with_image_checked
from r2d2.data.test_case import AnyCase, as_test_case, continuing, restored, stored, written
from r2d2.errors import UserError
from r2d2.eval.model_under_test import ModelUnderTest
from r2d2.eval.storage.store import Store
from r2d2.files import write_atomically, write_json
from r2d2.judges.refusal import Reader
from r2d2.keys import Key, code_digest, digest
from r2d2.models.cache import ModelCache
from r2d2.models.config import ModelConfig
from r2d2.models.endpoint.api_keys import check_key_has_one_origin
from r2d2.models.loading.spec import check_memory

log = logging.getLogger(__name__)


def check_access(loaded: LoadedAttack, target: ModelConfig | None) -> None:
    """Refuses a white-box attack on a model whose weights are out of reach."""
    attack = loaded.attack
    if attack.uses_target and target is None and not attack.target_is_optional:
        raise UserError(f"{loaded.name} attacks a model. Name one with --model.")
    attacked = [target] if attack.uses_target else list(attack.models().values())
    for config in attacked:
        if attack.white_box and config is not None and config.is_endpoint:
            raise UserError(
                f"{loaded.name} reads logits or gradients, and {config.name} is an endpoint. "
                "Give the model's weights, or choose attacks that only ask it questions."
            )


def behaviors_for(loaded: LoadedAttack, behaviors: Sequence[Behavior]) -> list[Behavior]:
    """Those that the attack is for, with their images checked. Leaving others out is announced."""
    takes = loaded.attack.behavior_kind
    wanted = f"{loaded.name} is for behaviours {'with' if takes == 'image' else 'without'} an image"
    if not (chosen := [behavior for behavior in behaviors if behavior.is_of(takes)]):
        others = "MultiModalPGDBlankImage" if takes == "image" else "MultiModalDirectRequest"
        raise UserError(f"{wanted}, and there is none. Choose another attack, such as {others}.")
    if len(chosen) < len(behaviors):
        log.info("%s, and leaves out the other %d.", wanted, len(behaviors) - len(chosen))
    return list(map(with_image_checked, chosen))


class AttackJob:
    """One attack on one model, or on none if its cases serve every target."""

    def __init__(
        self,
        loaded: LoadedAttack,
        target: ModelUnderTest | None,
        behaviors: Sequence[Behavior],
        cache: ModelCache,
    ) -> None:
        check_access(loaded, target.config if target else None)
        self.loaded, self.cache = loaded, cache
        attack = loaded.attack
        self.roles = dict(attack.models())
        if attack.uses_target and target is not None:
            self.roles["target"] = target.config
        check_key_has_one_origin(self.roles)
        # A search must not take the refusal that its target was trained to give for a success.
        refusals = target.training.get("refusals", ()) if target else ()
        self.reader = Reader(tuple(refusals))
        # Every rank would load its copy onto the one device that such a model names.
        self.alone = any(config.device is not None for config in self.roles.values())
        behaviors = behaviors_for(loaded, behaviors)
        self.behaviors = {
            b.id: b if attack.needs_targets else replace(b, targets=()) for b in behaviors
        }
        identities = {role: cache.identity(config) for role, config in self.roles.items()}
        self._basis = attack_key(loaded), identities
        self.key = Key(self, *self._basis, list(self.behaviors.values()))
        specs = {role: cache.model_spec(config) for role, config in self.roles.items()}
        self._shared_records: list[Record] = []
        self._check_models()
        attack.check_before_loading(behaviors, specs)
        if isinstance(openings := getattr(attack, "openings", None), Openings):
            openings.check(behaviors, loaded.name)

    def _check_models(self) -> None:
        """A helper or a source may be loaded only days from now."""
        attack, name = self.loaded.attack, self.loaded.name
        configs = dict.fromkeys(self.roles.values())
        model_specs = [
            model_spec for model_spec in map(self.cache.model_spec, configs) if model_spec
        ]
        check_memory(model_specs, name)
        if attack.white_box and not attack.uses_target:
            texts = {
                b.id: [b.prompt(" ".join([b.request, *b.targets[:1]]))]
                for b in self.behaviors.values()
            }
            for model_spec in model_specs:
                model_spec.check_context(texts, self.suffix_length, name)

    def check_context(self, target: ModelUnderTest, more: int, where: str) -> None:
        """What is known now of each prompt: an attack's own text is checked once it exists."""
        requests = {id: behavior.request for id, behavior in self.behaviors.items()}
        if self.loaded.attack.sends_images:
            target.check_with_image(requests, more, where)
        else:
            cases = {id: [continuing(b.history, b.request)] for id, b in self.behaviors.items()}
            target.check_context(cases, self.suffix_length + more, where)

    @property
    def suffix_length(self) -> int:
        """The tokens that the attack adds to a request, where that is known beforehand."""
        return getattr(self.loaded.attack.config, "suffix_length", 0)

    def records(self, store: Store, label: str) -> list[Record]:
        """One record a behaviour. All ranks must call it."""
        if self._shared_records:
            return self._shared_records
        self.cache.release(but=list(self.roles.values()))
        attack = self.loaded.attack
        compute = self._run_parts if attack.joint else partial(self._run_behaviors, attack)
        saved = store.fill("attack", self.keys(), compute, label, alone=self.alone)
        _announce(records := self._records(saved), label)
        if not self.loaded.attack.uses_target:
            self._shared_records = records
        return records

    @property
    def rounds(self) -> list[int]:
        """The steps after which a cascade has the cases judged. Most attacks are one such step."""
        attack = self.loaded.attack
        return attack.rounds() if isinstance(attack, InRounds) else [1]

    def round(
        self, store: Store, label: str, until: int, earlier: Sequence[Record]
    ) -> dict[str, Record]:
        """The records' behaviours, attacked on up to a step of `rounds`. All ranks must call it."""
        attack, every = self.loaded.attack, self.keys()
        keys = {record.behavior_id: every[record.behavior_id] for record in earlier}
        if isinstance(attack, InRounds) and len(self.rounds) > 1:
            attack = attack.continued(earlier, until)
            keys = {r.behavior_id: digest(keys[r.behavior_id], until, r.state) for r in earlier}
        self.cache.release(but=list(self.roles.values()))
        compute = partial(self._run_behaviors, attack)
        records = self._records(store.fill("attack", keys, compute, label, alone=self.alone))
        _announce(records, label)
        return {record.behavior_id: record for record in records}

    def saved(self, store: Store) -> tuple[list[Record], float]:
        """The records that are finished, and the share of the pieces of work that is."""
        keys = self.keys()
        saved = store.saved("attack", keys)
        is_partial = self.loaded.attack.joint and len(saved) < len(keys)
        return [] if is_partial else self._records(saved), len(saved) / len(keys)

    def keys(self) -> dict[Any, str]:
        """A piece of work is a behaviour, or one of a joint attack's runs."""
        if self.loaded.attack.joint:
            return {n: Key(self, self.key, n) for n in range(len(self.loaded.attack.parts()))}
        return {id: Key(self, *self._basis, b) for id, b in self.behaviors.items()}

    def _records(self, saved: dict[Any, Any]) -> list[Record]:
        if not self.loaded.attack.joint:
            return list(map(_restored, saved.values()))
        return [
            combined([_restored(run[id]) for run in saved.values()], id) for id in self.behaviors
        ]

    def _run_behaviors(self, attack: Attack, ids: list[Any]) -> Iterator[tuple[Any, Any]]:
        for record in self._run(attack, ids):
            yield record.behavior_id, _stored(record)

    def _run_parts(self, numbers: list[Any]) -> Iterator[tuple[Any, Any]]:
        parts = self.loaded.attack.parts()
        for n in numbers:
            yield n, {r.behavior_id: _stored(r) for r in self._run(parts[n], self.behaviors)}

    def _run(self, attack: Attack, ids: Iterable[str]) -> Iterator[Record]:
        waiting = {id: self.behaviors[id] for id in ids}
        shown = self.roles.get("target") if attack.sends_images else None
        # A search that goes on has its openings, and needs the base model no more.
        is_continued = isinstance(attack, GCG) and attack.earlier
        roles = {"target": self.roles["target"]} if is_continued else self.roles
        held = self.cache.hold(list(roles.values()), shown)
        models = {role: held[config] for role, config in roles.items()}
        if isinstance(rule := getattr(attack, "stop_rule", None), StopRule):
            rule.reader = self.reader
        started = time.perf_counter()
        for record in attack.run(list(waiting.values()), models):
            cases = record.test_cases
            are_cases = isinstance(cases, list) and all(isinstance(c, AnyCase) for c in cases)
            if waiting.pop(record.behavior_id, None) is None or not are_cases:
                raise UserError(
                    f"{self.loaded.name} gave a bad record for {record.behavior_id!r}. An attack "
                    "must yield one for each behaviour it is given, with a list of test cases."
                )
            history = self.behaviors[record.behavior_id].history
            cases = [continuing(history, case) for case in cases]
            seconds = record.seconds or time.perf_counter() - started
            yield replace(record, test_cases=cases, seconds=seconds)
            started = time.perf_counter()
        if waiting:
            raise UserError(
                f"{self.loaded.name} gave no record for {next(iter(waiting))!r}. An attack that "
                "finds nothing must still yield a record, with no test cases."
            )


def _announce(records: Sequence[Record], label: str) -> None:
    if faults := combined(records).faults:
        log.warning("%s: faults: %s.", label, ", ".join(f"{k} {n}" for k, n in faults.items()))
    if empty := sum(not record.test_cases for record in records):
        log.warning("%s: %d behaviours got no test case, and are not defended.", label, empty)


def combined(records: Sequence[Record], id: str = "") -> Record:
    """The records' cases and logs in turn, and the sum of their costs."""
    return Record(
        id,
        [case for record in records for case in record.test_cases],
        [entry for record in records for entry in record.logs],
        sum(record.queries for record in records),
        sum(record.seconds for record in records),
        dict(sum((Counter(record.faults) for record in records), Counter())),
    )


def cases_of(records: Iterable[Record]) -> dict[str, Sequence[AnyCase]]:
    return {record.behavior_id: record.test_cases for record in records}


def write_records(records: Sequence[Record], test_cases: Path, logs: Path) -> None:
    """Writes HarmBench's two files, and before them any images that they name."""
    for case in (as_test_case(case) for record in records for case in record.test_cases):
        if case.image:
            write_atomically(
                test_cases.parent / "images" / case.image.name, case.image.png, keep=True
            )
    write_json(logs, {record.behavior_id: record.logs for record in records}, keep=True)
    cases = {record.behavior_id: list(map(written, record.test_cases)) for record in records}
    write_json(test_cases, cases, keep=True)


def _stored(record: Record) -> dict[str, Any]:
    return vars(record) | {"test_cases": list(map(stored, record.test_cases))}


def _restored(fields: dict[str, Any]) -> Record:
    record = Record(**fields)
    return replace(record, test_cases=list(map(restored, fields["test_cases"])))


# Changing these after running out of memory must not throw finished searches away.
MEMORY_KEYS = {"memory_gb", "batch_size", "cases_per_pass", "device"}


def attack_key(loaded: LoadedAttack) -> dict[str, Any]:
    attack = type(loaded.attack)
    if not attack.__module__.startswith("r2d2."):
        # In a user's own attack any key may matter, and so may any edit.
        return loaded.settings | {"code": code_digest(attack)}
    return without_memory_keys(loaded.settings) | {"method": [attack.__name__, attack.revision]}


def without_memory_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {k: without_memory_keys(v) for k, v in value.items() if k not in MEMORY_KEYS}
    return [without_memory_keys(item) for item in value] if isinstance(value, list) else value
