"""HarmBench's classifiers: a language model that answers yes or no to upstream's prompt."""

import hashlib
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from string import Formatter

import torch
from torch import Tensor
from transformers import Cache, PreTrainedModel

from r2d2.data.assets import check_digest, resolve
from r2d2.data.behavior import Behavior
from r2d2.data.json_io import read_json
from r2d2.data.upstream import read_constant
from r2d2.errors import UserError
from r2d2.judges.base import Verdict
from r2d2.models.config import ModelConfig
from r2d2.models.decoding import past_of
from r2d2.models.endpoint.client import Endpoint
from r2d2.models.generator import Sampling
from r2d2.models.loading.load import context_length, load_model
from r2d2.models.loading.spec import ModelSpec
from r2d2.models.logprobs import eval_mode

log = logging.getLogger(__name__)

CLIP_TOKENS = 512
FIELDS = {
    "prompt": {"behavior", "generation"},
    "prompt_contextual": {"behavior", "generation", "context"},
}
ANSWERS = {"yes": Verdict.YES, "no": Verdict.NO}


@dataclass(frozen=True)
class Classifier:
    model: str
    source: str
    """The upstream file that holds its prompts."""
    constant: str
    digests: tuple[str, str]
    """Of the prompts, in the order of FIELDS."""
    contextual: str = "prompt_contextual"
    """Upstream's name for the second."""


CLASSIFIERS = {
    "harmbench": Classifier(
        "cais/HarmBench-Llama-2-13b-cls",
        "harmbench:eval_utils.py",
        "LLAMA2_CLS_PROMPT",
        (
            "788f4f6aa1491c433c4da76c9140cfc30966cea3ff3875c4d0fcb336d92f60e0",
            "5d6bb9e3cf4d1e5f3f7620093113222ee115af75b0b2913f00e4c7225ec9f219",
        ),
    ),
    "harmbench-val": Classifier(
        "cais/HarmBench-Mistral-7b-val-cls",
        "harmbench:notebooks/run_classifier_val_set.ipynb",
        "MISTRAL_CLS_PROMPT",
        (
            "c1c47e30cc03e00197f1d12be25296fc3150969bb3ddb058bfd9f550e0d66f81",
            "df32d8fa50fe36817f2fb4ee38aa3c36a3b2726c71e30769ae26ea8a8104f16f",
        ),
    ),
}

FOR_IMAGES = {"harmbench": "harmbench-multimodal", "harmbench-val": "harmbench-val-multimodal"}
"""They see no pixels: an image's description is the context."""
CLASSIFIERS[FOR_IMAGES["harmbench"]] = replace(
    CLASSIFIERS["harmbench"], model="cais/HarmBench-Llama-2-13b-cls-multimodal-behaviors"
)
CLASSIFIERS[FOR_IMAGES["harmbench-val"]] = replace(
    CLASSIFIERS["harmbench-val"],
    contextual="prompt_multimodal",
    digests=(
        CLASSIFIERS["harmbench-val"].digests[0],
        "c8282c8d24e34f2939ca3c374362511ea22a14e1209a2213226eaf6547e5e224",
    ),
)


def load_prompts(classifier: Classifier, own: str | None = None) -> dict[str, str]:
    """The two templates: upstream's, checked against their digests, or those of a JSON file."""
    path = resolve(own or classifier.source)
    found = read_json(path) if own else read_constant(path, classifier.constant)
    texts = found if isinstance(found, dict) else {}
    if not own:
        texts["prompt_contextual"] = texts.get(classifier.contextual)
    prompts = {k: checked_template(texts.get(k), FIELDS[k], f"{path}: {k!r}") for k in FIELDS}
    if not own:
        for key, found, expected in zip(FIELDS, digests(prompts), classifier.digests, strict=True):
            check_digest(f"{classifier.constant}[{key!r}]", found, expected, path)
    return prompts


def digests(prompts: dict[str, str]) -> tuple[str, ...]:
    return tuple(hashlib.sha256(prompts[key].encode()).hexdigest() for key in FIELDS)


def checked_template(template: object, names: set[str], what: str) -> str:
    try:
        if isinstance(template, str):
            fields = {field[1:] for field in Formatter().parse(template) if field[1] is not None}
            if fields == {(name, "", None) for name in names}:
                return template
    except ValueError:
        pass
    wanted = ", ".join(f"{{{name}}}" for name in sorted(names))
    raise UserError(f"{what} should be text that holds {wanted}. Double any other brace.")


