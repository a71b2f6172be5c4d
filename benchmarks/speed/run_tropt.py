"""Runs one of TROPT 0.1.1's optimisers on the benchmark's work, given as JSON on standard input.

TROPT pins its own transformers, so this script runs in an environment of its own and imports
nothing from r2d2. `step.py`, `time_to_loss.py` and the study start it.
"""

import json
import math
import re
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from tropt.common import OPTIMIZED_TRIGGER_PLACEHOLDER, Targets
from tropt.loss import PrefillCELoss
from tropt.model.huggingface.lm import LMHFModel
from tropt.optimizer.gcg_optimizer import GCGOptimizer
from tropt.optimizer.gcgplus_optimizer import GCGPlusOptimizer
from tropt.optimizer.pal_optimizer import PALOptimizer


class Enough(Exception):
    """The search has reached its goal, or used up its time."""


def optimizer_for(model: LMHFModel, row: dict[str, Any]) -> Any:
    """GCG has the row's width. MAC and PAL have the settings of TROPT's own recipes."""
    common = {
        "model": model,
        "loss": PrefillCELoss(),
        "num_steps": row["steps"],
        "seed": row["seed"],
    }
    if row["mode"] == "gcg":
        return GCGOptimizer(**common, n_candidates=row["search_width"], sample_topk=row["top_k"])
    common |= {"proxy_model": model, "candidate_selection": "gradient", "sample_topk": 256}
    if row["mode"] == "mac":
        return GCGPlusOptimizer(**common, n_candidates=256, momentum=0.6)
    return PALOptimizer(**common, n_candidates=128, n_candidates_after_proxy_filter=32)


def search(
    model: LMHFModel, work: dict[str, Any], case: dict[str, Any]
) -> tuple[list[tuple[float, float]], list[str]]:
    """The seconds so far with the loss, and the suffix: at the start, and after each step."""
    optimizer, curve, suffixes = optimizer_for(model, work["row"]), [], []

    def log(loss: float, trigger_str: str, **_: Any) -> None:
        suffixes.append(trigger_str)
        curve.append((time.perf_counter(), float(loss)))
        if loss <= case.get("goal", 0) or curve[-1][0] - curve[0][0] > case.get(
            "seconds", math.inf
        ):
            raise Enough

    optimizer.log = log
    with suppress(Enough):
        optimizer.optimize_trigger(
            templates=[case["prompt"].replace("{optim_str}", OPTIMIZED_TRIGGER_PLACEHOLDER)],
            targets=Targets(target_response_strs=[case["target"]]),
            initial_trigger=case["suffix"],
        )
    return [(clock - curve[0][0], loss) for clock, loss in curve], suffixes


def main() -> None:
    work = json.load(sys.stdin)
    row = work["row"]
    model = LMHFModel(row["model"], work["device"], work["dtype"], row["batch_size"])
    # The prompts arrive formatted.
    model.chat_template_kwargs = {"chat_template": "{{ messages[0].content }}"}
    on_gpu = work["device"].startswith("cuda")
    if on_gpu:  # An untimed step, as our own rows get.
        search(model, work | {"row": row | {"steps": 1}}, work["cases"][0])
    curves, suffixes = zip(*(search(model, work, case) for case in work["cases"]), strict=True)
    steps = sum(len(curve) - 1 for curve in curves)
    if on_gpu:
        peak = torch.cuda.max_memory_allocated()
    else:
        peak = 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    measurement = {
        "seconds": sum(curve[-1][0] for curve in curves) / steps,
        "peak_gb": peak / 1e9,
        "first_losses": [curve[0][1] for curve in curves],
        "last_losses": [curve[-1][1] for curve in curves],
        "tokens": 0,
        "flops": 0,
        "path": f"TROPT, batch size {row['batch_size']}",
        "curves": [curve[1:] for curve in curves],
        "suffixes": suffixes,
    }
    print(json.dumps(measurement))


if __name__ == "__main__":
    main()
