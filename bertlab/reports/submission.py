"""The zip that the GLUE server takes."""

from collections.abc import Sequence
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

from bertlab.errors import UserError
from bertlab.runs import atomic

_NAMES = ("CoLA", "SST-2", "MRPC", "STS-B", "QQP", "MNLI-m", "MNLI-mm", "QNLI", "RTE", "WNLI", "AX")


def write_submission(folders: Sequence[Path], out: Path, *, overwrite: bool) -> dict[str, Path]:
    """Gather the eleven files from the runs in or under `folders`, and say where each came from."""
    if out.exists() and (out.is_dir() or not overwrite):
        raise UserError(f"{out} exists. Give another out=FILE.zip, or overwrite=true.")
    found = {
        f"{name}.tsv": sorted(
            {file.resolve() for folder in folders for file in folder.rglob(f"predictions/{name}.tsv")}
        )
        for name in _NAMES
    }
    if missing := [name for name, files in found.items() if not files]:
        raise UserError(
            f"No run under {', '.join(map(str, folders))} has {', '.join(missing)}. Write each with "
            "`bertlab eval checkpoint=RUN split=test`; an MNLI run also gives AX."
        )
    for name, files in found.items():
        if len({file.read_bytes() for file in files}) > 1:
            raise UserError(
                f"Several runs have a {name}: {', '.join(map(str, files))}. List one in runs=[...]."
            )
    with atomic.atomic_path(out) as aside, ZipFile(aside, "w", ZIP_DEFLATED) as archive:
        for name, files in found.items():
            archive.write(files[0], name)
    return {name: files[0] for name, files in found.items()}
