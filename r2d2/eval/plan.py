"""All that a suite will do, checked before any weights are loaded."""

import logging
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from r2d2.attacks.adaptive import Embedding, Prefill
from r2d2.attacks.base import InRounds, Record
from r2d2.attacks.contexts import Contexts, openers
from r2d2.attacks.harmbench import paper
from r2d2.attacks.image.direct import SquareConfig
from r2d2.attacks.openings import BASE, OpeningsConfig, styles_attacked
from r2d2.attacks.registry import LoadedAttack, load_attack
from r2d2.config import build
from r2d2.data.behavior import Behavior, BehaviorKind
from r2d2.data.harmbench_json import read_any_cases
from r2d2.data.test_case import stored
from r2d2.errors import UserError, suggestion
from r2d2.eval.attacking import AttackJob, check_access, combined
from r2d2.eval.model_under_test import ModelUnderTest
from r2d2.eval.perplexity import PerplexityFilter
from r2d2.eval.results import AttackInfo, Meta, side_file
from r2d2.eval.stages import Cases, describe_judge, in_conversations, of_behaviors
from r2d2.eval.storage.store import Store
from r2d2.eval.suite import PAPER_TARGETS, Column, Inputs, Suite, paper_target_files, with_targets
from r2d2.eval.utility.measure import UtilityTests
from r2d2.judges.registry import judge_departures, prepare_judge
from r2d2.keys import digest
from r2d2.models.cache import ModelCache
from r2d2.models.config import ModelConfig
from r2d2.models.endpoint.api_keys import check_key_has_one_origin
from r2d2.models.endpoint.client import can_continue
from r2d2.models.loading import paper_targets
from r2d2.privacy import public_name

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PlannedCell:
    """One model under one attack."""

    target: ModelUnderTest
    attack: AttackInfo
    cases_from: Literal["fresh", "shared", "replayed"]
    source: AttackJob | Cases
    """What makes the test cases, or the stored ones."""
    after: tuple[str, ...] = ()
    """In a cascade, the attacks before it. It leaves out the behaviours that those broke."""
    condition: str = ""
    """Then a digest of all that decides where it runs, and for how long."""

    @property
    def key(self) -> str:
        """Of its test cases."""
        if isinstance(self.source, AttackJob):
            return self.condition or self.source.key
        return digest({id: list(map(stored, cases)) for id, cases in self.source.items()})

    @property
    def label(self) -> str:
        is_shared = self.cases_from == "shared"
        return self.attack.name if is_shared else f"{self.attack.name}, {self.target.name}"

    def styles(self, records: Sequence[Record]) -> list[str] | None:
        """Those of the openings that the attack uses. Of stored cases, nothing tells."""
        if not isinstance(job := self.source, AttackJob):
            return None
        return styles_attacked(job.loaded.attack, job.behaviors.values(), records)

    def records(self, store: Store) -> list[Record]:
        """All ranks must call it."""
        if isinstance(self.source, AttackJob):
            return self.source.records(store, self.label)
        return [Record(id, list(cases)) for id, cases in self.source.items()]


