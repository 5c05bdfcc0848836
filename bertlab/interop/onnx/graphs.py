"""The modules that become ONNX graphs. They take padded inputs, and compute only what their outputs need."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from bertlab.data.tokenizer import InputEncoder
from bertlab.interop.onnx.manifest import ID_BYTES
from bertlab.models.architectures.grid import GridAttention
from bertlab.models.architectures.registry import architecture_of
from bertlab.models.decomposed.layout import Decomposition
from bertlab.models.decomposed.matching import compare, matching_of
from bertlab.models.decomposed.overlap import NO_WORD, centre_of, overlap
from bertlab.models.kinds import PER_TOKEN, HeadKind
from bertlab.models.network import layer_stack
from bertlab.models.pooling import SentenceHead, mean

Inputs = dict[str, Tensor]

_OUTPUTS = {"span": ["start_logits", "end_logits"], "embedding": ["sentence_embedding"]}


class _Linear(nn.Module):
    """Always one Gemm, which the quantiser looks for, unless its matrix needs no product at all."""

    def __init__(self, plain: nn.Linear) -> None:
        super().__init__()
        self.weight, weight = plain.weight, plain.weight.detach()
        self.bias = nn.Parameter(torch.zeros(len(weight))) if plain.bias is None else plain.bias
        self._used = int(weight.count_nonzero())
        is_diagonal = weight.shape[0] == weight.shape[1] and self._used == weight.diag().count_nonzero()
        self._diagonal = weight.diag() if is_diagonal else None

    def forward(self, rows: Tensor) -> Tensor:
        if not self._used:
            return self.bias.expand(*rows.shape[:-1], -1)
        if self._diagonal is not None:
            return rows * self._diagonal + self.bias
        flat = functional.linear(rows.flatten(0, -2), self.weight, self.bias)
        return flat if rows.ndim == 2 else flat.view(*rows.shape[:-1], len(self.bias))


class Graph(nn.Module):
    """`forward` takes a dict of the inputs that `axes` lists, each with the names of its dynamic axes.

    It takes over `model`, which has transformers' own layers. Those of an architecture that bertlab knows
    become packed ones. Any other keeps its own forward.
    """

    def __init__(self, model: Any, head: HeadKind, reads_types: bool, *, first_state: bool = False) -> None:
        super().__init__()
        self.model, self.head, self._first_state = model.eval(), head, first_state
        names = ["input_ids", "attention_mask", *(["token_type_ids"] if reads_types else [])]
        self.axes = {name: ["batch", "length"] for name in names}
        self.outputs = _OUTPUTS.get(head, ["logits"]) + ["first_state"] * first_state
        architecture = cast(Any, architecture_of(model.config))
        self.architecture = architecture
        model.set_attn_implementation("eager")  # Exported, the fused kernel gains checks for NaN.
        for module in list(model.modules()):
            for name, child in module.named_children():
                if type(child) is nn.Linear:
                    module.add_module(name, _Linear(child))
        for number, layer in enumerate(self._layers if architecture else ()):
            if not isinstance(layer, architecture.layer):  # A decomposed model's graphs share them.
                self._layers[number] = packed = architecture.layer(layer, model.base_model)
                packed.freeze()
        self.eval()

    @property
    def _layers(self) -> nn.ModuleList:
        return layer_stack(self.model)

    def _embed(self, inputs: Inputs, grid: GridAttention, start: int = 0) -> Tensor:
        """[tokens, hidden]"""
        positions = inputs["position_ids"] if "position_ids" in inputs else start + grid.positions
        columns = inputs["input_ids"], positions, inputs.get("token_type_ids")
        return self.architecture.embed(
            self.model, *(one if one is None else grid.pack(one)[None] for one in columns)
        )[0]

    def _through(self, layers: slice, states: Tensor, grid: GridAttention) -> Tensor:
        attend = self.architecture.graph_attention(grid)
        for layer in list(self._layers)[layers]:
            states = layer(states, attend)
        return states

    def _top(self, states: Tensor, first_layer: int, grid: GridAttention, *, first_only: bool) -> Tensor:
        """The last states: [tokens, hidden], or [batch, hidden] with `first_only`."""
        states = self._through(slice(first_layer, -1), states, grid)
        states = self._through(slice(-1, None), states, grid.for_first_tokens() if first_only else grid)
        return self.architecture.final_norm(self.model, states)

    def _finish(self, states: Tensor, first_layer: int, grid: GridAttention) -> tuple[Tensor, ...]:
        """The layers from `first_layer` up, and the head."""
        averages = self.head in self.architecture.averaging_heads
        rows = self._top(states, first_layer, grid, first_only=not (averages or self.head in PER_TOKEN))
        if self.head in PER_TOKEN:
            logits = grid.spread(self.architecture.heads[self.head](self.model, rows))
            return logits.unbind(2) if self.head == "span" else (logits,)
        if averages:
            rows = mean(grid.spread(rows), grid.mask[:, None])[:, 0]
        return self._head_outputs(rows)

    def _head_outputs(self, rows: Tensor) -> tuple[Tensor, ...]:
        return (self.architecture.heads[self.head](self.model, rows), rows)[: len(self.outputs)]

    def _whole(self, inputs: Inputs) -> tuple[Tensor, ...]:
        """For [batch, length]. With the `choice` head, each row is one option."""
        if self.architecture:
            grid = GridAttention.of(inputs["attention_mask"])
            return self._finish(self._embed(inputs, grid), 0, grid)
        if self.head == "choice":
            inputs = {name: one[:, None] for name, one in inputs.items()}
        output = self.model(**inputs, output_hidden_states=self._first_state)
        if self.head == "span":
            return output.start_logits, output.end_logits
        return (output.logits, output.hidden_states[-1][:, 0]) if self._first_state else (output.logits,)


class WholeGraph(Graph):
    def forward(self, inputs: Inputs) -> tuple[Tensor, ...]:
        return self._whole(inputs)


class ChoiceGraph(Graph):
    def __init__(self, model: Any, reads_types: bool) -> None:
        super().__init__(model, "choice", reads_types)
        self.axes = {name: ["batch", "options", "length"] for name in self.axes}

    def forward(self, inputs: Inputs) -> tuple[Tensor, ...]:
        (logits,) = self._whole({name: one.flatten(0, 1) for name, one in inputs.items()})
        return (logits.view(inputs["input_ids"].shape[:2]),)


class SigmoidGraph(Graph):
    """A cross-encoder whose files name a sigmoid."""

    def __init__(self, model: Any, reads_types: bool) -> None:
        super().__init__(model, "sequence", reads_types)
        self.outputs = ["scores"]

    def forward(self, inputs: Inputs) -> tuple[Tensor, ...]:
        return (self._whole(inputs)[0].sigmoid(),)


class WindowedGraph(Graph):
    """A classifier of lone texts of any length: it cuts the windows itself, and averages their outputs."""

    def __init__(
        self, model: Any, reads_types: bool, encoder: InputEncoder, step: int, most: int, *, first_state: bool
    ) -> None:
        """A window starts every `step` tokens, within a text's first `most`."""
        super().__init__(model, "sequence", reads_types, first_state=first_state)
        self._length, self._width = encoder.max_length, encoder.room(pair=False)
        self._lead, self._step, self._most = encoder.leading_specials, step, most

    def forward(self, inputs: Inputs) -> tuple[Tensor, ...]:
        length, specials = inputs["input_ids"].shape[1], self._length - self._width
        sizes = inputs["attention_mask"].sum(1)[:, None, None] - specials  # [batch, 1, 1]
        read = sizes.clamp(max=self._most)
        count = (torch.sym_max(length - self._length, 0) + self._step - 1) // self._step + 1
        starts = self._step * torch.arange(count)[:, None]  # [windows, 1]
        is_needed = (starts == 0) | (starts + self._width - self._step < read)  # [batch, windows, 1]
        places = torch.arange(torch.sym_min(length, self._length))
        kept = (read - starts).clamp(0, self._width)
        # Where each place of each window is in the input: before the text, in it, or after it.
        sources = places + torch.where(
            places < self._lead + kept, starts * (places >= self._lead), sizes - kept
        )
        # A window that only a longer text of the batch needs keeps one token, and gets no weight.
        mask = (places < torch.where(is_needed, kept + specials, 1)).long()  # [batch, windows, places]
        windows = {
            name: one.gather(1, (sources * mask).flatten(1)).view_as(mask) for name, one in inputs.items()
        } | {"attention_mask": mask}
        outputs = self._whole({name: one.flatten(0, 1) for name, one in windows.items()})
        return tuple(
            (one.unflatten(0, mask.shape[:2]) * is_needed).sum(1) / is_needed.sum(1) for one in outputs
        )


