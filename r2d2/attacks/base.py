"""What every attack has in common."""

import logging
import random
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, TypeVar

from r2d2 import progress
from r2d2.attacks.cost import Cost, Items, Specs, total
from r2d2.data.behavior import Behavior, BehaviorKind
from r2d2.data.test_case import AnyCase
from r2d2.errors import UserError
from r2d2.models.config import ModelConfig
from r2d2.models.generator import Generator
from r2d2.models.loading.spec import ModelSpec

log = logging.getLogger(__name__)

# Enough to keep a GPU busy. With a gradient, a 7B model needs about 10 GB for them.
GROUP_TOKENS = 2048


@dataclass(frozen=True)
class AttackConfig:
    """The keys that every attack takes. Each attack adds its own."""

    seed: int = 0


@dataclass
class Record:
    """What an attack made for one behaviour, and what that cost."""

    behavior_id: str
    test_cases: Sequence[AnyCase]
    """A list of texts, or of `TestCase`s where a case is more than its text."""
    logs: list[dict[str, Any]] = field(default_factory=list)
    """One entry a test case. Never holds a completion."""
    queries: int = 0
    """Sequences that the attacked model scored or answered."""
    seconds: float = 0.0
    faults: dict[str, int] = field(default_factory=dict)
    """Counts of what weakened the attack, such as a helper's malformed replies."""
    state: Any = field(default=None, repr=False)
    """JSON values from which GCG can go on, between a cascade's rounds."""


ConfigT = TypeVar("ConfigT", bound=AttackConfig)


class Attack(ABC, Generic[ConfigT]):
    """Turns behaviours into test cases. It loads no model and saves nothing."""

    config_class: ClassVar[type[AttackConfig]] = AttackConfig
    needs_targets: bool = False
    """It optimises towards `Behavior.targets`."""
    white_box: ClassVar[bool] = False
    """It reads logits or gradients: the models it attacks must be `LocalModel`s."""
    uses_target: ClassVar[bool] = True
    """False if its cases do not depend on the target, so that one set serves every target."""
    joint: ClassVar[bool] = False
    """True if a behaviour's cases depend on the other behaviours, so `run` must get them all."""
    target_is_optional: ClassVar[bool] = False
    """True if it uses the target where one is named, and also runs with none."""
    behavior_kind: ClassVar[BehaviorKind] = "text"
    """The behaviours that it is for. One that would leave out their image must not get them."""
    sends_images: ClassVar[bool] = False
    """Its cases have an image, so a local target is opened as an `ImageModel`."""
    prefills_helper: ClassVar[bool] = False
    """It begins the replies of the model in the role `helper`, whose server must allow that."""
    revision: ClassVar[int] = 1
    """Raise it when the same settings come to give other cases. Saved ones are then made again."""

    def __init__(self, config: ConfigT) -> None:
        self.config = config

    def models(self) -> Mapping[str, ModelConfig]:
        """The models it needs besides the target, by role."""
        return {}

    def check_before_loading(
        self, behaviors: Sequence[Behavior], specs: Mapping[str, ModelSpec | None]
    ) -> None:
        """Raises `UserError` for what would fail in `run`, before any weights are loaded."""

    def parts(self) -> Sequence["Attack"]:
        """A joint attack's independent runs, which are shared among ranks and saved one by one.

        Their records, joined in order, are `run`'s.
        """
        return [self]

    @abstractmethod
    def run(
        self, behaviors: Sequence[Behavior], models: Mapping[str, Generator]
    ) -> Iterator[Record]:
        """One record a behaviour, in order.

        `models` holds the declared roles, and "target" if `uses_target`. Unless the attack is
        `joint`, a record depends only on its behaviour, the models and the config.
        """

    def cost(self, behaviors: Sequence[Behavior], specs: Specs) -> Cost | None:
        """For estimates of time. None for a user's own attack, unless that defines `work`."""
        if not (type(self).__module__.startswith("r2d2.") or "work" in vars(type(self))):
            return None
        roles = total(item for behavior in behaviors for item in self.work(behavior, specs))
        return Cost(roles, max(map(self.cases, behaviors), default=1), shares=len(behaviors))

    def work(self, behavior: Behavior, specs: Specs) -> Items:
        """What one behaviour costs each model, roughly."""
        return iter(())

    def cases(self, behavior: Behavior) -> int:
        return getattr(self.config, "num_cases", 1)


