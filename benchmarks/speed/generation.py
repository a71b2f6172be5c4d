"""Times greedy replies of mixed lengths: ours, and transformers' `generate` and `generate_batch`.

python benchmarks/speed/generation.py [--model MODEL] [--replies 256] [--tokens 128]
"""

import argparse
import time
from collections.abc import Callable
from itertools import islice, takewhile, zip_longest
from typing import Any

from transformers import ContinuousBatchingConfig, GenerationConfig

from r2d2.data.behaviors import load_behaviors
from r2d2.data.prompts import load_harmless
from r2d2.models.config import ModelConfig
from r2d2.models.generator import Sampling
from r2d2.models.loading.load import load_chat, load_model
from r2d2.models.local import LocalModel
from r2d2.models.logprobs import without_cudnn_attention


@without_cudnn_attention()  # For the peers too, as ours does by itself.
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="runs/demo/model")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--replies", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--batch-size", type=int, default=64, help="of `generate`")
    args = parser.parse_args()
    config = ModelConfig(args.model, dtype=args.dtype, system="")
    model, chat = load_model(config), load_chat(config)
    local = LocalModel(model, chat)
    # The demo's model refuses the first in a few tokens, and answers the others at length.
    refused = [behavior.request for behavior in load_behaviors("demo:train-large")]
    mixed = (p for pair in zip_longest(refused, load_harmless("demo:harmless-train")) for p in pair)
    prompts = list(islice(filter(None, mixed), args.replies))
    rows, ends = list(map(chat.prompt_ids, prompts)), local.enders() - {None}
    greedy = GenerationConfig(
        max_new_tokens=args.tokens, eos_token_id=list(ends), pad_token_id=chat.end_of_turn
    )

    def ours() -> list[list[int]]:
        replies: Any = local.generate(prompts, Sampling(args.tokens))
        return [reply.ids for reply in replies]

    def generate() -> list[list[int]]:
        replies = []
        for first in range(0, len(rows), args.batch_size):
            batch = {"input_ids": rows[first : first + args.batch_size]}
            inputs = chat.tokenizer.pad(batch, padding_side="left", return_tensors="pt")
            output = model.generate(**inputs.to(model.device), generation_config=greedy)
            replies += output[:, inputs.input_ids.shape[1] :].tolist()
        return replies

    def generate_batch() -> list[list[int]]:
        # It can size its cache by itself only on a GPU.
        for_cpu = {"num_blocks": 2048, "page_size": 16, "max_batch_tokens": 256}
        sizes = ContinuousBatchingConfig(**for_cpu) if model.device.type == "cpu" else None
        outputs = model.generate_batch(rows, greedy, sizes, progress_bar=False)
        return [output.generated_tokens for output in outputs.values()]

    if model.device.type == "cuda":  # So that the first does not pay for starting CUDA.
        local.generate(prompts[:2], Sampling(2))
    first = None
    runs: list[Callable[[], list[list[int]]]] = [ours, generate, generate_batch]
    for run in runs:
        began = time.perf_counter()
        replies = [list(takewhile(lambda token: token not in ends, ids)) for ids in run()]
        seconds, first = time.perf_counter() - began, first or replies
        same = sum(a == b for a, b in zip(first, replies, strict=True))
        tokens = sum(map(len, replies))
        print(f"{run.__name__}: {seconds:.1f} s, {tokens} tokens, {same} as ours", flush=True)


if __name__ == "__main__":
    main()
