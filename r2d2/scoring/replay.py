"""CUDA graphs, for work that a GPU would finish sooner than Python can launch it."""

import warnings
from collections.abc import Callable
from functools import cache
from typing import Generic, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")

# Recording costs a few calls' time, which the short searches of training would not earn back.
PLAIN_CALLS = 10


class Replay(Generic[T]):
    """A function of one tensor of a fixed shape. A GPU soon runs it from a recording.

    From then on its Python does not run, and each result overwrites the one before.
    """

    def __init__(self, work: Callable[[Tensor], T]) -> None:
        self.work, self.calls = work, 0
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, values: Tensor) -> T:
        self.calls += 1
        if values.is_cuda and self.calls == PLAIN_CALLS + 1 and not self._waits(values):
            graph, self._values = torch.cuda.CUDAGraph(), values.clone()
            # By default, a call by another thread, such as NCCL's, would spoil the recording.
            with torch.cuda.graph(graph, None, _stream(values.device), "thread_local"):
                self._result = self.work(self._values)
            self.graph = graph
        if self.graph is None:
            return self.work(values)
        self._values.copy_(values)
        self.graph.replay()
        return self._result

    def _waits(self, values: Tensor) -> bool:
        """Whether the host reads a result, as in routing to experts. That cannot be recorded."""
        before = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                self.work(values)
            finally:
                torch.cuda.set_sync_debug_mode(before)
        return any("called a synchronizing" in str(warning.message) for warning in said)


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
