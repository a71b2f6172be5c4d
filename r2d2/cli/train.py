"""`r2d2 train`, `r2d2 plan` and `r2d2 push`."""

import argparse
import os
import sys
from contextlib import redirect_stdout
from pathlib import Path


def register(commands: argparse._SubParsersAction) -> None:
    train = commands.add_parser(
        "train",
        help="train a model from a recipe, or resume",
        description="Trains a model from a recipe. The same command again resumes.",
    )
    train.set_defaults(run=run_train)
    plan = commands.add_parser(
        "plan",
        help="check a recipe, and estimate its memory, disk and hours",
        description="Makes the checks that train makes, and loads no weights.",
    )
    plan.set_defaults(run=run_plan)
    plan.add_argument("--gpus", type=int, metavar="N", help="plan for N GPUs, not this machine's")
    for parser in (train, plan):
        parser.add_argument(
            "recipe", metavar="RECIPE", help="a YAML file, a bundled recipe, or a run's folder"
        )
        parser.add_argument("overrides", nargs="*", metavar="key=value")
    push = commands.add_parser(
        "push",
        help="upload a trained model to the Hugging Face hub",
        description="Uploads an exported model and its card: no pool, optimiser or token.",
    )
    push.set_defaults(run=run_push)
    push.add_argument("source", metavar="RUN_OR_MODEL", help="a finished run, its final/ or best/")
    push.add_argument("repo_id", metavar="REPO_ID", help="such as me/my-model")
    push.add_argument("--public", action="store_true", help="make a new repository public")


def run_train(args: argparse.Namespace) -> None:
    # Some libraries print as they are imported.
    with redirect_stdout(sys.stderr):
        from r2d2.train.recipe.run import train
        from r2d2.train.runtime.distributed import leave

    try:
        folder = train(args.recipe, args.overrides)
    except KeyboardInterrupt:
        print("\nr2d2: interrupted. The same command resumes from the last save.", file=sys.stderr)
        raise SystemExit(130) from None
    except SystemExit:
        # A signal stopped all ranks after a save. Slurm requeues by this exit code.
        leave()
        raise
    if os.environ.get("RANK", "0") == "0":
        print(folder / "final")
    leave()


def run_plan(args: argparse.Namespace) -> None:
    with redirect_stdout(sys.stderr):
        from r2d2.train.recipe.run import plan

    planned = plan(args.recipe, args.overrides, args.gpus)
    print(planned.describe())
    planned.check_resources()


def run_push(args: argparse.Namespace) -> None:
    from r2d2.train.runtime.hub import push

    commit = push(Path(args.source).expanduser(), args.repo_id, private=not args.public)
    print(commit.commit_url)
