"""A run or a model may come from anyone, so nothing that its files name is imported unchecked."""

import os
import site
import sys
from collections.abc import Iterator, Mapping
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from bertlab.errors import UserError
from bertlab.runs.folder import RunFolder

TARGET, OBJECT = "_target_", "_object_"  # A part's class by its name, and a part that Python has handed over.


def named_code(config: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each `_target_` at any depth, with its key."""
    children = config.items() if isinstance(config, Mapping) else enumerate(config)
    for name, value in children:
        if name == TARGET:
            yield f"{prefix}{name}", value
        elif isinstance(value, Mapping | list | tuple):
            yield from named_code(value, f"{prefix}{name}.")


def check_stored_task(target: Any, location: str | Path) -> None:
    """A task's module must be imported already, installed, or on PYTHONPATH, and lie outside `location`."""
    module = str(target).rpartition(".")[0]
    package = module.partition(".")[0]
    if module in sys.modules or not package.isidentifier() or (found := _origin(package)) is None:
        return  # Nothing new would run.
    received = _received_folder(Path(location).resolve())
    if package in sys.stdlib_module_names or "__main__" in module.split("."):
        fault = "belongs to the standard library or is a program"
    elif any(path.is_relative_to(received) for path in found) and package != "bertlab":
        fault = "lies inside that folder"
    elif package not in sys.modules and found != _origin_outside_working_directory(package):
        fault = "is found only through the working directory"
    else:
        return
    raise UserError(
        f"{location} names the task {target}, which {fault}, so it is not imported. If you trust that code, "
        "install it, or put a copy in a folder of your own on PYTHONPATH."
    )


def _received_folder(path: Path) -> Path:
    """All that came with a model: its whole run, if it lies in one."""
    run = path.parent if path.is_file() or path.name == "model" else path
    while {"snapshots", "checkpoints", "lightning"} & {run.name, run.parent.name}:
        run = run.parent
    return run if RunFolder(run).exists() else path


def _origin(package: str) -> list[Path] | None:
    """Where Python would import it from; None if it is not to be found."""
    try:
        return _paths(find_spec(package))  # For a top-level name, this imports nothing.
    except ValueError:  # An imported module without a spec, such as __main__.
        return []


def _origin_outside_working_directory(package: str) -> list[Path] | None:
    chosen = [*os.environ.get("PYTHONPATH", "").split(os.pathsep), *site.getsitepackages()]
    on_purpose = {Path(entry).resolve() for entry in chosen if entry}
    entries = [
        one for one in sys.path if Path(one).resolve() in on_purpose or Path(one).resolve() != Path.cwd()
    ]
    specs = (finder.find_spec(package, entries if finder is PathFinder else None) for finder in sys.meta_path)
    return _paths(next(filter(None, specs), None))


def _paths(spec: ModuleSpec | None) -> list[Path] | None:
    if spec is None:
        return None
    return [Path(one).resolve() for one in spec.submodule_search_locations or filter(None, [spec.origin])]
