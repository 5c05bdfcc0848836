"""Foreign checkpoints wherever a model is named: each is converted once, into the cache."""

import hashlib
import logging
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from bertlab import resources
from bertlab.config.settings import Hints, ModelSettings
from bertlab.interop.convert.conversion import convert
from bertlab.interop.convert.sidecars import write_config, write_tokenizer
from bertlab.interop.convert.sources import Checkpoint
from bertlab.models.io.stored import StoredModel
from bertlab.runs import atomic
from bertlab.runs.folder import RunFolder

log = logging.getLogger(__name__)


def open_model(location: str) -> StoredModel:
    """A run, a model folder, a Hub id or a foreign checkpoint."""
    return StoredModel.open(_transformers_location(location, Hints()))


def with_converted_weights(settings: ModelSettings) -> ModelSettings:
    """The settings to load a starting model by. A run's config keeps the user's own."""
    if settings.pretrained is None:
        return _with_converted_files(settings)
    hints = Hints(**settings.model_dump(include=set(Hints.model_fields)))
    location = _transformers_location(settings.pretrained, hints)
    if location == settings.pretrained:
        return _with_converted_files(settings)
    return settings.but(pretrained=location, config=None, tokenizer=None)  # The folder has taken them in.


def _with_converted_files(settings: ModelSettings) -> ModelSettings:
    """From a lone JSON config and a vocab.txt, which by default lies beside it."""
    config, vocabulary = Path(settings.config or ""), Path(settings.tokenizer or "")
    if config.suffix == ".json" and config.is_file():
        vocabulary = vocabulary if settings.tokenizer else config.with_name("vocab.txt")
        settings = settings.but(config=_converted_file(config, write_config))
    if vocabulary.suffix == ".txt" and vocabulary.is_file():
        settings = settings.but(tokenizer=_converted_file(vocabulary, write_tokenizer))
    return settings


def _converted_file(file: Path, write: Callable[[Path, Path], None]) -> str:
    contents = [one.read_bytes() for one in (file, file.with_name("tokenizer_config.json")) if one.is_file()]
    key = hashlib.sha256(ascii([resources.VERSION, file.name, contents]).encode()).hexdigest()[:24]
    return _cached(key, lambda folder: write(file, folder))


def _cached(key: str, fill: Callable[[Path], None]) -> str:
    folder = resources.cache_root() / "converted" / key
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):  # The processes of a run arrive together.
        if not folder.is_dir():
            with atomic.atomic_path(folder) as aside:
                aside.mkdir()
                fill(aside)
    return str(folder)


def _transformers_location(location: str, hints: Hints) -> str:
    path = Path(location)
    is_older_transformers = (path / "config.json").is_file() and any(path.glob("pytorch_model*.bin"))
    if not path.exists() or RunFolder(path).exists() or is_older_transformers:
        return location
    if (checkpoint := Checkpoint.find(path.absolute())) is None:
        return location

    def fill(folder: Path) -> None:
        log.info("Converted the %s checkpoint %s.", convert(checkpoint, folder, hints).system, location)

    return _cached(_content_key(checkpoint, hints), fill)


def _content_key(checkpoint: Checkpoint, hints: Hints) -> str:
    """A hash of all that a conversion may read."""
    given = [Path(name) for name in (hints.config, hints.tokenizer) if name and Path(name).exists()]
    folders = {checkpoint.path, checkpoint.path.parent, *given, *(p.parent for p in given if p.is_file())}
    patterns = ("*config.json", "vocab.txt", "tokenizer.json")
    companions = sorted(file for folder in folders for pattern in patterns for file in folder.glob(pattern))
    digest = hashlib.sha256(f"{resources.VERSION} {hints.model_dump_json()}".encode())
    for file in filter(Path.is_file, [*checkpoint.files, *companions, *given]):
        with file.open("rb") as content:
            digest.update(ascii(file.name).encode() + hashlib.file_digest(content, "sha256").digest())
    return digest.hexdigest()[:24]
