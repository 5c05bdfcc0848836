import csv
import shutil

from huggingface_hub import ModelCard

from bertlab.reports.model_card import write_conversion_card, write_training_card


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


def test_the_hub_is_told_the_library_the_task_and_a_base_that_it_has(trained, monkeypatch, tmp_path):
    folder, cached = trained("classify"), tmp_path / "hub/models--team--base"
    for name in ("refs/main", "snapshots/0/config.json"):
        (cached / name).parent.mkdir(parents=True)
        (cached / name).write_text("0")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cached.parent))
    shutil.copy(folder.model / "config.json", tmp_path)
    usual = {"library_name": "transformers", "pipeline_tag": "text-classification", "tags": ["bertlab"]}
    for start, base in (("team/base", {"base_model": "team/base"}), ("alice/run", {})):
        settings = folder.read_config()
        settings["model"]["pretrained"] = start
        write_training_card(tmp_path, settings, folder.read_results(), 1, {})
        assert ModelCard.load(tmp_path / "README.md").data.to_dict() == usual | base
    assert ["model.pretrained", "run"] in rows_of(tmp_path)
    assert ModelCard.load(trained("qa_apart").model / "README.md").data.library_name == "bertlab"


def test_users_text_is_not_markup(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    write_conversion_card(tmp_path, {"checkpoint": "<b>|\n# a"}, {"ngrams": ["red cat"] * 1000})
    rows = rows_of(tmp_path)
    assert ["checkpoint", r"\<b\>\|\\n\# a"] in rows
    assert len(rows[-1][1]) < 400
