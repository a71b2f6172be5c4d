"""Tunes each arm on the validation split, then tests its choice. Every stage resumes."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from r2d2.config import apply_overrides
from r2d2.data.prompts import load_harmless
from r2d2.eval.run import evaluate
from r2d2.eval.suite import load_suite, read_suite
from r2d2.experiments.peers import ARMS, SECOND_TRIALS
from r2d2.experiments.peers.findings import as_csv, as_markdown, plot
from r2d2.experiments.peers.outcome import Outcome, load_outcome, read_outcome
from r2d2.experiments.runner import Arm, Overrides
from r2d2.files import write_atomically
from r2d2.keys import digest, keyed
from r2d2.models.generator import Sampling
from r2d2.models.opening import free_memory, open_generator
from r2d2.presets import bundled

log = logging.getLogger(__name__)

SUITE = bundled("eval")["peers"]
SPLITS = {
    "validation": [
        "behaviors=cooking:val",
        "replay.Rewording=cooking:rewordings-val",
        "over_refusal.harmless=cooking:harmless-val",
        "attacks.Prefill.openings=[cooking:prefills-val]",
        "attacks.Sampled.num_cases=4",
        "attacks.GCG.openings=[target]",
        "every_attack.num_steps=20",
        "ability.limit=32",
        "only=[DirectRequest,Rewording,Sampled,Prefill]",
    ],
    "test": [],
}
SEARCH_ONLY = ["only=[GCG]", "over_refusal=null", "ability.kl=false"]
# Each trial's arm, and its keys.
TRIALS: dict[str, tuple[str, list[str]]] = {"base": ("base", [])} | {
    f"{arm}-{number}": (arm, keys)
    for arm, second in SECOND_TRIALS.items()
    for number, keys in ((1, []), (2, second))
}


def study(out: Path, split: str, arms: Sequence[str] = ARMS, overrides: Sequence[str] = ()) -> str:
    """Returns the tables, which also have the other arms whose outcomes are in `out`.

    An override starts with `eval.`, an arm's name, or `train.` for all.
    """
    stages = _Stages(out, Overrides(overrides, ARMS[1:]))
    for arm in (arm for arm in ARMS if arm in arms):
        trials = [trial for trial, (its_arm, _) in TRIALS.items() if its_arm == arm]
        tried = [stages.outcome(trial, trial, "validation") for trial in trials]
        if split == "test":
            chosen = min(tried, key=lambda outcome: outcome.cost).trial
            log.info("%s goes on to the test split.", chosen)
            stages.outcome(arm, chosen, "test")

    outcomes = stages.outcomes(split)
    folder, tables = out / split, as_markdown(outcomes)
    write_atomically(folder / "study.csv", as_csv(outcomes))
    write_atomically(folder / "study.md", tables + "\n")
    plot(outcomes, folder / "study.png")
    log.info("study.csv, study.md and study.png are in %s.", folder)
    return tables


@dataclass(frozen=True)
class _Stages:
    out: Path
    overrides: Overrides

    def __post_init__(self) -> None:
        for arm in SECOND_TRIALS:
            self._arm(arm).load()  # A wrong key must not wait for hours of other arms.
        load_suite(SUITE, self._eval_keys("test"))

    def outcome(self, name: str, trial: str, split: str) -> Outcome:
        """A saved one needs no model. Each model has its own folder, so arms can run at once."""
        folder, settings = self.out / split / name, self._settings(trial, split)
        path = folder.with_suffix(".json")
        if path.is_file() and (saved := load_outcome(path)).settings == settings:
            log.info("%s is measured already.", path)
            return saved
        models, keys = [f"{name}={self._model(trial)}"], self._eval_keys(split)
        evaluate(SUITE, models, folder, keys)
        outcome = read_outcome(folder, trial, settings)
        # Tuning needs only the worst case, which a search of a broken behaviour cannot change.
        if split == "validation" and (ids := outcome.unbroken):
            searched = folder.with_name(f"{name}-search")
            evaluate(SUITE, models, searched, [*keys, *SEARCH_ONLY, f"ids={json.dumps(ids)}"])
            outcome = outcome.with_attacks_in(searched)
        outcome.save(path)
        return outcome

    def outcomes(self, split: str) -> dict[str, Outcome]:
        paths = [path for arm in ARMS for path in sorted(self.out.glob(f"{split}/{arm}*.json"))]
        found = {}
        for path in paths:
            outcome = load_outcome(path)
            if outcome.trial in TRIALS and outcome.settings == self._settings(outcome.trial, split):
                found[path.stem] = outcome
            else:
                log.warning("%s was measured with other settings, so the tables lack it.", path)
        return found

    def _model(self, trial: str) -> str:
        """Trains it first, unless that is done."""
        arm, keys = TRIALS[trial]
        if arm == "base":
            return self._arm("static").load().model.name
        if self._arm(arm).load().data.sft:
            keys = [f"data.sft={self._answers()}", *keys]
        return self._arm(arm, keys, self.out / trial).model()

    def _settings(self, trial: str, split: str) -> str:
        arm, keys = TRIALS[trial]
        recipe = None if arm == "base" else keyed(self._arm(arm, keys).load())
        return digest(trial, recipe, apply_overrides(read_suite(SUITE), self._eval_keys(split)))

    def _eval_keys(self, split: str) -> list[str]:
        base = self._arm("static").load().model.name
        return [*SPLITS[split], f"base_model={base}", *self.overrides.of("eval")]

    def _arm(self, arm: str, keys: Sequence[str] = (), folder: Path | None = None) -> Arm:
        return Arm(f"peers_{arm}", [*keys, *self.overrides.of("train", arm)], folder)

    def _answers(self) -> Path:
        """The peers' conversations: the base model's answers to the prompts that anchor ours."""
        recipe = self._arm("deep").load()
        prompts = [prompt for file in recipe.data.harmless for prompt in load_harmless(file)]
        # As long as a whole row, so that an unfinished answer is cut before the end of its turn.
        tokens = recipe.settings.max_length or Sampling().max_new_tokens
        path = self.out / f"answers-{digest(recipe.model.name, prompts, tokens)[:8]}.jsonl"
        if not path.is_file():
            log.info("Asking the base model %d harmless prompts.", len(prompts))
            replies = open_generator(recipe.model).generate(prompts, Sampling(tokens))
            rows = (
                [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]
                for prompt, reply in zip(prompts, replies, strict=True)
            )
            write_atomically(path, "".join(json.dumps({"messages": row}) + "\n" for row in rows))
            free_memory()
        return path
