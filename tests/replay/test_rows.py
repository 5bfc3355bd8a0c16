"""Operations that the CPU's table runs itself, against torch's."""

from unittest import mock

import pytest
import torch
import transformers

import lowvram
from lowvram.replay import nodes as n
from lowvram.replay.lowering import Lowering
from lowvram.replay.on_cpu import OnCpu
from lowvram.weights.formats import INT8
from lowvram.weights.packed import pack
from lowvram.weights.tensor import PackedTensor
from tests.support import tiny
from tests.support.replays import counted, errors, prompt, settings

aten = torch.ops.aten


def in_table(operation, *args, like=None):
    expected = operation(*args) if like is None else like
    results = tuple(torch.full_like(one, 7) for one in n.leaves([expected]))
    lowering = OnCpu(torch.device("cpu"), [], None, {})
    steps = lowering.steps(n.Node(operation, args, {}, results))
    assert all(isinstance(step, list) for step in steps)
    for call in lowering.link(steps):
        call()
    return results, tuple(n.leaves([expected]))


CASES = {
    "softmax": lambda x: (aten._softmax.default, (50 * x).where(x < x.amax(-1, True), -torch.inf), -1, False),
    "mean": lambda x: (aten.mean.dim, x, [-1], False),
    "sum": lambda x: (aten.sum.dim_IntList, x, [2], True),
    "sum of rows": lambda x: (aten.sum.dim_IntList, x, [1]),
    "strided sum": lambda x: (aten.sum.dim_IntList, x.mT, [-1]),
    "top": lambda x: (aten.topk.default, x, 2),
    "router": lambda x: (aten.mm.default, x[0], x[1, :2].T),
    "outer product": lambda x: (aten.bmm.default, x[..., :1], x[:, :1]),
    "gains": lambda x: (aten.mul.Tensor, x, x[0, 0]),
    "a number a row": lambda x: (aten.add.Tensor, x, x[..., :1]),
    "interleaved": lambda x: (aten.stack.default, (x[0], x[1]), -1),
    "biased router": lambda x: (aten.addmm.default, x[1, 0, :2], x[0], x[1, :2].T),
    "cosine": lambda x: (aten.cos.default, 1e5 * x),
    "sine": lambda x: (aten.sin.default, 1e5 * x.mT),
    "silu": lambda x: (aten.silu.default, x),
    "relu": lambda x: (aten.relu.default, x),
    "gelu": lambda x: (aten.gelu.default, 3 * x),
    "layer norm": lambda x: (aten.native_layer_norm.default, 2 * x + 1, x.shape[2:], x[0, 0], x[0, 1], 0.1),
    "bare layer norm": lambda x: (aten.native_layer_norm.default, x.mT, (3,), None, None, 0.1),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("width", [2, 16, 37, 64])
def test_a_row_gives_what_torch_does(case, width):
    torch.testing.assert_close(*in_table(*CASES[case](torch.randn(2, 3, width))))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("rows", [1, 3, 4, 7, 8])
@pytest.mark.parametrize("biased", [False, True])
def test_a_few_rows_times_unquantized_weights_are_rounded_once_and_alike(monkeypatch, dtype, rows, biased):
    monkeypatch.delattr(Lowering, "by_torch")
    x, weights, bias = (torch.randn(shape).to(dtype) for shape in ((rows, 544), (1001, 544), (1001,)))

    def product(x):
        lowering, out = OnCpu(torch.device("cpu"), [], None, {}), torch.empty(len(x), 1001, dtype=dtype)
        operation, args = (aten.addmm.default, (bias, x, weights.T)) if biased else (aten.mm.default, (x, weights.T))
        for call in lowering.link(lowering.steps(n.Node(operation, args, {}, (out,)))):
            call()
        return out

    expected = x.double() @ weights.double().T + bias.double() * biased
    torch.testing.assert_close(product(x).double(), expected, rtol=torch.finfo(dtype).eps / 2, atol=1e-4)
    assert torch.equal(product(x), torch.cat([product(row) for row in x.split(1)]))


def test_the_top_of_nan_and_of_ties_are_still_places_in_the_row():
    x = torch.tensor([[1.0, torch.nan, 2.0, torch.nan], [5.0, 5.0, 5.0, 5.0]])
    (_, indices), _ = in_table(aten.topk.default, x, 3)
    assert indices.sort().values.tolist() == [[1, 2, 3], [0, 1, 2]]


@pytest.mark.parametrize("operation", [aten.relu.default, aten.gelu.default])
def test_an_activation_is_right_far_from_zero_and_keeps_nan(operation):
    x = torch.cat([torch.linspace(-15, 15, 3001), torch.tensor([-1e30, -1e4, 1e4, 1e30, torch.nan])])
    found = in_table(operation, x, like=operation(x.double()).float())
    torch.testing.assert_close(*found, rtol=2e-7, atol=5e-7, equal_nan=True)


def test_positions_become_floats():
    positions = torch.tensor([[0, 7, -1], [2**24 + 1, 2**40, 5]]).T
    torch.testing.assert_close(*in_table(aten._to_copy.default, positions, like=positions.float()), rtol=0, atol=0)


@pytest.mark.parametrize("tied", [False, True])
def test_an_embedding_is_looked_up_and_a_row_that_is_not_there_is_named(tied):
    table = PackedTensor(pack(torch.randn(100, 192), INT8), torch.float32) if tied else torch.randn(100, 192)
    torch.testing.assert_close(*in_table(aten.embedding.default, table, torch.tensor([[0], [63], [99]])))
    for missing in (100, -1):
        with pytest.raises(IndexError, match="outside the model's embedding"):
            in_table(aten.embedding.default, table, torch.tensor([5, missing]), like=torch.zeros(2, 192))


def test_a_table_that_the_step_computes_is_computed_for_a_batch_too(saved, monkeypatch):
    model = lowvram.load(saved("llama"), precision="int8")
    monkeypatch.setattr(torch.nn.Embedding, "forward", lambda self, ids: torch.embedding(self.weight * 2, ids))
    errors(model, prompt(2), steps=4)
    model.get_input_embeddings().weight.data.neg_()
    assert errors(model, prompt(2), steps=4)[-1] < 5e-3


@pytest.mark.parametrize("name", ["Qwen2", "Qwen3Moe"])
def test_products_of_one_input_share_a_job_and_a_router_stays_in_the_table(tmp_path, monkeypatch, name):
    sizes = tiny.SIZES | {"hidden_size": 128, "intermediate_size": 200, "num_key_value_heads": 1}
    experts = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 64} if "Moe" in name else {}
    config = getattr(transformers, f"{name}Config")(**sizes, **experts, tie_word_embeddings=True)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    usual, parts, by_torch = OnCpu._product, set(), set()
    monkeypatch.setattr(OnCpu, "_product", lambda *given: parts.add(len(given[3])) or usual(*given))
    monkeypatch.setattr(OnCpu, "by_torch", lambda _, node, f=OnCpu.by_torch: by_torch.add(node.operation) or f(node))
    assert errors(lowvram.load(tmp_path, precision="int8"), prompt(2))[-4] < 5e-4
    assert parts == {1, 3}
    assert not by_torch


