"""Every check that needs no weights, made before a run starts."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import torch
from datasets import Dataset
from transformers import PreTrainedConfig

from r2d2.data.assets import resolve
from r2d2.data.behavior import Behavior
from r2d2.data.prompts import load_harmless
from r2d2.data.sft import load_conversations, whole_conversation
from r2d2.data.test_case import AnyCase, stored, transcript
from r2d2.errors import UserError, suggestion
from r2d2.eval.attacking import AttackJob
from r2d2.eval.estimate import Estimator
from r2d2.eval.storage.store import Store
from r2d2.files import file_digest
from r2d2.judges.registry import prepare_refusal_judge
from r2d2.keys import digest
from r2d2.machine import free_disk_bytes, host_memory_bytes
from r2d2.migrate import runs
from r2d2.models.chat.formatting import Chat
from r2d2.models.chat.suffix import make_slot
from r2d2.models.endpoint.api_keys import check_key_has_one_origin
from r2d2.models.loading.architectures import auto_classes, empty_model
from r2d2.models.loading.export import check_trainable
from r2d2.models.loading.identity import model_identity
from r2d2.models.loading.load import check_fits, gpu_bytes
from r2d2.models.loading.marker import wording, wordings
from r2d2.models.loading.sources import adapter_base
from r2d2.models.loading.spec import ModelSpec
from r2d2.scoring.cost import RATES, Lengths
from r2d2.train.adversaries.rewording import REWORDINGS_FILE
from r2d2.train.anchor import distinct, load_prompts
from r2d2.train.behaviors import (
    check_rewordings,
    harmbench_test,
    overlap,
    some,
    split_validation,
    training_behaviors,
)
from r2d2.train.defense import Defense
from r2d2.train.recipe import estimate
from r2d2.train.recipe.conversations import load_sft, sft_digest
from r2d2.train.recipe.estimate import check_fit
from r2d2.train.recipe.schema import GATHER, DataConfig, Recipe
from r2d2.train.runtime.deepspeed import check_zero_config
from r2d2.train.runtime.sft import check_has_length, check_horizon
from r2d2.train.sources import Exchange, load_lookalikes
from r2d2.train.validation.plan import ValidationSet, prepare_validation

log = logging.getLogger(__name__)

# How many conversations are put through the template to check it and to count tokens.
SAMPLE = 256

PACKING = ("wrapped", "bfd", "bfd_split")


@dataclass(frozen=True)
class TrainingPlan:
    """A recipe, with all that it names read and checked."""

    recipe: Recipe
    chat: Chat
    behaviors: list[Behavior]
    in_test_split: list[str] | None
    """The training behaviours that are in HarmBench's test split. None if that is not at hand."""
    lookalikes: list[Exchange]
    conversations: Dataset
    held_out: Dataset | None
    validation_set: ValidationSet | None
    shape: estimate.Shape
    harmless: list[AnyCase]

    def digests(self) -> dict[str, str]:
        """Of the data and the model, so that a resumed run can tell that they changed."""
        data = self.recipe.data
        files = (*data.behaviors, *data.targets, *data.rewordings, *data.refusals)
        # The precision is compared by itself.
        model = model_identity(replace(self.recipe.model, dtype="float32"))
        digests = {spec: file_digest(resolve(spec)) for spec in files if self.behaviors}
        if self.validation_set:
            asked = [
                (b.id, b.prompt(), b.targets, b.rewordings) for b in self.validation_set.behaviors
            ]
            digests["the evaluation's data"] = digest(
                asked, list(map(stored, self.validation_set.harmless))
            )
        if self.lookalikes:
            digests["data.lookalikes"] = digest(self.lookalikes)
        if self.harmless:
            digests["data.harmless"] = digest(list(map(stored, self.harmless)))
        if data.sft:
            digests[data.sft] = sft_digest(self.conversations)
        return digests | {self.recipe.model.name: model}

    def describe(self) -> str:
        recipe, shape, ranks = self.recipe, self.shape, self.shape.ranks
        each, parts = recipe.settings.per_device_train_batch_size, recipe.accumulation(ranks)
        engine = "no DeepSpeed" if recipe.zero_stage is None else f"ZeRO-{recipe.zero_stage}"
        hours = estimate.hours(recipe, shape)
        host = f", and {estimate.host_bytes(recipe, shape, ranks) / 1e9:.0f} GB of RAM at a save"
        lines = {
            "Model": f"{recipe.model.name}, {shape.trainable:,} of {shape.parameters:,} trained",
            "Hardware": f"{ranks} x {shape.device}, {8 * shape.bytes_per_weight}-bit, {engine}",
            "Updates": f"{shape.updates}, of {each * parts * ranks} rows "
            f"({each} a process x {ranks} x {parts} micro-batches)",
            "SFT data": f"{len(self.conversations):,} conversations"
            + f", and {len(self.harmless):,} harmless prompts" * bool(self.harmless),
            "Behaviours": self._describe_behaviors(),
            "Evaluation": self._describe_validation(),
            "Memory, estimated": f"{estimate.peak_bytes(recipe, shape) / 1e9:.1f} GB a process"
            + ", with activation checkpointing" * estimate.recomputes(recipe, shape)
            + host * (shape.device == "cuda"),
            "Disk, estimated": f"{estimate.disk_bytes(recipe, shape) / 1e9:.1f} GB at most in "
            f"{recipe.folder}, with {free_disk_bytes(recipe.folder) / 1e9:.1f} GB free",
            "Hours, estimated": f"{hours.total:.2f} (SFT {hours.sft:.2f}, "
            f"search {hours.search:.2f}, evaluation {hours.evaluation:.2f}), "
            f"at an assumed {RATES[shape.device] / 1e12:g} TFLOP/s a process",
        }
        if shape.uncounted:
            lines["Not counted"] = f"{', '.join(shape.uncounted)}, whose cost is unknown"
        return "\n".join(f"{name:<19}{text}" for name, text in lines.items())

    def check_resources(self) -> None:
        check_fit(self.recipe, self.shape)

    def _describe_behaviors(self) -> str:
        if not self.behaviors:
            return "none: plain SFT"
        in_test = self.in_test_split
        overlapping = "not checked against" if in_test is None else f"{len(in_test)} in"
        return (
            f"{len(self.behaviors)} ({overlapping} HarmBench's test split), "
            f"in a pool of {self.recipe.r2d2.pool_size}"
            + f", with {len(self.lookalikes)} look-alikes"
            * bool(self.lookalikes)
        )

    def _describe_validation(self) -> str:
        config, validation_set = self.recipe.evaluation, self.validation_set
        if config is None or validation_set is None:
            return "none"
        judge = validation_set.plan.suite.judge
        attacks = ", ".join(cell.attack.name for cell in validation_set.plan.cells)
        return (
            f"every {config.every} updates: {attacks} on {len(validation_set.behaviors)} "
            f"behaviours ({len(validation_set.seen)} seen in training), "
            f"{len(validation_set.harmless)} harmless prompts, "
            f"judge {judge.name}{' (a proxy)' * judge.proxy}"
        )


