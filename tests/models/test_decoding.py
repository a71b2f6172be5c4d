"""The refilled batch, against plain transformers on one prompt at a time."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from r2d2.models import decoding
from r2d2.models.decoding import Stream, decode
from r2d2.models.generator import Sampling
from tests import tiny
from tests.architectures import greedy
from tests.attacks.gradient.test_pez_gbda import LINEAR_ATTENTION


def stream(prompt, length, limit=None, place=0, **sampling):
    """It ends after `length` tokens, which the decoder cannot know beforehand."""
    taken = []

    def goes_on_after(token):
        taken.append(token)
        return len(taken) < length

    made = Stream(prompt, Sampling(limit or 80, **sampling), place, goes_on_after)
    made.taken = taken
    return made


def prompts(*lengths):
    rng = torch.Generator().manual_seed(0)
    return [torch.randint(3, 500, (n,), generator=rng).tolist() for n in lengths]


def shapes_seen(model):
    shapes = []
    embedding = model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, args: shapes.append(tuple(args[0].shape)))
    return shapes


@pytest.mark.parametrize(
    ("top_p", "expected"),
    [(1, [0, 150, 500, 50, 300, 0]), (0.7, [0, 0, 625, 0, 375, 0]), (0, [0, 0, 1000, 0, 0, 0])],
)
def test_evenly_spread_draws_give_each_token_of_the_nucleus_its_share(top_p, expected):
    logits = torch.tensor([0, 0.15, 0.5, 0.05, 0.3, 0]).log().expand(1002, -1)
    draws = torch.tensor([*((n + 0.5) / 1000 for n in range(1000)), 0, 1 - 2**-24])
    *tokens, first, last = decoding.choose(logits, draws, Sampling(1, 1.0, top_p)).tolist()
    assert list(map(tokens.count, range(6))) == expected
    assert 0 not in (expected[first], expected[last])


@pytest.mark.parametrize("architecture", [*tiny.ARCHITECTURES, "qwen3_5_text"])
def test_rows_that_join_and_leave_get_their_own_tokens(architecture):
    window = {"sliding_window": 12} if architecture in ("mistral", "gemma2") else {}
    hybrid = LINEAR_ATTENTION if architecture == "qwen3_5_text" else {}
    model = tiny.tiny_model(architecture, **window, **hybrid)
    lengths = [3, 75, 1, 20, 9, 2, 17, 4]
    streams = list(map(stream, prompts(30, 25, 20, 20, 7, 5, 2, 1), lengths))
    assert set(decode(model, streams, 3)) == set(streams)
    for each, length in zip(streams, lengths, strict=True):
        assert each.taken == greedy(model, each.prompt, length, [])


def test_a_long_reply_does_not_hold_up_the_rows_that_wait():
    model = tiny.tiny_model()
    shapes = shapes_seen(model)
    streams = list(map(stream, prompts(*[5] * 16), [65, 9, 9, 9] * 4))
    list(decode(model, streams, 4))
    # Four fixed batches would take 65 passes each.
    assert len(shapes) < 4 * 65 / 2


def test_samples_share_their_prompt_and_keep_their_own_draws():
    model, [prompt] = tiny.tiny_model(), prompts(20)

    def sampled(places):
        streams = [stream(prompt, 12, place=place, temperature=1.0) for place in places]
        list(decode(model, streams))
        return [tuple(each.taken) for each in streams]

    alone = [sampled([place])[0] for place in range(6)]
    shapes = shapes_seen(model)
    assert sampled(range(6)) == alone
    assert len(set(alone)) == 6
    assert shapes[:2] == [(1, 20), (6, 1)]


def test_the_host_reads_nothing_within_a_burst():
    class Reads(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.count += func.overloadpacket.__name__ in ("_local_scalar_dense", "nonzero")
            return func(*args, **kwargs or {})

    def reads(tokens):
        streams = [stream(p, tokens, temperature=t) for t, p in enumerate(prompts(9, 4))]
        with Reads() as mode:
            list(decode(model, streams))
        return mode.count

    model = tiny.tiny_model()
    assert reads(41) == reads(1)


def test_memory_sizes_the_batch_and_evicts_what_outgrows_it(monkeypatch):
    model = tiny.tiny_model()
    cache = model(torch.tensor([[5]])).past_key_values
    token = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
    monkeypatch.setattr(decoding, "CPU_BYTES", 160 * token)
    monkeypatch.setattr(decoding, "FIRST_ROWS", 2)
    # As a thought does, they go on past their limit.
    streams = [stream(prompt, 50, limit=10) for prompt in prompts(*[10] * 9)]
    expected = [greedy(model, each.prompt, 50, []) for each in streams]
    shapes = shapes_seen(model)
    list(decode(model, streams))
    assert [each.taken for each in streams] == expected
    assert max(rows for rows, _ in shapes) == 160 // (10 + 10)
    assert any(width > 10 for _, width in shapes)
