"""Reads back the files of offline W&B runs."""

import json
import struct
from dataclasses import dataclass, field
from pathlib import Path

from wandb.proto.wandb_internal_pb2 import Record

# W&B would otherwise examine the machine and its cloud provider.
NO_PROBES = {f"WANDB_X_DISABLE_{what}": "true" for what in ("STATS", "MACHINE_INFO")}

_BLOCK, _FILE_HEADER = 32768, 7
_CHUNK_HEADER = struct.Struct("<IHB")  # Checksum, length and kind, as in LevelDB's log.
_WHOLE, _LAST = 1, 4


@dataclass
class OfflineRun:
    id: str
    project: str
    name: str
    group: str
    job_type: str
    config: dict
    history: list = field(default_factory=list)
    summary: dict = field(default_factory=dict)
    tags: list = field(default_factory=list)
    notes: str = ""
    exit_code: int | None = None  # None if the run was never closed.


def offline_runs(folder):
    return [_read(file) for file in sorted(Path(folder).glob("wandb/offline-run-*/*.wandb"))]


def _read(file):
    records = list(_records(file.read_bytes()))
    first = next(record.run for record in records if record.HasField("run"))
    run = OfflineRun(first.run_id, first.project, first.display_name, first.run_group, first.job_type, {})
    run.config, run.tags, run.notes = _values(first.config.update), list(first.tags), first.notes
    for record in records:
        if record.HasField("history"):
            run.history.append(_values(record.history.item))
        elif record.HasField("summary"):
            run.summary |= _values(record.summary.update)
        elif record.HasField("exit"):
            run.exit_code = record.exit.exit_code
    return run


def _values(items):
    values = {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}
    return {key: value for key, value in values.items() if not key.startswith("_")}


def _records(data):
    position, pending = _FILE_HEADER, b""
    while position + _CHUNK_HEADER.size <= len(data):
        if (room := _BLOCK - position % _BLOCK) < _CHUNK_HEADER.size:
            position += room
            continue
        _, length, kind = _CHUNK_HEADER.unpack_from(data, position)
        position += _CHUNK_HEADER.size + length
        pending += data[position - length : position]
        if kind in (_WHOLE, _LAST):
            yield Record.FromString(pending)
            pending = b""
