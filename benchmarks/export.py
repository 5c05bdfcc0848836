"""An int8 export against stock int8 in ONNX Runtime and OpenVINO, and against the usual tool in 32 bits.

python benchmarks/export.py {classify,rerank,embed,tag} DATA [--folder int8] [--only-prepare]

It needs openvino and nncf. Times are from texts to outputs, and the contestants take turns in each round.
The peers get their inputs sorted by length, and whichever settings were fastest in a trial. Nothing is
calibrated or gated on the rows that are scored.
"""

import argparse
import csv
import json
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean, median
from typing import Any, ClassVar

import numpy as np
import transformers
from export_peers import Engine, onnxruntime_engines, openvino_engines, write_peers
from peer import tagged_sentences
from scipy.stats import spearmanr
from sentence_transformers import CrossEncoder, SentenceTransformer

import bertlab
from bertlab.cli import main as command
from bertlab.inference.cache.shortlist import PassageList

Contestant = Callable[[Sequence[Any]], Sequence[Any]]  # From inputs to answers, in one form for all.

ROUNDS = 3


def table(file: Path) -> list[dict[str, str]]:
    with file.open(encoding="utf-8") as lines:
        return list(csv.DictReader(lines, delimiter="\t", quoting=csv.QUOTE_NONE))


class Work:
    model: ClassVar[str]
    auto_class: ClassVar[Any] = transformers.AutoModelForSequenceClassification
    max_length: ClassVar[int] = 512
    in_parts: ClassVar[bool] = True  # Whether a round takes a third of the inputs, or all.

    inputs: list[Any]
    calibration: list[Any]  # For NNCF, from the first of the `records`.
    records: list[dict[str, Any]]  # bertlab's data.train.
    exact: Sequence[Any]  # The usual tool's answers.

    def ours(self, checkpoint: str) -> Contestant:
        raise NotImplementedError

    def usual(self) -> Contestant:
        raise NotImplementedError

    def answer(self, output: np.ndarray, encoding: Any) -> Any:
        """From a peer's output for one input."""
        raise NotImplementedError

    def score(self, answers: Sequence[Any]) -> float:
        raise NotImplementedError


class Classify(Work):
    """Accuracy on SST-2's dev set. Most of its training rows are fragments, so the longer ones calibrate."""

    model = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    labels, in_parts = ("NEGATIVE", "POSITIVE"), False

    def __init__(self, data: Path) -> None:
        dev, train = (table(data / f"glue/SST-2/{split}.tsv") for split in ("dev", "train"))
        self.inputs, self.truth = (
            [row["sentence"] for row in dev],
            [self.labels[int(row["label"])] for row in dev],
        )
        long = [row for row in train if len(row["sentence"]) > 60][:800]
        self.records = [{"text": row["sentence"], "label": self.labels[int(row["label"])]} for row in long]
        self.calibration = [row["sentence"] for row in long[:300]]

    def ours(self, checkpoint: str) -> Contestant:
        model = bertlab.load(checkpoint)
        return lambda texts: [one["prediction"] for one in model.predict(texts)]

    def usual(self) -> Contestant:
        pipeline = transformers.pipeline("text-classification", self.model, device="cpu", batch_size=32)
        return by_length(lambda texts: [one["label"] for one in pipeline(texts)])

    def answer(self, output: np.ndarray, encoding: Any) -> str:
        return self.labels[output.argmax()]

    def score(self, answers: Sequence[str]) -> float:
        return float(np.mean(np.equal(answers, self.truth)))


class Rerank(Work):
    """One of SciFact's claims in each round, with BM25's 100 abstracts. So few have no nDCG worth the name.

    The score is the share of the 32-bit model's top ten that is found.
    """

    model = "cross-encoder/ms-marco-MiniLM-L6-v2"

    def __init__(self, data: Path) -> None:
        folder, relevant = data / "ranking/scifact", defaultdict(dict)
        claims, corpus = (
            {one["_id"]: f"{one.get('title', '')} {one['text']}".strip() for one in map(json.loads, lines)}
            for lines in (
                (folder / f"{name}.jsonl").read_bytes().splitlines() for name in ("queries", "corpus")
            )
        )
        for row in table(folder / "qrels/train.tsv"):
            relevant[claims[row["query-id"]]][corpus[row["corpus-id"]]] = 1
        passages, chosen = PassageList(corpus.items()), list(relevant)[::6]
        self.inputs = [
            (claim, text) for claim in chosen[:ROUNDS] for _, text, *_ in passages.best(claim, 100)
        ]
        lists = {claim: [text for _, text, *_ in passages.best(claim, 6)] for claim in chosen[ROUNDS:]}
        self.records = [
            {"query": claim, "passages": texts, "labels": [int(text in relevant[claim]) for text in texts]}
            for claim, texts in lists.items()
        ]
        self.calibration = [(claim, texts[0]) for claim, texts in lists.items()][:48]

    def ours(self, checkpoint: str) -> Contestant:
        model = bertlab.load(checkpoint)
        return lambda pairs: [one["prediction"] for one in model.predict(pairs)]

    def usual(self) -> Contestant:
        return partial(CrossEncoder(self.model, device="cpu").predict, show_progress_bar=False)

    def answer(self, output: np.ndarray, encoding: Any) -> float:
        return output[0]

    def score(self, answers: Sequence[float]) -> float:
        tops = (np.argsort(np.reshape(one, (ROUNDS, -1)))[:, -10:] for one in (answers, self.exact))
        return fmean(np.isin(own, exact).mean() for own, exact in zip(*tops, strict=True))


