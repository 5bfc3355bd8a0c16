"""Products of a prompt's rows, which are rotated with VNNI."""

import pytest
import torch

from lowvram.cpu_kernels import intrinsics, matmul, rotation
from lowvram.weights import reference
from lowvram.weights.formats import FORMATS
from lowvram.weights.packed import pack
from tests.support.checks import error

ROWS = rotation.LEAST_ROWS + 3
pytestmark = [
    pytest.mark.skipif(intrinsics.ISA.name != "avx512-vnni", reason="other CPUs do not rotate"),
    pytest.mark.parametrize("format", [one for one in FORMATS.values() if one.bits < 8], ids=lambda one: one.name),
]


def losses(x, weight, beside=None):
    """Of each row, as a share of its product or of another input's."""
    lost = matmul.linear(x, weight).double() - reference.linear(x.double(), weight)
    return lost.norm(dim=1) / reference.linear((x if beside is None else beside).double(), weight).norm(dim=1)


@pytest.mark.parametrize("k", [512, 576, 950, 1280])
@pytest.mark.parametrize("rows", [ROWS, rotation.MOST_ROWS, rotation.MOST_ROWS + 1])
def test_chunks_of_each_size_lose_a_hundredth(format, k, rows):
    found = losses(torch.randn(rows, k), pack(torch.randn(200, k), format))
    assert (found.mean() < 0.0115, found.max() < 0.02) == (True, True)


@pytest.mark.parametrize("offset", [0, 5])
def test_rows_that_the_transform_piles_onto_one_value_do_not_overflow(format, offset):
    signs = torch.ones(1, 1)
    for _ in range(9):
        signs = torch.kron(torch.tensor([[1.0, 1], [1, -1]]), signs)
    groups = torch.tensor([1 - 2 * (rotation.NEGATED >> group & 1) for group in range(16)]).repeat_interleave(32)
    values = torch.cat([signs + offset, -signs - offset, signs, -signs]) * groups
    x, weight = signs * groups, pack(values, format)
    assert error(matmul.linear(x, weight), reference.linear(x, weight)) < 0.012


def test_an_offset_of_all_activations_costs_little(format):
    assert losses(torch.randn(ROWS, 1024).relu() + 1, pack(torch.randn(200, 1024), format)).max() < 0.02


def test_a_huge_activation_is_exact_at_every_input(format):
    x = torch.randn(576, 576)
    assert losses(x + 3000 * torch.eye(576), pack(torch.randn(200, 576) + 1, format), x).max() < 0.04


def test_outliers_that_larger_ones_hide_are_found(format):
    x, huge = torch.randn(ROWS, 1024), torch.zeros(ROWS, 1024)
    huge.scatter_(1, torch.rand(ROWS, 1024).argsort()[:, :14], torch.tensor([1e4, -300] * 7).expand(ROWS, -1))
    assert losses(x + huge, pack(torch.randn(200, 1024), format), x).max() < 0.02


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_a_non_finite_input_shows_in_its_row_only(format, bad):
    x = torch.randn(ROWS, 576)
    x[range(8), [0, 1, 2, 77, 300, 511, 512, 575]], x[:4, 100] = bad, 1e4
    finite = matmul.linear(x, pack(torch.randn(100, 576), format)).isfinite().sum(1)
    assert finite.tolist() == [0] * 8 + [100] * (ROWS - 8)


def test_a_row_of_any_size_does_not_depend_on_the_others(format):
    x = torch.randn(ROWS, 576) * torch.logspace(-28, 30, ROWS)[:, None]
    weight = pack(torch.randn(200, 576), format)
    assert losses(x, weight).max() < 0.02
    assert torch.equal(matmul.linear(x.repeat(5, 1)[3:], weight)[-ROWS:], matmul.linear(x, weight))


def test_only_the_experts_with_many_rows_are_rotated(format):
    ids = torch.tensor([0] * 3 + [1] * ROWS + [2] * 30)[torch.randperm(ROWS + 33)]
    x, weight = torch.randn(len(ids), 576), pack(torch.randn(3, 100, 576), format)
    together = matmul.experts(x, weight, ids)
    for expert in range(3):
        assert torch.equal(together[ids == expert], matmul.linear(x[ids == expert], weight.expert(expert)))
