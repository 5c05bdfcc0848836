import base64
import csv
import html
import io
import json
import re
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from rich.cells import cell_len

from bertlab.errors import UserError
from bertlab.reports.comparison import Comparison, compare, render
from bertlab.runs.spreadsheet import as_text
from tests.reports.fake_runs import HOSTILE, scored, write_failed_run, write_run
from tests.running import finish, start


def rendered(folder, format):
    return render(Comparison.of([folder]), format)


def charts(folder):
    """The texts in each of the report's charts, by its title."""
    images = re.findall(r'base64,([^"]+)" alt="([^"]+)"', (folder / "report.html").read_text())
    return {
        html.unescape(title): [
            text.strip() for text in ElementTree.fromstring(base64.b64decode(svg)).itertext()
        ]
        for svg, title in images
    }


def test_the_table_marks_the_best_and_the_failed(tmp_path):
    write_run(tmp_path / "a", wrong=range(40), lr=1e-5)
    write_run(tmp_path / "模型", wrong=range(10))
    write_failed_run(tmp_path / "c", lr=0.1)
    lines = rendered(tmp_path, "table").splitlines()
    assert [" ".join(line.split()) for line in (lines[3], *lines[5:8])] == [
        "rank run lr dev/accuracy gap to the best examples/s peak memory (MB)",
        "best 模型 2e-05 90.00 1,234.5 640",
        "2 a 1e-05 60.00 30.00 below the best, beyond noise 1,234.5 640",
        "failed c 0.1",
    ]
    assert len({cell_len(line) for line in lines[3:7]}) == 1
    assert lines[-1] == "c: The loss is not finite."


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"lr": 1e-4}, "lr=0.0001 (2 seeds)"),
        ({"tag": "too long for a name " * 3}, "mean (2 seeds)"),
    ],
)
def test_pooled_runs_are_named_and_the_notes_explain_the_table(tmp_path, settings, name):
    for seed in (1, 2):
        write_run(tmp_path / f"a{seed}", seed=seed, **settings)
    write_run(tmp_path / "b", wrong=range(50, 71))
    write_run(tmp_path / "c", seed=3, results={"status": "pruned"})
    (table,) = Comparison.of([tmp_path]).tables
    assert [row[1].text for row in table.rows] == [name, "b", "c"]
    assert table.rows[1][table.header.index("gap to the best")].text == "1.00 below the best, within noise"
    for words in ("the folders a1, a2.", "97.5% of 1,000 random resamples", "mean ±", "A pruned run"):
        assert words in " ".join(table.notes)


def test_a_worse_loss_is_above_the_best_and_an_equal_one_is_no_gap(tmp_path):
    for lr, loss in enumerate([2.0, 0.5, 0.5]):
        folder = write_run(tmp_path / str(lr), lr=lr, results=scored("loss", loss, maximize=False))
        folder.write_predictions("dev", [{"id": index, "loss": loss} for index in range(5)])
    text = rendered(tmp_path, "table")
    assert "1.5000 above the best, beyond noise" in text
    assert "same score as the best" in text


def test_a_loss_is_not_shown_as_a_percentage(tmp_path):
    write_run(tmp_path / "a", results=scored("mlm_loss", 2.5, maximize=False, perplexity=12.18))
    assert "best a 2.5000 12.1800" in " ".join(rendered(tmp_path, "table").split())


@pytest.mark.parametrize(
    ("stated", "shown"),
    [({"headline_metrics": ["ndcg_at_10", "own"]}, ["own"]), ({}, ["map", "mrr"])],
    ids=["as its task states", "of an earlier release"],
)
def test_a_table_shows_a_runs_main_metrics(tmp_path, stated, shown):
    metrics = dict.fromkeys(["map", "mrr", "own", "first_stage_map", "loss"], 0.5)
    write_run(tmp_path / "a", results=scored("ndcg_at_10", 0.7, **metrics) | stated)
    header = Comparison.of([tmp_path]).tables[0].header
    assert [name.removeprefix("dev/") for name in header if "dev/" in name] == ["ndcg_at_10", *shown]


def test_compare_writes_every_format_with_fractions_in_the_data_files(tmp_path):
    distillation = {"teacher": {"objective": 0.9}, "retained": 0.89, "flop_speedup": 3.2}
    write_run(tmp_path / "runs/a", results={"distillation": distillation})
    write_run(tmp_path / "runs/b", wrong=range(50), lr=1e-3)
    write_run(tmp_path / "runs/broken").results_file.write_text("{")
    out = tmp_path / "new/folder"
    comparison = compare([tmp_path / "runs"], out)

    assert (out / "comparison.md").read_text() == render(comparison, "markdown") + "\n"
    assert all("broken" in file.read_text() for file in out.iterdir())
    document = json.loads((out / "comparison.json").read_text())
    best, second = document["rankings"][0]["rows"]
    assert document["format"] == 1
    assert best["measures"]["dev/accuracy"] == {"mean": 0.8, "std": None, "runs": 1}
    assert second["lead"]["beyond_noise"] is True
    rows = csv.DictReader(io.StringIO((out / "comparison.csv").read_text()))
    assert [(row["status"], row["lr"], row["dev/accuracy"]) for row in rows] == [
        ("finished", "2e-05", "0.8"),
        ("finished", "0.001", "0.5"),
        ("unreadable", "", ""),
    ]
    assert list(charts(out)) == [
        "train/loss against training step",
        "dev/accuracy against training step",
        "dev/accuracy against lr",
        "dev/accuracy against speedup in FLOPs over the teacher",
    ]


