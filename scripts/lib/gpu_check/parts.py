"""The parts of the check, and the suites of each."""

import dataclasses
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

from gpu_check.suite import JUNIT, SCRATCH, STORAGE, Evidence, Part, Suite

_TWO_PROCESSES = "*TwoProcessNccl*"
_DEFAULT_GROUP = "this_default_group"  # The name of the Python test that runs NCCL has this in it.

# The sanitizers slow a kernel down a hundredfold or more. Together these small cases launch every
# kernel. Each of attention's tests runs by itself, since they take the longest.
_SANITIZED = [
    "AdamTest.*",
    "ElementwiseTest.*",
    "NormalizeTest.*",
    "VocabularyTest.*",
    "CudaCheckpointTest.DigestTermsEqualTheHostsForAnyBoxAndStrides",
    "CudaCheckpointTest.AnyCutSavesInEveryWayAndLoadsAsAnyOther",
]
# These add no use of shared memory, so only memcheck runs them.
_MEMCHECKED = ["MatMulTest.*", "CudaTrainingTest.FixturesMatchTransformers"]

_SAVERS = [
    "pinned-copy",
    "shardkeep-async",
    "shardkeep-background",
    "dcp-stager",
    "dcp-background",
    "dcp-cache",
    "shardkeep",
    "torch.save",
    "dcp",
]


def library_path() -> str:
    """Returns an LD_LIBRARY_PATH with cuBLASLt and NCCL, which are torch's own if it has them."""
    nvidia = importlib.util.find_spec("nvidia")
    roots = (nvidia and nvidia.submodule_search_locations) or []
    of_pip = [str(path) for root in roots for path in sorted(Path(root).glob("*/lib"))]
    paths = [os.environ.get("LD_LIBRARY_PATH"), *of_pip, "/usr/local/cuda/lib64"]
    return ":".join(filter(None, paths))