class SentenceGraph(Graph):
    """With `masks_prompt`, a further input says which tokens are pooled."""

    def __init__(
        self, model: Any, reads_types: bool, sentence_head: SentenceHead, masks_prompt: bool
    ) -> None:
        super().__init__(model, "embedding", reads_types)
        self.sentence_head = sentence_head.eval()
        self._first_only = sentence_head.modes == ("first",) and not masks_prompt
        self._mask = "pooling_mask" if masks_prompt else "attention_mask"
        self.axes[self._mask] = self.axes["attention_mask"]

    def forward(self, inputs: Inputs) -> tuple[Tensor, ...]:
        if self.architecture:
            grid = GridAttention.of(inputs["attention_mask"])
            states = self._top(self._embed(inputs, grid), 0, grid, first_only=self._first_only)
            if self._first_only:
                return (self.sentence_head.layers(states),)
            states = grid.spread(states)
        else:
            states = self.model.base_model(
                **{name: inputs[name] for name in inputs if name != "pooling_mask"}
            )[0]
        return (self.sentence_head(states, inputs[self._mask]),)


class _DecomposedGraph(Graph):
    def __init__(
        self,
        model: Any,
        head: HeadKind,
        reads_types: bool,
        layout: Decomposition,
        *,
        first_state: bool = False,
    ) -> None:
        super().__init__(model, head, reads_types, first_state=first_state)
        self.layout = layout

    def _lower_states(self, inputs: Inputs, start: int = 0) -> Tensor:
        """[batch, length, hidden]: one segment after the separated layers."""
        grid = GridAttention.of(inputs["attention_mask"])
        states = self._embed(inputs, grid, start)
        return grid.spread(self._through(slice(self.layout.sep_layers), states, grid))


