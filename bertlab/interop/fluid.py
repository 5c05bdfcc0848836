"""Paddle fluid's `params/` folder: one file for each variable, named after it."""

import math
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from bertlab.errors import UserError

# The format's version, the number of sequence levels, the tensor's version, the description's size.
_HEADER = struct.Struct("<IQII")
_LONGEST_DESCRIPTION = 64
_DTYPE_TAG, _DIMENSION_TAG = 0x08, 0x10
_DTYPES = {2: "<i4", 3: "<i8", 4: "<f2", 5: "<f4", 6: "<f8"}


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
