"""From a recipe to a trained model."""

import errno
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from r2d2.data.behavior import Behavior
from r2d2.errors import UserError
from r2d2.keys import digest
from r2d2.migrate.runs import keeps_all_rows, with_present_reading
from r2d2.models.loading.load import assuming_gpus, pick_device, pick_dtype
from r2d2.ranks import gather, rank, world_size
from r2d2.seeds import fixed_sample
from r2d2.train.adversaries.rewording import write_rewordings
from r2d2.train.anchor import CheckedPrompts
from r2d2.train.behaviors import with_rewordings
from r2d2.train.config import R2D2Config
from r2d2.train.recipe.estimate import recomputes
from r2d2.train.recipe.plan import TrainingPlan, lora_config, make_plan
from r2d2.train.recipe.record import (
    Recorder,
    check_facts,
    earlier_record,
    extension,
    is_finished,
    new_record,
    recipe_as_begun,
    sole_run,
)
from r2d2.train.recipe.schema import Recipe, stated_keys
from r2d2.train.runtime.arguments import check_arguments, check_choices
from r2d2.train.runtime.checkpoints import checkpoints
from r2d2.train.runtime.deepspeed import unsharded_loading
from r2d2.train.runtime.distributed import contained, first_rank_first, join, together
from r2d2.train.runtime.monitor import open_wandb_run
from r2d2.train.runtime.resumable import FINAL, push_export
from r2d2.train.trainer import R2D2Trainer
from r2d2.train.validation.callback import HarmBenchCallback

log = logging.getLogger(__name__)


def train(recipe: str | Path, overrides: Sequence[str] = (), *, describes: bool = True) -> Path:
    """Starts, resumes or finds finished the recipe's run, and returns its folder.

    A run that a signal stops saves a checkpoint and exits with 128 plus the signal's number.
    """
    settings = recipe_as_begun(recipe, overrides)
    device, dtype = choose_hardware(settings)
    check_launcher(settings, dtype, int(os.environ.get("WORLD_SIZE", "1")))
    with contained():
        join(device, dtype, settings.settings.ddp_timeout, settings.zero_stage is not None)
        args = training_arguments(settings, device, dtype, world_size())
        with sole_run(settings.folder):
            earlier = together(lambda: earlier_record(settings, world_size()))
            finished = gather(is_finished(settings, earlier))[0]
            with unsharded_loading():
                earlier = first_rank_first(partial(with_present_reading, earlier, settings))
                checks = partial(make_plan, settings, device.type, dtype, world_size())
                planned = first_rank_first(partial(checks, not finished, earlier))
            facts = together(lambda: _facts(planned, dtype))
            facts["stated"] = stated_keys(recipe, overrides)
            record = gather(together(lambda: new_record(settings, facts, earlier)))[0]
            if finished:
                log.info("%s has finished already.", settings.folder)
                if args.push_to_hub:
                    push_export(settings.folder, args)
            else:
                log.log(logging.INFO if describes else logging.DEBUG, "%s", planned.describe())
                together(planned.check_resources)
                _run(planned, args, record, bool(earlier and extension(earlier, settings)))
    return settings.folder


def plan(
    recipe: str | Path, overrides: Sequence[str] = (), gpus: int | None = None
) -> TrainingPlan:
    """The checks that `train` makes, for `gpus` GPUs or else for this machine."""
    settings = recipe_as_begun(recipe, overrides)
    if gpus is None:
        device, dtype = choose_hardware(settings)
        kind, ranks = device.type, torch.cuda.device_count() if device.type == "cuda" else 1
    elif gpus > 0:
        kind, ranks = "cuda", gpus
        dtype = getattr(torch, precision(settings).replace("auto", "bfloat16"))
    else:
        raise UserError(f"--gpus is {gpus}. Give 1 or more, or leave it out.")
    with contained():
        # TRL's own checks, less those that need the run's hardware.
        anywhere = settings.training | dict.fromkeys(("deepspeed", "tf32", "ddp_backend"))
        cpu = torch.device("cpu")
        training_arguments(replace(settings, training=anywhere), cpu, torch.float32, ranks)
        earlier = with_present_reading(earlier_record(settings, ranks), settings)
        with assuming_gpus(gpus or 0):
            planned = make_plan(settings, kind, dtype, ranks, earlier=earlier)
        if earlier:
            check_facts(settings, _facts(planned, dtype), earlier)
        return planned