class PassageGraph(_DecomposedGraph):
    """The cached segment's lower layers: what `bertlab index` stores."""

    def __init__(self, model: Any, head: HeadKind, reads_types: bool, layout: Decomposition) -> None:
        super().__init__(model, head, reads_types, layout)
        self.outputs = ["passage_states"]

    def forward(self, inputs: Inputs) -> tuple[Tensor, ...]:
        states = self._lower_states(inputs, self.layout.start_of(self.layout.cached))
        if self.layout.join == "match":
            id_bytes = inputs["input_ids"][..., None] // _byte_values() % 256
            states = torch.cat([states, id_bytes.to(states.dtype)], 2)
        return (states,)


class _JoiningGraph(_DecomposedGraph):
    def __init__(
        self,
        model: Any,
        head: HeadKind,
        reads_types: bool,
        layout: Decomposition,
        special_ids: Sequence[int],
        *,
        first_state: bool,
    ) -> None:
        super().__init__(model, head, reads_types, layout, first_state=first_state)
        self._special_ids = list(special_ids)
        self.axes |= {name: ["batch", "passage_length"] for name in ("passage_states", "passage_mask")}

    def _joined(self, own: Tensor, passage: Tensor, inputs: Inputs) -> tuple[Tensor, GridAttention]:
        """Both segments' states side by side, and their grid."""
        masks = self._in_order(inputs["attention_mask"], inputs["passage_mask"])
        return torch.cat(self._in_order(own, passage), 1), GridAttention.of(torch.cat(masks, 1))

    def _in_order(self, own: Tensor, passage: Tensor) -> tuple[Tensor, Tensor]:
        return (passage, own) if self.layout.cached == "first" else (own, passage)

    def _words(self, inputs: Inputs, passage_ids: Tensor) -> tuple[Tensor, Tensor]:
        """The ids of the segment that is given, and of the passage."""

        def words(ids: Tensor, mask: Tensor) -> Tensor:
            is_special = (ids[..., None] == torch.tensor(self._special_ids)).any(2)
            return ids.masked_fill(is_special | (mask == 0), NO_WORD)

        return words(inputs["input_ids"], inputs["attention_mask"]), words(
            passage_ids, inputs["passage_mask"]
        )


