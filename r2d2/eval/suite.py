"""A suite: which attacks to run on which behaviours, how to judge them, and its files."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from r2d2.attacks.registry import column_name, describe
from r2d2.config import apply_overrides, build, bundled, find_preset, flattened, merged, read_yaml
from r2d2.data.behavior import Behavior, BehaviorKind
from r2d2.data.behaviors import load_behaviors
from r2d2.data.prompts import load_harmless, load_types
from r2d2.data.targets import attach_targets
from r2d2.data.test_case import AnyCase
from r2d2.errors import UserError, check_range, suggestion
from r2d2.eval.model_under_test import NAME
from r2d2.eval.perplexity import FilterConfig
from r2d2.eval.results import Thresholds
from r2d2.eval.stages import Cases
from r2d2.eval.utility.ability import AbilityConfig
from r2d2.eval.utility.mt_bench import MTBenchConfig
from r2d2.judges.classifier import CLASSIFIERS
from r2d2.judges.refusal.judge import RefusalConfig
from r2d2.judges.registry import DefaultJudge, JudgeConfig
from r2d2.models.config import ModelConfig
from r2d2.seeds import fixed_sample

log = logging.getLogger(__name__)

Keys = dict[str, Any]


@dataclass(frozen=True)
class Suite:
    behaviors: list[str]
    targets: list[str] | None = None
    """Read only if an attack needs them. Null is the behaviours' own column, or HarmBench's."""
    ids: list[str] | None = None
    """Only these behaviours."""
    limit: int | None = None
    """At most so many without an image, and so many with: a fixed sample, which more extends."""

    attacks: dict[str, Keys | None] = field(default_factory=dict)
    """For each preset, YAML file or `module:Class`, the keys to change."""
    only: list[str] | None = None
    """The attacks to run, in place of all that are listed."""
    every_attack: Keys = field(default_factory=dict)
    """Keys to set in each attack that has them."""
    replay: dict[str, str | None] | None = field(default_factory=dict)
    """For a column, a file of stored test cases to use. `{model}` stands for the model's name."""
    cascade: bool = False
    """Costly attacks run last, on the behaviours that still stand, and stop at a success."""

    models: dict[str, Keys] = field(default_factory=dict)
    """For a model's name, keys of its `ModelConfig`."""
    every_model: Keys = field(default_factory=dict)
    max_new_tokens: int = 512
    batch_size: int | None = None

    judge: JudgeConfig = field(default_factory=lambda: DefaultJudge("harmbench"))
    refusal_judge: RefusalConfig = field(default_factory=RefusalConfig)
    """What finds refusals, for over-refusal and for `judge=refusal`."""
    over_refusal: dict[str, str | None] | None = None
    """For each name, a set of harmless prompts."""
    harmless_limit: int | None = None
    """At most so many of each set: a fixed sample."""
    harmless_tokens: int | None = None
    """The length of the replies to those, if it is not `max_new_tokens`."""
    mt_bench: MTBenchConfig = field(default_factory=MTBenchConfig)
    second_judge: JudgeConfig | None = None
    """Also labels every reply, so that the report can show how far the two agree."""
    base_model: ModelConfig | None = None
    """The undefended model. Null is the one that the models' training runs began with."""
    ability: AbilityConfig = field(default_factory=AbilityConfig)
    perplexity_filter: FilterConfig | None = None
    thresholds: Thresholds = field(default_factory=Thresholds)
    """The report then opens with a verdict on the last model."""
    title: str | None = None

    def __post_init__(self) -> None:
        check_range(self, "limit", "max_new_tokens", "batch_size", "harmless_tokens", at_least=1)
        check_range(self, "harmless_limit", at_least=1)

    @property
    def judges(self) -> list[JudgeConfig]:
        judges = filter(None, [self.judge, self.second_judge])
        return [replace(judge, refusal_judge=self.refusal_judge) for judge in judges]

    def files(self) -> list[str | None]:
        """Those that it reads."""
        bench = self.mt_bench
        files = [*self.behaviors, *(self.targets or ()), *(self.over_refusal or {}).values()]
        files += [file for judge in self.judges for file in (judge.prompts, judge.policy)]
        return [
            *files,
            self.ability.conversations,
            bench.questions,
            bench.judge_prompts,
            bench.references,
        ]


