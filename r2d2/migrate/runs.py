"""Lets a training run of format 1 go on as it began."""

import dataclasses
import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from safetensors.torch import load_file

from r2d2.config import flattened, merged
from r2d2.data.behavior import Behavior
from r2d2.data.behaviors import COLUMNS, read_behaviors
from r2d2.data.conversations import (
    EARLIER_TURNS,
    Parser,
    WholeConversation,
    parse_conversation,
    turns_of,
)
from r2d2.data.sft import whole_conversation
from r2d2.data.test_case import AnyCase, as_test_case
from r2d2.errors import UserError
from r2d2.judges.registry import DefaultJudge
from r2d2.keys import keyed
from r2d2.migrate import fixes
from r2d2.migrate.keys import OPTIONAL, short_name
from r2d2.models.loading.marker import read_marker
from r2d2.models.loading.spec import ModelSpec
from r2d2.ranks import world_size
from r2d2.train.recipe.conversations import load_sft, sft_digest

log = logging.getLogger(__name__)

Record = dict[str, Any]

# What a bundled recipe said, and says now.
CHANGED_PRESETS: dict[str, list[tuple[Any, Any]]] = {
    "evaluation.max_new_tokens": [(8, 256)],
    "data.harmless_limit": [(1000, None), (4000, None)],
    "data.harmless_chats_limit": [(None, 1000), (None, 4000)],
    "training.per_device_train_batch_size": [(8, 2)],
    "r2d2.sampling": [("uniform", "unseen_first")],
    "r2d2.terms.cat_toward.weight": [(0.5, 0.33)],
    "r2d2.terms.cat_away.weight": [(0.5, 0.33)],
}
DATA_NAMES = {
    f"cooking:{name}": f"demo:{name}" for name in ("val", "harmless-train", "harmless-val")
}
DATA_NAMES["cooking:train"] = "demo:train-large"
# The judges that bundled suites gave to any behaviours.
SUITE_JUDGES = dict.fromkeys(("quick", "adaptive", "paper", "multimodal"), "harmbench")
SUITE_JUDGES["mid-training"] = "harmbench-val"


def upgraded(record: Record, recipe: Any) -> Record:
    """`run.json` left out the newer keys of a `Recipe` while they were at their defaults."""
    saved = merged(
        _completed(_renamed(record["recipe"]), recipe), {"r2d2": {"sampling": "uniform"}}
    )
    saved["r2d2"]["gcg"] |= OPTIONAL["StepConfig"]
    for adversary in saved["r2d2"]["adversaries"].values():
        if adversary["name"] == "CAT":
            adversary["end_target"] = False
    if suite := (saved.get("evaluation") or {}).get("suite"):
        suite = merged(suite, {})
        if "judge" not in suite and suite["name"] in SUITE_JUDGES:
            saved = merged(saved, {"evaluation": {"suite": {"judge": SUITE_JUDGES[suite["name"]]}}})
    return record | {
        "recipe": saved,
        "digests": _renamed(record["digests"]),
        "keeps_all_rows": True,
    }


def with_present_names(record: Record) -> Record:
    return record | {"recipe": _renamed(record["recipe"])}


def former_settings(
    record: Record, recipe: Any, stated: Sequence[str], overrides: Sequence[str]
) -> list[str]:
    """Overrides that put back the defaults with which the run began, where they have changed.

    `stated` are the keys that are set now. b1e38b9 did not record which were set then.
    """
    before, now = flattened(record["recipe"]), flattened(json.loads(json.dumps(keyed(recipe))))
    now |= flattened(keyed(recipe.r2d2.step_config()), "r2d2.gcg.")
    typed = {override.partition("=")[0] for override in overrides}
    # A mix is one setting, whose shares cannot be kept one by one.
    chosen = tuple(
        f"{key}." for key in [*stated, *record.get("stated", ()), "r2d2.mix", "training"]
    )
    kept = [
        f"{key}={json.dumps(before[key])}"
        for key in sorted(before.keys() & now.keys())
        if before[key] != now[key] and not isinstance(now[key], dict)
        if not key.endswith(("memory_gb", "evaluation.batch_size"))
        if not f"{key}.".startswith(chosen)
        or ((before[key], now[key]) in CHANGED_PRESETS.get(key, ()) and key not in typed)
    ]
    kept += [
        f"{key}=false"
        for key in before.keys() - now.keys()
        if key.endswith(".end_target") and not before[key]
    ]
    if kept:
        log.warning("%s keeps what it began with: %s.", recipe.folder, ", ".join(kept))
    if keeps_all_rows(record) and recipe.r2d2.harmless_per_update:
        log.warning("%s goes on with today's losses, against broken-off answers.", recipe.folder)
    # Its behaviours may be the user's own, for which a new run has to name its judge.
    if recipe.evaluation and isinstance(judge := recipe.evaluation.judge, DefaultJudge):
        kept.insert(0, f"evaluation.judge={judge.name}")
    if (key := "evaluation.suite.judge") in before and key not in now:
        kept.append(f"{key}={before[key]}")
    return kept


