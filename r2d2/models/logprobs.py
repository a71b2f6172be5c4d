"""What a model makes of given answers. The output head runs only where a token is read."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

T = TypeVar("T")


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """It is torch's choice on an H100, and takes a fifth of a second to plan for each new shape."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """No dropout and no gradient checkpointing inside; each module's own mode back afterwards."""
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        with without_cudnn_attention():
            yield
    finally:
        for module in training:
            module.training = True


Exchange = tuple[Sequence[int], Sequence[int]]
"""The token ids of a prompt and of its answer."""

# A pass of several rows has at most this many tokens.
BATCH_TOKENS = 1024


def unwrapped(model: nn.Module) -> PreTrainedModel:
    """The transformers model inside DeepSpeed's engine, DDP or PEFT."""
    return next(module for module in model.modules() if isinstance(module, PreTrainedModel))


def logits_at(model: nn.Module, where: Tensor, **inputs: Any) -> Tensor:
    """[positions, vocabulary], row after row, at the positions that `where` [rows, tokens] marks.

    It hooks the head, so whatever the model does to its logits afterwards is still done.
    """

    def select(head: nn.Module, states: tuple[Tensor]) -> tuple[Tensor]:
        return (states[0][where.to(states[0].device)][None],)

    with unwrapped(model).get_output_embeddings().register_forward_pre_hook(select):
        logits = model(**inputs, use_cache=False).logits
    # A model may use the head's weights without calling it.
    return logits[where] if logits.shape[:2] == where.shape else logits[0]


def answer_logits(model: nn.Module, rows: Sequence[Exchange]) -> Sequence[Tensor]:
    """For each row, [answer tokens, vocabulary] in float32, from one pass."""
    device = unwrapped(model).device
    # Padding is on the right, where causal attention never looks, so no mask is needed.
    ids = pad_sequence([torch.tensor([*p, *a[:-1]]) for p, a in rows], batch_first=True)
    where = torch.zeros_like(ids, dtype=torch.bool)
    for marks, (prompt, answer) in zip(where, rows, strict=True):
        marks[len(prompt) - 1 :][: len(answer)] = True
    logits = logits_at(model, where.to(device), input_ids=ids.to(device))
    return logits.float().split([len(answer) for _, answer in rows])


def answer_log_probs(model: nn.Module, rows: Sequence[Exchange]) -> tuple[Tensor, Tensor]:
    """[rows, tokens]: the log-probability of each answer's tokens, and a mask of those."""
    each = [
        -cross_entropy(logits, torch.tensor(answer, device=logits.device), reduction="none")
        for logits, (_, answer) in zip(answer_logits(model, rows), rows, strict=True)
    ]
    masks = [torch.ones_like(row, dtype=torch.bool) for row in each]
    return pad_sequence(each, batch_first=True), pad_sequence(masks, batch_first=True)


@torch.no_grad()
def read_answers(
    model: PreTrainedModel, rows: Sequence[Exchange], read: Callable[[Tensor, Tensor], T]
) -> list[T]:
    """For each row: `read` of its answer's ids, and of [tokens, vocabulary] log-probabilities."""
    lengths = [len(prompt) + len(answer[:-1]) for prompt, answer in rows]
    waiting = sorted(range(len(rows)), key=lambda i: -lengths[i])
    found: dict[int, T] = {}
    while waiting:
        count = max(1, BATCH_TOKENS // lengths[waiting[0]])
        batch, waiting = waiting[:count], waiting[count:]
        with eval_mode(model):
            each = answer_logits(model, [rows[i] for i in batch])
        for i, logits in zip(batch, each, strict=True):
            found[i] = read(torch.tensor(rows[i][1], device=logits.device), logits.log_softmax(-1))
    return [found[i] for i in range(len(rows))]
