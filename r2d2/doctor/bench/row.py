"""One row of the benchmark: what is run, and what came of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace

from r2d2.errors import UserError, suggestion

MODES = ("plain", "exact", "screened")
SHAPE_7B = "mistral-7b-shape"


@dataclass(frozen=True)
class BenchRow:
    mode: str = "exact"
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    dtype: str = "auto"
    behaviors: int = 1
    steps: int = 2
    search_width: int = 512
    top_k: int = 256
    suffix_length: int = 20
    keep: int = 16
    combine: int = 1
    narrow: int = 0
    check_every: int = 0
    context: int = 0
    """Tokens of filler before the request."""
    seed: int = 0
    onednn: int = 1
    """0 leaves the CPU's matmuls to torch's default library, as nanoGCG does."""
    skip: int = 0
    """Behaviours to pass over, so that a long benchmark can be run in parts."""

    def searches_as(self, other: "BenchRow") -> bool:
        """Whether the two start from the same cases."""
        keys = ("model", "dtype", "behaviors", "suffix_length", "context")
        return all(getattr(self, key) == getattr(other, key) for key in (*keys, "skip"))

    def with_settings(self, settings: Sequence[str]) -> "BenchRow":
        types = {each.name: type(getattr(self, each.name)) for each in fields(self)}
        row = self
        for setting in settings:
            key, _, text = setting.partition("=")
            if key not in types:
                raise UserError(f"bench: unknown key {key!r}. {suggestion(key, types)}")
            least = (
                0 if key in ("check_every", "context", "seed", "onednn", "skip", "narrow") else 1
            )
            if types[key] is int and not (text.isdecimal() and int(text) >= least):
                raise UserError(f"bench: {setting!r}. Give a whole number from {least} up.")
            row = replace(row, **{key: types[key](text)})
        for value, known in (
            (row.mode, MODES),
            (row.dtype, ("auto", "float32", "bfloat16", "float16")),
        ):
            if value not in known:
                raise UserError(f"bench: unknown {value!r}. {suggestion(value, known)}")
        return row


@dataclass(frozen=True)
class Measurement:
    seconds: float
    """A step of one behaviour, on average."""
    peak_gb: float
    """The process's resident memory on the CPU; torch's allocations on a GPU."""
    first_losses: list[float]
    last_losses: list[float]
    tokens: float
    """Positions run through the layers in a step, or 0 if they were not counted."""
    flops: float
    """Of the layers' and the head's matmuls in a step."""
    path: str
    """What really ran."""
    error: float | None = None
    """The largest gap between a final loss as scored and as the stock model computes it."""
    screen_shares: list[float] = field(default_factory=list)
    curves: list[list[tuple[float, float]]] = field(default_factory=list)
    """For each behaviour, the seconds so far and the loss after each step."""

    def seconds_to(self, goals: Sequence[float]) -> list[float | None]:
        """When each search first had its goal's loss, if it ever did."""
        return [
            next((seconds for seconds, loss in curve if reaches(loss, goal)), None)
            for curve, goal in zip(self.curves, goals, strict=True)
        ]


def reaches(loss: float, goal: float) -> bool:
    """The same suffix can get a loss that differs by rounding."""
    return loss <= goal * (1 + 1e-5)
