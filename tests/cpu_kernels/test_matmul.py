"""The kernels for this process's instruction set. `test_instruction_sets.py` runs this file again under the others."""

import os

import pytest
import torch
from hypothesis import given

from lowvram.cpu_kernels import intrinsics, matmul, panel
from lowvram.weights import reference
from lowvram.weights.formats import FORMATS
from lowvram.weights.packed import pack
from tests.support.checks import error
from tests.support.kernel_cases import cases, check

each_format = pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)


@pytest.fixture(autouse=True, params=[1, 3], ids="{} threads".format)
def _threads(request):
    assert os.environ.get("EXPECTED_ISA", intrinsics.ISA.name) == intrinsics.ISA.name
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@given(cases(rows=(0, 1, 2, 3, 4, 7, 9, 13, 131, 300), experts=(0, 0, 1, 5)))
def test_kernels_agree_with_the_reference(case):
    check(case, matmul.linear, matmul.experts, rounds_activations=True)


@each_format
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("rows", [7, 9, 21])
def test_the_largest_sums_do_not_overflow(format, sign, rows):
    values = torch.ones(64, 256)
    values[:32, ::32] = -1
    values[32:, 1::32] = 3
    weight, x = pack(torch.cat([values, -values]), format), sign * torch.ones(rows, 256)
    assert error(matmul.linear(x, weight), reference.linear(x, weight)) < 2e-4  # centres may be rounded to 16 bits


@each_format
@pytest.mark.parametrize("offset", [3, 30, 100, 300, 1000, 1e5])
def test_many_rows_agree_with_one_where_centres_dwarf_the_scales(format, offset):
    signs = torch.randn(64, 8).sign().repeat_interleave(32, 1)
    weight = pack(torch.randn(64, 256) + offset * signs, format)
    x = torch.cat([signs[:7], torch.randn(6, 256)])
    assert error(matmul.linear(x, weight), torch.cat([matmul.linear(row[None], weight) for row in x])) < 2e-4


@each_format
@pytest.mark.parametrize("rows", [7, 9, 21])
def test_a_row_does_not_depend_on_the_others(format, rows):
    weight, x = pack(torch.randn(100, 200), format), torch.randn(rows, 200) * torch.logspace(-20, 20, rows)[:, None]
    together, alone = matmul.linear(x, weight), torch.cat([matmul.linear(row[None], weight) for row in x])
    assert torch.equal(together, alone) if rows < panel.LEAST_ROWS else max(map(error, together, alone)) < 5e-4
    assert torch.equal(matmul.linear(x[:1].expand(rows, -1), weight)[0], together[0])


@each_format
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("rows", [3, 20])
def test_a_non_finite_input_shows_in_its_row_only(format, bad, rows):
    x = torch.randn(rows, 200)
    x[1, 77] = bad
    assert matmul.linear(x, pack(torch.randn(100, 200), format)).isfinite().sum(1).tolist() == [100, 0] + [100] * (
        rows - 2
    )


@pytest.mark.parametrize("format", [one for one in FORMATS.values() if one.bits < 8], ids=lambda one: one.name)
@pytest.mark.parametrize("rows", [1, 8, 300])
@pytest.mark.parametrize("experts", [0, 3])
def test_two_huge_activations_in_a_row_do_not_drown_their_neighbours(format, rows, experts):
    values, x = torch.randn(*[experts] * bool(experts), 130, 1024), torch.randn(rows, 1024)
    weight, huge = pack(values, format), torch.zeros(rows, 1024)
    huge[range(rows), torch.randint(512, (rows,))], huge[range(rows), torch.randint(512, 1024, (rows,))] = 300, -200
    given = (torch.randint(experts, (2 * rows,)),) if experts else ()
    ours, theirs = (matmul.experts, reference.experts) if experts else (matmul.linear, reference.linear)
    lost = ours(x + huge, weight, *given) - theirs(x + huge, weight, *given)
    assert lost.norm() < 0.015 * theirs(x, weight, *given).norm()  # one term alone loses 0.2


@pytest.mark.parametrize("index", [-1, 3])
def test_an_expert_that_is_not_there_is_an_error(index):
    with pytest.raises(IndexError):
        matmul.experts(torch.ones(1, 64), pack(torch.ones(3, 64, 64), FORMATS["int4"]), torch.tensor([index]))


@each_format
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_matrix_unpacks_to_the_references_weights(format, dtype):
    weight = pack(torch.randn(2, 130, 200) + torch.randn(130, 1), format).expert(1)
    torch.testing.assert_close(matmul.unpacked(weight, dtype), weight.read().to(dtype))
