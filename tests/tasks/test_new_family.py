"""A family that gives only what `TextTask` demands works in the layers above it."""

from statistics import fmean

import pyarrow as pa
import pytest

import bertlab
from bertlab.data.features import Encoded
from bertlab.data.texts import read_texts
from bertlab.reports.comparison import Comparison
from bertlab.tasks import Head, TextTask
from bertlab.tasks.base import with_outputs
from bertlab.training.criterion import Objective, Scores
from tests import tiny
from tests.running import run

YAML = f"""# @package _global_
task: {{_target_: {__name__}.Grade, name: grade}}
epochs: 1
batch_size: 5
"""


class Grade(TextTask):
    """The whole part of a score from 0 to 5."""

    head_kind = "sequence"
    row_columns = {"target": pa.int32()}

    @property
    def objective(self):
        return Objective("closeness", beside=["hit"])

    @property
    def head(self):
        return Head(self.head_kind, self.name, list("012345"))

    def read(self, reader):
        return ((one.id, one.text, int(one.label)) for one in read_texts(reader, None, pairs=True))

    def example_from(self, given, number):
        return number, given, 0

    def encode(self, examples, encoder):
        texts = encoder.tokenize([text for _, text, _ in examples])
        return [
            Encoded({"id": own, "label": grade}, [encoder.join(tokens)._asdict() | {"target": grade}], False)
            for (own, _, grade), tokens in zip(examples, texts, strict=True)
        ]

    def decode(self, example, outputs):
        return {"id": example.record["id"], "prediction": int(outputs[0].argmax())}

    def score(self, rows, outputs, split):
        lines = [self.decode(one, logits) | one.record for one, logits in with_outputs(rows, outputs)]
        for line in lines:
            miss = abs(line["prediction"] - line["label"])
            line |= {"closeness": 1 - miss / 5, "hit": float(miss == 0)}
        return Scores(lines, {name: fmean(line[name] for line in lines) for name in ("closeness", "hit")})


@pytest.mark.slow
def test_one_module_and_one_yaml_file_train_predict_and_compare(own_task, save, tmp_path):
    save("conf/task/grade.yaml", YAML)
    _, *data = own_task("regress")
    first, _ = (
        run("train", f"runs/{lr}", "--config-dir=conf", "task=grade", *data, f"lr={lr}")
        for lr in (1e-3, 1e-2)
    )
    texts = [row["text"] for row in tiny.examples("regress", 7, seed=1)]
    predicted = [line["prediction"] for line in bertlab.load(first.path).predict(texts)]
    assert predicted == [line["prediction"] for line in tiny.read_lines(first.predictions_file("dev"))]

    comparison = Comparison.of([tmp_path / "runs"])
    assert {"dev/closeness", "dev/hit"} <= set(comparison.tables[0].header)
    best, other = comparison.rankings[0].rows
    assert other.lead.size == pytest.approx(best.runs[0].score - other.runs[0].score)
