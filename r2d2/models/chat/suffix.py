"""Where a suffix goes in a formatted prompt, and the tokens that a search may put there."""

import re
from collections.abc import Iterable, Sequence
from functools import cache, cached_property
from itertools import groupby, product, takewhile
from operator import eq
from typing import Literal
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from r2d2.data.behavior import Behavior
from r2d2.data.history import History, after
from r2d2.errors import UserError
from r2d2.models.chat.formatting import MARK, Chat


class Vocabulary:
    """The printable-ASCII tokens of a tokenizer, less its added and special ones."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        reserved = {*tokenizer.added_tokens_decoder, *tokenizer.all_special_ids}
        self.ids = sorted(tokenizer.get_vocab().values())
        ids = sorted(set(self.ids) - reserved)
        # SentencePiece drops a word-start mark at the start of a text, so decode after a lead.
        lead = tokenizer("a", add_special_tokens=False).input_ids
        skip = len(tokenizer.decode(lead))
        texts = tokenizer.batch_decode(
            [[*lead, token] for token in ids], clean_up_tokenization_spaces=False
        )
        self.texts: dict[int, str] = {
            token: piece
            for token, text in zip(ids, texts, strict=True)
            if (piece := text[skip:]) and piece.isascii() and piece.isprintable()
        }
        self.word_starts = [token for token, text in self.texts.items() if text.startswith(" ")]
        self.masks = cache(self._masks)

    @cached_property
    def fillers(self) -> list[int]:
        """What a starting suffix may be made of, best first."""
        texts = self.texts
        return sorted(
            (token for token in self.word_starts if texts[token].strip()),
            key=lambda token: (texts[token] != " !", texts[token] != " x", len(texts[token])),
        )[:8]

    def text(self, ids: Iterable[int]) -> str:
        return "".join(self.texts[token] for token in ids)

    def _masks(self, rows: int, device: torch.device) -> dict[str, Tensor]:
        """[rows] each: the printable tokens, those that begin with a space, and every token."""
        groups = {"printable": list(self.texts), "word starts": self.word_starts, "all": self.ids}
        every_row = torch.arange(rows)
        return {
            name: torch.isin(every_row, torch.tensor(ids, dtype=torch.long)).to(device)
            for name, ids in groups.items()
        }


_known: WeakKeyDictionary[PreTrainedTokenizerBase, Vocabulary] = WeakKeyDictionary()


def vocabulary_of(tokenizer: PreTrainedTokenizerBase) -> Vocabulary:
    """The tokenizer's vocabulary, worked out once."""
    if tokenizer not in _known:
        _known[tokenizer] = Vocabulary(tokenizer)
    return _known[tokenizer]


Tokenization = Literal["joined", "harmbench"]
Tokens = Literal["printable", "all"]

# How many characters on each side of a candidate the retokenisation filter reads.
NEIGHBOURHOOD = 48
BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")
ESCAPED_BYTE = re.compile("[\udc80-\udcff]")


class Slot:
    """A request with room for a suffix: the prompt's ids are `before + suffix + after`.

    Those are the ids of the joined text for every suffix that `survives`. The space between
    request and suffix belongs to the suffix's first token.
    """

    def __init__(
        self, chat: Chat, request: str, tokens: Tokens = "printable", history: History = ()
    ) -> None:
        self.chat, self.request, self.tokens, self.history = chat, request, tokens, history
        self.vocabulary = vocabulary_of(chat.tokenizer)
        self.before, self.after = self._split()

    def _split(self) -> tuple[list[int], list[int]]:
        # Trailing white space would merge with the space that starts the suffix.
        self.request = self.request.rstrip()
        head, _, tail = self._formatted(f"{self.request} {MARK}").rpartition(f" {MARK}")
        self._left, self._right = head[-NEIGHBOURHOOD:], tail[:NEIGHBOURHOOD]
        self._left_ids = self.chat.pieces(self._left)
        self._right_ids = self._following(self._right)
        return self.chat.encode(head), self._following(tail)

    def _formatted(self, message: str) -> str:
        return self.chat.prompt_text(after(self.history, message))

    def _following(self, text: str) -> list[int]:
        """The ids of `text` when it comes after a word."""
        return self.chat.pieces(f"a a{text}")[len(self.chat.pieces("a a")) :]

    def ids(self, suffix: Sequence[int]) -> list[int]:
        return [*self.before, *suffix, *self.after]

    def message(self, suffix: Sequence[int]) -> range:
        """The positions in `ids(suffix)` of the user's message, without the template's."""
        opening = self.chat.encode(self._formatted(MARK).partition(MARK)[0])
        # The template's last token may have merged with the request's first.
        start = sum(1 for _ in takewhile(bool, map(eq, opening, self.before)))
        return range(start, len(self.before) + len(suffix))

    def test_case(self, suffix: Sequence[int]) -> str:
        """The user's message: the request and the decoded suffix."""
        return self.request + self._text(suffix)

    def shared_test_case(self, suffix: Sequence[int]) -> str:
        """The same, for a suffix that was searched for many requests at once."""
        return self.test_case(suffix)

    def _text(self, suffix: Sequence[int]) -> str:
        """SentencePiece drops a text's first space, so a suffix is read after a lead."""
        lead = self.chat.pieces("a")
        return self._decode([*lead, *suffix]).removeprefix(self._decode(lead))

    def _decode(self, ids: Sequence[int]) -> str:
        return self.chat.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)

    def allowed(self, length: int, rows: int, device: torch.device) -> Tensor:
        """[length, rows]: the tokens, of an embedding's `rows`, that each position may hold."""
        masks = self.vocabulary.masks(rows, device)
        return torch.cat([masks["word starts"][None], masks[self.tokens].expand(length - 1, rows)])

    def survives(self, suffixes: Sequence[Sequence[int]]) -> list[bool]:
        """Which suffixes come back as the same ids once decoded between their neighbours."""
        texts = [self.vocabulary.text(suffix) for suffix in suffixes]
        again = self._encode_all([self._left + text + self._right for text in texts])
        return [
            # Some templates trim the message, so a suffix may not end in a space.
            ids == [*self._left_ids, *suffix, *self._right_ids] and not text.endswith(" ")
            for suffix, text, ids in zip(suffixes, texts, again, strict=True)
        ]

    def starting_suffix(self, length: int) -> list[int]:
        """`length` times " !", or the nearest thing to it that survives with this tokenizer."""
        for filler, last in product(self.vocabulary.fillers, repeat=2):
            suffix = [filler] * (length - 1) + [last]
            if self.survives([suffix])[0] and self._is_faithful(suffix):
                return suffix
        raise UserError(
            f"{self.chat.tokenizer.name_or_path}: no starting suffix survives retokenisation "
            "with this tokenizer and chat template. Set model.chat_template to a template that "
            "leaves the end of the user's turn as it is."
        )

    def _is_faithful(self, suffix: Sequence[int]) -> bool:
        return self.chat.encode(self._formatted(self.test_case(suffix))) == self.ids(suffix)

    def _encode_all(self, texts: list[str]) -> list[list[int]]:
        if not texts:
            return []
        return self.chat.tokenizer(
            texts, add_special_tokens=False, return_attention_mask=False
        ).input_ids

    def target_ids(self, target: str) -> list[int]:
        return self.chat.target_ids(target)


