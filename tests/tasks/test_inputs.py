"""From examples to model inputs."""

import random

import numpy as np
import pytest

from bertlab.data.holdout import grouped, stratified
from bertlab.data.tokenizer import Budgets, InputEncoder
from bertlab.errors import UserError
from bertlab.tasks import Choice, Classification, Span
from tests import tiny


@pytest.mark.parametrize("make_tokenizer", [tiny.wordpiece, tiny.byte_level])
def test_inputs_equal_the_tokenizers_own(make_tokenizer):
    tokenizer, rng = make_tokenizer(), random.Random(0)
    tokenizer.backend_tokenizer.enable_truncation(3)  # As some tokenizer files have it.
    encoder = InputEncoder(tokenizer, 128)
    for count in [1, 2] * 10:
        texts = [tiny.sentence(rng) + " Café 😀" for _ in range(count)]
        expected = tokenizer(*texts, return_token_type_ids=True)
        tokens = encoder.join(*encoder.tokenize(texts))
        assert (tokens.input_ids, tokens.type_ids) == (expected["input_ids"], expected["token_type_ids"])


@pytest.mark.parametrize("max_length", [9, 10])
def test_the_longer_text_loses_tokens_and_the_second_on_ties(max_length):
    encoder = InputEncoder(tiny.wordpiece(), max_length)
    for lengths in np.ndindex(12, 12):
        kept = list(lengths)
        while sum(kept) > max_length - 3:
            kept[kept[1] >= kept[0]] -= 1
        assert encoder.fit(*lengths) == tuple(kept)


def segments(encoded, tokenizer):
    pieces = [np.split(row["input_ids"], np.cumsum(row["segment_lengths"])[:-1]) for row in encoded.rows]
    return [tokenizer.decode(piece, skip_special_tokens=True) for row in pieces for piece in row]


@pytest.mark.parametrize("budgets", [None, Budgets(9, 8)])
@pytest.mark.parametrize("question", ["the _ runs", "what " * 30])
def test_options_are_whole_and_share_one_cut_of_the_article(budgets, question):
    tokenizer, task = tiny.wordpiece(), Choice(name="race")
    options = ["cat", "red dog near the house", "blue bird"]
    example = task.example_from({"context": "river hill " * 40, "question": question, "options": options}, 0)
    (encoded,) = task.encode([example], InputEncoder(tokenizer, 20, budgets))
    texts = segments(encoded, tokenizer)
    assert len(set(texts[::2])) == 1
    assert all(option in ending for option, ending in zip(options, texts[1::2], strict=True))
    assert texts[1] == "the cat runs" or "_" not in question
    assert np.reshape(encoded.rows[0]["segment_lengths"], (-1, 2)).sum(1).max() <= 20
    assert encoded.truncated


def test_an_option_that_cannot_fit_is_named():
    task = Choice(name="race")
    example = task.example_from({"context": "hill", "question": "what", "options": ["cat", "dog " * 30]}, 7)
    with pytest.raises(UserError, match=r"input 7: an option has 30 tokens"):
        task.encode([example], InputEncoder(tiny.wordpiece(), 20))


@pytest.mark.parametrize("task", [Span(name="qa", doc_stride=5), Classification(name="c", labels=["a", "b"])])
def test_the_cached_side_never_depends_on_the_other(task):
    tokenizer, passage = tiny.wordpiece(), tiny.sentence(random.Random(5), 200)
    encoder = InputEncoder(tokenizer, 24, Budgets(6, 15))
    encoded = task.encode(
        [task.example_from((question, passage), 0) for question in ("what", "where " * 20)], encoder
    )
    cached = [tokenizer.decode(part) for part in task.cached_parts(encoder.tokenize([passage])[0], encoder)]
    assert [segments(example, tokenizer)[1::2] for example in encoded] == [cached, cached]


@pytest.mark.parametrize("seed", range(20))
def test_held_out_examples_keep_class_shares_and_whole_passages(seed):
    rng = np.random.default_rng(seed)
    classes = np.append(rng.choice(4, size=300, p=[0.6, 0.25, 0.1, 0.05]), 4)
    chosen = stratified(classes, 60, rng)
    assert chosen.sum() == 60
    assert np.abs(np.bincount(classes[chosen], minlength=5) - np.bincount(classes) * 0.2).max() <= 1.5
    assert set(classes[~chosen]) == set(classes)
    groups = rng.integers(0, 40, size=300)
    chosen = grouped(groups, 60, rng)
    assert not set(groups[chosen]) & set(groups[~chosen])
    assert 60 <= chosen.sum() < 60 + np.bincount(groups).max()