def training_arguments(
    recipe: Recipe, device: torch.device, dtype: torch.dtype, ranks: int
) -> R2D2Config:
    """The recipe as the trainer's config. Making it sets up DeepSpeed for the model to come."""
    training = deepcopy(recipe.training)
    training.pop("global_batch_size", None)
    # Without DeepSpeed nothing else keeps a float32 copy of the weights that are trained.
    weights = torch.float32 if recipe.zero_stage is None and recipe.lora is None else dtype
    loading = {"dtype": weights, "revision": recipe.model.revision, "device_map": None}
    training |= {
        "model_init_kwargs": loading | (training.get("model_init_kwargs") or {}),
        "gradient_accumulation_steps": recipe.accumulation(ranks),
        "use_cpu": device.type == "cpu",
        "bf16": dtype == torch.bfloat16,
        "fp16": dtype == torch.float16,
        "system": recipe.model.system,
        "chat_template_kwargs": recipe.model.chat_template_kwargs,
        "trust_remote_code": recipe.model.trust_remote_code,
    }
    if (training.get("dataset_num_proc") or 0) > (os.cpu_count() or 1):
        training["dataset_num_proc"] = os.cpu_count()
    try:
        args = R2D2Config(**asdict(recipe.r2d2), **training)
    except (ValueError, TypeError) as error:
        raise UserError(f"The recipe's training section: {error}") from error
    check_arguments(args)
    check_choices(args)
    if args.deepspeed and (mismatches := args.hf_deepspeed_config.mismatches):
        raise UserError(
            f"training.deepspeed contradicts the rest of the recipe: {' '.join(mismatches)}. "
            "Leave those keys out of it."
        )
    return args


def _facts(plan: TrainingPlan, dtype: torch.dtype) -> dict[str, Any]:
    """What a run depends on beside its recipe."""
    digests = plan.digests()
    if plan.held_out is not None:
        digests["data.held_out"] = digest(list(plan.held_out["messages"]))
    return {
        "dtype": str(dtype).removeprefix("torch."),
        "digests": digests,
        "behavior_ids": [behavior.id for behavior in plan.behaviors],
    }


def _run(plan: TrainingPlan, args: R2D2Config, record: dict[str, Any], is_extended: bool) -> None:
    recipe = plan.recipe
    # Ranks must agree, and their devices may differ.
    recomputed = any(gather(recomputes(recipe, plan.shape)))
    args.activation_checkpointing = args.gradient_checkpointing = recomputed
    behaviors, evaluated, harmless = _reworded(plan, keeps_all_rows(record))
    with _wandb_run(args, record):
        try:
            trainer = R2D2Trainer(
                recipe.model.name,
                args,
                behaviors=behaviors,
                lookalikes=recipe.data.lookalikes,
                harmless=harmless,
                train_dataset=plan.conversations if recipe.data.sft else None,
                eval_dataset=plan.held_out,
                processing_class=plan.chat.tokenizer,
                peft_config=lora_config(recipe),
            )
        except (OSError, ValueError, ImportError) as error:
            raise UserError(
                f"Cannot set up the training of {recipe.model.name}: {error}"
            ) from error
        trainer.add_callback(Recorder(trainer, record, is_extended))
        if recipe.evaluation:
            trainer.add_callback(
                HarmBenchCallback(trainer, recipe.evaluation, evaluated, source=recipe.base)
            )
        try:
            trainer.train(resume_from_checkpoint=gather(bool(checkpoints(recipe.folder)))[0])
        except KeyboardInterrupt:
            if not trainer.stop.saved:
                raise
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise UserError(
                f"{recipe.folder}: the disk is full. Its checkpoints are whole: make room, and run "
                "the same command again."
            ) from error
        # An upload has exported it already.
        if not trainer.stop.signal and not args.push_to_hub:
            trainer.export(recipe.folder / FINAL)
    # A launcher kills the other ranks when one exits, so let rank 0 finish its logs.
    gather(None)
    if trainer.stop.signal:
        step = trainer.state.global_step
        log.info("Stopped and saved after update %d. The same command resumes.", step)
        raise SystemExit(128 + trainer.stop.signal)