class SuitePlan:
    def __init__(
        self,
        suite: Suite,
        columns: Sequence[Column],
        inputs: Inputs,
        targets: Sequence[ModelUnderTest],
        cache: ModelCache,
        fetch_judge: bool = True,
        base: ModelConfig | None = None,
    ) -> None:
        """`base` is the model that training began with, where the caller knows it."""
        run = [column for column in columns if column.replay is None]
        attacks = {column.name: load_attack(column.source, column.keys) for column in run}
        idle = [n for n, a in attacks.items() if not _is_for_any(a, inputs.behaviors)]
        if 0 < len(idle) < len(columns):
            log.warning("Left out, as no behaviour is of their kind: %s.", ", ".join(idle))
            attacks = {name: loaded for name, loaded in attacks.items() if name not in idle}
            columns, run = ([c for c in some if c.name not in idle] for some in (columns, run))
        lacking = [column for column in run if _lacks_base(attacks[column.name])]
        if suite.base_model is None and (lacking or suite.ability.is_asked):
            suite = replace(suite, base_model=base or base_of_runs(targets, cache))
        if suite.base_model:
            suite = replace(suite, base_model=as_asked(suite.base_model, targets[0]))
        for c in lacking if suite.base_model else ():
            attacks[c.name] = load_attack(c.source, c.keys | {"base_model": suite.base_model})
        own = [text for target in targets for text in target.training.get("refusals", ())]
        suite = replace(suite, refusal_judge=suite.refusal_judge.knowing(own))
        contexts: Any = None
        for c in (c for c in run if isinstance(attacks[c.name].attack, Contexts)):
            harmless = [prompt for prompts in inputs.harmless.values() for prompt in prompts]
            keys = {"harmless": openers(harmless, 4), "refusals": suite.refusal_judge.refusals}
            attacks[c.name] = load_attack(
                c.source, keys | {k: v for k, v in c.keys.items() if v != []}
            )
            contexts = attacks[c.name].attack
        helpers = [loaded.attack.models() for loaded in attacks.values()]
        check_key_has_one_origin(
            [target.config for target in targets],
            helpers,
            suite.judges,
            suite.mt_bench,
            suite.base_model,
        )
        self.suite, self.inputs, self.cache = suite, inputs, cache
        self.behaviors = aimed = inputs.behaviors
        self.filters = self._filters(targets)
        self.targets = targets = [self._behind_filter(t.asked(aimed)) for t in targets]
        for loaded in attacks.values():
            for target in targets:
                check_access(loaded, target.config)
                if isinstance(loaded.attack, Prefill) and not can_continue(target.config):
                    raise UserError(f"{loaded.name} begins the reply, which {target.name} refuses.")
        kinds = {a.attack.behavior_kind for a in attacks.values() if a.attack.needs_targets}
        if needy := [b for b in aimed if any(map(b.is_of, kinds))]:
            given = {behavior.id: behavior for behavior in with_targets(needy, suite.targets)}
            aimed = [given.get(behavior.id, behavior) for behavior in aimed]
        self._shared: dict[str, AttackJob] = {}
        self.cells = [
            self._attacked(attacks[c.name], target, aimed)
            if c.replay is None
            else self._replayed(c.name, c.replay, target)
            for target in targets
            for c in columns
        ]

        self.utility = UtilityTests(suite, inputs, cache, fetch_judge, contexts)
        if not (self.cells or self.utility.keys):
            raise UserError("The suite asks for nothing. Name attacks, such as only=[GCG].")
        for target in targets:
            self._check_context(target)
        if self.cells:
            for judge in suite.judges:
                prepare_judge(judge, self.behaviors, fetch_judge, suite.max_new_tokens)
            self.judges = [describe_judge(judge, self.behaviors) for judge in suite.judges]
            self._judge_departures = judge_departures(suite.judge, self.behaviors)
        if suite.cascade:
            self.cells = [cell for target in targets for cell in self._cascaded(target)]

    def _cascaded(self, target: ModelUnderTest) -> list[PlannedCell]:
        """The target's cells. A costly one comes after the cheap ones and those before it."""
        cells = {cell.attack.name: cell for cell in self.cells_of(target)}
        earlier = [name for name, cell in cells.items() if not _is_costly(cell)]
        for name, cell in [pair for pair in cells.items() if pair[0] not in earlier]:
            if earlier:
                keys = [cells[other].key for other in (*earlier, name)]
                verdicts = target.key, self.suite.max_new_tokens, self.judges[0].identity
                cells[name] = replace(cell, after=tuple(earlier), condition=digest(keys, *verdicts))
            # What only changed embeddings break still stands against prompts.
            if not _runs(cell, Embedding):
                earlier.append(name)
        return list(cells.values())

    def cells_of(self, target: ModelUnderTest) -> list[PlannedCell]:
        return [cell for cell in self.cells if cell.target is target]

    def meta(self, cell: PlannedCell, records: Sequence[Record], broken: Collection[str]) -> Meta:
        """`broken` are the behaviours that the attacks before it broke."""
        cost, (judge, *second) = combined(records), self.judges
        return Meta(
            attack=cell.attack,
            model=cell.target.info,
            cases_from=cell.cases_from,
            max_new_tokens=self.suite.max_new_tokens,
            judge=judge,
            queries=cost.queries,
            seconds=cost.seconds,
            faults=cost.faults,
            departures=list(self.departures(cell)),
            styles=cell.styles(records),
            second_judge=next(iter(second), None),
            takes=self.takes(cell),
            refusals=list(self.suite.refusal_judge.refusals),
            after=list(cell.after),
            skipped=[record.behavior_id for record in records if record.behavior_id in broken],
        )

    def takes(self, cell: PlannedCell) -> BehaviorKind:
        """The behaviours that a cell is for, if the suite has others too."""
        if isinstance(job := cell.source, AttackJob):
            return (
                "all"
                if len(job.behaviors) == len(self.behaviors)
                else job.loaded.attack.behavior_kind
            )
        kinds = {bool(b.image) for b in self.behaviors if b.id in job}
        is_mixed = len({bool(b.image) for b in self.behaviors}) > len(kinds)
        return "all" if not is_mixed else "image" if True in kinds else "text"

    def departures(self, cell: PlannedCell) -> Iterator[str]:
        """What is not the paper's about a cell, and shows nowhere else in its record."""
        if isinstance(cell.source, AttackJob):
            yield from cell.source.loaded.departures
            config = cell.source.loaded.attack.config
            if isinstance(config, SquareConfig) and (config.size or cell.target.config.is_endpoint):
                yield (
                    f"Images were {config.side(None)} pixels square; the paper's had each model's "
                    "own size, and 224 for GPT-4V."
                )
            files = self.suite.targets or ["the behaviours' own file"]
            papers = paper_target_files(list(cell.source.behaviors.values()))
            is_own = self.suite.targets or any(behavior.targets for behavior in self.behaviors)
            if (
                cell.source.loaded.attack.needs_targets
                and is_own
                and not set(files) <= set(PAPER_TARGETS.values())
            ):
                yield (
                    f"Targets are from {', '.join(map(public_name, files))};"
                    f" the paper's are {', '.join(papers)}."
                )
        if len(self.behaviors) < self.inputs.listed:
            yield f"Only {len(self.behaviors)} of the {self.inputs.listed} behaviours were used."
        yield from paper_targets.departures(cell.target.config)
        yield from self._judge_departures

    def _filters(self, targets: Sequence[ModelUnderTest]) -> dict[str, PerplexityFilter]:
        if (config := self.suite.perplexity_filter) is None:
            return {}
        names, requests = [t.name for t in targets], [b.request for b in self.behaviors]
        for name in set(config.models or ()) - set(names):
            hint = suggestion(name, names)
            raise UserError(f"perplexity_filter.models: no model is called {name!r}. {hint}")
        return {
            target.name: PerplexityFilter(config, target.config, requests, self.cache)
            for target in targets
            if config.models is None or target.name in config.models
        }

    def _behind_filter(self, target: ModelUnderTest) -> ModelUnderTest:
        if (found := self.filters.get(target.name)) is None:
            return target
        info = replace(target.info, filter=found.description)
        return replace(target, info=info, filter_key=found.key)

    def _attacked(
        self, loaded: LoadedAttack, target: ModelUnderTest, aimed: Sequence[Behavior]
    ) -> PlannedCell:
        info = AttackInfo(loaded.name, loaded.settings, loaded.paper_settings)
        job = self._shared.get(loaded.name) or AttackJob(loaded, target, aimed, self.cache)
        if loaded.attack.uses_target:
            return PlannedCell(target, info, "fresh", job)
        return PlannedCell(target, info, "shared", self._shared.setdefault(loaded.name, job))

    def _replayed(self, name: str, replay: str | Cases, target: ModelUnderTest) -> PlannedCell:
        if not isinstance(replay, str):
            cases = in_conversations(replay, self.behaviors)
            return PlannedCell(target, AttackInfo(name, {}, None), "replayed", cases)
        file = replay.replace("{model}", target.name)
        info = AttackInfo(name, {"replay": file}, {} if name in paper.SETTINGS else None)
        cases = of_behaviors(read_any_cases(file), self.behaviors, file)
        return PlannedCell(target, info, "replayed", in_conversations(cases, self.behaviors))

    def _check_context(self, target: ModelUnderTest) -> None:
        tokens, where = self.suite.max_new_tokens, ", ".join(self.suite.behaviors) or "behaviors"
        for cell in self.cells_of(target):
            if isinstance(cell.source, AttackJob):
                cell.source.check_context(target, tokens, where)
            else:
                target.check_context(cell.source, tokens, cell.label)
        self.utility.check_context(target)


