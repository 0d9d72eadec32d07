import shutil
import subprocess
from pathlib import Path

import pytest

pytest.register_assert_rewrite("checkpoints", "harness", "launching", "tracing", "training")

from checkpoints import small_model, write_safetensors  # noqa: E402
from harness import (  # noqa: E402
    BIN,
    GPT2_FILES,
    GPT2_REVISION,
    call,
    download,
    environment,
    need_module,
    need_tool,
    shardkeep,
)
from launching import need_gloo  # noqa: E402


def pytest_sessionstart():
    if not (BIN / "shardkeep").is_file():
        raise pytest.UsageError(
            f"{BIN}/shardkeep is missing. Build it, or set SHARDKEEP_BUILD_DIR."
        )


@pytest.fixture(autouse=True)
def _in_empty_directory(tmp_path, monkeypatch):
    """Runs each test in an empty directory.

    With relative paths, a message cannot match by quoting the name of that directory.
    """
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def _remove_files_afterwards(tmp_path):
    """Removes a test's files, which may be large, even after a failure."""
    yield
    shutil.rmtree(tmp_path)


@pytest.fixture(scope="session")
def torch():
    return need_module("torch")


@pytest.fixture(scope="session")
def transformers(torch):
    return need_module("transformers")


@pytest.fixture(scope="session")
def load_file(torch):
    return need_module("safetensors.torch").load_file


@pytest.fixture(scope="session")
def gpt2():
    return download("openai-community/gpt2", GPT2_REVISION, GPT2_FILES)


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    """Returns the prefix into which `cmake --install` has put the build."""
    prefix = tmp_path_factory.mktemp("installed")
    call(need_tool("cmake"), "--install", BIN.parent, "--prefix", prefix)
    return prefix


@pytest.fixture
def source():
    """Returns a safetensors file of `small_model()`."""
    return write_safetensors("source.safetensors", small_model())


@pytest.fixture
def native(source):
    """Returns a native checkpoint of `small_model()` in three shards."""
    shardkeep("reshard", source, "native", "--layout", "dp=3")
    return Path("native")


@pytest.fixture
def start():
    """Starts a process for each set of variables, and ends those that outlive the test."""
    need_gloo()
    started = []

    def start_ranks(ranks, *args, program=BIN / "rank_worker"):
        for variables in ranks:
            process = subprocess.Popen(
                # A shell ignores SIGINT in its background jobs, and shardkeep would respect that.
                ["env", "--default-signal=INT", program, *map(str, args)],
                env=environment() | {name: str(value) for name, value in variables.items()},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            started.append(process)
        return started[-len(ranks) :]

    yield start_ranks
    for process in started:
        process.kill()
        process.communicate()
