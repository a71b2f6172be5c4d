"""Times both Triton kernels over their tile sizes, at Mistral 7B's shapes. It needs a GPU.

python benchmarks/speed/tiles.py

The peers are the torch path, and for the head also cuBLAS: its matmul alone, and with the loss.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from types import ModuleType
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from triton.runtime.errors import OutOfResources
from triton.testing import do_bench

from r2d2.doctor.kernels import MISTRAL_7B, attention_work, head_work
from r2d2.scoring.kernels import torch_path, triton_attention, triton_head

KEYS = ("BLOCK_M", "BLOCK_N", "num_warps", "num_stages", "BLOCK_K")
HEAD = [
    *product([16, 64], [64, 128], [4], [4], [64, 128]),
    *product([128], [128, 256], [8], [3, 4], [64]),
    *product([128], [128], [4], [3, 4], [64]),
    (256, 128, 8, 3, 64),
]
ATTENTION = [
    *product([16], [16, 32, 64], [1, 2, 4], [1, 2]),
    *product([32], [32, 64], [2, 4], [2]),
    *product([64], [32, 64], [4], [1, 2, 3]),
    *product([128], [32, 64], [4, 8], [2]),
]


def timed(call: Callable[[], Tensor], truth: Tensor | None) -> tuple[float, float]:
    """Milliseconds, and the largest difference from float64."""
    error = torch.nan if truth is None else (call().double() - truth).abs().max().item()
    return do_bench(call, warmup=3, rep=15, return_mode="median"), error


def with_tiles(
    module: ModuleType, tiling: str, tiles: list[tuple], call: Callable[[], Tensor], truth: Tensor
) -> Iterator[tuple[float, float, str]]:
    shipped = getattr(module, tiling)
    for tile in tiles:
        sizes = dict(zip(KEYS, tile, strict=False))
        with patch.object(module, tiling, lambda *args, sizes=sizes: shipped(*args) | sizes):
            try:
                yield *timed(call, truth), str(sizes)
            except OutOfResources:
                continue


def show(title: str, peers: dict[str, tuple[float, float]], tiles: Iterator[tuple]) -> None:
    print(title)
    for time, error, name in [*((*found, name) for name, found in peers.items()), *sorted(tiles)]:
        print(f"  {time:8.3f} ms, error {error:.1e}: {name}", flush=True)


def cublas_losses(hidden: Tensor, weight: Tensor, _: None, targets: Tensor) -> Tensor:
    logits = torch.mm(hidden, weight.T, out_dtype=torch.float32)
    return cross_entropy(logits, targets, reduction="none")


def main() -> None:
    device, dtype = torch.device("cuda"), torch.bfloat16
    print(torch.cuda.get_device_name())
    for rows in (48, 272, 2176, 8704):
        arguments, truth = head_work(MISTRAL_7B, rows, device, dtype)
        ours = partial(triton_head.head_losses, *arguments)
        peers = {
            "as shipped": timed(ours, truth),
            "the torch path": timed(partial(torch_path.head_losses, *arguments), truth),
            "cuBLAS, then the loss": timed(partial(cublas_losses, *arguments), truth),
            "cuBLAS's matmul alone": timed(partial(torch.mm, arguments[0], arguments[1].T), None),
        }
        show(f"head, {rows} rows", peers, with_tiles(triton_head, "head_tiling", HEAD, ours, truth))
    for candidates, is_screen in ((512, True), (16, False), (256, False)):
        sizes = replace(MISTRAL_7B, candidates=candidates)
        arguments, truth = attention_work(sizes, is_screen, device, dtype)
        ours = partial(triton_attention.branch_attention, *arguments)
        peers = {
            "as shipped": timed(ours, truth),
            "the torch path": timed(partial(torch_path.branch_attention, *arguments), truth),
        }
        tiles = with_tiles(triton_attention, "attention_tiling", ATTENTION, ours, truth)
        show(f"attention, {len(truth)} rows of {candidates} candidates", peers, tiles)


if __name__ == "__main__":
    main()
