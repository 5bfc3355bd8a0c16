"""Every tile of the tables, compiled for each card that would run it. No GPU is needed."""

import re

import pytest
import torch

from tests.support.builds import SHARED_BYTES, builds

pytest.importorskip("triton")

from lowvram.triton_kernels import launch
from lowvram.triton_kernels.inspection import resources
from lowvram.triton_kernels.tiles import Tile


@pytest.mark.parametrize(
    ("capability", "build"),
    [
        pytest.param(card, build, id=f"sm_{card}-{name}")
        for card in SHARED_BYTES
        for name, build in builds(card).items()
    ],
)
def test_it_fits_the_card_without_spills(capability, build):
    kernel = build.compile(capability)
    used = resources(kernel)
    assert used.spilled_bytes == 0
    assert used.shared_bytes <= SHARED_BYTES[capability]
    assert not re.search(r"(fma|mul|add)[.\w]*\.ftz", kernel.asm["ptx"])  # unpacking rests on subnormals


@pytest.mark.parametrize("format", ["int4", "int8"])
def test_decoding_loads_wide_and_straight_into_the_tensor_cores(format):
    kernel = launch.matmul_build(Tile("few_rows", 8, 32, 512, 4, 1), torch.bfloat16, format, 64).compile(86)
    loop = re.search(r"(\$L__BB\d+_\d+):.*bra\s+\1;", kernel.asm["ptx"], re.DOTALL)[0]
    assert "mma.sync" in loop
    assert "ld.global.v4" in loop
    assert "shared" not in loop
    assert "shfl" not in loop
