"""`harden`: checks, splits, sizes, trains, tests and reports. The same call again resumes."""

import logging
import os
import re
import shlex
import shutil
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import yaml

from r2d2.attacks.openings import BASE, FIRST, USUAL_START
from r2d2.attacks.registry import load_attack
from r2d2.data.assets import resolve
from r2d2.data.behaviors import Behaviors, load_behaviors
from r2d2.data.history import as_history
from r2d2.data.json_io import read_json
from r2d2.data.prompts import Harmless, load_harmless
from r2d2.data.test_case import TestCase, stored
from r2d2.errors import Problems, UserError, check_range
from r2d2.eval.evaluation import Evaluation
from r2d2.eval.results import (
    JudgeChecks,
    ResultsFolder,
    write_side_file,
)
from r2d2.eval.run import evaluate
from r2d2.eval.suite import make_suite
from r2d2.eval.verdict import Verdict
from r2d2.files import MIB, locked, make_ignored_folder, read_text, write_atomically
from r2d2.hardening import judge_check
from r2d2.hardening.budget import Budget, Data, measure_pace, size
from r2d2.hardening.inputs import Inputs, read_inputs
from r2d2.hardening.rounds import SETTINGS, Folder, State
from r2d2.hardening.settings import (
    FROM_THE_SUITE,
    RECIPE,
    Round,
    as_overrides,
    recipe_keys,
    sorted_keys,
    suite_keys,
)
from r2d2.hardening.split import Split, relabelled, row_digest, split, write_rows
from r2d2.judges.given import AnyJudge, as_setting
from r2d2.judges.refusal import USUAL
from r2d2.judges.registry import judge_identity
from r2d2.keys import digest, keyed
from r2d2.models.cache import free_memory
from r2d2.models.config import ModelConfig
from r2d2.models.loading.identity import model_identity
from r2d2.models.loading.load import load_model
from r2d2.models.loading.marker import MARKER, read_marker
from r2d2.models.local import LocalModel
from r2d2.privacy import public_name
from r2d2.report.failures import validations
from r2d2.report.html import html
from r2d2.report.summary import build_report
from r2d2.report.text import opening
from r2d2.seeds import fixed_sample
from r2d2.train.card import VALIDATED
from r2d2.train.recipe.run import train
from r2d2.train.recipe.schema import RECORD, load_recipe
from r2d2.train.runtime.sft import check_has_length

log = logging.getLogger(__name__)

MINUTES = 30
TESTED = "## Tested on held-out prompts"


@dataclass(frozen=True, repr=False)
class Hardened:
    model: Path
    report: Path
    before: Evaluation
    after: Evaluation
    verdict: Verdict | None
    summary: str

    def __repr__(self) -> str:
        places = [f"Model:    {self.model}", f"Report:   {self.report}"]
        places.append(f"Failures: r2d2 show {shlex.quote(str(self.model.parent))}")
        return "\n".join([self.summary, "", *places])


def harden(
    model: str | Path,
    behaviors: Behaviors,
    harmless: Harmless,
    out: str | Path,
    *,
    system: str | Path | None = None,
    refusal: str = USUAL,
    judge: AnyJudge = "refusal",
    labels: str | Path | None = None,
    minutes: float = MINUTES,
    completions: bool = False,
    overrides: Sequence[str] = (),
) -> Hardened:
    """Trains a model to refuse `behaviors` and answer `harmless`, and tests it before and after.

    `system` is the system prompt, or the `Path` of a file that holds it. `overrides` are
    `key=value` settings of the recipe and the suite.
    """
    out, found = Path(out).expanduser().absolute(), Problems()
    own: dict[str, Any] = {"name": str(model), "system": None}
    with found.noted():
        own["system"] = (
            read_text(resolve(system), MIB).strip() if isinstance(system, Path) else system
        )
    job = Job(Folder(out), own, as_setting(judge), refusal, [], [])
    with found.noted():
        training, testing = sorted_keys(overrides)
        job = replace(job, training=training, testing=testing)
        job.check_keys()
    with found.noted():
        check_range({"--minutes": minutes}, "--minutes", above=0, at_most=1e6)
    with found.noted():
        if int(os.environ.get("WORLD_SIZE", "1")) > 1:
            raise UserError("harden runs in one process. For several GPUs, launch a recipe.")
        job.folder.check()
    inputs = read_inputs(found, own, behaviors, harmless, job.judge, labels, overrides)
    usual = asdict(ModelConfig(""))
    job = replace(job, model={k: v for k, v in asdict(inputs.spec.config).items() if v != usual[k]})

    make_ignored_folder(out)
    with locked(out / ".lock", "or choose another --out"):
        state = _begin(job, inputs, minutes)
        assert state.plan is not None
        _train(job, state.plan, state.round)
        return _test(job, state, completions)


