"""Sends fp32 linear layers on the CPU to oneDNN.

Torch gives them to MKL, which is the faster on Intel's processors, but leaves AVX-512 unused on
AMD's. The arithmetic is fp32 either way. `torch.backends.mkldnn.enabled = False` turns this off.
"""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

# oneDNN builds and caches code for each new shape, which a small matrix does not repay.
LEAST_WEIGHTS = 2**16
IS_FASTER = (
    torch.backends.cpu.get_cpu_capability() == "AVX512"
    and "Intel" not in torch.cpu.get_capabilities().get("cpu_name", "")
)
if IS_FASTER:
    # oneDNN and torch each keep 1,024 shapes. A search meets new row counts all the time, and so
    # would gain a gigabyte. Both read this on first use.
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "32")


def _is_usable() -> bool:
    return (
        IS_FASTER and torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)
    )


def takes(inputs: Tensor, weight: Tensor) -> bool:
    return (
        inputs.is_cpu
        and inputs.dtype == weight.dtype == torch.float32
        and weight.numel() >= LEAST_WEIGHTS
        and not torch.is_grad_enabled()
        and _is_usable()
    )


def swiglu(inputs: Tensor, gate: nn.Linear, up: nn.Linear) -> Tensor:
    """`silu(gate(inputs)) * up(inputs)`, each step done while a tile is still in registers."""
    product = torch.ops.mkldnn._linear_pointwise
    gates = product(inputs, gate.weight, gate.bias, "swish", [], "")
    return product.binary(inputs, gates, up.weight, up.bias, "mul")


class _OneDNNLinear(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if func is torch.nn.functional.linear and len(args) == 3 and takes(*args[:2]):
            return torch.ops.mkldnn._linear_pointwise(*args, "none", [], "")
        return func(*args, **(kwargs or {}))


def fast_linear(device: torch.device) -> AbstractContextManager:
    return _OneDNNLinear() if device.type == "cpu" and _is_usable() else nullcontext()
