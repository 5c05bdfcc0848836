"""What building and masking rows needs to know of a tokenizer."""

import hashlib
import json
import re
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from tokenizers import Tokenizer

from bertlab.errors import UserError

_SPACE_MARKS = ("Ġ", "▁")  # How byte-level BPE and SentencePiece spell a space.
_PUNCTUATION = re.compile(r"[!-/:-@\[-`{-~]")
_UNUSED = re.compile(r"\[unused\d+\]")


@dataclass(frozen=True, eq=False)
class Vocabulary:
    name: str
    size: int
    fingerprint: str  # Of the tokens and their ids alone, wherever they were loaded from.
    cls_id: int
    sep_id: int
    mask_id: int
    unknown_id: int | None
    takes_pairs: bool  # Whether a pair is `[CLS] A [SEP] B [SEP]` with type ids 0 and 1.
    ordinary_ids: np.ndarray  # All but the special tokens.
    opens_word: np.ndarray  # bool [size]
    closes_word: np.ndarray  # bool [size]: whatever follows opens a word.
    is_unused: np.ndarray  # bool [size]: placeholders that no text is tokenized to.

    @classmethod
    def of(cls, tokenizer: Any) -> Self:
        """From a transformers tokenizer."""
        name = tokenizer.name_or_path or type(tokenizer).__name__
        for role in ("cls", "sep", "mask"):
            if getattr(tokenizer, f"{role}_token_id") is None:
                raise UserError(f"The tokenizer {name} has no {role} token. Use a BERT or RoBERTa tokenizer.")
        ids = tokenizer.get_vocab()
        tokens = [""] * (max(ids.values()) + 1)
        for token, number in sorted(ids.items()):
            tokens[number] = token
        is_special = np.isin(np.arange(len(tokens)), tokenizer.all_special_ids)
        if prefix := getattr(tokenizer.backend_tokenizer.model, "continuing_subword_prefix", None):
            opens = [not token.startswith(prefix) for token in tokens]
            closes = [False] * len(tokens)
        else:
            # These vocabularies mark spaces only. Punctuation parts words too, as it does under WordPiece.
            opens = [token.startswith(_SPACE_MARKS) or bool(_PUNCTUATION.match(token)) for token in tokens]
            closes = [bool(_PUNCTUATION.match(token[-1:])) for token in tokens]
        pair = tokenizer.backend_tokenizer.encode("a", "a")
        return cls(
            name=name,
            size=len(tokens),
            fingerprint=hashlib.sha256(json.dumps(tokens).encode()).hexdigest(),
            cls_id=tokenizer.cls_token_id,
            sep_id=tokenizer.sep_token_id,
            mask_id=tokenizer.mask_token_id,
            unknown_id=tokenizer.unk_token_id,
            takes_pairs=pair.ids.count(tokenizer.sep_token_id) == 2 and 1 in pair.type_ids,
            ordinary_ids=np.flatnonzero(~is_special),
            opens_word=np.array(opens) | is_special,
            closes_word=np.array(closes) | is_special,
            is_unused=np.array([bool(_UNUSED.fullmatch(token)) for token in tokens]),
        )

    def word_starts(self, ids: np.ndarray) -> np.ndarray:
        """Which of these consecutive tokens begin a word."""
        starts = self.opens_word[ids]
        starts[1:] |= self.closes_word[ids[:-1]]
        starts[:1] = True
        return starts


def plain_tokenizer(definition: str) -> Tokenizer:
    """A tokenizer that cuts and pads nothing, and to which a `[SEP]` in the text is only text."""
    tokenizer = Tokenizer.from_str(definition)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = True
    return tokenizer
