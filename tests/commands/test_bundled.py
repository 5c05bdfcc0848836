"""The short way to a config, against Hydra's own."""

import os
import shutil
from dataclasses import replace

import pytest
from hydra.core.config_store import ConfigStore

from bertlab.compose import bundled
from bertlab.compose.application import Application
from bertlab.compose.request import Request
from bertlab.config.settings import TrainSettings
from bertlab.resources import CONF


@pytest.mark.parametrize(
    "arguments",
    [
        "seed=1 task=mrpc seed=2 model=minilm data.max_length=7 model.default_lr=0.5",
        "+experiment=bert_24h debug=fdr data.mix={a:1,b:2} optim.betas=[0.5,0.5] ~logger",
        "trainer.a.b=1 ++note={a:1} ++note={b:[2]} logger._target_=my.Logger out=${note.a}",
        "callbacks.own._target_=my.Part callbacks.own.size=??? data.train=a\\${b} task.labels=[007,null]",
    ],
)
def test_it_gives_what_hydra_gives_and_keeps_nothing_of_it(arguments, tmp_path):
    request = Request("train", TrainSettings, tuple(arguments.split()))
    choices = [one for one in request.overrides if one.key in request.groups]
    by_hydra = replace(request, config_dirs=(tmp_path,))
    with request.for_hydra(request.overrides) as typed:
        assert bundled.compose_bundled(request.application, typed)
        assert not bundled.compose_bundled(by_hydra.application, typed)
    assert request.compose() == by_hydra.compose()
    assert request.compose(choices) == by_hydra.compose(choices)


def test_the_environment_is_read_each_time(monkeypatch):
    for name in ("first", "second"):
        monkeypatch.setenv("WANDB_PROJECT", name)
        assert Request("train", TrainSettings).compose()["logger"]["project"] == name


def test_an_edit_of_the_bundled_files_counts_at_once(tmp_path, monkeypatch):
    copy = shutil.copytree(CONF, tmp_path / "conf")
    monkeypatch.setattr(bundled, "CONF", copy)
    monkeypatch.setattr(bundled, "Application", lambda *names: Application(*names, copy))
    application = Application("own", "own", copy)
    for seed in (1, 2):
        (copy / "own.yaml").write_text(f"seed: {seed}")
        assert bundled.compose_bundled(application, []).seed == seed


def test_an_edit_of_a_users_file_counts_even_at_the_same_size_and_time(save, tmp_path):
    for seed in (1, 2):
        os.utime(save("experiment/own.yaml", f"# @package _global_\nseed: {seed}"), (0, 0))
        assert Request("train", TrainSettings, ("experiment=own",), (tmp_path,)).compose()["seed"] == seed


def test_an_option_in_hydras_store_is_no_plain_value(monkeypatch):
    store = ConfigStore.instance()
    monkeypatch.setattr(store, "repo", dict(store.repo))
    store.store("stored", {"own": {"_target_": "my.Part"}}, group="callbacks")
    config = Request("train", TrainSettings, ("callbacks=stored",)).compose()
    assert config["callbacks"] == {"own": {"_target_": "my.Part"}}
