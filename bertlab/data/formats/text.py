"""Bytes to text: compression, encodings, and files that are not data at all."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import IO, cast

from bertlab.errors import UserError

MAX_LINE = 16_000_000  # Characters in a line, a quoted cell or an element of a JSON array.
_BLOCK = 4096
_SAMPLE_BLOCKS = 16
_NOT_DATA = {
    r"\Z": "is empty. Check the export or download that made it.",
    r"version https://git-lfs": "is a Git LFS pointer, not the data. Run `git lfs pull` in its repository.",
    r"(?i)(<\?xml[^>]*>\s*)?<(!doctype html|html|head|body)\b": (
        "is an HTML page, not data: probably the error or login page of a failed download. Download it again."
    ),
    r"<\?xml": "is XML, which cannot be read. Save it as CSV or JSON Lines.",
}
_LINES_CHECKED = 1000
_LONGEST_PIECE = 4096  # A JSON file may be one line of any length.
_BYTE_FOR_BYTE = "latin-1"
_NOT_ASCII = re.compile(rb"[\x80-\xff]+")


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """The file's content, unpacked if it is gzip, whatever its name."""
    try:
        with path.open("rb") as file:
            yield cast(IO[bytes], gzip.GzipFile(fileobj=file)) if file.peek(2)[:2] == b"\x1f\x8b" else file
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UserError(f"{path} is a damaged gzip file ({error}). Copy or download it again.") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or error}.") from None


class TextFile:
    """A file known to hold text, which can be read any number of times."""

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self.path = path
        self.encoding = encoding or _detected_encoding(path)
        with self.open() as text:
            self.start = text.read(65536).lstrip()
        for pattern, problem in _NOT_DATA.items():
            if re.match(pattern, self.start):
                raise UserError(f"{path} {problem}")

    @contextmanager
    def open(self) -> Iterator[IO[str]]:
        """The text. Bytes that do not decode become lone surrogates, which break a row and not the file."""
        with open_bytes(self.path) as file:
            try:
                encoding = "utf-8-sig" if codecs.lookup(self.encoding).name == "utf-8" else self.encoding
                text = io.TextIOWrapper(file, encoding=encoding, errors="surrogateescape")
            except LookupError:
                raise UserError(f"data.encoding={self.encoding} is unknown. Try utf-8 or cp1252.") from None
            try:
                with text:
                    yield text
            except UnicodeError as error:
                raise UserError(
                    f"{self.path} is not valid {encoding} ({error}). Set data.encoding."
                ) from None

    def lines(self) -> Iterator[tuple[int, str]]:
        """Numbered lines, without their ends."""
        with self.open() as text:
            for number, line in enumerate(iter(lambda: text.readline(MAX_LINE + 1), ""), start=1):
                if len(line := line.removesuffix("\n")) > MAX_LINE:
                    raise UserError(
                        f"{self.path}, line {number}: longer than the limit of {MAX_LINE:,} characters. "
                        "Check that the file has one example per line."
                    )
                # Files that were joined end to end keep their byte order marks, and DOS ends one with Ctrl-Z.
                yield number, line.removeprefix("\ufeff").removesuffix("\x1a")


def _detected_encoding(path: Path) -> str:
    import chardet

    with open_bytes(path) as file:
        # The first accent may be on the last line, so the sample passes over plain ASCII.
        # Zeros are the sign of UTF-16, and the escape is that of ISO 2022.
        blocks = iter(lambda: file.read(_BLOCK), b"")
        telling = (block for block in blocks if not block.isascii() or b"\0" in block or b"\x1b$" in block)
        sample = b"".join(islice(telling, _SAMPLE_BLOCKS + 1))
    # With the code pages of DOS and old Macs as candidates, Western text is often taken for one of them.
    era = chardet.EncodingEra.MODERN_WEB
    found = chardet.detect(sample, encoding_era=era, max_bytes=_SAMPLE_BLOCKS * _BLOCK, compat_names=False)
    if found["encoding"] is None:
        raise UserError(f"{path} is not a text file. If it is, name its encoding, as in data.encoding=utf-8.")
    return found["encoding"]


def encoding_notice(file: TextFile) -> str | None:
    """The encoding with a line to check it by, unless it is UTF-8."""
    if file.encoding in ("ascii", "utf-8", "utf-8-sig"):
        return None
    if not file.encoding.startswith("utf"):
        _refuse_damaged_utf8(file.path)
    number, text = next(chain(_beyond_ascii(file), _pieces_of_lines(file)))
    first = next((place for place, character in enumerate(text) if not character.isascii()), 0)
    return (
        f"{file.path} is read as {file.encoding}, in which line {number} has "
        f"{text[max(0, first - 30) : first + 50].strip()!r}. If that is garbled, set data.encoding."
    )


def _pieces_of_lines(file: TextFile) -> Iterator[tuple[int, str]]:
    number = 1
    with file.open() as text:
        while piece := text.readline(_LONGEST_PIECE):
            yield number, piece
            number += piece.endswith("\n")


def _beyond_ascii(file: TextFile) -> Iterator[tuple[int, str]]:
    return (piece for piece in _pieces_of_lines(file) if not piece[1].isascii())


def _refuse_damaged_utf8(path: Path) -> None:
    """One bad byte rules UTF-8 out for the detector, and any other encoding would garble all the rest."""
    valid = invalid = 0
    damaged_lines = []
    for number, text in islice(_beyond_ascii(TextFile(path, _BYTE_FOR_BYTE)), _LINES_CHECKED):
        for run in _NOT_ASCII.findall(text.encode(_BYTE_FOR_BYTE)):
            if run.decode("utf-8", "ignore").encode() == run:
                valid += len(run)
            else:
                invalid += len(run)
                damaged_lines.append(number)
    if damaged_lines and 2 * valid >= invalid:  # Other encodings seldom form valid UTF-8 by chance.
        raise UserError(
            f"{path}, line {damaged_lines[0]}: not valid utf-8, though much of the file is. Fix the "
            "line, or name the encoding: with data.encoding=utf-8 only such rows are broken."
        )
