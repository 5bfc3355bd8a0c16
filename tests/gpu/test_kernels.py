from functools import partial

import pytest
import torch
from hypothesis import given, settings

from lowvram.weights import backends, card_check, reference
from lowvram.weights.formats import FORMATS
from lowvram.weights.packed import Packed, pack, unpack
from tests.support import attention_cases, fit_cases
from tests.support.checks import error
from tests.support.kernel_cases import DTYPES, Case, cases, check

pytestmark = pytest.mark.gpu
pytest.importorskip("triton")

from lowvram.triton_kernels import launch, matmul, tiles  # noqa: E402

CARD = torch.device("cuda", 0)
each_format = pytest.mark.parametrize("format", FORMATS)


def may_round(dtype):
    """Whether dp4a serves some sizes."""
    return dtype == torch.float32 or launch.capability(CARD) < 80


def test_the_card_passes_its_check():
    assert card_check.run_probe(0).kernel_problem is None


@pytest.mark.parametrize("rows", [(0, 1), (2, 3, 5), (9, 17), (40, 100), (300, 1100, 2500)], ids=str)
@pytest.mark.parametrize("experts", [0, 5])
def test_kernels_agree_with_the_reference(rows, experts):
    kernels = backends.triton_backend(CARD)

    @settings(max_examples=15)
    @given(cases(rows, (experts,), k=(31, 576, 2100)))
    def run(case):
        check(case, kernels.linear, kernels.experts, CARD, may_round(case.dtype))

    run()


@each_format
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_tile_of_this_card_handles_ragged_edges(format, dtype):
    table = tiles.entries(tiles.table_name(launch.capability(CARD), dtype), format)
    for tile in {entry.tile for entry in table if entry.tile}:
        case = Case(format, dtype, rows=tile.rows + 1, n=200, k=2100, layout="last token", bias=True)
        check(case, partial(matmul.linear, tile=tile), device=CARD, rounds_activations=tile.kernel == "dp4a")


@each_format
@pytest.mark.parametrize("older", [61, 70, 75, 80, 86, 89])
def test_the_code_for_older_cards_is_right_on_this_one(format, older, monkeypatch):
    """The driver translates PTX for any later card. That tests the code that Triton makes, though not the old chip."""
    if older >= launch.capability(CARD):
        pytest.skip("this card is not newer")

    def as_ptx(build, _device):
        kernel = build.compile(older)
        kernel.kernel = kernel.asm["ptx"].encode() + b"\0"
        return kernel

    monkeypatch.setattr(launch, "_loaded", as_ptx)
    monkeypatch.setattr(matmul, "capability", lambda _: older)
    for cached in ("_dense", "_routed"):
        monkeypatch.setattr(matmul, cached, getattr(matmul, cached).__wrapped__)
    kernels = backends.triton_backend(CARD)
    for rows, experts in ((1, 0), (12, 0), (100, 0), (3000, 0), (1, 5), (9, 5)):
        check(Case(format, torch.float16, rows, experts=experts), kernels.linear, kernels.experts, CARD, older < 80)


@each_format
@pytest.mark.parametrize("rows", [1, 16, 128, 2048])
def test_a_large_matmul_is_right_repeatable_and_can_be_captured(format, rows):
    weight = pack(torch.randn(14336, 4096, device=CARD), FORMATS[format])
    x = torch.randn(rows, 4096, device=CARD, dtype=torch.float16)
    first = matmul.linear(x, weight)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        second = matmul.linear(x, weight)
    graph.replay()
    assert torch.equal(first, second)
    assert error(first, reference.linear(x.float(), weight)) < (1e-2 if may_round(x.dtype) else 2e-3)


def test_offsets_past_two_to_the_31st():
    if torch.cuda.mem_get_info(CARD)[0] < 10 * 2**30:
        pytest.skip("needs 10 GiB")
    stack = Packed.empty(FORMATS["int8"], (130, 8192, 8192), CARD)
    stack.expert(129).write(torch.randn(8192, 8192, device=CARD))
    x, ids = torch.randn(1, 8192, device=CARD, dtype=torch.float16), torch.tensor([129], device=CARD)
    assert error(matmul.experts(x, stack, ids), reference.linear(x.float(), stack.expert(129))) < 2e-3


@each_format
def test_packing_and_the_plain_fall_back_work_on_the_card(format):
    values = torch.randn(200, 300)
    assert error(unpack(pack(values.to(CARD), FORMATS[format])), unpack(pack(values, FORMATS[format]))) < 5e-3
    check(Case(format, torch.float16, rows=3), reference.linear, device=CARD)
    check(Case(format, rows=3, experts=4), reference.linear, reference.experts, CARD)


def test_a_kernel_runs_on_its_own_card_and_not_the_current_one():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two cards")
    check(Case(dtype=torch.float16), matmul.linear, device=torch.device("cuda", 1))


@pytest.mark.parametrize("widths", [(28, 28), (80, 32), (128, 128), (256, 256), (512, 512)], ids=str)
def test_attention_agrees_with_the_definition(widths):
    @settings(max_examples=12)
    @given(attention_cases.cases(tokens=(1, 65, 700, 5000), widths=(widths,)))
    def run(case):
        attention_cases.check(case, backends.triton_backend(CARD).attend, CARD)

    run()


@given(fit_cases.cases)
def test_the_fit_is_as_good_as_the_reference(case):
    fit_cases.check(case, backends.triton_backend(CARD).search, CARD)
