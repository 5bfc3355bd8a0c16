import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import lowvram
from lowvram import LowVramError, LowVramWarning
from lowvram.weights import operations
from lowvram.weights.formats import INT8
from lowvram.weights.packed import pack
from lowvram.weights.tensor import PackedTensor
from tests.support.checks import error, packed_names


def weight(*shape):
    return nn.Parameter(PackedTensor(pack(torch.randn(shape), INT8), torch.float32), requires_grad=False)


READS = {
    "linear": lambda w, x: F.linear(x, w, torch.ones(100)),
    "linear by keyword": lambda w, x: F.linear(x, weight=w),
    "strided linear": lambda w, x: F.linear(x.transpose(0, 1), weight=w),
    "one vector": lambda w, x: F.linear(x[0, 0], w),
    "times the transpose": lambda w, x: x @ w.T,
    "strided 4-D": lambda w, x: x.expand(2, -1, -1, -1).transpose(1, 2) @ w.t(),
    "from the left": lambda w, x: w @ x.mT,
    "matrix by vector": lambda w, x: w @ x[0, 0],
    "untransposed": lambda w, x: torch.ones(2, 100) @ w,
    "addmm": lambda w, x: torch.addmm(torch.ones(5, 100), x[0], w.T),
    "chunks": lambda w, x: torch.cat([F.linear(x, part) for part in w.chunk(3)], -1),
    "slice": lambda w, x: F.linear(x, w[10:90]),
    "embedding": lambda w, x: F.embedding(torch.tensor([[99, 0]]), w),
    "rows": lambda w, x: w[torch.tensor([3, -1])] + w[7],
    "like": lambda w, x: torch.ones_like(w) + w.new_ones(72),
    "float64": lambda w, x: F.linear(x.double(), w.double()),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("name", READS)
def test_common_uses_need_no_float_copy(name, mode):
    w, x = weight(100, 72), torch.randn(3, 5, 72)
    expected = READS[name](w.dequantize(), x)
    with mode():
        assert error(READS[name](w, x), expected) < 1e-4
    assert not operations.dequantized


def test_a_stack_serves_bmm_and_single_experts():
    w, x = weight(3, 100, 72), torch.randn(3, 5, 72)
    assert error(torch.bmm(x, w.mT), x @ w.dequantize().mT) < 1e-4
    assert error(F.linear(x, w[torch.tensor(2)]), F.linear(x, w.dequantize()[2])) < 1e-4
    assert not operations.dequantized


def test_any_other_use_is_right_counted_and_announced():
    w = weight(100, 72)
    with pytest.warns(LowVramWarning, match="float copy"):
        assert torch.equal(w * 2, w.dequantize() * 2)
    assert operations.dequantized == {"aten.mul.Tensor": 1}


WRITES = {
    "data": lambda w: setattr(w, "data", torch.zeros(100, 72)),
    "columns": lambda w: w.__setitem__((slice(None), slice(32)), 0),
    "element of data": lambda w: w.data.__setitem__((3, 1), 1.0),
    "add": lambda w: w.data.add_(1),
    "init": lambda w: nn.init.normal_(w),
    "zero a row": lambda w: w[3].zero_(),
    "element of a row": lambda w: w[3].__setitem__(0, 1.0),
    "copy into a slice": lambda w: w[10:20].copy_(torch.zeros(10, 72)),
    "flat view": lambda w: w.view(-1)[:5].mul_(2),
    "column": lambda w: w[:, 0].data.fill_(0),
    "out": lambda w: torch.add(torch.ones(100, 72), 1, out=w),
    "foreach": lambda w: torch._foreach_mul_([w], 2),
    "NaN": lambda w: w.copy_(torch.full((100, 72), torch.nan)),
}


@pytest.mark.filterwarnings("ignore::lowvram.LowVramWarning")
@pytest.mark.parametrize("name", WRITES)
def test_a_write_that_would_be_lost_is_refused(name):
    w = weight(100, 72)
    before = w.dequantize()
    with pytest.raises(LowVramError):
        WRITES[name](w)
    assert torch.equal(w.dequantize(), before)


@pytest.mark.parametrize(
    "write", [lambda w: w.data.mul_(2), lambda w: w.copy_(torch.ones(100, 72)), lambda w: w.__setitem__(3, 1.0)]
)
@pytest.mark.parametrize("written", [0, 1])
def test_a_cast_takes_no_memory_yet_a_write_reaches_only_its_own_side(write, written):
    pair = (w := weight(100, 72)), w.double()
    assert pair[0].data_ptr() == pair[1].data_ptr()
    before = [one.dequantize() for one in pair]
    write(pair[written])
    assert [torch.equal(one.dequantize(), old) for one, old in zip(pair, before, strict=True)] == [written, not written]


@pytest.mark.parametrize("written", [0, 1])
def test_views_stay_with_their_own_side_of_a_cast(written):
    pair = (w := weight(2, 100, 72)), w.double()
    views, before = [one[1] for one in pair], w.dequantize()[1]
    pair[written].mul_(2)
    views[written].mul_(2)
    for side in range(2):
        for found in (views[side], pair[side][1]):
            assert torch.equal(found.dequantize().float(), before * (4 if side == written else 1))
    first, second = copy.deepcopy([w, w.double()])
    first.mul_(2)
    assert torch.equal(second.dequantize().float(), w.dequantize())


def test_a_cast_that_was_traced_does_not_stop_later_writes():
    w = weight(100, 72)
    torch.compile(lambda x: F.linear(x, w.to(torch.bfloat16)), backend="aot_eager")(torch.ones(1, 72).bfloat16())
    before = w.dequantize()
    assert torch.equal(w.mul_(2).dequantize(), 2 * before)


def layer():
    return lowvram.quantize(nn.Sequential(nn.Linear(72, 100)), precision="int8")


def test_load_state_dict_takes_packed_and_float_weights():
    first, second, plain, x = layer(), layer(), nn.Sequential(nn.Linear(72, 100)), torch.randn(2, 72)
    second.load_state_dict(first.state_dict())
    assert torch.equal(second(x), first(x))
    second.load_state_dict(plain.state_dict())
    assert error(second(x), plain(x)) < 0.01
    assert packed_names(second) == {"0.weight"}


def _through_torch_save(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), _through_torch_save])
def test_a_copy_is_packed_equal_and_independent(duplicate):
    model, x = layer(), torch.randn(2, 72)
    twin, expected = duplicate(model), model(x)
    model[0].weight.copy_(torch.zeros(100, 72))
    assert packed_names(twin) == {"0.weight"}
    assert torch.equal(twin(x), expected)


