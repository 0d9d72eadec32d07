"""Finds the pages of the manual, and the samples in them."""

import re

from harness import ROOT

TUTORIAL = ROOT / "docs/tutorial.md"
PAGES = {"README.md": ROOT / "README.md"} | {
    "index" if path.name == "README.md" else path.name: path
    for path in sorted(ROOT.glob("docs/*.md"))
}


def blocks(page):
    """Returns the language and the text of each fenced block of a page."""
    return re.findall(r"^```([\w+]*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def samples(*languages):
    """Returns the text of each block in one of `languages`, by ids like "cli.md-2".

    The tutorial is left out: its blocks build on each other, so test_tutorial.py runs them.
    """
    return {
        f"{name}-{number}": text
        for name, page in PAGES.items()
        for number, (language, text) in enumerate(blocks(page))
        if language in languages and page != TUTORIAL
    }