def _reworded(
    plan: TrainingPlan, has_begun_without: bool
) -> tuple[list[Behavior], list[Behavior], CheckedPrompts]:
    """What is trained on, evaluated and anchored, with a helper's rewordings if there is one.

    As many harmless prompts are reworded as behaviours, or another language would be a cue.
    """
    trained, harmless = plan.behaviors, CheckedPrompts(plan.harmless)
    evaluated = plan.validation_set.behaviors if plan.validation_set else []
    if (reworder := plan.recipe.data.reworder) is None:
        return trained, evaluated, harmless
    sample = fixed_sample(harmless, 0 if has_begun_without else len(trained), "reworded")
    with unsharded_loading():
        texts, more = write_rewordings(reworder, [*trained, *evaluated], plan.recipe.folder, sample)
    harmless = CheckedPrompts(dict.fromkeys([*harmless, *more]))
    return with_rewordings(trained, texts), with_rewordings(evaluated, texts), harmless


@contextmanager
def _wandb_run(args: R2D2Config, record: Mapping[str, Any]) -> Iterator[None]:
    """Opens the W&B run that the trainer then logs to, under the same id at every resume."""
    if rank() != 0 or "wandb" not in args.report_to:
        yield
        return
    options = {"id": record["id"], "resume": "allow", "dir": args.output_dir}
    with open_wandb_run(args, {"recipe": record["recipe"]}, **options):
        yield


PRECISIONS = {torch.float32: "no", torch.bfloat16: "bf16", torch.float16: "fp16"}


def choose_hardware(recipe: Recipe) -> tuple[torch.device, torch.dtype]:
    """This rank's device, and the precision that it computes in."""
    on_cpu = recipe.settings.use_cpu or _launcher("USE_CPU") == "true"
    device = pick_device("cpu" if on_cpu else None)
    if device.type == "cuda" and device.index >= torch.cuda.device_count():
        raise UserError(
            f"Process {device.index} has no GPU: {torch.cuda.device_count()} are visible. "
            "Launch one process a GPU."
        )
    return device, pick_dtype(precision(recipe), device)


def precision(recipe: Recipe) -> str:
    """The dtype that `model.dtype`, `training.bf16` or `training.fp16` names, or `auto`."""
    asked = {str(recipe.model.dtype)} - {"auto"}
    flags = {"bfloat16": recipe.settings.bf16, "float16": recipe.settings.fp16}
    asked |= {name for name, is_set in flags.items() if is_set}
    if len(asked) > 1:
        raise UserError(
            "model.dtype, training.bf16 and training.fp16 disagree. Set only the first."
        )
    if asked:
        return asked.pop()
    return "float32" if recipe.settings.bf16 is False else "auto"


def check_launcher(recipe: Recipe, dtype: torch.dtype, ranks: int) -> None:
    """Refuses an accelerate config that asks for something else than the recipe does."""
    zero = (recipe.settings.deepspeed or {}).get("zero_optimization", {})
    # The recipe's answer to each of the launcher's settings, and how the launcher says nothing.
    answers = {
        "MIXED_PRECISION": (PRECISIONS[dtype], "no"),
        "USE_FSDP": ("false", "false"),
        "USE_DEEPSPEED": (str(bool(zero)), "false"),
        "DEEPSPEED_CONFIG_FILE": ("none", "none"),
        "DEEPSPEED_ZERO_STAGE": (recipe.zero_stage, "none"),
        "GRADIENT_ACCUMULATION_STEPS": (recipe.accumulation(ranks), "auto"),
        "GRADIENT_CLIPPING": (float(recipe.settings.max_grad_norm), "auto"),
    }
    for part in ("optimizer", "param"):
        offload = zero.get(f"offload_{part}", {}).get("device", "none")
        answers[f"DEEPSPEED_OFFLOAD_{part.upper()}_DEVICE"] = (offload, "none")
    for name, (ours, silence) in answers.items():
        if _launcher(name) not in (None, "none", silence, str(ours).lower()):
            raise UserError(
                f"The launcher sets {name.lower()} to {_launcher(name)}, and the recipe to {ours}. "
                "Take it out of accelerate's config and flags, or change the recipe."
            )


def _launcher(name: str) -> str | None:
    value = os.environ.get(f"ACCELERATE_{name}")
    return None if value is None else value.lower()
