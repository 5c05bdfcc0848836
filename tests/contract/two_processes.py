"""Runs several commands on the same two processes, so that they import PyTorch only once."""

import json
import sys
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

from bertlab.composition.request import Request
from bertlab.runs.logs import configure_logging
from bertlab.settings import validate
from bertlab.training.world import launch


def prepared(name, *overrides):
    command = import_module(f"bertlab.commands.{name}").COMMAND
    return command, validate(command.schema, command.configure(Request(name, command.schema, overrides)))


def main():
    configure_logging()
    commands = json.loads(Path(sys.argv[1]).read_text())
    with launch(prepared(*commands[0])[1]) as world:

        def in_this_world(workflow, settings):
            workflow(settings, world)
            world.exchange(None)

        with patch("bertlab.workflows.recording.run_and_report", in_this_world):
            for arguments in commands:
                command, settings = prepared(*arguments)
                command.run(settings)


if __name__ == "__main__":
    main()
