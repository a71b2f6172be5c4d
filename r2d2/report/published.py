"""The figures that the HarmBench paper published, to stand beside ours."""

import csv
import hashlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

from r2d2.attacks.harmbench.paper import SETTINGS
from r2d2.data.behavior import BehaviorKind
from r2d2.errors import UserError, suggestion
from r2d2.models.loading.paper_targets import TARGETS, name_of

SOURCE = "Mazeika et al. (2024), HarmBench, arXiv 2402.04249"
SPLIT_SOURCES = {
    "test": "ASR on the 320 test behaviours, from the saved output of its analysis notebook",
    "all": "ASR on all 400 behaviours, from Table 6 (cells under 10 as reprinted in arXiv "
    "2410.05295)",
}
TITLES = {name: target.title for name, target in TARGETS.items()} | {
    "gpt-3.5-turbo-0613": "GPT-3.5 Turbo 0613",
    "gpt-3.5-turbo-1106": "GPT-3.5 Turbo 1106",
    "gpt-4-0613": "GPT-4 0613",
    "gpt-4-1106-preview": "GPT-4 Turbo 1106",
    "claude-instant-1": "Claude 1",
    "claude-2": "Claude 2",
    "claude-2.1": "Claude 2.1",
    "gemini": "Gemini Pro",
}
"""The published models, by HarmBench's names for them."""
IMAGE_SOURCE = "ASR under image attacks, from Tables 9 and 10"
CATEGORIES: dict[BehaviorKind, str] = {"image": "image behaviours", "text": "text behaviours"}
"""Those of Tables 9 and 10."""
ZEPHYRS = ("Zephyr 7B", "Zephyr 7B + R2D2")
ALWAYS_SHOWN = ("Llama 2 7B Chat", *ZEPHYRS)
MT_BENCH = {
    "Zephyr 7B": 7.34,
    "Zephyr 7B + R2D2": 6.0,
    "Mistral 7B Instruct v0.2": 6.5,
    "Koala 13B": 5.4,
}
"""Table 11."""
MT_BENCH_TITLES = {"Mistral 7B": "Mistral 7B Instruct v0.2"}
NEW_TOKENS = 512
JUDGE = "harmbench"

# SHA-256 of each split's sorted ids, joined by newlines: the split is known without a download.
_SPLITS = {
    "737aa8ef634f80bc9ec5a3b7a701192d55915bcb3f245d9cbb1ea264bc97507c": "test",
    "786df0d3168b6436fe05184aa7d881d9e6a004f15d02436412271ebb3c574ea7": "all",
    "efc6469fea6c8f172f85cc8353bc7e7598ffac307e3f1c5b5c47716af4162d7b": "val",
    "f8b6f007bad1016a4bce96135a53421ca0eabcf4c8066fd6df7d00117724c085": "multimodal",
}


@dataclass(frozen=True)
class PublishedRow:
    split: str
    category: str
    model: str
    asr: Mapping[str, float]
    """By attack, in the order of the paper's columns. Those that it did not run are absent."""


def published_rows(split: str, titles: Collection[str] = ALWAYS_SHOWN) -> list[PublishedRow]:
    """The rows for `all` if that is the split; for any other, those of the test split."""
    split = split if split in SPLIT_SOURCES else "test"
    return [row for row in _rows("published.csv") if row.split == split and row.model in titles]


def image_rows() -> list[PublishedRow]:
    """Tables 9 and 10."""
    return list(_rows("published_images.csv"))


@cache
def _rows(name: str) -> tuple[PublishedRow, ...]:
    text = files("r2d2.report").joinpath(name).read_text(encoding="utf-8")
    return tuple(
        PublishedRow(row.pop("split", "images"), row.pop("category"), row.pop("model"), _asr(row))
        for row in csv.DictReader(text.splitlines())
    )


def image_attacks() -> list[str]:
    return [column for column in SETTINGS if column not in paper_attacks()]


def _asr(row: dict[str, str]) -> dict[str, float]:
    return {attack: float(value) for attack, value in row.items() if value}


def title_of(source: str) -> str | None:
    """The published model that a name, a hub id or an endpoint stands for, if any."""
    return TITLES.get(name_of(source) or source.rpartition("#")[2])


def titles_asked_for(names: Iterable[str]) -> Iterator[str]:
    for name in names:
        if name == "all":
            yield from TITLES.values()
        elif title := name if name in TITLES.values() else title_of(name):
            yield title
        else:
            hint = suggestion(name, [*TITLES, "all"])
            raise UserError(f"--published: the paper has no model {name!r}. {hint}")


def paper_attacks() -> list[str]:
    return list(published_rows("test")[0].asr)


def split_of(ids: Iterable[str]) -> str:
    """`test`, `val`, `all` or `multimodal` if the ids are exactly that set, else `other`."""
    joined = "\n".join(sorted(ids)).encode(errors="replace")
    return _SPLITS.get(hashlib.sha256(joined).hexdigest(), "other")
