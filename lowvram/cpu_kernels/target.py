"""The CPU that the kernels are built for."""

import os
from functools import cache
from typing import NamedTuple

import llvmlite.binding as llvm


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str

    def has(self, feature: str) -> bool:
        return feature in self.features.split(",")

    def machine(self) -> llvm.TargetMachine:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        llvm.initialize_native_asmparser()
        return llvm.Target.from_triple(self.triple).create_target_machine(self.cpu, self.features, opt=3, jit=True)


@cache
def target() -> Target:
    """This one, unless numba's NUMBA_CPU_NAME and NUMBA_CPU_FEATURES say otherwise."""
    cpu = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
    own = "" if cpu == "generic" else llvm.get_host_cpu_features().flatten()
    return Target(llvm.get_process_triple(), cpu, os.environ.get("NUMBA_CPU_FEATURES", own))


def has_float16() -> bool:
    """Whether the CPU converts to and from it."""
    return not target().triple.startswith("x86") or target().has("+f16c")
