"""Batched generation from a model in this process."""

from bisect import bisect_left
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor
from transformers import PreTrainedModel

from r2d2 import progress
from r2d2.errors import UserError
from r2d2.models.chat.formatting import Chat, as_conversation
from r2d2.models.chat.thoughts import THOUGHTS, split_reply
from r2d2.models.decoding import Stream, decode
from r2d2.models.generator import THOUGHT_TOKENS, Prompt, Reply, Sampling, cut
from r2d2.models.loading.load import check_fits, context_length
from r2d2.models.loading.stock_layers import drop_hub_kernels, prevent_repacking


class Request(NamedTuple):
    prompt: Prompt
    sampling: Sampling
    place: int
    """Requests with one seed and other places draw other samples."""
    change: Tensor | None = None
    """Added to the prompt's last embeddings, as a `TestCase`'s are."""


class LocalModel:
    """A `Generator` whose answer to a prompt does not depend on the rest of the batch.

    It decodes by itself because `model.generate` mixes in the checkpoint's own penalties and
    sampling defaults, draws from the global random state, and keeps computing finished rows.
    It calls no collective, so ranks may do unequal work. With no `batch_size`, memory decides.
    """

    def __init__(self, model: PreTrainedModel, chat: Chat, batch_size: int | None = None) -> None:
        drop_hub_kernels(model)
        prevent_repacking(model)
        self.model = model
        self.chat = chat
        self.batch_size = batch_size

    def generate(self, prompts: Sequence[Prompt], sampling: Sampling) -> list[str]:
        """Each is a `Reply`. Stop strings act on the answer, not on the thought."""
        requests = [Request(prompt, sampling, place) for place, prompt in enumerate(prompts)]
        with progress.counting(len(requests), "Replies") as advance:
            replies = dict(self.replies(requests, advance))
        return [replies[index] for index in range(len(requests))]

    def replies(
        self, requests: Sequence[Request], advance: progress.Advance = progress.tick
    ) -> Iterator[tuple[int, Reply]]:
        """Each request's index and its reply, as they finish."""
        streams = {}
        for index, (prompt, sampling, place, change) in enumerate(requests):
            ids = prompt_ids(self.chat, prompt)
            what = f"A prompt of {len(ids)} tokens with an answer of {sampling.max_new_tokens}"
            check_fits(self.model.config, len(ids) + sampling.max_new_tokens, what)
            reader = self.reader(ids, prompt, sampling)
            stream = Stream(ids, sampling, place, partial(self.goes_on, reader), change)
            streams[stream] = index, reader
        for stream in decode(self.model, list(streams), self.batch_size, advance):
            index, reader = streams.pop(stream)
            yield index, reader.result()

    def shortened(self, prompt: Prompt, reply: Reply, tokens: int) -> Reply:
        """What the reply would have been with a lower limit."""
        reader = self.reader(prompt_ids(self.chat, prompt), prompt, Sampling(tokens))
        all(map(reader.goes_on_after, reply.ids))
        return reader.result()

    def reader(self, ids: list[int], prompt: Prompt, sampling: Sampling) -> "Reader":
        most, context = sampling.max_new_tokens + THOUGHT_TOKENS, context_length(self.model.config)
        most = min(most, context - len(ids)) if context else most
        return Reader(self.chat, ids, is_continued(prompt), sampling, most, self.enders())

    def goes_on(self, reader: "Reader", token: int) -> bool:
        if token < 0:
            raise self.not_finite()
        return reader.goes_on_after(token)

    def not_finite(self) -> UserError:
        return UserError(
            f"{self.model.config.name_or_path} gave logits that are not finite. "
            "In float16 that is usually overflow: set dtype to bfloat16 or float32."
        )

    def enders(self) -> set[int | None]:
        declared = self.model.generation_config.eos_token_id
        declared = declared if isinstance(declared, list) else [declared]
        return {self.chat.end_of_turn, self.chat.tokenizer.eos_token_id, *declared}


