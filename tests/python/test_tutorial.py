"""The tutorial's commands run in their order, and print what the page shows."""

import re
from pathlib import Path

from harness import need_module, shell
from manual import TUTORIAL, blocks


def commands_of(page):
    """Saves each script under the name in its first line, and yields (command, shown output)."""
    for language, text in blocks(page):
        if language == "python":
            Path(text.split()[1]).write_text(text)
        else:
            assert language == "console"
            yield from re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", text, re.MULTILINE)


def pattern_of(shown):
    """Returns a regular expression for the output, in which "..." stands for any text."""
    parts = re.split(r"^\.\.\.\n|\.\.\.", shown, flags=re.MULTILINE)
    return ".*".join(map(re.escape, parts))


def test_tutorial_runs_as_written():
    need_module("safetensors")
    for command, shown in commands_of(TUTORIAL):
        # It is the reader's shell that prints "Killed".
        expected = shown.removesuffix("Killed\n")
        status = 137 if expected != shown else 1 if "DAMAGED" in shown else 0
        actual_status = int(shell(f"set +e; {command} >output 2>&1; echo $?"))
        output = Path("output").read_text()
        assert actual_status == status, f"$ {command}\n{output}"
        assert re.fullmatch(pattern_of(expected), output, re.DOTALL), f"$ {command}\n{output}"
