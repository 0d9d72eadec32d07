"""Uses what cmake --install and cpack give outside the checkout, as docs/install.md says."""

import os
import re
import shutil
import tarfile
from pathlib import Path

import pytest

from checkpoints import tensor, write_safetensors
from harness import BIN, MPI_ENVIRONMENT, ROOT, call, git_url, need_tool, shardkeep
from launching import by_hand, outputs
from manual import samples

pytestmark = pytest.mark.large

BUILD = BIN.parent
IS_UNPACKED = (ROOT / ".deps/root").exists()
BARE = {"env": {"PATH": os.defpath}}


def do_the_main_job(prefix, **options):
    command = prefix.absolute() / "bin/shardkeep"
    shutil.copytree(prefix / "share/doc/shardkeep/examples", "examples")
    call(command, "train", "examples/gpt2.toml", "--set", "train.steps=2", **options)
    call(command, "convert", "examples/runs/gpt2", "model", "--to", "hf", **options)
    call(command, "reshard", "model", "cut", "--layout", "tp=2,pp=2", **options)
    assert "OK" in call(command, "verify", "cut", **options)
    assert call(command, "diff", "model", "cut", **options).startswith("Equal")
    assert "_shardkeep" in (prefix / "share/bash-completion/completions/shardkeep").read_text()


def pack(generator):
    need_tool("patchelf")
    call(need_tool("cpack"), "--config", BUILD / "CPackConfig.cmake", "-B", "dist", "-G", generator)
    (package,) = filter(Path.is_file, Path("dist").iterdir())
    return package


def search_paths(prefix):
    files = [prefix / "bin/shardkeep", *prefix.glob("lib/shardkeep/*")]
    return {call("patchelf", "--print-rpath", file).strip() for file in files}


def test_installed_command_does_the_main_job(installed):
    do_the_main_job(installed, **({} if IS_UNPACKED else BARE))


def test_few_headers_are_installed_and_each_compiles_alone(installed):
    include = installed / "include/shardkeep"
    headers = sorted(path.relative_to(include) for path in include.rglob("*.h"))
    assert Path("ckpt/shardkeep.h") in headers
    assert len(headers) <= 40
    # Relative paths let ccache serve the headers that have not changed since the last run.
    Path("include").symlink_to(include)
    launcher = os.environ.get("CMAKE_CXX_COMPILER_LAUNCHER", "").split()
    mpi = call(need_tool("mpicxx"), "--showme:compile").split()
    for header in headers:
        Path("one.cc").write_text(f'#include "{header}"\n')
        call(*launcher, "c++", "-std=c++20", "-Iinclude", *mpi, "-c", "one.cc")


def test_debian_package_names_what_it_needs():
    need_tool("dpkg-shlibdeps")
    if IS_UNPACKED:
        pytest.skip("dpkg does not know the packages that were unpacked without privileges")
    package = pack("DEB")
    depends = call("dpkg-deb", "--field", package, "Depends")
    assert all(name in depends for name in ["libc6", "libhdf5", "libisal"])
    assert not re.search("cublas|nccl|cuda", depends)
    call("dpkg-deb", "--extract", package, "root")
    assert search_paths(Path("root/usr")) == {""}
    assert Path("root/usr/share/zsh/vendor-completions/_shardkeep").is_file()
    do_the_main_job(Path("root/usr"), **BARE)


def test_archive_runs_anywhere_on_its_own_libraries(start):
    with tarfile.open(pack("TGZ")) as archive:
        archive.extractall("unpacked")
    (prefix,) = Path("unpacked").iterdir()
    prefix = prefix.rename("some other place")
    command = prefix.absolute() / "bin/shardkeep"
    assert search_paths(prefix) <= {"", "$ORIGIN", "$ORIGIN/../lib/shardkeep"}
    assert str(BUILD).encode() not in command.read_bytes()
    assert IS_UNPACKED or list(prefix.glob("share/doc/shardkeep/bundled/libhdf5*.copyright"))
    loaded_later = [*prefix.glob("lib/shardkeep/libgloo*"), *prefix.glob("lib/shardkeep/libdnnl*")]
    assert len(loaded_later) == 2
    found = re.findall(r"(\S+?)\.so\S* => (.*)", call("ldd", command, *loaded_later, **BARE))
    from_system = {name for name, path in found if prefix.name not in path}
    assert from_system <= {"libc", "libm", "libgcc_s", "libstdc++", "libresolv"}
    do_the_main_job(prefix, **BARE)
    assert "OK" in outputs(start(by_hand(2), "verify", "cut", program=command))[0]


