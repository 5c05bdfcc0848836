import logging
from pathlib import Path

from bertlab.commands import Command
from bertlab.config.schema import Location, Settings, as_list
from bertlab.config.settings import Hints
from bertlab.errors import UserError
from bertlab.runs.folder import new_folder

log = logging.getLogger(__name__)


class ConvertSettings(Settings):
    input: Location
    out: Location
    model: Hints
    ignore: list[str] | str


def run(settings: ConvertSettings) -> None:
    source = Path(settings.input)
    if not source.exists():
        raise UserError(f"input={source} does not exist.")
    with new_folder(settings.out) as folder:
        from bertlab.interop.convert.conversion import convert
        from bertlab.interop.convert.sources import Checkpoint
        from bertlab.interop.convert.verify import named
        from bertlab.reports.model_card import write_conversion_card

        if (checkpoint := Checkpoint.find(source)) is None:
            raise UserError(
                f"{source} holds no checkpoint to convert: no Paddle params/ folder, and no .pdparams, .pt, "
                ".bin or .ckpt file. A transformers folder can be used as it is."
            )
        done = convert(checkpoint, folder, settings.model, as_list(settings.ignore))
        origin = {"checkpoint": checkpoint.path.name, "format": done.system, **done.history}
        write_conversion_card(folder, origin | {"left out": named(done.left_out) or "nothing"}, done.config)
    if done.left_out:
        log.info("Left out, as no part of the model: %s.", named(done.left_out))
    architecture = done.config["architectures"][0]
    print(f"{done.system} checkpoint, {done.tensor_count} tensors, as {architecture}: {settings.out}")


COMMAND = Command(
    ConvertSettings,
    run,
    examples=[
        "input=ERNIE_stable-1.0.1 out=ernie",
        "input=model_state.pdparams out=ernie",
        "input=ckpt_8601.pt out=bert model.config=bert_config.json model.tokenizer=vocab.txt",
        "input=outputs/RUN/checkpoints/last.ckpt out=latest",
    ],
)
