"""The time left, on a clock of our own."""

import re

import pytest

from r2d2 import progress
from r2d2.models.decoding import decode
from r2d2.progress import Task
from tests import tiny
from tests.models.test_decoding import stream


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: now[0])
    return now


def test_the_time_left_holds_from_the_first_steps_of_searches_that_end_together(clock, capsys):
    """Two models, each loaded for 100 s and searched for 1,200 s: thrice what was estimated."""
    tasks, truths = {name: Task("GCG", 400) for name in "ab"}, []
    with progress.overall(tasks):
        for left in (2400, 1200):
            with progress.piecewise("a" if left == 2400 else "b", 12):
                clock[0] += 100
                progress.loaded()
                for step in progress.steps(30, "GCG", pieces=12):
                    clock[0] += 40
                    truths.append((left - 40 * step, progress.seconds_left(tasks.values())[0]))
                for _ in range(12):
                    progress.finish_piece()
    assert all(0.7 * truth < guess < 1.05 * truth for truth, guess in truths[1:])
    shown = [int(number) for number in re.findall(r"(\d+)%\|", capsys.readouterr().err)]
    assert shown == sorted(shown)
    assert (shown[0], shown[-1], len(set(shown)) > 50) == (0, 100, True)


def test_work_of_unknown_cost_is_said_to_be_left_out_until_it_has_begun():
    assert progress.seconds_left([Task("a", 60), Task("b")]) == (60, False)
    assert progress.seconds_left([Task("b", None, done=0.25, seconds=10)]) == (30, True)


def test_the_time_left_holds_before_any_reply_of_a_batch_has_ended(clock):
    """Every token takes a second. Three replies run to their limit, and one ends early."""
    model, task, guesses = tiny.tiny_model("llama"), Task(), []
    model.get_input_embeddings().register_forward_pre_hook(
        lambda _, ids: clock.__setitem__(0, clock[0] + ids[0].numel())
    )
    streams = [stream([5 + n] * 30, length, limit=81) for n, length in enumerate((81, 81, 81, 60))]

    def advance(replies):
        progress.advance(replies)
        guesses.append((clock[0], progress.seconds_left([task])[0]))

    with progress.overall({"a": task}), progress.piecewise("a", 4):
        for _ in decode(model, streams, advance=advance):
            progress.finish_piece()
    assert len(guesses) == 11
    assert all(spent + left == pytest.approx(clock[0], rel=0.1) for spent, left in guesses)
    assert task.done == pytest.approx(1)
