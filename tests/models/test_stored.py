"""Model folders: damaged, edited, partial, behind an outage, and in other libraries' hands."""

import json
import shutil
from pathlib import Path

import pytest
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

import bertlab
from bertlab.models.io.repository import Repository
from bertlab.models.io.stored import load_tokenizer
from tests import tiny
from tests.models.model_hub import ModelHub
from tests.running import refusal, run


@pytest.fixture(scope="module")
def trained(own_task, tmp_path_factory):
    return run("train", tmp_path_factory.mktemp("stored") / "run", *own_task())


@pytest.mark.parametrize("name", ["model.safetensors", "calibration.json", "config.json", "tokenizer.json"])
def test_a_flipped_bit_is_found_and_its_owner_can_accept_it(trained, name):
    folder = shutil.copytree(trained.model, Path("model"))
    bertlab.load(folder)
    content = bytearray((folder / name).read_bytes())
    place = len(content) - 2 if name.endswith("tensors") else max(map(content.rfind, b"2468"))
    content[place] ^= 1
    (folder / name).write_bytes(content)
    with pytest.raises(bertlab.UserError, match=f"{name} is not as it was saved.*checksums.json"):
        bertlab.load(folder)
    if name.endswith("tensors"):
        (folder / "checksums.json").unlink()
        assert len(bertlab.load(folder).predict([("red", "cat")])) == 1


def test_an_edited_config_is_used(trained):
    file = shutil.copytree(trained.model, Path("model")) / "config.json"
    file.write_text(file.read_text().replace('"no"', '"never"').replace('"yes"', '"always"'))
    (line,) = bertlab.load("model").predict([("red", "cat")])
    assert line["prediction"] in ("never", "maybe", "always")


@pytest.mark.parametrize("status", [429, 500])
def test_an_outage_is_not_taken_for_a_missing_file(tmp_path, monkeypatch, tiny_bert, status):
    monkeypatch.setattr("time.sleep", lambda _: None)
    with ModelHub(tmp_path / "cache") as hub:
        hub.connect(monkeypatch)
        hub.add_model("team/model", tiny_bert, "main")
        hub.failing["modules.json"] = status
        repository = Repository.at("team/model")
        assert repository.file("config.json") and repository.file("absent.json") is None
        with pytest.raises(bertlab.UserError, match=r"does not say whether team/model has a modules\.json"):
            repository.file("modules.json")


def test_an_adapter_is_named_as_one(own_task, tiny_bert, capsys):
    folder = run("train", "run", *own_task(), "lora.rank=2")
    message = refusal(capsys, "train", *own_task(), f"model.pretrained={folder.adapter}")
    assert f"peft adapter for the base model {tiny_bert}" in message and "run/model" in message
    with pytest.raises(bertlab.UserError, match="merge_and_unload"):
        bertlab.load(shutil.copytree(folder.adapter, Path("alone")))


@pytest.mark.parametrize("location", ["own/tokenizer.json", "own"])
def test_a_file_of_the_tokenizers_library_is_a_tokenizer(own_task, tiny_bert, location):
    own = Tokenizer(models.WordPiece(unk_token="[UNK]"))
    own.pre_tokenizer = pre_tokenizers.Whitespace()
    specials = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    own.train_from_iterator(
        tiny.WORDS, trainers.WordPieceTrainer(special_tokens=specials, show_progress=False)
    )
    Path("own").mkdir()
    own.save("own/tokenizer.json")
    keys = ["model.pretrained=null", f"model.config={tiny_bert}", f"model.tokenizer={location}"]
    for tokenizer in (
        load_tokenizer(location),
        load_tokenizer(str(run("train", "run", *own_task(), *keys).path)),
    ):
        pair = tokenizer("red", "cat")
        assert tokenizer.convert_ids_to_tokens(pair.input_ids) == ["[CLS]", "red", "[SEP]", "cat", "[SEP]"]
        assert pair.token_type_ids == [0, 0, 0, 1, 1]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["rank", "regress"])
def test_a_cross_encoder_gives_the_same_scores_in_sentence_transformers(own_task, kind):
    from sentence_transformers import CrossEncoder

    folder = run("train", "run", *own_task(kind))
    pairs = [("red cat", "the dog sleeps"), ("what sings", "blue bird " * 50)]  # The second is cut.
    ours = [line["prediction"] for line in bertlab.load(folder.path).predict(pairs)]
    assert CrossEncoder(str(folder.model), device="cpu").predict(pairs) == pytest.approx(ours, abs=1e-5)


def test_a_saved_modernbert_has_the_older_names_of_its_rotations_too(own_task):
    rotations = {"global_rope_theta": 5000.0, "local_rope_theta": 70.0}
    start = tiny.save_model(Path("start"), "modernbert", **rotations)
    folder = run("train", "run", *own_task(), f"model.pretrained={start}").model
    assert rotations.items() <= json.loads((folder / "config.json").read_text()).items()
    saved, first = (transformers.AutoConfig.from_pretrained(one).rope_parameters for one in (folder, start))
    assert saved == first
