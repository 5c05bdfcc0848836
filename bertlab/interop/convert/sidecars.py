"""The config and the vocabulary that go with a foreign checkpoint's weights."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from bertlab.config.settings import Hints
from bertlab.errors import UserError
from bertlab.interop.convert.bert import PADDLE_EPSILON
from bertlab.interop.convert.sources import Checkpoint
from bertlab.models.io.stored import StoredModel, load_tokenizer
from bertlab.models.io.tokenizer import is_cased
from bertlab.runs import atomic
from bertlab.runs.folder import read_json

_CONFIG_NAMES = ("ernie_config.json", "bert_config.json", "model_config.json", "config.json")
_SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")


def read_config(checkpoint: Checkpoint, hints: Hints) -> dict[str, Any]:
    """The values as their own framework wrote them; empty if there is no config."""
    if not hints.config:
        file = _find(checkpoint.folders, *_CONFIG_NAMES)
    elif (given := Path(hints.config)).is_file():
        file = given
    elif not (file := _find([given], *_CONFIG_NAMES)):
        return StoredModel.open(hints.config).config.to_dict()
    values = _read_object(file) if file else {}
    match values.get("init_args"):
        case [dict() as encoder, *_]:  # PaddleNLP nests the encoder's settings in those of its head.
            return encoder | values
    return values


def read_tokenizer(checkpoint: Checkpoint, hints: Hints) -> Any:
    if hints.tokenizer:
        given = Path(hints.tokenizer)
        if given.is_dir() and (given / "vocab.txt").is_file() and not (given / "tokenizer.json").is_file():
            given /= "vocab.txt"
        is_vocabulary = given.is_file() and given.suffix != ".json"
        return _wordpiece(given) if is_vocabulary else load_tokenizer(hints.tokenizer)
    if file := _find(checkpoint.folders, "vocab.txt"):
        return _wordpiece(file)
    if file := _find(checkpoint.folders, "tokenizer.json"):
        return load_tokenizer(str(file.parent))
    raise UserError(
        f"{checkpoint.path} has no vocab.txt beside it. Put it there, or give model.tokenizer=FILE, "
        "FOLDER or HUB_ID (such as google-bert/bert-large-uncased)."
    )


def sidecar_files(checkpoint: Checkpoint, hints: Hints) -> list[Path]:
    """All that `read_config` and `read_tokenizer` may read from disk."""
    given = [Path(name) for name in (hints.config, hints.tokenizer) if name and Path(name).exists()]
    folders = {*checkpoint.folders, *(path if path.is_dir() else path.parent for path in given)}
    patterns = ("*config.json", "vocab.txt", "tokenizer.json")
    found = sorted(file for folder in folders for pattern in patterns for file in folder.glob(pattern))
    return [file for file in (*found, *given) if file.is_file()]


def write_config(file: Path, folder: Path) -> None:
    """A transformers config from ERNIE's or BERT's own JSON file, which names no model type."""
    values = _read_object(file)
    implied: dict[str, Any] = {"model_type": "bert"}
    if file.name.startswith("ernie"):  # Its code fixes these, where transformers has other defaults.
        implied = {"model_type": "ernie", "layer_norm_eps": PADDLE_EPSILON}
        if isinstance(width := values.get("hidden_size"), int):
            implied["intermediate_size"] = 4 * width
        if types := values.pop("sent_type_vocab_size", None):
            values["type_vocab_size"] = types
    atomic.write_json(folder / "config.json", implied | values)


def write_tokenizer(vocabulary: Path, folder: Path) -> None:
    _wordpiece(vocabulary).save_pretrained(folder)


def _find(folders: Iterable[Path], *names: str) -> Path | None:
    return next(filter(Path.is_file, (folder / name for folder in folders for name in names)), None)


def _wordpiece(file: Path) -> Any:
    from transformers import BertTokenizer

    vocabulary = _read_vocabulary(file)
    if absent := [token for token in _SPECIAL_TOKENS if token not in vocabulary]:
        raise UserError(f"{file} is not a BERT vocabulary: it lacks {', '.join(absent)}.")
    options = file.with_name("tokenizer_config.json")
    stated = _read_object(options).get("do_lower_case") if options.is_file() else None
    lower = not is_cased(vocabulary) if stated is None else bool(stated)
    return BertTokenizer(vocab=vocabulary, do_lower_case=lower)


def _read_vocabulary(file: Path) -> dict[str, int]:
    """A token on each line; ERNIE adds a tab and the id."""
    try:
        lines = file.read_text(encoding="utf-8-sig").rstrip("\n").split("\n")  # Tokens include U+2028.
    except UnicodeDecodeError as error:
        raise UserError(f"{file} is not UTF-8 text: {error}.") from None
    tokens: dict[int, str] = {}
    for number, line in enumerate(lines):
        token, _, stated = line.partition("\t")
        if stated and not (stated.strip().isdecimal() and len(stated) < 10):
            raise UserError(f"{file}, line {number + 1}: {stated!r:.40} after the tab is not an id.")
        if (index := int(stated or number)) in tokens:
            raise UserError(f"{file}, line {number + 1}: the id {index} is already {tokens[index]!r:.40}.")
        tokens[index] = token
    return {token: index for index, token in tokens.items()}


def _read_object(file: Path) -> dict[str, Any]:
    if not isinstance(values := read_json(file), dict):
        raise UserError(f"{file} should hold a JSON object of settings.")
    return values
