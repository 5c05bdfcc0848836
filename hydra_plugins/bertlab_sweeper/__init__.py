"""bertlab's Hydra sweeper. Every Hydra program imports this module, so it imports nothing of bertlab's."""

from collections.abc import Sequence

from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn
from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig


class BertlabSweeper(Sweeper):
    """Hands numbered tasks to the launcher: the jobs of a grid, or the workers of a search.

    Only the number travels through Hydra, so no setting or credential reaches a launcher's logs.
    """

    def __init__(self, tasks: int) -> None:
        self._tasks = tasks

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        self.hydra_context, self.config = hydra_context, config
        self.launcher = Plugins.instance().instantiate_launcher(hydra_context, task_function, config)

    def sweep(self, arguments: list[str]) -> Sequence[JobReturn]:
        assert self.launcher is not None
        return self.launcher.launch([[f"number={number}"] for number in range(self._tasks)], 0)
