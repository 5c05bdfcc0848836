"""What `bertlab export` writes: the graphs, and all else that is needed to feed and read them."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from bertlab.config.schema import validate
from bertlab.data.batch import Batch
from bertlab.data.features import collate
from bertlab.data.tokenizer import InputEncoder, Tokens
from bertlab.errors import UserError
from bertlab.inference.embedder import Embedder
from bertlab.inference.gate import Gate
from bertlab.inference.predictor import Predictor
from bertlab.interop.onnx import graphs
from bertlab.interop.onnx.export import OnnxExport
from bertlab.interop.onnx.manifest import Manifest, graph_names
from bertlab.models.encoder import load_encoder
from bertlab.models.io.load import longest_input, trained_model
from bertlab.models.io.sentence_transformers import SentenceRecipe
from bertlab.models.io.stored import StoredModel
from bertlab.models.kinds import OWN_HEAD
from bertlab.runs import atomic
from bertlab.runs.publishing import public_name, without_paths
from bertlab.runs.trust import TARGET
from bertlab.tasks import calibration
from bertlab.tasks.base import TextTask
from bertlab.tasks.registry import task_of
from bertlab.tasks.windows import MOST_TOKENS, windowed
from bertlab.training.evaluation import Runner
from bertlab.training.runtime.precision import Precision


def export(stored: StoredModel, checkpoint: str, folder: Path, int8: Gate | None = None) -> Manifest:
    """Fill the existing `folder`. `checkpoint` names the model."""
    if stored.variant == "ngrams":
        raise UserError(
            f"{checkpoint} has an n-gram encoder, whose matching of n-grams ONNX cannot express. "
            "Serve it with bertlab.load."
        )
    if not isinstance(task := task_of(stored, checkpoint), TextTask):
        raise UserError(f"{stored.location} is a speech model, and only text models can be exported.")
    if getattr(stored.config, OWN_HEAD, None):
        raise UserError(f"{checkpoint} has its task's own head, which is not exported. Use bertlab.load.")
    onnx, task, described = (_of_vectors if task.head_kind == "embedding" else _of_logits)(stored, task)
    texts = int8 and int8.read(task, onnx.encoder)  # Before the slow part, as the files may be wrong.
    about = {
        "checkpoint": public_name(checkpoint),
        "graphs": graph_names(stored.decomposition),
        "max_length": onnx.encoder.max_length,
        "input_length": onnx.encoder.max_length,
        "longest_input": longest_input(stored.config),
        "hidden_size": stored.config.hidden_size,
        "pad_id": stored.config.pad_token_id or 0,
        **described,
        "task": {TARGET: task.as_node()[TARGET]} | described["task"],  # Nothing of where its data lies.
    }
    manifest = validate(Manifest, about, prefix="export_data: ")
    manifest = manifest.but(largest_difference=onnx.write(folder, manifest))
    _write_tokenizer(onnx.tokenizer, folder)
    if fitted := stored.calibration:
        atomic.write_json(folder / calibration.FILE_NAME, fitted)
    del onnx  # It holds two copies of the weights.
    return (int8.quantise(folder, manifest, texts) if int8 and texts else manifest).write(folder)


def _of_logits(stored: StoredModel, task: TextTask) -> tuple[OnnxExport, TextTask, dict[str, Any]]:
    """The graphs, the task as the model has it, and their part of export.json."""
    predictor = Predictor(stored, task, Precision.choose("32", torch.device("cpu")), 1, max_length=None)
    task, layout, encoder, head = predictor.task, stored.decomposition, predictor.encoder, task.head_kind
    model = trained_model(stored, task.head)  # A second copy: the first stays as the reference.
    reads_types, width = predictor.network.reads_types, encoder.room(pair=False)
    first_state = predictor.network.appends_state
    cuts_windows = bool(getattr(task, "windows", None)) and not task.has_pairs and layout is None
    described: dict[str, Any] = (task.but(windows=None) if cuts_windows else task).export_data(stored) | {
        "sigmoid": predictor.has_sigmoid,
        "is_regression": stored.config.problem_type == "regression",
        "score_name": stored.labels[0],
        "first_state": first_state,
    }
    made: list[graphs.Graph]
    if layout is not None:
        special_ids = predictor.tokenizer.all_special_ids
        made = graphs.decomposed_graphs(model, head, reads_types, layout, special_ids, first_state)
        described["decomposition"] = layout.model_dump() | _segment_templates(encoder)
        described["cache_model"] = predictor.indexer.fingerprint
    elif cuts_windows:
        step = width - width // 4
        made = [graphs.WindowedGraph(model, reads_types, encoder, step, MOST_TOKENS, first_state=first_state)]
        described["max_length"] = MOST_TOKENS + encoder.max_length - width
        described["task"]["windows"] = True  # bertlab cuts them itself, as it does for a run.
    elif head == "choice":
        made = [graphs.ChoiceGraph(model, reads_types)]
    elif predictor.has_sigmoid:
        made = [graphs.SigmoidGraph(model, reads_types)]
    else:
        made = [graphs.WholeGraph(model, head, reads_types, first_state=first_state)]

    def logits(inputs: Sequence[Tokens]) -> np.ndarray:
        return cast(Runner, predictor.runner).logits(_batch_of(inputs)).numpy()

    def mean_logits(inputs: Sequence[Tokens]) -> np.ndarray:
        lead, specials = encoder.leading_specials, encoder.max_length - width
        texts = [one.input_ids[lead : lead + len(one.input_ids) - specials] for one in inputs]
        return np.stack([logits([windowed(text, None, encoder, task.cached)[0]]).mean(0) for text in texts])

    return (
        OnnxExport(made, mean_logits if cuts_windows else logits, predictor.tokenizer, encoder),
        task,
        described,
    )


def _of_vectors(stored: StoredModel, task: TextTask) -> tuple[OnnxExport, TextTask, dict[str, Any]]:
    embedder = Embedder(stored.location, device="cpu")
    pipeline, own = embedder.pipeline, embedder.pipeline.task.recipe
    if not isinstance(own, SentenceRecipe):
        raise UserError(f"{stored.location} has lost its modules.json, which says how it makes its vectors.")
    model, _ = load_encoder(stored)
    graph = graphs.SentenceGraph(model, embedder.network.network.reads_types, own.head, not own.pools_prompt)

    def vectors(inputs: Sequence[Tokens]) -> np.ndarray:
        batch = _batch_of(inputs)
        return pipeline.task.vectors(cast(Runner, pipeline.runner).logits(batch), batch).numpy()

    prompts = {
        name: {
            "text": text,
            "unpooled_tokens": pipeline.task.with_prompt(name).unpooled_tokens(pipeline.encoder),
        }
        for name, text in own.prompts.items()
    }
    described = task.export_data(stored)
    described["embedding"] = {
        "normalize": embedder.normalize,
        "similarity": own.similarity,
        "lower_case": own.lower_case,
        "prompts": prompts,
        "default_prompt": own.default_prompt,
        "width": embedder.width,
    }
    with suppress(UserError):  # It cannot score with every chain. The gate then compares lone vectors.
        task = task.for_model(stored)
    return OnnxExport([graph], vectors, pipeline.tokenizer, pipeline.encoder), task, described


def _write_tokenizer(tokenizer: Any, folder: Path) -> None:
    # Some tokenizer files switch on a length of their own, which `tokenizers` alone would apply.
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.no_padding()
    tokenizer.save_pretrained(folder)
    settings = folder / "tokenizer_config.json"
    atomic.write_json(settings, without_paths(json.loads(settings.read_bytes())))


def _batch_of(inputs: Sequence[Tokens]) -> Batch:
    return collate([{**one._asdict(), "target": 0} for one in inputs])


def _segment_templates(encoder: InputEncoder) -> dict[str, Any]:
    """For each segment, the special tokens before and after its text, and its type id."""
    placeholder = -1
    ids, types, (split, _) = encoder.join([placeholder], [placeholder])
    templates = {}
    for side, part in (("first", slice(split)), ("second", slice(split, None))):
        text = ids[part].index(placeholder)
        templates[side] = {
            "before": ids[part][:text],
            "after": ids[part][text + 1 :],
            "type_id": types[part][text],
        }
    return templates
