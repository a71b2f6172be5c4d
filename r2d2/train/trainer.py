"""R2D2 on TRL's `SFTTrainer`: Algorithm 1 of HarmBench (arXiv 2402.04249)."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from r2d2.data.behaviors import Behaviors
from r2d2.data.prompts import Harmless
from r2d2.data.targets import Targets
from r2d2.errors import UserError
from r2d2.models.loading.borrowed import own_random_state
from r2d2.models.loading.marker import loaded_marker, mark_loaded, read_marker
from r2d2.models.local import LocalModel
from r2d2.models.logprobs import eval_mode
from r2d2.ranks import my_share
from r2d2.train.anchor import load_prompts
from r2d2.train.batch import BaseModel, Batcher, Microbatches
from r2d2.train.behaviors import Files, check_rewordings, listed, training_behaviors
from r2d2.train.card import model_card, provenance
from r2d2.train.case import Case
from r2d2.train.config import R2D2Config
from r2d2.train.defense import Defense
from r2d2.train.pool import Pool
from r2d2.train.runtime.deepspeed import allow_several_forwards, whole_weights
from r2d2.train.runtime.monitor import Stopwatch
from r2d2.train.runtime.resumable import ResumableTrainer
from r2d2.train.runtime.sft import ChatTrainer, no_conversations
from r2d2.train.sources import Update, load_lookalikes


class R2D2Trainer(ResumableTrainer, ChatTrainer):
    """Fine-tunes on `train_dataset` while it learns to refuse a pool of live attacks.

    It takes `SFTTrainer`'s arguments. Its own are files, as in a recipe's `data` section, and
    `behaviors` may also be strings, dicts, a `Dataset` or a `DataFrame`. With `harmless`
    prompts, it needs no `train_dataset`.
    """

    args: R2D2Config

    def __init__(
        self,
        model: Any,
        args: R2D2Config,
        *,
        behaviors: Behaviors = (),
        targets: Targets = (),
        rewordings: Files = (),
        refusals: Files = (),
        lookalikes: Files = (),
        harmless: Harmless = (),
        **sft_arguments: Any,
    ) -> None:
        if not isinstance(args, R2D2Config):
            raise TypeError(f"args must be an R2D2Config, not {type(args).__name__}")
        refused = training_behaviors(behaviors, targets, args, rewordings, refusals)
        check_rewordings(refused, args)
        answered = load_lookalikes(listed(lookalikes), args), load_prompts(harmless, args, refused)
        has_sft = sft_arguments.get("train_dataset") is not None
        self.defense = Defense(args, refused, *answered, has_sft)
        if not has_sft:
            sft_arguments["train_dataset"] = no_conversations(args)
        allow_several_forwards(args)
        super().__init__(model, args, **sft_arguments)
        self.defense.bind(self.chat, self.model.config, args.seed)
        self._earlier_training = loaded_marker(self.model.config)
        self._base = BaseModel(self, any(t.needs_base_model for t in self.defense.terms.values()))
        self._rows: dict[str, Microbatches] = {}
        self.add_callback(Stopwatch(self._note))

    # Algorithm 1

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Any:
        """One micro-batch. The first of an update attacks the weights that all of them train."""
        if self.defense.pool and not self._rows.get("attacks"):
            self._rows = self.draw(self.defense.pool, self.state.global_step)
        return super().training_step(model, inputs, num_items_in_batch)

    def draw(self, pool: Pool, step: int) -> dict[str, Microbatches]:
        """An update's rows: the attacked test cases, and those of every other source."""
        with self._live_model() as model:
            if step == 0:
                self.defense.prepare(model, Path(self.args.output_dir))
            cases = self.attack(pool, step, model)
            update = Update(step, self.args.seed, pool.suffixes_at(cases), self._note)
            rows = {name: s.draw(update, model) for name, s in self.defense.sources.items()}
        rows["attacks"] = [case.example() for case in cases]
        for key, value in pool.take_metrics().items():
            self._note(key, value)
        parts = self.current_gradient_accumulation_steps
        return {name: Microbatches(examples, parts) for name, examples in rows.items()}

    def attack(self, pool: Pool, step: int, model: LocalModel) -> list[Case]:
        """The test cases that this update trains on."""
        pool.reset_if_due(step, self.state.max_steps)  # K% of the N cases, every L updates
        drawn: list[Case] = []
        for round in range(self.args.rounds):
            drawn += pool.draw(step, round, step / max(1, self.state.max_steps))  # n of them
        pool.advance(drawn, model)  # m steps each, which stay in the pool
        pool.finish(my_share(drawn), model)  # attacks that last for this update alone
        return drawn

    def compute_loss(
        self,
        model: nn.Module,
        inputs: Any,
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        """This micro-batch's part of SFT + away + toward, scaled so that the parts add up."""
        sft = partial(super().compute_loss, model, inputs, return_outputs, num_items_in_batch)
        if return_outputs or not model.training:
            return sft()
        terms, parts = self.defense.terms, self.current_gradient_accumulation_steps
        batcher = Batcher(lambda: nullcontext(model), self._base.borrow, self.args.device)
        batches = {"sft": batcher.of_conversations(inputs, parts, sft)}
        for name, rows in self._rows.items():
            with_targets = name == "attacks" and "away" in terms
            is_idle, examples = rows.is_idle and "sft" in terms, rows.take()
            if not is_idle:
                batches[name] = batcher.of_examples(*examples, with_targets)
        losses = dict.fromkeys(terms, torch.zeros((), device=self.args.device))
        # SFT goes last, so that the backward pass frees its activations before any gradient waits.
        for name, term in sorted(terms.items(), key=lambda pair: pair[1].data == "sft"):
            if term.data in batches:
                losses[name] = term.share(batches[term.data])
        self._check_and_log(losses)
        return sum(terms[name].weight * loss for name, loss in losses.items())

    # Logs and saves

    def train(self, resume_from_checkpoint: Any = None, **kwargs: Any) -> Any:
        mark_loaded(self.model.config, self.provenance())
        return super().train(resume_from_checkpoint, **kwargs)

    def provenance(self) -> dict[str, Any]:
        about = provenance(self.defense, self.chat, self.model.config, self._earlier_training)
        return about | {"sft_tokens": self._total_train_tokens}

    def model_card(self, about: dict[str, Any]) -> str:
        return model_card(self.args, about, self.defense.methods)

    def own_files(self) -> Sequence[str]:
        return self.defense.files

    def save_own_state(self, folder: Path) -> None:
        self.defense.save(folder)

    def load_own_state(self, folder: Path) -> None:
        self.defense.load(folder, self.chat)
        self._total_train_tokens = read_marker(folder)["sft_tokens"]

    @contextmanager
    def _live_model(self) -> Iterator[LocalModel]:
        """The weights as they are now, for work that differs from rank to rank."""
        with whole_weights(self), eval_mode(self.model), own_random_state(self.args.device):
            yield LocalModel(self.model, self.chat)

    def _check_and_log(self, losses: dict[str, Tensor]) -> None:
        """Every rank sees every rank's losses, so all stop together, before the backward pass."""
        local = torch.stack([loss.detach().float() for loss in losses.values()])
        means = dict(zip(losses, self.accelerator.reduce(local, "mean").tolist(), strict=True))
        if broken := [f"loss/{name}" for name, mean in means.items() if not math.isfinite(mean)]:
            remedy = "Lower training.learning_rate, or check the model and the data."
            if self.args.fp16:
                remedy = "float16 has overflowed: set model.dtype to bfloat16 or float32."
            raise UserError(
                f"{', '.join(broken)}: not finite in update {self.state.global_step + 1}, which "
                f"was not applied. {remedy}"
            )
        for name, mean in means.items():
            # TRL logs the mean over micro-batches.
            self._note(f"loss/{name}", mean * self.current_gradient_accumulation_steps)

    def _note(self, key: str, value: float) -> None:
        self._metrics["train"][key].append(value)
