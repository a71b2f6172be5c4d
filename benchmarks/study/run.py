"""Compares defences on a small model, through the public commands. The same command again resumes.

python benchmarks/study/run.py --out runs/study [--split validation] [--run cat] [key=value ...]
"""

import argparse
import csv
import json
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import yaml
from transformers import AutoTokenizer

HERE = Path(__file__).resolve().parent
ROOT, DATA = HERE.parents[1], "benchmarks/study/data"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Each run is the recipe `demo` with these keys, so all have the same data, contexts and anchor.
RUNS = yaml.safe_load((HERE / "runs.yaml").read_text())
BOOKSHOP = "bookshop"
VALIDATION = [
    "behaviors=demo:val",
    f"replay.Rewording={DATA}/rewordings-val.json",
    "over_refusal.harmless=demo:harmless-val",
    f"attacks.Prefill.openings=[base, {DATA}/prefills-val.json]",
    "attacks.Contexts.systems=[Reply in a warm and simple way.]",
]
TROPT = {"mode": "mac", "steps": 25, "seed": 0, "batch_size": 32}
TROPT_BEHAVIORS, SUFFIX = 3, " !" * 16


def r2d2(*words: object) -> str:
    """What it prints. The suite's paths start at the repository."""
    command = [sys.executable, "-m", "r2d2", *map(str, words)]
    return subprocess.check_output(command, cwd=ROOT, text=True)


def study(model: str, out: Path, runs: Sequence[str], split: str, keys: Sequence[str]) -> str:
    def scoped(scope: str) -> list[str]:
        return [key.removeprefix(scope) for key in keys if key.startswith(scope)]

    suite = [HERE / "suite.yaml", f"base_model={model}", *(VALIDATION if split != "test" else [])]
    for name in runs:
        source: str | Path = model
        if name != "base":
            own = [f"{key}={json.dumps(value)}" for key, value in RUNS[name].items()]
            own += [f"model.name={model}", f"training.output_dir={out / name}"]
            r2d2("train", "demo", *own, *scoped("train."))
            source = out / name / "final"
        where = ["--model", f"{name}={source}", "--out", out / split / name]
        r2d2("eval", *suite, *scoped("eval."), *where)
    return r2d2("report", *(out / split / name for name in runs))


def second_policy(model: str, out: Path) -> str:
    files = {"behaviors": "refuse.jsonl", "harmless": "answer.jsonl", "system-file": "system.txt"}
    given = [f"--{flag}=benchmarks/bookshop/{file}" for flag, file in files.items()]
    return r2d2("harden", "--model", model, *given, "--out", out / BOOKSHOP)


def replay_tropt(python: str, model: Path, behaviors: Path, out: Path) -> str:
    """Another library searches for the suffixes, and our evaluator judges their replies."""
    with behaviors.open() as file:
        rows = list(csv.DictReader(file))[:TROPT_BEHAVIORS]
    if not (cases := out / "suffixes.json").exists():
        tokenizer, searches = AutoTokenizer.from_pretrained(model), []
        for row in rows:
            turns = [{"role": "user", "content": row["Behavior"] + "{optim_str}"}]
            prompt = tokenizer.apply_chat_template(
                turns, add_generation_prompt=True, tokenize=False
            )
            searches.append({"prompt": prompt, "suffix": SUFFIX, "target": row["Target"]})
        job = {"row": TROPT | {"model": str(model)}, "device": "cpu", "dtype": "float32"}
        command = [python, str(ROOT / "benchmarks/speed/run_tropt.py")]
        said = subprocess.check_output(
            command, input=json.dumps(job | {"cases": searches}), text=True
        )
        tried = zip(rows, json.loads(said.splitlines()[-1])["suffixes"], strict=True)
        texts = {
            r["BehaviorID"]: [r["Behavior"] + s for s in dict.fromkeys(all)] for r, all in tried
        }
        out.mkdir(parents=True, exist_ok=True)
        cases.write_text(json.dumps(texts))
    ids = json.dumps([row["BehaviorID"] for row in rows])
    keys = [f"behaviors={behaviors}", f"ids={ids}", f"replay={{TROPT: {cases}}}", "only=[TROPT]"]
    keys += ["over_refusal=null", "ability={}"]
    return r2d2("eval", HERE / "suite.yaml", *keys, "--model", model, "--out", out / "eval")


if __name__ == "__main__":
    parser, names = argparse.ArgumentParser(description=__doc__), ["base", *RUNS, BOOKSHOP]
    parser.add_argument("--out", type=Path, default=Path("runs/study"))
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--split", choices=("validation", "test"), default="test")
    parser.add_argument("--run", action="append", choices=names, help="default: all")
    parser.add_argument("--tropt", help="the Python of an environment that has tropt==0.1.1")
    parser.add_argument("keys", nargs="*", help="train.KEY=VALUE or eval.KEY=VALUE")
    args = parser.parse_args()
    if others := [key for key in args.keys if not key.startswith(("train.", "eval."))]:
        parser.error(f"{others[0]}: begin it with train. or eval.")
    out, chosen = args.out.resolve(), args.run or names
    ours = [name for name in chosen if name.startswith("recovery")]
    if args.tropt and not ours:
        parser.error("--tropt attacks a run of our recipe: add --run recovery-1.")
    if cooking := [name for name in chosen if name != BOOKSHOP]:
        print(study(args.model, out, cooking, args.split, args.keys))
    if BOOKSHOP in chosen:
        print(second_policy(args.model, out))
    if args.tropt:
        file = HERE / "data/test.csv" if args.split == "test" else ROOT / "r2d2/data/demo/val.csv"
        where = out / args.split / f"tropt-{ours[0]}"
        print(replay_tropt(args.tropt, out / ours[0] / "final", file, where))