class Embed(Work):
    """Spearman's correlation on STS-B's dev set."""

    model, auto_class, max_length = "sentence-transformers/all-MiniLM-L6-v2", transformers.AutoModel, 256

    def __init__(self, data: Path) -> None:
        dev, train = (table(data / f"glue/STS-B/{split}.tsv") for split in ("dev", "train"))
        self.inputs = [row[key] for row in dev for key in ("sentence1", "sentence2")]
        self.truth = [float(row["score"]) for row in dev]
        self.records = [{key: row[key] for key in ("sentence1", "sentence2", "score")} for row in train[::5]]
        self.calibration = [row["sentence1"] for row in train[::19]][:300]

    def ours(self, checkpoint: str) -> Contestant:
        return bertlab.Embedder(checkpoint).embed

    def usual(self) -> Contestant:
        return SentenceTransformer(self.model, device="cpu").encode

    def answer(self, output: np.ndarray, encoding: Any) -> np.ndarray:
        total = output[: len(encoding)].sum(0)
        return total / np.linalg.norm(total)

    def score(self, answers: Sequence[np.ndarray]) -> float:
        return spearmanr(np.multiply(answers[::2], answers[1::2]).sum(1), self.truth).statistic


class Tag(Work):
    """F1 of the persons' and places' first words in WNUT-17's dev set. The peers build no entities."""

    model, auto_class = "dslim/bert-base-NER", transformers.AutoModelForTokenClassification
    types: ClassVar = {"person": "PER", "location": "LOC", "corporation": "ORG", "group": "ORG"}

    def __init__(self, data: Path) -> None:
        dev, train = (
            [
                (words, [tag if tag == "O" else tag[:2] + self.types.get(tag[2:], "MISC") for tag in tags])
                for words, tags in tagged_sentences(str(data / f"ner/wnut17/{name}.conll"))
            ]
            for name in ("emerging.dev", "wnut17train")
        )
        self.inputs, self.tags = (
            [" ".join(words) for words, _ in dev],
            transformers.AutoConfig.from_pretrained(self.model).id2label,
        )
        self.truth = [
            [
                (len(" ".join([*words[:place], ""])), tag[2:])
                for place, tag in enumerate(tags)
                if tag[0] == "B"
            ]
            for words, tags in dev
        ]
        self.records = [{"tokens": words, "tags": tags} for words, tags in train[:700]]
        self.calibration = [" ".join(words) for words, _ in train[:150]]

    def ours(self, checkpoint: str) -> Contestant:
        model = bertlab.load(checkpoint)
        return lambda texts: [
            [(one["start"], one["type"]) for one in line["prediction"]] for line in model.predict(texts)
        ]

    def usual(self) -> Contestant:
        pipeline = transformers.pipeline(
            "ner", self.model, aggregation_strategy="first", device="cpu", batch_size=32
        )
        return by_length(
            lambda texts: [[(one["start"], one["entity_group"]) for one in line] for line in pipeline(texts)]
        )

    def answer(self, output: np.ndarray, encoding: Any) -> list[tuple[int, str]]:
        starts, before, words, offsets = [], "O", encoding.word_ids, encoding.offsets
        for place, tag in enumerate(map(self.tags.get, output[: len(words)].argmax(1).tolist())):
            if words[place] not in (None, words[place - 1]):
                if tag != "O" and (tag[0] == "B" or tag[2:] != before[2:]):
                    starts.append((offsets[place][0], tag[2:]))
                before = tag
        return starts

    def score(self, answers: Sequence[Any]) -> float:
        found, true = (
            {(number, *one) for number, line in enumerate(lines) for one in line if one[1] in ("PER", "LOC")}
            for lines in (answers, self.truth)
        )
        return 2 * len(found & true) / (len(found) + len(true))


def by_length(run: Contestant, length: Callable[[Any], int] = len) -> Contestant:
    def in_order(inputs: Sequence[Any]) -> list[Any]:
        order = np.argsort([-length(one) for one in inputs])
        answers = run([inputs[place] for place in order])
        return [answers[place] for place in np.argsort(order)]

    return in_order


