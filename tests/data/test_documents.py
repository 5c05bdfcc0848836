"""Markdown, HTML and text as passages."""

import random
import re

import pytest

from bertlab.data.documents import Splitter
from bertlab.data.formats.markup import read_document
from bertlab.errors import UserError

MARKDOWN = """---
title: Bike care
tags: [chain, rain]
nested: {a: 1}
---
Before any heading, a List<String> and <b>bo</b>ld.<!-- unseen -->

Chain
-----
### Oil & `wax`
- one
- two, [linked](https://example.org/x) ![a drop](drop.png)

```sh
# no heading
  indented
```

| Part | Weeks |
|---|---|
| chain | 2 |

<script>unseen()</script>

## Alone
"""
HTML = """<?xml version="1.0"?><!DOCTYPE html><title>Shop</title><style>unseen {}</style>
<nav><a>unseen</a></nav><h1>Ca<i>ré</i><a class="headerlink">¶</a></h1><p>Oil &amp;
wax<br>dry<script>"<p>unseen"</script><p>Next<h3>Deep</h3>a<h2>Back</h2><div>b</div><div>c"""


def excerpts(path, content, most=200):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(Splitter(lambda text: len(text.split()), most).excerpts(read_document(path)))


def test_markdown_is_what_a_reader_sees_under_its_headings(tmp_path):
    found = excerpts(tmp_path / "a.md", MARKDOWN)
    assert [(one.heading, one.text) for one in found] == [
        ("Bike care", "Bike care\nBefore any heading, a List<String> and bold."),
        (
            "Oil & wax",
            "Bike care > Chain > Oil & wax\none\ntwo, linked a drop\n\n# no heading\n  indented\n\n"
            "Part | Weeks\nchain | 2",
        ),
        ("Alone", "Bike care > Alone"),
    ]
    assert read_document(tmp_path / "a.md").fields == {"title": "Bike care", "tags": ["chain", "rain"]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_html_is_read_in_any_encoding_without_its_scripts(tmp_path, encoding):
    found = excerpts(tmp_path / "a.html", HTML.replace("\n", "\r\n").encode(encoding))
    assert [one.text for one in found] == [
        "Caré\nOil & wax\ndry\n\nNext",
        "Caré > Deep\na",
        "Caré > Back\nb\n\nc",
    ]
    assert {one.title for one in found} == {"Shop"}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.md", "---\nkept words\n---\n"),
        ("a.md", "> " * 30 + "kept words"),
        ("a.html", "<div>" * 3000 + "kept words"),
        ("a.xhtml", '<head><title/><script src="a.js"/></head><body>kept words'),
        ("a.html", "<nav><main>kept words</main>"),
    ],
    ids=["rules", "quotes", "depth", "empty tags", "open nav"],
)
def test_odd_documents_keep_their_words(tmp_path, name, content):
    assert [one.text for one in excerpts(tmp_path / name, content)] == ["kept words"]


@pytest.mark.parametrize(
    ("content", "text"),
    [
        ("Text[^1].\n\n[^1]: 脚注です。\n\n[link]: /unseen", "Text[^1].\n\n[^1]: 脚注です。"),
        ("<pre><span>one<br></span><div>two</div>three</pre>", "one\ntwo\nthree"),
        ("Open <style>.\n\nClose </style>.", "Open <style>.\n\nClose </style>."),
        ('---\ntitle: "\\ud83d\\ude00 \\ud83d"\n---\nwords', "😀 \ufffd\nwords"),
    ],
    ids=["footnote", "code", "tags", "emoji"],
)
def test_markdown_loses_and_joins_no_words(tmp_path, content, text):
    assert [one.text for one in excerpts(tmp_path / "a.md", content)] == [text]


def test_a_tag_that_is_left_open_hides_nothing(tmp_path):
    found = excerpts(tmp_path / "a.md", 'The <script> tag.\n\n<iframe src="x" />\n\n# Later\nwords')
    assert found[0].text.startswith("The <script> tag.") and found[-1].text == "Later\nwords"


def test_every_word_is_in_a_passage_that_fits(tmp_path):
    rng, numbers = random.Random(0), iter(range(10**6))

    def words(most):
        return " ".join(f"w{next(numbers)}" for _ in range(rng.randint(1, most)))

    blocks = [rng.choice(["# ", "## ", "### ", "", "", "- "]) + words(rng.choice([3, 70])) for _ in range(80)]
    found = excerpts(tmp_path / "a.md", text := "\n\n".join(blocks), most=24)
    assert max(len(one.text.split()) for one in found) <= 24
    assert set(re.findall(r"w\d+", " ".join(one.text for one in found))) == set(re.findall(r"w\d+", text))


def test_a_line_of_one_token_for_each_byte_fits_behind_its_heading():
    parts = Splitter(len, 24).parts("- - - - - - - - - - -\nnext", "Heading\n")
    assert parts == ["- - - - - - - -", "- - -\nnext"]


def test_passages_end_with_paragraphs_and_sentences(tmp_path):
    text = "One two three.\n\nFour five six\nseven. Eight nine ten eleven.\n"
    found = [one.text for one in excerpts(tmp_path / "a.txt", text, most=6)]
    assert found == ["One two three.", "Four five six seven.", "Eight nine ten eleven."]


def test_a_binary_file_is_no_document(tmp_path):
    with pytest.raises(UserError, match=r"a\.md is not a text file"):
        excerpts(tmp_path / "a.md", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + random.Random(0).randbytes(500))
