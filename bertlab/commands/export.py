"""`bertlab export`: write a model as ONNX graphs."""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field, PositiveInt

from bertlab.commands import Command
from bertlab.compose.from_run import run_of, stored_config
from bertlab.config.schema import Files, Location, Settings, validate
from bertlab.config.settings import DataSettings, InputSettings, Names
from bertlab.errors import UserError
from bertlab.runs.folder import new_folder

if TYPE_CHECKING:
    from bertlab.inference.gate import Gate


class GateData(InputSettings):
    train: Files | None = None
    dev: Files | None = None
    label: str | Names | None = None
    corpus: Files | None = None
    limit: PositiveInt | None = None


class ExportSettings(Settings):
    checkpoint: Location
    out: Location
    int8: bool
    keep: Annotated[float, Field(gt=0, le=1)] = 0.99
    data: GateData = GateData()


def check_exporters() -> None:
    if absent := [name for name in ("onnx", "onnxruntime", "onnxscript") if find_spec(name) is None]:
        raise UserError(f"Export needs {', '.join(absent)}. Install the extra: pip install 'bertlab[export]'")


def run(settings: ExportSettings) -> None:
    check_exporters()
    given = settings.data.model_dump(exclude_none=True)
    if "max_length" in given:
        raise UserError(
            "An export keeps the model's length. Give data.max_length to the command that runs it."
        )
    if not settings.int8 and (idle := [f"data.{key}" for key in given] + ["keep"] * (settings.keep != 0.99)):
        raise UserError(f"{idle[0]} is for the gate of int8=true. Add that, or leave it out.")
    with new_folder(settings.out) as folder:
        from bertlab.inference.export import export
        from bertlab.interop.load import open_model
        from bertlab.reports.model_card import write_export_card

        stored = open_model(settings.checkpoint)
        about = export(stored, settings.checkpoint, folder, _gate(settings, given) if settings.int8 else None)
        write_export_card(folder, about, Path(stored.location))
    checked = f"its outputs are within {about.largest_difference:.1e} of PyTorch's"
    if gate := about.gate:
        layers = gate.int8_layers + len(gate.float_layers)
        checked = f"int8 in {gate.int8_layers} of {layers} layers, with {gate.summary}"
    print(f"{' and '.join(about.graphs)} in {settings.out}: {checked}.")


def _gate(settings: ExportSettings, given: dict[str, Any]) -> "Gate":
    """A run brings its own splits, unless there is a data.train. Half of that then stands in for dev."""
    from bertlab.inference.gate import Gate
    from bertlab.workflows.history import History

    data = dict.fromkeys(DataSettings.model_fields) | {
        "skip_broken": False,
        "overlap": "avoid",
        "seed": 0,
        "workers": 0,
    }
    history, run, unlabelled = History(), run_of(settings.checkpoint), None
    if "train" in given:
        data["dev_share"] = 0.5
    elif run is not None:
        history, stored = History.read(run) or history, stored_config(run)
        data, unlabelled = data | stored.get("data", {}), stored.get("distill", {}).get("unlabelled")
        if data["dir"] and not Path(data["dir"]).exists():  # The run was moved here from another machine.
            data["dir"] = None
    if data["out_of_fold"]:  # The run's dev split is its train split.
        data |= {"out_of_fold": None, "dev_share": 0.5}
    if "dev" in given:
        data |= dict.fromkeys(["folds", "fold", "dev_share"])
    own = validate(DataSettings, data | given)
    return Gate(own, settings.keep, history.inherited, "train" in given, unlabelled)


COMMAND = Command(
    ExportSettings,
    run,
    examples=[
        "checkpoint=outputs/RUN out=served",
        "checkpoint=outputs/RUN out=served int8=true",
        "checkpoint=sentence-transformers/all-MiniLM-L6-v2 out=served int8=true data.train=texts.txt",
    ],
)
