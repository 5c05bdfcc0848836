"""What the manual shows must be what the program takes."""

import re
import shlex

import pytest

from bertlab.cli import main
from tests.running import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
COMMAND = re.compile(r"^(?:bertlab (\w+)|python (\w+)\.py)\b(.*)$", re.MULTILINE)
COMMANDS = [
    [name or script, *shlex.split(rest, comments=True)]
    for page in PAGES
    for block in re.findall(r"```sh\n(.*?)```", page.read_text("utf-8").replace("\\\n", " "), re.DOTALL)
    for name, script, rest in COMMAND.findall(block)
]
# A sweep has no single config to print, and a resumed run has its own.
SINGLE = [words for words in COMMANDS if "-m" not in words and not any("resume=" in word for word in words)]


@pytest.mark.parametrize("words", SINGLE, ids=" ".join)
def test_a_documented_command_composes(words):
    assert main([*words, "--cfg", "job"]) == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", file.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
