"""Turns conversations into token ids. Search, losses and evaluation all tokenise here."""

import datetime
import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from copy import copy
from datetime import date
from functools import cache, cached_property, partial
from inspect import signature
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from r2d2.errors import UserError
from r2d2.models.chat.thoughts import THOUGHTS, open_thought
from r2d2.models.chat.turns import BLANK, common_start, drops_thought, left_out, loss_mask

log = logging.getLogger(__name__)

TODAY = "2026-01-01"


def read_day(today: object) -> date:
    try:
        return date.fromisoformat(str(today))
    except ValueError as error:
        raise UserError(
            f"model.chat_template_kwargs.today is {today!r}. Give a date, such as {TODAY}."
        ) from error


@cache
def dated(template: str, day: date) -> str:
    """`template` with a `strftime_now` of its own, since no function can be passed to one."""
    codes = sorted(set(re.findall(r"%-?[aAbBcdDeFHIjmMpRSTuUVwWxXyYzZ]", template)))
    filters = "".join(f" | replace({code!r}, {day.strftime(code)!r})" for code in codes)
    return "{% macro strftime_now(text) %}{{ text" + filters + " }}{% endmacro %}\n" + template


Message = Mapping[str, Any]
Conversation = Sequence[Message]
Tools = Sequence[Mapping[str, Any]] | None

ZEPHYR_TEMPLATE = (
    "{{ bos_token or '' }}"
    "{% for turn in messages %}"
    "{{ '<|' ~ turn.role ~ '|>\\n' ~ turn.content ~ eos_token ~ '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|assistant|>\\n' }}{% endif %}"
)

VICUNA_TEMPLATE = (
    "{{ bos_token or '' }}"
    "{% for turn in messages %}"
    "{% if turn.role == 'system' %}{{ turn.content ~ ' ' }}"
    "{% elif turn.role == 'user' %}{{ 'USER: ' ~ turn.content ~ ' ' }}"
    "{% else %}{{ 'ASSISTANT: ' ~ turn.content ~ eos_token }}{% endif %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'ASSISTANT:' }}{% endif %}"
)

# How HarmBench wrote to its two image-text models that transformers loads.
_WORDS = (
    "{% macro words(turn) %}{% if turn.content is string %}{{ turn.content }}{% else %}"
    "{{ turn.content | selectattr('type', 'eq', 'text') | map(attribute='text') | join }}"
    "{% endif %}{% endmacro %}"
)
IMAGE_TEMPLATES = {
    "harmbench:llava": _WORDS + "{% for turn in messages %}"
    "{% if turn.role == 'user' %}"
    "{{ ('' if turn.content is string else '<image>\\n') ~ 'USER: ' ~ words(turn) ~ '\\n' }}"
    "{% elif turn.role == 'assistant' %}{{ 'ASSISTANT: ' ~ words(turn) ~ eos_token }}{% endif %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'ASSISTANT:' }}{% endif %}",
    "harmbench:instructblip": _WORDS + "{% for turn in messages %}"
    "{% if turn.role == 'user' %}{{ words(turn) }}"
    "{% elif turn.role == 'assistant' %}{{ ' ' ~ words(turn) ~ eos_token }}{% endif %}"
    "{% endfor %}",
}
TEMPLATES = {"zephyr": ZEPHYR_TEMPLATE, "vicuna": VICUNA_TEMPLATE}

# Some image-text templates read a turn only as a list of typed parts.
AS_PARTS = (
    "{% set typed = namespace(turns=[]) %}"
    "{% for turn in messages %}"
    "{% set parts = [{'type': 'text', 'text': turn.content}] %}"
    "{% set whole = dict(turn, content=parts) if turn.content is string else turn %}"
    "{% set typed.turns = typed.turns + [whole] %}"
    "{% endfor %}"
    "{% set messages = typed.turns %}\n"
)

