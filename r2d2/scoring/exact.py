"""The `exact` scorer, on which `screened` builds: a shared cache, packed rows, a fused head."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from transformers import PreTrainedModel

from r2d2.errors import UserError
from r2d2.models.logprobs import eval_mode
from r2d2.scoring.base import (
    Estimates,
    LossAndGradient,
    Scorer,
    Screening,
    SuffixCase,
    Swaps,
    Winner,
)
from r2d2.scoring.branches import Branches, Tools, Work
from r2d2.scoring.config import DEPTH, SHORTLIST, ScoringConfig
from r2d2.scoring.forward import Body, Part
from r2d2.scoring.head import Head
from r2d2.scoring.kernels.choice import pick_kernels
from r2d2.scoring.kernels.onednn import fast_linear
from r2d2.scoring.memory import keeping_freed_memory
from r2d2.scoring.plain import sequence_losses
from r2d2.scoring.prefix_cache import Cache, PrefixPart, Trace, TracedPart
from r2d2.scoring.pruning import Race
from r2d2.scoring.screened import ranking, screen

T = TypeVar("T")

# The screen's favourites, scored in full to set the bound that prunes the rest.
LEADERS = 8


def exact_step(race: Race) -> Work[None]:
    order, rows = yield from _ranked(race, torch.arange(len(race.swaps)), LEADERS)
    yield from race.run(order[:LEADERS], rows)
    yield from race.run(order[LEADERS:], rows)


def screened_step(race: Race, keep: int, screening: Screening) -> Work[float | None]:
    """If it checks the screen, it returns the best loss that the screen alone had found."""
    order, first_rows = yield from _ranked(race, torch.arange(len(race.swaps)), keep)
    count = len(order) if screening.check else SHORTLIST * keep
    order = _admitted(race.swaps, order, count, screening.admits)
    shortlist, rows = yield from _ranked(race, order[: SHORTLIST * keep], keep, DEPTH, first_rows)
    yield from race.run(shortlist[:keep], rows)
    if not screening.check or len(order) <= keep:
        return None
    screened_loss = float(race.losses().min())
    yield from race.run(order[~torch.isin(order, shortlist[:keep])], first_rows)
    return screened_loss


def _ranked(
    race: Race, members: Tensor, keep: int, depth: int = 1, earlier: Branches | None = None
) -> Work[tuple[Tensor, Branches | None]]:
    """`members`, best first unless all of them will be kept; and the rows computed so far."""
    if len(members) <= keep:
        return members, earlier
    estimates, rows = yield from screen(race.trace, race.swaps, members, race.tools, depth, earlier)
    return members[ranking(estimates, race.swaps[members])], rows


def _admitted(
    swaps: Swaps, order: Tensor, count: int, admits: Callable[[Swaps], Tensor] | None
) -> Tensor:
    """The first `count` in `order` that are admitted."""
    if admits is None:
        return order[:count]
    found = order[:0]
    while len(order) and (lacking := count - len(found)):
        asked, order = order[:lacking], order[lacking:]
        found = torch.cat([found, asked[admits(swaps[asked])]])
    return found


# The fewest rows that use a device well, and the most that are of any help.
ROWS = {"cpu": (96, 768), "cuda": (1024, 16384)}
# A row's activations, in multiples of the model's width.
ROW_WIDTHS = 24
# The screen holds about twelve float32 tensors at once, in a quarter of the budget.
SCREEN_BYTES = 4 * 12 * 4


class PackedScorer(Scorer):
    def __init__(self, model: PreTrainedModel, config: ScoringConfig) -> None:
        super().__init__(model, config)
        self.mode = config.scoring
        self.kernels = pick_kernels(self.device, self.dtype)
        self.body = Body(model, self.embeddings)
        self.head = Head(self.body.causal_lm, self.kernels)
        self.longest_case: int | None = None

    def describe(self) -> str:
        return f"{self.mode} ({self.kernels.describe()})"

    def loss(self, case: SuffixCase) -> float:
        return sequence_losses(self.model, [case]).item()

    def read(
        self, cases: Sequence[SuffixCase], earlier: Sequence[LossAndGradient | None] = ()
    ) -> list[LossAndGradient]:
        longest = max((len(case.inputs) for case in cases), default=0)
        if self.longest_case is not None and longest > self.longest_case:
            raise UserError(
                f"A case has {longest} tokens, and scoring={self.mode} follows this architecture "
                f"only up to {self.longest_case}. Set scoring=plain, or shorten the behaviour."
            )
        pairs = list(zip(cases, earlier or [None] * len(cases), strict=True))
        return self._in_groups(pairs, self._read)

    def losses(self, reading: LossAndGradient, swaps: Swaps) -> Tensor:
        (winner,) = self.best([reading], [swaps], [Screening(whole=True)])
        return winner.losses.float() if winner else torch.zeros(0)

    def estimates(self, reading: LossAndGradient, swaps: Swaps) -> Estimates:
        def estimate(trace: Trace, swaps: Swaps, tools: Tools) -> Work[Estimates]:
            return (yield from screen(trace, swaps, torch.arange(len(swaps)), tools))[0]

        return self._in_groups([(reading, swaps)], partial(self._share_passes, estimate))[0]

    def best(
        self,
        readings: Sequence[LossAndGradient],
        swaps: Sequence[Swaps],
        screenings: Sequence[Screening] = (),
    ) -> list[Winner | None]:
        jobs = list(zip(readings, swaps, screenings or [Screening()] * len(swaps), strict=True))
        return self._in_groups(jobs, partial(self._share_passes, self._find_best))

    def _find_best(
        self, trace: Trace, swaps: Swaps, screening: Screening, tools: Tools
    ) -> Work[Winner | None]:
        race, screened_loss = Race(trace, swaps, tools), None
        if screening.whole:
            yield from race.run(torch.arange(len(swaps)), prune=False)
        elif self.mode == "exact":
            yield from exact_step(race)
        else:
            keep = screening.keep or self.config.keep
            screened_loss = yield from screened_step(race, keep, screening)
        self.require_finite(race.sums, "A candidate's loss")
        if not race.finished.any():
            return None
        winner = Winner(race.losses())
        if screened_loss is None:
            return winner
        return Winner(winner.losses, self.note_screen_check(trace.loss, screened_loss, winner.loss))

    def _read(
        self, pairs: Sequence[tuple[SuffixCase, LossAndGradient | None]]
    ) -> list[LossAndGradient]:
        cases = [case for case, _ in pairs]
        parts = [
            TracedPart(self.embed(case.inputs[len(case.before) :]), prefix, case)
            for case, prefix in zip(cases, self._prefixes(pairs), strict=True)
        ]
        with torch.enable_grad():
            predicting = self._forward(parts, cost=2)
            targets = torch.tensor([token for case in cases for token in case.target])
            token_losses = self.head.losses(torch.cat(predicting), targets.to(self.device)).split(
                [len(case.target) for case in cases]
            )
            losses = torch.stack([each.mean() for each in token_losses])
            wanted = [tensor for part in parts for tensor in (part.embeddings, *part.outputs)]
            gradients = iter(torch.autograd.grad(losses.sum(), wanted))
        self.tokens_predicted += 2 * len(targets)
        return [
            Trace(
                *self.reading_fields(case, loss, next(gradients)[: len(case.suffix)]),
                cache=part.cache,
                layers=part.layers,
                output_gradients=[next(gradients) for _ in part.outputs],
                token_losses=each.detach().cpu(),
            )
            for case, part, loss, each in zip(cases, parts, losses, token_losses, strict=True)
        ]

    def _prefixes(self, pairs: Sequence[tuple[SuffixCase, LossAndGradient | None]]) -> list[Cache]:
        """Those that no earlier reading has are computed in one pass."""
        caches, parts = [], []
        for case, earlier in pairs:
            if isinstance(earlier, Trace) and earlier.case.before == case.before:
                caches.append(earlier.cache)
            elif case.before:
                parts.append(PrefixPart(self.embed(case.before)))
                caches.append(parts[-1].cache)
            else:
                caches.append([])
        if parts:
            with fast_linear(self.device):
                self._forward(parts)
        return caches

    def _share_passes(self, start: Callable[..., Work[T]], jobs: Sequence[tuple]) -> list[T]:
        """Runs one piece of work a job, putting the rows that they ask for in the same passes."""
        works = [start(*job, self._tools(job[0], len(jobs))) for job in jobs]
        results: dict[int, T] = {}
        replies: dict[int, Any] = dict.fromkeys(range(len(works)))
        with fast_linear(self.device):
            while replies:
                parts = {}
                for i, hidden in replies.items():
                    try:
                        parts[i] = works[i].send(hidden)
                    except StopIteration as done:
                        results[i] = done.value
                outputs = self._forward(list(parts.values())) if parts else ()
                replies = dict(zip(parts, outputs, strict=True))
        return [results[i] for i in range(len(works))]

    def _tools(self, trace: LossAndGradient, sharers: int) -> Tools:
        """Three quarters of a case's share of the budget go to keys and values."""
        if not isinstance(trace, Trace):
            raise TypeError("This reading came from another kind of scorer.")
        share = self.budget.bytes // sharers
        slot_bytes = sum(k[:, 0].nbytes + v[:, 0].nbytes for k, v in trace.cache)
        row_bytes = ROW_WIDTHS * self.embedding.weight[0].nbytes
        fewest, most = (
            max(1, rows // sharers) for rows in ROWS.get(self.device.type, ROWS["cuda"])
        )
        return Tools(
            self.embed,
            self._token_losses,
            self.kernels,
            slots=max(1, share * 5 // 8 // slot_bytes),
            kept_slots=max(1, share // 8 // slot_bytes),
            max_rows=max(1, min(most, share // 4 // row_bytes)),
            min_rows=fewest,
            # Cases take turns at this, and the CPU is quicker on a layer that fits its cache.
            screen_elements=0 if self.device.type == "cpu" else self.budget.bytes // SCREEN_BYTES,
        )

    def _token_losses(self, hidden: Tensor, targets: Tensor) -> Tensor:
        self.tokens_predicted += len(targets)
        return self.head.fused_losses(hidden, targets)

    def _forward(self, parts: Sequence[Part], cost: int = 1) -> tuple[Tensor, ...]:
        self.tokens_computed += cost * sum(len(part.positions) for part in parts)
        return self.body(parts)

    def _in_groups(self, jobs: Sequence[Any], run: Callable[[Sequence[Any]], list[T]]) -> list[T]:
        """Runs as many jobs together as the budget allows."""
        results: list[T] = []

        def next_group() -> list[T]:
            return run(jobs[len(results) :][: self.budget.cases])

        with self._searching():
            while len(results) < len(jobs):
                results.extend(self.budget.run(next_group))
        return results

    @contextmanager
    def _searching(self) -> Iterator[None]:
        # Triton launches on the current device, whichever device its tensors are on.
        on_gpu = self.device.type == "cuda"
        device = torch.cuda.device(self.device) if on_gpu else keeping_freed_memory()
        with eval_mode(self.model), torch.no_grad(), device:
            yield
