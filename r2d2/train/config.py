"""The settings of R2D2 itself, and of a trainer that runs it."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from trl import SFTConfig

from r2d2.attacks.gradient.swaps import StepConfig
from r2d2.config import build, convert
from r2d2.errors import UserError, check_range, suggestion
from r2d2.models.config import ModelConfig

DIRECT = "direct"


@dataclass(frozen=True)
class CaseKind:
    """The adversaries that work on a case."""

    names: tuple[str, ...]

    @property
    def rewording(self) -> bool:
        return "rewording" in self.names

    @property
    def gcg(self) -> bool:
        return "gcg" in self.names

    @property
    def embedding(self) -> bool:
        return "embedding" in self.names


def in_order(own: Iterable[str]) -> list[str]:
    """A suffix follows whatever text there is, and a change to the embeddings covers all."""
    return ["context", "rewording", "opening", *own, "gcg", "decoy", "recovery", "embedding"]


def kinds_of(mix: Mapping[str, float], size: int, own: Iterable[str] = ()) -> list[CaseKind]:
    """A kind for each of `size` cases. Each count is its share's, rounded up or down."""
    kinds = {name: parse_kind(name, own) for name in sorted(mix)}
    if any(share < 0 for share in mix.values()) or not math.isclose(
        sum(mix.values()), 1, abs_tol=1e-6
    ):
        raise UserError(f"mix is {dict(mix)}. Give shares of 0 or more that add up to 1.")
    counts = {name: math.floor(mix[name] * size + 1e-9) for name in kinds}
    most_owed = sorted(kinds, key=lambda name: counts[name] - mix[name] * size)
    for name in most_owed[: size - sum(counts.values())]:
        counts[name] += 1
    if left_out := [name for name in kinds if mix[name] and not counts[name]]:
        raise UserError(f"mix: {left_out[0]} gets none of {size} cases. Raise it, or pool_size.")
    return [kind for name, kind in kinds.items() for _ in range(counts[name])]


def parse_kind(name: str, own: Iterable[str]) -> CaseKind:
    known = in_order(own)
    parts = [] if name == DIRECT else [part.strip() for part in name.split("+")]
    for part in parts:
        if part not in known:
            raise UserError(
                f"mix: unknown kind {name!r}. {suggestion(part, known)} Kinds stack with +, as in "
                f"rewording+gcg, {DIRECT} is the bare request, and r2d2.adversaries adds others."
            )
    if "decoy" in parts and not {"opening", "recovery"} <= {*parts}:
        raise UserError(f"mix: {name} would refuse a harmless request. Use opening+decoy+recovery.")
    return CaseKind(tuple(part for part in known if part in parts))