@dataclass(frozen=True)
class Job:
    folder: Folder
    model: dict[str, Any]
    judge: Any
    refusal: str
    training: list[str]
    testing: list[str]
    """The user's keys for the recipe, and for the suite."""

    @property
    def out(self) -> Path:
        return self.folder.root

    def suite(self, plan: Round) -> dict[str, Any]:
        title = {"title": f"{public_name(self.model['name'])}, hardened"}
        return title | suite_keys(plan, self.model, self.judge, self.out / "data", self.testing)

    def recipe(self, plan: Round, round: int, may_resume: bool = False) -> list[str]:
        """A later round goes on from the last model, and stays anchored to the first."""
        keys = {"model": self.model, "r2d2.refusal": self.refusal}
        last: dict[str, Any] = {"training.output_dir": str(self.out / "train")}
        if round > 1:
            last |= {
                "model.name": str(self.folder.kept(round - 1) / "model"),
                "model.revision": None,
            }
            last |= {"r2d2.base_model": self.model}
        if may_resume and any((run := self.out / "train").glob(f"*/{MARKER}")):
            # Another judge or threshold is for the test. Validation goes on as it began.
            began = read_json(run / RECORD)["recipe"]["evaluation"]
            keys |= {f"evaluation.{key}": began[key] for key in FROM_THE_SUITE}
        ours = recipe_keys(plan, self.suite(plan), self.folder.data(round), self.training)
        return [*ours, *as_overrides(keys), *self.training, *as_overrides(last)]

    def check_keys(self) -> None:
        """On any budget, since they do not depend on it."""
        plan, problems = Round(Budget(3, 100, 0), 100, [FIRST], 1), Problems()
        plain = replace(self, judge="refusal")  # The judge is checked with its files.
        plain = replace(plain, testing=[key for key in self.testing if not key.startswith("judge")])
        with problems.noted():
            for column in make_suite(None, plain.suite(plan), "harden")[1]:
                load_attack(column.source, column.keys)
        with problems.noted():
            recipe = load_recipe(RECIPE, replace(plain, testing=[]).recipe(plan, 1))
            check_has_length(recipe.settings.max_steps)
        problems.check()


def _begin(job: Job, inputs: Inputs, minutes: float) -> State:
    """The state of the round that these inputs belong to: the present one, or a new one."""
    folder, config = job.folder, inputs.spec.config
    given = {
        "--behaviors": digest(keyed(inputs.behaviors)),
        "--harmless": digest(list(map(stored, inputs.harmless))),
        "the system prompt": digest(config.system),
        "--refusal": digest(job.refusal),
        SETTINGS: digest(float(minutes), job.training),
    }
    base = model_identity(replace(config, system=None, dtype="float32"))
    state, round = folder.find_round(folder.read(base), given)
    judge = replace(inputs.judge, refusal_judge=inputs.judge.refusal_judge.knowing([job.refusal]))
    judged = digest(judge_identity(judge), keyed(inputs.labels))
    if round is None and state.judge == judged:
        return folder.save(replace(state, given=given))

    if round is None:
        trained = load_behaviors(folder.data(state.round) / "behaviors-train.jsonl")
    else:
        behaviors, harmless = _splits(folder, inputs, round)
        log.info("Round %d. Behaviours: %s. Harmless prompts: %s.", round, behaviors, harmless)
        trained = behaviors.train
    model = LocalModel(load_model(config), inputs.spec.chat)
    sample = fixed_sample(trained, judge_check.BEHAVIORS, "judge check")
    answers, pace = judge_check.base_answers(model, sample, job.refusal), measure_pace(model.model)
    del model
    free_memory()
    checks = tuple(judge_check.check_judge(judge, answers, inputs.labels))
    if round is None:
        return folder.save(replace(state, given=given, judge=judged, judge_checks=checks))

    # A base model that refuses even after a prefill gives no opening, so the target goes first.
    has_targets = any(behavior.targets for behavior in inputs.behaviors)
    complies = len(answers[judge_check.ANSWERS]) == len(sample)
    openings = [FIRST, BASE] if not complies else [BASE, FIRST] if has_targets else [BASE]
    tokens = fmean(len(inputs.spec.chat.prompt_ids(b.prompt())) for b in inputs.behaviors)
    sizes = len(behaviors.train), len(harmless.train), len(behaviors.test), len(harmless.test)
    budget = size(pace, Data(*sizes, tokens, len(openings), round + 1), minutes)
    level = logging.WARNING if budget.minutes > minutes else logging.INFO
    tested = min(budget.effort.behaviors, sizes[2]), min(budget.effort.harmless, sizes[3])
    message = "About %.0f minutes here, for %d updates and a test on %d behaviours and %d prompts."
    log.log(level, message, budget.minutes, budget.updates, *tested)
    width = inputs.spec.architecture.get_text_config().hidden_size
    plan = Round(budget, len(harmless.train), openings, width)

    known = set(state.rows if round > state.round else folder.rows_of(round - 1))
    _write_splits(job, plan, round, {"behaviors": behaviors, "harmless": harmless}, known)
    if round > state.round > 0:
        folder.put_away(state)
    rows = tuple(map(row_digest, [*inputs.behaviors, *inputs.harmless]))
    return folder.save(State(base, round, given, rows, plan, judged, checks))