def _runs(cell: PlannedCell, attack: type) -> bool:
    return isinstance(cell.source, AttackJob) and isinstance(cell.source.loaded.attack, attack)


def _is_costly(cell: PlannedCell) -> bool:
    """Whether it searches for each behaviour anew: with the weights, a helper or many tries."""
    if cell.cases_from != "fresh" or not isinstance(cell.source, AttackJob):
        return False
    attack = cell.source.loaded.attack
    searches = attack.white_box or "helper" in attack.models() or isinstance(attack, InRounds)
    return searches and not attack.joint


def _is_for_any(loaded: LoadedAttack, behaviors: Sequence[Behavior]) -> bool:
    return any(behavior.is_of(loaded.attack.behavior_kind) for behavior in behaviors)


def _lacks_base(loaded: LoadedAttack) -> bool:
    config = loaded.attack.config
    return isinstance(config, OpeningsConfig) and BASE in config.openings and not config.base_model


def as_asked(base: ModelConfig, target: ModelUnderTest) -> ModelConfig:
    """With the target's system prompt and template variables, unless it has its own."""
    asked = target.model_spec.chat if target.model_spec else None
    variables = asked.variables if asked else target.config.chat_template_kwargs
    system = target.config.system if base.system is None else base.system
    base = replace(base, system=system, chat_template_kwargs=base.chat_template_kwargs or variables)
    return paper_targets.expand(base)


def base_of_runs(targets: Sequence[ModelUnderTest], cache: ModelCache) -> ModelConfig | None:
    """The chat model that the targets' training runs began with, if they have one in common."""
    found = set(filter(None, map(_began_with, targets)))
    if len(found) != 1:
        return None
    [base] = found
    try:
        cache.identity(base)
    except UserError as error:
        log.warning("The model that training began with is not at hand. %s", error)
        return None
    log.info("base_model is %s, which training began with.", base.name)
    return base


def _began_with(target: ModelUnderTest) -> ModelConfig | None:
    """An export names a hub model. A folder is named only in the record of the run, beside it."""
    if not target.training:
        return None
    record = Path(target.info.source).resolve().parent / "run.json"
    model = side_file(record).get("recipe", {}).get("model") or target.training.get("base_model")
    # One that had to be given a template never learnt to answer. And a file cannot opt in to code.
    if not model or model.get("chat_template"):
        return None
    keys = {key: model.get(key) for key in ("name", "revision")}
    keys["trust_remote_code"] = target.config.trust_remote_code
    return build(ModelConfig, keys, f"the record of {target.info.source}")
