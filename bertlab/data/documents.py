"""Documents to passages: cut along headings, paragraphs and sentences, so that a model reads each whole."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from bertlab.data.formats.markup import DOCUMENT_SUFFIXES, Document
from bertlab.data.formats.text import format_suffix
from bertlab.data.sources.files import walk

PASSAGE_LENGTH = 200  # In tokens: a few paragraphs, and within what embedding models are trained on.


class Excerpt(NamedTuple):
    """A passage of a document."""

    text: str  # What a model reads: a line with the headings above it, and then the body.
    body: str
    heading: str | None  # The nearest one.
    title: str | None


def _rough_tokens(text: str) -> int:
    return len(text.encode()) // 4


@dataclass(frozen=True)
class Splitter:
    size: Callable[[str], int] = _rough_tokens
    most: int = PASSAGE_LENGTH

    def parts(self, text: str, lead: str = "") -> list[str]:
        """Each fits behind `lead`. Only white space between them is lost."""
        from semantic_text_splitter import TextSplitter

        if len(text) < 20 * self.most and self.size(lead + text) <= self.most:
            return [text]
        # The lead comes off the capacity, since the library takes it that no part has more tokens than bytes.
        taken = self.size(lead)
        splitter = TextSplitter.from_callback(
            lambda part: max(self.size(lead + part) - taken, 0), self.most - taken
        )
        return splitter.chunks(text)

    def excerpts(self, document: Document) -> Iterator[Excerpt]:
        """No passage spans two sections, so an edit changes only those of its own."""
        sections, shown = document.sections, set[str]()
        for number, (headings, text) in enumerate(sections, start=1):
            following = sections[number].headings if number < len(sections) else ()
            if not text and following[: len(headings)] == headings:  # They lead the next one's passages.
                continue
            kept = headings
            while kept and self.size(" > ".join(kept)) > self.most // 3:
                kept = kept[1:]
            # A heading that is too long to repeat is read once, as text.
            unshown = [one for one in headings if one not in kept and one not in shown]
            shown.update(headings)
            lead = f"{' > '.join(kept)}\n" if kept else ""
            for body in self.parts("\n\n".join([*unshown, text]).strip("\n"), lead):
                if whole := (lead + body).strip():
                    yield Excerpt(whole, body, headings[-1] if headings else None, document.title)


def source_name(file: Path, given: Path) -> str:
    """From the working directory or else from the input, so that no answer tells where a project lies."""
    start = Path.cwd() if given.is_relative_to(Path.cwd()) else given.parent
    return os.fsencode(file.relative_to(start).as_posix()).decode(errors="backslashreplace")


def documents_in(folder: Path) -> list[Path]:
    return [file for file in walk(folder) if format_suffix(file) in DOCUMENT_SUFFIXES and file.is_file()]
