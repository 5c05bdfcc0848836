"""A trained speech model, ready for new recordings."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from bertlab.data.columns import Columns
from bertlab.data.features import chunked
from bertlab.data.reader import SplitReader
from bertlab.data.sources import Source
from bertlab.data.speech.clips import read_clips
from bertlab.data.speech.utterances import Utterance, Utterances
from bertlab.errors import UserError
from bertlab.inference.pipeline import BATCHES_PER_CHUNK
from bertlab.models.io.stored import StoredModel
from bertlab.models.jasper.load import stored_blueprint, stored_jasper
from bertlab.models.jasper.model import JasperNetwork
from bertlab.tasks import Speech
from bertlab.training.evaluation import Runner
from bertlab.training.runtime.precision import Precision


class Transcriber:
    """Made by `bertlab.load`. Its public method is `predict`."""

    def __init__(self, stored: StoredModel, task: Speech, precision: Precision, batch_size: int) -> None:
        self._task, self._blueprint = task, stored_blueprint(stored)
        network = JasperNetwork(stored_jasper(stored, self._blueprint)).eval()
        self._runner = Runner(network.to(precision.device, precision.weights), precision, batch_size)

    def predict(self, inputs: str | Path | Iterable[str | Path]) -> list[dict[str, Any]]:
        """A transcript for each recording in these sound files, folders or manifests, in order."""
        paths = [inputs] if isinstance(inputs, str | os.PathLike) else list(inputs)
        if not all(isinstance(path, str | os.PathLike) for path in paths):
            raise UserError("A speech model takes the paths of sound files.")
        return list(self.transcripts(list(map(str, paths)), Columns()))

    def transcripts(
        self, locations: Sequence[str], columns: Columns, encoding: str | None = None
    ) -> Iterator[dict[str, Any]]:
        reader = SplitReader(Source((), "the input", encoding), columns, labelled=False, needs_id=True)
        members = read_clips(
            locations, reader, None, lambda clip: Utterance(clip._replace(text=None), clip.duration())
        )
        for chunk in chunked(members, self._runner.batch_size * BATCHES_PER_CHUNK):
            rows = Utterances(chunk, self._blueprint.input, self._blueprint.alphabet)
            yield from self._task.decode(
                rows, self._runner.outputs(rows.lengths, rows.collate, self._task.per_row)
            )
