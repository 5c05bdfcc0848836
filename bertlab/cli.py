"""The command line: arguments in, exit status out."""

import errno
import os
import re
import signal
import sys
from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec

from bertlab.commands import SUMMARIES, Command
from bertlab.compose import hydra_settings
from bertlab.compose.flags import complete, read_flags, show_config, show_hydra_help, show_info
from bertlab.compose.help import describe
from bertlab.compose.request import Request
from bertlab.config.schema import validate
from bertlab.errors import Interrupted, RunError, UserError, did_you_mean
from bertlab.resources import VERSION
from bertlab.runs.atomic import is_out_of_space
from bertlab.runs.logs import configure_logging

_OF_A_BAD_PATH = (
    *(errno.EACCES, errno.EPERM, errno.EROFS, errno.EEXIST, errno.ENOENT),
    *(errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG, errno.ELOOP),
)


def main(arguments: Sequence[str] | None = None) -> int:
    """0 on success, 2 for a mistake in the command or its input, and another status for a failed run."""
    configure_logging()
    try:
        return _run(list(sys.argv[1:] if arguments is None else arguments))
    except UserError as error:
        return _fail(2, f"Error: {error}")
    except RunError as error:
        return _fail(1, f"Failed: {error}")
    except Interrupted as interruption:
        return 128 + interruption.signal_number
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except ModuleNotFoundError as error:
        if find_spec("torch"):
            raise
        return _fail(
            2, f"Error: This needs {error.name}, and this install only runs exports. Use a full one."
        )
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else error
        if is_out_of_space(error):
            return _fail(1, f"Failed: {cause}. Free some space; the files written before are whole.")
        if error.errno in _OF_A_BAD_PATH:
            return _fail(2, f"Error: {cause}. Choose another path.")
        raise


def _run(arguments: list[str]) -> int:
    if not arguments or arguments[0] in ("-h", "--help"):
        commands = "\n".join(f"  {name:<12}{summary}" for name, summary in SUMMARIES.items())
        print(f"usage: bertlab COMMAND [key=value ...]\n\n{commands}\n\nEach command has its own --help.")
        return 0
    name, *rest = arguments
    if name == "--version":
        print(f"bertlab {VERSION}")
        return 0
    if name in ("-sc", "--shell-completion", "--hydra-help"):  # These serve all commands alike.
        name, rest = "train", arguments
    if name not in SUMMARIES:
        raise UserError(f"There is no command {name}. {did_you_mean(name, SUMMARIES)}")
    command = _command(name)
    flags, request = read_flags(name, command.schema, rest)
    if flags.help:
        print(describe(request, SUMMARIES[name], command.examples))
    elif flags.hydra_help:
        show_hydra_help(request)
    elif flags.shell_completion:
        _complete(request, names_its_command=rest is arguments)
    elif flags.info:
        show_info(request, flags.info)
    elif flags.cfg:
        show_config(request, flags, command.preview(command.config(request)))
    elif hydra_settings.is_sweep(request):
        from bertlab.sweep.multirun import multirun

        return multirun(replace(request, multirun=True), command.configure)
    else:
        from bertlab.sweep.supervision import follow_worker

        hydra_settings.check_runs_once(request)
        config = command.config(request)
        os.environ.update(hydra_settings.environment(request, config))
        follow_worker()
        command.run(validate(command.schema, config))
    return 0


def _command(name: str) -> Command:
    return import_module(f"bertlab.commands.{name}").COMMAND


def _complete(request: Request, names_its_command: bool) -> None:
    """The shell's line starts with `bertlab COMMAND` or with `python train.py`."""
    _, second, *rest = re.split(
        r"\s+", os.environ.get("COMP_LINE", "").lstrip() or "bertlab train ", maxsplit=2
    )
    if not names_its_command:
        complete(request, "".join(rest))
    elif not rest:
        print(*(name for name in SUMMARIES if name.startswith(second)), sep="\n")
    elif second in SUMMARIES:
        complete(replace(request, command=second, schema=_command(second).schema), rest[0])


def _fail(status: int, message: str) -> int:
    print(message, file=sys.stderr)
    return status
