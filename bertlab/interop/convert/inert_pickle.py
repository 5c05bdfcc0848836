"""A pickle, read as data alone: nothing that it names is imported or called.

A restricted `pickle.Unpickler` would still pass the file's bytes to NumPy's constructors, and allocate
whatever the file's lengths and memo indices ask for.
"""

import mmap
import pickletools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_MOST_INSTRUCTIONS = 1_000_000  # A tensor takes about forty.
_LITERALS = {
    *("BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "NONE"),
    *("BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8", "BINSTRING", "SHORT_BINSTRING"),
    *("BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"),
}
# How many items an instruction takes off the stack. None: all since the last mark.
_TUPLES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "TUPLE": None}
_ADDITIONS = {"SETITEM": 2, "SETITEMS": None, "APPEND": 1, "APPENDS": None}


@dataclass(eq=False, repr=False)
class Call:
    """An object as the pickle describes it: `function(*arguments)`, then given `state`."""

    function: str
    arguments: Any
    state: Any = None


def read_pickle(path: Path) -> Any:
    """Plain containers and `Call`s. Raises ValueError for anything else."""
    interpreter = _Interpreter()
    # Unlike a file, a map never allocates more for a read than it has left.
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        try:
            stream: Any = content
            for count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
                if count > _MOST_INSTRUCTIONS:
                    raise ValueError("it holds far more objects than a model has")
                interpreter.execute(opcode.name, argument)
            (result,) = interpreter.stack
        except (LookupError, TypeError, AttributeError, DeprecationWarning):
            raise ValueError("its instructions do not fit together") from None
    return result


class _Interpreter:
    """The part of pickle's stack machine that a dict of arrays needs."""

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
