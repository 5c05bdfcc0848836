"""Bytes to text: compression, encodings, and files that are not data at all."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, cast

from bertlab.data.rows import SURROGATE
from bertlab.errors import UserError

MAX_LINE = 16_000_000  # Characters in a line or a quoted cell.

_BLOCK, _SAMPLE_BLOCKS = 4096, 16
_ANOTHER_SCRIPT = re.compile(rb"[\x80-\xff]{5}")
_PASSAGE = re.compile(r".{0,30}[^\0-\x7f].{0,50}")  # Around a character that is not ASCII.
_NOT_DATA = {
    r"version https://git-lfs": "is a Git LFS pointer, not the data. Run `git lfs pull` in its repository.",
    r"(?i)(<\?xml[^>]*>\s*)?<(!doctype html|html|head|body)\b": (
        "is an HTML page, not data: probably the error or login page of a failed download. Download it again."
    ),
    r"<\?xml": "is XML, which cannot be read. Save it as CSV or JSON Lines.",
}


class NoExamples(UserError):
    pass


class EmptyFile(NoExamples):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} is empty. Check the export or download that made it.")


class BinaryFile(UserError):
    def __init__(self, path: Path) -> None:
        super().__init__(
            f"{path} is not a text file. If it is, name its encoding, as in data.encoding=utf-8."
        )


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


def first_bytes(path: Path, count: int) -> bytes:
    with open_bytes(path) as file:
        return file.read(count)


def format_suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


class TextFile:
    """A file known to hold text, which can be read any number of times."""

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self.path = path
        self.encoding = encoding or detect_encoding(path)
        with self.open() as text:
            self.start = text.read(65536).lstrip()
        if not self.start:
            raise EmptyFile(path)
        for pattern, problem in _NOT_DATA.items():
            if re.match(pattern, self.start):
                raise UserError(f"{path} {problem}")

    @property
    def first_line(self) -> str:
        return self.start.partition("\n")[0]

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

    def encoding_notice(self) -> str | None:
        """A detected code page is a guess, so the user gets a passage to check it by."""
        if self.encoding.startswith("utf"):
            return None
        with self.open() as text:
            found = (
                (number, _PASSAGE.search(line)) for number, line in enumerate(text, 1) if not line.isascii()
            )
            example = next(
                (f", in which line {number} has {it[0].strip()!r}" for number, it in found if it), ""
            )
        return f"{self.path} is read as {self.encoding}{example}. If that is garbled, set data.encoding."


def detect_encoding(path: Path) -> str:
    import chardet

    with open_bytes(path) as file:
        # The first accent may be on the last line, so the sample passes over plain ASCII.
        # Zeros are the sign of UTF-16, and the escape is that of ISO 2022.
        blocks = iter(lambda: file.read(_BLOCK), b"")
        telling = (block for block in blocks if not block.isascii() or b"\0" in block or b"\x1b$" in block)
        sample = b"".join(islice(telling, _SAMPLE_BLOCKS + 1))  # The last shows chardet that it was cut.
    if len(sample) <= _SAMPLE_BLOCKS * _BLOCK and b"\0" not in sample and _ANOTHER_SCRIPT.search(sample):
        # English lines would outvote a few in Chinese or Russian.
        sample = b"\n".join(line for line in sample.splitlines() if not line.isascii())
    # With the code pages of DOS and old Macs as candidates, Western text is often taken for one of them.
    era = chardet.EncodingEra.MODERN_WEB
    guess = chardet.detect(sample, max_bytes=_SAMPLE_BLOCKS * _BLOCK, encoding_era=era, compat_names=False)
    if (found := guess["encoding"]) is None:
        raise BinaryFile(path)
    if not found.startswith("utf"):
        _refuse_damaged_utf8(path, sample.decode("utf-8", "replace"))
    return found


def _refuse_damaged_utf8(path: Path, sample: str) -> None:
    """One bad byte rules UTF-8 out for the detector, and any other encoding would garble all the rest."""
    if 0 < 2 * sample.count("\ufffd") <= len(sample) - len(sample.encode("ascii", "ignore")):
        for number, line in TextFile(path, "utf-8").lines():
            if SURROGATE.search(line):
                raise UserError(
                    f"{path}, line {number}: not valid utf-8, though much of the file is. Fix the line, or "
                    "name the encoding: with data.encoding=utf-8 only such rows are broken."
                )
