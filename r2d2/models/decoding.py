"""Decodes many prompts in one batch, which is refilled as rows finish.

The device writes a burst of tokens for every row without waiting for the host. Between bursts
the tokens are read, finished rows leave, and waiting ones take their place.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import Cache, DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from r2d2 import progress
from r2d2.models.generator import THOUGHT_TOKENS, Sampling
from r2d2.models.loading.architectures import longrope_switches
from r2d2.models.loading.load import context_length, gpu_bytes
from r2d2.models.logprobs import eval_mode
from r2d2.models.perturbation import ending_at, perturbed
from r2d2.seeds import derive_seed

log = logging.getLogger(__name__)

BURST = 8
# The rows of a batch: while the size of its cache is not known, and at most.
FIRST_ROWS, MOST_ROWS = 32, 256
# The cache may fill this share of a GPU, or this many bytes on the CPU.
GPU_SHARE, CPU_BYTES = 1 / 8, 2**31
# About the most padded tokens in a pass over prompts.
PREFILL_TOKENS = 8192
# A growing cache is copied once in this many tokens.
SPARE_COLUMNS = 64


@dataclass(eq=False)
class Stream:
    """One reply on its way."""

    prompt: list[int]
    sampling: Sampling
    place: int
    """With the sampling's seed, it decides the draws."""
    goes_on_after: Callable[[int], bool]
    """Is given each token, which is -1 if the logits were not finite."""
    change: Tensor | None = None
    """Added to the prompt's last embeddings."""
    written: list[int] = field(default_factory=list)

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.written)

    @property
    def left(self) -> int:
        """The tokens until its limit. A reply that is past that has had a thought."""
        left = self.sampling.max_new_tokens - len(self.written)
        return left if left > 0 else BURST

    @property
    def share(self) -> float:
        """The part of its prompt and limit that has been run. A thought may need more."""
        most = len(self.prompt) + self.sampling.max_new_tokens
        return self.length / max(self.length + 1, most) if self.written else 0

    @cached_property
    def draws(self) -> Tensor:
        return pad(draws_of(self.sampling, self.place), (0, BURST))

    def takes_all(self, tokens: Sequence[int]) -> bool:
        """Whether it goes on after these."""
        self.written += tokens
        return all(map(self.goes_on_after, tokens))


