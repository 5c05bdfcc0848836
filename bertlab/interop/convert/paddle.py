"""Paddle's weights: fluid's `params/` folder, and the `.pdparams` pickle, which is read as data alone.

Nothing that a pickle names is imported or called. A restricted `pickle.Unpickler` would still pass the
file's bytes to NumPy's constructors, and allocate whatever the file's lengths and memo indices ask for.
"""

import math
import mmap
import pickletools
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from bertlab.errors import UserError

# The format's version, the number of sequence levels, the tensor's version, the description's size.
_HEADER = struct.Struct("<IQII")
_LONGEST_DESCRIPTION = 64
_DTYPE_TAG, _DIMENSION_TAG = 0x08, 0x10
_DTYPES = {2: "<i4", 3: "<i8", 4: "<f2", 5: "<f4", 6: "<f8"}
_MOST_INSTRUCTIONS = 1_000_000  # A tensor takes about forty.
_LITERALS = {
    *("BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "NONE"),
    *("BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8", "BINSTRING", "SHORT_BINSTRING"),
    *("BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"),
}
# How many items an instruction takes off the stack. None: all since the last mark.
_TUPLES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "TUPLE": None}
_ADDITIONS = {"SETITEM": 2, "SETITEMS": None, "APPEND": 1, "APPENDS": None}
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


@dataclass(eq=False, repr=False)
class Call:
    """An object as the pickle describes it: `function(*arguments)`, then given `state`."""

    function: str
    arguments: Any
    state: Any = None


def read_pickle(path: Path) -> Any:
    """Plain containers and `Call`s. Raises ValueError for anything else."""
    machine = _Machine()
    # Unlike a file, a map never allocates more for a read than it has left.
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        try:
            stream: Any = content
            for count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
                if count > _MOST_INSTRUCTIONS:
                    raise ValueError("it holds far more objects than a model has")
                machine.execute(opcode.name, argument)
            (result,) = machine.stack
        except (LookupError, TypeError, AttributeError, DeprecationWarning):
            raise ValueError("its instructions do not fit together") from None
    return result


class _Machine:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}

    def execute(self, name: str, argument: Any) -> None:
        stack = self.stack
        match name:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _ if name in _LITERALS:
                stack.append(argument)
            case "NEWTRUE" | "NEWFALSE":
                stack.append(name == "NEWTRUE")
            case "EMPTY_DICT" | "EMPTY_LIST":
                stack.append({} if name == "EMPTY_DICT" else [])
            case "MARK":
                self._marks.append(len(stack))
            case _ if name in _TUPLES:
                stack.append(tuple(self._take(_TUPLES[name])))
            case _ if name in _ADDITIONS:
                self._add(self._take(_ADDITIONS[name]))
            case "MEMOIZE" | "BINPUT" | "LONG_BINPUT":
                self._memo[len(self._memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(self._memo[argument])
            case "GLOBAL" | "STACK_GLOBAL":
                parts = argument.split(" ") if name == "GLOBAL" else self._take(2)
                stack.append(".".join(part[:100] for part in parts))
            case "REDUCE":
                function, arguments = self._take(2)
                if not isinstance(function, str):
                    raise TypeError
                is_dict = function == "collections.OrderedDict" and not arguments
                stack.append({} if is_dict else Call(function, arguments))
            case "BUILD":
                (stack[-1].state,) = self._take(1)
            case _:
                raise ValueError(f"it uses the pickle instruction {name}, which weights have no need of")

    def _take(self, count: int | None) -> list[Any]:
        start = self._marks.pop() if count is None else len(self.stack) - count
        if start < 0:
            raise IndexError
        items = self.stack[start:]
        del self.stack[start:]
        return items

    def _add(self, items: list[Any]) -> None:
        container = self.stack[-1]
        if not isinstance(container, dict):
            container.extend(items)
        elif all(isinstance(key, str) for key in items[::2]):  # Hashing nested tuples can take for ever.
            container.update(zip(items[::2], items[1::2], strict=True))
        else:
            raise ValueError("it has a dict whose keys are not names")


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
