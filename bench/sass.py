"""Counts the instructions in the main loop of each attention kernel that uses tensor cores.

Usage: sass.py PLUGIN

PLUGIN is libshardkeep_cuda.so, or an object file or a cubin from nvcc. No GPU is needed. The tools
cuobjdump and nvdisasm come from the Python packages that tests/requirements.txt pins.

The main loop is the shortest loop that has tensor-core instructions (HMMA). It takes the tiles that
need no mask, bias or dropout. Every instruction in it is counted, so if it has no branches inside,
the count is what a warp executes for one tile. The outer loop takes all other tiles, and its count
is of all its code apart from the main loop, of which one tile executes only a part.
"""

import importlib.metadata
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

TOOLS = ["cuobjdump", "nvdisasm"]
KERNEL = re.compile(r"(Attend|QueryGrad|KeyGrad)Kernel\w*?TensorCoreMathILi(\d+)E")
INSTRUCTION = re.compile(r"^\s+/\*([0-9a-f]{4,})\*/\s+(?:@!?\w+\s+)?(\w+)([^;]*);", re.MULTILINE)


@dataclass(frozen=True)
class Instruction:
    address: int
    opcode: str
    target: int | None  # The address that a branch goes to.


@dataclass(frozen=True)
class Kernel:
    name: str
    head_size: int  # The largest head that the kernel takes.
    architecture: str
    registers: int
    local_bytes: int  # A thread's stack and other local memory, which is where registers spill.
    main_loop: list[Instruction]
    outer_loop: list[Instruction]

    @property
    def per_product(self) -> float:
        """Returns the main loop's instructions for each tensor-core instruction."""
        return len(self.main_loop) / count(self.main_loop, "HMMA")

    @property
    def inner_branches(self) -> int:
        """Returns the number of branches in the main loop, without the one or two that end it."""
        return count(self.main_loop[:-2], "BRA", "BRX", "CALL")


def count(code: list[Instruction], *opcodes: str) -> int:
    return sum(each.opcode in opcodes for each in code)


def tool(name: str) -> Path:
    """Returns the path of one of TOOLS, or raises PackageNotFoundError."""
    files = importlib.metadata.files(f"nvidia-cuda-{name}") or []
    return next(Path(file.locate()) for file in files if file.name == name)


def cuobjdump(*arguments: str | Path) -> str:
    environment = os.environ | {"NVDISASM_PATH": str(tool("nvdisasm").parent)}
    command = [tool("cuobjdump"), *arguments]
    # It warns of each cubin that lacks a function that was asked for, so only a failure is shown.
    result = subprocess.run(command, env=environment, text=True, capture_output=True, check=False)
    if result.returncode != 0:
        raise RuntimeError(result.stderr)
    return result.stdout


def parse(listing: str) -> list[Instruction]:
    return [
        Instruction(
            int(address, 16), opcode, int(rest.split()[-1], 16) if opcode == "BRA" else None
        )
        for address, opcode, rest in INSTRUCTION.findall(listing)
    ]


def product_loops(code: list[Instruction]) -> list[list[Instruction]]:
    """Returns the loops that have tensor-core instructions and a barrier, the shortest first."""
    loops = [
        [each for each in code if end.target <= each.address <= end.address]
        for end in code
        if end.target is not None and end.target < end.address
    ]
    return sorted((loop for loop in loops if count(loop, "HMMA") and count(loop, "BAR")), key=len)


def kernels(plugin: Path) -> list[Kernel]:
    """Returns the attention kernels in `plugin` that use tensor cores, for each architecture."""
    resources = {}
    for part in cuobjdump("--dump-resource-usage", plugin).split("arch = ")[1:]:
        for symbol, *figures in re.findall(
            r"Function (\w+):\s+REG:(\d+) STACK:(\d+) SHARED:\d+ LOCAL:(\d+)", part
        ):
            if KERNEL.search(symbol):
                resources[part.split()[0], symbol] = [int(figure) for figure in figures]
    symbols = ",".join({symbol for _, symbol in resources})
    found = []
    for part in cuobjdump("--dump-sass", "--function", symbols, plugin).split("code for ")[1:]:
        architecture = part.split()[0]
        for listing in part.split("Function : ")[1:]:
            symbol = listing.split()[0]
            name, head_size = KERNEL.findall(symbol)[0]
            registers, stack, local = resources[architecture, symbol]
            loops = product_loops(parse(listing))
            main_loop = loops[0]
            outer_loop = sorted(set(loops[-1]) - set(main_loop), key=lambda each: each.address)
            found.append(
                Kernel(
                    name,
                    int(head_size),
                    architecture,
                    registers,
                    stack + local,
                    main_loop,
                    outer_loop,
                )
            )
    return sorted(found, key=lambda each: (each.architecture, each.head_size, each.name))


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    print(
        "| Target | Head | Kernel | Main loop | HMMA | For each HMMA | Branches inside "
        "| Outer loop | Registers | Local bytes |"
    )
    print("|---" * 10 + "|")
    for kernel in kernels(Path(sys.argv[1])):
        print(
            f"| {kernel.architecture} | {kernel.head_size} | {kernel.name} "
            f"| {len(kernel.main_loop)} | {count(kernel.main_loop, 'HMMA')} "
            f"| {kernel.per_product:.2f} | {kernel.inner_branches} | {len(kernel.outer_loop)} "
            f"| {kernel.registers} | {kernel.local_bytes} |"
        )


if __name__ == "__main__":
    main()