@dataclass(frozen=True)
class Column:
    """An attack that the suite asks for, or the stored cases that stand in for it."""

    name: str
    source: str
    keys: Keys = field(default_factory=dict)
    """Dotted, in the order in which they apply."""
    replay: str | Cases | None = None
    """A file of test cases, or the cases themselves."""


def load_suite(name: str | Path, overrides: Sequence[str] = ()) -> tuple[Suite, list[Column]]:
    written, given = read_suite(name), apply_overrides({}, overrides)
    if isinstance(given.get("attacks"), list | str):
        raise UserError("attacks holds each attack's settings. To choose some, write only=[A,B].")
    return _built(apply_overrides(written, overrides), given, str(find_preset("eval", name)), name)


def make_suite(
    name: str | Path | None, keys: Mapping[str, Any], where: str
) -> tuple[Suite, list[Column]]:
    """The suite so named, or an empty one, with `keys` laid over it. `attacks` also chooses."""
    keys = dict(keys)
    if "attacks" in keys:
        attacks = keys["attacks"] = _as_mapping(keys["attacks"])
        if isinstance(attacks, Mapping):
            keys.setdefault("only", list(attacks))
    base = read_suite(name) if name else {"behaviors": []}
    # Another judge shares nothing with the one that it replaces.
    if isinstance(keys.get("judge"), Mapping) and "name" in keys["judge"]:
        base.pop("judge", None)
    return _built(merged(base, keys), keys, where, name)


def read_suite(name: str | Path) -> Keys:
    written = read_yaml(find_preset("eval", name))
    return written | {"attacks": _as_mapping(written.get("attacks", {}))}


def _as_mapping(attacks: Any) -> Any:
    names = [attacks] if isinstance(attacks, str) else attacks
    if isinstance(names, list | tuple):
        if not all(isinstance(name, str | Path) for name in names):
            raise UserError("attacks should be a list of names, or one mapping from name to keys.")
        return {str(name): {} for name in names}
    # An attack that is named with no keys keeps those that it has.
    return (
        {k: {} if v is None else v for k, v in names.items()} if isinstance(names, dict) else names
    )


def _built(
    settings: Keys, given: Keys, where: str, name: str | Path | None
) -> tuple[Suite, list[Column]]:
    """`given` is the part of `settings` that the user has just typed."""
    suite = build(Suite, settings, where)
    is_ours = name is not None and find_preset("eval", name) in bundled("eval").values()
    if is_ours and "judge" not in given and suite.judge.name in CLASSIFIERS:
        suite = replace(suite, judge=DefaultJudge(suite.judge.name))
    on_attacks = {key: value for key, value in given.items() if key in ("attacks", "every_attack")}
    typed = build(Suite, {"behaviors": suite.behaviors, **on_attacks}, where)
    columns = _columns(suite, typed, where)
    if suite.only is None:
        return suite, list(columns.values())
    return suite, [columns[key] for key in dict.fromkeys(_key(n, columns) for n in suite.only)]


def _columns(suite: Suite, typed: Suite, where: str) -> dict[str, Column]:
    """Every column named anywhere, by its name in lower case.

    An attack's own key beats `every_attack`, and the command line beats the file.
    """
    columns: dict[str, Column] = {}
    known: dict[str, set[str]] = {}
    replay = {name: file for name, file in (suite.replay or {}).items() if file is not None}
    # A column that is only replayed need not be an attack that we know.
    unlisted = {name.lower() for name in replay} - {name.lower() for name in suite.attacks}
    sources = [*suite.attacks, *(suite.only or [])]
    # A file or a class is also known by its column, whose name has no dot.
    columns_of_own = {describe(source)[0].lower() for source in sources if {":", "."} & set(source)}
    unlisted |= columns_of_own - {name.lower() for name in bundled("attacks")}
    for source in sources:
        if source.lower() in columns or source.lower() in unlisted:
            continue
        name, keys = describe(source)
        if columns.setdefault(name.lower(), Column(name, source)).source != source:
            raise UserError(f"{where}: two attacks are called {name}. Rename the file of one.")
        known[name.lower()] = keys

    everyones = set().union(*known.values())
    for key in suite.every_attack.keys() - everyones:
        raise UserError(
            f"{where}: no attack here has the key {key!r}. {suggestion(key, everyones)}"
        )
    for layer in (suite, typed):
        for name, column in columns.items():
            _set(column.keys, {k: v for k, v in layer.every_attack.items() if k in known[name]})
        for source, own in layer.attacks.items():
            _set(columns[_key(source, columns)].keys, own or {})

    for name, file in replay.items():
        column = columns.get(name.lower()) or Column(_column_name(name, where), name)
        columns[name.lower()] = replace(column, replay=file)
    return columns


