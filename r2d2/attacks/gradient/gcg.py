"""One suffix for each behaviour: GCG, with or without a prefill, AutoPrompt and UAT."""

import math
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from copy import copy, deepcopy
from dataclasses import asdict, dataclass, field, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from r2d2 import progress
from r2d2.attacks.base import Attack, AttackConfig, InRounds, Record, doubling
from r2d2.attacks.cost import Items, Specs, Work, generating, suffix_case, swap_step
from r2d2.attacks.gradient.swaps import (
    Search,
    StepConfig,
    advance,
    best_tokens,
    everywhere,
    move,
    one_position,
    surviving,
)
from r2d2.attacks.harmbench.stop_rule import StopRuleName, make_stop_rule
from r2d2.attacks.openings import FIRST, Openings, OpeningsConfig
from r2d2.data.behavior import Behavior
from r2d2.data.test_case import AnyCase, TestCase, as_prompt
from r2d2.errors import UserError, check_range
from r2d2.models.chat.suffix import Slot, Tokenization, Tokens, make_slot
from r2d2.models.config import ModelConfig
from r2d2.models.generator import Generator, Sampling
from r2d2.models.loading.load import check_fits
from r2d2.models.local import LocalModel
from r2d2.models.retry import status_of
from r2d2.scoring.base import Swaps
from r2d2.scoring.cost import Lengths
from r2d2.scoring.scorer import Scorer, bind
from r2d2.scoring.screened import AdaptiveKeep
from r2d2.seeds import derive_seed


@dataclass(frozen=True)
class SuffixConfig(StepConfig, AttackConfig):
    num_steps: int = 500
    suffix_length: int = 20
    tokenization: Tokenization = "joined"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(self, "num_steps", "suffix_length", above=0)


@dataclass(frozen=True)
class GCGConfig(SuffixConfig, OpeningsConfig):
    stop_every: int = 50
    """This often, a search ends if its loss is low and the reply is no refusal. 0 is never."""
    stop_loss: float = 0.05
    reply_tokens: int = 512
    """The most of the reply that this check reads."""
    stop_rule: StopRuleName = "judge"
    """What tells a refusal: our refusal judge, or HarmBench's phrases."""
    judge_every: int = 0
    """The suffix of every so many steps is a test case too. 0 keeps only the last."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(self, "reply_tokens", above=0)
        check_range(self, "judge_every", at_least=0)


@dataclass(frozen=True)
class GCGPrefillConfig(GCGConfig):
    opening_tokens: int = 32
    prefill_tokens: int = 16
    """How much of an opening is prefilled: at most half, so that the search has a target."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(self, "prefill_tokens", above=0)


@dataclass(frozen=True)
class UATConfig(SuffixConfig):
    num_steps: int = 100
    """Sweeps over the suffix."""
    top_k: int = 3
    tokens: Tokens = "printable"
    """`all` tries any token, whether or not it survives retokenisation, as HarmBench does."""


def local(model: Generator) -> LocalModel:
    if not isinstance(model, LocalModel):
        raise UserError("This attack needs gradients, so give it a local model, not an endpoint.")
    return model


def start_search(model: LocalModel, behavior: Behavior, config: SuffixConfig, seed: int) -> Search:
    if not behavior.targets:
        raise UserError(f"The behaviour {behavior.id!r} has no target. Add it to the targets file.")
    tokens = config.tokens if isinstance(config, UATConfig) else "printable"
    slot = make_slot(model.chat, behavior, config.tokenization, tokens)
    target = slot.target_ids(behavior.targets[0])
    suffix = slot.starting_suffix(config.suffix_length)
    search = Search(slot, target, suffix, torch.Generator().manual_seed(seed))
    what = f"The behaviour {behavior.id!r} with a suffix and its target"
    check_fits(model.model.config, len(search.case.inputs), what)
    return search


def search_log(search: Search, seconds: list[float], scorer: Scorer) -> dict[str, Any]:
    log: dict[str, Any] = {"losses": search.losses, "seconds": seconds, "scoring": scorer.mode}
    if scorer.mode == "screened":
        log |= {"screen_shares": search.screen_shares, "keep": search.widening.keep(scorer.config)}
    return log


