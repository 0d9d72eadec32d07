"""The pages of the manual, and the samples in them."""

import re

from harness import ROOT

PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def samples(*languages):
    """By ids like "cli.md-2": the text of each fenced block in one of those languages."""
    return {
        f"{name}-{number}": text
        for name, page in PAGES.items()
        for number, (language, text) in enumerate(
            re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
        )
        if language in languages
    }
