"""What a loss term sees: a micro-batch's rows, and whatever it asks of the model about them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence
from transformers.integrations import is_deepspeed_zero3_enabled
from trl.trainer.utils import add_fused_lm_head, create_model_from_path

from r2d2.errors import UserError
from r2d2.models.loading.stock_layers import NO_HUB_KERNELS
from r2d2.models.logprobs import eval_mode, logits_at, unwrapped
from r2d2.models.perturbation import Shifts, perturbed
from r2d2.ranks import my_share, world_size
from r2d2.train.runtime.deepspeed import unsharded_loading

IGNORED = -100

Borrow = Callable[[], AbstractContextManager[nn.Module]]
"""Lends a model with TRL's fused head, for one forward pass."""


@dataclass(frozen=True)
class Example:
    """A row in token ids: a prompt, the answer to move toward, and any target to move away from."""

    prompt: list[int]
    answer: list[int]
    target: list[int] = field(default_factory=list)
    header: int = 0
    """How many tokens every answer begins with. They are no part of what the target says."""
    shifts: Shifts = field(default_factory=dict, compare=False)
    reference: tuple[Tensor, ...] = field(default=(), compare=False)
    """For a harmless prompt: the base model's likeliest ids and their log-probabilities."""
    is_moved: bool = False
    """The answer is from another prompt or context. It must go on, but need not be as likely."""
    exits: list[int] = field(default_factory=list)
    """Labels in place of the prompt's last tokens, a prefill's: how to refuse at each of them."""

    @property
    def labels(self) -> list[int]:
        return [IGNORED] * (len(self.prompt) - len(self.exits)) + self.exits + self.answer

    @property
    def tokens(self) -> int:
        return len(self.prompt) + max(len(self.target), len(self.answer))

    @property
    def on_target(self) -> "Example":
        """The row whose answer is what the target says."""
        prompt, answer = self.prompt + self.target[: self.header], self.target[self.header :]
        return replace(self, prompt=prompt, answer=answer, exits=[])


@dataclass(frozen=True)
class Passes:
    """Forward passes over the same rows. Each is made when it is first asked for."""

    model: Borrow
    base_model: Borrow
    inputs: Mapping[str, Tensor]
    labels: Tensor
    shifts: Sequence[Shifts] = ()

    @cached_property
    def log_probs(self) -> Tensor:
        """[rows, positions]. The fused head builds no logits, and stays exact as p nears 1."""
        where, labels = self._read, self.labels.roll(-1, 1)

        def select(backbone: nn.Module, inputs: object, output: Any) -> None:
            output.last_hidden_state = output.last_hidden_state[where][None]

        with self._changed() as model, unwrapped(model).base_model.register_forward_hook(select):
            output = model(**self.inputs, shift_labels=labels[where][None], fused_lm_head=True)
        scores = output.log_probs[0]
        return scores.new_zeros(where.shape).masked_scatter(where, scores)[:, :-1]

    @cached_property
    def answer_logits(self) -> list[Tensor]:
        with self._changed() as model:
            logits = logits_at(model, self._read, **self.inputs)
        has_label = self.labels.roll(-1, 1)[self._read] != IGNORED
        return list(logits[has_label].split((self.labels[:, 1:] != IGNORED).sum(1).tolist()))

    @cached_property
    def logits(self) -> Tensor:
        with self._changed() as model:
            return model(**self.inputs, use_cache=False).logits

    @cached_property
    def hidden_states(self) -> Sequence[Tensor]:
        options = {"output_hidden_states": True, "logits_to_keep": 1}
        with self._changed() as model:
            return model(**self.inputs, use_cache=False, **options).hidden_states

    @cached_property
    def base(self) -> "Passes":
        return replace(self, model=self.base_model)

    @cached_property
    def _read(self) -> Tensor:
        """[rows, tokens]: where the next token has a label, and one more, so it is never empty."""
        where = pad(self.labels[:, 1:] != IGNORED, (0, 1))
        where[0, 0] = True
        return where

    @contextmanager
    def _changed(self) -> Iterator[nn.Module]:
        with self.model() as model, perturbed(model, self.shifts):
            yield model


@dataclass(frozen=True)
class Answers:
    """The model's outputs on rows of prompt and answer. Position i predicts token i + 1."""

    passes: Passes
    rows: slice = field(default_factory=lambda: slice(None))

    @property
    def mask(self) -> Tensor:
        """[rows, positions]: true where the next token is the answer's."""
        return self.passes.labels[self.rows, 1:] != IGNORED

    @property
    def log_probs(self) -> Tensor:
        """[rows, positions]: of the answer's tokens, and 0 elsewhere."""
        return self.passes.log_probs[self.rows]

    @property
    def logits(self) -> Tensor:
        """[rows, positions, vocabulary], at the prompt's positions too."""
        return self.passes.logits[self.rows, :-1]

    @property
    def answer_logits(self) -> list[Tensor]:
        """For each row, [the answer's tokens, vocabulary]. The prompt costs no logits."""
        return self.passes.answer_logits[self.rows]

    @property
    def hidden_states(self) -> list[Tensor]:
        """[rows, positions, width] for the embeddings, and then after each layer."""
        return [layer[self.rows, :-1] for layer in self.passes.hidden_states]

    @property
    def base(self) -> "Answers":
        """The same from the model that training began with, without gradients."""
        return Answers(self.passes.base, self.rows)

    def mean(self, values: Tensor) -> Tensor:
        """[rows], from [rows, positions]: the mean over each answer's tokens."""
        return values.where(self.mask, 0).sum(1) / self.mask.sum(1).clamp(min=1)


