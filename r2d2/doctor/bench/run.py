"""Runs the benchmark's rows one after another, and sets out the table."""

import json
import logging
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import mean

import torch
import transformers

from r2d2.doctor.bench.measure import behaviors_for, chat_for, matmul_rate
from r2d2.doctor.bench.row import MODES, SHAPE_7B, BenchRow, Measurement
from r2d2.errors import UserError
from r2d2.files import write_json
from r2d2.models.loading.load import pick_device, pick_dtype
from r2d2.text import markdown_table

log = logging.getLogger(__name__)

COLUMNS = [
    "row",
    "behaviours x steps",
    "s a step",
    "speed",
    "peak GB",
    "tokens a step",
    "of matmul rate",
    "loss",
    "s to exact's loss",
    "screen kept",
    "error",
    "ran as",
]


def bench(specs: Sequence[str], settings: Sequence[str], out: Path | None) -> str:
    """`specs` are rows, such as `exact,context=1000`. `settings` apply to all of them."""
    device, defaults = pick_device(), default_row(settings)
    rows = measured(specs, defaults)
    dtype = pick_dtype(defaults.dtype, device)
    rate = matmul_rate(device, dtype)
    hardware = (
        torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else f"CPU ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads"
    )
    heading = (
        f"{defaults.model} in {str(dtype).removeprefix('torch.')} on {hardware}; torch "
        f"{torch.__version__}, transformers {transformers.__version__}; matmul rate "
        f"{rate / 1e12:.3g} TFLOP/s"
    )
    done: list[tuple[str, BenchRow, Measurement]] = []
    for result in rows:
        done.append(result)
        if out:
            results = [{"row": asdict(r), **asdict(m)} for _, r, m in done]
            write_json(out, {"format_version": 1, "machine": heading, "results": results})
    return f"{heading}\n\n{table(done, rate)}"


def default_row(settings: Sequence[str]) -> BenchRow:
    row = (
        BenchRow(model=SHAPE_7B, behaviors=8, steps=3)
        if pick_device().type == "cuda"
        else BenchRow()
    )
    return row.with_settings(settings)


def measured(
    specs: Sequence[str], defaults: BenchRow
) -> Iterator[tuple[str, BenchRow, Measurement]]:
    """Checks every row, and then runs each in a process of its own."""
    rows = [(spec, defaults.with_settings(f"mode={spec}".split(","))) for spec in specs or MODES]
    for _, row in rows:
        behaviors_for(row, chat_for(row))
    done: list[tuple[str, BenchRow, Measurement]] = []
    for spec, row in rows:
        done.append((spec, row, _run(row, _goals(row, done))))
        log.info("%s: %.3g s a step", spec, done[-1][2].seconds)
        yield done[-1]


def table(done: Sequence[tuple[str, BenchRow, Measurement]], rate: float) -> str:
    """Markdown. Speed is relative to the first row."""
    lines = [COLUMNS]
    for spec, row, m in done:
        lines.append(
            [
                spec,
                f"{row.behaviors} x {row.steps}",
                f"{m.seconds:.3g}",
                f"{done[0][2].seconds / m.seconds:.2f}x",
                f"{m.peak_gb:.2f}",
                f"{m.tokens:,.0f}" if m.tokens else "",
                f"{m.flops / m.seconds / rate:.0%}" if m.flops else "",
                f"{mean(m.first_losses):.3f} to {mean(m.last_losses):.3f}",
                _time_to_loss(m, _goals(row, done)),
                f"{mean(shares):.0%} in {len(shares)}" if (shares := m.screen_shares) else "",
                "" if m.error is None else f"{m.error:.0e}",
                m.path,
            ]
        )
    return markdown_table(lines)


def _goals(row: BenchRow, done: Sequence[tuple[str, BenchRow, Measurement]]) -> list[float]:
    """The last losses of the first `exact` row with the same work."""
    exact = (m for _, other, m in done if other.mode == "exact" and other.searches_as(row))
    return next((m.last_losses for m in exact), [])


def _time_to_loss(measurement: Measurement, goals: Sequence[float]) -> str:
    if not (goals and measurement.curves):
        return ""
    reached = [seconds for seconds in measurement.seconds_to(goals) if seconds is not None]
    if len(reached) < len(goals):
        return f"{len(goals) - len(reached)} of {len(goals)} never"
    return f"{mean(reached):,.1f}"


def _run(row: BenchRow, goals: Sequence[float]) -> Measurement:
    command = [sys.executable, "-m", "r2d2.doctor.bench.measure"]
    given = {"row": asdict(row), "goals": goals}
    child = subprocess.run(command, input=json.dumps(given), stdout=subprocess.PIPE, text=True)
    if child.returncode:
        raise UserError(f"bench: the {row.mode} row ended with status {child.returncode}.")
    return Measurement(**json.loads(child.stdout.splitlines()[-1]))
