"""The modules that become ONNX graphs: stock transformers layers on ordinary padded inputs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from bertlab.data.tokenizer import InputEncoder, Side
from bertlab.models.architectures.base import HeadKind
from bertlab.models.architectures.registry import architecture_of
from bertlab.models.decomposed.matching import NO_WORD, compare, matching_of
from bertlab.models.decomposed.network import Decomposition
from bertlab.models.network import layer_stack
from bertlab.models.pooling import SentenceHead, mean

# With join=match, each token's id follows its state, a byte to a channel, which even fp16 keeps exactly.
ID_BYTES = 4
_OUTPUTS = {"span": ["start_logits", "end_logits"], "embedding": ["sentence_embedding"]}


class Graph(nn.Module):
    """`forward` takes a dict of the inputs that `axes` lists, each with the names of its dynamic axes."""

    axes: dict[str, list[str]]
    outputs: list[str]

    def __init__(self, model: Any, head: HeadKind, reads_types: bool, axes: list[str]) -> None:
        super().__init__()
        self.model, self.head = model, head
        names = ["input_ids", "attention_mask", *(["token_type_ids"] if reads_types else [])]
        self.axes = dict.fromkeys(names, axes)
        self.outputs = _OUTPUTS.get(head, ["logits"])
        self.eval()


class WholeGraph(Graph):
    def __init__(self, model: Any, head: HeadKind, reads_types: bool) -> None:
        axes = ["batch", "options", "length"] if head == "choice" else ["batch", "length"]
        super().__init__(model, head, reads_types, axes)

    def forward(self, inputs: dict[str, Tensor]) -> tuple[Tensor, ...]:
        output = self.model(**inputs)
        return tuple(output[name] for name in self.outputs)


class SigmoidGraph(WholeGraph):
    """A cross-encoder whose files name a sigmoid."""

    def __init__(self, model: Any, reads_types: bool) -> None:
        super().__init__(model, "sequence", reads_types)
        self.outputs = ["scores"]

    def forward(self, inputs: dict[str, Tensor]) -> tuple[Tensor, ...]:
        return (self.model(**inputs).logits.sigmoid(),)


class WindowedGraph(WholeGraph):
    """A classifier of lone texts of any length: it cuts the windows itself, and averages their logits."""

    def __init__(self, model: Any, reads_types: bool, encoder: InputEncoder, step: int, most: int) -> None:
        """A window starts every `step` tokens, within a text's first `most`."""
        super().__init__(model, "sequence", reads_types)
        self._length, self._width = encoder.max_length, encoder.room(pair=False)
        self._lead, self._step, self._most = encoder.leading_specials, step, most

    def forward(self, inputs: dict[str, Tensor]) -> tuple[Tensor, ...]:
        length, specials = inputs["input_ids"].shape[1], self._length - self._width
        sizes = inputs["attention_mask"].sum(1)[:, None, None] - specials  # [batch, 1, 1]
        read = sizes.clamp(max=self._most)
        # An export cannot count windows by the data, so there may be up to two too many, which get no weight.
        starts = self._step * torch.arange((length + self._step - 1) // self._step)[:, None]  # [windows, 1]
        is_needed = (starts == 0) | (starts + self._width - self._step < read)  # [batch, windows, 1]
        places = torch.arange(torch.sym_min(length, self._length))
        kept = (read - starts).clamp(0, self._width)
        # Where each place of each window is in the input: before the text, in it, or after it.
        sources = places + torch.where(
            places < self._lead + kept, starts * (places >= self._lead), sizes - kept
        )
        mask = (places < kept + specials).long()  # [batch, windows, places]
        windows = {
            name: one.gather(1, (sources * mask).flatten(1)).view_as(mask) for name, one in inputs.items()
        } | {"attention_mask": mask}
        logits = self.model(**{name: one.flatten(0, 1) for name, one in windows.items()}).logits
        logits = logits.view(*mask.shape[:2], -1)
        return ((logits * is_needed).sum(1) / is_needed.sum(1),)


class SentenceGraph(WholeGraph):
    """With `masks_prompt`, a further input says which tokens are pooled."""

    def __init__(
        self, model: Any, reads_types: bool, sentence_head: SentenceHead, masks_prompt: bool
    ) -> None:
        super().__init__(model, "embedding", reads_types)
        self.sentence_head = sentence_head
        self._mask = "pooling_mask" if masks_prompt else "attention_mask"
        self.axes[self._mask] = self.axes["attention_mask"]

    def forward(self, inputs: dict[str, Tensor]) -> tuple[Tensor, ...]:
        ordinary = {name: one for name, one in inputs.items() if name != "pooling_mask"}
        return (self.sentence_head(self.model.base_model(**ordinary)[0], inputs[self._mask]),)


class _DecomposedGraph(Graph):
    def __init__(self, model: Any, head: HeadKind, reads_types: bool, layout: Decomposition) -> None:
        super().__init__(model, head, reads_types, ["batch", "length"])
        architecture = architecture_of(model.config)
        assert architecture is not None
        self.layout, self.architecture = layout, architecture

    @property
    def _layers(self) -> list[nn.Module]:
        return list(layer_stack(self.model))

    def _lower_states(self, inputs: dict[str, Tensor], side: Side) -> Tensor:
        """[batch, length, hidden]: one segment after the separated layers."""
        ids, mask = inputs["input_ids"], inputs["attention_mask"]
        start = self.layout.second_position if side == "second" else 0
        # Padding stays at the first position, so that no amount of it runs past the table.
        positions = start + torch.arange(ids.shape[1]) * mask
        states = self.architecture.embed(self.model, ids, positions, inputs.get("token_type_ids"))
        return self._through(self._layers[: self.layout.sep_layers], states, mask)

    def _through(self, layers: list[nn.Module], states: Tensor, mask: Tensor) -> Tensor:
        for layer in layers:
            output = layer(states, **self.architecture.padded_arguments(self.model, layer, states, mask))
            states = output[0] if isinstance(output, tuple) else output
        return states


class PassageGraph(_DecomposedGraph):
    """The cached segment's lower layers: what `bertlab index` stores."""

    def __init__(self, model: Any, head: HeadKind, reads_types: bool, layout: Decomposition) -> None:
        super().__init__(model, head, reads_types, layout)
        self.outputs = ["passage_states"]

    def forward(self, inputs: dict[str, Tensor]) -> tuple[Tensor, ...]:
        states = self._lower_states(inputs, self.layout.cached)
        if self.layout.join == "match":
            id_bytes = inputs["input_ids"][..., None] // _byte_values() % 256
            states = torch.cat([states, id_bytes.to(states.dtype)], 2)
        return (states,)


class QuestionGraph(_DecomposedGraph):
    """The other segment's lower layers, then both segments' upper layers, and the head."""

    def __init__(
        self, model: Any, head: HeadKind, reads_types: bool, layout: Decomposition, special_ids: Sequence[int]
    ) -> None:
        super().__init__(model, head, reads_types, layout)
        self._special_ids = list(special_ids)
        self.axes |= {name: ["batch", "passage_length"] for name in ("passage_states", "passage_mask")}

    def forward(self, inputs: dict[str, Tensor]) -> tuple[Tensor, ...]:
        passage_is_first, hidden = self.layout.cached == "first", self.model.config.hidden_size

        def in_order(question: Tensor, passage: Tensor) -> tuple[Tensor, Tensor]:
            return (passage, question) if passage_is_first else (question, passage)

        own = self._lower_states(inputs, "second" if passage_is_first else "first")
        texts = in_order(own, inputs["passage_states"][..., :hidden])
        masks = in_order(inputs["attention_mask"], inputs["passage_mask"])
        # Positions are already in the states, so the first segment's padding may stay in the middle.
        states, mask = torch.cat(texts, 1), torch.cat(masks, 1)
        if self.layout.join == "match":
            passage_ids = (inputs["passage_states"][..., hidden:].long() * _byte_values()).sum(2)
            ids = map(self._words, in_order(inputs["input_ids"], passage_ids), masks)
            states = matching_of(self.model).add(states, compare(*texts, *ids))
        states = self._through(self._layers[self.layout.sep_layers :], states, mask)
        states = self.architecture.final_norm(self.model, states)
        call_head = self.architecture.heads[self.head]
        if self.head == "span":
            return call_head(self.model, states).unbind(-1)
        if self.head in self.architecture.averaging_heads:
            return (call_head(self.model, mean(states, mask[:, None])[:, 0]),)
        return (call_head(self.model, states[:, 0]),)

    def _words(self, ids: Tensor, mask: Tensor) -> Tensor:
        is_special = (ids[..., None] == torch.tensor(self._special_ids)).any(2)
        return ids.masked_fill(is_special | (mask == 0), NO_WORD)


def _byte_values() -> Tensor:
    return torch.tensor([256**place for place in range(ID_BYTES)])