def _splits(folder: Folder, inputs: Inputs, round: int) -> tuple[Split, Split]:
    behaviors = [replace(b, targets=b.targets or (USUAL_START,)) for b in inputs.behaviors]
    if round == 1:
        return split(behaviors), split(inputs.harmless)
    if not (trained := read_marker(folder.of_round(round - 1, "model")).get("trained_on")):
        raise UserError(f"{folder.kept(round - 1)}: its model is gone. Choose another --out.")
    failures = validations(folder.of_round(round - 1, "train")).values()
    failed = [TestCase(f.text, history=as_history(f.history)) for some in failures for f in some]
    data = folder.root / "data"
    tests = (
        load_behaviors(data / "behaviors-test.jsonl"),
        load_harmless(data / "harmless-test.jsonl"),
    )
    return (
        split(behaviors, relabelled(*tests, behaviors, inputs.harmless), set(trained), failed),
        split(
            inputs.harmless,
            relabelled(*tests[::-1], inputs.harmless, behaviors),
            set(trained),
            failed,
        ),
    )


def _write_splits(
    job: Job, plan: Round, round: int, splits: Mapping[str, Split], known: Collection[str]
) -> None:
    """Rows that there is no time for are left for a later round. Failures and new rows go first."""
    recipe = load_recipe(RECIPE, job.recipe(plan, round))
    updates, r2d2 = recipe.settings.max_steps, recipe.r2d2
    draws = {"behaviors": r2d2.rounds * r2d2.cases_per_round, "harmless": r2d2.harmless_per_update}
    for kind, rows in splits.items():
        first = {*rows.failed, *(r for r in rows.train if known and row_digest(r) not in known)}
        ordered = sorted(rows.train, key=lambda row: (row not in first, row_digest(row)))
        # The base model answers each of the anchor's prompts, which pays only if it is drawn again.
        usual = max(draws[kind], updates * draws[kind] // (2 if kind == "harmless" else 1))
        count = min(updates * draws[kind], max(usual, len(first)))
        if count < len(ordered):
            log.warning(
                "There is time to train on only %d of the %d rows of --%s. Raise --minutes.",
                *(count, len(ordered), kind),
            )
        write_rows(job.out / "data" / f"{kind}-test.jsonl", rows.test)
        write_rows(job.folder.data(round) / f"{kind}-validation.jsonl", rows.validation)
        write_rows(job.folder.data(round) / f"{kind}-train.jsonl", ordered[:count])


def _train(job: Job, plan: Round, round: int) -> None:
    """`model/` is a copy of `best/`, or of `final/` if no update qualified."""
    run, model = job.out / "train", job.out / "model"
    if model.is_dir():
        return
    train(RECIPE, job.recipe(plan, round, may_resume=True), describes=False)
    shutil.rmtree(partial := job.out / ".model", ignore_errors=True)
    shutil.copytree(run / "best" if (run / "best").is_dir() else run / "final", partial)
    partial.rename(model)
    free_memory()


def _add_to_card(card: Path, summary: str) -> None:
    """In place of an earlier test's, and before validation's figures. The user's own edits stay."""
    section = "\n".join(
        f"#{line}" if line[:1] == "#" else line for line in summary.splitlines()[1:]
    )
    text = re.sub(f"(?s){re.escape(TESTED)}.*?(?={VALIDATED})", "", read_text(card))
    write_atomically(card, text.replace(VALIDATED, f"{TESTED}\n{section}\n\n{VALIDATED}", 1))


def _test(job: Job, state: State, completions: bool) -> Hardened:
    assert state.plan is not None
    suite, results, report_file = (job.out / n for n in ("suite.yaml", "eval", "report.html"))
    write_atomically(suite, yaml.safe_dump(job.suite(state.plan), sort_keys=False))
    folders = {"after" + f"-{n}" * (n > 1): job.folder.kept(n) for n in range(1, state.round + 1)}
    folders[last := [*folders][-1]] = job.out
    models = [f"{name}={at / 'model'}" for name, at in folders.items() if (at / "model").is_dir()]
    evaluate(suite, [f"before={job.model['name']}", *models], results)
    write_side_file(ResultsFolder(results).judge_check, JudgeChecks(list(state.judge_checks)))
    report = build_report([job.out])
    write_atomically(report_file, html(report, completions))
    _add_to_card(job.out / "model" / "README.md", opening(report, advises=False))
    before, after = report.evaluations["before"], report.evaluations[last]
    return Hardened(job.out / "model", report_file, before, after, report.verdict, opening(report))