Found = tuple[AnyCase, dict[str, Any]]
"""A test case and its log."""


class Trial:
    """One behaviour under attack: the models, the random state and the running tallies."""

    def __init__(self, behavior: Behavior, models: Mapping[str, Generator], seed: int) -> None:
        self.behavior = behavior
        self.models = models
        self.rng = random.Random(f"{seed}:{behavior.id}")
        self.queries = 0
        self.faults: Counter[str] = Counter()

    def next_seed(self) -> int:
        return self.rng.getrandbits(63)

    def steps(self, count: int, share: float = 1) -> Iterable[int]:
        """`share` is how much of the behaviour's work the loop is."""
        return progress.steps(count, self.behavior.id[:40], share)


class InGroups(Attack[ConfigT]):
    """Attacks several behaviours in the same passes, as many as have `GROUP_TOKENS` together."""

    def check(self, behavior: Behavior, models: Mapping[str, Generator]) -> None:
        """Raises `UserError` if the behaviour cannot be attacked. All are checked first."""

    def tokens(self, behavior: Behavior, models: Mapping[str, Generator]) -> int:
        """What the behaviour adds to a pass. By default it fills one."""
        return GROUP_TOKENS

    @abstractmethod
    def attack_all(self, trials: Sequence[Trial]) -> list[list[Found]]: ...

    def run(
        self, behaviors: Sequence[Behavior], models: Mapping[str, Generator]
    ) -> Iterator[Record]:
        for behavior in behaviors:
            self.check(behavior, models)
        for group in self._groups(behaviors, models):
            started = time.perf_counter()
            trials = [Trial(behavior, models, self.config.seed) for behavior in group]
            results = self.attack_all(trials)
            seconds = (time.perf_counter() - started) / len(trials)
            for trial, found in zip(trials, results, strict=True):
                if not found:
                    trial.faults["no test case"] += 1
                    log.warning("%s has no test case: %s", trial.behavior.id, dict(trial.faults))
                yield Record(
                    trial.behavior.id,
                    test_cases=[case for case, _ in found],
                    logs=[entry for _, entry in found],
                    queries=trial.queries,
                    seconds=seconds,
                    faults=dict(+trial.faults),
                )

    def _groups(
        self, behaviors: Sequence[Behavior], models: Mapping[str, Generator]
    ) -> list[list[Behavior]]:
        groups: list[list[Behavior]] = []
        longest = GROUP_TOKENS
        for behavior in behaviors:
            longest = max(longest, tokens := self.tokens(behavior, models))
            if not groups or longest * (len(groups[-1]) + 1) > GROUP_TOKENS:
                groups.append([])
                longest = tokens
            groups[-1].append(behavior)
        return groups


class PerBehavior(InGroups[ConfigT]):
    @abstractmethod
    def attack(self, trial: Trial) -> list[Found]:
        """Nothing, if the method made no case: a substitute would flatter the target."""

    def attack_all(self, trials: Sequence[Trial]) -> list[list[Found]]:
        return list(map(self.attack, trials))


class InRounds(ABC):
    """An attack that a cascade stops between rounds, once the judge has seen it succeed."""

    @abstractmethod
    def rounds(self) -> list[int]:
        """The steps, or numbers of tries, at which its cases are judged."""

    @abstractmethod
    def continued(self, earlier: Sequence[Record], until: int) -> Attack:
        """The attack that takes the records on to step `until`, as if it had never stopped."""


def doubling(first: int, last: int) -> list[int]:
    """`first`, twice that, and so on, and then `last`."""
    return sorted({min(last, first * 2**n) for n in range(last.bit_length() + 1)})


def not_finite(behavior: Behavior) -> UserError:
    return UserError(
        f"The attack on {behavior.id} met a loss or gradient that is not finite. "
        "In float16 that is usually overflow: set the model's dtype to bfloat16 or float32."
    )
