"""Students that are cut from a model, and students with another vocabulary than their teacher's."""

import json
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from sklearn.linear_model import LinearRegression
from torch import nn

import bertlab
from bertlab.config.schema import validate
from bertlab.config.settings import ModelSettings
from bertlab.data.batch import PackedBatch
from bertlab.data.tokenizer import InputEncoder
from bertlab.distill.logits import Memo, Translator
from bertlab.distill.loss import Distillation
from bertlab.distill.pruning import PrunedStart, keep_neurons
from bertlab.models.heads import Head
from bertlab.models.io.initialise import StartingPoint
from bertlab.models.network import Output, layer_stack
from bertlab.tasks import Span, Tag
from tests import tiny
from tests.contract.test_contract import GRADIENTS, assert_same_gradients
from tests.models.test_score_bias import CONFIGS
from tests.running import refusal, run

TEXTS = ["the cat sleeps near the river", "a dog runs under a red house", "what bird sings where"] * 20


@pytest.mark.parametrize("model_type", ["bert", "distilbert", "modernbert", "mpnet", "deberta-v2"])
def test_idle_layers_and_neurons_go_and_transformers_loads_the_rest(model_type):
    config, tokenizer = tiny.config_and_tokenizer(
        model_type, num_hidden_layers=5, **CONFIGS.get(model_type, {})
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    for number, layer in enumerate(layer_stack(model)):
        linear = [one for one in layer.modules() if isinstance(one, nn.Linear)]
        linear[-1].weight.data[:, ::2] = 0
        for one in linear if number in (1, 3) else ():
            one.weight.data.zero_()
    model.save_pretrained("whole"), tokenizer.save_pretrained("whole")

    keys = dict.fromkeys(ModelSettings.model_fields) | {"packed": True, "pre_ln": False, "ngram_layers": 1}
    sizes = {"name": "any", "pretrained": "whole", "num_hidden_layers": 3, "intermediate_size": 24}
    start, encoder = StartingPoint.of(validate(ModelSettings, keys | sizes)), InputEncoder(tokenizer, 32)
    batch = PackedBatch.of([encoder.join(ids)._asdict() for ids in encoder.tokenize(TEXTS)])
    PrunedStart(**vars(start), batches=[batch]).model(Head("sequence", "any", ["0", "1"])).save_pretrained(
        "cut"
    )

    cut, report = transformers.AutoModelForSequenceClassification.from_pretrained(
        "cut", output_loading_info=True
    )
    assert not any(report.values())
    assert len(layer_stack(cut)) == 3
    inputs = tokenizer(TEXTS[:3], padding=True, return_tensors="pt", return_token_type_ids=False)
    torch.testing.assert_close(cut(**inputs).logits, model(**inputs).logits, atol=2e-3, rtol=0)


def test_the_neurons_that_stay_stand_in_for_the_others_by_least_squares():
    torch.manual_seed(0)
    widen, narrow = nn.Linear(4, 12), nn.Linear(12, 4)
    inputs, whole = torch.randn(2000, 4), deepcopy(nn.Sequential(widen, nn.GELU(), narrow))
    with torch.no_grad():
        keep_neurons(widen, narrow, whole[:2](inputs), 6)
        kept, wanted = nn.GELU()(widen(inputs)), whole(inputs)
        best = LinearRegression().fit(kept, wanted).predict(kept)
        assert (narrow(kept) - wanted).square().mean() < 1.05 * np.square(best - wanted.numpy()).mean()


class Echo(nn.Module):
    """Its logits are its tokens' ids."""

    def __init__(self):
        super().__init__()
        self.sequences = 0

    def forward(self, batch):
        self.sequences += len(batch.lengths)
        return Output(batch.input_ids[:, None].float().repeat(1, 2), [])


class Rows(list):
    def examples(self):
        return self


@pytest.mark.parametrize("task", [Tag(name="tag", labels=["O", "B-X"]), Span(name="qa", doc_stride=4)])
def test_a_students_token_gets_the_logits_of_the_teachers_at_the_same_place(task):
    text = "the cat sleeps near oslo under a red house where a dog runs"
    example = task.example_from(text if isinstance(task, Tag) else ("what", text), 0)
    ours, theirs = tiny.wordpiece(), tiny.byte_level()
    own, taught = (Rows(task.encode([example], InputEncoder(one, 16))) for one in (ours, theirs))
    echo, batch = Echo(), PackedBatch.of(own[0].rows)
    translator = Translator(Memo(echo, task), task, [(own, taught)])
    found = translator(batch).logits[:, 0]
    pairs = {
        (ours.decode(one), theirs.decode(int(other)).strip())
        for one, other in zip(batch.input_ids.tolist(), found, strict=True)
        if not other.isnan() and one != ours.cls_token_id
    }
    assert {word for word, _ in pairs} >= set(text.split()) - {"oslo"} | {"o"}
    assert all(word.removeprefix("##").startswith(piece) or piece.startswith(word) for word, piece in pairs)
    torch.testing.assert_close(translator(batch).logits[:, 0], found, equal_nan=True)
    assert echo.sequences == len(taught[0].rows) > 1


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["classify", "tag", "qa", "rank"])
def test_a_student_learns_from_a_teacher_with_another_vocabulary(own_task, kind, capsys):
    teacher = run(
        "train", "teacher", *own_task(kind), f"model.pretrained={tiny.save_model(Path('r'), 'roberta')}"
    )
    keys = [*own_task(kind), f"distill.teacher={teacher.path}", "distill.sep_layers=0", "distill.gamma=0"]
    student = run("train", "student", *keys, "epochs=12", "batch_size=99", "log_every=1", "model.dropout=0")
    losses = np.genfromtxt(student.metrics_file, delimiter=",", names=True, deletechars="")[
        "train/logit_loss"
    ]
    assert losses[-1] < 0.8 * losses[0]
    assert "only its logits" in refusal(capsys, "train", *keys, "distill.beta=1")


