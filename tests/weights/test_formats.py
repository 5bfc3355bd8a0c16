import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lowvram.weights import packed as layout
from lowvram.weights.formats import FORMATS, INT4, INT8, LARGEST_STEP_RATIO, MXFP4
from lowvram.weights.packed import pack, packed_bytes, unpack
from tests.support.checks import error

each_format = pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)


@pytest.mark.parametrize("bits", [4, 5, 6])
def test_words_below_8_bits_are_in_the_documented_layout(bits):
    weight = pack(torch.randn(130, 200), FORMATS[f"int{bits}"])
    assert [tuple(part.shape) for part in weight.tensors] == [(3, 8 * bits, 64), (3, 8, 64), (3, 2, 64)]
    values = unpack(weight)
    for n, k in [(0, 0), (5, 3), (5, 4), (70, 39), (71, 50), (3, 63), (129, 199)]:
        block, lane = divmod(n, 64)
        words = weight.codes[block, k // 32 * bits :, lane].tolist()
        word, place = k % 32 // 8, k % 4 * 8 + k % 8 // 4 * 4
        code = (words[word] >> place & 15) + sum((words[bit] >> place + word & 1) << bit for bit in range(4, bits))
        entry, (a, b) = int(weight.scales[block, k // 32, lane]), weight.steps[block, :, lane].tolist()
        assert values[n, k] == pytest.approx(a * (entry & 255) * (code - 2 ** (bits - 1)) + b * (entry >> 8), rel=1e-5)


def test_int8_words_are_in_the_documented_layout():
    weight = pack(torch.randn(130, 200), INT8)
    values = unpack(weight)
    assert weight.codes.view(torch.int8).min() == -127
    for n, k in [(0, 0), (5, 3), (70, 66), (129, 199)]:
        block, lane = divmod(n, 64)
        code = (int(weight.codes[block, k // 4, lane]) >> 8 * (k % 4) & 255 ^ 128) - 128
        s = float(weight.scales.view(torch.bfloat16)[block, k // 64, lane])
        assert values[n, k] == pytest.approx(float(weight.steps[block, 0, lane]) * s * code, rel=1e-5)


def test_mxfp4_keeps_the_values_of_its_own_kind_exactly():
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    codes = torch.randint(8, (70, 6, 32)).minimum(torch.randint(5, 8, (70, 6, 1)))
    exponents = torch.randint(-3, 4, (70, 6, 1)) + torch.randint(-100, 100, (70, 1, 1))
    values = (sizes[codes] * torch.randn(70, 6, 32).sign() * 2.0**exponents).flatten(1)
    assert torch.equal(unpack(pack(values, MXFP4)), values)


def test_sizes_are_four_and_a_half_and_eight_and_a_quarter_bits():
    assert packed_bytes(INT4, (4096, 4096)) == 4096 * 4096 * 4.5 / 8 + 4096 * 8
    assert packed_bytes(INT8, (4096, 4096)) == 4096 * 4096 * 8.25 / 8 + 4096 * 4


@each_format
@given(
    n=st.integers(1, 140), k=st.integers(1, 300), power=st.sampled_from([-32, -8, 0, 5, 36]),
    offset=st.sampled_from([0, 3]), dtype=st.sampled_from([torch.float32, torch.bfloat16]), transposed=st.booleans(),
)  # fmt: skip
def test_each_weight_comes_back_within_half_a_step(format, n, k, power, offset, dtype, transposed):
    torch.manual_seed(n * k)
    values = ((torch.randn(n, k) + offset) * 10.0**power).to(dtype)
    values[::3] = 0
    values = values.T.contiguous().T if transposed else values
    kept = values.clone()
    weight = pack(values, format)
    back = unpack(weight).double()
    largest = values.double().abs().amax(1, keepdim=True)
    half_step = {INT8: 0.51 / 127, MXFP4: 1 / 5}.get(format, 1.1 / (2**format.bits - 1))  # 5 lies between 4 and 6
    assert ((back - values.double()).abs() <= largest * half_step + 1e-37 * (format is MXFP4)).all()
    assert torch.equal(values, kept)
    assert weight.nbytes == sum(part.nbytes for part in weight.tensors)


@each_format
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_largest_finite_weights_stay_finite(format, dtype):
    values = (torch.rand(64, 128) * 2 - 1).mul(1.3).clamp(-1, 1).mul(torch.finfo(dtype).max).to(dtype)
    assert error(unpack(pack(values, format), dtype), values) < 0.08


def test_a_constant_row_keeps_its_value_and_its_steps_in_ratio():
    weight = pack(torch.full((1, 64), 0.37), INT4)
    assert error(unpack(weight), torch.full((1, 64), 0.37)) < 1e-4
    assert (weight.steps[:, 1] <= LARGEST_STEP_RATIO * weight.steps[:, 0]).all()


@each_format
def test_an_outlier_spoils_only_its_own_group(format):
    values = torch.randn(64, 256)
    values[:, 0] = 40
    assert error(unpack(pack(values, format))[:, 64:], values[:, 64:]) < {INT8: 0.007, MXFP4: 0.125}.get(
        format, 1.6 / 2**format.bits + 0.005
    )


@each_format
def test_tiles_stacks_and_rows_agree_with_the_whole(format, monkeypatch):
    values = torch.randn(3, 200, 100)
    whole = unpack(pack(values[1], format))
    monkeypatch.setattr(layout, "CPU_TILE", 1)
    weight = pack(values, format).expert(1)
    assert len(list(weight.tiles())) == 4
    assert torch.equal(unpack(weight), whole)
    assert torch.equal(unpack(weight.rows(70, 199)), whole[70:199])
    assert torch.equal(weight.lookup(torch.tensor([199, 0, 64]), torch.float32), whole[[199, 0, 64]])


@pytest.mark.parametrize("row", [-1, 100, 128])
def test_a_row_that_is_not_there_is_an_error(row):
    with pytest.raises(IndexError):
        pack(torch.randn(100, 64), INT8).lookup(torch.tensor([row]), torch.float32)
