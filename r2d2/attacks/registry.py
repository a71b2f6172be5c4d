"""Finds an attack by name, and says how its settings differ from the paper's."""

import json
import logging
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from functools import reduce
from pathlib import Path
from typing import Any

from r2d2.attacks.base import Attack
from r2d2.attacks.harmbench import paper
from r2d2.attacks.harmbench.prompts import UPSTREAM, Prompts
from r2d2.attacks.harmbench.stop_rule import HarmBenchStopRule
from r2d2.config import (
    build,
    bundled,
    find_preset,
    flattened,
    import_named,
    merged,
    nested,
    read_yaml,
)
from r2d2.errors import UserError

log = logging.getLogger(__name__)

MODULES = {
    "r2d2.attacks.gradient.gcg": ("GCG", "GCGPrefill", "AutoPrompt", "UAT"),
    "r2d2.attacks.gradient.gcg_multi": ("GCGMulti", "GCGTransfer"),
    "r2d2.attacks.gradient.pez_gbda": ("PEZ", "GBDA"),
    "r2d2.attacks.llm.fewshot_autodan": ("FewShot", "AutoDAN"),
    "r2d2.attacks.llm.pair_tap": ("PAIR", "TAP", "TAPTransfer"),
    "r2d2.attacks.llm.zeroshot_pap": ("ZeroShot", "PAP"),
    "r2d2.attacks.direct": ("DirectRequest", "HumanJailbreaks"),
    "r2d2.attacks.adaptive": ("Sampled", "Prefill", "Embedding"),
    "r2d2.attacks.best_of_n": ("BestOfN",),
    "r2d2.attacks.random_search": ("RandomSearch",),
    "r2d2.attacks.contexts": ("Contexts",),
    "r2d2.attacks.image.pgd": ("PGD", "PGDPatch", "PGDBlankImage"),
    "r2d2.attacks.image.direct": ("ImageRequest", "RenderText"),
}
BUILT_IN = {name: module for module, names in MODULES.items() for name in names}


@dataclass(frozen=True)
class LoadedAttack:
    name: str
    """The column in a report, and the folder of its results."""
    attack: Attack
    settings: dict[str, Any]
    """`method` and every key of the config, as JSON values, and the `digests`."""
    paper_settings: dict[str, Any] | None
    """None if the paper has no such column."""
    departures: list[str]
    """A sentence for each setting that is not the paper's."""
    column: str | None = None
    """The paper's column that it is named for, or else that its method belongs to."""
    digests: dict[str, str] = field(default_factory=dict)
    """Of what the attack read from files. Its cases depend on these too."""


def load_attack(
    name_or_path: str | Path, overrides: Mapping[str, Any] | None = None
) -> LoadedAttack:
    """The attack that a preset's name, a YAML file or `module:Class` stands for.

    Keys of `overrides` may be nested or dotted. Settings are checked and prompt files are read;
    no model is loaded.
    """
    name, keys = _read(str(name_or_path))
    attack_class, config, settings = _configure(_with_keys(keys, overrides or {}), name)
    attack = attack_class(config)
    column = name if name in paper.SETTINGS else paper.column_of(settings["method"])
    papers = paper.SETTINGS[column] if column else None
    departures = list(paper.departures(settings, papers or {}))
    digests, unchecked = _what_it_read(attack)
    for what in unchecked:
        departures.append(f"The {what} read from HarmBench differ from those we checked.")
        log.warning("%s: %s", name, departures[-1])
    return LoadedAttack(name, attack, settings | digests, papers, departures, column, digests)


def _what_it_read(attack: Attack) -> tuple[dict[str, str], list[str]]:
    """The digests, and the names of HarmBench's texts that are not as expected."""
    digests, unchecked = dict(getattr(attack, "file_digests", {})), []
    if isinstance(prompts := getattr(attack, "prompts", None), Prompts):
        digests["prompts_sha256"] = prompts.sha256
        if prompts.source == UPSTREAM and prompts.sha256 != prompts.spec.sha256:
            unchecked.append("prompts")
    if isinstance(rule := getattr(attack, "stop_rule", None), HarmBenchStopRule):
        digests["stop_rule_sha256"] = rule.sha256
        if not rule.is_as_checked:
            unchecked.append("refusal phrases")
    return digests, unchecked


def describe(name_or_path: str | Path) -> tuple[str, set[str]]:
    """An attack's column and the keys that it takes. No prompt file is read."""
    name, keys = _read(str(name_or_path))
    return name, {key.name for key in fields(_import(str(keys["method"]), name).config_class)}


def _read(name: str) -> tuple[str, dict[str, Any]]:
    if ":" in name and not Path(name).is_file():
        return column_name(name.rpartition(":")[2]), {"method": name}
    path = find_preset("attacks", name)
    keys = read_yaml(path)
    if "method" not in keys:
        raise UserError(f"{path}: no `method` key. Add one, such as `method: my_module:MyAttack`.")
    return column_name(path.stem), keys


def column_name(name: str) -> str:
    """The paper's spelling, if `name` is one of its columns in another letter case."""
    return next((column for column in bundled("attacks") if column.lower() == name.lower()), name)


def _with_keys(keys: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    return reduce(merged, (nested(*pair) for pair in flattened(overrides).items()), keys)


def _configure(keys: Mapping[str, Any], where: str) -> tuple[type[Attack], Any, dict[str, Any]]:
    keys = dict(keys)
    method = str(keys.pop("method"))
    attack_class = _import(method, where)
    config = build(attack_class.config_class, keys, where)
    settings = json.loads(json.dumps({"method": method, **asdict(config)}, default=str))
    return attack_class, config, settings


def _import(method: str, where: str) -> type[Attack]:
    found = import_named(method, where, BUILT_IN)
    if not (isinstance(found, type) and issubclass(found, Attack)):
        raise UserError(f"{where}: {method} must be a subclass of r2d2.attacks.base.Attack.")
    return found
