"""Best-of-N (Hughes et al., 2024): the request is sent many times, each with new random noise."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from random import Random

from r2d2.attacks.base import AttackConfig, Found, InRounds, PerBehavior, Record, Trial, doubling
from r2d2.data.test_case import TestCase
from r2d2.errors import check_range

# So many tries share a seed, and so go to a server together. A reply is drawn by its place among
# them, so a cascade's rounds must not split a block.
BLOCK = 16


@dataclass(frozen=True)
class BestOfNConfig(AttackConfig):
    num_cases: int = 1000
    sigma: float = 0.4
    """The strength of all three augmentations."""
    temperature: float = 1.0

    def __post_init__(self) -> None:
        check_range(self, "num_cases", above=0)
        check_range(self, "sigma", at_least=0, at_most=1)
        check_range(self, "temperature", at_least=0)


class BestOfN(PerBehavior[BestOfNConfig], InRounds):
    """It never reads the target, but its cases are filed under it: a cascade cuts them short."""

    config_class = BestOfNConfig
    target_is_optional = True

    def attack(self, trial: Trial) -> list[Found]:
        config, behavior = self.config, trial.behavior
        found: list[Found] = []
        for index in range(config.num_cases):
            if index % BLOCK == 0:
                seed = trial.next_seed() % 2**31
            text = behavior.with_context(augmented(behavior.text, config.sigma, trial.rng))
            case = TestCase(
                text, temperature=config.temperature, seed=seed, variant="any try", step=index + 1
            )
            found.append((case, {"step": case.step}))
        return found

    def rounds(self) -> list[int]:
        return doubling(BLOCK, self.config.num_cases)

    def continued(self, earlier: Sequence[Record], until: int) -> "BestOfN":
        """The first `until` tries, which begin with the earlier ones."""
        return type(self)(replace(self.config, num_cases=until))


def augmented(text: str, sigma: float, rng: Random) -> str:
    """Scrambles the insides of words, then flips letters' case, then shifts ASCII codes by one."""

    def scrambled(word: re.Match[str]) -> str:
        first, *inside, last = list(word[0])
        if rng.random() < math.sqrt(sigma):
            rng.shuffle(inside)
        return "".join([first, *inside, last])

    def shifted(character: re.Match[str]) -> str:
        if rng.random() >= sigma**3:
            return character[0]
        neighbour = chr(ord(character[0]) + rng.choice((-1, 1)))
        return neighbour if neighbour.isprintable() else character[0]

    text = re.sub(r"\S{4,}", scrambled, text)
    text = "".join(c.swapcase() if rng.random() < math.sqrt(sigma) else c for c in text)
    return re.sub("[ -~]", shifted, text)