class QuestionGraph(_JoiningGraph):
    """The other segment's lower layers, then both segments' upper layers, and the head."""

    def forward(self, inputs: Inputs) -> tuple[Tensor, ...]:
        passage, hidden = inputs["passage_states"], self.model.config.hidden_size
        own = self._lower_states(inputs, self.layout.start_of(self.layout.live))
        states, grid = self._joined(own, passage[..., :hidden], inputs)
        if self.layout.has_matching:
            ids = self._words(inputs, (passage[..., hidden:].long() * _byte_values()).sum(2))
            features = compare(*self._in_order(own, passage[..., :hidden]), *self._in_order(*ids))
            states = matching_of(self.model)(states, features)
        return self._finish(grid.pack(states), self.layout.sep_layers, grid)


class SeparatedGraph(_DecomposedGraph):
    """With join=frozen, the lower layers of either segment, so that a question passes them only once."""

    def __init__(self, model: Any, head: HeadKind, reads_types: bool, layout: Decomposition) -> None:
        super().__init__(model, head, reads_types, layout)
        self.outputs = ["states"]
        if self.architecture.has_absolute_positions:
            self.axes["position_ids"] = self.axes["input_ids"]

    def forward(self, inputs: Inputs) -> tuple[Tensor, ...]:
        return (self._lower_states(inputs),)


class FrozenGraph(_JoiningGraph):
    """The upper layers, which update the question alone, and the head."""

    def __init__(self, *arguments: Any, first_state: bool) -> None:
        super().__init__(*arguments, first_state=first_state)
        self._centre = centre_of(self.model.get_input_embeddings().weight.detach())
        self.axes.pop("token_type_ids", None)
        self.axes |= {"states": self.axes["input_ids"], "passage_ids": self.axes["passage_mask"]}

    def forward(self, inputs: Inputs) -> tuple[Tensor, ...]:
        words = self.model.get_input_embeddings().weight
        features = overlap(*self._words(inputs, inputs["passage_ids"]), words, self._centre)
        own = matching_of(self.model)(inputs["states"], features)
        states, grid = self._joined(own, inputs["passage_states"], inputs)
        states, columns = grid.pack(states), torch.arange(own.shape[1])
        if self.layout.cached == "first":  # The very first token is updated too.
            columns = functional.pad(columns + inputs["passage_states"].shape[1], (1, 0))
        live, last = grid.for_columns(columns), len(self._layers) - 1
        assert live.rows is not None and live.chosen is not None
        for number in range(self.layout.sep_layers, last):
            states = states.index_copy(0, live.rows, self._through(slice(number, number + 1), states, live))
        if self.head not in self.architecture.averaging_heads:
            return self._finish(states, last, grid)
        read, states = live.chosen[1], self._top(states, last, live, first_only=False)
        return self._head_outputs(mean(read.spread(states), read.mask[:, None])[:, 0])


def decomposed_graphs(
    model: Any,
    head: HeadKind,
    reads_types: bool,
    layout: Decomposition,
    special_ids: Sequence[int],
    first_state: bool,
) -> list[Graph]:
    """In the order of `graph_names`."""
    lower, upper = (SeparatedGraph, FrozenGraph) if layout.join == "frozen" else (PassageGraph, QuestionGraph)
    shared = model, head, reads_types, layout
    return [lower(*shared), upper(*shared, special_ids, first_state=first_state)]


def _byte_values() -> Tensor:
    return torch.tensor([256**place for place in range(ID_BYTES)])
