import pytest

from bertlab.compose.overrides import Override
from bertlab.config.secrets import masked, without_secrets
from bertlab.sweep.template import label


@pytest.mark.parametrize(
    "arguments",
    [
        {"accessToken": "sesame"},
        {"auth": ["me", "sesame"]},
        {"credentials": {"user": "me", "key": "sesame"}},
        {"headers": {"X-Api-Key": "sesame"}},
        {"headers": ["Authorization: Bearer sesame"]},
        {"uri": "postgresql://me:open/sesame@127.0.0.1/runs"},
        {"uri": "https://sesame@127.0.0.1/runs"},
        {"uri": "https://127.0.0.1/runs?a=1&api_key=sesame"},
    ],
)
def test_secrets_are_withheld(arguments):
    stored = without_secrets({"callbacks": {"webhook": {"_target_": "my.Part", **arguments}}})
    assert "sesame" not in str(stored)
    assert stored["callbacks"]["webhook"]["_target_"] == "my.Part"


def test_ordinary_arguments_stay():
    arguments = {"mask_token": "[MASK]", "max_tokens": 5, "author": "me", "use_token": False, "token": None}
    arguments |= {"folder": "abfss://runs@account/x", "uri": "http://127.0.0.1:5000/models/a@1"}
    assert without_secrets({"logger": arguments}) == {"logger": arguments}


def test_command_lines_and_job_names():
    assert "sesame" not in masked("++logger.auth=[me,sesame] ++logger.password='open sesame'")
    assert "sesame" not in label((Override("++", "logger.uri", "'postgresql://me:sesame@127.0.0.1/runs'"),))


def test_an_own_loss_and_a_probe_keep_no_secret_either():
    part = {"_target_": "mine.Part", "api_key": "hunter2", "size": 3}
    data = {"train": "token=1.csv"}
    config = {"distill": {"losses": {"own": part}}, "probing": {"callbacks": {"own": part}, "data": data}}
    kept = without_secrets(config)
    assert "hunter2" not in str(kept)
    assert kept["distill"]["losses"]["own"]["size"] == 3 and kept["probing"]["data"] == data
