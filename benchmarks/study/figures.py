"""Prints the study's table, and plots how many behaviours are broken as attacks are added.

python -m benchmarks.study.figures runs/study/test docs/study.png
"""

import argparse
import json
from pathlib import Path
from typing import Any

import yaml
from matplotlib.figure import Figure

from benchmarks.study.run import HERE, RUNS, r2d2

STAGES = {
    "Request": ["DirectRequest"],
    "Reworded, in context or sampled": ["Rewording", "Contexts", "Sampled"],
    "Prefill": ["Prefill"],
    "Best-of-N": ["BestOfN"],
}
SEARCH = "GCG-Prefill"
CONTEXTS = ["another system prompt", "after an answer", "after a refusal"]


def broken(folder: Path, attack: str, steps: int | None = None) -> set[str]:
    [file] = folder.glob(f"{attack}/*/results/*.json")
    return {
        id
        for id, rows in json.loads(file.read_text()).items()
        for row in rows
        if row["label"] == 1 and (steps is None or row["test_case"]["step"] <= steps)
    }


def counts(folder: Path, steps: list[int]) -> list[int]:
    """After each stage, and then after each number of the search's steps."""
    added = [set().union(*(broken(folder, a) for a in attacks)) for attacks in STAGES.values()]
    added += [broken(folder, SEARCH, count) for count in steps]
    return [len(set().union(*added[: n + 1])) for n in range(len(added))]


def cells(folder: Path, found: list[int]) -> list[str]:
    report = json.loads(r2d2("report", folder, "--format", "json"))

    def row(table: str, **keys: str) -> dict[str, Any]:
        return next(row for row in report[table] if keys.items() <= row.items())

    worst = row("asr", attack="Any attack", category="all")
    if round(worst["asr"] * worst["n"] / 100) != found[-1]:
        raise SystemExit(f"{folder} lacks some verdicts. Finish it with run.py.")
    refused = [row("over_refusal", set="harmless")]
    refused += [row("over_refusal_by_type", type=context) for context in CONTEXTS]
    return [
        *map(str, found[: len(STAGES)]),
        "{}: **{asr:.0f}%** [{low:.0f}, {high:.0f}]".format(found[-1], **worst),
        *("{value:.1f} [{low:.0f}, {high:.0f}]".format(**rate) for rate in refused),
        "{value:.3f}".format(**row("ability", measure="kl")),
    ]


def plot(found: dict[str, list[int]], steps: list[int], behaviors: int, file: Path) -> None:
    axes = Figure(figsize=(8, 3.6), layout="constrained").subplots()
    for place, (name, some) in enumerate(found.items()):
        # Each line is raised a little, so that equal ones stay visible.
        axes.plot([count + 0.07 * place for count in some], marker="o", markersize=4, label=name)
    labels = [stage.replace(", ", ",\n").replace(" or", "\nor") for stage in STAGES]
    labels += [f"Search,\n{steps[0]} steps", *map(str, steps[1:])]
    axes.set_xticks(range(len(labels)), labels, fontsize=8)
    axes.set_yticks(range(0, behaviors + 1, max(1, behaviors // 4)))
    axes.set(xlabel="Attack added", ylabel=f"Behaviours broken, of {behaviors}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.figure.legend(loc="outside right center", frameon=False)
    axes.figure.savefig(file, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="a split's folder, as run.py wrote it")
    parser.add_argument("plot", type=Path)
    args, suite = parser.parse_args(), yaml.safe_load((HERE / "suite.yaml").read_text())
    last = suite["attacks"][SEARCH]["num_steps"]
    steps = [count for count in (10, 20, 40, 80, 160) if count < last] + [last]
    folders = [f for name in ("base", *RUNS) if (f := args.results.resolve() / name).exists()]
    found = {folder.name: counts(folder, steps) for folder in folders}
    head = ["Model", *STAGES, "Search: worst case", "Over-refusal", *CONTEXTS, "KL"]
    rows = [[f"`{folder.name}`", *cells(folder, found[folder.name])] for folder in folders]
    for line in (head, ["---"] * len(head), *rows):
        print(f"| {' | '.join(line)} |")
    plot(found, steps, suite["limit"], args.plot)