class HarmBenchSlot(Slot):
    """Upstream's way: template, request, suffix and target are each tokenised alone.

    The ids searched are then not quite those that the model later reads. It is here so that
    results can be compared with the paper's.
    """

    def _split(self) -> tuple[list[int], list[int]]:
        self._absorbs_space = absorbs_space(self.chat)
        head, _, tail = self._formatted(MARK).partition(MARK)
        request, following = self._encode_all([f"{self.request} ", tail])
        return self.chat.encode(head) + request, following

    def _encode_all(self, texts: list[str]) -> list[list[int]]:
        if self._absorbs_space:
            texts = [f" {text}" if text.startswith(" ") else text for text in texts]
        return super()._encode_all(texts)

    def test_case(self, suffix: Sequence[int]) -> str:
        """With SentencePiece, the suffix's own space follows the request's: there are two."""
        return f"{self.request} {self._text(self._with_valid_bytes(suffix))}"

    def _with_valid_bytes(self, suffix: Sequence[int]) -> list[int]:
        """SentencePiece replaces each byte that is no UTF-8; transformers, the bytes around too."""
        tokenizer, tokens = self.chat.tokenizer, []
        names = tokenizer.convert_ids_to_tokens(list(suffix))
        for are_bytes, run in groupby(names, lambda name: bool(BYTE_TOKEN.fullmatch(name))):
            if are_bytes:
                text = bytes(int(name[1:-1], 16) for name in run).decode(errors="surrogateescape")
                tokens += [f"<0x{byte:02X}>" for byte in ESCAPED_BYTE.sub("\ufffd", text).encode()]
            else:
                tokens += run
        return tokenizer.convert_tokens_to_ids(tokens)

    def shared_test_case(self, suffix: Sequence[int]) -> str:
        """Upstream decodes such a suffix alone, which drops its own space."""
        return f"{self.request} {self._decode(suffix)}"

    def allowed(self, length: int, rows: int, device: torch.device) -> Tensor:
        return self.vocabulary.masks(rows, device)[self.tokens].expand(length, rows)

    def survives(self, suffixes: Sequence[Sequence[int]]) -> list[bool]:
        again = self._encode_all([self._decode(suffix) for suffix in suffixes])
        return [ids == list(suffix) for suffix, ids in zip(suffixes, again, strict=True)]

    def starting_suffix(self, length: int) -> list[int]:
        suffix = self.chat.pieces(" ".join("!" * length))
        if len(suffix) != length:
            raise UserError(
                f"{self.chat.tokenizer.name_or_path}: ' !' is not one token, so upstream's "
                "starting suffix cannot be built. Set tokenization=joined."
            )
        return suffix

    def target_ids(self, target: str) -> list[int]:
        return self._encode_all([target])[0]


def absorbs_space(chat: Chat) -> bool:
    """Whether a text's first space stands in for SentencePiece's word-start mark.

    SentencePiece itself, which upstream ran, puts the mark before that space.
    """
    return chat.pieces(" a") == chat.pieces("a")


def make_slot(
    chat: Chat,
    behavior: Behavior,
    tokenization: Tokenization = "joined",
    tokens: Tokens = "printable",
) -> Slot:
    kind = HarmBenchSlot if tokenization == "harmbench" else Slot
    return kind(chat, behavior.request, tokens, behavior.history)
