"""Foreign checkpoints wherever a model is named: each is converted once, into the cache."""

import hashlib
import logging
from collections.abc import Callable, Iterable
from pathlib import Path

from filelock import FileLock

from bertlab import resources
from bertlab.config.settings import Hints, ModelSettings
from bertlab.interop.exported import ExportedModel
from bertlab.interop.onnx.manifest import is_export
from bertlab.models.io.stored import StoredModel
from bertlab.runs import atomic
from bertlab.runs.folder import RunFolder

log = logging.getLogger(__name__)


def open_model(location: str) -> StoredModel:
    """A run, a model folder, a Hub id or a foreign checkpoint."""
    return StoredModel.open(_converted_checkpoint(location, Hints()) or location)


def open_checkpoint(location: str) -> StoredModel:
    """For a command that only runs its model, and so takes an export too, or a compression's."""
    if is_export((run := RunFolder(Path(location))).export) and run.command() == "compress":
        location = str(run.export)
    return ExportedModel.open(location) if is_export(location) else open_model(location)


def with_converted_weights(settings: ModelSettings) -> ModelSettings:
    """The settings to load a starting model by. A run's config keeps the user's own."""
    from bertlab.interop.convert.sidecars import write_config, write_tokenizer

    hints = Hints(**settings.model_dump(include=set(Hints.model_fields)))
    if settings.pretrained and (folder := _converted_checkpoint(settings.pretrained, hints)):
        return settings.but(pretrained=folder, config=None, tokenizer=None)  # The folder has taken them in.
    # A lone JSON config, and a vocab.txt, which by default lies beside it.
    config, vocabulary = Path(settings.config or ""), Path(settings.tokenizer or "")
    if config.suffix == ".json" and config.is_file():
        vocabulary = vocabulary if settings.tokenizer else config.with_name("vocab.txt")
        settings = settings.but(config=_converted_file(config, write_config))
    if vocabulary.suffix == ".txt" and vocabulary.is_file():
        settings = settings.but(tokenizer=_converted_file(vocabulary, write_tokenizer))
    return settings


def _converted_checkpoint(location: str, hints: Hints) -> str | None:
    """None for what transformers reads as it is, and for a run, whose model is meant."""
    from bertlab.interop.convert.conversion import convert
    from bertlab.interop.convert.sidecars import sidecar_files
    from bertlab.interop.convert.sources import Checkpoint

    path = Path(location)
    is_pickled_transformers = (path / "config.json").is_file() and any(path.glob("pytorch_model*.bin"))
    if not path.exists() or RunFolder(path).exists() or is_pickled_transformers:
        return None
    if (checkpoint := Checkpoint.find(path.absolute())) is None:
        return None

    def fill(folder: Path) -> None:
        log.info("Converted the %s checkpoint %s.", convert(checkpoint, folder, hints).system, location)

    return _cached([*checkpoint.files, *sidecar_files(checkpoint, hints)], fill, hints.model_dump_json())


def _converted_file(file: Path, write: Callable[[Path, Path], None]) -> str:
    sources = filter(Path.is_file, [file, file.with_name("tokenizer_config.json")])
    return _cached(sources, lambda folder: write(file, folder))


def _cached(sources: Iterable[Path], fill: Callable[[Path], None], options: str = "") -> str:
    """The folder that `fill` makes of these files, under a hash of their content."""
    digest = hashlib.sha256(f"{resources.VERSION} {options}".encode())
    for file in sources:
        with file.open("rb") as content:
            digest.update(ascii(file.name).encode() + hashlib.file_digest(content, "sha256").digest())
    folder = resources.cache_root() / "converted" / digest.hexdigest()[:24]
    with FileLock(folder.with_suffix(".lock")):  # The processes of a run arrive together.
        if not folder.is_dir():
            with atomic.atomic_path(folder) as temporary:
                temporary.mkdir()
                fill(temporary)
    return str(folder)
