"""Bytes to text: compression, encodings, and files that are not data at all."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

from bertlab.errors import UserError

MAX_LINE = 16_000_000  # Characters in a line, a quoted cell or an element of a JSON array.
_CHUNK = 1 << 20
_CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0e-\x19]")

# UTF-32 comes first, because its little-endian mark starts with UTF-16's.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_NOT_DATA = {
    r"\Z": "is empty. Check the export or download that made it.",
    r"version https://git-lfs": "is a Git LFS pointer, not the data. Run `git lfs pull` in its repository.",
    r"(?i)(<\?xml[^>]*>\s*)?<(!doctype html|html|head|body)\b": (
        "is an HTML page, not data: probably the error or login page of a failed download. Download it again."
    ),
    r"<\?xml": "is XML, which cannot be read. Save it as CSV or JSON Lines.",
}
_BINARY_FORMATS = {
    b"PK\x03\x04": "is a zip archive or an Excel workbook. Unpack it, or save the sheet as CSV.",
    b"\xd0\xcf\x11\xe0": "is an Excel workbook. Save the sheet as CSV.",
}


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """The file's content, unpacked if it is gzip, whatever its name."""
    try:
        with path.open("rb") as file:
            if file.peek(2).startswith(b"\x1f\x8b"):
                with gzip.GzipFile(fileobj=file) as unpacked:
                    yield cast(IO[bytes], unpacked)
            else:
                yield file
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UserError(f"{path} is a damaged gzip file ({error}). Copy or download it again.") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or error}.") from None


class TextFile:
    """A file known to hold text, which can be read any number of times."""

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self.path = path
        with open_bytes(path) as file:
            head = file.read(4096)
        for magic, problem in _BINARY_FORMATS.items():
            if head.startswith(magic):
                raise UserError(f"{path} {problem}")
        encoding = encoding or _wide_or_marked_encoding(head)
        if not encoding and len(_CONTROL_BYTE.findall(head)) > 4 + len(head) // 20:
            raise UserError(f"{path} is not a text file. Use CSV, TSV, JSON, JSON Lines or Parquet.")
        self.encoding = encoding or _guess_encoding(path)
        with self.open() as text:
            self.start = text.read(65536).lstrip()
        for pattern, problem in _NOT_DATA.items():
            if re.match(pattern, self.start):
                raise UserError(f"{path} {problem}")

    @contextmanager
    def open(self) -> Iterator[IO[str]]:
        """The text, with every kind of line end as a newline.

        Bytes that do not decode become lone surrogates, so that they break one row and not the file.
        """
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
                    f"{self.path} is not valid {self.encoding} ({error}). Set data.encoding."
                ) from None

    def lines(self) -> Iterator[tuple[int, str]]:
        """Numbered lines, without their ends."""
        with self.open() as text:
            for number, line in enumerate(iter(lambda: text.readline(MAX_LINE + 1), ""), start=1):
                line = line.removesuffix("\n")
                if len(line) > MAX_LINE:
                    raise UserError(
                        f"{self.path}, line {number}: longer than the limit of {MAX_LINE:,} characters. "
                        "Check that the file has one example per line."
                    )
                # Files that were joined end to end keep their byte order marks, and DOS ends one with Ctrl-Z.
                yield number, line.removeprefix("\ufeff").removesuffix("\x1a")


def _wide_or_marked_encoding(head: bytes) -> str | None:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows as a zero in every other byte of the ASCII header.
    even, odd = head[:64:2].count(0), head[1:64:2].count(0)
    if max(even, odd) > 4 * min(even, odd) + 1:
        return "utf-16-be" if even > odd else "utf-16-le"
    return None


def _guess_encoding(path: Path) -> str:
    """UTF-8 or Windows-1252, from the whole file: its first accent may be on its last line."""
    decoder = codecs.getincrementaldecoder("utf-8")("ignore")
    high = valid = in_runs = line_length = 0
    with open_bytes(path) as file:
        while chunk := file.read(_CHUNK):
            line_length = 0 if b"\n" in chunk or b"\r" in chunk else line_length + len(chunk)
            if line_length > MAX_LINE:
                break  # This is one JSON value, or it is about to be refused, which should not take long.
            if not chunk.isascii():
                ascii_bytes = len(chunk.decode("ascii", "ignore"))
                in_chunk = len(chunk) - ascii_bytes
                valid_in_chunk = len(decoder.decode(chunk).encode()) - ascii_bytes
                high, valid = high + in_chunk, valid + valid_in_chunk
                if valid_in_chunk < in_chunk:
                    in_runs += sum(map(len, re.findall(rb"[\x80-\xff]{4,}", chunk)))
    # Western text has its accents one by one. Whole words of high bytes are another script.
    if 2 * valid < high < 3 * in_runs:
        raise UserError(
            f"{path} is neither UTF-8 nor Windows-1252. Save it as UTF-8, or name its encoding, "
            "for example data.encoding=gb18030, shift_jis or cp1251."
        )
    # Other encodings seldom form valid sequences by chance, so a fair share of them means damaged UTF-8.
    return "utf-8" if 10 * valid >= high else "cp1252"
