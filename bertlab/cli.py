"""The command line: arguments in, exit status out."""

import argparse
import errno
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

import yaml

from bertlab.commands import SUMMARIES, Command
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
    if name not in SUMMARIES:
        raise UserError(f"There is no command {name}. {did_you_mean(name, SUMMARIES)}")
    command: Command = import_module(f"bertlab.commands.{name}").COMMAND

    parser = _parser(name, command)
    options, unknown = parser.parse_known_intermixed_args(rest)
    if unknown:
        raise UserError(
            f"bertlab {name} has no flag {unknown[0]}. Settings are written as key=value, and "
            f"`bertlab {name} --help` lists them."
        )
    request = Request(
        name,
        command.schema,
        tuple(options.overrides),
        config_dirs=tuple(path.absolute() for path in options.config_dir),
        config_path=options.config_path and options.config_path.absolute(),
        config_name=options.config_name,
        multirun=options.multirun,
    )
    if options.help:
        print(parser.format_help(), describe(request), sep="\n")
        return 0
    if request.multirun:
        if options.cfg:
            raise UserError("--cfg prints one config, and a sweep has many. Leave out -m.")
        from bertlab.sweep.multirun import multirun

        return multirun(request, command.configure)
    config = command.configure(request)
    if options.cfg:
        print(yaml.safe_dump(config, sort_keys=False, allow_unicode=True), end="")
        return 0
    from bertlab.sweep.supervision import follow_worker

    follow_worker()
    command.run(validate(command.schema, config))
    return 0


def _parser(name: str, command: Command) -> argparse.ArgumentParser:
    examples = "\n".join(f"  bertlab {name} {example}".rstrip() for example in command.examples)
    parser = argparse.ArgumentParser(
        prog=f"bertlab {name}",
        description=f"{SUMMARIES[name][0].upper()}{SUMMARIES[name][1:]}.\n\nexamples:\n{examples}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        add_help=False,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("overrides", nargs="*", metavar="key=value", help="a config key or group, in Hydra's syntax")
    add("-h", "--help", action="store_true", help="show this text")
    add("-m", "--multirun", action="store_true", help="sweep over values, as in lr=2e-5,5e-5")
    add("-c", "--cfg", choices=["job"], help="print the config instead of running")
    add("--resolve", action="store_true", help=argparse.SUPPRESS)  # Hydra's flag; --cfg always resolves.
    add("-cd", "--config-dir", type=Path, action="append", default=[], metavar="DIR", help="your own groups")
    add("-cp", "--config-path", type=Path, metavar="DIR", help="where the root config is, such as a run")
    add("-cn", "--config-name", metavar="NAME", help="the root config's name")
    return parser


def _fail(status: int, message: str) -> int:
    print(message, file=sys.stderr)
    return status
