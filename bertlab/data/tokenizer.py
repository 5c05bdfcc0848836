"""Texts to token ids, and token ids to model inputs.

Each text is tokenized alone and the special tokens are added here. That is what lets one passage be
cut into windows, or shared by several questions, without regard to the text it is paired with.
"""

import hashlib
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from tokenizers import Encoding, Tokenizer
from tokenizers.models import WordPiece
from tokenizers.pre_tokenizers import BertPreTokenizer

from bertlab.errors import UserError

UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"  # Thai, Lao, Burmese and Khmer.
    "\u3040-\u30ff\uff66-\uff9f"  # Kana.
    "\u3005-\u3007\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"  # Chinese characters.
)
_UNSPACED = re.compile(f"[{UNSPACED}]")
_SPACED_LETTER = re.compile(rf"[^\W_{UNSPACED}\uac00-\ud7af]")  # Korean joins its particles to words.
Side = Literal["first", "second"]

_CHARACTERS_PER_TOKEN = 8  # Generous, so that the first guess at how much of a text is needed mostly holds.
_WORRYING_UNKNOWN_SHARE = 0.05
_SURROGATE = re.compile("[\ud800-\udfff]")


def is_unspaced(text: str) -> bool:
    """Whether such a script is the text's own, rather than that of a name which it quotes."""
    return not text.isascii() and 2 * len(_UNSPACED.findall(text)) >= max(1, len(text.split()))


def continues_a_word(character: str) -> bool:
    return _SPACED_LETTER.match(character) is not None


class Tokens(NamedTuple):
    """One or more model inputs, end to end."""

    input_ids: list[int]
    type_ids: list[int]
    segment_lengths: list[int]  # Two per input, special tokens included. A lone text's second is 0.


class _Slot(NamedTuple):
    """The special tokens around one text, as (token id, type id), and the type id of the text."""

    before: list[tuple[int, int]]
    text_type: int
    after: list[tuple[int, int]]

    def fill(self, text: Sequence[int]) -> tuple[list[int], list[int]]:
        ids = [token for token, _ in self.before] + list(text) + [token for token, _ in self.after]
        types = [t for _, t in self.before] + [self.text_type] * len(text) + [t for _, t in self.after]
        return ids, types


@dataclass(frozen=True)
class Budgets:
    """Fixed room for each text of a pair, so that neither is cut according to the other's length."""

    first: int
    second: int


class TokenKinds(NamedTuple):
    """What tells a text's tokens from those put around it, and the known ones from the unknown."""

    unknown: int | None
    specials: frozenset[int]

    def tally(self, histogram: np.ndarray) -> dict[str, int]:
        """From how often each id occurs."""
        unknown, specials = (
            int(histogram[[one for one in ids if one is not None and one < len(histogram)]].sum())
            for ids in ([self.unknown], self.specials)
        )
        return {"text_tokens": int(histogram.sum()) - specials, "unknown_tokens": unknown}


def unknown_token_warnings(counts: Mapping[str, Any], holder: str) -> list[str]:
    """`counts` are those of `TokenKinds.tally`."""
    unknown, total = counts.get("unknown_tokens", 0), counts.get("text_tokens", 0)
    tolerated = _WORRYING_UNKNOWN_SHARE * total
    if unknown <= tolerated + 3 * math.sqrt(tolerated):  # A few odd tokens in a short text are no sign.
        return []
    return [
        f"{unknown / total:.0%} of the tokens in {holder} ({unknown:,} of {total:,}) are unknown to the "
        "model's vocabulary. Check the text's encoding, or choose a model for its language."
    ]


