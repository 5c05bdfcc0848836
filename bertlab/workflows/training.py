"""From a training that is ready to start, to its model, predictions and results."""

import logging
from collections.abc import Sequence

from bertlab.tasks.splits import Split
from bertlab.training import sharding
from bertlab.training.loop import Training
from bertlab.workflows.recording import Recording

log = logging.getLogger(__name__)


def train_and_score(training: Training, record: Recording, train: Split, scored: Sequence[Split]) -> None:
    """The first of `scored` is the split that selects the weights."""
    settings, world, problem, learner = training.settings, training.world, training.problem, training.learner
    if settings.micro_batch_size == "auto":  # Saved as a number: another would change dropout on resume.
        settings = settings.but(micro_batch_size=training.micro_batch_size)
    record.steps = lambda: learner.progress.step
    for split in (train, *scored):
        record.add_split(split)

    with world.signals.deferred():
        record.begin(settings, learner.number_format)
        log.info(
            "Training %s for %d updates of %d examples on %d %s process(es), in %s",
            settings.model.label, learner.total_steps, settings.batch_size, world.size, world.device.type, record.run.path,
        )  # fmt: skip
        validation = training.fit(record.tracker)

        progress, objective = learner.progress, problem.criterion.task.objective
        candidates = {"best": progress.best(objective), "last": progress.validations[-1]}
        step = candidates[settings.select]["step"]
        weights = training.store.weights_at(step)
        world.on_first(lambda: problem.write_model(record.run.model, weights))
        if step != progress.step:
            sharding.load_weights(
                problem.network, {f"model.{name}": weight for name, weight in weights.items()}
            )
        for split in scored:
            known = validation.scores_by_step.get(step) if split is scored[0] else None
            record.add_scores(
                split.name, known or training.evaluator.score(problem.network, split.rows, split.name)
            )
    record.results |= {
        "selection": {"select": settings.select, **candidates},
        "skipped_updates": progress.skipped_updates,
    }
    record.conclude(scored[0].name, objective, progress.examples, progress.tokens, progress.seconds)
