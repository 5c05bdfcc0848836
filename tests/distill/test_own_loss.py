"""The hook for a user's own loss, through the example that the docs show."""

from copy import deepcopy

import pytest
import torch
import transformers
import yaml

import bertlab
from bertlab.cli import main
from bertlab.data.features import collate
from bertlab.data.tokenizer import InputEncoder
from bertlab.distill import DistillationLoss
from bertlab.distill.loss import Distillation, LossWeights
from bertlab.distill.own_loss import WeightedLoss
from bertlab.models.io.load import build_network
from bertlab.runs.folder import RunFolder
from bertlab.tasks import Classification
from examples.distillation.cosine_loss import Cosine
from tests import tiny
from tests.contract.test_contract import GRADIENTS, assert_same_gradients, curve, signal_in_step
from tests.running import assert_same_weights, checkpoint, refusal, run

COSINE = "distill.losses.cosine._target_=examples.distillation.cosine_loss.Cosine"
ALONE = ["distill.alpha=0", "distill.beta=0", "distill.gamma=0"]


@pytest.fixture(scope="module")
def taught(tmp_path_factory, own_task):
    return [*own_task(), f"distill.teacher={run('train', tmp_path_factory.mktemp('t'), *own_task()).path}"]


class Spy(DistillationLoss):
    def forward(self, student, teacher, batch):
        self.seen = student, teacher
        return student.logits.sum(1)[: 1 if len(batch) == 3 else None].squeeze()


def test_a_loss_gets_the_logits_and_all_states_that_transformers_gives():
    task, (config, tokenizer) = Classification(name="c", labels=["a", "b"]), tiny.config_and_tokenizer("bert")
    models = [transformers.BertForSequenceClassification(config).eval() for _ in range(2)]
    networks = [build_network(deepcopy(model), tokenizer, "sequence") for model in models]
    texts = ["the cat", "a dog runs near the river", "red"]
    encoded = task.encode([task.example_from(text, 0) for text in texts], InputEncoder(tokenizer, 32))
    batch, spy = collate([example.rows[0] for example in encoded]), Spy()
    own = {"spy": WeightedLoss(spy, 1), "cosine": WeightedLoss(Cosine(), 1)}
    criterion = Distillation(task, LossWeights(1, 1, 1, 2), *networks, 1, own)
    terms = criterion(networks[0](batch.inputs, criterion.keep_states), batch)

    inputs, states = tokenizer(texts, padding=True, return_tensors="pt"), []
    for model, seen, first in zip(models, spy.seen, (2, 1), strict=True):
        expected = model(**inputs, output_hidden_states=True)
        states.append(torch.stack(expected.hidden_states)[:, inputs["attention_mask"].bool()])
        torch.testing.assert_close(seen.logits, expected.logits)
        torch.testing.assert_close(torch.stack(seen.states), states[-1][first:])
    means = {term: total / criterion.counts(batch)[term] for term, total in terms.items()}
    reference = torch.nn.CosineEmbeddingLoss()(states[0][-1], states[1][-1], torch.ones(1))
    torch.testing.assert_close(means["cosine"], reference)
    torch.testing.assert_close(means["state"], (states[0][2:] - states[1][2:]).square().mean())


def test_the_example_alone_trains_a_student_however_the_batch_is_split(taught):
    keys = [*taught, *ALONE, *GRADIENTS, COSINE, "distill.losses.cosine.weight=2", "log_every=1"]
    whole = run("train", "whole", *keys)
    row = curve(whole)[-1]
    assert float(row["train/loss"]) == pytest.approx(2 * float(row["train/cosine_loss"])) != 0
    assert_same_gradients(run("train", "split", *keys, "micro_batch_size=1"), whole)


def test_its_parameters_learn_and_resume_and_stored_code_needs_trust(taught, monkeypatch, capsys):
    sizes = [
        "model.pretrained=null",
        "model.hidden_size=16",
        f"model.config={taught[-1].split('=')[1]}/model",
    ]
    keys, loss = [*taught, *sizes, *ALONE], Cosine()
    given = RunFolder(bertlab.train(*keys, "logger=csv", distill={"losses": {"cosine": loss}}).path)
    with monkeypatch.context() as patch:
        signal_in_step(patch, 1)
        broken = run("train", "broken", *keys, COSINE, status=143)
    early = checkpoint(broken)["state_dict"]["criterion.own_losses.0.project.weight"]
    assert not torch.equal(early, loss.project.weight)
    assert "trust_code=true" in refusal(capsys, "train", "resume=broken")
    assert main(["train", "resume=broken", COSINE]) == 0
    assert_same_weights(broken, given)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["distill.losses.a.weight=2"], "name one under distill.losses.a._target_"),
        ([COSINE, "distill.losses.cosine.weight=-1"], "distill.losses.cosine.weight=-1"),
        ([COSINE.replace(".cosine.", ".state.")], "not label, logit, state"),
        ([f"distill.losses.a._target_={__name__}.Spy"], "sum over the batch"),
    ],
)
def test_mistakes_are_named(taught, capsys, keys, message):
    assert message in refusal(capsys, "train", *taught, *keys, "logger=csv")


@pytest.mark.parametrize(
    ("keys", "separated"),
    [
        (["distill.alpha=1"], 0),
        (["distill.sep_layers=1"], 1),
        (["distill.join=plain"], 1),
        (["distill=labels_only"], 1),
    ],
)
def test_fewer_layers_are_separated_only_on_request(own_task, taught, keys, separated):
    task = own_task() if "distill=labels_only" in keys else taught
    folder = run("train", "run", *task, "model.num_hidden_layers=2", "max_steps=1", *keys)
    assert folder.read_results()["distillation"]["sep_layers"] == separated


def test_an_earlier_releases_shallow_student_goes_on_separated(taught, monkeypatch):
    """That release left the key null, which still means three quarters."""
    keys = [*taught, "model.num_hidden_layers=2"]
    with monkeypatch.context() as patch:
        signal_in_step(patch, 1)
        folder = run("train", "run", *keys, "distill.sep_layers=null", status=143)
    assert yaml.safe_load(folder.request_file.read_text())["distill"]["sep_layers"] is None
    assert run("train", "run", *keys, "resume=auto").read_results()["distillation"]["sep_layers"] == 1
