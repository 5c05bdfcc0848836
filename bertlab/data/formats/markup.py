"""Markdown, HTML and plain text as a document: the words that a reader sees, under their headings."""

import codecs
import json
import logging
import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass, field
from html import escape
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from bertlab.data.formats.text import BinaryFile, detect_encoding, format_suffix, open_bytes
from bertlab.errors import UserError

log = logging.getLogger(__name__)

MARKDOWN_SUFFIXES, HTML_SUFFIXES = (".md", ".markdown", ".mdx"), (".html", ".htm", ".xhtml")
MARKUP_SUFFIXES = (*MARKDOWN_SUFFIXES, *HTML_SUFFIXES)
DOCUMENT_SUFFIXES = (*MARKUP_SUFFIXES, ".txt", ".text", ".rst")

_FRONT_MATTER = re.compile(r"(---|\+\+\+)[ \t]*\n(?!\n)(.*?)^(?:\1|\.\.\.)[ \t]*$", re.DOTALL | re.MULTILINE)
# Any other tag within a line of Markdown is text, as in List<String> or <your name>.
_INLINE_TAG = re.compile(
    r"<!--|</?(a|abbr|b|big|br|cite|code|del|details|div|em|font|i|img|ins|kbd|li|mark|ol|p|s|samp|"
    r"small|span|strong|sub|summary|sup|tt|u|ul|var|wbr)(\s*/?>|\s[^>]*=)",
    re.IGNORECASE,
)
# Left open, as in "the <script> tag" or MDX's <iframe />, these would hide the rest of a document.
_SWALLOWING_TAG = re.compile(
    r"<(script|style|template|noscript|nav|svg|iframe|textarea|title)\b", re.IGNORECASE
)
# XHTML and MDX close them by a slash, which HTML ignores.
_EMPTY_TAG = re.compile(rf"{_SWALLOWING_TAG.pattern}[^<>]*/>", re.IGNORECASE)
_UNSEEN = "script, style, template, noscript, nav:not(:has(main, article)), svg, iframe, .headerlink"
_HEADING = re.compile("h[1-6]")
# What stands around an element's text. Passages end at the widest gap that they can.
_PARAGRAPHS = (
    *("address", "article", "aside", "blockquote", "caption", "details", "div", "dl", "fieldset", "figure"),
    *("footer", "form", "header", "hr", "main", "ol", "p", "pre", "section", "table", "ul"),
)
_LINES = ("br", "button", "center", "dd", "dt", "figcaption", "legend", "li", "option", "summary", "tr")
_GAPS = dict.fromkeys(_PARAGRAPHS, "\n\n") | dict.fromkeys(_LINES, "\n") | {"td": " | ", "th": " | "}
_WIDTHS = ("", " ", " | ", "\n", "\n\n")


class Section(NamedTuple):
    headings: tuple[str, ...]  # From the outermost to its own.
    text: str


@dataclass(frozen=True)
class Document:
    sections: list[Section]
    title: str | None = None
    fields: dict[str, Any] = field(default_factory=dict)  # From its front matter.


def read_document(path: Path, encoding: str | None = None) -> Document:
    text, suffix = _text_of(path, encoding), format_suffix(path)
    if suffix in HTML_SUFFIXES:
        return _from_html(text, {})
    if suffix in MARKDOWN_SUFFIXES:
        fields, text = _without_front_matter(text)
        return _from_html(_rendered(text), fields)
    # A line's end within a paragraph is most often a wrap, and no place to end a passage.
    text = re.sub(r"(?<=[^\s.!?:])[ \t]*\n(?=[a-z])", " ", text)
    return Document([Section((), re.sub(r"\n\s*\n", "\n\n", text).strip())])


def _text_of(path: Path, encoding: str | None) -> str:
    with open_bytes(path) as file:
        content = file.read()
    if encoding is None:
        # Without its mark, UTF-16 cannot be told from bytes that are no text.
        if b"\0" in content and not content.startswith((codecs.BOM_LE, codecs.BOM_BE, codecs.BOM_UTF32_BE)):
            raise BinaryFile(path)
        if not (encoding := detect_encoding(path)).startswith(("utf", "ascii")):
            log.warning("%s is read as %s. If its passages are garbled, set data.encoding.", path, encoding)
    try:
        text = content.decode(encoding).removeprefix("\ufeff").removesuffix("\x1a")
    except LookupError:
        raise UserError(f"data.encoding={encoding} is unknown. Try utf-8 or cp1252.") from None
    except UnicodeDecodeError as error:
        line = 1 + content.count(b"\n", 0, error.start)
        raise UserError(f"{path}, line {line}: not valid {encoding}. Fix it, or set data.encoding.") from None
    return re.sub(r"\r\n?", "\n", text)


