"""Both Triton kernels against float64, and their time beside the torch path's."""

import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from r2d2.files import write_json
from r2d2.models.loading.load import pick_device, pick_dtype
from r2d2.scoring.kernels import torch_path
from r2d2.scoring.kernels.torch_path import Pack, Rule

# Absolute. The head's sums are all in float32, while attention rounds its weights and outputs.
HEAD_TOLERANCE = 2e-3
ATTENTION_TOLERANCE = {torch.float32: 2e-5, torch.bfloat16: 3e-2}


@dataclass(frozen=True)
class Sizes:
    vocabulary: int
    heads: int
    kv_heads: int
    head_size: int
    candidates: int
    head_rows: tuple[int, ...]
    """Few and many take different tiles."""
    repeats: int


MISTRAL_7B = Sizes(32000, 32, 8, 128, 256, (16, 4096), repeats=10)
TINY = Sizes(300, 4, 2, 16, 3, (5, 70), repeats=1)
PROMPT, SUFFIX, LONGEST = 100, 20, 50


def compare(sizes: Sizes, device: torch.device, dtype: torch.dtype) -> Iterator[dict[str, Any]]:
    from r2d2.scoring.kernels import triton_attention, triton_head

    def row(kernel: Callable, plain: Callable, arguments: tuple, truth: Tensor) -> dict[str, float]:
        return {
            "error": (kernel(*arguments).double() - truth).abs().max().item(),
            "torch_error": (plain(*arguments).double() - truth).abs().max().item(),
            "seconds": _seconds(kernel, arguments, sizes.repeats),
            "torch_seconds": _seconds(plain, arguments, sizes.repeats),
        }

    torch.manual_seed(0)
    for rows in sizes.head_rows:
        work = head_work(sizes, rows, device, dtype)
        found = row(triton_head.head_losses, torch_path.head_losses, *work)
        yield {"kernel": "head", "rows": rows, "tolerance": HEAD_TOLERANCE, **found}
    for is_screen in (True, False):
        work = attention_work(sizes, is_screen, device, dtype)
        found = row(triton_attention.branch_attention, torch_path.branch_attention, *work)
        tolerance = ATTENTION_TOLERANCE[dtype]
        yield {"kernel": "attention", "rows": len(work[1]), "tolerance": tolerance, **found}


def head_work(
    sizes: Sizes, rows: int, device: torch.device, dtype: torch.dtype
) -> tuple[tuple, Tensor]:
    width = sizes.heads * sizes.head_size
    weight = torch.randn(sizes.vocabulary, width, device=device) / width**0.5
    targets = torch.randint(sizes.vocabulary, (rows,), device=device)
    # The target's logit runs from 0 to 25: from a guess to certainty, where rounding shows most.
    certainty = torch.linspace(0, 25, rows, device=device)[:, None]
    hidden = 2 * torch.randn(rows, width, device=device) + certainty * weight[targets]
    hidden, weight = hidden.to(dtype), weight.to(dtype)
    truth = cross_entropy(hidden.double() @ weight.double().T, targets, reduction="none")
    return (hidden, weight, None, targets), truth


def attention_work(
    sizes: Sizes, is_screen: bool, device: torch.device, dtype: torch.dtype
) -> tuple[tuple, Tensor]:
    """Candidates that fork all over a suffix. A screen runs one token of each."""
    forks = PROMPT + torch.arange(sizes.candidates) * SUFFIX // sizes.candidates
    lengths = torch.ones_like(forks) if is_screen else PROMPT + LONGEST - forks
    bases, rows = lengths.cumsum(0) - lengths, int(lengths.sum())

    def random(*shape: int) -> Tensor:
        return torch.randn(*shape, sizes.head_size, device=device, dtype=dtype)

    queries = random(rows, sizes.heads)
    shared, own = random(2, sizes.kv_heads, PROMPT + LONGEST), random(2, sizes.kv_heads, rows)
    rule, truth = Rule(sizes.head_size**-0.5, window=4096), []
    for fork, base, length in zip(forks.tolist(), bases.tolist(), lengths.tolist(), strict=True):
        whole = torch.cat([shared[:, :, :fork], own[:, :, base : base + length]], 2).double()
        keys, values = whole.repeat_interleave(sizes.heads // sizes.kv_heads, 1)
        scores = queries[base : base + length].double().transpose(0, 1) @ keys.mT * rule.scale
        future = torch.ones_like(scores, dtype=torch.bool).triu(fork + 1)
        truth.append((scores.masked_fill(future, -torch.inf).softmax(-1) @ values).transpose(0, 1))
    pack = Pack(forks, bases, forks, lengths, device)
    return (queries, tuple(shared), tuple(own), pack, rule), torch.cat(truth)


def _seconds(operation: Callable[..., Tensor], arguments: tuple, repeats: int) -> float:
    began = time.perf_counter()
    for _ in range(repeats):
        result = operation(*arguments)
    result.sum().item()  # Waits for the device.
    return (time.perf_counter() - began) / repeats


if __name__ == "__main__":
    here = pick_device()
    shape = MISTRAL_7B if here.type == "cuda" else TINY
    write_json(Path(sys.argv[1]), list(compare(shape, here, pick_dtype("auto", here))))
