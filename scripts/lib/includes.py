"""Checks that includes point one way. Takes the C++ files, by their paths from the root.

Between the top folders, only the directions in MAY_INCLUDE are allowed. Within one, no part may
reach itself through others. A part is a subfolder, or a header with its source outside any. The
folders in DIVIDED are divided into parts in the same way.
"""

import graphlib
import itertools
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath

MAY_INCLUDE = {
    "ckpt": set(),
    "convert": {"ckpt"},
    "train": {"ckpt", "convert"},
    "cuda": {"ckpt", "train"},
    "apps": {"ckpt", "convert", "train"},
    "python": {"ckpt", "convert"},
    "examples": {"ckpt", "convert"},
    "bench": {"ckpt", "convert", "train", "cuda"},
}
DIVIDED = {"convert/containers", "convert/formats"}
INCLUDE = re.compile(r'^\s*#\s*include\s*"([^"]+)"', re.MULTILINE)


def top(path: str) -> str:
    return PurePosixPath(path).parts[0]


def part(path: str) -> str:
    names = PurePosixPath(path).parts
    depth = 3 if "/".join(names[:2]) in DIVIDED else 2
    return str(PurePosixPath(*names[:depth]).with_suffix(""))


def findings(sources: Mapping[str, str]) -> Iterator[str]:
    reasons: dict[str, dict[str, str]] = defaultdict(dict)
    for path, text in sorted(sources.items()):
        if top(path) == "tests":
            continue
        if top(path) not in MAY_INCLUDE:
            yield f"{path}: its folder has no place in MAY_INCLUDE"
            continue
        for header in INCLUDE.findall(text):
            if top(header) != top(path) and top(header) not in MAY_INCLUDE[top(path)]:
                yield f"{path}: {top(path)}/ may not include {header}"
            elif part(header) != part(path):
                reasons[part(path)].setdefault(part(header), f"{path} includes {header}")
    while True:
        try:
            graphlib.TopologicalSorter(reasons).prepare()
            return
        except graphlib.CycleError as error:
            steps = list(itertools.pairwise(reversed(error.args[1])))
        yield "a cycle: " + "; ".join(reasons[user].pop(used) for user, used in steps)


def main() -> int:
    found = list(findings({path: Path(path).read_text() for path in sys.argv[1:]}))
    for finding in found:
        print(finding)
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
