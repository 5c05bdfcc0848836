"""Looking into an ONNX file without the `onnx` package, which a server need not install."""

from pathlib import Path
from typing import Any

import numpy as np

from bertlab.errors import UserError

WORD_TABLES = ("word_embeddings.weight", "tok_embeddings.weight")  # How their names end.

# The numbers of fields in onnx.proto.
_GRAPH, _WEIGHTS, _OUTPUTS = 7, 5, 12
_DIMS, _NAME, _BYTES, _ELSEWHERE = 1, 8, 9, 13  # Of a weight.
_SIZES = (2, 1, 2, 1, 1)  # From an output, through its type and its shape, to each fixed size.


def outputs_of(graph: Path) -> dict[str, int | None]:
    """By name, each one's last fixed size."""
    return {
        _fields(one, 1)[0].decode(): next(reversed(_fields(one, *_SIZES)), None)
        for one in _parts(graph, _OUTPUTS)
    }


def word_vectors_of(graph: Path) -> np.ndarray:
    """[vocabulary, hidden]"""
    for weight in _parts(graph, _WEIGHTS):
        if _fields(weight, _NAME)[0].decode().endswith(WORD_TABLES):
            shape = _fields(weight, _DIMS)
            if content := _fields(weight, _BYTES):
                return np.frombuffer(content[0], "<f4").reshape(shape)
            place = dict(zip(_fields(weight, _ELSEWHERE, 1), _fields(weight, _ELSEWHERE, 2), strict=True))
            return np.memmap(f"{graph}.data", "<f4", "r", int(place[b"offset"]), tuple(shape))
    raise UserError(f"{graph} has no table of word vectors.")


def _parts(graph: Path, number: int) -> list[bytes]:
    from google.protobuf.message import DecodeError

    try:
        return _fields(graph.read_bytes(), _GRAPH, number)
    except DecodeError as error:
        raise UserError(f"{graph} is not an ONNX file: {error}.") from None


def _fields(message: bytes, number: int, *further: int) -> list[Any]:
    from google.protobuf.empty_pb2 import Empty
    from google.protobuf.unknown_fields import UnknownFieldSet

    found = [one.data for one in UnknownFieldSet(Empty.FromString(message)) if one.field_number == number]
    return [inner for one in found for inner in _fields(one, *further)] if further else found
