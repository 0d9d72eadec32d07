"""Tests help, usage errors, paths, and what goes to which stream."""

import os
import pty
import re
import shlex
import threading
from pathlib import Path

import pytest

from checkpoints import normal, read_tensors, small_model, write_hf, write_safetensors
from harness import refused, shardkeep

FILTERS = ["--include", "--exclude"]
CONVERSION = ["--layout", "--rules", "--config", "--rename", "--dtype", "--max-memory", *FILTERS]
FLAGS = {
    "inspect": ["--sha256", "--json"],
    "verify": ["--quick", "--all", "--json"],
    "diff": ["--quick", "--atol", "--rtol", "--json", *FILTERS],
    "convert": ["--to", "--max-shard-size", "--overwrite", "--dry-run", *CONVERSION],
    "reshard": ["--overwrite", "--dry-run", *CONVERSION],
    "view": [],
}
USES = [
    ["inspect", "native", "--sha256"],
    ["verify", "native"],
    ["diff", "native", "source.safetensors"],
    ["convert", "native", "out.safetensors"],
    ["reshard", "native", "out", "--layout", "dp=2"],
    ["view", "native", "out.h5"],
]


def on_a_terminal(*args):
    """Runs with standard error on a terminal; returns the result and what the terminal got."""
    ours, theirs = pty.openpty()
    received = []

    def drain():
        try:
            while chunk := os.read(ours, 4096):
                received.append(chunk)
        except OSError:  # This is how Linux says that the other end is closed.
            pass

    reader = threading.Thread(target=drain)
    reader.start()
    try:
        result = shardkeep(*args, stderr=theirs)
    finally:
        os.close(theirs)
        reader.join()
        os.close(ours)
    return result, b"".join(received).decode()


def test_version():
    assert re.fullmatch(r"shardkeep \d+\.\d+\.\d+\n", shardkeep("--version").stdout)


def test_help_lists_the_commands_with_examples():
    text = shardkeep("--help").stdout
    assert all(re.search(rf"^  {command} ", text, re.MULTILINE) for command in FLAGS)
    assert "Examples:\n  shardkeep " in text


@pytest.mark.parametrize("command", FLAGS)
def test_help_of_a_command_has_its_flags_and_examples_that_parse(command):
    usage, _, examples = shardkeep(command, "--help").stdout.partition("Examples:")
    assert all(flag in usage for flag in [*FLAGS[command], "--threads", "--timeout"])
    lines = re.findall(rf"^  shardkeep ({command} .*)", examples, re.MULTILINE)
    assert lines
    for words in map(shlex.split, lines):
        refused(*words, saying=[words[1].rstrip("/"), "no such file"])


def test_no_command_shows_the_help_and_fails():
    result = shardkeep(status=2)
    assert (result.stdout, "Usage:" in result.stderr) == ("", True)


@pytest.mark.parametrize(
    ("args", "saying"),
    [
        (["frobnicate"], "frobnicate"),
        (["inspect"], "PATH"),
        (["inspect", "a", "surplus"], "surplus"),
        (["inspect", "a", "--shar"], "--shar"),
        (["diff", "a"], "B"),
        (["convert", "a"], "DST"),
        (["reshard", "a", "b"], "--layout"),
        (["view", "a"], "OUT"),
        (["verify", "a", "--threads", "0"], "--threads"),
        (["verify", "a", "--timeout", "soon"], "--timeout"),
        (["verify", "a", "--timeout", "nan"], "--timeout"),
    ],
)
def test_usage_error_points_to_the_help(args, saying):
    refused(*args, saying=[saying, "--help"])


@pytest.mark.parametrize("args", USES, ids=lambda args: args[0])
@pytest.mark.parametrize("threads", [1, 16])
@pytest.mark.usefixtures("native")
def test_every_command_takes_threads_and_timeout_and_is_quiet_in_a_pipe(args, threads):
    result = shardkeep(*args, "--threads", threads, "--timeout", 300)
    assert result.stdout
    assert "\x1b" not in result.stdout
    assert result.stderr == ""


@pytest.mark.parametrize("args", USES[:-1], ids=lambda args: args[0])
def test_progress_appears_on_a_terminal_and_is_cleared(args):
    write_safetensors("source.safetensors", {"w": normal(2000, 1000)})
    shardkeep("convert", "source.safetensors", "native")
    result, shown = on_a_terminal(*args)
    assert re.search(rf"{args[0]} \[#*-*\] +\d+% .* of [\d.]+ MiB .*B/s .* left", shown)
    assert shown.endswith("\r\x1b[K")
    assert "\x1b" not in result.stdout


def test_results_that_cannot_be_written_are_an_error(source):
    with open("/dev/full", "w") as full:
        result = shardkeep("inspect", source, "--json", stdout=full, status=2)
    assert "standard output" in result.stderr


@pytest.mark.parametrize("name", ["with space", "größe 模型", "a*[b]?", "{}%s", "x/../y", "./z//z"])
@pytest.mark.parametrize("slash", ["", "/"])
def test_any_spelling_of_a_directory_works(name, slash):
    Path("x").mkdir()
    write_hf("in", small_model())
    for to in ["shardkeep", "hf", "hf", "shardkeep"]:
        shardkeep("convert", "in" + slash, name + slash, "--to", to, "--overwrite")
        shardkeep("verify", name + slash)
        assert read_tensors(name) == small_model()


def test_path_may_start_with_a_dash_or_be_the_working_directory(source):
    shardkeep("convert", "--", source, "-out")
    shardkeep("diff", ".", f"../{source}", cwd="-out")


def test_link_to_a_checkpoint_is_followed_and_kept(native):
    Path("latest").symlink_to(native)
    write_safetensors("new.safetensors", small_model(1))
    shardkeep("convert", "new.safetensors", "latest", "--overwrite")
    assert Path("latest").is_symlink()
    assert read_tensors(native) == small_model(1)


@pytest.mark.parametrize("name", ["w.pt/", "w.safetensors/", "w.h5//"])
def test_slash_after_a_file_does_no_harm(source, name):
    shardkeep("convert", source, name)
    shardkeep("verify", name)
    shardkeep("diff", source, name)


def test_no_library_is_taken_from_the_working_directory():
    for name in ["libz.so.1", "libstdc++.so.6"]:
        Path(name).write_text("part of a download")
    shardkeep("--version")


def test_format_is_recognised_by_content(source):
    shardkeep("diff", source.rename("weights.pt"), write_hf("hf.safetensors", small_model()))