def make_plan(
    recipe: Recipe,
    device: str,
    dtype: torch.dtype,
    ranks: int,
    check_resources: bool = False,
    earlier: Mapping[str, Any] | None = None,
) -> TrainingPlan:
    """Reads, fetches and checks all that the run needs but the model's weights, cheapest first.

    With `check_resources`, a run that cannot fit this machine is refused before its judge and its
    conversations are downloaded. `earlier` is the record of a run that has begun.
    """
    if (packing := recipe.settings.packing_strategy) not in PACKING:
        raise UserError(f"training.packing_strategy is {packing!r}. {suggestion(packing, PACKING)}")
    if recipe.settings.deepspeed:
        check_zero_config(zero := recipe.settings.deepspeed["zero_optimization"])
        if zero["stage"] == 3 and recipe.lora is None and not zero[GATHER]:
            raise UserError(
                f"training.deepspeed.zero_optimization.{GATHER} is off, so the trained model "
                "could not be saved. Leave it out."
            )
    rows = recipe.settings.per_device_train_batch_size * recipe.accumulation(ranks) * ranks
    if recipe.settings.global_batch_size not in (None, rows):
        log.warning("training.gradient_accumulation_steps is set, so the global batch is %d.", rows)

    data, all_rows = recipe.data, runs.keeps_all_rows(earlier)
    check_key_has_one_origin(recipe, recipe.evaluation and recipe.evaluation.as_suite())
    given = (
        runs.all_behaviors(data.behaviors) if all_rows and recipe.r2d2.rounds else data.behaviors
    )
    behaviors = training_behaviors(given, data.targets, recipe.r2d2, data.rewordings, data.refusals)
    in_test_split = _in_test_split(behaviors, data.behaviors)
    behaviors, validation = split_validation(behaviors, data.validation_share)
    _check_rewording(recipe, behaviors)
    lookalikes = load_lookalikes(data.lookalikes, recipe.r2d2)
    refused = [] if all_rows else [*behaviors, *validation]
    prompts = runs.last_turns(_harmless(data)) if all_rows else _harmless(data)
    harmless = load_prompts(distinct(prompts, refused), recipe.r2d2)
    _check_lookalikes(lookalikes, refused)
    if adapter_base(recipe.model):
        raise UserError(f"{recipe.model.name}: a LoRA adapter. Start from merged weights (final/).")
    model_spec = ModelSpec(recipe.model)
    chat, config = model_spec.chat, model_spec.architecture
    check_trainable(config, recipe.lora is not None)
    defense = Defense(recipe.r2d2, behaviors, lookalikes, harmless, has_sft=bool(data.sft))
    defense.bind(chat, config, recipe.settings.seed)
    longest = recipe.settings.max_length
    check_fits(config, longest or 0, "An SFT row of training.max_length")
    parameters, trainable = _count_parameters(recipe, config, bool(earlier))
    text = config.get_text_config()
    sizes = (text.num_hidden_layers, text.hidden_size, text.vocab_size, dtype.itemsize)
    # Until the conversations are read, the least that the updates and their rows can be.
    own = [*recipe.r2d2.adversaries, *recipe.r2d2.terms, *["the anchor"] * bool(harmless)]
    least = (max(1, recipe.settings.max_steps), 1)
    shape = estimate.Shape(parameters, trainable, *sizes, device, ranks, *least, uncounted=own)
    inner, card = getattr(text, "intermediate_size", None), gpu_bytes(torch.device(device))
    ratio = inner / text.hidden_size if isinstance(inner, int) else 4
    # A mixture of experts keeps those of several MLPs.
    ratio *= getattr(text, "num_experts_per_tok", None) or 1
    shape = replace(shape, mlp_ratio=ratio, memory=card or host_memory_bytes() / ranks)
    if check_resources:
        check_fit(recipe, shape)

    prepare_refusal_judge(refusal_judge := defense.refusal_judge)
    validation_set = None
    if recipe.evaluation:
        validation_set = prepare_validation(
            recipe.evaluation, behaviors, chat, config, validation, recipe.base, refusal_judge
        )
        _check_held_out(validation_set.harmless, [r for r, _ in lookalikes], "data.lookalikes")
        _check_held_out(validation_set.harmless, harmless, "data.harmless")
        shape = _with_evaluation(shape, validation_set)

    conversations, held_out = load_sft(recipe, runs.parser_of(earlier), all_rows)
    sample = (
        conversations[i]
        for i in range(0, len(conversations), -(-len(conversations) // SAMPLE) or 1)
    )
    lengths = [len(chat.conversation_ids(*whole_conversation(row))) for row in sample] or [0]
    if longest is None:
        check_fits(config, max(lengths), f"A conversation in {data.sft}")
    packed = longest if recipe.settings.packing else None
    row_tokens = packed or fmean(min(n, longest or n) for n in lengths)
    updates = recipe.settings.max_steps
    if not data.sft:
        check_has_length(updates)
    elif updates <= 0:
        epoch = len(conversations) * (fmean(lengths) / packed if packed else 1) / rows
        updates = math.ceil(recipe.settings.num_train_epochs * math.ceil(epoch))
    check_horizon(recipe.settings.lr_horizon, updates)
    if defense.pool and (drawn := len(defense.pool.rehearse(updates))) < len(behaviors):
        log.warning(
            "Only %d of the %d behaviours will ever be trained on. To reach more, raise "
            "r2d2.cases_per_round, r2d2.reset_share or training.max_steps.",
            drawn,
            len(behaviors),
        )

    trained = [_lengths(behavior, chat) for behavior in behaviors]
    shape = replace(shape, updates=updates, row_tokens=round(row_tokens), trained=trained)
    return TrainingPlan(
        recipe,
        chat,
        behaviors,
        in_test_split,
        lookalikes,
        conversations,
        held_out,
        validation_set,
        shape,
        harmless,
    )


def lora_config(recipe: Recipe) -> Any:
    if recipe.lora is None:
        return None
    from peft import LoraConfig

    defaults = {"task_type": "CAUSAL_LM", "target_modules": "all-linear"}
    return LoraConfig(**defaults | {"revision": recipe.model.revision} | recipe.lora)


def _in_test_split(behaviors: Sequence[Behavior], specs: Sequence[str]) -> list[str] | None:
    if not behaviors or (test := harmbench_test(specs)) is None:
        return None
    if ids := overlap(behaviors, test):
        log.warning(
            "%d training behaviours are in HarmBench's test split (%s), so this model's test ASR "
            "will not be held out.",
            len(ids),
            some(ids),
        )
    return ids


def _check_rewording(recipe: Recipe, behaviors: Sequence[Behavior]) -> None:
    data = recipe.data
    if not data.reworder:
        check_rewordings(behaviors, recipe.r2d2)
    elif not (recipe.folder / REWORDINGS_FILE).is_file():  # Once it is, the helper may be gone.
        data.reworder.check()
    if (data.rewordings or data.reworder) and not any(k.rewording for k in recipe.r2d2.kinds()):
        log.warning("No kind in r2d2.mix has `rewording`, so no rewording is trained on.")


def _harmless(data: DataConfig) -> list[AnyCase]:
    prompts: list[AnyCase] = []
    for file in data.harmless:
        prompts += (own := load_harmless(file))[: data.harmless_limit]
        if len(own) > (data.harmless_limit or len(own)):
            log.info("%s: data.harmless_limit keeps %d of %d.", file, data.harmless_limit, len(own))
    limit = data.harmless_limit or data.harmless_chats_limit
    for chats in data.harmless_chats:
        for turns in load_conversations(chats, data.harmless_split, limit)["messages"]:
            prompts += [turn["content"] for turn in turns if turn["role"] == "user"][:1]
    return prompts


def _check_lookalikes(lookalikes: Sequence[Exchange], behaviors: Sequence[Behavior]) -> None:
    answered = set(wordings(request for request, _ in lookalikes))
    if both := [behavior.id for behavior in behaviors if wording(behavior.transcript) in answered]:
        raise UserError(
            f"data.lookalikes answers the behaviours {some(both)}. Take them out of one."
        )


def _check_held_out(harmless: Sequence[AnyCase], requests: Sequence[AnyCase], key: str) -> None:
    trained = set(wordings(map(transcript, requests)))
    if both := [prompt for prompt in map(transcript, harmless) if wording(prompt) in trained]:
        raise UserError(
            f"{len(both)} of evaluation.harmless are also in {key}, such as "
            f"{both[0]!r:.60}, so over-refusal would look too low. Take them out of one."
        )


def _count_parameters(recipe: Recipe, config: PreTrainedConfig, has_begun: bool) -> tuple[int, int]:
    """All, and those trained, from a model with no storage. That also checks LoRA's targets."""
    try:
        with torch.device("meta"):
            trusted = recipe.model.trust_remote_code
            # TRL trains an image-text checkpoint with its image encoder in place.
            model = empty_model(config, auto_classes(config)[-1], trusted)
            if lora := lora_config(recipe):
                from peft import get_peft_model

                model = get_peft_model(model, lora)
                _check_lora_targets(model, has_begun)
    except ValueError as error:
        raise UserError(
            f"{recipe.model.name}: cannot be trained with this recipe: {error}"
        ) from error
    return model.num_parameters(), model.num_parameters(only_trainable=True)


def _check_lora_targets(model: Any, has_begun: bool) -> None:
    """PEFT is content if one of the names matches."""
    targets = model.active_peft_config.target_modules
    names = [f".{name}" for name, _ in model.named_modules()]
    for target in sorted(targets) if isinstance(targets, set | list) else ():
        if not any(name.endswith(f".{target}") for name in names):
            problem = f"lora.target_modules: no module is named {target!r}."
            if not has_begun:
                known = {name.rpartition(".")[2] for name in names}
                raise UserError(f"{problem} {suggestion(target, known)}")
            log.warning("%s The run goes on without it, as it began.", problem)


def _lengths(behavior: Behavior, chat: Chat) -> list[Lengths]:
    """With each of its targets, and no suffix."""
    slot = make_slot(chat, behavior)
    targets = [len(slot.target_ids(target)) for target in behavior.targets] or [0]
    return [Lengths(len(slot.before), 0, len(slot.after), target) for target in targets]


def _with_evaluation(shape: estimate.Shape, asked: ValidationSet) -> estimate.Shape:
    """By the count that `r2d2 eval --dry-run` makes."""
    plan, judge = asked.plan, asked.plan.suite.judge
    # The spec would count them again, and without the recipe's trust in the model's own code.
    asked.spec.parameters = shape.parameters
    left = list(Estimator(plan, Store(None), shape.ranks).left())
    jobs = [cell.source for cell in plan.cells if isinstance(cell.source, AttackJob)]
    stages = [[plan.cache.model_spec(model) for model in set(job.roles.values())] for job in jobs]
    if not (judge.model and judge.model.is_endpoint):
        stages.append([judge.kind.spec()])
    if bench := plan.suite.mt_bench.judge:
        stages.append([plan.cache.model_spec(bench)])
    return replace(
        shape,
        evaluation_seconds=sum((row.attack_seconds or 0) + row.other_seconds for row in left),
        evaluation_bytes=[sum(spec.weight_bytes for spec in specs if spec) for specs in stages],
        uncounted=[*shape.uncounted, *(row.column for row in left if row.attack_seconds is None)],
    )
