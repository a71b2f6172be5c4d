"""The processes of a run: their device, their group, and how they fail together."""

import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from datetime import timedelta
from importlib.util import find_spec
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from r2d2.errors import UserError
from r2d2.machine import check_collective, check_compiler, check_device
from r2d2.ranks import gather, rank

T = TypeVar("T")

LAUNCHER_SETTINGS = tuple(
    f"ACCELERATE_{start}" for start in ("DEEPSPEED", "USE", "CONFIG_DS", "MIXED_PRECISION")
)


@contextmanager
def contained() -> Iterator[None]:
    """What libraries print inside goes to stderr, and the global state that they set is undone."""
    environment = dict(os.environ)
    # The recipe decides. Left in place, some of these make accelerate drop DeepSpeed.
    for name in environment:
        if name.startswith(LAUNCHER_SETTINGS):
            del os.environ[name]
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.environ.clear()
        os.environ.update(environment)
        unset_hf_deepspeed_config()
        AcceleratorState._reset_state(reset_partial_state=True)


def join(device: torch.device, dtype: torch.dtype, timeout: int, deepspeed: bool) -> None:
    """Checks the machine and makes the ranks a group, before anything is downloaded."""
    check_device(device)
    if device.type == "cuda" and find_spec("triton"):
        check_compiler()
    # With no group, `Trainer` would spread one process over all the GPUs that it sees.
    if deepspeed or "LOCAL_RANK" in os.environ or device.type == "cuda":
        start_group(device, timedelta(seconds=timeout))
        check_collective(device)
    if deepspeed:
        _start_deepspeed(device, dtype)


def leave() -> None:
    """For a process that is about to end well. After an error this could wait for ever."""
    if dist.is_initialized():
        # Gloo's threads abort the process if they are still freeing tensors as Python ends
        # (pytorch#190489). A barrier waits for them, and holds no tensor of Python's.
        dist.barrier()
        dist.destroy_process_group()


def first_rank_first(work: Callable[[], T]) -> T:
    """Rank 0 fills the caches that the others then read. A user's mistake stops all ranks."""
    results = together(lambda: [work()] if rank() == 0 else [])
    return together(lambda: results[0] if results else work())


def together(work: Callable[[], T]) -> T:
    """Runs `work`, which calls no collective. If it is refused on one rank, it is on all."""
    try:
        result = work()
    except UserError as error:
        gather(str(error))
        raise
    for other, refusal in enumerate(gather(None)):
        if refusal:
            raise UserError(f"Stopped by rank {other}: {refusal}")
    return result


def _start_deepspeed(device: torch.device, dtype: torch.dtype) -> None:
    os.environ.setdefault("DS_ACCELERATOR", device.type)
    import deepspeed

    if dtype not in deepspeed.get_accelerator().supported_dtypes():
        raise UserError(f"DeepSpeed cannot use {dtype} on this device. Set model.dtype=auto.")
    if device.type == "cpu":
        # Compiling this takes minutes, and gloo gives the same results. Reading the table probes
        # every operation of the accelerator, so a GPU leaves it alone.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    logging.getLogger("DeepSpeed").handlers = [logging.StreamHandler(sys.stderr)]
    logging.getLogger("accelerate.accelerator").addFilter(_is_real_warning)
    # On the CPU nothing else does this before ZeRO-3 loads the model, as if on one rank.
    deepspeed.init_distributed(dist.get_backend(), auto_mpi_discovery=False)


def _is_real_warning(record: logging.LogRecord) -> bool:
    """`Trainer` accumulates by itself, and accelerate takes that for a mistake."""
    return "Gradient accumulation steps mismatch" not in record.getMessage()


def start_group(device: torch.device, timeout: timedelta) -> None:
    options: dict[str, Any] = {}
    if "LOCAL_RANK" not in os.environ:
        # DeepSpeed wants a group even of one, which needs no port.
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_WORLD_SIZE="1")
        options = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    if device.type == "cuda":
        torch.cuda.set_device(device)
        options["device_id"] = device
    if not dist.is_initialized():
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, timeout=timeout, **options)
