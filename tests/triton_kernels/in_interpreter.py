"""Tests that need TRITON_INTERPRET=1 before Triton is imported. `test_interpreted.py` runs them."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from lowvram.triton_kernels import matmul, tiles
from lowvram.triton_kernels.tiles import Tile

import lowvram
from lowvram.replay import fusion, on_card
from lowvram.weights import card_probe
from lowvram.weights.backends import backend
from lowvram.weights.formats import FORMATS
from tests.support import attention_cases, fit_cases, replays, tiny
from tests.support.checks import typical_error
from tests.support.kernel_cases import Case, cases, check

KERNELS = backend(torch.device("cpu"))
TILES = [
    Tile("gemv", 1, 16, 1024, 4, 1),
    Tile("gemv", 2, 64, 256, 4, 1),
    Tile("dp4a", 1, 32, 1024, 8, 1),
    Tile("dp4a", 2, 64, 256, 4, 1),
    Tile("few_rows", 8, 16, 256, 2, 1),
    Tile("few_rows", 16, 64, 512, 4, 1),
    Tile("gemm", 32, 64, 64, 4, 3),
    Tile("gemm", 32, 128, 128, 8, 3),
]


def on_dp4a(case):
    """The interpreter computes bfloat16 in float32."""
    return case.dtype != torch.float16 and (1 < case.rows <= 256 or case.experts > 0)


def test_the_kernels_are_tritons():
    assert KERNELS.name == "triton"
    assert matmul.INTERPRETED


@settings(max_examples=20)
@given(cases(rows=(0, 1, 2, 3, 9, 300), n=(1, 63, 100), k=(1, 31, 100, 576)))
def test_linear_agrees_with_the_reference(case):
    check(case, KERNELS.linear, rounds_activations=on_dp4a(case))


@settings(max_examples=15)
@given(cases(rows=(0, 1, 3, 7), experts=(1, 3), n=(20, 70), k=(31, 200)))
def test_experts_agree_with_the_reference(case):
    check(case, KERNELS.linear, KERNELS.experts, rounds_activations=on_dp4a(case))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("tile", TILES, ids=str)
def test_each_kernel_handles_ragged_edges(tile, format):
    case = Case(format, torch.float16, rows=tile.rows + 1, n=70, k=570, layout="last token", bias=True)
    check(case, partial(matmul.linear, tile=tile), rounds_activations=tile.kernel == "dp4a")


@pytest.mark.parametrize("format", FORMATS)
def test_many_rows_are_multiplied_by_one_slice_after_another(format, monkeypatch):
    monkeypatch.setattr(matmul, "UNPACKED_WEIGHTS", 128 * 192)
    check(Case(format, rows=260, n=300, k=190, bias=True), KERNELS.linear)


@pytest.mark.parametrize(
    ("name", "precision", "dtype"), [("gpt2", "int8", "float16"), ("qwen3-moe", "int4", "float16")]
)
def test_a_whole_model_runs(saved, monkeypatch, name, precision, dtype):
    monkeypatch.setenv("LOWVRAM_KERNELS", "cpu")  # fitting a whole model takes the interpreter minutes
    model = lowvram.load(saved(name), precision=precision, dtype=dtype)
    monkeypatch.setenv("LOWVRAM_KERNELS", "triton")
    results = [tiny.logits(model, batch=1, length=length) for length in (1, 34)]
    monkeypatch.setenv("LOWVRAM_KERNELS", "torch")
    for result in results:
        assert typical_error(result, tiny.logits(model, batch=1, length=result.shape[1])) < 5e-3


@pytest.mark.parametrize(
    ("name", "precision", "batch", "kernel", "launches"),
    [
        ("llama", "int4", 1, "few_rows", 7),
        ("qwen2", "int8", 2, "dp4a", 7),
        ("qwen3", "int4", 1, "gemm", 9),
        ("gemma2", "int8", 1, "gemv", 14),
        ("phi3", "int4", 1, "gemv", 7),
        ("qwen3-moe", "int4", 1, "gemv", 16),
    ],
)
def test_a_fused_step_gives_the_logits_of_plain_torch(saved, monkeypatch, name, precision, batch, kernel, launches):
    monkeypatch.setenv("LOWVRAM_KERNELS", "cpu")
    dtype, rows = ("float32", batch) if kernel in ("gemv", "dp4a") else ("float16", 16)
    model, steps = lowvram.load(saved(name, layers=1, aligned=True), precision=precision, dtype=dtype), []
    monkeypatch.setenv("LOWVRAM_KERNELS", "triton")
    monkeypatch.setattr(tiles, "choose", lambda *_: Tile(kernel, rows, 128, 256, 2, 1))  # few programs, for speed
    monkeypatch.setattr(on_card, "fused", lambda *given: steps.append(fusion.fused(*given)) or steps[-1])
    matmul._dense.cache_clear()
    found = replays.errors(model, {"input_ids": torch.arange(5, 5 + batch)[:, None]}, 3, LOWVRAM_KERNELS="torch")
    matmul._dense.cache_clear()
    assert found[-1] < (1e-2 if dtype == "float16" else 2e-3)
    operations = [str(node.operation) for node in steps[0].nodes]
    assert len(operations) - operations.index("product") == launches, operations


@settings(max_examples=20)
@given(attention_cases.cases(tokens=(1, 63, 130, 300)))
def test_attention_agrees_with_the_definition(case):
    attention_cases.check(case, KERNELS.attend)


def test_a_cards_check_of_the_fused_kernel_passes():
    card_probe._check_fused(KERNELS, torch.device("cpu"), torch.float16)


@settings(max_examples=8)
@given(fit_cases.cases)
def test_the_fit_is_as_good_as_the_reference(case):
    fit_cases.check(case, KERNELS.search)