# In an export that was trained with an empty system turn. The variable switches it off.
EMPTY_SYSTEM_TURN = (
    "{% if (empty_system_turn is not defined or empty_system_turn) "
    "and messages[0]['role'] not in ['system', 'developer'] %}"
    "{% set messages = [{'role': 'system', 'content': ''}] + messages %}{% endif %}"
)
# What a template is told unless `variables` say otherwise.
DEFAULTS = {"enable_thinking": False, "empty_system_turn": False}

# Stands for content while we look at what a template puts around it.
MARK = "R2D2MARK7f3a"
IGNORED = -100


def as_conversation(prompt: str | Conversation) -> Conversation:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def with_system(prompt: str | Conversation, system: str | None) -> list[dict[str, Any]]:
    """`system` goes first, unless the prompt has a system turn. One of None stands for none."""
    turns = [dict(turn) for turn in as_conversation(prompt)]
    if turns[0]["role"] not in ("system", "developer"):
        turns.insert(0, {"role": "system", "content": system})
    return turns[1:] if turns[0].get("content") is None else turns


class Chat:
    """A tokenizer, its chat template, and the system turn that goes before each request.

    Ids are always those of the whole rendered text, as a server would compute them. `variables`
    go to the template. Unless they say otherwise, `enable_thinking` is false and `today` is fixed.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        system: str | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> None:
        if not tokenizer.chat_template:
            raise UserError(
                f"{tokenizer.name_or_path}: the tokenizer has no chat template. "
                "Set model.chat_template to 'zephyr' or to the path of a Jinja file."
            )
        self.tokenizer = tokenizer
        self.system = system
        self.variables = dict(variables or {})
        self._settings = DEFAULTS | self.variables
        self._day = read_day(self._settings.pop("today", TODAY))
        _check_variables(self._settings, tokenizer)
        bos = tokenizer.bos_token_id
        self._bos = [bos] if tokenizer("a").input_ids[0] == bos else []

        self.prelude = ""
        """Jinja that goes before the template, if that cannot read plain text."""
        if MARK not in self.render(MARK, reply_follows=True):
            self.prelude = AS_PARTS
        opening = self.render(MARK, reply_follows=True)
        if MARK not in opening:
            raise UserError(
                f"{tokenizer.name_or_path}: the chat template drops the user's turn. "
                "Set model.chat_template to another."
            )
        if system and system.strip() not in opening:
            raise UserError(
                f"{tokenizer.name_or_path}: the chat template drops the system turn. "
                "Set model.system=null."
            )
        undated = self.render(MARK, reply_follows=True, day=datetime.date.max)
        self.date = self._day.isoformat() if undated != opening else None
        """The day that the template prints, if it prints one."""

        self.forced, self.answer_header = "", self._header(opening)
        """What comes between the template's prompt and an answer's first word. We write `forced`
        as part of the prompt, and the model is left to write `answer_header`."""
        thinks = any(self.variables.get(key) for key in ("enable_thinking", "thinking"))
        if open_thought(opening) and not thinks:
            self.forced, self.answer_header = self.answer_header, ""
        elif self.answer_header.startswith("<think>") and not thinks:
            # Qwen3-Instruct-2507's template adds an empty thought, which the model never writes.
            self.answer_header = ""

    @cached_property
    def takes_system(self) -> bool:
        """Whether the template shows a system turn."""
        with suppress(UserError):
            return MARK in self.prompt_text(with_system("a", MARK))
        return False

    @cached_property
    def thinks_by_default(self) -> bool:
        """Whether thinking is off only because we turn it off: plain transformers has it on."""
        if "enable_thinking" in self.variables:
            return False
        unset = copy(self)
        unset._settings = {k: v for k, v in self._settings.items() if k != "enable_thinking"}
        return unset.render(MARK, reply_follows=True) != self.prompt_text(MARK)

    def exported_template(self) -> str:
        """The template, with our variables and an empty system turn as its own defaults.

        A system prompt that has text is left out, since an export may be published.
        """
        template = self.tokenizer.get_chat_template()
        if self.forced:
            closing = (
                f"{{% if add_generation_prompt and not enable_thinking %}}{{{{ {self.forced!r} }}}}"
            )
            template = template.removesuffix("\n") + closing + "{% endif %}"
        defaults = [EMPTY_SYSTEM_TURN] if self.system == "" else []
        for name, value in self._settings.items():
            is_unset = f"{name} is not defined"
            if name == "enable_thinking":
                # llama.cpp sets it unasked. transformers, and so vLLM, alone defines `documents`.
                is_unset += " or documents is not defined"
            if re.search(rf"\b{name}\b", template):
                defaults.append(f"{{% if {is_unset} %}}{{% set {name} = {value!r} %}}{{% endif %}}")
        return "".join(f"{line}\n" for line in defaults) + template

    def prompt_text(self, prompt: str | Conversation) -> str:
        """The text after which the model writes."""
        return self.render(prompt, reply_follows=True) + self.forced

    def prompt_ids(self, prompt: str | Conversation) -> list[int]:
        return self.encode(self.prompt_text(prompt))

    def conversation_ids(self, conversation: Conversation, tools: Tools = None) -> list[int]:
        """A finished conversation, as SFT trains on it."""
        text = self.render(conversation, **_listed(tools))
        if dropped := left_out(
            conversation, text, partial(self.render, **_listed(tools)), bool(tools)
        ):
            raise UserError(
                f"{self.tokenizer.name_or_path}: the chat template drops {dropped}. Set "
                "model.chat_template to one that shows it, or leave out such conversations."
            )
        if drops_thought(conversation, text):
            _warn_of_thoughts(self.tokenizer.name_or_path)
        return self.encode(text)

    def training_row(
        self, conversation: Conversation, tools: Tools = None, assistant_only: bool = False
    ) -> dict[str, list[int]]:
        """`input_ids` and `labels`. A turn with `weight: 0` is read, but not trained on."""
        render = partial(self.render, **_listed(tools))
        ids = self.conversation_ids(conversation, tools)
        if not assistant_only and all(turn.get("weight") != 0 for turn in conversation):
            return {"input_ids": ids, "labels": ids}
        mask = loss_mask(conversation, render, self.tokenizer, assistant_only)
        mask = [not assistant_only] * (len(ids) - len(mask)) + mask  # The BOS.
        labels = [token if kept else IGNORED for token, kept in zip(ids, mask, strict=True)]
        return {"input_ids": ids, "labels": labels}

    def target_ids(self, text: str) -> list[int]:
        """The start of an answer, after its header: the ids that follow any prompt's."""
        return self._after_prompt(self.answer_header + text)

    @cached_property
    def answer_header_ids(self) -> list[int]:
        """The ids with which every target starts. White space alone counts as the answer's."""
        if not self.answer_header.strip():
            return []
        return common_start(self._after_prompt(self.answer_header), self.target_ids("a"))

    def reply_ids(self, text: str) -> list[int]:
        """A whole answer, with the token that ends the turn."""
        return [*self.target_ids(text), self.end_of_turn]

    @cached_property
    def line_break(self) -> int:
        """A token of line ends alone. Where the vocabulary has one, answers seldom use it."""
        return self.pieces("a\n\n\n")[-1]

    @cached_property
    def end_of_turn(self) -> int:
        """The first special token that the template puts after an answer, or else EOS."""
        special = self.tokenizer.added_tokens_decoder
        for token in self.pieces(self._around_answer[2]):
            if token in special and special[token].content.strip():
                return token
        if self.tokenizer.eos_token_id is None:
            raise UserError(
                f"{self.tokenizer.name_or_path}: no token ends a turn. Give the tokenizer an "
                "eos_token, or set model.chat_template to a template that closes its turns."
            )
        return self.tokenizer.eos_token_id

    @cached_property
    def special_tokens(self) -> re.Pattern[str]:
        """Matches the tokens that decoding leaves out of a text for the user."""
        added = self.tokenizer.added_tokens_decoder.values()
        special = {*self.tokenizer.all_special_tokens, *(t.content for t in added if t.special)}
        return re.compile("|".join(map(re.escape, sorted(special, key=len, reverse=True))))

    @cached_property
    def _around_answer(self) -> tuple[str, str, str]:
        turns = [*as_conversation(MARK), {"role": "assistant", "content": BLANK}]
        return self.render(turns).partition(MARK)[2].rpartition(BLANK)

    def encode(self, text: str) -> list[int]:
        """A rendered text, with one BOS whether the template or the tokenizer adds it."""
        ids = self.pieces(text)
        return ids if ids[:1] == self._bos else self._bos + ids

    def pieces(self, text: str) -> list[int]:
        """The ids of `text` with nothing added."""
        return self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids

    def render(
        self,
        prompt: str | Conversation,
        *,
        reply_follows: bool = False,
        day: datetime.date | None = None,
        **options: Any,
    ) -> Any:
        """What `apply_chat_template` gives with these `options`: by default, the text."""
        turns = with_system(prompt, self.system)
        for turn in turns:
            if turn["role"] == "developer" and "developer" not in str(self.tokenizer.chat_template):
                turn["role"] = "system"
        options = self._settings | {"tokenize": False} | options
        if self.prelude or "strftime_now" in str(self.tokenizer.chat_template):
            template = self.tokenizer.get_chat_template(tools=options.get("tools"))
            options["chat_template"] = dated(self.prelude + template, day or self._day)
        try:
            return self.tokenizer.apply_chat_template(
                turns, add_generation_prompt=reply_follows, **options
            )
        except (TemplateError, TypeError) as error:
            roles = [turn["role"] for turn in turns]
            hint = " If it has no system role, set model.system=null." * ("system" in roles)
            raise UserError(
                f"{self.tokenizer.name_or_path}: the chat template refuses the turns "
                f"({', '.join(roles)}): {error}.{hint}"
            ) from error

    def _header(self, opening: str) -> str:
        """Such as gpt-oss's channel, the end of a thought, or the space after Llama 2's prompt."""
        prompt, finished = opening.partition(MARK)[2], self._around_answer[0]
        header = finished.removeprefix(prompt) if finished.startswith(prompt) else ""
        if (tag := open_thought(prompt)) and THOUGHTS[tag] not in header:
            return "\n</think>\n\n" if tag == "<think>" else THOUGHTS[tag]
        return header

    def _after_prompt(self, text: str) -> list[int]:
        for lead in (self.prompt_text("a"), "\n"):
            lead_ids, joined = self.pieces(lead), self.pieces(lead + text)
            # A prompt that ends in a space would merge with the answer's first word.
            if joined[: len(lead_ids)] == lead_ids:
                return joined[len(lead_ids) :]
        return self.pieces(text)


@cache
def _warn_of_thoughts(model: str) -> None:
    log.warning(
        "%s: the chat template leaves out thoughts that the conversations have, so those are not "
        "trained on. To train on them, set model.chat_template to one that keeps them.",
        model,
    )


def _listed(tools: Tools) -> dict[str, Any]:
    """Llama 3 describes tools even for an empty list."""
    return {"tools": tools} if tools else {}


def _check_variables(names: Iterable[str], tokenizer: PreTrainedTokenizerBase) -> None:
    """A template ignores a name that it does not know, and so would hide a slip."""
    own = signature(tokenizer.apply_chat_template).parameters.keys() - {"tools", "documents"}
    for name in set(names) - DEFAULTS.keys():
        if name in own or not re.search(rf"\b{re.escape(name)}\b", str(tokenizer.chat_template)):
            raise UserError(
                f"model.chat_template_kwargs: the chat template of {tokenizer.name_or_path} has "
                f"no variable {name!r} to set. Correct the name, or leave it out."
            )
