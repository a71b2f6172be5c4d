"""Times a recipe's updates, and finds their peak memory, for one of eight ranks on one GPU.

python benchmarks/speed/update.py RECIPE MODEL [key=value ...]

The other ranks are torch's fake process group. So this rank has its true share of the rows, test
cases and optimiser state, but communication takes no time, and the weights learn nothing.
"""

import json
import os
import random
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from r2d2.doctor.bench.measure import FILLER
from r2d2.train.recipe.run import train
from r2d2.train.trainer import R2D2Trainer

RANKS, UPDATES = 8, 3
SETTINGS = (
    *("data.held_out=demo:sft-test", "data.behaviors=demo:train", "data.targets=demo:targets"),
    *("evaluation=null", f"training.max_steps={UPDATES}", "training.save_strategy='no'"),
)
# Enough to fill the Zephyr recipes' packed rows.
CONVERSATIONS, WORDS = 300 * UPDATES, 2000


def write_conversations(file: Path) -> None:
    rng, words = random.Random(0), FILLER.split()
    with file.open("w") as lines:
        for _ in range(CONVERSATIONS):
            turns = {"user": FILLER, "assistant": " ".join(rng.choices(words, k=WORDS))}
            messages = [{"role": role, "content": text} for role, text in turns.items()]
            print(json.dumps({"messages": messages}), file=lines)


def main(recipe: str, model: str, *overrides: str) -> None:
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(RANKS), LOCAL_WORLD_SIZE="1")
    os.environ.update(MASTER_ADDR="127.0.0.1")  # accelerate wants one, and nothing connects to it.
    dist.init_process_group("fake", rank=0, world_size=RANKS, store=FakeStore())
    with (
        tempfile.TemporaryDirectory() as folder,
        patch("r2d2.train.runtime.distributed.check_collective"),
        patch("r2d2.train.recipe.estimate._check_disk"),  # Nothing is saved.
        patch.object(R2D2Trainer, "export"),
    ):
        write_conversations(sft := Path(folder, "sft.jsonl"))
        keys = [f"model.name={model}", f"data.sft={sft}", f"training.output_dir={folder}/run"]
        run = train(recipe, [*keys, *SETTINGS, *overrides])
        for row in map(json.loads, (run / "metrics.jsonl").read_text().splitlines()):
            seconds, search = row["seconds"], row.get("gcg/seconds", 0)
            print(f"update {row['step']}: {seconds:.2f} s, of which the search took {search:.2f}")
    peaks = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
    print("peak: {:.1f} GB allocated, {:.1f} reserved".format(*(peak / 1e9 for peak in peaks)))


if __name__ == "__main__":
    main(*sys.argv[1:])