def test_a_sweep_in_which_every_run_failed_still_gets_a_report(tmp_path):
    write_failed_run(tmp_path / "a").metrics_file.unlink()
    compare([tmp_path], tmp_path)
    assert "None has a final score" in (tmp_path / "report.html").read_text()


def test_chart_labels_are_not_read_as_mathtext_or_markup(tmp_path):
    write_run(tmp_path / "a", tag="$\\oops{$ <b>")
    write_run(tmp_path / "b", tag="模型\x00")
    compare([tmp_path], tmp_path)
    assert {"$\\oops{$ <b>", "模型\\x00"} <= set(charts(tmp_path)["dev/accuracy against tag"])


def test_markdown_keeps_names_as_text(tmp_path):
    write_run(tmp_path / HOSTILE, tag="_a_ `b`")
    write_failed_run(tmp_path / "1. b", error="<script>", tag="x\ny")
    page = MarkdownIt().enable("table").render(rendered(tmp_path, "markdown"))
    cells = [html.unescape(cell) for cell in re.findall(r"<td[^>]*>([^<]*)</td>", page)]
    assert {HOSTILE, "_a_ `b`", "x\\ny"} <= set(cells)
    assert "<li>1. b: &lt;script&gt;</li>" in page


def test_the_terminal_gets_no_control_characters(tmp_path):
    write_failed_run(tmp_path / "a\x1b[2J", error="\x1b[31m")
    text = rendered(tmp_path, "table")
    assert "\x1b" not in text
    assert "a\\x1b[2J" in text


def test_csv_keeps_names_from_becoming_formulas(tmp_path):
    write_run(tmp_path / "=1+1", results=scored("matthews", -0.25), **{"@key": "+cmd"})
    write_failed_run(tmp_path / "b", error="-1+2")
    best, failed = csv.DictReader(io.StringIO(rendered(tmp_path, "csv")))
    assert (best["runs"], best["'@key"], best["dev/matthews"]) == ("'=1+1", "'+cmd", "-0.25")
    assert failed["notes"] == "'-1+2"


@pytest.mark.parametrize("cell", ["=A1", "+A1", "-1+2", "@SUM(1)", "\tx", "\rx", " =A1", "＝A1"])
def test_a_formula_is_quoted(cell):
    assert as_text(cell) == f"'{cell}"


@pytest.mark.parametrize("cell", ["", "lr=1", "-1", "+0.5", "-2e-5"])
def test_numbers_and_plain_text_are_left_alone(cell):
    assert as_text(cell) == cell


def test_mistakes_in_format_and_out_are_user_errors(tmp_path):
    folder = write_run(tmp_path / "a")
    with pytest.raises(UserError, match="Did you mean markdown"):
        rendered(tmp_path, "markdwn")
    with pytest.raises(UserError, match="Choose another folder"):
        compare([tmp_path], folder.config_file)


@pytest.mark.slow
def test_comparing_imports_no_torch(tmp_path):
    for lr in (1, 2):
        write_run(tmp_path / str(lr), wrong=range(10 * lr), lr=lr)
    code = "import sys; from bertlab.cli import main; main(sys.argv[1:]); sys.exit('torch' in sys.modules)"
    status, output = finish(start("-c", code, "compare", f"runs={tmp_path}"))
    assert (status, "beyond noise" in output) == (0, True)


@pytest.mark.parametrize("interval", [{"low": 0.2, "high": 1.0}, {"examples": 5, "mean_confidence": 0.9}])
def test_the_report_has_the_baselines_and_the_curve_of_precision(tmp_path, interval):
    coverage = [{"threshold": t, "coverage": 1 - t, "precision": 0.8 + t / 5, **interval} for t in (0, 0.5)]
    baselines = {"tfidf": {"dev": {"accuracy": 0.61}}, "probe": {"dev": {"accuracy": 0.72}}}
    write_run(tmp_path / "a", results={"coverage": {"dev": coverage}, "baselines": baselines})
    (table,) = compare([tmp_path], tmp_path).tables
    shown = dict(zip(table.header, (cell.text for cell in table.rows[0]), strict=True))
    assert (shown["dev/accuracy"], shown["TF-IDF"], shown["frozen encoder"]) == ("80.00", "61.00", "72.00")
    text = " ".join(re.sub("<[^>]*>", " ", (tmp_path / "report.html").read_text()).split())
    assert "this model 80.00 TF-IDF 61.00 frozen encoder 72.00" in text
    texts = charts(tmp_path)["precision against coverage (%)"]
    ticks = [
        float(one) for one in texts[texts.index("coverage (%)") + 1 : texts.index("precision (%)")] if one
    ]
    assert (min(ticks) <= 20) == ("low" in interval)  # The axis reaches down to the band.


def test_probes_and_corpora_are_drawn_against_the_step(tmp_path):
    probes = {
        "sst2": {"metric": "accuracy", "scores": [{"step": 0, "score": 0.5}, {"step": 9, "score": 0.7}]}
    }
    folder = write_run(tmp_path / "a", results={"probes": probes})
    folder.metrics_file.write_text(
        "step,probe/sst2/accuracy,dev/wiki/mlm_loss,train/lr\n0,0.5,,1\n9,0.7,3,1\n"
    )
    (table,) = compare([tmp_path], tmp_path).tables
    assert table.rows[0][table.header.index("probe/sst2/accuracy")].text == "70.00"
    assert list(charts(tmp_path)) == [
        f"{key} against training step" for key in ("probe/sst2/accuracy", "dev/wiki/mlm_loss")
    ]
