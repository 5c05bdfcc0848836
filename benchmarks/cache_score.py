"""A decomposed model's SQuAD score from a passage cache in each number format.

python benchmarks/cache_score.py RUN dev-v1.1.json
"""

import argparse
import json
import tempfile
from pathlib import Path

from torchmetrics.functional.text import squad

import bertlab


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("file", type=Path)
    options = parser.parse_args()
    articles = json.loads(options.file.read_bytes())["data"]
    paragraphs = [paragraph for article in articles for paragraph in article["paragraphs"]]
    asked = [(one, paragraph["context"]) for paragraph in paragraphs for one in paragraph["qas"]]
    truths = [
        {"id": one["id"], "answers": {"text": [answer["text"] for answer in one["answers"]]}}
        for one, _ in asked
    ]

    model, exact = bertlab.load(options.run), None
    for dtype in ("fp32", "fp16", "int8"):
        with tempfile.TemporaryDirectory(dir=".") as cache:
            model.index([paragraph["context"] for paragraph in paragraphs], cache, dtype)
            answers = [one["prediction"] for one in model.predict((q["question"], text) for q, text in asked)]
            size = sum(file.stat().st_size for file in Path(cache).iterdir()) / len(paragraphs)
        exact = exact or answers
        scores = squad(
            [{"id": one["id"], "prediction_text": text} for one, text in zip(truths, answers, strict=True)],
            truths,
        )
        print(
            f"{dtype}: EM {scores['exact_match']:.2f}, F1 {scores['f1']:.2f}; {size:,.0f} bytes a passage; "
            f"{sum(map(str.__ne__, answers, exact))} of {len(answers)} answers differ from fp32's",
            flush=True,
        )


if __name__ == "__main__":
    main()
