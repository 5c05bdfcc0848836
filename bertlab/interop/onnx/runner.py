"""An export's graphs in place of a network: rows of tokens in, logits out, and no PyTorch."""

import hashlib
import logging
import os
import platform
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from bertlab.errors import UserError
from bertlab.interop.onnx.manifest import ID_BYTES, Manifest
from bertlab.interop.onnx.reading import word_vectors_of
from bertlab.interop.onnx.runtimes import RUNTIMES, Arrays, Session, installed_runtimes, usable_cores
from bertlab.interop.onnx.streams import Streams
from bertlab.models.decomposed.layout import Segment, SegmentStore
from bertlab.models.kinds import PER_TOKEN
from bertlab.resources import cache_root
from bertlab.runs import atomic

log = logging.getLogger(__name__)

Row = Mapping[
    str, Any
]  # With the fields of `Tokens` and, if a prompt is not pooled, its length as `unpooled`.

_CLEAR_LEAD = 1.1  # So that noise does not choose between runtimes that are level.


class GraphRunner:
    """Any number of threads may call it. Up to `streams` calls run side by side."""

    def __init__(
        self,
        folder: str | Path,
        manifest: Manifest,
        batch_size: int = 32,
        runtime: str = "auto",
        threads: int | None = None,
    ) -> None:
        self.folder, self.manifest, self.layout = Path(folder).absolute(), manifest, manifest.layout
        self.batch_size, self.streams = batch_size, threads or usable_cores()
        self.runtime = self._chosen(
            os.environ.get("BERTLAB_RUNTIME") or runtime if runtime == "auto" else runtime
        )
        self.store: SegmentStore | None = None
        size = 1 if manifest.scales_by_batch else batch_size
        self._graphs = [
            Streams(self.folder / name, self.runtime, self.streams, size, manifest.pad_id)
            for name in manifest.graphs
        ]
        self._is_frozen = self.layout is not None and self.layout.join == "frozen"
        for graph in self._graphs[0 if self._is_frozen else -1 :]:
            graph.session(self.streams)  # A bad file is refused now, and the first answer is quick.

    def outputs(self, rows: Sequence[Row], one_core: bool = False) -> list[np.ndarray]:
        """For each row, what a network gives: [its sequences or its tokens, outputs]."""
        results = iter(self._graphs[-1].run(self.inputs(rows, one_core), self._logits, one_core))
        return [np.concatenate(list(islice(results, len(row["segment_lengths"]) // 2))) for row in rows]

    def inputs(self, rows: Sequence[Row], one_core: bool = False) -> list[Arrays]:
        """What the last graph takes for each sequence of these rows."""
        if self.layout is None:
            return [_inputs(tokens, row.get("unpooled", 0)) for row in rows for tokens, _ in _sequences(row)]
        side, live = self.layout.cached, self.layout.live
        parts = [np.split(tokens, [cut], 1) for row in rows for tokens, cut in _sequences(row)]
        passages = [Segment(side, pair[side == "second"].tobytes()) for pair in parts]
        wanted = list(dict.fromkeys(passages))
        questions = [Segment(live, pair[live == "second"].tobytes()) for pair in parts]
        asked = list(dict.fromkeys(questions))
        states = dict(self.store.read(wanted)) if self.store is not None else {}
        missing = [one for one in wanted if one not in states] + asked * self._is_frozen
        states.update(zip(missing, self.encode(missing, one_core), strict=True))
        feeds = {one: self._as_passage(one, states[one]) for one in wanted}
        for one in asked:
            feeds[one] = _inputs(one.array) | ({"states": states[one]} if self._is_frozen else {})
        return [
            feeds[question] | feeds[passage] for question, passage in zip(questions, passages, strict=True)
        ]

    def shaped(self, feed: Arrays) -> Arrays:
        """Each option passes as a question of its own."""
        has_options = self.manifest.head == "choice" and self.layout is None
        return {name: one[:, None] for name, one in feed.items()} if has_options else feed

    def encode(self, segments: Sequence[Segment], one_core: bool = False) -> list[np.ndarray]:
        """Each segment's states after the separated layers, [length, hidden]."""

        def states(session: Session, feed: Arrays) -> list[np.ndarray]:
            return _unpadded(session(feed)[0][..., : self.manifest.hidden_size], feed["attention_mask"])

        def inputs(segment: Segment) -> Arrays:
            assert self.layout is not None
            positions = self.layout.start_of(segment.side) + np.arange(segment.array.shape[1])
            return _inputs(segment.array) | {"position_ids": positions}

        return self._graphs[0].run(list(map(inputs, segments)), states, one_core)

    @cached_property
    def word_vectors(self) -> np.ndarray:
        """[vocabulary, hidden], of a decomposed model."""
        return word_vectors_of(self.folder / self.manifest.graphs[0])

    def _as_passage(self, segment: Segment, states: np.ndarray) -> dict[str, np.ndarray]:
        ids, states = segment.array[0], np.asarray(states, np.float32)
        if self.layout is not None and self.layout.join == "match":
            states = np.hstack([states, ids.astype("<u4").view(np.uint8).reshape(-1, ID_BYTES)])
        return {"passage_states": states, "passage_ids": ids, "passage_mask": np.ones_like(ids)}

    def _logits(self, session: Session, feed: Arrays) -> Iterable[np.ndarray]:
        """For each sequence, [1 or its tokens, outputs]."""
        head, outputs = self.manifest.head, session(self.shaped(feed))
        if head in PER_TOKEN:
            masks = [feed["attention_mask"]]
            if self.layout is not None:
                masks.insert(self.layout.cached == "second", feed["passage_mask"])
            logits = np.stack(outputs, 2) if head == "span" else outputs[0]
            return _unpadded(logits, np.concatenate(masks, 1))
        values = np.concatenate(outputs, 1)[:, None]
        if self.manifest.sigmoid and self.layout is None:  # The task applies it, as it does for a run.
            values = values.clip(np.finfo(np.float32).tiny, 1 - 2**-24)
            return np.log(values) - np.log1p(-values)
        return values

    def _chosen(self, wanted: str) -> str:
        if wanted not in ("auto", *RUNTIMES):
            raise UserError(f"BERTLAB_RUNTIME={wanted} should be auto, {' or '.join(RUNTIMES)}.")
        names = [name for name in installed_runtimes() if wanted in ("auto", name)]
        if not names:
            needed = RUNTIMES[0] if wanted == "auto" else wanted
            raise UserError(f"This export needs a runtime. Install it: pip install {needed}")
        return self._fastest() if names[1:] else names[0]

    def _fastest(self) -> str:
        """Which one leads depends on the processor, by up to twofold either way. So it is timed, once."""
        known_by = [self.manifest.hash, platform.node(), *map(version, RUNTIMES)]
        note = cache_root() / "runtimes" / hashlib.sha256(" ".join(known_by).encode()).hexdigest()[:24]
        with suppress(OSError, ValueError):
            if (noted := note.read_text(encoding="ascii").strip()) in RUNTIMES:
                return noted
        chosen, other = RUNTIMES
        with suppress(UserError, RuntimeError):  # It may lack an operator.
            if self._seconds(other) * _CLEAR_LEAD < self._seconds(chosen):
                chosen = other
        log.info("%s runs this export fastest here. BERTLAB_RUNTIME=%s skips the trial.", chosen, chosen)
        with suppress(OSError, UserError):  # A server's disk may be read-only.
            atomic.write_text(note, chosen)
        return chosen

    def _seconds(self, runtime: str) -> float:
        layout, half = self.layout, min(16, self.manifest.input_length // 2)
        sizes = [min(half, layout.first_budget), min(half, layout.second_budget)] if layout else [half, half]
        rows = [{"input_ids": [0] * sum(sizes), "type_ids": [0] * sum(sizes), "segment_lengths": sizes}] * 4
        runner, times = GraphRunner(self.folder, self.manifest, runtime=runtime, threads=1), []
        for _ in range(4):
            started = time.perf_counter()
            runner.outputs(rows)
            times.append(time.perf_counter() - started)
        return min(times)


def _sequences(row: Row) -> list[tuple[np.ndarray, int]]:
    """For each, its ids and type ids as [2, length], and the length of its first segment."""
    tokens, sizes = np.array([row["input_ids"], row["type_ids"]], np.int64), row["segment_lengths"]
    sequences, start = [], 0
    for first, second in zip(sizes[::2], sizes[1::2], strict=True):
        sequences.append((tokens[:, start : (start := start + int(first) + int(second))], int(first)))
    return sequences


def _inputs(tokens: np.ndarray, unpooled: int = 0) -> dict[str, np.ndarray]:
    mask, pooled = np.ones_like(tokens)
    pooled[:unpooled] = 0
    return {
        "input_ids": tokens[0],
        "token_type_ids": tokens[1],
        "attention_mask": mask,
        "pooling_mask": pooled,
    }


def _unpadded(values: np.ndarray, mask: np.ndarray) -> list[np.ndarray]:
    if len(values) == 1:  # A lone input has no padding.
        return [values[0]]
    return [row[is_token] for row, is_token in zip(values, mask == 1, strict=True)]
