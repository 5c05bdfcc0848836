"""Runs several commands on the same two processes, so that they import PyTorch only once."""

import json
import sys
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

from bertlab.compose.request import Request
from bertlab.config.schema import validate
from bertlab.runs.logs import configure_logging
from bertlab.training import module
from bertlab.training.runtime.world import launch
from tests.gpu.conftest import flash_on_a_cpu


def prepared(name, *overrides):
    command = import_module(f"bertlab.commands.{name}").COMMAND
    return command, validate(command.schema, command.configure(Request(name, command.schema, overrides)))


def without_pickles(training_step):
    def checked(learner, *arguments):
        # Outcomes are gathered between updates, which on a CPU is after each.
        with patch("torch.distributed.all_gather_object", None), patch.dict(module.UPDATES_AHEAD, cpu=20):
            return training_step(learner, *arguments)

    return checked


def main():
    configure_logging()
    module.Learner.training_step = without_pickles(module.Learner.training_step)
    commands = json.loads(Path(sys.argv[1]).read_text())
    with launch(prepared(*commands[0])[1]) as world:

        def in_this_world(workflow, settings):
            workflow(settings, world)
            world.exchange(None)

        with patch("bertlab.reports.recording.run_and_report", in_this_world):
            for arguments in commands:
                command, settings = prepared(*arguments)
                with flash_on_a_cpu() if "cuda_graphs=true" in arguments else nullcontext():
                    command.run(settings)


if __name__ == "__main__":
    main()
