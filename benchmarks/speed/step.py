"""Times our GCG step beside nanoGCG's and TROPT's, on the same prompts, suffixes and targets.

python benchmarks/speed/step.py [--nanogcg PYTHON] [--tropt PYTHON] [--row ROW ...] [key=value ...]
"""

import argparse
import json
import subprocess
from dataclasses import asdict, replace
from itertools import product
from pathlib import Path
from typing import Any

import transformers

from r2d2.doctor.bench.measure import MISTRAL_7B, behaviors_for, chat_for, matmul_rate
from r2d2.doctor.bench.row import SHAPE_7B, BenchRow, Measurement
from r2d2.doctor.bench.run import default_row, measured, table
from r2d2.models.chat.suffix import Slot
from r2d2.models.loading.load import pick_device, pick_dtype


def work(row: BenchRow, batch_size: int) -> dict[str, Any]:
    """The same prompts, suffixes and targets, in a form that transformers 4.47 can read."""
    chat, device = chat_for(row), pick_device()
    cases = []
    for behavior in behaviors_for(row, chat):
        slot = Slot(chat, behavior.request)
        cases.append(
            {
                "prompt": chat.prompt_text(slot.request + "{optim_str}"),
                "suffix": slot.vocabulary.text(slot.starting_suffix(row.suffix_length)),
                "target": behavior.targets[0],
            }
        )
    config = None if row.model == SHAPE_7B else transformers.AutoConfig.from_pretrained(row.model)
    rope = getattr(config, "rope_parameters", None)
    return {
        "row": asdict(row) | {"batch_size": batch_size},
        "device": str(device),
        "dtype": str(pick_dtype(row.dtype, device)).removeprefix("torch."),
        "shape": MISTRAL_7B if config is None else None,
        "rope": {"rope_theta": rope["rope_theta"]} if rope else {},
        "tokenizer": chat.tokenizer.backend_tokenizer.to_str(),
        "cases": cases,
    }


def run_peer(python: str, name: str, job: dict[str, Any]) -> Measurement:
    command = [python, str(Path(__file__).with_name(f"run_{name}.py"))]
    said = subprocess.check_output(command, input=json.dumps(job), text=True)
    found = json.loads(said.splitlines()[-1])
    return Measurement(**{key: value for key, value in found.items() if key != "suffixes"})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nanogcg", help="the Python of an environment with nanogcg==0.3.0")
    parser.add_argument("--tropt", help="the same for tropt==0.1.1")
    parser.add_argument("keys", nargs="*", help="as for `r2d2 bench`")
    parser.add_argument("--row", action="append", help="ours; default: plain, exact and screened")
    parser.add_argument("--batch-sizes", type=int, nargs="+", help="the peers'")
    args, device = parser.parse_args(), pick_device()
    usual, done = default_row(args.keys), []
    sizes = args.batch_sizes or ((128, 256, 512) if device.type == "cuda" else (16, 32, 64))
    for name, size in product(("nanogcg", "tropt"), sizes):
        if python := getattr(args, name):
            row = replace(usual, mode="gcg", behaviors=1)
            done.append((f"{name},batch_size={size}", row, run_peer(python, name, work(row, size))))
    done += measured(args.row or (), usual)
    print(table(done, matmul_rate(device, pick_dtype(usual.dtype, device))))


if __name__ == "__main__":
    main()
