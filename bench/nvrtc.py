"""The CUDA engine's kernels as NVRTC builds them, which needs neither a card nor a driver."""

import re
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from cuda.bindings import nvrtc
from cuda.pathfinder import find_nvidia_binary_utility

from vmapnets._engines.cuda.source import OPTIONS, Kernel

ARCHITECTURES = (75, 80, 86, 89, 90, 120)

_USAGE = re.compile(
    r"Function properties for (\w+)\n.*?(\d+) bytes stack frame, "
    r"(\d+) bytes spill stores, (\d+) bytes spill loads\n.*?Used (\d+) registers"
)
_INSTRUCTION = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\d+ )?([\w.]+)(.*);")
_PRODUCT = 64  # multiply-adds in one turn of a tile's loop


class Usage(NamedTuple):
    registers: int
    spilled_bytes: int
    stack_bytes: int


class Built(NamedTuple):
    seconds: float
    usage: dict[str, Usage]  # by kernel
    binary: bytes


def build(architecture: int, kernel: Kernel) -> Built:
    """Compile with our options and those that CuPy adds."""
    options = [*OPTIONS, "--ftz=true", f"-arch=sm_{architecture}", "--ptxas-options=-v"]
    started = time.perf_counter()
    program = nvrtc.nvrtcCreateProgram(kernel.text().encode(), b"kernel.cu", 0, [], [])[1]
    (failed,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
    seconds = time.perf_counter() - started
    log = bytes(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    if failed:
        raise RuntimeError(log.decode())
    binary = bytes(nvrtc.nvrtcGetCUBINSize(program)[1])
    nvrtc.nvrtcGetCUBIN(program, binary)
    usage = {
        name: Usage(int(registers), int(stores) + int(loads), int(stack))
        for name, stack, stores, loads, registers in _USAGE.findall(log.decode())
    }
    return Built(seconds, usage, binary)


def disassembly(binary: bytes, kernel: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "kernel.cubin").write_bytes(binary)
        command = [find_nvidia_binary_utility("nvdisasm"), "--print-code", path]
        listing = subprocess.check_output(command, text=True)
    return listing.partition(f"\n.text.{kernel}:")[2].partition("\n.text.")[0]


def product_loops(listing: str) -> list[list[str]]:
    """The instructions of each innermost loop that loads quads and does a tile's multiply-adds."""
    loops = []
    for label, text in re.findall(r"^(\.L_\w+):\n(.*?)(?=^\.L_|\Z)", listing, re.S | re.M):
        instructions = _INSTRUCTION.findall(text)
        jumps_back = [i for i, (_, rest) in enumerate(instructions) if f"({label})" in rest]
        if jumps_back:
            loops.append([name for name, _ in instructions[: jumps_back[0] + 1]])
    return [loop for loop in loops if multiply_adds(loop) >= _PRODUCT]


def multiply_adds(instructions: list[str]) -> int:
    return sum(name.startswith("FFMA") for name in instructions)


def multiply_add_shares(binary: bytes, kernel: str) -> list[float]:
    """Of the instructions in each product's loop, in the order of the code."""
    return [multiply_adds(loop) / len(loop) for loop in product_loops(disassembly(binary, kernel))]