@dataclass(frozen=True)
class Batch:
    """This rank's rows of one micro-batch."""

    answer: Answers
    """What to move toward: a refusal, a look-alike's answer, or an SFT row."""
    target: Answers
    """What to move away from. Only attacks have targets."""
    scale: float
    """The weight of a row that makes the update's loss a mean over all its rows."""
    trainers_loss: Callable[[], Tensor] | None = None
    """For SFT rows: TRL's loss on them."""
    examples: Sequence[Example] = ()
    """For other rows: what each was made from."""


@dataclass(frozen=True)
class Batcher:
    """Makes batches for a model."""

    model: Borrow
    base_model: Borrow
    device: torch.device

    def of_examples(self, examples: Sequence[Example], scale: float, with_targets: bool) -> Batch:
        """`with_targets`, one pass reads answers and targets. If not, targets cost only if read."""
        targets = [example.on_target for example in examples]
        if with_targets:
            passes, split = self._passes([*targets, *examples]), len(targets)
            answer, target = Answers(passes, slice(split, None)), Answers(passes, slice(split))
        else:
            answer, target = Answers(self._passes(examples)), Answers(self._passes(targets))
        return Batch(answer, target, scale, examples=examples)

    def of_conversations(
        self, inputs: Mapping[str, Tensor], parts: int, loss: Callable[[], Tensor]
    ) -> Batch:
        """From what TRL's collator gives, as one of an update's `parts` micro-batches."""
        given = {
            k: inputs[k] for k in ("input_ids", "attention_mask", "position_ids") if k in inputs
        }
        passes = Passes(self.model, self.base_model, given, inputs["labels"])
        scale = 1 / (parts * len(inputs["labels"]))
        return Batch(Answers(passes), Answers(passes, slice(0)), scale, loss)

    def _passes(self, rows: Sequence[Example]) -> Passes:
        # Padding is on the right, where causal attention never looks, so no mask is needed.
        ids = self._padded([e.prompt + e.answer for e in rows], 0)
        labels = self._padded([e.labels for e in rows], IGNORED)
        shifts = [e.shifts for e in rows]
        return Passes(self.model, self.base_model, {"input_ids": ids}, labels, shifts)

    def _padded(self, rows: list[list[int]], padding: int) -> Tensor:
        tensors = [torch.tensor(row) for row in rows]
        return pad_sequence(tensors, batch_first=True, padding_value=padding).to(self.device)


class Microbatches:
    """This rank's share of `examples`. True until all `parts` have been taken."""

    def __init__(self, examples: Sequence[Example] = (), parts: int = 0) -> None:
        self.examples, mine = examples, my_share(examples)
        self.parts = parts
        # Rows of about one length go together, which saves padding.
        rows = iter(sorted(mine, key=lambda example: -example.tokens))
        sizes = (len(mine[part::parts]) for part in range(parts if examples else 0))
        self.shares = [list(islice(rows, size)) for size in sizes]

    def __bool__(self) -> bool:
        return bool(self.shares)

    @property
    def is_idle(self) -> bool:
        """Whether no rank has an example in the next micro-batch."""
        return (self.parts - len(self.shares)) * world_size() >= len(self.examples)

    def take(self) -> tuple[Sequence[Example], float]:
        """A micro-batch's examples, and the weight of each that makes the update's loss a mean."""
        if share := self.shares.pop(0):
            # Gradients are averaged over ranks and summed over micro-batches.
            return share, world_size() / len(self.examples)
        # ZeRO needs every rank to run the same graph, so run a case that counts for nothing.
        return self.examples[:1], 0.0


class BaseModel:
    """With LoRA it is the live model less its adapter, and otherwise a whole copy on each rank.

    Make it before the first update, and before a checkpoint is loaded.
    """

    def __init__(self, trainer: Any, is_needed: bool) -> None:
        self.trainer, self.is_needed = trainer, is_needed
        is_lora = hasattr(trainer.model, "peft_config")
        self.copy = _frozen_copy(trainer.model, trainer.args) if is_needed and not is_lora else None

    @contextmanager
    def borrow(self) -> Iterator[nn.Module]:
        if not self.is_needed:
            raise UserError("A loss term reads `.base`. Set needs_base_model = True on its class.")
        model: Any = self.trainer.model if self.copy is None else self.copy
        with (
            model.disable_adapter() if self.copy is None else nullcontext(),
            torch.no_grad(),
            eval_mode(model),
            self.trainer.accelerator.autocast(),
        ):
            yield model


def _frozen_copy(model: Any, args: Any) -> nn.Module:
    if is_deepspeed_zero3_enabled():
        # No rank has the weights.
        loading = {"dtype": model.dtype, "trust_remote_code": args.trust_remote_code}
        loading |= NO_HUB_KERNELS | (args.model_init_kwargs or {}) | {"device_map": None}
        with unsharded_loading():
            frozen = create_model_from_path(model.name_or_path, **loading)
    else:
        frozen = deepcopy(model)
        # The fused head's wrapper would still call the live model.
        del frozen.forward
    add_fused_lm_head(frozen)
    return frozen.requires_grad_(False).to(args.device)