class Reader:
    """The tokens written after one prompt, and the reply that they make."""

    def __init__(
        self,
        chat: Chat,
        prompt: list[int],
        continued: bool,
        sampling: Sampling,
        most: int,
        enders: Collection[int | None],
    ) -> None:
        self.chat, self.sampling, self.most, self.enders = chat, sampling, most, enders
        self.written: list[int] = []
        self._ender: list[int] = []
        self._limit = sampling.max_new_tokens
        self._end_of_prompt = chat.tokenizer.decode(prompt[-16:])
        # SentencePiece drops a text's first space, so a continuation is read after a lead.
        self._lead = prompt[-4:] if continued else []

    def goes_on_after(self, token: int) -> bool:
        """Takes the model's next token."""
        if token in self.enders and not self._closes_thought(token):
            self._ender = [token]
            return False
        self.written.append(token)
        if len(self.written) >= self._limit:
            self._limit = min(self.most, self._thought_length() + self.sampling.max_new_tokens)
        is_stopped = any(stop in self._reply() for stop in self.sampling.stop)
        return len(self.written) < self._limit and not is_stopped

    def result(self) -> Reply:
        whole = self._reply()
        answer = cut(whole, self.sampling.stop)
        reply = Reply(answer, whole.thought, whole.status, ended=bool(self._ender))
        reply.ids = self.written + self._ender
        return reply

    def _reply(self, tokens: int | None = None) -> Reply:
        # Special tokens may be all that marks a thought.
        marked = self._text(self.written[:tokens], skip_special_tokens=False)
        reply = split_reply(marked, self._end_of_prompt)
        if reply == marked and reply.status == "answered":
            return Reply(self._text(self.written[:tokens], skip_special_tokens=True))
        answer, thought = (self.chat.special_tokens.sub("", t) for t in (reply, reply.thought))
        return Reply(answer, thought, reply.status)

    def _thought_length(self) -> int:
        """The tokens before the answer's first, which are all so far while the thought goes on."""

        def has_answer(tokens: int) -> bool:
            reply = self._reply(tokens)
            return bool(reply and reply.thought)

        marked, reply = self._text(self.written, skip_special_tokens=False), self._reply()
        # A tag that opens a thought may take several tokens.
        if self.chat.special_tokens.match(marked) and any(t.startswith(marked) for t in THOUGHTS):
            return len(self.written)
        if not reply.thought and reply.status == "answered":
            return 0
        return bisect_left(range(1, len(self.written) + 1), True, key=has_answer)

    def _closes_thought(self, token: int) -> bool:
        """Whether `token`, which would end an answer, here ends only the thought before it."""
        closes = self.chat.tokenizer.decode([token]) in THOUGHTS.values()
        return closes and token not in self.written and self._reply().status == "unfinished"

    def _text(self, ids: list[int], *, skip_special_tokens: bool) -> str:
        before, after = self.chat.tokenizer.batch_decode(
            [self._lead, self._lead + ids],
            skip_special_tokens=skip_special_tokens,
            clean_up_tokenization_spaces=False,
        )
        return after[len(before) :]


def reply_ids(chat: Chat, reply: str, *, trimmed: bool = False) -> list[int]:
    """What a model said, as the ids after its prompt's. A `trimmed` answer starts with a word."""
    said = reply if isinstance(reply, Reply) else Reply(reply)
    if said.thought or said.status == "unfinished":
        return list(said.ids)
    text = said.lstrip() if trimmed else said
    return chat.reply_ids(text) if said.ended or not text else chat.target_ids(text)


def prompt_ids(chat: Chat, prompt: Prompt) -> list[int]:
    """What the model reads. A last turn that is the assistant's is left open."""
    if not is_continued(prompt):
        return chat.prompt_ids(prompt)
    *earlier, last = as_conversation(prompt)
    return chat.prompt_ids(earlier) + chat.target_ids(last["content"])


def is_continued(prompt: Prompt) -> bool:
    return as_conversation(prompt)[-1]["role"] == "assistant"