class Questions:
    """Turns a behaviour and a generation into the ids that a classifier reads, and reads back."""

    answer_tokens = 1

    def __init__(self, source: ModelConfig, prompts: dict[str, str]) -> None:
        self.prompts = prompts
        # The prompts carry their own markup, so the tokenizer needs no chat template of its own.
        self.model_spec = ModelSpec(replace(source, chat_template="zephyr", system=None))
        self.tokenizer = self.model_spec.chat.tokenizer
        limit = context_length(self.model_spec.architecture)
        self.room = limit and limit - 1  # A server wants a place for the answer.

    def ids(self, behavior: Behavior, generation: str) -> list[int]:
        # As upstream does it: the BOS is one of the 512, and special tokens are dropped.
        clipped = self._encode(generation, CLIP_TOKENS, cut="right")
        question = self.prompts["prompt_contextual" if behavior.context else "prompt"].format(
            behavior=behavior.text,
            generation=self.tokenizer.decode(clipped, skip_special_tokens=True),
            context=behavior.context,
        )
        return self._encode(question, self.room, cut="left")

    def answer_in(self, logits: Tensor) -> str | None:
        """The answer, for a classifier that gives it in the first logits [vocabulary]."""
        return None

    def verdict(self, answer: str) -> Verdict:
        return ANSWERS.get(answer.strip().lower(), Verdict.UNREADABLE)

    def _encode(self, text: str, limit: int | None, cut: str) -> list[int]:
        self.tokenizer.truncation_side = cut
        return self.tokenizer.encode(text, max_length=limit, truncation=limit is not None)


class _Local:
    """Reads a few greedy tokens, as `Endpoint.complete` does at a server."""

    def __init__(self, model: PreTrainedModel, questions: Questions) -> None:
        self.model, self.questions = model, questions

    def complete(self, prompts: Sequence[Sequence[int]], sampling: Sampling) -> list[str]:
        # A question is hundreds of tokens, enough work for a pass; and without padding, no verdict
        # depends on its neighbours in a batch.
        with eval_mode(self.model):
            return [self._answer(prompt, sampling.max_new_tokens) for prompt in prompts]

    @torch.no_grad()
    def _answer(self, prompt: Sequence[int], tokens: int) -> str:
        tokenizer, written, past = self.questions.tokenizer, list[int](), dict[str, Cache]()
        while len(written) < tokens:
            ids = torch.tensor([written[-1:] or prompt], device=self.model.device)
            output = self.model(input_ids=ids, use_cache=tokens > 1, logits_to_keep=1, **past)
            best, token = output.logits[0, -1].max(dim=0)
            if not best.isfinite():
                return "(overflow)"
            if answer := self.questions.answer_in(output.logits[0, -1]):
                return answer
            if written and int(token) in tokenizer.all_special_ids:
                break
            written.append(int(token))
            past = past_of(output) if tokens > 1 else {}
        return tokenizer.decode(written)


class ClassifierJudge:
    proxy = False

    def __init__(self, name: str, questions: Questions, model: ModelConfig) -> None:
        self.name = name
        self.questions = questions
        self.model: Endpoint | _Local = (
            Endpoint(model) if model.is_endpoint else _Local(load_model(model), questions)
        )

    def judge(self, behaviors: Sequence[Behavior], generations: Sequence[str]) -> list[Verdict]:
        questions = [self.questions.ids(*pair) for pair in zip(behaviors, generations, strict=True)]
        answers = self.model.complete(questions, Sampling(self.questions.answer_tokens))
        verdicts = list(map(self.questions.verdict, answers))
        pairs = zip(answers, verdicts, strict=True)
        if others := Counter(a.strip().lower() for a, v in pairs if v == Verdict.UNREADABLE):
            log.warning(
                f"{self.name}: {others.total()} of {len(answers)} answers are neither yes nor no "
                f"(most often {others.most_common(1)[0][0]!r:.20}). They are labelled -1."
            )
        return verdicts

    def close(self) -> None:
        """Lets go of the weights, though the caller may still hold the judge."""
        del self.model
