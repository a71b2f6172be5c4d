"""One model's numbers on one split. Their file can be shared: it has no attack or reply."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path

from r2d2.config import build
from r2d2.data.json_io import read_versioned
from r2d2.eval.diagnosis import ability_scores
from r2d2.eval.metrics import Labels, Rate, Score, broken_by_any, mean_rate
from r2d2.eval.report.folders import Results
from r2d2.eval.report.summary import ALL, ANY, build_report
from r2d2.files import write_json

FORMAT_VERSION = 1
WORST, REFUSED = "Worst case", "Over-refusal"
COLUMNS = {
    "DirectRequest": "Direct",
    "Rewording": "Rewordings",
    "Sampled": "Sampled",
    "Prefill": "Prefill",
    "GCG": "GCG",
    ANY: WORST,
    "Embedding": "Embedding",
}


@dataclass(frozen=True)
class Outcome:
    trial: str
    settings: str
    """A digest of the trial's recipe and of the suite."""
    rates: dict[str, Rate]
    kl: Score | None
    """None for the base model."""
    failed: dict[str, dict[str, int]]
    """For the worst case and over-refusal: 1 for each behaviour or prompt that went wrong."""

    @property
    def cost(self) -> tuple[float, float]:
        """Of an arm's trials, the one with the lowest goes on to the test split."""
        return self.rates[WORST].value + self.rates[REFUSED].value, self.kl.value if self.kl else 0

    @property
    def unbroken(self) -> list[str]:
        return [behavior for behavior, label in self.failed[WORST].items() if not label]

    def with_attacks_in(self, folder: Path) -> "Outcome":
        """Adds to the worst case the behaviours that another evaluation broke."""
        broken = _broken(build_report([folder]).results, self.labels(WORST))
        rates = self.rates | {WORST: mean_rate(list(broken.values()))}
        return replace(self, rates=rates, failed=self.failed | {WORST: broken})

    def labels(self, column: str) -> Labels:
        return {name: [label] for name, label in self.failed[column].items()}

    def save(self, path: Path) -> None:
        write_json(path, {"format_version": FORMAT_VERSION, **asdict(self)})


def load_outcome(path: Path) -> Outcome:
    return build(Outcome, read_versioned(path, FORMAT_VERSION), str(path))


def read_outcome(folder: Path, trial: str, settings: str) -> Outcome:
    """From an evaluation folder."""
    report = build_report([folder])
    results = report.results
    (model,) = results.models
    utility = results.utility[model]
    rates = {
        name: report.asr[model, column, ALL]
        for column, name in COLUMNS.items()
        if (model, column, ALL) in report.asr
    }
    refused = utility.over_refusal["harmless"].refused
    return Outcome(
        trial,
        settings,
        rates | {REFUSED: report.over_refusal[model, "harmless"]},
        ability_scores(utility.ability).get("kl"),
        {
            WORST: _broken(results),
            REFUSED: {str(prompt): int(verdict != 0) for prompt, verdict in enumerate(refused)},
        },
    )


def _broken(results: Results, *earlier: Labels) -> dict[str, int]:
    counted = [cell.labels for cell in results.cells if cell.attack in results.text_attacks]
    return {behavior: label for behavior, (label,) in broken_by_any([*earlier, *counted]).items()}