class _Catalogue:
    def __init__(self, pack: Path, rehearse: bool, out: Path) -> None:
        self._pack, self._rehearse, self._out = pack, rehearse, out
        self._program = str(pack / "bin/shardkeep_train_tests")
        plugin = "libshardkeep_cuda_emulated.so" if rehearse else "libshardkeep_cuda.so"
        self._variables = {
            "LD_LIBRARY_PATH": library_path(),
            "PYTHONFAULTHANDLER": "1",
            "PYTHONPATH": str(pack / "python"),
            "PYTHONUNBUFFERED": "1",
            "SHARDKEEP_BUILD_DIR": str(pack),
            "SHARDKEEP_CUDA_PLUGIN": str(pack / "bin" / plugin),
            "SHARDKEEP_TEST_DEVICE": "emulated" if rehearse else "gpu",
        }
        # A benchmark keeps the usual TMPDIR, where torch.compile's cache serves the next run.
        self._test_variables = self._variables | {"TMPDIR": SCRATCH}
        self._tests = self._list_tests((pack / "gpu-tests.txt").read_text().strip())

    def _list_tests(self, patterns: str) -> list[str]:
        """Returns the C++ tests that match, or none if their program cannot list them."""
        command = [self._program, "--gtest_list_tests", f"--gtest_filter={patterns}"]
        listing = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False).stdout
        tests, suite = [], ""
        for line in filter(str.strip, listing.splitlines()):
            if line.startswith(" "):
                tests.append(suite + line.split()[0])
            else:
                suite = line.split()[0]
        return tests

    def _gtest(self, pattern: str, seconds: float) -> Suite:
        command = [self._program, f"--gtest_filter={pattern}", f"--gtest_output=xml:{JUNIT}"]
        name = pattern.strip("*.")
        return Suite(name, command, seconds, Evidence.TESTS, variables=self._test_variables)

    def _benchmark(self, name: str, seconds: float, script: str, *arguments: object) -> Suite:
        command = [sys.executable, str(self._pack / "bench" / script), *map(str, arguments)]
        command += [f"--programs={self._pack / 'bin'}", f"--storage={STORAGE}"]
        command += ["--rehearse"] * self._rehearse
        return Suite(name, command, seconds, Evidence.FIGURES, variables=self._variables)

    def _pytest(self, name: str, seconds: float, *arguments: object) -> Suite:
        command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "--tb=short"]
        variables = self._test_variables | {
            # Plug-ins that the machine happens to have would cost seconds in each process.
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            # A test that hangs must fail before its suite is ended, or no traceback is written.
            "SHARDKEEP_HANG_SECONDS": f"{seconds / 2:.0f}",
        }
        return Suite(name, [*command, *map(str, arguments)], seconds, Evidence.TESTS, (), variables)

    def _device_tests(self, name: str, file: Path, keywords: str) -> Suite:
        marks = "not gpu" if self._rehearse else "gpu"
        options = ["-v", "-m", marks, "-k", keywords, f"--junitxml={JUNIT}"]
        return self._pytest(name, 240, *options, file)

    def python(self) -> list[Suite]:
        files = sorted(self._pack.glob("tests/python/test_device_*.py"))
        suites = [self._device_tests(file.stem, file, f"not {_DEFAULT_GROUP}") for file in files]
        if self._rehearse and files:
            # A file without a test for the GPU would fail there, so it must fail here.
            listing = self._pytest("gpu-marks", 120, "-q", "--collect-only", "-m", "gpu", *files)
            names = tuple(f"{file.name}::" for file in files)
            suites.append(dataclasses.replace(listing, evidence=Evidence.NONE, phrases=names))
        return suites

    def saves(self) -> list[Suite]:
        return [self._benchmark(name, 120, "gpu_saves.py", name) for name in _SAVERS]

    def cpp(self) -> list[Suite]:
        # Only this suite loads the real plug-in in a rehearsal, and so looks for CUDA's libraries.
        plugin = self._pack / "bin/libshardkeep_cuda.so"
        load = [sys.executable, "-c", "import ctypes, sys; ctypes.CDLL(sys.argv[1])", str(plugin)]
        # Without a list, the one suite shows why the program does not run.
        names = dict.fromkeys(test.partition(".")[0] for test in self._tests) or ["Cuda*"]
        return [
            Suite("plug-in", load, 60, Evidence.NONE, variables=self._variables),
            *(self._gtest(f"{name}.*", 180) for name in names),
        ]

    def _sanitized(self, patterns: list[str], summary: str, *options: str) -> list[Suite]:
        attention = [test for test in self._tests if test.startswith("AttentionTest.")]
        suites = [self._gtest(each, 150) for each in (attention or ["AttentionTest.*"]) + patterns]
        if self._rehearse:  # The sanitizer starts no program without a driver.
            return suites
        tool = ["compute-sanitizer", "--error-exitcode=99", "--print-limit=10", *options]
        # Its exit status can be 0 although it has checked nothing, or has warned of a race.
        return [
            dataclasses.replace(suite, command=tool + suite.command, phrases=(summary,))
            for suite in suites
        ]

    def memcheck(self) -> list[Suite]:
        # Our code checks each call itself, and cuBLASLt makes calls that may fail.
        options = ["--tool=memcheck", "--report-api-errors=no"]
        return self._sanitized(_SANITIZED + _MEMCHECKED, "ERROR SUMMARY: 0 errors", *options)

    def racecheck(self) -> list[Suite]:
        options = ["--tool=racecheck", "--kernel-name", "kernel_substring=shardkeep"]
        return self._sanitized(_SANITIZED, "RACECHECK SUMMARY: 0 hazards", *options)

    def nccl(self) -> list[Suite]:
        # A fault of NCCL is usually a hang, so each test has a time limit of its own.
        tests = self._list_tests(_TWO_PROCESSES) or [_TWO_PROCESSES]
        suites = [self._gtest(test, 100) for test in tests]
        ranks = self._pack / "tests/python/test_device_ranks.py"
        of_python = self._device_tests("python", ranks, _DEFAULT_GROUP)
        if not self._rehearse:
            return [*suites, of_python]
        skipping = [dataclasses.replace(each, evidence=Evidence.LISTED_TESTS) for each in suites]
        return [*skipping, self._gtest("TwoProcessCpuTest.*", 100), of_python]

    def step(self) -> list[Suite]:
        return [
            self._benchmark("bandwidth", 60, "gpu_trainer.py", "bandwidth"),
            self._benchmark("shardkeep", 90, "gpu_trainer.py", "step", "dropout"),
            self._benchmark("pytorch", 200, "gpu_pytorch.py", "adam", "step"),
            self._benchmark("saving", 120, "gpu_trainer.py", "saving"),
            self._benchmark("pytorch-dropout", 200, "gpu_pytorch.py", "dropout"),
        ]

    def profile(self) -> list[Suite]:
        suite = self._benchmark("ncu", 300, "gpu_profile.py", self._out / "gpu-kernels.csv")
        return [dataclasses.replace(suite, evidence=Evidence.NONE) if self._rehearse else suite]


def parts_of(pack: Path, rehearse: bool, out: Path) -> list[Part]:
    """Returns all parts. They may add files to the directory `out`."""
    of = _Catalogue(pack, rehearse, out)
    return [
        Part("python", "the Python package's tests of device memory", of.python()),
        Part("saves", "Python's saves and loads beside DCP and torch.save", of.saves(), True),
        Part("cpp", "the C++ tests of kernels, checkpoints and training", of.cpp()),
        Part("memcheck", "small cases under compute-sanitizer's memcheck", of.memcheck()),
        Part("racecheck", "small cases under compute-sanitizer's racecheck", of.racecheck()),
        Part("nccl", "NCCL between two processes on one GPU", of.nccl(), True),
        Part("step", "Adam beside a copy, and a step beside compiled PyTorch", of.step(), True),
        Part("profile", "ncu's time for each kernel of a step", of.profile(), True),
    ]
