"""scripts/lint reuses a clean verdict of clang-tidy only while all of its inputs are the same."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness import HANG_SECONDS, ROOT, need_tool

pytestmark = pytest.mark.slow

FINDING = "int* bad = 0;\n"
SETTINGS = """\
Checks: -*,modernize-use-nullptr,readability-identifier-naming
HeaderFilterRegex: .*
"""
# The unit is clean, but a change to any of its inputs can bring a finding to light.
FILES = {
    ".clang-tidy": SETTINGS,
    "src/unit.cc": f"""\
#include <outer.h>
#ifdef __clang_analyzer__
#include <analyzed.h>
#endif
#ifdef EXTRA
#include <extra.h>
#endif
#if defined(BAD) || __has_include(<optional.h>)
{FINDING}
#endif
typedef int Number;
""",
    "second/outer.h": "#include <inner.h>\nint* excused = 0;  // NOLINT\nextern int lower;\n",
    "second/inner.h": "",
    "second/analyzed.h": "",
    "second/extra.h": "",
}
UPPER_CASE = "CheckOptions: {readability-identifier-naming.GlobalVariableCase: UPPER_CASE}\n"


def write(clone, files):
    for name, text in files.items():
        Path(clone, name).parent.mkdir(parents=True, exist_ok=True)
        Path(clone, name).write_text(text)


def configure(clone, options=""):
    root = Path(clone).absolute()
    command = f"c++ -I{root}/first -I{root}/second {options} -c {root}/src/unit.cc"
    entry = {"directory": f"{root}/build", "command": command, "file": f"{root}/src/unit.cc"}
    write(clone, {"build/compile_commands.json": json.dumps([entry])})


def lint(clone="clone", unit="src/unit.cc"):
    """Lints `unit`, and returns "reused", "clean" or "finding"."""
    command = [sys.executable, ROOT / "scripts/lib/tidy.py", "build", "../cache", "1", unit]
    result = subprocess.run(
        command, cwd=clone, capture_output=True, text=True, timeout=HANG_SECONDS
    )
    assert result.stderr == ""
    assert result.returncode == ("error: " in result.stdout), result.stdout
    return "finding" if result.returncode else "reused" if "0 of 1" in result.stdout else "clean"


def wrap_clang_tidy(monkeypatch, script):
    """Puts a clang-tidy on the path that runs the real one, and then the shell's `script`."""
    write("bin", {"clang-tidy-22": f'#!/bin/sh\n{need_tool("clang-tidy-22")} "$@" && {script}\n'})
    Path("bin/clang-tidy-22").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path("bin").absolute()), prepend=os.pathsep)


@pytest.fixture(autouse=True)
def _clean_clone(_in_empty_directory):
    need_tool("clang-tidy-22")
    need_tool("clang-scan-deps-22")
    write("clone", FILES)
    configure("clone")
    assert lint() == "clean"


def test_another_clone_reuses_the_verdict():
    shutil.copytree("clone", "other")
    configure("other")
    write("other", {"second/unused.h": FINDING})
    assert lint("other") == "reused"


@pytest.mark.parametrize(
    "change",
    [
        pytest.param({"src/unit.cc": FINDING}, id="unit"),
        pytest.param({"second/inner.h": FINDING}, id="header of a header"),
        pytest.param({"second/analyzed.h": FINDING}, id="header that only clang-tidy reads"),
        pytest.param({"first/inner.h": FINDING}, id="new header that hides another"),
        pytest.param({"first/optional.h": ""}, id="new header that is only looked for"),
        pytest.param({"second/outer.h": "#include <absent.h>\n"}, id="missing header"),
        pytest.param(
            {"second/outer.h": FILES["second/outer.h"].replace("NOLINT", "nolint")}, id="comment"
        ),
        pytest.param({".clang-tidy": SETTINGS + UPPER_CASE}, id="settings"),
        pytest.param({"src/.clang-tidy": "Checks: modernize-use-using"}, id="unit's settings"),
        pytest.param({"second/.clang-tidy": SETTINGS + UPPER_CASE}, id="header's settings"),
    ],
)
def test_changed_file_is_checked_again(change):
    write("clone", change)
    assert lint() == "finding"


def test_changed_command_is_checked_again_and_a_finding_is_never_stored():
    configure("clone", "-DBAD")
    assert [lint(), lint()] == ["finding", "finding"]
    configure("clone")
    assert lint() == "reused"


def test_unit_with_two_commands_is_checked_under_both():
    database = Path("clone/build/compile_commands.json")
    (entry,) = json.loads(database.read_text())
    for option, verdicts in ("-DEXTRA", ["clean", "reused"]), ("-DBAD", ["finding", "finding"]):
        second = entry | {"command": f"{entry['command']} {option}"}
        database.write_text(json.dumps([entry, second]))
        assert [lint(), lint()] == verdicts


def test_changed_tool_checks_again(monkeypatch):
    wrap_clang_tidy(monkeypatch, "true")
    assert lint() == "clean"


def test_file_that_is_edited_during_the_check_gets_no_verdict(monkeypatch):
    wrap_clang_tidy(monkeypatch, "echo >>second/inner.h")
    assert lint() == "clean"
    write("clone", FILES)
    assert lint() == "clean"


def test_header_that_the_settings_bring_in_is_checked_again():
    write("clone", {".clang-tidy": SETTINGS + "ExtraArgs: [-DEXTRA]\n"})
    assert lint() == "clean"
    write("clone", {"second/extra.h": FINDING})
    assert lint() == "finding"


def test_file_without_a_compile_command_is_always_checked():
    write("clone", {"src/stray.cc": ""})
    assert [lint(unit="src/stray.cc"), lint(unit="src/stray.cc")] == ["clean", "clean"]
