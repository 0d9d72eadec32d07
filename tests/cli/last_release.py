"""Reads the manual and the examples of the last release from git's history."""

import functools
import re
import subprocess
from pathlib import Path

from harness import ROOT, call, need_tool, unavailable

# What users could copy from this commit must go on working unchanged.
COMMIT = "1a7da7a"


@functools.cache
def _files():
    """Returns the text of each page and each example by its path."""
    git = [need_tool("git"), "-C", ROOT]
    if subprocess.run([*git, "cat-file", "-e", COMMIT], capture_output=True).returncode != 0:
        unavailable(f"the history of this checkout lacks the last release, commit {COMMIT}")
    paths = call(*git, "ls-tree", "-r", "--name-only", COMMIT, "README.md", "docs", "examples")
    return {
        path: call(*git, "show", f"{COMMIT}:{path}")
        for path in paths.splitlines()
        if path.endswith(".md") or path.startswith("examples/")
    }


def released_samples(language):
    """Returns the fenced blocks in `language`, by ids such as "library.md-2"."""
    found = {
        f"{Path(path).name}-{number}": text
        for path, page in _files().items()
        for number, text in enumerate(re.findall(rf"^```{language}\n(.*?)^```", page, re.M | re.S))
    }
    assert found
    return found


def write_released_examples():
    """Writes the release's examples/ into the current directory."""
    for path, text in _files().items():
        if path.startswith("examples/"):
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            Path(path).write_text(text)