class InputEncoder:
    """A tokenizer together with the length that inputs must fit."""

    def __init__(self, tokenizer: Any, max_length: int, budgets: Budgets | None = None) -> None:
        self.max_length = max_length
        self.budgets = budgets
        # A copy, without the truncation and padding that some tokenizer files switch on.
        self._tokenizer = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        (self._alone,) = _read_template(self._tokenizer.encode("a"))
        self._first, self._second = _read_template(self._tokenizer.encode("a", "a"))
        specials = frozenset(
            token
            for slot in (self._alone, self._first, self._second)
            for token, _ in slot.before + slot.after
        )
        self.token_kinds = TokenKinds(tokenizer.unk_token_id, specials)
        if self.room(pair=True) < 2:
            raise UserError(f"data.max_length={max_length} leaves no room beside the special tokens.")

    @cached_property
    def fingerprint(self) -> str:
        """Changes with anything that changes the inputs."""
        layout = [self._alone, self._first, self._second, self.max_length, repr(self.budgets)]
        return hashlib.sha256((self._tokenizer.to_str() + json.dumps(layout)).encode()).hexdigest()

    @property
    def special_counts(self) -> tuple[int, int]:
        """How many special tokens belong to each segment of a pair."""
        return len(self._first.before) + len(self._first.after), len(self._second.after)

    @property
    def leading_specials(self) -> int:
        """How many special tokens stand before a lone text."""
        return len(self._alone.before)

    def room(self, *, pair: bool) -> int:
        """How many text tokens an input can hold."""
        specials = sum(self.special_counts) if pair else len(self._alone.before) + len(self._alone.after)
        return self.max_length - specials

    def tokenize(self, texts: Sequence[str]) -> list[list[int]]:
        distinct = [encodable(text) for text in dict.fromkeys(texts) if text]
        encodings = self._tokenizer.encode_batch_fast(distinct, add_special_tokens=False) if distinct else []
        ids = {text: encoding.ids for text, encoding in zip(distinct, encodings, strict=True)}
        return [ids[text] if text else [] for text in texts]

    def tokenize_starts(self, texts: Sequence[str], most: int | None = None) -> list[list[int]]:
        """As `tokenize`, but only up to one token more than `most` or an input's length, and at that cost."""
        wanted = (most or self.max_length) + 1
        size = _CHARACTERS_PER_TOKEN * (wanted + self._reach)
        short = [text for text in texts if len(text) <= 2 * size]
        ids = dict(zip(short, self.tokenize(short), strict=True))
        pending = {text: text for text in texts if text not in ids}
        while pending:
            starts = [encodable(text[:size]) for text in pending.values()]
            encodings = self._tokenizer.encode_batch(starts, add_special_tokens=False)
            for (given, text), encoding in zip(list(pending.items()), encodings, strict=True):
                if len(text) <= size or self._is_settled(encoding, wanted):
                    ids[given] = encoding.ids[:wanted]
                    del pending[given]
                else:
                    pending[given] = self._without_idle_characters(text)
            size *= 4
        return [ids[text][:wanted] for text in texts]

    @cached_property
    def _reach(self) -> int:
        """How many words before a cut it can change: it may split an added token, or a contraction."""
        added = self._tokenizer.get_added_tokens_decoder().values()
        return 2 + max((len(token.content) for token in added), default=0)

    def _is_settled(self, start: Encoding, count: int) -> bool:
        """Whether the first `count` tokens are the same however the text goes on. No token spans words."""
        return len(set(start.word_ids[count - 1 :])) > self._reach + 1

    def _without_idle_characters(self, text: str) -> str:
        """To WordPiece, an overlong word is one unknown token and any gap is none, whatever their length."""
        tokenizer = self._tokenizer
        is_bert = isinstance(tokenizer.model, WordPiece) and isinstance(
            tokenizer.pre_tokenizer, BertPreTokenizer
        )
        # An added token without brackets could lie in the middle of such a word.
        added = tokenizer.get_added_tokens_decoder().values()
        if not (is_bert and all(re.fullmatch(r"\[\w+]|<\S+>", token.content) for token in added)):
            return text
        enough = tokenizer.model.max_input_chars_per_word + 2 * self._reach
        runs = (rf"(?<!{kind})({kind}{{{enough}}}){kind}+" for kind in ("[A-Za-z0-9]", r"[ \t\r\n]"))
        return re.sub("|".join(runs), r"\1\2", text)

    def encodings(self, texts: Sequence[str]) -> list[Encoding]:
        return self._tokenizer.encode_batch(list(map(encodable, texts)), add_special_tokens=False)

    def tokenize_with_offsets(self, texts: Sequence[str]) -> list[tuple[list[int], np.ndarray]]:
        """Each text's ids, and [tokens, 2]: where each token starts and ends in it."""
        distinct = list(dict.fromkeys(texts))
        by_text = {
            text: (encoding.ids, np.array(encoding.offsets, dtype=np.int32).reshape(-1, 2))
            for text, encoding in zip(distinct, self.encodings(distinct), strict=True)
        }
        return [by_text[text] for text in texts]

    def fit(self, first: int, second: int) -> tuple[int, int]:
        """How many tokens to keep of two texts with these lengths."""
        if self.budgets is not None:
            return min(first, self.budgets.first), min(second, self.budgets.second)
        # BERT's rule in closed form: the longer text loses one token at a time, the second on ties.
        room = self.room(pair=True)
        kept_second = min(second, max(room // 2, room - first))
        return min(first, room - kept_second), kept_second

    def join(self, first: Sequence[int], second: Sequence[int] | None = None) -> Tokens:
        """Add the special tokens to texts that already fit."""
        if second is None:
            ids, types = self._alone.fill(first)
            return Tokens(ids, types, [len(ids), 0])
        first_ids, first_types = self._first.fill(first)
        second_ids, second_types = self._second.fill(second)
        return Tokens(first_ids + second_ids, first_types + second_types, [len(first_ids), len(second_ids)])


def encodable(text: str) -> str:
    """Python allows half a UTF-16 pair in a string. Tokenizers and SQLite do not."""
    if not text.isascii() and (found := _SURROGATE.search(text)):
        raise UserError(
            f"The text {text[:40]!r} has a lone surrogate, {found[0]!r}, at character {found.start()}. "
            "It was decoded with the wrong encoding, or cut inside a character."
        )
    return text


def _read_template(probe: Encoding) -> list[_Slot]:
    """Learn where a tokenizer puts its special tokens from what it made of short texts."""
    owners, types = probe.sequence_ids, probe.type_ids
    tokens = list(zip(probe.ids, types, strict=True))
    starts = [owners.index(text) for text in (0, 1) if text in owners]
    return [
        _Slot(
            before=tokens[:start] if text == 0 else [],
            text_type=types[start],
            after=tokens[start + owners.count(text) : next_start],
        )
        for text, (start, next_start) in enumerate(zip(starts, [*starts[1:], len(tokens)], strict=True))
    ]