def _without_front_matter(text: str) -> tuple[dict[str, Any], str]:
    """Its texts and lists of texts. What is no mapping lies between two rules, and is part of the text."""
    if not (found := _FRONT_MATTER.match(text)):
        return {}, text
    try:
        given = tomllib.loads(found[2]) if found[1] == "+++" else yaml.load(found[2], yaml.BaseLoader)
    except (ValueError, yaml.YAMLError, RecursionError):
        given = None
    if not isinstance(given, dict):
        return {}, text
    fields = {
        name: value
        for name, value in given.items()
        if all(isinstance(one, str) for one in (value if isinstance(value, list) else [value]))
    }
    # YAML leaves the halves of an escaped emoji apart.
    whole = json.dumps(fields, ensure_ascii=False).encode("utf-16", "surrogatepass")
    return json.loads(whole.decode("utf-16", "replace")), text[found.end() :]


def _rendered(markdown: str) -> str:
    from markdown_it import MarkdownIt
    from markdown_it.rules_block import reference

    def link_definition(state: Any, line: int, end: int, silent: bool) -> bool:
        """A footnote without spaces would pass for one."""
        is_footnote = state.src.startswith("[^", state.bMarks[line] + state.tShift[line])
        return not is_footnote and reference(state, line, end, silent)

    def inline_tag(_: Any, tokens: list[Any], place: int, *__: Any) -> str:
        return tag if _INLINE_TAG.match(tag := tokens[place].content) else escape(tag)

    # The parser drops what lies deeper than maxNesting.
    parser = MarkdownIt("commonmark", {"maxNesting": 100}).enable(["table", "strikethrough"])
    parser.add_render_rule("html_inline", inline_tag)
    parser.block.ruler.at("reference", link_definition)
    html = parser.render(markdown)
    closed = {found[1].lower(): found.start() for found in re.finditer(r"</(\w+)", html)}  # The last of each.
    return _SWALLOWING_TAG.sub(
        lambda tag: tag[0] if closed.get(tag[1].lower(), -1) > tag.start() else escape(tag[0]), html
    )


def _from_html(html: str, fields: dict[str, Any]) -> Document:
    from selectolax.lexbor import LexborHTMLParser

    page = LexborHTMLParser(_EMPTY_TAG.sub(" ", html))
    named = page.css_first("head > title")
    for node in reversed(page.css(_UNSEEN)):  # Inner ones first, while they still have a parent.
        node.decompose()
    sections: list[Section] = []
    trail: dict[int, str] = {}  # By level.
    for level, heading, text in _headed_texts(page.body):
        if heading:
            trail = {outer: name for outer, name in trail.items() if outer < level} | {level: heading}
        sections.append(Section(tuple(trail.values()), text))
    first = next((one.headings[0] for one in sections if one.headings), None)
    title = fields.get("title") or (named and named.text())
    title = " ".join(title.split()) if isinstance(title, str) else None
    if title and title != first and not page.css_first("h1"):
        sections = [Section((title, *one.headings), one.text) for one in sections]
    return Document(sections, title or first, fields)


def _headed_texts(body: Any) -> Iterator[tuple[int, str, str]]:
    """Each heading's level and words, and the text up to the next. What precedes the first has level 0."""
    level, heading, gap = 0, "", ""
    parts: list[str] = []
    pending = [body] if body else []  # A stack, since a page can be deeper than Python may recurse.
    while pending:
        node, words = pending.pop(), ""
        if isinstance(node, str):
            gap = max(gap, node, key=_WIDTHS.index)
        elif _HEADING.fullmatch(node.tag or "") and (name := " ".join(_lines_of(node).split())):
            yield level, heading, "".join(parts)
            level, heading, parts = int(node.tag[1]), name, []
        elif node.tag == "pre":
            words, gap = _lines_of(node).strip("\n").rstrip(), "\n\n"
            pending.append("\n\n")
        elif node.is_text_node or node.tag == "img":
            text = node.text_content if node.is_text_node else f" {node.attributes.get('alt') or ''} "
            words, gap = " ".join(text.split()), gap or " " * text[:1].isspace()
            pending.append(" " * text[-1:].isspace())
        elif node.is_element_node:
            around = _GAPS.get(node.tag, "")
            pending += [around, *reversed(list(node.iter(include_text=True))), around]
        if words:
            parts += [gap, words] if parts else [words]
            gap = ""
    yield level, heading, "".join(parts)


def _lines_of(node: Any) -> str:
    for line in node.css("br, div"):
        line.insert_after("\n")
    return node.text()