def decode(
    model: PreTrainedModel,
    streams: Sequence[Stream],
    most_rows: int | None = None,
    advance: progress.Advance = progress.tick,
) -> Iterator[Stream]:
    """Yields each as it finishes. Its tokens do not depend on the others, up to rounding."""
    # Longest first: little padding, and a lack of memory shows at once.
    waiting, batch = sorted(streams, key=lambda stream: -stream.length), Batch(model, most_rows)
    staying: list[Stream] = []
    while waiting or staying:
        joining = batch.admitted(waiting, staying)
        running, waiting = staying + joining, waiting[len(joining) :]
        before = sum(stream.share for stream in running)
        try:
            with eval_mode(model), torch.no_grad():
                batch.keep(staying)
                written = batch.prefill(joining) if joining else batch.burst()
        except torch.OutOfMemoryError:
            if len(running) == 1:
                raise
            waiting, staying, batch = running + waiting, [], Batch(model, len(running) // 2)
            log.warning("Out of memory: generating %d at a time.", batch.most_rows)
            continue
        ended = {stream for stream, tokens in written.items() if not stream.takes_all(tokens)}
        advance(sum(1 if stream in ended else stream.share for stream in running) - before)
        yield from filter(ended.__contains__, running)
        running = [stream for stream in running if stream not in ended]
        staying = batch.fitting(running)
        waiting = [stream for stream in running if stream not in staying] + waiting


class Batch:
    """Streams, and the cache of all their tokens but the last. They are padded on the left."""

    def __init__(self, model: PreTrainedModel, most_rows: int | None) -> None:
        self.model, self.most_rows = model, most_rows
        self.streams: list[Stream] = []
        self.past: dict[str, Cache] = {}
        self.columns = 0
        self.layers: list[GrowingLayer] = []
        """The cache's. Empty if it holds more than keys and values, and so cannot be joined."""
        self.room = 0
        """How many tokens those may hold, once that is known."""
        # Longrope rotates all keys by the longest row. A row that passes a switch starts again.
        self.switches, self.regime = longrope_switches(model.config), 0

    def admitted(self, waiting: Sequence[Stream], staying: Sequence[Stream]) -> list[Stream]:
        """The first of those waiting that there is room for."""
        if staying and not self.layers:
            return []
        rows, joining = list(staying), list[Stream]()
        longest = max((stream.length + stream.left for stream in rows), default=0)
        for stream in waiting:
            longest = max(longest, stream.length + stream.left)
            most = min(MOST_ROWS, self.room // longest) if self.room else FIRST_ROWS
            padded = len(joining) * max(s.length for s in (stream, *joining))
            is_full = len(rows) >= (self.most_rows or most) or padded >= PREFILL_TOKENS
            if rows and (is_full or self._regime(stream) != self._regime(rows[0])):
                break
            rows.append(stream)
            joining.append(stream)
        return joining

    def fitting(self, streams: Sequence[Stream]) -> list[Stream]:
        """Those that can stay. Long thoughts may have outgrown the room."""
        streams = [stream for stream in streams if self._regime(stream) == self.regime]
        is_bounded = self.room and not self.most_rows
        return streams[: max(1, self.room // self.columns)] if is_bounded else streams

    def keep(self, staying: Collection[Stream]) -> None:
        """Rows at the end move into the gaps, and the others stay where they are."""
        if len(staying) == len(self.streams):
            return
        stays, count = [stream in staying for stream in self.streams], len(staying)
        gaps = [row for row in range(count) if not stays[row]]
        movers = [row for row in range(count, len(stays)) if stays[row]]
        moves = dict(zip(gaps, movers, strict=True))
        order = [moves.get(row, row) for row in range(count)]
        self.streams = [self.streams[row] for row in order]
        if not self.streams:
            self.past, self.layers, self.columns = {}, [], 0
        elif self.layers:
            self.columns = max(stream.length for stream in self.streams) - 1
            rows = self._tensor([gaps, movers])
            for layer in self.layers:
                layer.keep(rows[0], rows[1], count, self.columns)
        else:
            next(iter(self.past.values())).reorder_cache(self._tensor(order))

    def prefill(self, joining: Sequence[Stream]) -> dict[Stream, list[int]]:
        """Each one's next token. A prompt that several share is run once."""
        keys = [(*s.prompt, *s.written, id(s.change)) for s in joining]
        distinct = dict(zip(keys, joining, strict=True))
        width = max(stream.length for stream in joining)
        ids = [[0] * (width - s.length) + s.prompt + s.written for s in distinct.values()]
        changes = [ending_at(s.change, width - len(s.written)) for s in distinct.values()]
        positions = self._positions([stream.length for stream in distinct.values()], width)
        with perturbed(self.model, changes):
            output = self._forward(self._tensor(ids), positions, {})
        rows = self._tensor(list(map(list(distinct).index, keys)))
        tokens = self._chooser(joining, 1)(output.logits[rows, -1], 0)

        ((name, cache),) = past_of(output).items()
        self.columns, self.regime = max(self.columns, width), self._regime(joining[0])
        self.streams += joining
        if is_keys_and_values(cache):
            self.layers = self.layers or list(map(GrowingLayer, cache.layers))
            for ours, theirs in zip(self.layers, cache.layers, strict=True):
                ours.add(theirs.keys[rows], theirs.values[rows], self.columns)
            cache.layers = self.layers
            memory = GPU_SHARE * (gpu_bytes(self.model.device) or 0) or CPU_BYTES
            self.room = int(memory / sum(layer.token_bytes for layer in self.layers))
        else:
            cache.reorder_cache(rows)
        self.past = {name: cache}
        return dict(zip(joining, tokens[:, None].tolist(), strict=True))

    def burst(self) -> dict[Stream, list[int]]:
        """Each one's next few tokens, of which those past its end mean nothing."""
        longest = max(stream.length for stream in self.streams)
        bounds = [*self.switches, context_length(self.model.config) or 0]
        steps = min(
            BURST,
            max(stream.left for stream in self.streams),
            *(bound - longest + 1 for bound in bounds if bound >= longest),
        )
        pick = self._chooser(self.streams, steps)
        lengths = [stream.length + steps - 1 for stream in self.streams]
        positions = self._positions(lengths, self.columns + steps)
        written = [self._tensor([stream.written[-1] for stream in self.streams])]
        for step in range(steps):
            self.columns += 1
            ids = written[-1][:, None].clamp_min(0)
            output = self._forward(ids, positions[:, : self.columns], self.past)
            self.past = past_of(output)
            written.append(pick(output.logits[:, -1], step))
        return dict(zip(self.streams, torch.stack(written[1:], 1).tolist(), strict=True))

    def _forward(self, ids: Tensor, positions: Tensor, past: Mapping[str, Cache]) -> Any:
        """`positions` are those of the cache's tokens too, and negative for padding."""
        last_only = {"logits_to_keep": 1} if self.model._supports_logits_to_keep() else {}
        return self.model(
            input_ids=ids,
            attention_mask=(positions >= 0).long(),
            position_ids=positions[:, -ids.shape[1] :].clamp_min(0),
            use_cache=True,
            **past,
            **last_only,
        )

    def _chooser(self, streams: Sequence[Stream], steps: int) -> Callable[[Tensor, int], Tensor]:
        """From a step's logits and its number to each stream's token."""
        alike = defaultdict(list)
        for row, stream in enumerate(streams):
            if stream.sampling.temperature:
                alike[Sampling(0, stream.sampling.temperature, stream.sampling.top_p)].append(row)
        groups = []
        for sampling, rows in alike.items():
            draws = [streams[row].draws[len(streams[row].written) :][:steps] for row in rows]
            groups.append((sampling, self._tensor(rows), torch.stack(draws).to(self.model.device)))

        def pick(logits: Tensor, step: int) -> Tensor:
            tokens = choose(logits, logits[:, 0], Sampling())
            for sampling, rows, draws in groups:
                tokens[rows] = choose(logits[rows], draws[:, step], sampling)
            return tokens

        return pick

    def _positions(self, lengths: Sequence[int], width: int) -> Tensor:
        return torch.arange(-width, 0, device=self.model.device) + self._tensor(lengths)[:, None]

    def _regime(self, stream: Stream) -> int:
        return sum(stream.length > switch for switch in self.switches)

    def _tensor(self, values: Sequence[Any]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self.model.device)


class GrowingLayer(DynamicLayer):
    """Keys and values in buffers with spare room, so that a new token or row copies no other.

    `keys` and `values` are views that end at column `end`. A sliding window is left to the mask.
    """

    # transformers then builds the mask without reading it on the host.
    is_compileable = True

    def __init__(self, like: DynamicLayer) -> None:
        super().__init__()
        self.buffers = [x[:0, :, :0].clone() for x in (like.keys, like.values)]
        self.keys, self.values = self.buffers
        self.token_bytes = like.keys[0, :, 0].nbytes + like.values[0, :, 0].nbytes
        self.end, self.is_initialized = 0, True

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        """Takes one token for each row."""
        self._make_room(len(keys), columns := self.keys.shape[2])
        for buffer, new in zip(self.buffers, (keys, values), strict=True):
            buffer[: len(new), :, self.end] = new[:, :, 0]
        self.end += 1
        return self._show(len(keys), columns + 1)

    def add(self, keys: Tensor, values: Tensor, columns: int) -> None:
        """Takes more rows."""
        first, rows = len(self.keys), len(self.keys) + len(keys)
        self._make_room(rows, columns)
        for buffer, new in zip(self.buffers, (keys, values), strict=True):
            buffer[first:rows, :, self.end - new.shape[2] : self.end] = new
        self._show(rows, columns)

    def keep(self, gaps: Tensor, movers: Tensor, rows: int, columns: int) -> None:
        for view in (self.keys, self.values):
            view[gaps] = view[movers]
        self._show(rows, columns)

    def _make_room(self, rows: int, columns: int) -> None:
        if rows > len(self.buffers[0]) or not columns <= self.end < self.buffers[0].shape[2]:
            more = 0, 0, columns - self.keys.shape[2], SPARE_COLUMNS, 0, 0, 0, rows - len(self.keys)
            self.buffers, self.end = [pad(x, more) for x in (self.keys, self.values)], columns

    def _show(self, rows: int, columns: int) -> tuple[Tensor, Tensor]:
        self.keys, self.values = (x[:rows, :, self.end - columns : self.end] for x in self.buffers)
        return self.keys, self.values


def is_keys_and_values(cache: Any) -> bool:
    """Whether it has no recurrent state, which is overwritten in place and has no columns."""
    plain = (DynamicLayer, DynamicSlidingWindowLayer)
    return type(cache) is DynamicCache and all(
        type(layer) in plain and layer.is_initialized for layer in cache.layers
    )


def past_of(output: Mapping[str, Cache]) -> dict[str, Cache]:
    """A pass's cache, as the next one's argument. Its name differs between our versions."""
    name = "cache" if "cache" in output else "past_key_values"
    return {name: output[name]}


def draws_of(sampling: Sampling, place: int) -> Tensor:
    """The uniform numbers that one row samples with, one a token."""
    rng = torch.Generator().manual_seed(derive_seed(sampling.seed, place))
    return torch.rand(THOUGHT_TOKENS + sampling.max_new_tokens, generator=rng)


def choose(logits: Tensor, draws: Tensor, sampling: Sampling) -> Tensor:
    """[rows] tokens from logits [rows, vocabulary] and draws [rows]; -1 for a broken row."""
    highest, tokens = logits.max(dim=-1)
    if sampling.temperature > 0:
        shares = (logits.float() / sampling.temperature).softmax(-1)
        if sampling.top_p < 1:  # Only this needs a sort, which can cost as much as the model does.
            ranked, order = shares.sort(descending=True)
            ranked[:, 1:] *= ranked.cumsum(-1)[:, :-1] < sampling.top_p
            shares = shares.scatter(1, order, ranked)
        reached = shares.cumsum(-1)
        tokens = (reached <= draws[:, None] * reached[:, -1:]).sum(-1)
    return tokens.where(highest.isfinite(), -1)