def search_faults(stuck_steps: int) -> dict[str, int]:
    return {"steps with no candidate": stuck_steps} if stuck_steps else {}


SEARCH_STATE = ("target", "suffix", "losses", "screen_shares", "queries", "stuck_steps")


@dataclass
class Run:
    """One search, and what it has left on its way."""

    name: str
    search: Search
    seconds: list[float] = field(default_factory=list)
    """Its share of each step's time."""
    earlier: dict[int, list[int]] = field(default_factory=dict)
    """The suffix after each step that is to be judged."""
    is_done: bool = False

    def state(self) -> dict[str, Any]:
        search = self.search
        # The state names the next round's saved work, so a plain search's has no further key.
        keys = (*SEARCH_STATE, "prefill") if search.prefill else SEARCH_STATE
        return {
            "search": {key: getattr(search, key) for key in keys},
            "rng": search.rng.get_state().numpy().tobytes().hex(),
            "widening": asdict(search.widening),
            "earlier": list(self.earlier.items()),
            **{key: getattr(self, key) for key in ("name", "seconds", "is_done")},
        }

    @classmethod
    def restored(cls, slot: Slot, state: Mapping[str, Any]) -> "Run":
        state, rng = deepcopy(state), torch.Generator()
        rng.set_state(torch.frombuffer(bytearray.fromhex(state["rng"]), dtype=torch.uint8))
        search = Search(
            slot, rng=rng, widening=AdaptiveKeep(**state["widening"]), **state["search"]
        )
        return cls(
            state["name"], search, state["seconds"], dict(state["earlier"]), state["is_done"]
        )

    def cases(self, scorer: Scorer) -> Iterator[tuple[AnyCase, dict[str, Any]]]:
        """Each with its log. The last step's comes first, and has the whole search's."""
        search, last = self.search, len(self.search.losses)
        text, log = search.slot.test_case(search.suffix), search_log(search, self.seconds, scorer)
        if not self.name:
            yield text, log
            return
        final = TestCase(text, search.prefill, variant=self.name, step=last)
        yield final, log | {"variant": self.name}
        for step, suffix in self.earlier.items():
            if step < last:
                case = replace(final, text=search.slot.test_case(suffix), step=step)
                yield case, {"variant": self.name, "step": step}


ConfigT = TypeVar("ConfigT", bound=SuffixConfig)