@pytest.mark.parametrize("name", ["gpt2", "gpt-neox"])
def test_layer_norms_and_their_families_activations_stay_in_the_table(saved, monkeypatch, name):
    monkeypatch.delattr(Lowering, "by_torch")
    assert errors(lowvram.load(saved(name, aligned=name == "gpt2"), precision="int8"), prompt(2))[-4] < 5e-4


@pytest.mark.parametrize(
    ("name", "gate"), [("llama", "silu"), ("gemma2", "gelu"), ("phi3", "silu"), ("mixtral", "silu")]
)
@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_a_gate_is_applied_by_its_product(saved, monkeypatch, name, gate, precision):
    usual, gates = OnCpu._gated, []
    monkeypatch.setattr(OnCpu, "_gated", lambda *given, **how: gates.append(how["gate"]) or usual(*given, **how))
    found = errors(lowvram.load(saved(name, aligned=True), precision=precision), prompt(2), steps=9)
    assert (gates, found[4] < (5e-4 if precision == "int8" else 2e-2)) == ([gate, gate], True)


@pytest.mark.parametrize("name", ["llama", "qwen3-moe"])
@pytest.mark.parametrize("batch", [1, 3])
def test_the_size_of_the_team_changes_no_bit(saved, name, batch):
    """With more threads than cores, some come late to a table, or never take their share."""
    model, before, found = lowvram.load(saved(name, aligned=True), precision="int4"), torch.get_num_threads(), []
    try:
        for threads in (1, 2, 7):
            torch.set_num_threads(threads)
            with counted(), mock.patch("lowvram.cpu_kernels.threads._allowed", return_value=threads):
                found.append(torch.stack(model.generate(**prompt(batch), **settings(12)).logits))
    finally:
        torch.set_num_threads(before)
    assert all(torch.equal(found[0], other) for other in found[1:])
