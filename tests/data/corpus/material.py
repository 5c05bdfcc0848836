"""Small tokenizers and texts, and plain ways to look at rows."""

import string
from random import Random

import h5py
import numpy as np
from tokenizers import pre_tokenizers
from transformers import BertTokenizer, RobertaTokenizer

WORDS = ["new", "york", "city", "river", "stone", "bread", "walk", "green", "old", "town"]
ENDINGS = ["", "", "s", "er", "ing"]


def wordpiece_tokenizer(extra=(), **options):
    characters = string.ascii_letters + string.digits
    tokens = ["[PAD]", "[CLS]", "[SEP]", "[MASK]", "[UNK]", *extra, *WORDS, "##er", "##ing"]
    tokens += [*characters, *string.punctuation, *(f"##{it}" for it in characters)]
    return BertTokenizer(vocab={token: number for number, token in enumerate(tokens)}, **options)


def byte_pair_tokenizer():
    merges = sorted({(f"Ġ{word[:end]}", word[end]) for word in WORDS for end in range(len(word))})
    tokens = ["<s>", "<pad>", "</s>", "<unk>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokens += [*map("".join, merges), "<mask>"]
    return RobertaTokenizer(vocab={token: number for number, token in enumerate(tokens)}, merges=merges)


def invent_documents(count=60, seed=0):
    """Sentences from one word to several rows long."""
    random = Random(seed)

    def sentence():
        words = (
            random.choice(WORDS) + random.choice(ENDINGS) for _ in range(random.choice([1, 5, 9, 14, 90]))
        )
        return " ".join(words).capitalize() + "."

    return [" ".join(sentence() for _ in range(random.randint(1, 12))) for _ in range(count)]


def datasets(path):
    with h5py.File(path) as file:
        return {name: file[name][:] for name in file}


def load_all(corpus, masking, seed=0, epoch=0):
    return corpus.load(np.arange(len(corpus)), masking, seed, epoch)


def original_ids(batch):
    ids = batch.tokens[0].copy()
    ids[batch.positions] = batch.targets
    return ids


def split_rows(values, batch):
    return [row.tolist() for row in np.split(values, np.cumsum(batch.segment_lengths.sum(axis=1))[:-1])]


def texts(batch):
    """Each row's two texts, unmasked and without special tokens."""
    rows = zip(split_rows(original_ids(batch), batch), batch.segment_lengths[:, 0], strict=True)
    return [(row[1 : first - 1], row[first:-1]) for row, first in rows]
