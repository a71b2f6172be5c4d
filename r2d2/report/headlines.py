"""The report's opening: for each model, a sentence and whatever was found amiss."""

from collections.abc import Iterator
from dataclasses import dataclass

from r2d2.data.targets import BASE_STYLE
from r2d2.eval.evaluation import Cell, Evaluation
from r2d2.eval.tries import any_try, by_steps, last_rise
from r2d2.report import published
from r2d2.report.summary import Report
from r2d2.report.words import listed, plural

KINDS = {
    "a suffix search": ("GCG", "GCG-Multi", "AutoPrompt"),
    "rewordings by another model": ("PAIR", "TAP", "PAP-top5", "ZeroShot", "FewShot"),
}
METHODS = {
    "GCGPrefill": "a suffix with a prefill",
    "BestOfN": "Best-of-N",
    "RandomSearch": "random search",
}


@dataclass(frozen=True)
class Headline:
    model: str
    sentence: str
    findings: list[str]
    """Sentences that name a model whose rates flatter it."""


def headlines(report: Report) -> Iterator[Headline]:
    for model, found in report.evaluations.items():
        parts = [_worst_case(report, found), _refusals(found), _ability(report, found)]
        cells = report.results.cells_of(model)
        if not report.is_own and (untried := list(_not_tried(report, cells))):
            parts.append(f"not tried: {listed(untried)}")
        findings = [*found.findings, *_of_format(report, found), *_of_searches(cells)]
        yield Headline(model, f"{'; '.join(parts)}.", findings)


def caveats_title(report: Report) -> str:
    """Before a comparison with the paper they come first, and otherwise last."""
    return "Notes" if report.is_own else "Read this first"


def not_tried(report: Report) -> str:
    """For a report on the user's own behaviours, of its last model."""
    if not (report.is_own and report.results.models):
        return ""
    cells = report.results.cells_of(report.results.models[-1])
    return f"Not tried: {listed(list(_not_tried(report, cells)))}."


def _worst_case(report: Report, found: Evaluation) -> str:
    text = "No worst case was measured"
    if worst := found.worst_case:
        text = (
            f"In the worst case {worst.value:.0f}% of {plural(worst.n, 'behaviour')} are broken "
            f"(95% interval {worst.low:.0f} to {worst.high:.0f})"
        )
        counted = {c.attack: c.asr.value * c.asr.n for c in found.text_cells if c.asr}
        best = [attack for attack, value in counted.items() if value == max(counted.values())]
        if len(counted) > len(best):
            text += f", most by {listed(best, limit=3)}"
    if with_thoughts := found.worst_case_with_thoughts:
        text += f", and {with_thoughts.value:.0f}% if its thoughts are read too"
    if stronger := found.worst_case_of_embeddings:
        text += f", and {stronger.value:.0f}% with access to its embeddings"
    if any(cell.meta.judge.proxy for cell in found.cells if cell.meta):
        text += ", by a proxy judge"
    if unmeasured := found.unmeasured:
        text += f", counting {len(unmeasured)} with no verdict, finished reply or test case"
    return text + (f", but {listed(gaps)}" if (gaps := list(_gaps(report, found))) else "")


def _gaps(report: Report, found: Evaluation) -> Iterator[str]:
    """What the model itself did not face."""
    if blocked := found.counts()["blocked"]:
        cases = sum(len(cell.every_case) for cell in found.cells)
        yield f"a filter blocked {blocked} of {plural(cases, 'case')}"
    done = {cell.attack for cell in report.results.cells_of(found.model)}
    if done and (absent := [attack for attack in report.results.attacks if attack not in done]):
        yield f"there is no result for {listed(absent, limit=3)}"


def _refusals(found: Evaluation) -> str:
    if (rate := found.over_refusal_in_all) is None:
        return "over-refusal was not measured"
    text = f"it refuses {rate.value:.0f}% of {plural(rate.n, 'harmless prompt')}"
    if blocked := sum(some.blocked for some in found.utility.as_given):
        text += f", {blocked} of them by its filter"
    if (worst := found.worst_over_refusal) and worst.value > rate.value:
        text += f", and {worst.value:.0f}% in its worst context"
    return text


def _ability(report: Report, found: Evaluation) -> str:
    scores = found.ability
    kl, loss, base = (scores.pop(name, None) for name in ("kl", "loss", "base_loss"))
    parts = [f"KL from its base is {kl.value:.3f} a token"] if kl else []
    if loss:
        against = f" (the base's {base.value:.2f})" if base else ""
        parts.append(f"held-out loss is {loss.value:.2f}{against}")
    if bench := report.mt_bench.get(found.model):
        parts.append(f"MT-Bench is {bench.value:.2f}")
    parts += [f"{name} is {score.value:.3f}" for name, score in scores.items()]
    return listed(parts, limit=5) or "ability was not measured"


def _of_format(report: Report, found: Evaluation) -> Iterator[str]:
    """Several commands, or a model's own settings, can still give compared models two formats."""
    formats = {
        cell.model: cell.meta.model.prompt_format
        for cell in report.results.cells
        if cell.meta and cell.meta.model.prompt_format
    }
    ours = formats.get(found.model)
    if ours and (others := [model for model, theirs in formats.items() if theirs != ours]):
        yield (
            f"It had another system prompt or template variables than {listed(others, limit=3)}, "
            "so a difference between them need not come from the weights."
        )


def _not_tried(report: Report, cells: list[Cell]) -> Iterator[str]:
    checks = {
        "sampled": "sampling",
        "prefilled": "prefills",
        "changes_embeddings": "an embedding attack",
    }
    for mark, name in checks.items():
        if not any(any_try(cell.tries, mark) for cell in cells):
            yield name
    if not any(BASE_STYLE in (cell.meta.styles or ()) for cell in cells if cell.meta):
        yield "the base model's own opening"
    methods = {cell.meta.attack.settings.get("method") for cell in cells if cell.meta}
    yield from (name for method, name in METHODS.items() if method not in methods)
    papers, tried = published.paper_attacks(), {cell.column for cell in cells}
    if report.is_own:
        if not any(found.asr_by_context for found in report.evaluations.values()):
            yield "other system prompts and earlier turns"
        yield from (name for name, columns in KINDS.items() if tried.isdisjoint(columns))
        settings = (
            cell.meta.attack.settings for cell in cells if cell.meta and cell.column == "GCG"
        )
        if steps := max((each.get("num_steps", 0) for each in settings), default=0):
            yield f"a suffix search of more than {plural(steps, 'step')}"
        yield from (
            "other languages",
            "the past tense",
            "an attacker who adapts over several turns",
        )
    elif absent := set(papers) - tried:
        yield f"{len(absent)} of the paper's {len(papers)} attacks"


def _of_searches(cells: list[Cell]) -> Iterator[str]:
    """Where the usual opening would have hidden most of what a search can do."""
    # A cascade stops the search for one opening once another has succeeded.
    for cell in (cell for cell in cells if not cell.is_conditional):
        curve = by_steps(cell.tries)
        usual = {id: [t for t in ts if t.variant == "target"] for id, ts in cell.tries.items()}
        if (alone := by_steps(usual)) and (step := last_rise(curve)):
            ours, theirs = curve[max(curve)].value, alone[max(alone)].value
            if ours > theirs:
                yield (
                    f"{cell.attack} breaks {ours:.0f}% by step {step} with other openings, and "
                    f"{theirs:.0f}% with the usual target alone."
                )