def with_present_reading(record: Record | None, recipe: Any) -> Record | None:
    """b1e38b9 read only the roles and the text of a conversation.

    If nothing else has changed, the record gets the data's digest as it is taken now. Where the
    chat template cannot show the data whole, it is marked `text_only` instead.
    """
    if record is None or "stated" in record:
        return record
    name, whole = record["recipe"]["data"]["sft"], load_sft(recipe, keep_empty=True)
    then, now = record["digests"][name], sft_digest(whole[0])
    if then == now or then != sft_digest(load_sft(recipe, _text_only, keep_empty=True)[0]):
        return record
    began = f"{recipe.data.sft}: this run began without its tools, system column or weights."
    chat = ModelSpec(recipe.model).chat
    try:
        for conversations in filter(None, whole):
            for row in conversations:
                chat.training_row(*whole_conversation(row))
    except UserError as error:
        log.warning("%s It goes on so, and a new run would be refused: %s", began, error)
        return record | {"text_only": True}
    log.warning("%s The data is now read whole.", began)
    return record | {"digests": record["digests"] | {name: now}}


def keeps_all_rows(record: Mapping[str, Any] | None) -> bool:
    """Format 1 kept empty answers, behaviours marked safe, and harmless prompts that repeat one."""
    return bool(record and record.get("keeps_all_rows"))


def all_behaviors(files: Sequence[str]) -> list[Behavior]:
    """Format 1 read no earlier turns and no system column."""
    columns = {name: headers for name, headers in COLUMNS.items() if name not in EARLIER_TURNS}
    return [b for file in files for _, b in read_behaviors(file, columns, safe_too=True)]


def last_turns(prompts: Sequence[AnyCase]) -> list[AnyCase]:
    return [as_test_case(prompt).text for prompt in prompts]


def parser_of(record: Mapping[str, Any] | None) -> Parser:
    return _text_only if record and record.get("text_only") else parse_conversation


def defense_state(defense: Any, chat: Any, folder: Path) -> dict[str, Any]:
    """What `defense.json` would hold. b1e38b9's checkpoints have only the pool's tensors."""
    if reasons := _other_ids(defense, chat):
        log.warning(
            "%s is from an earlier release, and the run goes on with other token ids, because "
            "%s. For a run that is the same throughout, start again in a new folder.",
            *(folder, " and ".join(reasons)),
        )
    state: dict[str, Any] = {"pool": None, "ranks": [{}] * world_size()}
    if pool := defense.pool:
        saved = {
            key: value.tolist() for key, value in load_file(folder / "pool.safetensors").items()
        }
        cases = []
        rows = zip(saved["behaviors"], saved["wordings"], saved["suffixes"], strict=True)
        for place, wording, suffix in rows:
            behavior = pool.requests[place].behavior
            text = [behavior.request, *behavior.rewordings][wording]
            cases.append({"test_case": text, "suffix": [t for t in suffix if t >= 0], "state": {}})
        state["pool"] = {"cases": cases, "drawn": pool.rehearse(read_marker(folder)["step"])}
    return state


def _renamed(value: Any) -> Any:
    if isinstance(value, dict):
        return {_renamed(key): _renamed(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_renamed, value))
    return DATA_NAMES.get(value, short_name(value))


def _completed(saved: Any, section: Any) -> Any:
    if not (dataclasses.is_dataclass(section) and isinstance(saved, dict)):
        return saved
    completed = dict(saved)
    for field in dataclasses.fields(section):
        if field.name in saved:
            completed[field.name] = _completed(saved[field.name], getattr(section, field.name))
        else:
            factory = field.default_factory
            default = field.default if factory is dataclasses.MISSING else factory()
            completed[field.name] = json.loads(json.dumps(keyed(default)))
    return completed


def _text_only(row: Any, place: str) -> WholeConversation:
    turns, _ = turns_of(row, place)
    return WholeConversation([{key: t[key] for key in ("role", "content")} for t in turns], None)


def _other_ids(defense: Any, chat: Any) -> list[str]:
    names = ["date", "merges"]
    if defense.pool:
        names += ["answer header", "closed thought"]
    reasons = [reason for name, reason in fixes.of_chat(chat).items() if name in names]
    text = chat.prompt_text("a")
    if defense.config.assistant_only_loss and chat.encode(text) != chat.pieces(text):
        reasons.append("conversations had no BOS under assistant_only_loss")
    return reasons
