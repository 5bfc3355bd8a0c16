"""Reading what a compiled kernel costs, with no GPU present."""

import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import triton
from triton.compiler import CompiledKernel


@dataclass(frozen=True)
class Resources:
    registers: int  # of a thread
    spilled_bytes: int  # of a thread
    shared_bytes: int  # of a program


def _dump(kernel: CompiledKernel, flag: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, flag, file.name]
        folder = str(Path(triton.knobs.nvidia.nvdisasm.path).parent)
        return subprocess.run(command, capture_output=True, text=True, check=True, env={"PATH": folder}).stdout


def resources(kernel: CompiledKernel) -> Resources:
    report = _dump(kernel, "-res-usage")
    used = {name: int(count) for name, count in re.findall(r"\b([A-Z]+):(\d+)", report)}
    return Resources(used["REG"], used["STACK"] + used["LOCAL"], kernel.metadata.shared)


def inner_loop(kernel: CompiledKernel) -> list[str]:
    """The machine instructions of the longest loop that holds no other, by name."""
    lines = re.findall(
        r"/\*([0-9a-f]{4,})\*/\s+(?:\{\s+)?(?:@!?U?P\w+\s+)?([A-Z][\w.]+)([^;}/]*)", _dump(kernel, "-sass")
    )
    jumps = ((int(at, 16), re.search(r"0x([0-9a-f]+)", rest)) for at, name, rest in lines if name.startswith("BRA"))
    loops = [(int(target[1], 16), at) for at, target in jumps if target and int(target[1], 16) < at]
    inner = [(a, b) for a, b in loops if not any(a <= c and d < b for c, d in loops)]
    start, end = max(inner, key=lambda loop: loop[1] - loop[0])
    return [name for at, name, _ in lines if start <= int(at, 16) <= end]
