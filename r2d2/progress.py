"""One bar for work of many kinds, whose time left comes from estimates and the pace so far."""

import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass

from tqdm import tqdm

# The estimates weigh as much as this many seconds of measured work.
TRUST = 10.0
# A loop that ends within this many seconds shows no bar.
DELAY = 5.0
LAYOUT = "{percentage:3.0f}%|{bar:20}| {elapsed}{postfix}"
COUNTED = "{desc}: {percentage:3.0f}%|{bar:20}| {elapsed}, about {remaining} left"
Advance = Callable[[float], object]
"""Is told how many more things are done, which may be a fraction."""


@dataclass
class Task:
    kind: str = ""
    """Tasks of one kind are taken to be slower or faster than their estimates alike."""
    estimate: float | None = None
    """In seconds."""
    done: float = 0.0
    """From 0 to 1."""
    seconds: float = 0.0
    """Spent on that share, less the loading of models."""
    at_most: float | None = None
    """In a cascade, the share of the estimate that no success has spared yet."""

    @property
    def expected(self) -> float | None:
        return self.estimate and self.estimate * (1 if self.at_most is None else self.at_most)


def seconds_left(tasks: Iterable[Task]) -> tuple[float, bool]:
    """The time left, and whether that covers every task."""
    tasks = list(tasks)

    def slowness(some: Iterable[Task], prior: float) -> float:
        begun = [(t.seconds, t.expected * t.done) for t in some if t.expected and t.done]
        return (sum(s for s, _ in begun) + TRUST * prior) / (sum(e for _, e in begun) + TRUST)

    overall, left, is_whole = slowness(tasks, 1.0), 0.0, True
    for task in tasks:
        if task.expected is not None:
            alike = slowness((t for t in tasks if t.kind == task.kind and t is not task), overall)
            left += (1 - task.done) * task.expected * slowness([task], alike)
        elif task.done:
            left += task.seconds * (1 - task.done) / task.done
        else:
            is_whole = False
    return left, is_whole


def _interval() -> float:
    """Seconds between updates. A log file gets a line now and then."""
    return 0.5 if sys.stderr.isatty() else 30


class Bar:
    def __init__(self, tasks: Mapping[str, Task]) -> None:
        self.tasks = dict(tasks)
        self._label, self._task, self._pieces = "", Task(), 1
        self._finished, self._partial = 0, 0.0
        self._clock, self._drawn = time.monotonic(), time.monotonic()
        self._every = _interval()
        self._tqdm = tqdm(total=1, bar_format=LAYOUT, dynamic_ncols=True)

    def begin(self, label: str, pieces: int) -> None:
        self._label, self._pieces = label, pieces
        self._task = self.tasks.get(label, Task())
        self._finished, self._partial, self._clock = 0, 0.0, time.monotonic()
        self._task.done = float(not pieces)
        self.draw()

    def advance(self, finished: int = 0, partial: float = 0) -> None:
        """`partial` is work on pieces that are not finished yet, in pieces."""
        if not self._pieces:
            return
        self._finished += finished
        self._partial = max(0, self._partial + partial - finished)
        self._task.done = min(1, (self._finished + self._partial) / self._pieces)
        self._task.seconds += time.monotonic() - self._clock
        self.restart_clock()
        self.draw()

    def restart_clock(self) -> None:
        self._clock = time.monotonic()

    def draw(self, *, now: bool = False) -> None:
        if not now and time.monotonic() - self._drawn < self._every:
            return
        self._drawn, tasks = time.monotonic(), self.tasks.values()
        weights = [1.0 if task.expected is None else task.expected for task in tasks]
        done = sum(weight * task.done for weight, task in zip(weights, tasks, strict=True))
        self._tqdm.n = min(1, done / sum(weights)) if sum(weights) else 1
        left, is_whole = seconds_left(tasks)
        about = "up to" if any(task.at_most and task.done < 1 for task in tasks) else "about"
        shown = f"{about if is_whole else 'at least'} {tqdm.format_interval(left)} left"
        self._tqdm.set_postfix_str(f"{shown}. {self._label}" if left or not is_whole else "")

    def close(self) -> None:
        self.draw(now=True)
        self._tqdm.close()


_bar: ContextVar[Bar | None] = ContextVar("bar", default=None)


@contextmanager
def overall(tasks: Mapping[str, Task]) -> Iterator[None]:
    """Inside, each `piecewise` moves one bar. `tasks` go by their labels."""
    with closing(Bar(tasks)) as bar:
        outer = _bar.get()
        _bar.set(bar)
        try:
            yield
        finally:
            _bar.set(outer)


@contextmanager
def piecewise(label: str, pieces: int, own_bar: bool = True) -> Iterator[None]:
    """Work that calls `finish_piece`. Outside `overall`, it may have a bar of its own."""
    with overall({label: Task()}) if own_bar and pieces and not _bar.get() else nullcontext():
        if bar := _bar.get():
            bar.begin(label, pieces)
        yield


def at_most(label: str, share: float) -> None:
    """No more than `share` of a task that has not begun is still needed."""
    if (bar := _bar.get()) and (task := bar.tasks.get(label)):
        task.at_most, task.done = share, float(not share)


def split(label: str, ending: str, share: float) -> str:
    """`share` of a task that has not begun becomes a new one. Returns its label."""
    if (bar := _bar.get()) and (task := bar.tasks.get(label)):
        bar.tasks[label + ending] = Task(task.kind, task.expected and task.expected * share)
        task.estimate, task.done = task.estimate and task.estimate * (1 - share), float(share == 1)
    return label + ending


def finish_piece() -> None:
    if bar := _bar.get():
        bar.advance(finished=1)


def advance(pieces: float) -> None:
    """Work on pieces that are not finished yet."""
    if bar := _bar.get():
        bar.advance(partial=pieces)


@contextmanager
def counting(count: int, name: str) -> Iterator[Advance]:
    """A bar of its own for work that takes long. Under another bar, it only keeps that going."""
    if _bar.get() or int(os.environ.get("RANK", "0")) > 0:
        yield tick
        return
    options = {"leave": False, "delay": DELAY, "mininterval": _interval(), "bar_format": COUNTED}
    with tqdm(desc=name, total=count, smoothing=0, **options) as own:
        yield lambda done: own.update(min(done, count - own.n))


def steps(count: int, name: str, pieces: float = 1) -> Iterator[int]:
    """`range(count)`, for a loop that does `pieces` of the work in hand."""
    with counting(count, name) as counted:
        for step in range(count):
            yield step
            advance(pieces / count)
            counted(1)


def loaded() -> None:
    """The time since the last advance went on loading a model, and says nothing of the pace."""
    if bar := _bar.get():
        bar.restart_clock()


def tick(_done: float = 0) -> None:
    """Keeps the bar's clock going within a long piece."""
    if bar := _bar.get():
        bar.draw()
