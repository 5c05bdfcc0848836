import csv

from bertlab.reports.model_card import write_conversion_card


def rows_of(folder):
    lines = (folder / "README.md").read_text(encoding="utf-8").splitlines()
    return [[cell.strip() for cell in line[1:-1].split(" | ")] for line in lines if line.startswith("|")]


def test_a_trained_model_has_its_data_settings_and_scores(trained):
    folder = trained("classify")
    results, rows = folder.read_results(), rows_of(folder.model)
    assert ["train", "11", results["environment"]["data"]["train"]] in rows
    assert ["lr", "0.001"] in rows
    assert ["dev", "accuracy", f"{100 * results['metrics']['dev']['accuracy']:.2f}"] in rows
    assert not any(row[0].startswith("logger") for row in rows)


def test_a_snapshot_has_the_scores_of_its_own_step(trained):
    folder = trained("classify")
    with folder.metrics_file.open() as file:
        (loss,) = (row["dev/loss"] for row in csv.DictReader(file) if row["step"] == "3" and row["dev/loss"])
    rows = rows_of(folder.snapshot(3))
    assert ["updates", "3"] in rows
    assert ["dev", "loss", f"{float(loss):.4f}"] in rows


def test_users_text_is_not_markup(tmp_path):
    write_conversion_card(tmp_path, {"checkpoint": "<b>|\n# a"}, {"ngrams": ["red cat"] * 1000})
    rows = rows_of(tmp_path)
    assert ["checkpoint", r"\<b\>\|\\n\# a"] in rows
    assert len(rows[-1][1]) < 400