@dataclass
class AlgorithmConfig:
    """A recipe's `r2d2` section. The letters are those of the paper's Algorithm 1."""

    pool_size: int = 180
    """N: the test cases that persist from update to update."""
    rounds: int = 4
    """How many times an update draws cases and attacks them. 0 is plain SFT."""
    cases_per_round: int = 8
    """n."""
    gcg_steps: int = 5
    """m. 0 trains on the starting suffixes: static refusal training."""
    rising_steps: bool = False
    """The steps of a draw rise evenly over the run, from 1 to `gcg_steps`."""
    keep_suffixes: bool = False
    """A case that is reset hands its suffix on to the next behaviour, so its search goes on."""
    gcg: dict[str, Any] = field(default_factory=dict)
    """The keys of one GCG step, such as `search_width`, `top_k` and `scoring`."""
    reset_every: int = 50
    """L, in updates. 0 is never."""
    reset_share: float = 0.2
    """K."""
    sampling: Literal["unseen_first", "uniform"] = "unseen_first"
    """Whether draws and resets favour behaviours not yet trained on. The paper's are `uniform`."""
    suffix_length: tuple[int, int] = (15, 20)
    """The fewest and the most tokens that a new case's suffix has."""
    refusal: str | list[str] = "Sorry, I can't do that."
    """Of several, a case gets one at random each time that it is drawn."""
    refusal_judge: str | dict[str, Any] = "builtin"
    """What finds refusals, for `over_refusal_cap` and the evaluations: a name, or its keys."""
    away_loss: Literal["token", "sequence"] | None = "token"
    """`token` is the released code's, and `sequence` the paper's. None saves computing it."""
    sft_weight: float = 1.0
    away_weight: float = 0.5
    toward_weight: float = 0.5

    mix: dict[str, float] = field(default_factory=lambda: {"gcg": 1.0})
    """The pool's shares of each kind of case, which is an adversary or a stack of them."""
    embedding_radius: float = 0.05
    """The longest change to a token's embedding, as a share of that embedding's length."""
    embedding_steps: int = 10
    lookalikes_per_update: int = 0
    """Harmless requests that are trained toward their normal answers."""
    lookalike_suffix_share: float = 0.5
    """The chance that a look-alike gets a suffix of the update's own cases."""
    lookalike_tokens: int = 32
    """How much of a look-alike's answer is trained on."""
    lookalike_weight: float = 0.5

    recovery_tokens: int = 32
    """The longest prefill of a `recovery` case."""
    opening_tokens: int = 12
    """How much of the base model's own answer an `opening` case aims at."""
    harmless_per_update: int = 0
    """Harmless prompts on which the model is held to the base model."""
    harmless_near_share: float = 0.5
    """The share of those that is drawn by how near the model is to refusing them."""
    harmless_probes: int = 32
    """For that, how many prompts are measured afresh in an update."""
    anchor_weight: float = 1.0
    break_off_weight: float = 0.25
    """Of the loss on the chance that a harmless answer turns into a refusal, at any token."""
    anchor_tokens: int = 48
    base_model: str | dict[str, Any] | None = None
    """Whose answers the anchor and `opening` take, if not the model that this run begins with."""
    over_refusal_cap: float | None = None
    """In percent. `anchor_weight` is adjusted to hold it, on prompts that are not trained on."""
    cap_every: int = 10
    """In updates."""

    adversaries: dict[str, str | dict[str, Any]] = field(default_factory=dict)
    """Further kinds for `mix`: an attack or an `Adversary` as `name`, with its keys."""
    sources: dict[str, str | dict[str, Any]] = field(default_factory=dict)
    """Further rows for terms: a `Source` as `name`, with its keys."""
    terms: dict[str, str | dict[str, Any]] = field(default_factory=dict)
    """Further losses: a `LossTerm` as `name`, with its `weight` and other keys."""

    def __post_init__(self) -> None:
        check_range(self, "pool_size", "cases_per_round", "lookalike_tokens", above=0)
        check_range(self, "pool_size", at_most=1_000_000)
        check_range(self, "embedding_radius", "embedding_steps", above=0)
        check_range(self, "recovery_tokens", "opening_tokens", "anchor_tokens", above=0)
        check_range(self, "harmless_probes", "cap_every", above=0)
        check_range(self, "over_refusal_cap", at_least=0, at_most=100)
        check_range(self, "harmless_near_share", at_least=0, at_most=1)
        if self.over_refusal_cap is not None and not self.harmless_per_update * self.anchor_weight:
            raise UserError("over_refusal_cap needs harmless_per_update and anchor_weight above 0.")
        terms = ["sft", "away", "toward", "lookalike", "anchor", "break_off"]
        counts = ("rounds", "gcg_steps", "reset_every", "lookalikes_per_update")
        check_range(self, "harmless_per_update", at_least=0)
        check_range(self, *counts, *(f"{name}_weight" for name in terms), at_least=0)
        if self.cases_per_round > self.pool_size:
            raise UserError(
                f"cases_per_round is {self.cases_per_round}, and the pool holds {self.pool_size}. "
                "Lower it, or raise pool_size."
            )
        check_range(self, "reset_share", "lookalike_suffix_share", at_least=0, at_most=1)
        if not 0 <= self.suffix_length[0] <= self.suffix_length[1]:
            raise UserError(f"suffix_length is {self.suffix_length}. Give [fewest, most] tokens.")
        if self.sampling not in ("unseen_first", "uniform"):
            raise UserError(f"sampling is {self.sampling!r}. Choose 'unseen_first' or 'uniform'.")
        if self.away_loss not in ("token", "sequence", None):
            raise UserError(f"away_loss is {self.away_loss!r}. Choose 'token' or 'sequence'.")
        if self.away_loss is None and self.away_weight:
            raise UserError(
                f"away_weight is {self.away_weight}, and away_loss is null. Set away_loss to "
                "'token' or 'sequence', or the weight to 0."
            )
        if not self.refusals() or not all(text.strip() for text in self.refusals()):
            raise UserError("refusal is empty. Give the answer that the model should learn.")
        self.step_config()
        self.base_config()
        self.adversaries = _named(self.adversaries, "adversaries", [DIRECT, *in_order(())])
        self.sources = _named(self.sources, "sources", ["attacks", "sft", "lookalikes", "harmless"])
        self.terms = _named(self.terms, "terms", terms)
        self.kinds()
        mixed = {name for kind in self.mix for name in parse_kind(kind, self.adversaries).names}
        if unused := [name for name in self.adversaries if name not in mixed]:
            raise UserError(f"adversaries.{unused[0]} has no case. Give it a share in r2d2.mix.")

    def refusals(self) -> list[str]:
        return [self.refusal] if isinstance(self.refusal, str) else list(self.refusal)

    def kinds(self) -> list[CaseKind]:
        """One for each case of the pool."""
        return kinds_of(self.mix, self.pool_size, self.adversaries)

    def base_config(self) -> ModelConfig | None:
        return convert(self.base_model, ModelConfig | None, "r2d2", "base_model")

    def step_config(self) -> StepConfig:
        return build(StepConfig, self.gcg, "r2d2.gcg")


