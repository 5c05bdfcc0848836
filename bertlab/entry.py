"""The start of the program."""

import sys
from typing import NoReturn

from bertlab.training.runtime.process import tune_before_imports


def run(*command: str) -> NoReturn:
    tune_before_imports()
    from bertlab.cli import main

    sys.exit(main([*command, *sys.argv[1:]]))
