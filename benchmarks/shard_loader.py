"""Rows per second that one core reads, shuffles, masks and packs.

python benchmarks/shard_loader.py [--rows 100000] [--batch 256] [--shards FOLDER]

Without --shards it generates full rows of 128 tokens, in bertlab's chunks and in the older tools'.
"""

import argparse
import os
import tempfile
import time
from itertools import islice
from pathlib import Path

import h5py
import numpy as np
from transformers import AutoTokenizer

from bertlab.data.corpus import shards
from bertlab.data.corpus.dataset import Corpus, Masking, Vocabulary, open_corpus
from bertlab.data.sampler import Batching, MicroBatcher, Updates
from bertlab.tasks.mlm.task import CorpusStream

LENGTH, PREDICTIONS = 128, 20


def generate(rows: int, vocabulary: Vocabulary) -> shards.Columns:
    random = np.random.default_rng(0)
    words = vocabulary.ordinary_ids[~vocabulary.is_unused[vocabulary.ordinary_ids]]
    frequencies = 1 / np.arange(1, len(words) + 1)  # Zipf's law makes the rows compress about as text does.
    ids = random.choice(random.permutation(words), (rows, LENGTH), p=frequencies / frequencies.sum())
    ids[:, 0], ids[:, -1] = vocabulary.cls_id, vocabulary.sep_id
    positions = 1 + 6 * np.arange(PREDICTIONS) + random.integers(6, size=(rows, PREDICTIONS))
    targets = np.take_along_axis(ids, positions, axis=1)
    np.put_along_axis(ids, positions, vocabulary.mask_id, axis=1)
    return shards.text_columns(ids.ravel(), np.tile([LENGTH, 0], (rows, 1)), LENGTH) | {
        "masked_lm_positions": positions.astype(np.int32),
        "masked_lm_ids": targets.astype(np.int32),
    }


def rows_per_second(corpus: Corpus, masking: Masking, batch: int) -> float:
    """One epoch of the updates that training's loader asks for."""
    rows = CorpusStream(corpus, masking, with_pairs=False, limit=None)
    updates, batching = Updates(rows, 0, MicroBatcher(0, 1, batch)), Batching(rows, 0, batch)
    start = time.process_time()
    for stretch in islice(batching, batching.updates_per_epoch):
        updates[stretch]
    return len(corpus) / (time.process_time() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--shards")
    parser.add_argument("--tokenizer", default="google-bert/bert-base-uncased")
    options = parser.parse_args()
    vocabulary = Vocabulary.of(AutoTokenizer.from_pretrained(options.tokenizer))

    with tempfile.TemporaryDirectory() as folder:
        os.environ["BERTLAB_CACHE"] = folder
        locations = [options.shards] if options.shards else [f"{folder}/bertlab.hdf5", f"{folder}/older.hdf5"]
        if not options.shards:
            columns = generate(options.rows, vocabulary)
            shards.write_shard(Path(locations[0]), [columns], {})
            with h5py.File(locations[1], "w") as file:
                for name, values in columns.items():
                    file.create_dataset(name, data=values, compression="gzip")
        for location in locations:
            for masking in (Masking("stored"), Masking("token"), Masking("word"), Masking("span")):
                corpus = open_corpus(location, "train", vocabulary)  # With nothing decoded yet.
                if corpus.has_stored_masks or masking.mode != "stored":
                    rate = rows_per_second(corpus, masking, options.batch)
                    print(f"{Path(location).stem:<12}{masking.mode:<8}{rate:9,.0f} rows per CPU second")


if __name__ == "__main__":
    main()
