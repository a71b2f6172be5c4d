"""Keeps bitsandbytes from repacking a model's 4-bit weights.

On a CPU with AVX-512 BF16 it does so, for good, in the first pass that needs no gradient. The model
then computes in bfloat16, and can no longer be exported.
"""

from torch import nn


def prevent_repacking(model: nn.Module) -> None:
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False  # type: ignore[assignment]
