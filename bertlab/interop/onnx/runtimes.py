"""The libraries that run a graph. Only this module imports them, with their telemetry turned off."""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from bertlab.errors import UserError, first_line

Arrays = Mapping[str, np.ndarray]
Session = Callable[[Arrays], Sequence[np.ndarray]]  # It ignores inputs that its graph does not take.

RUNTIMES = ("onnxruntime", "openvino")
# OpenVINO's bindings set themselves up on their first use, and deadlock if two threads do that at once.
_FIRST_CALL = threading.Lock()

# Both would report to their makers from their import on, whoever imports them. These are their own switches.
os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1")


def installed_runtimes() -> list[str]:
    return [name for name in RUNTIMES if find_spec(name)]


def open_session(graph: Path, runtime: str, threads: int, streams: int = 1) -> Session:
    """It takes `streams` calls at a time, each of which works on `threads` cores."""
    library = import_module(runtime)
    try:
        return (_openvino if runtime == "openvino" else _onnxruntime)(library, graph, threads, streams)
    except Exception as error:  # ONNX Runtime's have no common base.
        raise UserError(f"{runtime} cannot open {graph}: {first_line(error)}") from error


def _onnxruntime(onnxruntime: Any, graph: Path, threads: int, _streams: int) -> Session:
    onnxruntime.disable_telemetry_events()  # For a program that had imported it before.
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Or idle threads keep their cores.
    slow = ["SkipLayerNormFusion"]  # It takes several times as long as the two operators that it joins.
    session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"], disabled_optimizers=slow)
    inputs = [one.name for one in session.get_inputs()]
    return lambda feed: session.run(None, {name: feed[name] for name in inputs})


@cache
def _core(openvino: Any) -> Any:
    """One for the whole process. Each sets up a stack for signal handlers, and freeing two of them in the
    wrong order leaves one that is gone, so that the next signal is a segmentation fault.
    """
    return openvino.Core()


def _openvino(openvino: Any, graph: Path, threads: int, streams: int) -> Session:
    settings = {
        "INFERENCE_NUM_THREADS": threads * streams,
        "NUM_STREAMS": streams,
        "INFERENCE_PRECISION_HINT": "f32",  # It would choose bf16 where the CPU has that, past any gate.
        "ENABLE_CPU_PINNING": False,
    }
    model, own = _core(openvino).compile_model(graph, "CPU", settings), threading.local()
    inputs = [one.get_node().get_friendly_name() for one in model.inputs]

    def run(feed: Arrays) -> Sequence[np.ndarray]:
        if hasattr(own, "request"):
            return own.request.infer([feed[name] for name in inputs]).to_tuple()
        with _FIRST_CALL:
            own.request = model.create_infer_request()
            return run(feed)

    return run


def usable_cores() -> int:
    """OMP_NUM_THREADS, or else those that this process may run on, within a container's quota."""
    if (given := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() and int(given):
        return int(given)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text(encoding="ascii").split())
    except (OSError, ValueError):  # Without a quota, it says "max".
        return cores
    return min(cores, max(1, quota // period))
