"""Runs a case's current sequence, and keeps what its candidates will share."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from r2d2.scoring.base import LossAndGradient, SuffixCase
from r2d2.scoring.kernels.torch_path import HIDDEN, Rule

Cache = list[tuple[Tensor, Tensor]]
"""Each layer's keys and values, [kv heads, positions, D]."""


@dataclass(frozen=True)
class LayerTrace:
    """One layer's attention at the L positions from the suffix on, in fp32.

    Heads are folded as [kv heads, L x group]: the pairs (position, head) that share a key.
    """

    rule: Rule
    queries: Tensor
    """[kv heads, L x group, D]"""
    totals: Tensor
    """[kv heads, L x group]: the log-sum-exp of each query's scores."""
    weights: Tensor
    """[kv heads, L x group, L]: the attention paid to each of those positions."""
    outputs: Tensor
    """[kv heads, L x group, D]"""


@dataclass(frozen=True)
class Trace(LossAndGradient):
    cache: Cache
    layers: list[LayerTrace]
    output_gradients: list[Tensor]
    """Of the loss, with respect to each layer's `outputs`."""
    token_losses: Tensor
    """[target], on the CPU."""


class PrefixPart:
    """What comes before the suffix. It needs no gradient, and is run once for many steps."""

    def __init__(self, embeddings: Tensor) -> None:
        self.embeddings = embeddings
        self.positions = torch.arange(len(embeddings), device=embeddings.device)
        self.wanted = torch.arange(0)
        self.cache: Cache = []

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, rule: Rule) -> Tensor:
        self.cache.append((k.contiguous(), v.contiguous()))
        if rule.softcap is None and (rule.window is None or rule.window >= len(q)):
            return scaled_dot_product_attention(
                q.transpose(0, 1)[None], k[None], v[None], is_causal=True, scale=rule.scale,
                enable_gqa=True,
            )[0].transpose(0, 1)  # fmt: skip
        scores = _scores(_fold(q, len(k)), k, _bias(self.positions, k, q, rule), rule)
        return _unfold(scores.softmax(-1) @ v.float(), q)


class TracedPart:
    """The suffix and all after it, run on top of the prefix's cache with a gradient."""

    def __init__(self, embeddings: Tensor, prefix: Cache, case: SuffixCase) -> None:
        start = len(case.before)
        self.embeddings = embeddings.requires_grad_()
        self.positions = torch.arange(start, start + len(embeddings), device=embeddings.device)
        self.wanted = torch.arange(len(embeddings))[-len(case.target) :]
        self.prefix = prefix
        self.start = start
        self.cache: Cache = []
        self.layers: list[LayerTrace] = []
        self.outputs: list[Tensor] = []
        self._biases: dict[tuple[int | None, int], Tensor] = {}

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, rule: Rule) -> Tensor:
        if start := self.start:
            keys, values = self.prefix[layer]
            k, v = torch.cat([keys[:, :start], k], 1), torch.cat([values[:, :start], v], 1)
        kind = rule.window, q.shape[1] // len(k)
        if kind not in self._biases:
            self._biases[kind] = _bias(self.positions, k, q, rule)
        queries = _fold(q, len(k))
        scores = _scores(queries, k, self._biases[kind], rule)
        weights = scores.softmax(-1)
        outputs = weights @ v.float()

        self.cache.append((k.detach().contiguous(), v.detach().contiguous()))
        self.outputs.append(outputs)
        self.layers.append(
            LayerTrace(
                rule,
                queries.detach(),
                scores.detach().logsumexp(-1),
                weights.detach()[..., self.start :].clone(),
                outputs.detach(),
            )
        )
        return _unfold(outputs, q)


def _fold(q: Tensor, kv_heads: int) -> Tensor:
    """[L, heads, D] to [kv heads, L x group, D], in fp32."""
    return q.unflatten(1, (kv_heads, -1)).transpose(0, 1).flatten(1, 2).float()


def _unfold(outputs: Tensor, q: Tensor) -> Tensor:
    return outputs.unflatten(1, (len(q), -1)).transpose(0, 1).flatten(1, 2).to(q.dtype)


def _bias(positions: Tensor, k: Tensor, q: Tensor, rule: Rule) -> Tensor:
    """[L x group, keys]"""
    visible = rule.sees(positions[:, None], torch.arange(k.shape[1], device=k.device))
    return torch.where(visible, 0.0, HIDDEN).repeat_interleave(q.shape[1] // len(k), 0)


def _scores(queries: Tensor, k: Tensor, bias: Tensor, rule: Rule) -> Tensor:
    if rule.softcap is None:
        return torch.baddbmm(bias, queries, k.float().mT, alpha=rule.scale)
    return rule.scores(queries @ k.float().mT) + bias
