"""What a model makes of given answers, many in a pass."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from r2d2.models.modes import eval_mode

T = TypeVar("T")

# A pass of several rows has at most this many tokens, which bounds its logits.
BATCH_TOKENS = 1024


@torch.no_grad()
def read_answers(
    model: PreTrainedModel,
    rows: Sequence[tuple[Sequence[int], Sequence[int]]],
    read: Callable[[Tensor, Tensor], T],
) -> list[T]:
    """For each prompt and answer: `read` of the answer's ids and log-probabilities.

    Those are [tokens] and [tokens, vocabulary], in float32.
    """
    inputs = [torch.tensor([*prompt, *answer[:-1]]) for prompt, answer in rows]
    waiting = sorted(range(len(rows)), key=lambda i: -len(inputs[i]))
    found: dict[int, T] = {}
    while waiting:
        width = len(inputs[waiting[0]])
        count = max(1, BATCH_TOKENS // width)
        batch, waiting = waiting[:count], waiting[count:]
        # Padding is on the right, where causal attention never looks, so no mask is needed.
        ids = pad_sequence([inputs[i] for i in batch], batch_first=True).to(model.device)
        kept = width - min(len(rows[i][0]) for i in batch) + 1
        with eval_mode(model):
            logits = model(input_ids=ids, use_cache=False, logits_to_keep=kept).logits
        for i, own in zip(batch, logits, strict=True):
            prompt, answer = rows[i]
            predicting = own[len(prompt) - 1 - width :][: len(answer)]
            found[i] = read(ids.new_tensor(answer), predicting.float().log_softmax(-1))
    return [found[i] for i in range(len(rows))]