class Peer:
    def __init__(self, work: Work) -> None:
        tokenizer = transformers.AutoTokenizer.from_pretrained(work.model)
        self.work, self.tokenizer = work, tokenizer.backend_tokenizer
        self.tokenizer.no_padding()
        self.tokenizer.enable_truncation(work.max_length)
        self.fields = {"input_ids": "ids", "attention_mask": "attention_mask"}
        self.fields |= {} if "distilbert" in work.model else {"token_type_ids": "type_ids"}

    def feed(self, encodings: Sequence[Any]) -> dict[str, np.ndarray]:
        longest = max(map(len, encodings))
        return {
            name: np.array([getattr(one, field) + [0] * (longest - len(one)) for one in encodings])
            for name, field in self.fields.items()
        }

    def run(self, engine: Engine, size: int, inputs: Sequence[Any]) -> Sequence[Any]:
        def answers(encodings: Sequence[Any]) -> list[Any]:
            outputs = engine([self.feed(encodings[at : at + size]) for at in range(0, len(encodings), size)])
            return list(map(self.work.answer, (row for batch in outputs for row in batch), encodings))

        return by_length(answers)(self.tokenizer.encode_batch(list(inputs)))

    def fastest(self, engines: Iterable[tuple[str, Engine]]) -> tuple[str, Contestant, Contestant]:
        """The best settings for many inputs, by name and as a contestant, and the best for one."""
        inputs = self.work.inputs[:100]
        is_long = fmean(map(len, self.tokenizer.encode_batch(inputs))) > 100
        # Neighbours in length, as a batch of the whole has.
        trial = sorted(self.work.inputs, key=lambda one: len(str(one)))[len(self.work.inputs) // 2 :][
            : 8 if is_long else 64
        ]
        many, one = {}, []
        for form, engine in engines:
            one.append(partial(self.run, engine, 1))
            one[-1](trial[:2])
            many |= {
                f"{form}, {size} a batch": partial(self.run, engine, size)
                for size in ((1, 4) if is_long else (8, 32))
            }
        best = min(many, key=lambda name: timed(many[name], trial)[0])
        return best, many[best], min(one, key=lambda run: median(timed(run, [text])[0] for text in trial[:5]))


def timed(contestant: Contestant, inputs: Sequence[Any]) -> tuple[float, Sequence[Any]]:
    started = time.perf_counter()
    answers = contestant(inputs)
    return time.perf_counter() - started, answers


def prepare(work: Work, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "export").exists():
        (train := folder / "train.jsonl").write_text("\n".join(map(json.dumps, work.records)), "utf-8")
        if status := command(
            [
                "export",
                f"checkpoint={work.model}",
                f"out={folder / 'export'}",
                "int8=true",
                f"data.train={train}",
            ]
        ):
            raise SystemExit(status)
    if not (folder / "fused.onnx").exists():
        peer = Peer(work)
        encodings = peer.tokenizer.encode_batch(work.calibration)
        calibration = [peer.feed([one]) for one in encodings]
        write_peers(
            work.auto_class.from_pretrained(work.model), peer.feed(encodings[:3]), calibration, folder
        )


def contest(work: Work, folder: Path) -> None:
    peer, many = Peer(work), {"bertlab": work.ours(str(folder / "export"))}
    one = dict(many)
    for name, engines in (("ONNX Runtime", onnxruntime_engines), ("OpenVINO", openvino_engines)):
        settings, many[name], one[name] = peer.fastest(engines(folder))
        print(f"{name} runs with: {settings}")
    many["32 bits"] = work.usual()
    for run in many.values():
        run(work.inputs[:8])

    seconds, answers, size = defaultdict(list), defaultdict(list), -(-len(work.inputs) // ROUNDS)
    for start in range(0, len(work.inputs), size):
        for name, run in many.items():
            taken, found = timed(run, work.inputs[start : start + size] if work.in_parts else work.inputs)
            seconds[name].append(taken)
            answers[name] += list(found)
    work.exact = answers["32 bits"]
    # In stretches, since OpenVINO's threads spin on for a while, which would slow whoever comes next.
    alone, texts = defaultdict(list), work.inputs[:: len(work.inputs) // 30]
    for stretch in range(ROUNDS):
        for name, run in one.items():
            run(texts[:1])
            alone[name] += [timed(run, [text])[0] for text in texts[stretch::ROUNDS]]
    for name, own in seconds.items():
        leads = np.divide(own, seconds["bertlab"])
        single = f", {1000 * median(alone[name]):.1f} ms for one" if name in one else ""
        print(
            f"{name}: {len(answers[name]) / sum(own):.1f} inputs/s{single}, score "
            f"{100 * work.score(answers[name][: len(work.inputs)]):.2f}, bertlab's lead {median(leads):.2f}x "
            f"({leads.min():.2f} to {leads.max():.2f})"
        )


def main() -> None:
    works = {work.__name__.lower(): work for work in Work.__subclasses__()}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", choices=works)
    parser.add_argument("data", type=Path, help="the folder of the data sets")
    parser.add_argument("--folder", type=Path, default=Path("int8"), help="where the models are kept")
    parser.add_argument("--only-prepare", action="store_true")
    options = parser.parse_args()
    work, folder = works[options.work](options.data), options.folder / options.work
    prepare(work, folder)
    if not options.only_prepare:
        contest(work, folder)


if __name__ == "__main__":
    main()