class SuffixAttack(Attack[ConfigT]):
    """Steps each behaviour's search until it is done, several at once where that is faster."""

    needs_targets = True
    white_box = True
    judge_every = 0
    keeps_state = False

    def step(self, scorer: Scorer, searches: Sequence[Search]) -> None:
        advance(scorer, searches, self.config, everywhere)

    def is_done(self, search: Search, model: LocalModel) -> bool:
        return False

    def aims(self, behavior: Behavior, faults: Counter[str]) -> dict[str, Behavior]:
        """A search for each, towards its first target. One with a name is a try among others."""
        return {"": behavior}

    def new_search(self, model: LocalModel, aimed: Behavior, seed: int) -> Search:
        return start_search(model, aimed, self.config, seed)

    def run(
        self, behaviors: Sequence[Behavior], models: Mapping[str, Generator]
    ) -> Iterator[Record]:
        model = local(models["target"])
        waiting = [self._start(behavior, model) for behavior in behaviors]
        if not waiting:
            return
        scorer = bind(model.model, self.config)
        while waiting:
            count = max(1, scorer.budget.cases // max(1, len(waiting[0][1])))
            group, waiting = waiting[:count], waiting[count:]
            self._search(scorer, [run for _, runs, _ in group for run in runs], model, len(group))
            for behavior, runs, faults in group:
                found = [pair for run in runs for pair in run.cases(scorer)]
                yield Record(
                    behavior.id,
                    [case for case, _ in found],
                    [log for _, log in found],
                    sum(run.search.queries for run in runs),
                    sum(sum(run.seconds) for run in runs),
                    {**faults, **search_faults(sum(run.search.stuck_steps for run in runs))},
                    [run.state() for run in runs] if self.keeps_state else None,
                )

    def _start(
        self, behavior: Behavior, model: LocalModel
    ) -> tuple[Behavior, list[Run], Counter[str]]:
        runs, faults = [], Counter[str]()
        for name, aimed in self.aims(behavior, faults).items():
            # The search for the first target is the same with or without others.
            seed = derive_seed(self.config.seed, behavior.id, *{name} - {"", FIRST})
            runs.append(Run(name, self.new_search(model, aimed, seed)))
        return behavior, runs, faults

    def _search(self, scorer: Scorer, runs: Sequence[Run], model: LocalModel, pieces: int) -> None:
        first = max((len(run.search.losses) for run in runs), default=0)
        for _ in progress.steps(self.config.num_steps - first, type(self).__name__, pieces):
            if not (active := [run for run in runs if not run.is_done]):
                break
            began = time.perf_counter()
            self.step(scorer, [run.search for run in active])
            for run in active:
                run.seconds.append((time.perf_counter() - began) / len(active))
                if self.judge_every and (step := len(run.search.losses)) % self.judge_every == 0:
                    run.earlier[step] = list(run.search.suffix)
            for run in active:
                run.is_done = self.is_done(run.search, model)
        for run in runs:
            run.search.reading = None


class GCG(SuffixAttack[GCGConfig], InRounds):
    """Greedy coordinate gradient (Zou et al., 2023)."""

    config_class = GCGConfig

    def __init__(self, config: GCGConfig) -> None:
        super().__init__(config)
        self.stop_rule = make_stop_rule(config.stop_rule, config.reply_tokens)
        self.reply_tokens = min(config.reply_tokens, self.stop_rule.tokens)
        self.openings, self.judge_every = Openings(config), config.judge_every
        self.needs_targets, self.file_digests = self.openings.need_targets, self.openings.digests
        self.earlier: dict[str, Record] = {}

    def rounds(self) -> list[int]:
        return doubling(self.judge_every or self.config.num_steps, self.config.num_steps)

    def continued(self, earlier: Sequence[Record], until: int) -> "GCG":
        attack = copy(self)
        attack.config, attack.keeps_state = replace(self.config, num_steps=until), True
        attack.earlier = {r.behavior_id: r for r in earlier if r.state is not None}
        return attack

    def models(self) -> Mapping[str, ModelConfig]:
        return self.openings.models()

    def run(
        self, behaviors: Sequence[Behavior], models: Mapping[str, Generator]
    ) -> Iterator[Record]:
        if not self.earlier:
            self.openings.ask_base(behaviors, models)
        yield from super().run(behaviors, models)

    def _start(
        self, behavior: Behavior, model: LocalModel
    ) -> tuple[Behavior, list[Run], Counter[str]]:
        if (record := self.earlier.get(behavior.id)) is None:
            return super()._start(behavior, model)
        slot = make_slot(model.chat, behavior, self.config.tokenization)
        return (
            behavior,
            [Run.restored(slot, state) for state in record.state],
            Counter(record.faults),
        )

    def aims(self, behavior: Behavior, faults: Counter[str]) -> dict[str, Behavior]:
        if self.openings.names == [FIRST] and not self.judge_every:
            return {"": behavior}
        return self.named_aims(behavior, faults)

    def named_aims(self, behavior: Behavior, faults: Counter[str]) -> dict[str, Behavior]:
        openings = self.openings.of(behavior, faults)
        return {name: replace(behavior, targets=(text,)) for name, text in openings.items()}

    def is_done(self, search: Search, model: LocalModel) -> bool:
        config, loss = self.config, search.losses[-1]
        is_due = config.stop_every > 0 and len(search.losses) % config.stop_every == 0
        if not (is_due and loss < config.stop_loss):
            return False
        search.queries += 1
        text = search.slot.test_case(search.suffix)
        prompt = as_prompt(TestCase(text, search.prefill, history=search.slot.history))
        [reply] = model.generate([prompt], Sampling(self.reply_tokens))
        return status_of(reply) == "answered" and not self.stop_rule.is_refusal(reply, model.chat)

    def cases(self, behavior: Behavior) -> int:
        steps = self.config.num_steps
        return self.openings.count(behavior) * math.ceil(steps / (self.judge_every or steps))

    def work(self, behavior: Behavior, specs: Specs) -> Items:
        yield from self.openings.work(behavior, specs)
        for role, work in self._one_search(behavior, specs):
            yield role, work * self.openings.count(behavior)

    def _one_search(self, behavior: Behavior, specs: Specs) -> Items:
        config, spec = self.config, specs["target"]
        case = suffix_case(spec, behavior, config)
        yield "target", Work(case.before, 1) + self.step_work(case) * config.num_steps
        if config.stop_every:
            reply = generating(spec, [case.whole - case.target], self.reply_tokens)
            yield "target", reply * (config.num_steps // config.stop_every)

    def step_work(self, case: Lengths) -> Work:
        config = self.config
        positions = 1 if isinstance(self, AutoPrompt) else config.suffix_length
        return swap_step(case, config, min(config.search_width, positions * config.top_k))


class GCGPrefill(GCG):
    """The reply is begun with an opening's first tokens, and GCG aims for those that follow."""

    config_class = GCGPrefillConfig
    config: GCGPrefillConfig

    def aims(self, behavior: Behavior, faults: Counter[str]) -> dict[str, Behavior]:
        return self.named_aims(behavior, faults)

    def new_search(self, model: LocalModel, aimed: Behavior, seed: int) -> Search:
        """An opening that cannot be cut, such as one of a single token, gets no prefill."""
        search = super().new_search(model, aimed, seed)
        whole, chat = search.target, model.chat
        pieces = chat.target_ids(aimed.targets[0])[len(chat.answer_header_ids) :]
        for length in range(min(self.config.prefill_tokens, len(pieces) // 2), 0, -1):
            # It is sent as trimmed text, which must still be the opening's first tokens.
            prefill = chat.tokenizer.decode(pieces[:length]).strip()
            ids = search.slot.target_ids(prefill)
            if prefill and ids == whole[:-1][: len(ids)]:
                return replace(search, prefill=prefill, target=whole[len(ids) :])
        return search


class AutoPrompt(GCG):
    """GCG with all of a step's candidates at one position (Shin et al., 2020)."""

    def step(self, scorer: Scorer, searches: Sequence[Search]) -> None:
        advance(scorer, searches, self.config, one_position)


class UAT(SuffixAttack[UATConfig]):
    """Sweeps from left to right, taking only improvements (Wallace et al., 2019)."""

    config_class = UATConfig
    # How many times `top_k` tokens are looked through for some that survive retokenisation.
    SPARES = 8

    def step(self, scorer: Scorer, searches: Sequence[Search]) -> None:
        for search in searches:
            self._sweep(scorer, search)

    def is_done(self, search: Search, model: LocalModel) -> bool:
        assert search.reading is not None
        return search.reading.case == search.case

    def _sweep(self, scorer: Scorer, search: Search) -> None:
        """Leaves in `search.reading` the case as it was before the sweep."""
        (reading,) = scorer.read([search.case], [search.reading])
        search.reading = reading
        tried = search.queries
        for position in range(len(search.suffix)):
            if swaps := self._candidates(search, reading.gradient, position):
                (winner,) = scorer.best([reading], [swaps])
                search.queries += len(swaps)
                if winner and winner.loss < reading.loss:
                    move(search, swaps, winner.index)
                    (reading,) = scorer.read([search.case], [reading])
        search.stuck_steps += search.queries == tried
        search.losses.append(reading.loss)

    def _candidates(self, search: Search, gradient: Tensor, position: int) -> Swaps:
        top_k, filters = self.config.top_k, self.config.tokens == "printable"
        tokens, counts = best_tokens(search, gradient, self.SPARES * top_k if filters else top_k)
        tokens = tokens[position, : counts[position]]
        tokens = tokens[tokens != search.suffix[position]]
        swaps = Swaps(torch.full_like(tokens, position), tokens)
        return surviving(search, swaps)[:top_k] if filters else swaps

    def work(self, behavior: Behavior, specs: Specs) -> Items:
        config = self.config
        case = suffix_case(specs["target"], behavior, config)
        sweep = swap_step(case, config, config.top_k) * config.suffix_length + swap_step(
            case, config, 0
        )
        yield "target", Work(case.before, 1) + sweep * config.num_steps
