"""Finds and runs the programs under test."""

import importlib
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(os.environ.get("SHARDKEEP_BUILD_DIR") or ROOT / "build/release").resolve() / "bin"
FIXTURES = ROOT.parent / "shared/fixtures"
FORMAT_V1 = ROOT / "tests/data/format-v1"
FORMAT_V1_COPIES = ROOT / "tests/data/format-v1-copies"

SAFETENSORS_CASES = ["safetensors_dtypes", "safetensors_rare_dtypes"]
HF_CASES = ["hf_gpt2", "hf_llama_gqa", "hf_t5", "hf_esm_rotary"]
TORCH_CASES = [
    *(f"torch_{form}_{kind}" for form in ["zip", "legacy"] for kind in ["train", "views"]),
    "torch_zip_lazy_bits",
    "lightning",
]
DCP_CASES = [
    *(f"dcp_{mesh}_torch2_{version}" for mesh in ["fsdp2", "2d"] for version in [7, 13]),
    "dcp_hsdp_torch2_13",
]
DEEPSPEED_CASES = [
    *(f"deepspeed_zero{kind}" for kind in ["1", "2", "3", "1_bf16optimizer", "2_roundrobin"]),
    "deepspeed014_zero2",
    "deepspeed014_zero3",
]
MEGATRON_CASES = [
    "megatron_tp2_pp2",
    "megatron_distopt_fully_reshardable",
    "megatron_distopt_dp_reshardable",
    "megatron013_distopt_flattened",
]
# The tests can read these fixtures without the program under test.
CASES = SAFETENSORS_CASES + HF_CASES
ALL_CASES = CASES + TORCH_CASES + DCP_CASES + DEEPSPEED_CASES + MEGATRON_CASES

GPT2_REVISION = "607a30d783dfa663caf39e06633721c8d4cfcd7e"
GPT2_FILES = [
    "config.json",
    "generation_config.json",
    "merges.txt",
    "model.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
]

# This limit only turns a hang into a failure.
HANG_SECONDS = int(os.environ.get("SHARDKEEP_HANG_SECONDS", "600"))
# The sanitizers' own exit status is 1, which would pass for "damage found".
SANITIZER_STATUS = 99
MPI_ENVIRONMENT = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "OMPI_MCA_odls_base_sigkill_timeout": "0",
    # Each mpirun creates and removes this directory, and fails if another does so at the same time.
    "OMPI_MCA_orte_top_session_dir": f"{tempfile.gettempdir()}/ompi.{os.getuid()}.{os.getpid()}",
    "MPIEXEC_TIMEOUT": str(HANG_SECONDS // 2),
}


def unavailable(reason):
    if os.environ.get("SHARDKEEP_REQUIRE_ALL") == "1":
        pytest.fail(f"{reason}, and SHARDKEEP_REQUIRE_ALL is set", pytrace=False)
    pytest.skip(reason)


def need_tool(name):
    return shutil.which(name) or unavailable(f"{name} is not installed")


def need_module(name):
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        unavailable(f"the Python package {name} is not installed")


def download(model, revision, names):
    """Returns a directory with the files `names` of `model` on the Hugging Face hub."""
    hub = need_module("huggingface_hub")
    try:
        files = [hub.hf_hub_download(model, name, revision=revision) for name in names]
    except Exception as error:  # The client's errors have no common base.
        unavailable(f"{model} cannot be downloaded: {error}")
    return Path(files[0]).parent


def fixture_file(case, name):
    path = FIXTURES / case / name
    if not path.exists():
        unavailable(f"the fixture ../shared/fixtures/{case} is missing")
    return path


def fixture(case):
    (path,) = fixture_file(case, "").glob("checkpoint*")
    return path


def environment(under_mpi=False):
    variables = os.environ | (MPI_ENVIRONMENT if under_mpi else {})
    added = {
        # Open MPI does not free everything that it allocates.
        "ASAN_OPTIONS": f"exitcode={SANITIZER_STATUS}" + (":detect_leaks=0" if under_mpi else ""),
        "UBSAN_OPTIONS": f"exitcode={SANITIZER_STATUS}:halt_on_error=1:print_stacktrace=1",
        "TSAN_OPTIONS": f"exitcode={SANITIZER_STATUS}",
    }
    for name, options in added.items():
        variables[name] = ":".join(filter(None, [variables.get(name), options]))
    return variables


def call(*command, **options):
    """Runs any program, which must succeed, and returns its output."""
    __tracebackhide__ = True
    options |= {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
    result = subprocess.run(list(map(str, command)), **options)
    assert result.returncode == 0, f"{command}\n{result.stdout}{result.stderr}"
    return result.stdout


def git_url():
    """Returns the URL of a new repository with the working tree, uncommitted changes too."""
    git = [need_tool("git"), "-c", "user.name=test", "-c", "user.email=test@localhost"]
    shutil.copytree(ROOT, "repository", ignore=shutil.ignore_patterns(".git", ".deps", "build"))
    for arguments in [["init", "-b", "main"], ["add", "."], ["commit", "-mall", "--no-gpg-sign"]]:
        call(*git, *arguments, cwd="repository")
    return Path("repository").absolute().as_uri()


def shell(command):
    """Runs a command as a user would, with our programs and this Python first on the path."""
    __tracebackhide__ = True
    path = os.pathsep.join([str(BIN), str(Path(sys.executable).parent), os.environ["PATH"]])
    variables = environment(under_mpi=True) | {"PATH": path}
    return call("bash", "-ec", command, env=variables, timeout=HANG_SECONDS)


def run(program, *args, status=0, ranks=None, under=(), **options):
    """Runs one of our programs and checks its exit status, unless `status` is None."""
    __tracebackhide__ = True
    launcher = [need_tool("mpirun"), "-n", ranks] if ranks else []
    command = [str(word) for word in [*launcher, *under, BIN / program, *args]]
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    result = subprocess.run(
        command,
        env=environment(under_mpi=bool(ranks)),
        encoding="utf-8",
        errors="backslashreplace",
        timeout=HANG_SECONDS,
        **streams | options,
    )
    if result.returncode == SANITIZER_STATUS or status not in (None, result.returncode):
        pytest.fail(
            f"{shlex.join(command)}\nexited with {result.returncode}, not {status}\n"
            f"{result.stdout}{result.stderr}"
        )
    return result


def shardkeep(*args, **options):
    __tracebackhide__ = True
    result = run("shardkeep", *args, **options)
    # Advice must come with the command's flags, and never in the wording for C++ callers.
    assert " the option `" not in f"{result.stdout}{result.stderr}"
    return result


def report(*args, **options):
    """Runs a command with --json, and returns its parsed output."""
    __tracebackhide__ = True
    return json.loads(shardkeep(*args, "--json", **options).stdout)


def refused(*args, saying, **options):
    """Expects exit status 2, no results, and one error message with each phrase of `saying`."""
    result = shardkeep(*args, status=2, **options)
    errors = [line for line in result.stderr.splitlines() if line.startswith("shardkeep: error: ")]
    assert len(errors) == 1, result.stderr
    assert "internal error" not in errors[0]
    for phrase in saying:
        assert str(phrase) in errors[0]
    assert result.stdout == ""
    return errors[0]


def ulimit(*limit):
    """Returns a command prefix, for the `under` of `run`, that applies `ulimit` with `limit`."""
    return ["bash", "-c", f'ulimit {shlex.join(map(str, limit))} && exec "$@"', "bash"]
