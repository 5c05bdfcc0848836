"""The other side of the benchmarks: stock transformers with its Trainer, as its example scripts use it.

Takes a `Job` as JSON, and prints its `Figures`. Tokenizing is left out of the time.
"""

import csv
import json
import re
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, NamedTuple

import h5py
import numpy as np
import torch
import transformers
from transformers.trainer_pt_utils import LengthGroupedSampler
from turns import wait_for_turn

from bertlab.training.runtime.memory import peak_memory_mb

Rows = list[dict[str, Any]]

EMOTIONS = 28
_WNUT17_TYPES = ["corporation", "creative-work", "group", "location", "person", "product"]
WNUT17_TAGS = ["O", *(f"{prefix}-{name}" for name in _WNUT17_TYPES for prefix in "BI")]


class Job(NamedTuple):
    data: Literal["mrpc", "squad", "mlm", "wnut17", "goemotions"]
    file: str
    model: str
    padding: Literal["fixed", "dynamic", "grouped"]
    length: int
    batch_size: int
    mode: Literal["train", "eval"]
    steps: int
    warmup_steps: int
    accelerator: Literal["cpu", "cuda"]
    precision: Literal["32", "16", "bf16"]
    compile: bool
    takes_turn: bool = False  # Whether to wait after the warm-up, as `turns.py` asks.
    lora: int | None = None  # The rank.


def mrpc_rows(job: Job, tokenizer: Any) -> Rows:
    with Path(job.file).open(encoding="utf-8-sig", newline="") as file:
        _, *lines = csv.reader(file, delimiter="\t", quoting=csv.QUOTE_NONE)
    return [
        {**tokenizer(first, second, truncation=True, max_length=job.length), "labels": int(label)}
        for label, _, _, first, second in lines
    ]


def squad_rows(job: Job, tokenizer: Any) -> Rows:
    """One row for each window. Where the answer lies does not change what an update costs."""
    articles = json.loads(Path(job.file).read_bytes())["data"]
    paragraphs = [paragraph for article in articles for paragraph in article["paragraphs"]]
    pairs = [(one["question"], paragraph["context"]) for paragraph in paragraphs for one in paragraph["qas"]]
    windows = tokenizer(
        *map(list, zip(*pairs, strict=True)),
        truncation="only_second",
        max_length=job.length,
        stride=128,
        return_overflowing_tokens=True,
    )
    targets = {"start_positions": 1, "end_positions": 2} if job.mode == "train" else {}
    return [
        {name: windows[name][row] for name in tokenizer.model_input_names} | targets
        for row in range(len(windows["input_ids"]))
    ]


def mlm_rows(job: Job, _: Any) -> Rows:
    """A shard's rows with their masks undone, for the collator to mask anew."""
    with h5py.File(job.file) as file:
        ids, positions, lengths = (
            file["input_ids"][:],
            file["masked_lm_positions"][:],
            file["input_mask"][:].sum(1),
        )
        originals = np.where(positions > 0, file["masked_lm_ids"][:], ids[:, :1])
    np.put_along_axis(ids, positions, originals, axis=1)
    return [{"input_ids": row[:length].tolist()} for row, length in zip(ids, lengths, strict=True)]


def tagged_sentences(file: str) -> list[tuple[list[str], list[str]]]:
    blocks = re.split(r"\n\s*\n", Path(file).read_text(encoding="utf-8").strip())
    lines = ([line.split("\t") for line in block.split("\n")] for block in blocks)
    return [([word for word, _ in pairs], [tag for _, tag in pairs]) for pairs in lines]


def wnut17_rows(job: Job, tokenizer: Any) -> Rows:
    """Each word's first piece has its tag."""
    rows = []
    for words, tags in tagged_sentences(job.file):
        pieces = tokenizer(words, is_split_into_words=True, truncation=True, max_length=job.length)
        owners = pairwise([None, *pieces.word_ids()])
        labels = [-100 if own in (None, before) else WNUT17_TAGS.index(tags[own]) for before, own in owners]
        rows.append({**pieces, "labels": labels})
    return rows


def goemotions_rows(job: Job, tokenizer: Any) -> Rows:
    with Path(job.file).open(encoding="utf-8", newline="") as file:
        lines = list(csv.reader(file, delimiter="\t"))
    return [
        {
            **tokenizer(text, truncation=True, max_length=job.length),
            "labels": [float(str(number) in labels.split(",")) for number in range(EMOTIONS)],
        }
        for text, labels, _ in lines
    ]


