"""The start of the program. It imports next to nothing, because it may start the process again."""

import sys
from typing import NoReturn

from bertlab.training.process import restart_without_thread_cache, tune_before_imports

_COMMANDS_THAT_TRAIN = ("train", "pretrain", "benchmark")


def run(*command: str) -> NoReturn:
    arguments = [*command, *sys.argv[1:]]
    if arguments and arguments[0] in _COMMANDS_THAT_TRAIN:
        restart_without_thread_cache()
    tune_before_imports()
    from bertlab.cli import main

    sys.exit(main(arguments))
