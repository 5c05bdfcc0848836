"""A user's own callbacks, optimizers, loggers, profilers and plugins."""

from functools import partial
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning import callbacks, loggers, plugins, profilers

import bertlab
from bertlab.cli import main
from bertlab.runs.folder import RunFolder
from bertlab.training.loggers import MetricsFile
from tests.contract.test_contract import curve, signal_in_step
from tests.running import assert_same_weights, checkpoint, refusal, run

STOCK = "pytorch_lightning.callbacks"
# No change of the loss is large enough to count, so it stops at the fourth validation.
EARLY_STOPPING = [f"callbacks.stop._target_={STOCK}.EarlyStopping", "callbacks.stop.monitor=dev/loss"]
EARLY_STOPPING += [
    "callbacks.stop.min_delta=99",
    "callbacks.stop.patience=3",
    "max_steps=20",
    "validate_every=2",
]


class Witness(pl.Callback):
    def __init__(self):
        self.seen = []

    def on_train_epoch_start(self, trainer, _):
        self.seen.append(("epoch", trainer.current_epoch))

    def on_validation_end(self, trainer, _):
        self.seen.append((trainer.global_step, trainer.callback_metrics["dev/loss"].item()))


@pytest.mark.slow
@pytest.mark.parametrize("broken_at", [5, 8])
def test_early_stopping_keeps_its_count_over_a_resume_that_needs_trust(
    own_task, monkeypatch, capsys, broken_at
):
    whole = run("train", "whole", *own_task(), *EARLY_STOPPING)
    assert whole.read_results()["steps"] == 8
    with monkeypatch.context() as patch:
        signal_in_step(patch, broken_at)
        broken = run("train", "broken", *own_task(), *EARLY_STOPPING, status=143)
    assert "trust_code=true" in refusal(capsys, "train", "resume=broken")
    assert main(["train", "resume=broken", "trust_code=true" if broken_at == 5 else EARLY_STOPPING[0]]) == 0
    assert_same_weights(broken, whole)
    assert broken.read_config()["trust_code"] is False


def test_callbacks_see_epochs_steps_and_every_validation_also_after_a_resume(own_task, monkeypatch):
    keys = [*own_task(), "max_steps=7", "validate_every=2", "logger=csv"]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        signal_in_step(patch, 5, 2)
        bertlab.train(*keys, callbacks=[before := Witness()], out="run")
    with pytest.raises(bertlab.UserError, match="was the Python object Witness"):
        bertlab.train(resume="run")
    trained = bertlab.train(resume="run", callbacks=[after := Witness()])
    loss = {
        int(row["step"]): pytest.approx(float(row["dev/loss"]))
        for row in curve(RunFolder(trained.path))
        if row["dev/loss"]
    }
    assert before.seen == [("epoch", 0), (2, loss[2]), ("epoch", 1), (4, loss[4])]
    assert after.seen == [("epoch", 1), (6, loss[6]), ("epoch", 2), (7, loss[7])]


def test_lightnings_checkpoint_monitor_profiler_and_plugin(own_task):
    class Noting(plugins.TorchCheckpointIO):
        def save_checkpoint(self, *arguments, **options):
            written.append(arguments[1])
            super().save_checkpoint(*arguments, **options)

    written, keep = [], callbacks.ModelCheckpoint(monitor="dev/loss")
    trained = bertlab.train(
        *own_task(), "max_steps=5", "validate_every=2", "log_every=1", "logger=csv",
        callbacks=[keep, callbacks.LearningRateMonitor()],
        trainer={"profiler": profilers.SimpleProfiler(".", "times"), "plugins": [Noting()]},
    )  # fmt: skip
    rows = curve(RunFolder(trained.path))
    best = min(float(row["dev/loss"]) for row in rows if row["dev/loss"])
    assert Path(keep.best_model_path).parent == trained.path / "lightning"
    assert keep.best_model_path in map(str, written)
    scored = bertlab.evaluate(*own_task()[:4], checkpoint=keep.best_model_path, logger="csv")
    assert scored.metrics["dev"]["loss"] == pytest.approx(best)
    assert [float(row["lr-AdamW/pg1"]) for row in rows] == [float(row["train/lr"]) for row in rows]
    assert [float(row["epoch"]) for row in rows[:2]] == [5 / 11, 10 / 11]
    assert "training_step" in Path("fit-times.txt").read_text()


def test_an_own_optimizer_by_name_or_as_an_object(own_task):
    named = run("train", "named", *own_task(), "optim._target_=torch.optim.SGD", "optim.momentum=0.5")
    state = checkpoint(named)["optimizer"]
    assert (state["param_groups"][0]["momentum"], list(state["state"][0])) == (0.5, ["momentum_buffer"])
    given = bertlab.train(*own_task(), optim=partial(torch.optim.SGD, momentum=0.5), logger="csv")
    assert_same_weights(RunFolder(given.path), named)
    with pytest.raises(bertlab.UserError, match="sets the optimizer's lr itself"):
        bertlab.train(*own_task(), optim=partial(torch.optim.SGD, lr=1), logger="csv")


class Numbered(loggers.CSVLogger):
    made = 0

    def __init__(self):
        Numbered.made += 1
        super().__init__("logs", version=Numbered.made)


