"""Paddle's formats: fluid's `params/` folder, with a file for each variable, and the `.pdparams` pickle."""

import math
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from bertlab.errors import UserError
from bertlab.interop.convert.inert_pickle import Call, read_pickle

# The format's version, the number of sequence levels, the tensor's version, the description's size.
_HEADER = struct.Struct("<IQII")
_LONGEST_DESCRIPTION = 64
_DTYPE_TAG, _DIMENSION_TAG = 0x08, 0x10
_DTYPES = {2: "<i4", 3: "<i8", 4: "<f2", 5: "<f4", 6: "<f8"}

_NUMBER_TYPES = ("f2", "f4", "f8", "i4", "i8", "u2")
_ARRAY_MAKERS = ("numpy.core.multiarray._reconstruct", "numpy._core.multiarray._reconstruct")
_NAME_TABLE, _PIECE_TABLE = "StructuredToParameterName@@", "UnpackBigParamInfor@@"


def variable_files(folder: Path) -> list[Path]:
    """Without the config, the vocabulary and the program, which may share the folder."""
    return [
        path
        for path in sorted(folder.iterdir())
        if path.is_file()
        and path.suffix not in (".json", ".txt", ".md")
        and not path.name.startswith((".", "__"))
    ]


def read_variable(path: Path) -> np.ndarray:
    try:
        with path.open("rb") as file:
            dtype, shape = _read_header(file)
            # Compared before anything is allocated: a damaged header may claim any size.
            needed, held = math.prod(shape) * dtype.itemsize, path.stat().st_size - file.tell()
            if needed != held:
                raise ValueError(f"its shape {shape} takes {needed:,} bytes, and it holds {held:,}")
            return np.fromfile(file, dtype).reshape(shape)
    except ValueError as error:
        raise UserError(f"{path} is not a whole Paddle variable: {error}. Copy it again.") from None


def _read_header(file: BinaryIO) -> tuple[np.dtype, list[int]]:
    header = file.read(_HEADER.size)
    if len(header) < _HEADER.size:
        raise ValueError("it ends within its header")
    *versions_and_levels, size = _HEADER.unpack(header)
    if any(versions_and_levels) or size > _LONGEST_DESCRIPTION:
        raise ValueError("its header is not that of a parameter")
    # A protobuf message whose tags and values are all varints: the number type, then each dimension.
    numbers = list(_varints(file.read(size)))
    tags, values = numbers[::2], numbers[1::2]
    if len(tags) != len(values) or tags != [_DTYPE_TAG] + [_DIMENSION_TAG] * (len(tags) - 1):
        raise ValueError("its description is not a number type and a shape")
    if values[0] not in _DTYPES:
        raise ValueError(f"it has the unknown number type {values[0]}")
    if 0 in values[1:]:
        raise ValueError("it has a dimension of size 0")
    return np.dtype(_DTYPES[values[0]]), values[1:]


def _varints(encoded: bytes) -> Iterator[int]:
    value = shift = 0
    for byte in encoded:
        value, shift = value | (byte & 0x7F) << shift, shift + 7
        if byte < 0x80:
            yield value
            value = shift = 0
    if shift:
        raise ValueError("its description ends within a number")


def read_pdparams(path: Path) -> dict[str, np.ndarray]:
    try:
        # A pickle can list the same bytes under any number of names; tied weights do so twice.
        return _arrays(read_pickle(path), byte_budget=4 * path.stat().st_size)
    except (ValueError, OverflowError) as error:
        raise UserError(
            f"{path} is not a whole .pdparams file of weights: {error!s:.300}. Copy or save it again."
        ) from None


def _arrays(entries: Any, byte_budget: int) -> dict[str, np.ndarray]:
    if not isinstance(entries, dict):
        raise ValueError(f"it holds {_kind(entries)}, not a dict of arrays")
    entries.pop(_NAME_TABLE, None)
    piece_table = entries.pop(_PIECE_TABLE, {})
    arrays = {}
    for name, entry in entries.items():
        try:
            arrays[name] = _array(entry)
        except (ValueError, TypeError) as error:
            raise ValueError(f"cannot read {name!r:.100} ({error})") from None
        byte_budget -= arrays[name].nbytes
        if byte_budget < 0:
            raise ValueError("it lists more data than it holds")
    joined = {}
    try:  # Under protocols 2 and 3, Paddle cuts an array of more than 1 GiB into flat pieces.
        for name, cut in piece_table.items():
            pieces = [arrays.pop(piece) for piece in cut["slices"] if isinstance(piece, str)]
            joined[name] = np.concatenate(pieces).reshape(_shape(cut["OriginShape"]))
    except (KeyError, TypeError, AttributeError):
        raise ValueError("its list of split arrays is damaged") from None
    return arrays | joined


def _array(entry: Any) -> np.ndarray:
    match entry:
        case (str(), Call() as array):  # Outside a flat state dict, a tensor is saved with its name.
            entry = array
    match entry:
        case Call(function, _, (_, shape, Call("numpy.dtype", (code, *_), (_, order, *_)), fortran, data)):
            is_number = code in _NUMBER_TYPES and order in ("<", ">")
            if function in _ARRAY_MAKERS and is_number:
                values = np.frombuffer(_bytes(data), order + code)
                if code == "u2":  # NumPy has no bfloat16, so Paddle saves its bits.
                    values = (values.astype(np.uint32) << 16).view(np.float32)
                return values.reshape(_shape(shape), order="F" if fortran else "C")
    raise ValueError(f"it is {_kind(entry)}, not an array of numbers")


def _bytes(data: Any) -> bytes:
    match data:
        case bytes():
            return data
        case str(text) | Call("_codecs.encode", (str(text), "latin1")):  # Python 2; protocol 2.
            return text.encode("latin-1")
    raise ValueError("its values are not bytes")


def _shape(shape: Any) -> tuple[int, ...]:
    if not (isinstance(shape, tuple | list) and all(isinstance(size, int) and size > 0 for size in shape)):
        raise ValueError("its shape is not a list of sizes")
    return tuple(shape)


def _kind(value: Any) -> str:
    return f"a call of {value.function!r:.100}" if isinstance(value, Call) else f"a {type(value).__name__}"
