"""Tagging against stock transformers: the Trainer's F1 on WNUT-17, and the pipeline's speed on raw texts.

python benchmarks/tagging.py score wnut17train.conll emerging.dev.conll
python benchmarks/tagging.py speed emerging.dev.conll --model dslim/bert-base-NER
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import transformers
from contest import Figures, hold_contest
from peer import WNUT17_TAGS, Job, tagged_sentences, wnut17_rows
from seqeval.metrics import f1_score

import bertlab
from bertlab.training.runtime.process import tune_for_work

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
BATCH_SIZE = 32


def trainers_f1(train: str, dev: str, seed: int, precision: str) -> float:
    """With the settings of `bertlab train task=wnut17 model=minilm select=last`."""
    transformers.set_seed(seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    job = Job("wnut17", train, MINILM, "dynamic", 256, BATCH_SIZE, "train", 0, 0, "cpu", "32", False)
    with tempfile.TemporaryDirectory() as folder:
        trainer = transformers.Trainer(
            transformers.AutoModelForTokenClassification.from_pretrained(MINILM, num_labels=len(WNUT17_TAGS)),
            transformers.TrainingArguments(
                folder,
                per_device_train_batch_size=BATCH_SIZE,
                num_train_epochs=5,
                learning_rate=1e-4,
                warmup_steps=0.1,
                weight_decay=0.01,
                seed=seed,
                bf16=precision == "bf16",
                use_cpu=True,
                save_strategy="no",
                report_to="none",
            ),
            transformers.DataCollatorForTokenClassification(tokenizer),
            wnut17_rows(job, tokenizer),
        )
        trainer.train()
        logits, labels, _ = trainer.predict(wnut17_rows(job._replace(file=dev), tokenizer))
    tags = np.array(WNUT17_TAGS)
    true, predicted = (
        [tags[row[kept]].tolist() for row, kept in zip(rows, labels >= 0, strict=True)]
        for rows in (labels, logits.argmax(2))
    )
    return f1_score(true, predicted)


def compare_speed(file: str, model: str, count: int, rounds: int) -> None:
    """In one process, so memory is not compared. The pipeline gets its texts sorted by length."""
    tune_for_work()
    texts = sorted((" ".join(words) for words, _ in tagged_sentences(file)[:count]), key=len)
    pipeline = transformers.pipeline("ner", model, aggregation_strategy="first", device="cpu")
    taggers = {
        "bertlab": bertlab.load(model, device="cpu", batch_size=BATCH_SIZE).predict,
        "pipeline, batched and sorted": partial(pipeline, batch_size=BATCH_SIZE),
    }
    own, theirs = (tag(texts) for tag in taggers.values())
    same = sum(
        [(one["type"], one["start"], one["end"]) for one in line["prediction"]]
        == [(one["entity_group"], one["start"], one["end"]) for one in entities]
        for line, entities in zip(own, theirs, strict=True)
    )
    print(f"{same} of {len(texts)} texts get the same entities.")

    def timed(tag: Callable[[list[str]], Any]) -> Figures:
        started = time.perf_counter()
        tag(texts)
        return Figures(len(texts) / (time.perf_counter() - started), float("nan"))

    hold_contest({name: partial(timed, tag) for name, tag in taggers.items()}, rounds, "texts")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    score, speed = commands.add_parser("score"), commands.add_parser("speed")
    score.add_argument("train")
    score.add_argument("dev")
    score.add_argument("--seed", type=int, default=42)
    score.add_argument("--precision", choices=["32", "bf16"], default="32")
    speed.add_argument("file")
    speed.add_argument("--model", required=True, help="a tagger's folder or Hub id")
    speed.add_argument("--count", type=int, default=1000)
    speed.add_argument("--rounds", type=int, default=3)
    options = vars(parser.parse_args())
    if options.pop("command") == "score":
        print(f"The Trainer's F1 is {100 * trainers_f1(**options):.2f}.")
    else:
        compare_speed(**options)


if __name__ == "__main__":
    main()
