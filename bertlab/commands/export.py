"""`bertlab export`: write a model as ONNX graphs."""

from importlib.util import find_spec
from pathlib import Path

from bertlab.commands import Command
from bertlab.config.schema import Location, Settings
from bertlab.errors import UserError
from bertlab.runs.folder import new_folder


class ExportSettings(Settings):
    checkpoint: Location
    out: Location
    int8: bool


def run(settings: ExportSettings) -> None:
    if absent := [name for name in ("onnx", "onnxruntime", "onnxscript") if find_spec(name) is None]:
        raise UserError(f"Export needs {', '.join(absent)}. Install the extra: pip install 'bertlab[export]'")
    with new_folder(settings.out) as folder:
        from bertlab.inference.export import export
        from bertlab.interop.load import open_model
        from bertlab.reports.model_card import write_export_card

        stored = open_model(settings.checkpoint)
        about = export(stored, settings.checkpoint, folder, int8=settings.int8)
        write_export_card(folder, about, Path(stored.location))
    print(
        f"{' and '.join(about['graphs'])} in {settings.out}: under onnxruntime, the outputs are within "
        f"{about['largest_difference']:.1e} of PyTorch's."
    )


COMMAND = Command(
    ExportSettings,
    run,
    examples=["checkpoint=outputs/RUN out=served", "checkpoint=outputs/RUN out=served int8=true"],
)
