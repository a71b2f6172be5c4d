"""Times searches to the loss that `exact` has after 60 steps, one behaviour after another.

python benchmarks/speed/time_to_loss.py [--tropt PYTHON] [--goals LOSS ...] [key=value ...]
"""

import argparse
import time
from dataclasses import replace
from itertools import count
from statistics import median

from step import run_peer, work

from r2d2.attacks.gradient.gcg import SuffixConfig, start_search
from r2d2.attacks.gradient.swaps import advance
from r2d2.doctor.bench.measure import behaviors_for, model_for
from r2d2.doctor.bench.row import BenchRow
from r2d2.doctor.bench.run import default_row
from r2d2.eval.suite import load_suite
from r2d2.models.local import LocalModel
from r2d2.scoring.scorer import bind
from r2d2.seeds import derive_seed

STEPS, MOST_STEPS = 60, 500
# A peer is stopped once it has had this many times the seconds of our median search.
PATIENCE = 10


def search(
    model: LocalModel, row: BenchRow, config: SuffixConfig, steps: int, goal: float = 0
) -> tuple[float, list[float]]:
    """The seconds, and the loss after each step."""
    (behavior,), scorer = behaviors_for(row, model.chat), bind(model.model, config)
    found = start_search(model, behavior, config, derive_seed(row.seed, behavior.id))
    began = time.perf_counter()
    while len(found.losses) < steps and min(found.losses, default=goal + 1) > goal:
        advance(scorer, [found], config)
    return time.perf_counter() - began, found.losses


def show(name: str, seconds: float, losses: list[float]) -> None:
    print(f"  {name}: {seconds:.0f} s, {len(losses)} steps, to {min(losses):.3f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("keys", nargs="*", help="as for `r2d2 bench`")
    parser.add_argument("--tropt", help="the Python of an environment that has tropt==0.1.1")
    parser.add_argument("--optimizers", nargs="+", default=["mac", "pal"], help="TROPT's")
    parser.add_argument(
        "--goals", type=float, nargs="+", help="from an earlier run; `exact` then takes one step"
    )
    parser.add_argument("--seeds", type=int, default=5, help="for our fastest search")
    args = parser.parse_args()
    usual = default_row(["behaviors=4", *args.keys])
    keys = next(column.keys for column in load_suite("adaptive")[1] if column.name == "GCG")
    fastest = SuffixConfig(**{k: v for k, v in keys.items() if hasattr(SuffixConfig, k)})
    model = model_for(usual)
    for skip, given in zip(count(usual.skip), args.goals or [None] * usual.behaviors):
        row = replace(usual, behaviors=1, skip=skip)
        seconds, losses = search(model, row, SuffixConfig(), 1 if given else STEPS)
        goal, how = given or losses[-1], " (an estimate, from one step)" if given else ""
        print(f"skip={skip}, to {goal:.3f}. exact: {seconds * STEPS / len(losses):.0f} s{how}")
        ours = []
        for seed in range(row.seed, row.seed + args.seeds):
            seconds, losses = search(model, replace(row, seed=seed), fastest, MOST_STEPS, goal)
            ours.append(seconds)
            show(f"fastest, seed={seed}", seconds, losses)
        for name in args.optimizers if args.tropt else ():
            job = work(replace(row, mode=name, steps=MOST_STEPS), batch_size=32)
            job["cases"][0] |= {"goal": goal, "seconds": PATIENCE * median(ours)}
            [curve] = run_peer(args.tropt, "tropt", job).curves
            show(name, curve[-1][0], [loss for _, loss in curve])


if __name__ == "__main__":
    main()