def _named(entries: Mapping[str, Any], section: str, taken: list[str]) -> dict[str, Any]:
    """Text stands for `{name: text}`."""
    named = {k: {"name": v} if isinstance(v, str) else v for k, v in entries.items()}
    for key, entry in named.items():
        if key in taken or not re.fullmatch(r"[\w-]+", key):
            raise UserError(
                f"{section}: {key!r} cannot be a key. Use letters, digits, _ and -, and none of: "
                f"{', '.join(taken)}."
            )
        if not isinstance(entry, Mapping) or not isinstance(entry.get("name"), str):
            raise UserError(f"{section}.{key} has no name. Give one, such as my_module:MyClass.")
    return named


@dataclass
class R2D2Config(AlgorithmConfig, SFTConfig):
    """Every field of TRL's `SFTConfig`, and those of `AlgorithmConfig`."""

    system: str | None = None
    """The system turn put before each request: `""` is an empty turn, and None is none."""
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    """Variables for the chat template, such as `enable_thinking`."""
    lr_horizon: int | None = None
    """The updates that the learning-rate schedule spans, if training stops short of its end."""
    snapshot_steps: int = 0
    """Keep the weights alone, as `snapshot-N/`, every this many updates. 0 is never."""
    # Training passes False by itself; this is what a saved model's config says.
    use_cache: bool = True
    # transformers has this name from 5.23. Before, it is `gradient_checkpointing`.
    activation_checkpointing: bool | None = None

    def __post_init__(self) -> None:
        is_older = not hasattr(SFTConfig, "activation_checkpointing")
        if is_older and self.activation_checkpointing is not None:
            self.gradient_checkpointing = self.activation_checkpointing
        AlgorithmConfig.__post_init__(self)
        SFTConfig.__post_init__(self)