def test_a_named_logger_is_made_once_and_python_may_give_several(own_task):
    assert main(["train", *own_task(), f"logger._target_={__name__}.Numbered"]) == 0
    assert Numbered.made == 1
    bertlab.train(*own_task(), logger=[Numbered(), Numbered()])
    assert ["dev/loss" in file.read_text() for file in Path("logs").rglob("metrics.csv")] == [True] * 3


@pytest.mark.parametrize("name", ["EarlyStopping", "ModelCheckpoint"])
def test_monitoring_no_metric_is_a_mistake(own_task, capsys, name):
    keys = [f"callbacks.a._target_={STOCK}.{name}", "callbacks.a.monitor=val_loss", "logger=csv"]
    assert "Did you mean dev/loss" in refusal(capsys, "train", *own_task(), *keys)


@pytest.mark.slow
def test_mlflow_gets_the_curve_the_settings_and_the_scores(own_task, monkeypatch):
    for name in ("MLFLOW_DISABLE_TELEMETRY", "MLFLOW_ALLOW_FILE_STORE"):
        monkeypatch.setenv(name, "true")
    import mlflow

    address = Path("mlruns").absolute().as_uri()
    logger = ["logger._target_=pytorch_lightning.loggers.MLFlowLogger", f"logger.tracking_uri={address}"]
    assert main(["train", *own_task(), *logger, "log_every=1", "out=run"]) == 0
    client, folder = mlflow.MlflowClient(address), RunFolder(Path("run"))
    (logged,) = client.search_runs(client.get_experiment_by_name("lightning_logs").experiment_id)
    history = client.get_metric_history(logged.info.run_id, "train/loss")
    assert [one.value for one in history] == [float(row["train/loss"]) for row in curve(folder)]
    assert (logged.info.status, logged.data.params["lr"]) == ("FINISHED", "0.001")
    assert logged.data.metrics["final/dev/macro_f1"] == folder.read_results()["objective"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            [f"callbacks.a._target_={STOCK}.GradientAccumulationScheduler"],
            "GradientAccumulationScheduler cannot",
        ),
        ([f"trainer.callbacks=[{{_target_:{STOCK}.RichProgressBar}}]"], "RichProgressBar cannot"),
        (["trainer.plugins._target_=pytorch_lightning.plugins.HalfPrecision"], "HalfPrecision cannot"),
        (["callbacks.a._target_=nowhere.Thing"], "Cannot make callbacks.a"),
        (["callbacks.a.monitor=dev/loss"], "callbacks.a._target_"),
        (["optim._target_=torch.optim.SGD", "optim.eps=0.1"], "not given optim.eps"),
        (["optim._target_=torch.optim.SGD", "optim.momentun=0.1"], "momentun"),
        (["+optim.momentum=0.9"], "has no key momentum"),
    ],
)
def test_a_part_that_cannot_work_is_refused_by_name(own_task, capsys, overrides, message):
    assert message in refusal(capsys, "train", *own_task(), "logger=csv", *overrides, "out=run")
    assert not Path("run").exists()


def test_the_metrics_file_grows_by_appending_and_survives_a_torn_line():
    file = Path("metrics.csv")
    metrics, inodes = MetricsFile(file), []
    for step, values in [(1, {"a": 1}), (2, {"a": 2}), (3, {"a": 3}), (3, {"b": 4}), (4, {"a": 5})]:
        metrics.log_metrics(values, step)
        metrics.save()
        inodes.append(file.stat().st_ino)
    assert inodes[0] == inodes[2] != inodes[3] == inodes[4]
    file.write_text((whole := file.read_text()) + "1")
    MetricsFile(file).save()
    assert file.read_text() == whole == "step,a,b\n1,1,\n2,2,\n3,3,4\n4,5,\n"


def test_an_optimizer_from_the_users_own_group(own_task):
    Path("mine/optim").mkdir(parents=True)
    Path("mine/optim/factored.yaml").write_text("_target_: torch.optim.Adafactor\n")
    folder = run("train", "run", "-cd", "mine", *own_task(), "optim=factored")
    assert "row_var" in checkpoint(folder)["optimizer"]["state"][0]


def test_a_callback_that_sets_itself_up_keeps_its_state_and_sees_the_training_loss(own_task, monkeypatch):
    class Counting(pl.Callback):
        def setup(self, *_, **__):
            self.losses = []

        def on_validation_end(self, trainer, _):
            self.losses.append(trainer.callback_metrics["train/loss"].item())

        def state_dict(self):
            return {"losses": self.losses}

        def load_state_dict(self, state):
            self.losses = state["losses"]

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        signal_in_step(patch, 4, 2)
        bertlab.train(*own_task(), "epochs=2", "logger=csv", callbacks=[Counting()], out="run")
    bertlab.train(resume="run", callbacks=[counting := Counting()])
    assert len(counting.losses) == 2


def test_a_checkpoint_callback_serves_one_run(own_task):
    keep = callbacks.ModelCheckpoint()
    bertlab.train(*own_task(), "logger=csv", callbacks=[keep])
    with pytest.raises(bertlab.UserError, match="Make a new one"):
        bertlab.train(*own_task(), "logger=csv", callbacks=[keep])
