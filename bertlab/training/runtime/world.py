"""The processes of one run, and how they agree with each other."""

import os
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from bertlab.config.settings import RunSettings
from bertlab.errors import Interrupted, OutOfMemory, RunError, UserError, counted
from bertlab.training.runtime.process import Signals

T = TypeVar("T")

# The first process may tokenize, or wait for a teacher, for hours. A dead peer is noticed at once.
_PATIENCE = timedelta(days=2)
_NUMBERS_PER_MESSAGE = 14
_SHARED_ERRORS = (UserError, RunError, Interrupted)


@dataclass
class World:
    device: torch.device
    rank: int = 0
    devices: int = 1  # On each node.
    nodes: int = 1
    cluster: Any = None  # Lightning's description of how the processes were started.
    signals: Signals = field(default_factory=Signals)
    stop_signal: int | None = None  # A signal that any process had received at the last exchange.
    _group: Any = None
    _failure: BaseException | None = None

    @property
    def size(self) -> int:
        return self.devices * self.nodes

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def pass_size(self, batch_size: int, micro_batch_size: int | str | None) -> int:
        """The examples in a forward pass without gradients: as chosen, or this process's share of a batch."""
        return micro_batch_size if isinstance(micro_batch_size, int) else -(-batch_size // self.size)

    def exchange(self, value: T) -> list[T]:
        """Every process's value, by rank. It is sent between hosts and never waits for a device.

        All agreement goes through this call and `add_up`, so a process that fails can tell the others by
        answering their next call, whichever that is, with its error.
        """
        return (
            self._gather(value)
            if self._meet(needs_objects=value is not None) is None
            else [value] * self.size
        )

    def add_up(self, amounts: Mapping[str, float]) -> Counter[str]:
        """The sums over all processes. Nothing is pickled, so an update can afford this."""
        names = sorted(amounts)
        fits = len(names) < _NUMBERS_PER_MESSAGE
        numbers = [zlib.crc32(" ".join(names).encode()), *(amounts[name] for name in names)]
        table = self._meet(numbers if fits else [], needs_objects=not fits)
        if table is None or len({row[0] for row in table}) > 1:  # The latter: their names differ.
            totals: Counter[str] = Counter()
            for own in self._gather(dict(amounts)):
                totals.update(own)
            return totals
        return Counter({name: sum(row[place] for row in table) for place, name in enumerate(names, 1)})

    def on_first(self, work: Callable[[], T]) -> T:
        """Run `work` in the first process only, and give all its result."""
        return self.exchange(work() if self.is_first else None)[0]  # type: ignore[return-value]

    def firsts_number(self, number: float) -> float:
        """The first process's `number`, as cheaply as `add_up`."""
        return self.add_up({"number": number if self.is_first else 0})["number"]

    def stop_if_signalled(self) -> None:
        self.exchange(None)
        if self.stop_signal is not None:
            raise Interrupted(self.stop_signal)

    @contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """Make an expected error in any process the error of all."""
        try:
            yield
        except OutOfMemory:
            raise  # The others are waiting for gradients, not for an exchange.
        except _SHARED_ERRORS as error:
            if self._failure is None:
                self._failure = error
                self.exchange(None)
            raise

    def _meet(self, numbers: Sequence[float] = (), *, needs_objects: bool) -> list[list[float]] | None:
        """Every process's numbers, or None if all must go on to `_gather`.

        The message has one size, so any call can answer any other.
        """
        own = [needs_objects or self._failure is not None, self.signals.received or 0, *numbers]
        table = [own]
        if self._group is not None:
            messages = torch.zeros(self.size, 2 + _NUMBERS_PER_MESSAGE, dtype=torch.float64)
            messages[self.rank, : len(own)] = torch.tensor(own, dtype=torch.float64)
            dist.all_reduce(messages, group=self._group)
            table = messages.tolist()
        self.stop_signal = next((int(row[1]) for row in table if row[1]), None)
        return None if any(row[0] for row in table) else [row[2:] for row in table]

    def _gather(self, value: T) -> list[T]:
        messages: list[Any] = [(value, self._failure)] * self.size
        if self._group is not None:
            dist.all_gather_object(messages, messages[0], group=self._group)
        values, failures = zip(*messages, strict=True)
        if self._failure is None and (failure := next(filter(None, failures), None)):
            self._failure = failure
            raise failure
        return list(values)


def choose_device(accelerator: str) -> torch.device:
    if accelerator == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    name = "cuda" if accelerator == "gpu" else accelerator
    kind = name.partition(":")[0]
    if kind not in ("cpu", "cuda", "mps") or not getattr(torch, kind).is_available():
        raise UserError(f"accelerator={accelerator}, but PyTorch finds no such device. Use accelerator=cpu.")
    return torch.device(name)


@contextmanager
def launch(settings: RunSettings, *, starts_processes: bool = True) -> Iterator[World]:
    """Start the other processes, or join those that torchrun or SLURM started."""
    world = _connect(settings, starts_processes)
    with ExitStack() as stack:
        stack.enter_context(world.signals.handled())
        if world.size > 1:  # An exception at an arbitrary point would leave the others waiting.
            stack.enter_context(world.signals.deferred())
        try:
            with world.sharing_errors():
                yield world
                world.exchange(None)
        except _SHARED_ERRORS as error:
            # Only the first process reports. A launcher that saw another fail would kill it halfway.
            if world.is_first or isinstance(error, OutOfMemory) or not starts_processes:
                raise
    if world.size > 1:
        dist.destroy_process_group()


def _connect(settings: RunSettings, starts_processes: bool) -> World:
    device = choose_device(settings.accelerator)
    available = torch.cuda.device_count() if device.type == "cuda" else None
    devices, nodes = (available or 1) if settings.devices == "auto" else settings.devices, settings.nodes
    if started := _started_externally():
        if (devices * nodes == 1) or settings.devices == "auto":
            devices, nodes = started
        elif (devices, nodes) != started:
            raise UserError(
                f"devices={devices} nodes={nodes}, but the launcher started devices={started[0]} "
                f"nodes={started[1]}. Make them agree, or leave out both keys."
            )
    elif nodes > 1 and "MASTER_ADDR" not in os.environ:
        raise UserError(f"nodes={nodes} needs torchrun, srun, or MASTER_ADDR, MASTER_PORT and NODE_RANK.")
    if available is not None and devices > available:
        advice = " Each process must see all of its node's, as with SLURM's --gpus-per-node." * bool(started)
        raise UserError(f"devices={devices}, but PyTorch finds {counted(available, 'GPU')}.{advice}")
    if devices * nodes == 1:
        return World(device)
    if not (started or starts_processes):  # Each new process would run the whole calling program again.
        raise UserError(f"devices={devices} in Python needs a script that torchrun or srun starts.")

    from lightning_fabric import Fabric
    from lightning_fabric.plugins import environments

    cluster: Any = environments.LightningEnvironment()
    if environments.TorchElasticEnvironment.detect():
        cluster = environments.TorchElasticEnvironment()
    elif started:
        os.environ["SLURM_NTASKS_PER_NODE"] = str(devices)  # Lightning needs it, and `srun -n` sets none.
        cluster = environments.SLURMEnvironment(auto_requeue=False)
    fabric = Fabric(
        accelerator=device.type, devices=devices, num_nodes=nodes, strategy="ddp", plugins=cluster
    )
    fabric.launch()
    try:
        hosts = dist.new_group(backend="gloo", timeout=_PATIENCE)
    except RuntimeError as error:  # Gloo finds its own address, apart from NCCL, and may settle on loopback.
        raise RunError(
            f"The processes cannot reach each other through Gloo: {error}\nSet GLOO_SOCKET_IFNAME to the "
            "network interface that connects the machines, such as eth0."
        ) from error
    return World(fabric.device, fabric.global_rank, devices, nodes, cluster, _group=hosts)


def _started_externally() -> tuple[int, int] | None:
    """The processes per node and the nodes, if a launcher started several processes."""
    env = os.environ
    if "TORCHELASTIC_RUN_ID" in env:
        return int(env["LOCAL_WORLD_SIZE"]), int(env["WORLD_SIZE"]) // int(env["LOCAL_WORLD_SIZE"])
    # SLURM_NTASKS is the allocation's, and is also set in a batch script or a shell, which are one process.
    if (tasks := int(env.get("SLURM_STEP_NUM_TASKS", 1))) > 1 and "SLURM_PTY_PORT" not in env:
        nodes = int(env.get("SLURM_STEP_NUM_NODES", 1))
        if tasks % nodes:
            raise UserError(f"srun started {tasks} tasks on {nodes} nodes. Give it --ntasks-per-node.")
        return tasks // nodes, nodes
    return None
