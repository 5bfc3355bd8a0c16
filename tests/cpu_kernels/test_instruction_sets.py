import platform

import llvmlite.binding as llvm
import pytest

from lowvram.cpu_kernels.vectors import AVX2, AVX512_VNNI, PORTABLE, host_instruction_set
from tests.support.checks import pytest_again, python

TARGETS = {
    AVX512_VNNI: ("cascadelake", "vpdpbusd"),
    AVX2: ("haswell", "vpmaddubsw"),
    PORTABLE: ("generic", "mul"),
}
each_set = pytest.mark.parametrize("isa", TARGETS, ids=lambda isa: isa.name)

ASSEMBLY = """
from lowvram.cpu_kernels import building, target
for group in ("matmul", "int4", "int5", "int6", "int8", "mxfp4"):
    print(target.target().machine().emit_assembly(building.linked(group)))
"""
PRODUCT = """
import sys, torch
from lowvram.cpu_kernels import matmul
from lowvram.weights.formats import INT8
from lowvram.weights.packed import pack
product = matmul.linear(torch.ones(1, 64), pack(torch.ones(1, 64), INT8))
print(round(float(product)), "numba" in sys.modules)
"""


def is_here(isa):
    return all(llvm.get_host_cpu_features().get(need[1:]) for need in isa.needs)


def target(isa):
    if isa.needs and platform.machine().lower() not in ("x86_64", "amd64"):
        pytest.skip("LLVM here has no x86 target")
    return {"NUMBA_CPU_NAME": TARGETS[isa][0], "NUMBA_CPU_FEATURES": ",".join(isa.needs)}


@each_set
def test_each_path_that_this_cpu_lacks_compiles_to_its_instructions(isa):
    if is_here(isa):
        pytest.skip("it is run instead")
    assert TARGETS[isa][1] in python("-c", ASSEMBLY, **target(isa)).stdout


@each_set
def test_each_path_that_this_cpu_has_is_right(isa):
    if not is_here(isa):
        pytest.skip(f"this CPU has no {isa.name}")
    if isa is host_instruction_set():
        pytest.skip("the other tests run on this path")
    pytest_again(
        "tests/cpu_kernels/test_matmul.py",
        "tests/cpu_kernels/test_attention.py",
        "tests/weights/test_fitting.py",
        EXPECTED_ISA=isa.name,
        **target(isa),
    )


def test_kernels_are_cached_and_run_without_numba_and_a_damaged_cache_costs_only_time(tmp_path):
    assert python("-c", PRODUCT, LOWVRAM_CACHE=tmp_path).stdout.split() == ["64", "False"]
    tiles, matmul = sorted((tmp_path / "cpu").iterdir())
    written = tiles.stat().st_mtime_ns
    matmul.write_bytes(matmul.read_bytes()[:-1])
    done = python("-c", PRODUCT, LOWVRAM_CACHE=tmp_path)
    assert (done.stdout.split(), tiles.stat().st_mtime_ns) == (["64", "False"], written)
    assert "is damaged" in done.stderr
