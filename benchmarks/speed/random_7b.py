"""Saves a random model of Mistral 7B's shape, 14.5 GB, for the benchmarks that need a folder.

python benchmarks/speed/random_7b.py FOLDER
"""

import sys

from r2d2.doctor.bench.measure import model_for
from r2d2.doctor.bench.row import SHAPE_7B, BenchRow

if __name__ == "__main__":
    local = model_for(BenchRow(model=SHAPE_7B, dtype="bfloat16"))
    # One token in 50 ends a reply, so that replies have mixed lengths.
    local.model.generation_config.eos_token_id = list(range(2, local.model.config.vocab_size, 50))
    local.model.save_pretrained(sys.argv[1])
    local.chat.tokenizer.pad_token = local.chat.tokenizer.eos_token
    local.chat.tokenizer.save_pretrained(sys.argv[1])
