"""Texts of which only the start is kept."""

import random

import pytest
import transformers

from bertlab.data.tokenizer import InputEncoder
from bertlab.errors import UserError
from bertlab.tasks import Choice, Classification
from tests import tiny


def unigram():
    pieces = [*(f"▁{word}" for word in tiny.WORDS), *"▁abcdefghijklmnopqrstuvwxyz'中文", "xx", "xxx"]
    specials = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    return transformers.XLMRobertaTokenizer(
        vocab=[(piece, -(len(piece) ** 0.5)) for piece in specials + pieces]
    )


def with_added_words():
    tokenizer = tiny.wordpiece()
    tokenizer.add_tokens(["red cat , the dog", "x7y"])
    return tokenizer


PIECES = [
    *("red cat , the dog", "we'll", "[MASK]", "<mask>", "中文", "e\u0301", "😀", ",", "\n", " ", " ", "x7y"),
    *(" " * 300, "x" * 99, "x" * 400, "\u200b" * 200, "é" * 150),
]


@pytest.mark.slow
@pytest.mark.parametrize("make", [tiny.wordpiece, with_added_words, tiny.byte_level, unigram])
def test_the_start_has_the_tokens_of_the_whole_text(make):
    tokenizer, rng = make(), random.Random(0)
    texts = ["".join(rng.choices(PIECES, k=rng.randint(1, 60))) for _ in range(150)]
    # Each of these has the first cut at another place in an added token, which is the last token kept.
    texts += ["a " * 8 + " " * gap + f"{added} dog" * 90 for gap in range(240) for added in PIECES[:4:2]]
    expected = [ids[:9] for ids in tokenizer(texts, add_special_tokens=False).input_ids]
    assert InputEncoder(tokenizer, 8).tokenize_starts(texts) == expected


class Metered:
    """A tokenizer that counts the characters it is given."""

    def __init__(self, tokenizer):
        self.tokenizer, self.characters = tokenizer, 0

    def __getattr__(self, name):
        def encode(texts, **options):
            self.characters += sum(map(len, texts))
            return getattr(self.tokenizer, name)(texts, **options)

        return encode if name.startswith("encode") else getattr(self.tokenizer, name)


@pytest.mark.parametrize("unit", ["the red cat ", "中文", "x", " "])
def test_a_huge_text_costs_what_is_kept(unit):
    tokenizer, huge = tiny.wordpiece(), f"a {unit * 200_000} dog"
    encoder = InputEncoder(tokenizer, 32)
    encoder._tokenizer = metered = Metered(encoder._tokenizer)
    pairs, choice = Classification(name="c", labels=["a", "b"]), Choice(name="c")
    (encoded,) = pairs.encode([pairs.example_from(("what", huge), 0)], encoder)
    given = {"context": huge, "question": "what", "options": ["cat", "dog"]}
    choice.encode([choice.example_from(given, 0)], encoder)

    expected = tokenizer("what", f"a {unit * 200} dog", truncation=True, max_length=32).input_ids
    assert (encoded.rows[0]["input_ids"], encoded.truncated) == (expected, len(expected) == 32)
    assert metered.characters < 5000


@pytest.mark.parametrize("method", ["tokenize", "tokenize_starts", "tokenize_with_offsets"])
@pytest.mark.parametrize("rest", ["", " dog" * 1000])
def test_a_lone_surrogate_is_named(method, rest):
    with pytest.raises(UserError, match=r"lone surrogate, '\\ud83d', at character 4"):
        getattr(InputEncoder(tiny.wordpiece(), 8), method)(["fine", f"cat \ud83d{rest}"])