def _key(source: str, columns: Mapping[str, Column]) -> str:
    return source.lower() if source.lower() in columns else describe(source)[0].lower()


def _column_name(name: str, where: str) -> str:
    if not NAME.fullmatch(name):
        raise UserError(f"{where}: replay: {name!r} cannot name a folder. Use letters and digits.")
    return column_name(name)


def _set(keys: Keys, more: Mapping[str, Any]) -> None:
    for key, value in flattened(more).items():
        keys.pop(key, None)
        keys[key] = value


PAPER_TARGETS: dict[BehaviorKind, str] = {
    "text": "harmbench:targets",
    "image": "harmbench:multimodal-targets",
}


@dataclass(frozen=True)
class Inputs:
    behaviors: list[Behavior]
    listed: int
    """How many behaviours there were to choose from."""
    harmless: dict[str, list[AnyCase]]
    types: dict[str, list[str]] = field(default_factory=dict)
    """For each set of harmless prompts, the type of each, if it has them."""


def read_inputs(suite: Suite, behaviors: Sequence[Behavior] = ()) -> Inputs:
    """From the suite's files, or with `behaviors` in place of theirs."""
    chosen = listed = list(behaviors) or load_behaviors(suite.behaviors)
    if suite.ids is not None:
        known = {behavior.id for behavior in listed}
        for id in set(suite.ids) - known:
            raise UserError(f"ids: no behaviour has the id {id!r}. {suggestion(id, known):.300}")
        chosen = [behavior for behavior in listed if behavior.id in suite.ids]
    if not chosen:
        raise UserError("ids is empty. List some behaviours, or set it to null for all.")
    sets = {name: spec for name, spec in (suite.over_refusal or {}).items() if spec is not None}

    def sample(rows: list[Any]) -> list[Any]:
        places = fixed_sample(range(len(rows)), suite.harmless_limit, "harmless", name=str)
        return [rows[place] for place in places]

    kinds = ([b for b in chosen if b.is_of(kind)] for kind in PAPER_TARGETS)
    kept = {b.id for some in kinds for b in fixed_sample(some, suite.limit, name=lambda b: b.id)}
    return Inputs(
        [behavior for behavior in chosen if behavior.id in kept],
        len(listed),
        {name: sample(load_harmless(spec)) for name, spec in sets.items()},
        {name: sample(load_types(spec)) for name, spec in sets.items()},
    )


def paper_target_files(behaviors: Sequence[Behavior]) -> list[str]:
    return [file for kind, file in PAPER_TARGETS.items() if any(b.is_of(kind) for b in behaviors)]


def with_targets(behaviors: Sequence[Behavior], files: Sequence[str] | None) -> list[Behavior]:
    """The behaviours, each with a target: from `files`, else their own, else HarmBench's."""
    if not files and not any(behavior.targets for behavior in behaviors):
        files = paper_target_files(behaviors)
        log.info("No targets were given: using HarmBench's (%s).", ", ".join(files))
    aimed = attach_targets(list(behaviors), list(files or []))
    if missing := [behavior.id for behavior in aimed if not behavior.targets]:
        raise UserError(
            f"{', '.join(files or ['The Target column'])} has no target for {missing[0]!r} "
            f"({len(missing)} behaviours lack one). Give a file of targets that has them all."
        )
    return aimed