def test_share_memory_shares_the_packed_tensors():
    model, x = lowvram.quantize(nn.Linear(512, 512), precision="int8"), torch.randn(2, 512)
    expected = model(x)
    assert model.share_memory().weight.packed.codes.is_shared()
    assert torch.equal(model(x), expected)


def test_assigning_a_cast_of_itself_to_data_works():
    w = weight(100, 72)
    before = w.dequantize()
    w.data = w.data.to(torch.bfloat16)
    assert torch.equal(w.dequantize(), before.bfloat16())


@pytest.mark.parametrize(("kernels", "bound"), [("torch", 1e-5), ("cpu", 5e-3)])  # which may multiply in bfloat16
def test_gradients_reach_the_input_and_the_bias(kernels, bound, monkeypatch):
    monkeypatch.setenv("LOWVRAM_KERNELS", kernels)
    w, x, bias = weight(100, 72), torch.randn(3, 5, 72, requires_grad=True), torch.randn(100, requires_grad=True)
    got, expected = (
        torch.autograd.grad(F.linear(x, one, bias).square().sum(), [x, bias]) for one in (w, w.dequantize())
    )
    assert max(map(error, got, expected)) < bound
    assert not operations.dequantized


def test_tracing_records_the_matmul():
    model, x = layer(), torch.randn(2, 72)
    with torch.no_grad():
        graph = make_fx(model)(torch.zeros(2, 72))
        assert torch.equal(graph(x), model(x))
        assert error(torch.compile(model, backend="aot_eager", fullgraph=True)(x), model(x)) < 1e-6


@pytest.mark.parametrize(
    "x", [torch.ones(2, 64), torch.ones(2, 72, dtype=torch.int64), torch.ones(2, 72, device="meta")]
)
def test_an_unsuitable_input_never_reaches_a_kernel(x):
    with torch.no_grad(), pytest.raises(LowVramError):
        F.linear(x, weight(100, 72))


@pytest.mark.parametrize("training", [False, True])
def test_torchs_own_attention_layers_work(training):
    model = nn.Transformer(120, 4, 1, 1, 184, dropout=0, batch_first=True).train(training)
    source, target = torch.randn(2, 7, 120), torch.randn(2, 5, 120)
    with torch.set_grad_enabled(training):
        expected = model(source, target)
        assert error(lowvram.quantize(model, precision="int8")(source, target), expected) < 0.02
    assert {
        "decoder.layers.0.multihead_attn.in_proj_weight",
        "encoder.layers.0.self_attn.out_proj.weight",
    } <= packed_names(model)
    assert not operations.dequantized
