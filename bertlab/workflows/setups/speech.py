"""Speech recognition with Jasper."""

import json
from pathlib import Path

import numpy as np
import torch

from bertlab.data.speech.audio import write_audio
from bertlab.errors import UserError
from bertlab.interop.opening import with_converted_weights
from bertlab.models.jasper import JasperNetwork
from bertlab.models.jasper_loading import starting_blueprint, starting_jasper, stored_blueprint, stored_jasper
from bertlab.models.stored import StoredModel
from bertlab.runs import atomic
from bertlab.settings import EvalSettings, TrainSettings
from bertlab.tasks import Speech
from bertlab.tasks.building import task_node
from bertlab.tasks.speech_splits import SpeechSplits
from bertlab.training.precision import Precision
from bertlab.training.task import Criterion
from bertlab.training.world import World
from bertlab.workflows.setups.job import Examination, Job

COMMAND = "train"

_SYNTHETIC_FILES = 8  # Examples share them: noise costs the same to train on, however often it is heard.
_LETTERS_PER_SECOND = 14  # As in read English.


def for_training(task: Speech, settings: TrainSettings, world: World, precision: Precision) -> Job:
    if settings.distill.requested:
        raise UserError(f"distill.* applies to text models, and task={task.name} is speech.")
    model_settings = with_converted_weights(settings.model)
    blueprint = starting_blueprint(model_settings)
    task = task.fitted(blueprint)
    splits = SpeechSplits(task, blueprint, settings.data)
    train = splits.for_training(settings.batch_size)
    scored = [splits.load(name) for name in splits.scored_in_training()]

    torch.manual_seed(settings.seed)
    network = JasperNetwork(starting_jasper(model_settings, blueprint))
    settings = settings.but(task=task_node(task), data=splits.anchored())
    return Job(settings, network, Criterion(task), train, scored, splits.longest_frames)


def for_scoring(task: Speech, stored: StoredModel, settings: EvalSettings) -> Examination:
    blueprint = stored_blueprint(stored)
    task = task.fitted(blueprint)
    scored = SpeechSplits(task, blueprint, settings.data).load(settings.split)
    return Examination(task, JasperNetwork(stored_jasper(stored, blueprint).eval()), [scored], settings.data)


def write_synthetic(task: Speech, settings: TrainSettings, count: int, folder: Path) -> Path:
    blueprint = starting_blueprint(with_converted_weights(settings.model))
    seconds, rate = task.fitted(blueprint).longest, blueprint.input.sample_rate
    chance = np.random.default_rng(0)
    for number in range(_SYNTHETIC_FILES):
        write_audio(folder / f"{number}.wav", chance.normal(0, 0.1, int(seconds * rate)), rate)
    letters = [label for label in blueprint.alphabet if label.isalpha()]
    length = max(1, int(seconds * _LETTERS_PER_SECOND))
    records = (
        {"audio": f"{number % _SYNTHETIC_FILES}.wav", "text": "".join(chance.choice(letters, length))}
        for number in range(count)
    )
    atomic.write_lines(folder / "synthetic.jsonl", map(json.dumps, records))
    return folder / "synthetic.jsonl"
