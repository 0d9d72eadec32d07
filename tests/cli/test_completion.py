"""Tests what a real bash and a real zsh make of the line when Tab is pressed."""

import os
import pty
import re
import select
import subprocess
from pathlib import Path

import pytest

from harness import HANG_SECONDS, need_tool, refused, shardkeep

SHELLS = {
    "bash": (["bash", "--norc", "-i"], "source ./script"),
    "zsh": (["zsh", "-fi"], "autoload compinit; compinit -uD; source ./script"),
    "zsh, installed": (["zsh", "-fi"], "fpath+=($PWD); autoload compinit; compinit -uD"),
}
TYPED = {
    "ver\t": "verify",
    "--vers\t": "--version",
    "--threads 2 res\t": "--threads 2 reshard",
    "inspect some\t": "inspect some file.pt",
    "inspect --sh\t": "inspect --sha256",
    "verify --sh\t": "verify --sh",
    "verify --thr\t2": "verify --threads 2",
    "convert a b --to meg\t": "convert a b --to megatron",
    "convert a b --to=meg\t": "convert a b --to=megatron",
    "convert a b --config some\t": "convert a b --config some file.pt",
    "convert a b --layout some\t": "convert a b --layout some",
    "completion z\t": "completion zsh",
}


def read_until(terminal, pattern):
    text = ""
    while not (found := re.search(pattern, text)):
        assert select.select([terminal], [], [], HANG_SECONDS)[0], text
        text += os.read(terminal, 4096).decode(errors="replace")
    return found


@pytest.mark.parametrize("kind", SHELLS)
def test_tab_completes_commands_options_values_and_files(kind):
    (shell, *options), loading = SHELLS[kind]
    script = "_shardkeep" if "installed" in kind else "script"
    Path(script).write_text(shardkeep("completion", shell).stdout)
    Path("some file.pt").touch()
    ours, theirs = pty.openpty()
    process = subprocess.Popen(
        ["setsid", "--ctty", need_tool(shell), *options],
        env=os.environ | {"TERM": "xterm", "HOME": ".", "INPUTRC": os.devnull},
        **dict.fromkeys(["stdin", "stdout", "stderr"], theirs),
    )
    # Both shells turn bracketed paste on when their line editor is ready for keys.
    ready = r"(?s:.*)\x1b\[\?2004h"
    try:
        read_until(ours, ready)
        echo = "shardkeep() { printf '<%s>\\n' \"got $*\"; }"
        os.write(ours, f"{echo}; {loading}; shardkeep\n".encode())
        read_until(ours, "<got >" + ready)
        for typed, expected in TYPED.items():
            os.write(ours, f"shardkeep {typed}\n".encode())
            line = read_until(ours, "<got (.*)>" + ready)[1]
            assert line.replace("--threads=", "--threads ") == expected
    finally:
        process.kill()
        process.wait()
        os.close(ours)
        os.close(theirs)


def test_offered_formats_are_those_that_an_error_lists():
    offered = re.search(r"'convert --to'\) choices='(.*)'", shardkeep("completion", "bash").stdout)
    listed = refused("convert", "a", "b", "--to", "gguf", saying=[]).partition("Choose ")[2]
    assert offered[1].split() == re.split(", | or ", listed.rstrip("."))


def test_other_shell_is_refused():
    refused("completion", "fish", saying=["'fish'", "bash or zsh"])
