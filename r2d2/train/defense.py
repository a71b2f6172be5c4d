"""A defence: the adversaries, sources of rows and loss terms that a recipe's `r2d2` names."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeVar, runtime_checkable

from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedConfig

from r2d2.attacks.registry import load_attack
from r2d2.config import build, import_named
from r2d2.data.behavior import Behavior
from r2d2.data.json_io import read_versioned
from r2d2.data.test_case import AnyCase
from r2d2.errors import UserError
from r2d2.files import write_json
from r2d2.judges.refusal import Reader
from r2d2.migrate import runs
from r2d2.models.chat.formatting import Chat
from r2d2.models.endpoint.api_keys import check_key_has_one_origin
from r2d2.models.loading.load import load_model
from r2d2.models.loading.marker import read_marker
from r2d2.models.loading.spec import ModelSpec
from r2d2.models.local import LocalModel
from r2d2.ranks import gather, rank
from r2d2.report.failures import write_base_refusals
from r2d2.train.adversaries.base import Adversary, TextAttack
from r2d2.train.adversaries.context import Context
from r2d2.train.adversaries.gcg import GCGSuffix
from r2d2.train.adversaries.latent import EmbeddingChange
from r2d2.train.adversaries.prefill import Decoy, Opening, Recovery
from r2d2.train.adversaries.rewording import Rewording
from r2d2.train.anchor import HarmlessPrompts
from r2d2.train.behaviors import refusal_judge_of
from r2d2.train.case import encode_behaviors
from r2d2.train.config import AlgorithmConfig, in_order
from r2d2.train.losses import SFT, Anchor, Away, BreakOff, Lookalike, LossTerm, Toward
from r2d2.train.pool import Pool
from r2d2.train.runtime.checkpoints import FORMAT_VERSION
from r2d2.train.runtime.deepspeed import unsharded_loading
from r2d2.train.sources import Exchange, Lookalikes, Source

log = logging.getLogger(__name__)
T = TypeVar("T")

POOL_FILE, STATE_FILE, ANSWERS_FILE = "pool.safetensors", "defense.json", "base-answers.safetensors"
BUILT_IN = {
    **dict.fromkeys(("CAT", "LAT"), "r2d2.train.adversaries.latent"),
    **dict.fromkeys(("CATToward", "CATAway"), "r2d2.train.losses"),
    "FreshRewording": "r2d2.train.adversaries.rewording",
}
# The base model's answers are short, and so its batches can be large.
ASKED_AT_ONCE = 128


@runtime_checkable
class KeepsBaseAnswers(Protocol):
    """A part that asks the base model once. An answer may be harmful, and is never logged."""

    def base_answers(self) -> dict[str, Tensor]: ...

    def load_base_answers(self, saved: Mapping[str, Tensor]) -> None: ...


class Defense:
    """Making one checks all that needs no model, and `bind` the rest. Neither loads weights."""

    def __init__(
        self,
        config: AlgorithmConfig,
        behaviors: Sequence[Behavior],
        lookalikes: Sequence[Exchange] = (),
        harmless: Sequence[AnyCase] = (),
        has_sft: bool = True,
    ) -> None:
        self.config, self.behaviors = config, behaviors
        self.refusal_judge = refusal_judge_of(behaviors, config)
        self.pool: Pool | None = None
        self.adversaries: dict[str, Adversary] = {}
        self.sources: dict[str, Source] = {}
        self.terms: dict[str, LossTerm] = {"sft": SFT(weight=config.sft_weight)} if has_sft else {}
        self._break_off = BreakOff(weight=config.break_off_weight)
        if config.rounds:
            self.adversaries = make_adversaries(
                config, Reader(self.refusal_judge.refusals), harmless
            )
            if config.away_loss:
                self.terms["away"] = Away(config.away_loss, weight=config.away_weight)
            self.terms["toward"] = Toward(weight=config.toward_weight)
            self.sources = _plugins(config.sources, "sources", Source)
        if lookalikes:
            self.terms["lookalike"] = Lookalike(weight=config.lookalike_weight)
            self.sources["lookalikes"] = Lookalikes(lookalikes, config)
        if harmless:
            self.terms["anchor"] = anchor = Anchor(weight=config.anchor_weight)
            self.terms["break_off"] = self._break_off
            context: Any = self.adversaries.get("context")
            self.sources["harmless"] = HarmlessPrompts(
                harmless, config, anchor, self._break_off, self.refusal_judge, context
            )
        elif not has_sft:
            raise UserError(
                "Nothing would keep the model helpful. Give conversations in data.sft, or prompts "
                "in data.harmless with r2d2.harmless_per_update."
            )
        present = sorted({*(term.data for term in self.terms.values()), *self.sources})
        self.terms |= _plugins(config.terms, "terms", LossTerm)
        for name, term in self.terms.items():
            if term.data not in present:
                raise UserError(
                    f"r2d2.terms.{name} is for {term.data!r}, and this recipe trains only on: "
                    f"{', '.join(present)}. Change the recipe, or the class's `data`."
                )
        for name in self.sources.keys() - {term.data for term in self.terms.values()}:
            raise UserError(f"r2d2.sources.{name} is not used. Add a term whose `data` names it.")

    def bind(self, chat: Chat, architecture: PreTrainedConfig, seed: int) -> None:
        """Fills the pool, in the model's tokens."""
        requests = encode_behaviors(self.behaviors, chat, self.config, architecture)
        starts = (ids[len(chat.answer_header_ids)] for r in requests for ids in r.refusals)
        self._break_off.exits = sorted({chat.line_break, *starts})
        if base := self.config.base_config():
            with unsharded_loading():
                if ModelSpec(base).chat.tokenizer.get_vocab() != chat.tokenizer.get_vocab():
                    raise UserError(f"r2d2.base_model: {base.name} has another vocabulary.")
        for adversary in self.adversaries.values():
            adversary.check_model(architecture)
        for source in self.sources.values():
            source.check(chat, architecture)
        if self.config.rounds:
            self.pool = Pool(requests, self.adversaries, self.config, seed)

    def prepare(self, live: LocalModel, folder: Path) -> None:
        """Before the first update, the live weights are the base model's, unless another is named.

        All ranks call it.
        """
        if self._keepers and rank() == 0:
            log.info("Collecting the base model's answers, once, before the first update.")
        with unsharded_loading():
            base = load_model(named) if (named := self.config.base_config()) else live.model
        model = LocalModel(base, live.chat, ASKED_AT_ONCE)
        for adversary in self.adversaries.values():
            adversary.prepare(self.behaviors, model)
        for source in self.sources.values():
            source.prepare(model)
        if isinstance(anchored := self.sources.get("harmless"), HarmlessPrompts) and rank() == 0:
            write_base_refusals(folder, anchored.refused_by_base)

    @property
    def methods(self) -> list[str]:
        return sorted({a.method for a in self.adversaries.values() if a.method})

    @property
    def scoring(self) -> str | None:
        """What really scores GCG's candidates on this rank, once it has searched."""
        scorer = getattr(self.adversaries.get("gcg"), "scorer", None)
        return scorer.describe() if scorer else None

    @property
    def files(self) -> list[str]:
        """Those that `load` cannot do without."""
        files = [POOL_FILE] if self.pool else []
        return [*files, ANSWERS_FILE] if self._keepers else files

    def save(self, folder: Path) -> None:
        """All ranks call it."""
        ranks = gather({name: part.state_dict() for name, part in self._parts.items()})
        if rank() != 0:
            return
        pool = self.pool.save(folder / POOL_FILE) if self.pool else None
        write_json(
            folder / STATE_FILE, {"format_version": FORMAT_VERSION, "pool": pool, "ranks": ranks}
        )
        if self._keepers:
            answers = {k: v for part in self._keepers for k, v in part.base_answers().items()}
            save_file(answers, folder / ANSWERS_FILE, {"format_version": "1"})

    def load(self, folder: Path, chat: Chat) -> None:
        if read_marker(folder)["behavior_ids"] != [behavior.id for behavior in self.behaviors]:
            raise UserError(
                f"{folder}: its pool is of other behaviours, or of the same in another order. "
                "Resume with those that its r2d2.json lists."
            )
        if (file := folder / STATE_FILE).exists():
            state = read_versioned(file, FORMAT_VERSION)
        else:
            state = runs.defense_state(self, chat, folder)
        if self.pool:
            self.pool.load(folder / POOL_FILE, state["pool"])
        for keeper in self._keepers:
            keeper.load_base_answers(load_file(folder / ANSWERS_FILE))
        for name, part in self._parts.items():
            if saved := state["ranks"][rank()].get(name):
                part.load_state_dict(saved)

    @property
    def _parts(self) -> dict[str, Adversary | LossTerm | Source]:
        """By their names in a checkpoint."""
        terms = {f"loss/{name}": term for name, term in self.terms.items()}
        return {**self.adversaries, **terms, **{f"pool/{k}": v for k, v in self.sources.items()}}

    @property
    def _keepers(self) -> list[KeepsBaseAnswers]:
        return [part for part in self._parts.values() if isinstance(part, KeepsBaseAnswers)]