def cmake_lines(way):
    """Returns the manual's lines of CMake that find Shardkeep in the given `way`."""
    (lines,) = (text for text in samples("cmake").values() if way in text)
    return lines


def build_project(lines, source, *options):
    """Builds the C++ `source` in a project with those `lines` of CMake, and returns the program."""
    Path("project").mkdir()
    Path("project/main.cc").write_text(source)
    Path("project/CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.25)\nproject(mine CXX)\n"
        f"add_executable(my_trainer main.cc)\n{lines}"
        "target_link_libraries(my_trainer PRIVATE ${ALSO})\n"
    )
    call(need_tool("cmake"), "-GNinja", "-S", "project", "-B", "built", *options)
    # The installed headers are below this base directory too, so ccache knows all files from the
    # last run.
    call("cmake", "--build", "built", env=os.environ | {"CCACHE_BASEDIR": str(Path.cwd().parent)})
    return Path("built/my_trainer").absolute()


@pytest.mark.parametrize("way", ["find_package", "FetchContent"])
def test_separate_project_saves_and_loads(way, installed):
    found_by = {
        "find_package": lambda: [f"-DCMAKE_PREFIX_PATH={installed}"],
        "FetchContent": lambda: [f"-DSHARDKEEP_URL={git_url()}", "-DSHARDKEEP_CUDA=OFF"],
    }
    source = (ROOT / "examples/save_and_load.cc").read_text()
    program = build_project(cmake_lines(way), source, *found_by[way]())
    mpirun, options = need_tool("mpirun"), {"env": os.environ | MPI_ENVIRONMENT}
    call(mpirun, "-n", 2, program, "save", "checkpoint", **options)
    assert call(mpirun, "-n", 3, program, "load", "checkpoint", **options).count("correct") == 3
    assert not list(Path("built").rglob("libshardkeep_convert.a"))


SAMPLE = """
void Sample{number}() {{
  if ({uses_run:d}) std::filesystem::remove_all("run");
  const auto world = sk::JoinWorld();
  const sk::Context context;
  sk::StateDict state;
  state.Add(sk::Whole("model.w", {{1}}), sk::DType::kBF16, wte);
  {{
{text}
  }}
}}
"""
AROUND_THE_SAMPLES = """
#include <filesystem>
namespace sk = shardkeep;
using namespace shardkeep;
uint16_t wte[50257 * 768], *wte_on_device;
int rank = 0, ranks = 1, ordinal, next, previous;
int64_t step = 1000, last_step = 200;
void* stream;
Timeout timeout;
ByteSpan sent_bytes;
MutableByteSpan received_bytes;
std::string path;
Saver saver{Context{}};
void ForwardAndBackward() {}
void OptimizerStep() {}
"""


def run_samples(texts, installed):
    """Builds the C++ samples in `texts`, by id, into one program, and runs it."""
    headers = installed / "include/shardkeep"
    source = "".join(f'#include "{h.relative_to(headers)}"\n' for h in sorted(headers.rglob("*.h")))
    source += AROUND_THE_SAMPLES
    calls = ""
    for number, (name, text) in enumerate(texts.items()):
        source += SAMPLE.format(number=number, text=text, uses_run='"run' in text)
        # The samples of these two pages need a GPU or many ranks, so they are only compiled.
        if not name.startswith(("gpu.md", "launchers.md")):
            calls += f"Sample{number}();"
    options = [f"-DCMAKE_PREFIX_PATH={installed}", "-DALSO=shardkeep::convert"]
    program = build_project(
        cmake_lines("find_package"), f"{source}int main() {{ {calls} }}", *options
    )
    write_safetensors("gpt2", {"model.w": tensor([1])})
    shardkeep("convert", "gpt2", "pretrained", "--rename", "model.=module.")
    call(program)
    assert "OK" in shardkeep("verify", "run/step-00000200").stdout


def test_samples_of_the_manual_compile_and_run_with_the_installed_headers(installed):
    run_samples(samples("cpp"), installed)
    assert "step-00000150: OK" in shardkeep("verify", "experiment").stdout
