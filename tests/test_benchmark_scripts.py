"""A benchmark that reaches past the public interface breaks when the inside moves. No speed is judged."""

import json
import random
import re

import pytest

from tests import tiny
from tests.running import ROOT, finish, start


@pytest.mark.slow
def test_cached_answering_runs_to_its_report(tmp_path):
    rng = random.Random(0)
    paragraphs = [{"context": tiny.sentence(rng, 60), "qas": [{"question": "what sings"}]} for _ in range(4)]
    (questions := tmp_path / "dev.json").write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}))
    model = tiny.save_model(tmp_path / "model", max_position_embeddings=320)
    script = ROOT / "benchmarks/cached_answering.py"
    status, output = finish(start(script, questions, "--model", model, "--sep-layers", "2", "--rounds", "1"))
    assert status == 0, output
    assert float(re.search(r"differ by at most (\S+);", output)[1]) < 1e-5
    assert float(re.search(r"([\d.]+)x in FLOPs", output)[1]) > 1