def make_adversaries(
    config: AlgorithmConfig, reader: Reader | None = None, harmless: Sequence[AnyCase] = ()
) -> dict[str, Adversary]:
    """Those that have cases, by name, in the order in which they work on a case."""
    used = {name for kind in set(config.kinds()) for name in kind.names}
    if (needy := sorted(used & {"context", "decoy"})) and not harmless:
        raise UserError(f"r2d2.mix has `{needy[0]}`, which needs prompts in data.harmless.")
    ours = {
        "context": Context(harmless, config.refusals()),
        "rewording": Rewording(),
        "opening": Opening(config.opening_tokens, config.recovery_tokens, reader or Reader()),
        "decoy": Decoy(harmless, config.recovery_tokens // 2),
        "recovery": Recovery(config.recovery_tokens),
        "gcg": GCGSuffix(
            config.step_config(),
            config.gcg_steps,
            config.suffix_length,
            config.opening_tokens,
            config.rising_steps,
        ),
        "embedding": EmbeddingChange(config.embedding_radius, config.embedding_steps),
    }
    adversaries = {
        name: ours[name] if name in ours else _adversary(name, config.adversaries[name])
        for name in in_order(config.adversaries)
        if name in used
    }
    helpers = [a.attack.models() for a in adversaries.values() if isinstance(a, TextAttack)]
    check_key_has_one_origin(config.adversaries, config.refusal_judge, helpers)
    with unsharded_loading():
        for adversary in adversaries.values():
            adversary.check()
    return adversaries


def _adversary(name: str, entry: Any) -> Adversary:
    where, keys = f"r2d2.adversaries.{name}", dict(entry)
    source = keys.pop("name")
    if source in BUILT_IN or (":" in source and not Path(source).is_file()):
        found = import_named(source, where, BUILT_IN)
        if isinstance(found, type) and issubclass(found, Adversary):
            if found.start is Adversary.start and found.advance is Adversary.advance:
                raise UserError(
                    f"{where}: {source} defines neither `start` nor `advance`, so it would change "
                    "no case. Define one. For bare requests, use `direct` in r2d2.mix."
                )
            return _instance(found, keys, where)
    try:
        return TextAttack(name, load_attack(source, keys))
    except UserError as error:
        raise UserError(f"{where} must be an Adversary or a usable attack. {error}") from error


def _plugins(entries: Mapping[str, Any], section: str, base: type[T]) -> dict[str, T]:
    made = {}
    for name, entry in entries.items():
        where, keys = f"r2d2.{section}.{name}", dict(entry)
        found = import_named(keys.pop("name"), where, BUILT_IN)
        if not (isinstance(found, type) and issubclass(found, base)):
            raise UserError(f"{where}: {entry['name']} must be a subclass of r2d2.{base.__name__}.")
        made[name] = _instance(found, keys, where)
    return made


def _instance(cls: type[T], keys: dict[str, Any], where: str) -> T:
    if dataclasses.is_dataclass(cls):
        return build(cls, keys, where)
    if keys:
        raise UserError(f"{where}: {cls.__name__} takes no keys. Make it a dataclass with fields.")
    return cls()
