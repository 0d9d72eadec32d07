"""Checks the boundaries that docs/contributing.md describes. Takes C++ and Python files' paths.

Only convert/formats/ names a format. The libraries' messages name no flag of the command. No code
looks into a message's text. The roots of the libraries stay small.
"""

import re
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath

PRODUCT = ("apps/", "ckpt/", "convert/", "cuda/", "python/", "train/")
LIBRARIES = ("ckpt/", "convert/", "cuda/", "train/")
MOST_FILES_IN_ROOT = 20

NAMES_A_FORMAT = re.compile(
    r"""\bFormat::k[A-Z]
    | \#include\ "convert/formats/\w+/
    | \b(ParseFormat|FormatForPath)\("
    | \bformat\b(\(\))?\ *(==|!=|in\b|not\ in\b)\ *[({\[]?(["']|k[A-Z]|FormatName)
    | \bFormatName\([^()]*\)\ *[=!]=
    | \.format\.(starts_?with|ends_?with|find|compare)\(""",
    re.VERBOSE,
)
READS_A_MESSAGE = re.compile(
    r"""\b(what|message)\(\)\)?\.(find|starts_with|ends_with|substr)\(
    | \bin\ (str\((error|failure|exception)\)|\w+\.(message\b|getMessage\(\)))
    | \b(search|match|sub|split)\(.*\bstr\((error|failure|exception)\)
    | \bstr\((error|failure|exception)\)\.(\w*with|find|replace|r?partition|split)\(""",
    re.VERBOSE,
)
FLAG_DEFINITION = re.compile(r'\{"(--[a-z-]+)",')
STRING = re.compile(r'"(?:\\.|[^"\\])*"')
FLAG = re.compile(r"(?<![\w-])--[a-z][a-z_-]*")


def findings(sources: Mapping[str, str]) -> Iterator[str]:
    our_flags = {
        flag
        for path, text in sources.items()
        if path.startswith("apps/")
        for flag in FLAG_DEFINITION.findall(text)
    }
    for path, text in sorted(sources.items()):
        if not path.startswith(PRODUCT):
            continue
        for number, line in enumerate(text.splitlines(), start=1):
            if line.lstrip().startswith(("//", "# ")):
                continue
            if not path.startswith("convert/formats/") and NAMES_A_FORMAT.search(line):
                yield f"{path}:{number}: this names a format. Test one of its traits instead."
            if READS_A_MESSAGE.search(line):
                yield f"{path}:{number}: this reads a message. Test its kind or remedies instead."
            if path.startswith(LIBRARIES):
                named = our_flags.intersection(FLAG.findall(" ".join(STRING.findall(line))))
                for flag in sorted(named):
                    yield f"{path}:{number}: a library names the flag {flag}. Use a Remedy instead."
    files_in = Counter(str(PurePosixPath(path).parent) for path in sources)
    for root in ("ckpt", "convert"):
        # The root's CMakeLists.txt counts too.
        if files_in[root] + 1 > MOST_FILES_IN_ROOT:
            yield f"{root}/: it has over {MOST_FILES_IN_ROOT} files. Only public headers go here."


def main() -> int:
    found = list(findings({path: Path(path).read_text() for path in sys.argv[1:]}))
    for finding in found:
        print(finding)
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
