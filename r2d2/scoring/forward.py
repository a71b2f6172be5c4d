"""Runs the model's own layers over packed rows, with embeddings and attention that we supply."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from r2d2.scoring.fused_layers import FusedModules
from r2d2.scoring.kernels.torch_path import Rule


class Embeddings:
    """Gemma's E models look each token up again, in a table that feeds every layer.

    Given plain embeddings they ignore that table, or search the whole vocabulary for each row. So
    a row here is both look-ups side by side, and `as_inputs` parts them again.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self.table = model.get_input_embeddings()
        self.width = self.table.weight.shape[1]
        owners = (m for m in model.modules() if "embed_tokens_per_layer" in m._modules)
        self._owner = next(owners, None)

    @torch.no_grad()
    def __call__(self, ids: Tensor) -> Tensor:
        """[tokens, width or more], cut off from the weights' graph."""
        rows = self.table(ids)
        if self._owner is not None:
            rows = torch.cat([rows, self._owner.embed_tokens_per_layer(ids)], 1)
        return rows.detach()

    def as_inputs(self, rows: Tensor) -> dict[str, Tensor]:
        """The model's keywords for `rows` [batch, tokens, width or more]."""
        if self._owner is None:
            return {"inputs_embeds": rows}
        layers = rows[..., self.width :].unflatten(-1, (self._owner.config.num_hidden_layers, -1))
        return {"inputs_embeds": rows[..., : self.width], "per_layer_inputs": layers}

    @torch.no_grad()
    def token_gradient(self, gradient: Tensor) -> Tensor:
        """[tokens, vocabulary], from the gradient at their rows, over the first table's scale."""
        tokens = (gradient[:, : self.width] @ self.table.weight.T).float()
        if self._owner is not None:
            second = self._owner.embed_tokens_per_layer
            more = (gradient[:, self.width :] @ second.weight.T).float()
            tokens[:, : more.shape[1]] += more * _scale(second) / _scale(self.table)
        return tokens


def _scale(table: nn.Module) -> float:
    return float(getattr(table, "embed_scale", 1))


IMPLEMENTATION = "r2d2_packed"


class Unsupported(Exception):
    """The architecture does something that packed scoring cannot follow."""


class Part(Protocol):
    """One case's rows in a pass."""

    embeddings: Tensor
    """[rows, width]"""
    positions: Tensor
    """[rows]"""
    wanted: Tensor
    """On the CPU: the rows whose final hidden states are needed."""

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, rule: Rule) -> Tensor:
        """[rows, heads, D], from `q` [rows, heads, D] and `k`, `v` [kv heads, rows, D]."""
        ...


class _Pass:
    def __init__(self, parts: Sequence[Part], caps_scores: bool) -> None:
        self.parts = parts
        self.caps_scores = caps_scores
        self.sizes = [len(part.positions) for part in parts]
        self.layer = 0

    def attend(self, q: Tensor, k: Tensor, v: Tensor, rule: Rule) -> Tensor:
        pieces = (q.split(self.sizes), k.split(self.sizes, 1), v.split(self.sizes, 1))
        outputs = [
            part.attend(self.layer, q, k, v, rule)
            for part, q, k, v in zip(self.parts, *pieces, strict=True)
        ]
        self.layer += 1
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def _packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    r2d2_pass: _Pass | None = None,
    **other: Any,
) -> tuple[Tensor, None]:
    if r2d2_pass is None:
        raise Unsupported("its layers do not pass keywords on to attention")
    if attention_mask is not None or other.get("s_aux") is not None:
        raise Unsupported("its attention has a mask, a bias or sinks of its own")
    if key.shape != value.shape:
        raise Unsupported("its keys and values differ in size")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    rule = Rule(scale, sliding_window, softcap if r2d2_pass.caps_scores else None)
    # Under autocast the rotary embedding can leave queries and keys wider than values.
    query, key = query.to(value.dtype), key.to(value.dtype)
    with torch.autocast(query.device.type, enabled=False):
        return r2d2_pass.attend(query[0].transpose(0, 1), key[0], value[0], rule)[None], None


AttentionInterface.register(IMPLEMENTATION, _packed_attention)


class Body:
    """A causal language model from its embeddings to its last norm."""

    def __init__(self, model: PreTrainedModel, embeddings: Embeddings) -> None:
        self.embeddings = embeddings
        # A LoRA wrapper's layers sit inside the model that it wraps.
        self.causal_lm = model.get_base_model() if hasattr(model, "get_base_model") else model
        self.layers = self.causal_lm.base_model
        kinds = set(getattr(self.layers.config.get_text_config(), "layer_types", None) or ())
        if others := kinds - {"full_attention", "sliding_attention", "chunked_attention"}:
            # A convolution or a recurrence would run from one candidate's rows into the next's.
            raise Unsupported(f"it has layers that are not attention ({', '.join(sorted(others))})")
        self.fused = FusedModules(self.layers)

    def __call__(self, parts: Sequence[Part]) -> tuple[Tensor, ...]:
        """Each part's final hidden states, [wanted rows, width], from one forward pass."""
        embeddings = torch.cat([part.embeddings for part in parts])
        positions = torch.cat([part.positions for part in parts]).to(embeddings.device)
        # The loss that counts is the stock model's, and its sdpa leaves the soft cap out.
        this_pass = _Pass(parts, caps_scores=self.layers.config._attn_implementation != "sdpa")
        firsts = accumulate(this_pass.sizes[:-1], initial=0)
        wanted = torch.cat([part.wanted + first for part, first in zip(parts, firsts, strict=True)])
        wanted = wanted.to(embeddings.device)
        with self._our_attention(), self.fused.in_place(wanted):
            output = self.layers(
                **self.embeddings.as_inputs(embeddings[None]),
                position_ids=positions[None],
                use_cache=False,
                r2d2_pass=this_pass,
            )
        if this_pass.layer == 0:
            raise Unsupported("it does not use transformers' attention interface")
        return output[0][0].index_select(0, wanted).split([len(part.wanted) for part in parts])

    @contextmanager
    def _our_attention(self) -> Iterator[None]:
        config = self.layers.config
        before = config._attn_implementation
        config._attn_implementation = IMPLEMENTATION
        try:
            yield
        finally:
            config._attn_implementation = before
