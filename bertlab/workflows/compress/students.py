"""Which students to train: their shapes, what each is cut from, and the keys of its `bertlab train`."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from types import SimpleNamespace
from typing import Any, NamedTuple, Self

import numpy as np

from bertlab.config.schema import merge
from bertlab.config.settings import CompressSettings
from bertlab.data.batch import bucket
from bertlab.data.tokenizer import unknown_token_warnings
from bertlab.distill.pruning import depth_of, width_of
from bertlab.errors import UserError, first_line
from bertlab.interop.load import open_model
from bertlab.models.architectures.base import usual_layer_flops
from bertlab.models.architectures.registry import architecture_of
from bertlab.models.io.stored import StoredModel
from bertlab.models.mean_layer import has_mean_layer
from bertlab.tasks.setup import input_encoder
from bertlab.workflows.compress.original import Original

log = logging.getLogger(__name__)

# How many times less arithmetic than the original. Steps of a third are what a short training can heal.
_GAINS = (1.5, 2, 3, 4, 5.5, 7.5, 10, 14, 19, 26, 35)
_FIRST_GAIN, _LEAST_GAIN_OF_AN_ENCODER = 3, 2
_SLACK = 1.2  # An encoder that is this near to a size stands for it, uncut.
_MOST_TOKEN_GROWTH = 1.3  # Beyond it, an encoder's vocabulary is of another language.
_LR_TIMES_SIZE = 0.45  # Over width x depth: 2e-4 for MiniLM. Smaller models bear, and need, higher rates.
_MOST_EPOCHS, _TOKENS_PER_UPDATE, _SAMPLED_ROWS = 20, 1024, 64
_AUGMENTED_SHARE = 0.7


class Shape(NamedTuple):
    depth: int
    width: int  # Of the feed-forward layers.


@dataclass(frozen=True)
class Source:
    """A model that students are cut from."""

    family: str  # Which names its students.
    location: str
    hidden: int
    shape: Shape
    longest_input: int | None
    has_its_tokens: bool  # Whether its vocabulary is the original's.

    @classmethod
    def of(cls, family: str, location: str, stored: StoredModel, original: StoredModel) -> Self:
        config = stored.config
        shape = Shape(depth_of(config), width_of(config))
        has_its_tokens = (
            stored is original or stored.tokenizer().get_vocab() == original.tokenizer().get_vocab()
        )
        return cls(family, location, config.hidden_size, shape, stored.longest_input, has_its_tokens)

    def cuts(self) -> Iterator[Shape]:
        """A lone layer cannot stand between the embeddings and the head. Widths suit the int8 kernels."""
        step = 64 if self.hidden >= 256 else 8
        widths = {*range(bucket(self.hidden // 2, step), self.shape.width, step), self.shape.width}
        for depth in range(min(2, self.shape.depth), self.shape.depth + 1):
            yield from (Shape(depth, width) for width in sorted(widths))


class Student(NamedTuple):
    name: str
    keys: dict[str, Any]  # Beyond those that all share.
    as_source: Source | None = None  # Its `location` is still that of what it starts from.


@dataclass(frozen=True)
class Students:
    original: Original
    settings: CompressSettings
    on_cpu: bool
    tries_encoder: bool = True

    def shared_config(self, usual: Mapping[str, Any], dev_size: int) -> dict[str, Any]:
        """`usual` has the defaults of `bertlab train`. Students see only the rows that choose among them."""
        original, given = self.original, self.settings
        rows = [
            original.task.training_rows(split.rows, reads_labels=False, is_taught=True)
            for split in original.taught
        ]
        tokens = rows[0].draw(0, 0, 0, min(_SAMPLED_ROWS, len(rows[0]))).lengths.mean()
        # A CPU affords few tokens, and more updates make more of them.
        size = (
            int(np.clip(_TOKENS_PER_UPDATE // tokens, 2, given.batch_size))
            if self.on_cpu
            else given.batch_size
        )
        steps = _MOST_EPOCHS * math.ceil(sum(map(len, rows)) / size)
        own = given.model_dump(include={"seed", "precision", "accelerator", "progress_bar"}) | {
            "data": original.anchored_data.but(dev_size=dev_size, test=None).model_dump(mode="json"),
            "model": {"pretrained": original.location, "dropout": 0.0},
            "distill": {"teacher": original.location, "unlabelled": original.unlabelled, "sep_layers": 0},
            "batch_size": size,
            "max_steps": steps,
            "validate_every": steps,
            "select": "last",
            "checkpoints": {"minutes": 5},
        }
        return merge(usual, own) | {"task": original.task.as_node(), "logger": {"name": "csv"}}

    @cached_property
    def whole(self) -> Source:
        return Source.of("pruned", self.original.location, self.original.stored, self.original.stored)

    @property
    def gains(self) -> list[float]:
        """Those that a cut can reach."""
        sources = [self.whole] * self._can_cut + ([self.encoder] if self.encoder else [])
        most = max((self._gain(source, shape) for source in sources for shape in source.cuts()), default=0)
        least = 0 if self._can_cut or not self.encoder else self._gain(self.encoder) / _SLACK
        return [gain for gain in _GAINS if least <= gain <= most]

    @property
    def first_place(self) -> int:
        """Among the `gains`. A small encoder was pretrained at its size, so it beats a cut of that size."""
        wanted = self._gain(self.encoder) if self.encoder else _FIRST_GAIN
        return int(np.abs(np.log(np.divide(self.gains, wanted))).argmin())

    @property
    def separable_layers(self) -> int:
        """The depth to separate within, or 0."""
        task, wanted = self.original.task, self.settings.cache
        is_reused = task.splits_by_passage if wanted is None else wanted
        return self.whole.shape.depth * (is_reused and task.has_pairs and self._can_cut)

    def smaller(self, gain: float, trained: Sequence[Source], labeller: str | None) -> Student:
        """Cut from the smallest model that is large enough: one of the `trained` students, if any."""
        untrained = [self.encoder] if self.encoder and self._gain(self.encoder) <= gain * _SLACK else []
        fitting = [one for one in trained if self._gain(one) < gain]
        source = max(fitting + untrained, key=self._gain, default=self.whole)
        shape = source.shape
        if source not in untrained or self._gain(source) * _SLACK < gain:
            shape = self._cut(source, gain)
        keys: dict[str, Any] = {"model.pretrained": source.location, "distill.start": "pretrained"}
        if shape != source.shape:
            keys |= {"distill.start": "pruned", "model.num_hidden_layers": shape.depth}
            keys |= {"model.intermediate_size": shape.width}
        if (source.longest_input or math.inf) < self.original.encoder.max_length:
            keys["data.max_length"] = source.longest_input
        # In the same time, logits that are worked out once teach more than states that cost a pass each.
        keys |= {"lr": _rate(source.hidden, shape.depth), "distill.beta": 0}
        keys |= {"distill.augment": _AUGMENTED_SHARE} if source.has_its_tokens else {}
        keys |= {"distill.labeller": labeller} if labeller and self.on_cpu else {}
        return Student(f"{source.family}-{shape.depth}x{shape.width}", keys, replace(source, shape=shape))

    def separated(self, layers: int) -> Student:
        join = "frozen" if self.original.task.head_kind == "sequence" else "match"
        keys = {"distill.sep_layers": layers, "distill.join": join, "distill.start": "teacher"}
        return Student(
            f"separated-{layers}", keys | {"lr": _rate(self.whole.hidden, 2 * self.whole.shape.depth)}
        )

    @staticmethod
    def longer(student: Student, location: str) -> Student:
        """It trains on from where it is."""
        sizes = "model.num_hidden_layers", "model.intermediate_size"
        keys = {key: value for key, value in student.keys.items() if key not in sizes}
        keys |= {"model.pretrained": location, "distill.start": "pretrained"}
        return student._replace(name=f"{student.name}-longer", keys=keys)

    @cached_property
    def encoder(self) -> Source | None:
        """The smaller pretrained one, if it suits."""
        model = self.settings.model.settled()
        has_own_space = (
            self.original.task.head_kind == "embedding"
        )  # Another encoder's vectors mean otherwise.
        if (
            not (self.tries_encoder and model.pretrained)
            or has_own_space
            or self.original.stored.decomposition
        ):
            return None
        try:
            stored = open_model(model.pretrained)
            family = model.name if model.pretrained == model.base else "encoder"
            source = Source.of(family, model.pretrained, stored, self.original.stored)
            reason = self._objection(stored, source)
        except UserError as error:
            reason = f"it does not open ({first_line(error)})"
        if reason:
            log.info("%s is no candidate: %s. model=NAME tries another encoder.", model.label, reason)
        return None if reason else source

    def _objection(self, stored: StoredModel, source: Source) -> str | None:
        original, task, tokenizer = self.original, self.original.task, stored.tokenizer()
        if self._gain(source) < _LEAST_GAIN_OF_AN_ENCODER:
            return "it is not much smaller than the original"
        if (
            task.head_kind == "tokens"
            and _reads_case(original.stored.tokenizer())
            and not _reads_case(tokenizer)
        ):
            return "it ignores the capitals by which the original finds names"
        length = min(filter(None, [original.encoder.max_length, source.longest_input]))
        dev = original.splits().load(
            "dev", input_encoder(task, tokenizer, stored.config, length), quietly=True
        )
        is_longer = dev.rows.lengths.sum() > _MOST_TOKEN_GROWTH * original.dev.rows.lengths.sum()
        if is_longer or unknown_token_warnings(dev.describe(), dev.name):
            return "its vocabulary does not suit these texts"
        return None

    @property
    def _can_cut(self) -> bool:
        stored = self.original.stored
        return architecture_of(stored.config) is not None and stored.decomposition is None

    def _cut(self, source: Source, gain: float) -> Shape:
        """Of each depth's widest shape that reaches the gain: the one that cuts depth and width alike."""
        reaching = {shape.depth: shape for shape in source.cuts() if self._gain(source, shape) >= gain}

        def imbalance(shape: Shape) -> float:
            return abs(math.log(shape.depth / source.shape.depth * source.shape.width / shape.width))

        return min(reaching.values(), key=imbalance, default=next(source.cuts()))

    def _gain(self, source: Source, shape: Shape | None = None) -> float:
        return self._flops(self.whole.hidden, self.whole.shape) / self._flops(
            source.hidden, shape or source.shape
        )

    def _flops(self, hidden: int, shape: Shape) -> float:
        """As an export spends them: a last layer that only the first token needs is nearly free."""
        sizes, lengths = SimpleNamespace(hidden_size=hidden, intermediate_size=shape.width), self._lengths
        reads_first = self.original.task.head_kind in ("sequence", "choice")
        whole = shape.depth + has_mean_layer(self.original.stored.config) - reads_first
        first_only = usual_layer_flops(sizes, lengths, np.ones_like(lengths))
        return whole * usual_layer_flops(sizes, lengths, lengths) + reads_first * first_only

    @cached_property
    def _lengths(self) -> np.ndarray:
        return self.original.dev.sample(_SAMPLED_ROWS).segment_lengths.sum(1)


def _rate(hidden: int, depth: int) -> float:
    return float(f"{min(1e-3, _LR_TIMES_SIZE / hidden / depth):.1e}")


def _reads_case(tokenizer: Any) -> bool:
    return tokenizer.tokenize("Paris") != tokenizer.tokenize("paris")