def typical_batches(job: Job, rows: Rows) -> list[int]:
    """Batches of an epoch to warm up with, then `job.steps` that are evenly spread over its padded lengths.

    A few batches so stand for the epoch. Its first ones would not: length grouping puts the longest first.
    The warm-up ends with the epoch's longest batch, which sets the peak memory.
    """
    lengths = np.array([len(row["input_ids"]) for row in rows])
    torch.manual_seed(0)
    grouped = LengthGroupedSampler(job.batch_size, lengths=lengths.tolist())
    order = np.array(list(grouped)) if job.padding == "grouped" else torch.randperm(len(rows)).numpy()
    batches = order[: len(order) - len(order) % job.batch_size].reshape(-1, job.batch_size)
    by_length = batches[np.argsort(lengths[batches].max(1))]
    warmup = by_length[np.linspace(0, len(batches) - 1, job.warmup_steps).astype(int)]
    timed = by_length[((np.arange(job.steps) + 0.5) / job.steps * len(batches)).astype(int)]
    return np.concatenate([warmup, timed]).ravel().tolist()


def with_lora(model: Any, rank: int) -> Any:
    """On bertlab's default targets, and with the head trained."""
    import peft

    linear = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    targets = [name for name in linear if ".layer" in name]
    head = [name for name in linear if name not in targets]
    return peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules=targets, modules_to_save=head))


class Clock(transformers.TrainerCallback):
    """It waits for a GPU only at both ends, so that the host may run ahead as in a real run."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self.begun = self.warm = self.started = self.ended = 0.0

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.begun = self._now()

    def on_step_end(self, _arguments: Any, state: Any, *_: Any, **__: Any) -> None:
        if state.global_step == self._job.warmup_steps:
            self.warm = self._now()
            if self._job.takes_turn:
                wait_for_turn()
            self.started = self._now()
        elif state.global_step == self._job.warmup_steps + self._job.steps:
            self.ended = self._now()

    def _now(self) -> float:
        if self._job.accelerator == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()


def measure(job: Job, folder: str) -> tuple[float, float]:
    """Examples a second, and the seconds that the warm-up took beyond that rate."""
    read, model_class = {
        "mrpc": (mrpc_rows, transformers.AutoModelForSequenceClassification),
        "squad": (squad_rows, transformers.AutoModelForQuestionAnswering),
        "mlm": (mlm_rows, transformers.AutoModelForMaskedLM),
        "wnut17": (wnut17_rows, transformers.AutoModelForTokenClassification),
        "goemotions": (goemotions_rows, transformers.AutoModelForSequenceClassification),
    }[job.data]
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.model)
    rows, clock = read(job, tokenizer), Clock(job)
    padding = {"padding": "max_length", "max_length": job.length} if job.padding == "fixed" else {}
    outputs = {"wnut17": len(WNUT17_TAGS), "goemotions": EMOTIONS}.get(job.data, 2)
    model = model_class.from_pretrained(job.model, num_labels=outputs, ignore_mismatched_sizes=True)
    pad = (
        transformers.DataCollatorForTokenClassification
        if job.data == "wnut17"
        else transformers.DataCollatorWithPadding
    )
    trainer = transformers.Trainer(
        with_lora(model, job.lora) if job.lora else model,
        transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=job.batch_size,
            per_device_eval_batch_size=job.batch_size,
            num_train_epochs=1,
            learning_rate=2e-5,
            weight_decay=0.01,
            train_sampling_strategy="sequential",
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            use_cpu=job.accelerator == "cpu",
            fp16=job.precision == "16",
            bf16=job.precision == "bf16",
            torch_compile=job.compile,
        ),
        transformers.DataCollatorForLanguageModeling(tokenizer)
        if job.data == "mlm"
        else pad(tokenizer, **padding),
        [rows[index] for index in typical_batches(job, rows)],
        callbacks=[clock],
    )
    if job.mode == "train":
        trainer.train()
        step = (clock.ended - clock.started) / job.steps
        return job.batch_size / step, max(0.0, clock.warm - clock.begun - job.warmup_steps * step)
    count = job.steps * job.batch_size
    # From all over the file, as bertlab's are.
    rows = [rows[number * len(rows) // count] for number in range(count)]
    trainer.predict(rows[: job.warmup_steps * job.batch_size])
    started = time.perf_counter()
    trainer.predict(rows)
    return count / (time.perf_counter() - started), 0.0


if __name__ == "__main__":
    given = Job(**json.loads(sys.argv[1]))
    torch.backends.cuda.enable_cudnn_sdp(given.padding == "fixed")  # It plans each new shape at length.
    with tempfile.TemporaryDirectory() as scratch:
        rate, startup = measure(given, scratch)
    print(json.dumps([rate, peak_memory_mb(torch.device(given.accelerator)), 0.0, startup]))
