"""The server's ways to tokenize: within a limit, and keeping the end of a text that is too long."""

from collections.abc import Sequence

from tokenizers import Encoding

from bertlab.data.tokenizer import InputEncoder, Tokens
from bertlab.errors import UserError
from bertlab.serving.refusal import Refusal

_CHARACTERS_AT_A_TIME = 16_000


class CappedEncoder(InputEncoder):
    """It refuses a text of more than `max_tokens`, but only if the task asks for all of it."""

    def __init__(self, plain: InputEncoder, max_tokens: int) -> None:
        vars(self).update(vars(plain))
        self._plain, self._max_tokens = plain, max_tokens

    def tokenize(self, texts: Sequence[str]) -> list[list[int]]:
        return self._plain.tokenize(self._checked(texts))

    def tokenize_starts(self, texts: Sequence[str], most: int | None = None) -> list[list[int]]:
        return self._plain.tokenize_starts(self._checked(texts) if most else texts, most)

    def encodings(self, texts: Sequence[str]) -> list[Encoding]:
        return self._plain.encodings(self._checked(texts))

    def _checked(self, texts: Sequence[str]) -> Sequence[str]:
        """In parts, since tokenizing a text takes over a hundred times its size in memory."""
        for text in (text for text in texts if len(text) > self._max_tokens):
            count = 0
            for start in range(0, len(text), _CHARACTERS_AT_A_TIME):
                count += len(self._plain.tokenize([text[start : start + _CHARACTERS_AT_A_TIME]])[0])
                if count > self._max_tokens:
                    raise Refusal(
                        413, f"The text {text[:40]!r} is over max_tokens={self._max_tokens}. Split it."
                    )
        return texts


class LeftCuttingEncoder(CappedEncoder):
    """A task keeps the start of each text. So it gets the tokens backwards, and `join` turns them again."""

    def tokenize(self, texts: Sequence[str]) -> list[list[int]]:
        return [ids[::-1] for ids in super().tokenize(texts)]

    def tokenize_starts(self, texts: Sequence[str], most: int | None = None) -> list[list[int]]:
        return self.tokenize(texts)

    def encodings(self, texts: Sequence[str]) -> list[Encoding]:
        raise UserError("This model reads the whole text. Leave out truncation_direction.")

    def join(self, first: Sequence[int], second: Sequence[int] | None = None) -> Tokens:
        return super().join(first[::-1], None if second is None else second[::-1])
