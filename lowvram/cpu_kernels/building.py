"""From a group's numba functions to an object file that runs without numba, whose start takes most of a second.

`python -m lowvram.cpu_kernels.building GROUP FILE` writes it.
"""

import importlib
import re
import sys
from pathlib import Path

import llvmlite.binding as llvm
import numba
from numba import types

from lowvram.cpu_kernels.compiled import GROUPS, symbol
from lowvram.cpu_kernels.target import target

# What numba's code calls to report an exception, which no kernel raises, and to free arrays, which none makes.
_RUN_TIME = re.compile("numba_|NRT_|_?Py")


def _module(group: str, name: str) -> llvm.ModuleRef:
    function = getattr(importlib.import_module(f"lowvram.cpu_kernels.{GROUPS[group][0]}"), name)
    result = types.void if function.__annotations__["return"] is None else types.int64
    built = numba.cfunc(result(*[types.int64] * function.__code__.co_argcount), error_model="numpy")(function)
    module = llvm.parse_assembly(built.inspect_llvm())
    module.get_function(built.native_name).name = symbol(name)
    return module


def linked(group: str) -> llvm.ModuleRef:
    module, *others = (_module(group, name) for name in GROUPS[group][1:])
    for other in others:
        module.link_in(other)
    calls, values = (
        [one.name for one in named if one.is_declaration and _RUN_TIME.match(one.name)]
        for named in (module.functions, module.global_variables)
    )
    stubs = [f"define void @{name}() {{ call void @llvm.trap() unreachable }}" for name in calls]
    stubs += [f"@{name} = global i64 0" for name in values]
    absent = llvm.parse_assembly("\n".join(["declare void @llvm.trap()", *stubs]))
    absent.triple, absent.data_layout = module.triple, module.data_layout
    module.link_in(absent)
    return module


def build(group: str) -> bytes:
    return target().machine().emit_object(linked(group))


if __name__ == "__main__":
    Path(sys.argv[2]).write_bytes(build(sys.argv[1]))
