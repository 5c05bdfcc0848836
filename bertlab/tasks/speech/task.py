"""Speech recognition: a CTC loss over letters, greedy decoding, and the word error rate."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, Self

import numpy as np
import torch
from pydantic import Field, PositiveFloat
from torch import Tensor

from bertlab.config.settings import DataSettings, ModelSettings, TrainSettings
from bertlab.data.batch import pad
from bertlab.data.speech.audio import write_audio
from bertlab.data.speech.utterances import TOKENS_PER_SECOND, Frames, SpeechBatch, Utterances
from bertlab.interop.load import with_converted_weights
from bertlab.models.io.stored import StoredModel
from bertlab.models.jasper.config import Blueprint
from bertlab.models.jasper.load import starting_blueprint, starting_jasper, stored_blueprint, stored_jasper
from bertlab.models.jasper.model import JasperNetwork
from bertlab.runs import atomic
from bertlab.tasks.base import OutputKind, Task, split_by
from bertlab.tasks.metrics import defined
from bertlab.tasks.setup import Evaluation
from bertlab.tasks.speech.splits import SpeechSplits
from bertlab.training.criterion import Criterion, Objective, Scores
from bertlab.training.setup import TrainingSetup

_SYNTHETIC_FILES = 8  # Examples share them: noise costs the same to train on, however often it is heard.
_LETTERS_PER_SECOND = 14  # As in read English.


class Speech(Task):
    folders: dict[str, str] = {}  # For each split of a named corpus, a glob under the data root.
    min_duration: float = Field(default=0.1, ge=0.05)  # Seconds. Batch norm needs a few frames.
    max_duration: PositiveFloat | None = None  # None: the model file's.
    speed_perturbation: bool | None = None  # None: the model file's.
    augment: bool = True
    pad_to_max: bool = False

    @property
    def output(self) -> OutputKind:
        return "transcripts"

    @property
    def objective(self) -> Objective:
        return Objective("wer", maximize=False)

    @property
    def longest(self) -> float:
        assert self.max_duration is not None, "fitted() comes first"
        return self.max_duration

    def set_up(self, settings: TrainSettings, seen: np.ndarray) -> TrainingSetup:
        model_settings = with_converted_weights(settings.model)
        blueprint = starting_blueprint(model_settings)
        task = self.fitted(blueprint)
        splits = SpeechSplits(task, blueprint, settings.data, seen)
        if not settings.resume:
            splits.refuse_idle_keys()
        train = splits.for_training(settings.batch_size)
        scored = [splits.load(name) for name in splits.scored_in_training()]

        torch.manual_seed(settings.seed)
        network = JasperNetwork(starting_jasper(model_settings, blueprint))
        settings = settings.but(task=task.as_node(), data=splits.anchored())
        return TrainingSetup(settings, network, Criterion(task), train, scored, splits.longest_frames)

    def set_up_evaluation(
        self,
        stored: StoredModel,
        data: DataSettings,
        split: str,
        labels: Sequence[str] | None,
        seen: np.ndarray,
    ) -> Evaluation:
        blueprint = stored_blueprint(stored)
        task = self.fitted(blueprint)
        scored = SpeechSplits(task, blueprint, data, seen).load(split)
        return Evaluation(task, JasperNetwork(stored_jasper(stored, blueprint).eval()), [scored], data)

    def synthetic_file(self, model: ModelSettings, max_length: int | None, count: int, folder: Path) -> Path:
        blueprint = starting_blueprint(with_converted_weights(model))
        seconds, rate = self.fitted(blueprint).longest, blueprint.input.sample_rate
        rng = np.random.default_rng(0)
        for number in range(_SYNTHETIC_FILES):
            write_audio(folder / f"{number}.wav", rng.normal(0, 0.1, int(seconds * rate)), rate)
        letters = [label for label in blueprint.alphabet if label.isalpha()]
        length = max(1, int(seconds * _LETTERS_PER_SECOND))
        records = (
            {"audio": f"{number % _SYNTHETIC_FILES}.wav", "text": "".join(rng.choice(letters, length))}
            for number in range(count)
        )
        atomic.write_lines(folder / "synthetic.jsonl", map(json.dumps, records))
        return folder / "synthetic.jsonl"

    def fitted(self, blueprint: Blueprint) -> Self:
        unset = {key for key in ("max_duration", "speed_perturbation") if getattr(self, key) is None}
        return self.but(**blueprint.input.model_dump(include=unset))

    def losses(self, logits: Frames, batch: SpeechBatch) -> Mapping[str, Tensor]:
        return {"label": _ctc_losses(logits, batch).sum()}

    def derived(self, means: Mapping[str, float]) -> Mapping[str, float]:
        return {"audio_seconds_per_second": means["tokens_per_second"] / TOKENS_PER_SECOND}

    def per_row(self, logits: Frames, batch: SpeechBatch) -> Sequence[np.ndarray]:
        """Not the logits, which would fill the memory: the loss, then the letters that were heard."""
        best = split_by(logits.values.argmax(1), logits.lengths)
        blank = logits.values.shape[1] - 1
        heard = [labels[(np.diff(labels, prepend=blank) != 0) & (labels != blank)] for labels in best]
        return list(map(np.append, _ctc_losses(logits, batch).tolist(), heard))

    def decode(self, rows: Utterances, outputs: Sequence[np.ndarray]) -> list[dict[str, Any]]:
        texts = ("".join(rows.alphabet[int(label)] for label in output[1:]) for output in outputs)
        return [
            {"id": member.clip.id, "prediction": " ".join(text.split())}
            for member, text in zip(rows.members, texts, strict=True)
        ]

    def score(self, rows: Utterances, outputs: Sequence[np.ndarray], split: str) -> Scores:
        scores = Scores(self.decode(rows, outputs))
        heard, said, losses = [], [], []
        for prediction, (clip, *_), (loss, *_) in zip(scores.predictions, rows.members, outputs, strict=True):
            if clip.text is None:
                continue
            errors = _word_errors(prediction["prediction"], clip.text)
            prediction.update(label=clip.text, errors=errors, words=len(clip.text.split()))
            heard.append(prediction["prediction"])
            said.append(clip.text)
            if np.isfinite(loss):
                losses.append(loss)
            else:
                scores.warnings.append(f"{clip.where} has no finite loss, and counts only in the WER.")
        if said:
            loss = defined(fmean(losses)) if losses else None
            errors, words = (
                sum(one.get(key, 0) for one in scores.predictions) for key in ("errors", "words")
            )
            scores.metrics = {"wer": errors / words if words else None, "loss": loss}
        if any(said) and not any(heard):
            scores.warnings.append(
                f"Collapsed: the model hears nothing in any {split} clip. Try more updates."
            )
        return scores


def _word_errors(heard: str, said: str) -> int:
    from torchmetrics.functional.text import word_error_rate

    words = len(said.split())
    return round(words * float(word_error_rate(heard, said))) if words else len(heard.split())


def _ctc_losses(logits: Frames, batch: SpeechBatch) -> Tensor:
    """Of each utterance as a whole, not divided by its length."""
    return torch.nn.functional.ctc_loss(
        pad(logits.values.log_softmax(1), logits.lengths, 0).transpose(0, 1),  # [frames, utterances, labels]
        batch.targets.to(logits.values.device),
        torch.from_numpy(logits.lengths),
        torch.from_numpy(batch.target_lengths),
        blank=logits.values.shape[1] - 1,
        reduction="none",
    )