def test_a_timed_run_keeps_the_teachers_logits_for_the_next(own_task, monkeypatch):
    teacher, runs, ask = run("train", "teacher", *own_task()), [], Memo._run
    monkeypatch.setattr(
        Memo, "_run", lambda self, new, device: runs.append(len(new)) or ask(self, new, device)
    )
    keys = [*own_task(), f"distill.teacher={teacher.path}", "distill.beta=0", "time_budget=1h", "max_steps=6"]
    run("train", "first", *keys)
    run("train", "second", *keys, "seed=1")
    assert sum(runs) == 11


def test_a_student_gives_a_sigmoid_where_its_teacher_does(own_task):
    head, named = transformers.AutoModelForSequenceClassification, {"activation_fn": "torch.nn.Sigmoid"}
    tiny.save_model("teacher", "bert", head, num_labels=1, sentence_transformers=named)
    pairs = [{key: row[key] for key in ("text", "text_pair")} for row in tiny.examples("regress", 12)]
    keys = [
        "task=regress",
        "distill.teacher=teacher",
        f"distill.unlabelled={tiny.write_lines(Path('x.jsonl'), pairs)}",
    ]
    student = run("train", "student", *keys, "distill.sep_layers=0", "lr=0", "epochs=1")
    own, taught = (
        [one["prediction"] for one in bertlab.load(name).predict(pairs)] for name in ("student", "teacher")
    )
    assert own == pytest.approx(taught)
    assert (
        "Sigmoid"
        in json.loads((student.model / "config.json").read_text())["sentence_transformers"]["activation_fn"]
    )


def test_altered_texts_begin_with_the_second_epoch_and_have_no_labels(own_task, monkeypatch):
    teacher, seen, forward = run("train", "teacher", *own_task()), [], Distillation.forward
    monkeypatch.setattr(Distillation, "forward", lambda *given: seen.append(given[2]) or forward(*given))
    keys = [*own_task(), f"distill.teacher={teacher.path}", "distill.augment=1"]
    whole = run("train", "whole", *keys, *GRADIENTS, "epochs=2", "batch_size=11")
    real, altered = (batch.inputs.host_tokens[0] for batch in seen)
    specials = tiny.wordpiece().all_special_ids
    assert [batch.labelled is None for batch in seen] == [False, True]
    assert (
        np.where(np.isin(real, specials), real, -1) == np.where(np.isin(altered, specials), altered, -1)
    ).all()
    assert 0.1 < (real != altered).mean() < 0.5
    assert_same_gradients(
        run("train", "split", *keys, *GRADIENTS, "epochs=2", "batch_size=11", "micro_batch_size=2"), whole
    )
