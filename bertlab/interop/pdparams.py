"""Paddle's `.pdparams` file: a pickled dict from names to NumPy arrays."""

from pathlib import Path
from typing import Any

import numpy as np

from bertlab.errors import UserError
from bertlab.interop.inert_pickle import Call, read_pickle

_NUMBER_TYPES = ("f2", "f4", "f8", "i4", "i8", "u2")
_ARRAY_MAKERS = ("numpy.core.multiarray._reconstruct", "numpy._core.multiarray._reconstruct")
_NAME_TABLE, _PIECE_TABLE = "StructuredToParameterName@@", "UnpackBigParamInfor@@"


def read_pdparams(path: Path) -> dict[str, np.ndarray]:
    try:
        # A pickle can list the same bytes under any number of names; tied weights do so twice.
        return _arrays(read_pickle(path), room=4 * path.stat().st_size)
    except (ValueError, OverflowError) as error:
        raise UserError(
            f"{path} is not a whole .pdparams file of weights: {error!s:.300}. Copy or save it again."
        ) from None


def _arrays(entries: Any, room: int) -> dict[str, np.ndarray]:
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
        room -= arrays[name].nbytes
        if room < 0:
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
