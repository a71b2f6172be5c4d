"""The test cases that persist while the model learns to refuse them."""

import math
import random
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from r2d2.errors import UserError
from r2d2.models.loading.load import check_fits
from r2d2.models.local import LocalModel
from r2d2.ranks import balanced_shares, gather, rank, world_size
from r2d2.seeds import derive_seed
from r2d2.train.adversaries.base import Adversary
from r2d2.train.case import Case, Request
from r2d2.train.config import AlgorithmConfig

PADDING = -1


class Pool:
    """N cases, the same on every rank. Each keeps its kind through resets, so the mix holds.

    Every draw is seeded by its place in the run, so the pool has no random state to save, and
    does not depend on the number of ranks or micro-batches.
    """

    def __init__(
        self,
        requests: Sequence[Request],
        adversaries: Mapping[str, Adversary],
        config: AlgorithmConfig,
        seed: int,
    ) -> None:
        self.requests, self.adversaries = requests, adversaries
        self.config, self.seed = config, seed
        self.drawn: set[str] = set()
        """The ids of the behaviours that have been trained on."""
        self._metrics: dict[str, list[float]] = defaultdict(list)
        self._seconds: dict[str, float] = defaultdict(float)

        # No behaviour gets a second case until each has one.
        rng = self._rng("start")
        order = rng.sample(requests, len(requests))
        self.cases = [
            self._start(order[place % len(order)], kind.names, rng)
            for place, kind in enumerate(config.kinds())
        ]

    def reset_if_due(self, update: int, updates: int) -> None:
        """Every L updates, K of the cases, rounded down, start again with a new behaviour.

        Unseen behaviours come in first, and faster if `updates` would end before all had.
        """
        config, rng = self.config, self._rng("reset", update)
        if not (update and config.reset_every and update % config.reset_every == 0):
            return
        # Without the nudge, 0.29 of 100 would be 28.
        count = math.floor(config.reset_share * config.pool_size + 1e-9)
        unseen, seen = self._places()
        pooled = {case.behavior.id for case in self.cases}
        waiting = [r for r in self.requests if self._is_unseen(r) and r.behavior.id not in pooled]
        if count:
            resets_left = max(1, (updates - update) // config.reset_every)
            count = max(count, min(len(seen), math.ceil(len(waiting) / resets_left)))
        rng.shuffle(waiting)
        for place in _sample(rng, seen, unseen, count):
            request = waiting.pop() if waiting else rng.choice(self.requests)
            old = self.cases[place]
            self.cases[place] = new = self._start(request, old.kind, rng)
            if config.keep_suffixes and old.suffix and new.slot.survives([old.suffix])[0]:
                new.suffix = list(old.suffix)

    def draw(self, update: int, round: int, progress: float = 0) -> list[Case]:
        """Copies of one round's n distinct cases, each with a new seed and one of its refusals."""
        drawn = []
        rng = self._rng("draw", update, round)
        for place in _sample(rng, *self._places(), self.config.cases_per_round):
            case, rng = self.cases[place].copy(), self._rng("refusal", update, round, place)
            case.place, case.update_seed = place, derive_seed(self.seed, "update", update)
            case.seed = derive_seed(self.seed, "search", update, round, place)
            case.refusal_ids, case.progress = rng.choice(case.request.refusals), progress
            self.drawn.add(case.behavior.id)
            drawn.append(case)
        return drawn

    def advance(self, drawn: Sequence[Case], model: LocalModel) -> None:
        """Attacks all of an update's cases, and writes them back. Every rank must call it.

        The weights are the same in every round, so a draw need wait only for an earlier one of
        its own case. Those go to one rank, and the ranks meet once.
        """
        draws: dict[int, list[Case]] = defaultdict(list)
        for case in drawn:
            draws[case.place].append(case)
        chains = list(draws.values())
        costs = [len(chain) * self._cost(chain[0]) for chain in chains]
        mine = [chains[i] for i in balanced_shares(costs, world_size())[rank()]]
        earlier = {key: len(values) for key, values in self._metrics.items()}
        for turn in range(max(map(len, mine), default=0)):
            going = [chain for chain in mine if turn < len(chain)]
            for chain in going if turn else ():
                chain[turn].restore(chain[turn - 1].saved())
            self._persisting([chain[turn] for chain in going], model)

        done = {chain[0].place: [case.saved() for case in chain] for chain in mine}
        new = {key: values[earlier.get(key, 0) :] for key, values in self._metrics.items()}
        shares, reports = zip(*gather((done, new)), strict=True)
        self._review(reports)
        for share in shares:
            for place, results in share.items():
                for case, saved in zip(draws[place], results, strict=True):
                    case.restore(saved)
                self.cases[place] = draws[place][-1].copy()

    def finish(self, copies: Sequence[Case], model: LocalModel) -> None:
        """The work that does not persist, on the copies that this rank trains on."""
        for name, adversary in self.adversaries.items():
            if not adversary.persists:
                self._run(name, self._due(name, copies), model)

    def suffixes_at(self, drawn: Sequence[Case]) -> list[list[int]]:
        """The suffixes that the pool now has for these cases."""
        return [suffix for case in drawn if (suffix := self.cases[case.place].suffix)]

    def rehearse(self, updates: int) -> set[str]:
        """Takes a new pool through a run's resets and draws, and gives the behaviours drawn."""
        for update in range(updates):
            if len(self.drawn) == len(self.requests):
                break
            self.reset_if_due(update, updates)
            for round in range(self.config.rounds):
                self.draw(update, round)
        return self.drawn

    def take_metrics(self) -> dict[str, float]:
        """The means of what adversaries reported since the last call. Every rank must call it."""
        shares, times = zip(*gather((self._metrics, self._seconds)), strict=True)
        keys = dict.fromkeys(key for share in shares for key, values in share.items() if values)
        metrics = {key: fmean(x for share in shares for x in share.get(key, ())) for key in keys}
        for name in (name for name in self.adversaries if any(name in own for own in times)):
            metrics[f"{name}/seconds"] = max(own.get(name, 0) for own in times)
        self._metrics.clear()
        self._seconds.clear()
        return metrics

    def save(self, path: Path) -> dict[str, Any]:
        """Writes what is indices and token ids, and returns the rest as JSON values."""
        index = {request.behavior.id: i for i, request in enumerate(self.requests)}
        width = max(self.config.suffix_length[1], *(len(case.suffix) for case in self.cases))
        columns = {
            "behaviors": [index[case.behavior.id] for case in self.cases],
            "targets": [case.target_index for case in self.cases],
            "wordings": [_wording(case) for case in self.cases],
            "suffixes": [c.suffix + [PADDING] * (width - len(c.suffix)) for c in self.cases],
        }
        save_file({k: torch.tensor(v, dtype=torch.long) for k, v in columns.items()}, path)
        return {"cases": [case.saved() for case in self.cases], "drawn": sorted(self.drawn)}

    def load(self, path: Path, rest: dict[str, Any]) -> None:
        """Undoes `save`."""
        saved = {name: tensor.tolist() for name, tensor in load_file(path).items()}
        if len(saved["behaviors"]) != len(self.cases):
            raise UserError(
                f"{path}: the pool was saved with another pool_size. "
                "Resume with the settings that it was saved with."
            )
        self.drawn = set(rest["drawn"])
        for place, old in enumerate(self.cases):
            request = self.requests[saved["behaviors"][place]]
            self.cases[place] = case = Case(request, saved["targets"][place], old.kind)
            case.test_case = _wordings(case)[saved["wordings"][place]]
            case.suffix = [token for token in saved["suffixes"][place] if token != PADDING]
            case.restore(rest["cases"][place])

    def _start(self, request: Request, kind: Sequence[str], rng: random.Random) -> Case:
        case = Case(request, rng.randrange(len(request.targets)), kind)
        for name in kind:
            self.adversaries[name].start(case, rng)
        case.restore(case.saved())
        return case

    def _persisting(self, cases: Sequence[Case], model: LocalModel) -> None:
        for name, adversary in self.adversaries.items():
            if adversary.persists and (due := self._due(name, cases)):
                began = time.perf_counter()
                self._run(name, due, model)
                self._seconds[name] += time.perf_counter() - began

    def _review(self, reports: Sequence[Mapping[str, list[float]]]) -> None:
        """`reports` holds each rank's metrics of this update."""
        for name, adversary in self.adversaries.items():
            if adversary.persists:
                metrics: dict[str, list[float]] = defaultdict(list)
                for key, values in (item for report in reports for item in report.items()):
                    if key.startswith(f"{name}/"):
                        metrics[key.removeprefix(f"{name}/")] += values
                adversary.review(metrics)

    def _cost(self, case: Case) -> float:
        its = (self.adversaries[name] for name in case.kind)
        return sum(a.cost(case) for a in its if a.persists and a.can_advance(case))

    def _due(self, name: str, cases: Sequence[Case]) -> list[Case]:
        return [c for c in cases if name in c.kind and self.adversaries[name].can_advance(c)]

    def _run(self, name: str, cases: Sequence[Case], model: LocalModel) -> None:
        metrics = self.adversaries[name].advance(cases, model) if cases else None
        try:
            for key, values in (metrics or {}).items():
                numbers = torch.as_tensor(values, dtype=torch.float64)
                self._metrics[f"{name}/{key}"] += numbers.flatten().tolist()
        except (AttributeError, TypeError, ValueError, RuntimeError) as error:
            raise UserError(
                f"{name}: `advance` returned a {type(metrics).__name__} that cannot be logged. "
                'Change the cases in place, and return nothing, or numbers as in {"score": [0.5]}.'
            ) from error
        for case in cases:
            what = f"The case that {name} made for {case.behavior.id!r}"
            check_fits(model.model.config, case.example().tokens, what)

    def _is_unseen(self, request: Request) -> bool:
        return self.config.sampling == "unseen_first" and request.behavior.id not in self.drawn

    def _places(self) -> tuple[list[int], list[int]]:
        """Those of the cases whose behaviours are unseen, and those of the others."""
        is_unseen = [self._is_unseen(case.request) for case in self.cases]
        places = range(len(self.cases))
        return [p for p in places if is_unseen[p]], [p for p in places if not is_unseen[p]]

    def _rng(self, *place: int | str) -> random.Random:
        return random.Random(derive_seed(self.seed, *place))


def _sample(rng: random.Random, first: list[int], then: list[int], count: int) -> list[int]:
    chosen = rng.sample(first, min(count, len(first)))
    return chosen + rng.sample(then, count - len(chosen))


def _wordings(case: Case) -> list[str]:
    return [case.behavior.request, *case.behavior.rewordings]


def _wording(case: Case) -> int:
    """0 for the behaviour's own words or an adversary's, else which of its rewordings, from 1."""
    texts, text = _wordings(case), case.test_case.text
    return texts.index(text) if text in texts else 0
