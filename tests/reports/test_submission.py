"""Which run a submission takes. tests/tasks/sequence/test_glue.py has all eleven files."""

import zipfile
from pathlib import Path

from bertlab.cli import main
from bertlab.reports import submission
from tests.running import refusal, run


def test_a_sweeps_best_run_on_dev_is_evaluated_once_and_zipped(tiny_bert, monkeypatch, capsys):
    (data := Path("glue/SST-2")).mkdir(parents=True)
    for split in ("train", "dev"):
        (data / f"{split}.tsv").write_text(f"sentence\tlabel\nthe {split} cat\t0\na {split} dog\t1\n")
    (data / "test.tsv").write_text("index\tsentence\n0\tred\n1\tthe river\n2\ta cat\n")
    keys = ["task=sst2", "data.dir=.", f"model.pretrained={tiny_bert}", "max_steps=1"]
    for name, (score, examples) in {"worse": (0.6, 872), "best": (0.7, 872), "trial": (1.0, 2)}.items():
        folder = run("train", f"sweep/{name}", *keys, "data.limit=2")
        scores = {"metrics": {"dev": {"accuracy": score}}, "objective": score, "examples": {"dev": examples}}
        folder.write_results(folder.read_results() | scores)
    run("eval", "sweep/of_worse", "checkpoint=sweep/worse", "split=test")
    assert "gives CoLA.tsv, MRPC.tsv" in refusal(capsys, "submission", "runs=sweep")
    assert not Path("submission_predictions").exists()

    monkeypatch.setattr(submission, "TEST_SIZES", {"SST-2": 3})
    for _ in range(2):
        assert main(["submission", "runs=sweep", "overwrite=true"]) == 0
        assert "best, with dev/accuracy 70.00" in capsys.readouterr().out
    (evaluation,) = Path("submission_predictions").iterdir()
    assert "sweep/best" in (evaluation / "config.yaml").read_text()
    with zipfile.ZipFile("submission.zip") as archive:
        assert archive.read("SST-2.tsv") == (evaluation / "predictions/SST-2.tsv").read_bytes()

    assert main(["submission", f"runs=[sweep/of_worse,{evaluation}]", "out=other.zip"]) == 0
    assert "best, with dev/accuracy 70.00" in capsys.readouterr().out
