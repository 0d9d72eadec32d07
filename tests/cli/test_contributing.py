"""Builds the format that docs/contributing.md adds from the page's own text, and tests it."""

import os
import shutil
from pathlib import Path

import pytest

from checkpoints import tensor, write_safetensors
from harness import ROOT, call, need_tool, shardkeep
from manual import PAGES, blocks

pytestmark = pytest.mark.large

# The table of formats is compiled again with one more row. All else comes from the built libraries.
PROJECT = """
cmake_minimum_required(VERSION 3.25)
project(toy CXX)
find_package(shardkeep REQUIRED)
file(GLOB table convert/formats/*.cc convert/formats/toy/*.cc)
add_executable(toy main.cc ${table})
target_include_directories(toy PRIVATE . ../sources)
target_link_libraries(toy PRIVATE shardkeep::convert)
"""
MAIN = """
#include <iostream>
#include "convert/convert.h"
#include "convert/open_source.h"
int main(int, char** argv) try {
  const auto source = shardkeep::OpenSource(argv[1]);
  const auto report = shardkeep::Convert(source, argv[2]);
  std::cout << source->contents().format << " to " << FormatName(report.format);
} catch (const shardkeep::Error& error) {
  std::cout << (error.kind() == shardkeep::ErrorKind::kCorrupt ? "damaged" : error.what());
}
"""


def test_toy_format_is_one_folder_and_one_line(installed):
    driver, row = (text for language, text in blocks(PAGES["contributing.md"]) if language == "c++")
    formats = Path("project/convert/formats")
    (formats / "toy").mkdir(parents=True)
    for source in (ROOT / "convert/formats").glob("*.cc"):
        shutil.copy(source, formats)
    (formats / "toy/driver.cc").write_text(driver)
    table = (ROOT / "convert/formats/format.h").read_text()
    last = table.rindex("  ROW(k")
    (formats / "format.h").write_text(table[:last] + row + table[last:])
    # Below ccache's base directory, the headers have the same paths in every clone.
    for folder in ("ckpt", "convert"):
        shutil.copytree(ROOT / folder, f"sources/{folder}")
    Path("project/CMakeLists.txt").write_text(PROJECT)
    Path("project/main.cc").write_text(MAIN)
    found_by = f"-DCMAKE_PREFIX_PATH={installed}"
    call(need_tool("cmake"), "-GNinja", "-S", "project", "-B", "built", found_by)
    call("cmake", "--build", "built", env=os.environ | {"CCACHE_BASEDIR": str(Path.cwd().parent)})

    write_safetensors("a.safetensors", {"w": tensor([2, 3]), "b": tensor([5])})
    assert call("built/toy", "a.safetensors", "b.toy") == "safetensors to toy"
    assert call("built/toy", "b.toy", "c.pt") == "toy to torch"
    assert shardkeep("diff", "a.safetensors", "c.pt").stdout.startswith("Equal")
    Path("cut.toy").write_bytes(Path("b.toy").read_bytes()[:-1])
    assert call("built/toy", "cut.toy", "d.pt") == "damaged"
