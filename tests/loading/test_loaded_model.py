"""What users do to a model once they have it."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

import lowvram
from lowvram import LowVramError
from lowvram.loading import streaming
from lowvram.weights.packed import Packed
from tests.support import tiny
from tests.support.checks import packed_names, typical_error
from tests.support.files import add_tokenizer


@pytest.fixture
def model(saved):
    return lowvram.load(saved("llama-tied"), precision="int8")


def packed_bits(model):
    return [part.clone() for name in sorted(packed_names(model)) for part in model.get_parameter(name).packed.tensors]


@pytest.mark.parametrize(
    "move",
    [lambda m: m.half(), lambda m: m.to(torch.bfloat16), lambda m: m.to("cpu"), lambda m: m.double(), copy.deepcopy],
)
def test_moves_work_and_damage_nothing(model, move):
    expected, bits, frequencies = tiny.logits(model), packed_bits(model), model.model.rotary_emb.inv_freq.clone()
    model = move(model)
    assert typical_error(tiny.logits(model), expected) < 0.02
    assert all(torch.equal(*pair) for pair in zip(packed_bits(model), bits, strict=True))
    assert torch.equal(model.model.rotary_emb.inv_freq.float(), frequencies)
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_rotary_frequencies_are_exact_in_a_16_bit_model(saved):
    exact = tiny.build("llama").model.rotary_emb.inv_freq
    for model in (
        lowvram.load(saved("llama"), dtype="bfloat16"),
        lowvram.quantize(tiny.build("llama"), dtype="bfloat16"),
    ):
        assert model.dtype == torch.bfloat16
        assert torch.equal(model.model.rotary_emb.inv_freq, exact)


def test_t5_keeps_wo_in_float32_under_float16(saved):
    model = lowvram.load(saved("t5"), precision="int8", dtype="float16")
    layer = model.encoder.block[0].layer[1].DenseReluDense
    assert (layer.wi.weight.dtype, layer.wo.weight.dtype) == (torch.float16, torch.float32)
    assert typical_error(tiny.logits(model), tiny.logits(tiny.build("t5"))) < 0.03


def test_pipeline_works_with_a_device(folder):
    tokenizer, model = add_tokenizer(folder), lowvram.load(folder, precision="int4")
    expected = model.generate(torch.tensor([[20, 21]]), max_new_tokens=3, do_sample=False)[0]
    pipe = transformers.pipeline("text-generation", model=model, tokenizer=tokenizer, device="cpu")
    assert (
        pipe("w20 w21", max_new_tokens=3, do_sample=False, return_tensors=True)[0]["generated_token_ids"]
        == expected.tolist()
    )


def test_the_memory_footprint_is_the_true_size(model):
    plain = [t for name, t in [*model.named_parameters(), *model.named_buffers()] if name not in packed_names(model)]
    size = model.get_memory_footprint()
    assert type(size) is int
    assert size == sum(tensor.nbytes for tensor in plain + packed_bits(model))
    assert model.num_parameters() == tiny.build("llama-tied").num_parameters()


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_a_row_is_the_same_beside_any_other(saved, name):
    model = lowvram.load(saved(name), precision="int4")
    rows = torch.randn(3, 6, 120)
    with torch.no_grad():
        first = model(inputs_embeds=rows).logits[0]
        rows[1:] *= 1000
        assert torch.equal(model(inputs_embeds=rows).logits[0], first)


@pytest.mark.parametrize("name", ["llama-tied", "mixtral"])
def test_deleting_a_model_frees_it_without_the_collector(saved, name):
    gc.disable()
    try:
        model = lowvram.load(saved(name), precision="int4")
        tiny.generate(model)
        held = [weakref.ref(model.get_parameter(name).codes) for name in packed_names(model)]
        del model
        assert not [reference for reference in held if reference() is not None]
    finally:
        gc.enable()


def test_quantize_frees_each_float_tensor_as_it_goes(monkeypatch):
    model, alive = tiny.build("llama"), []
    floats = [weakref.ref(weight) for weight in model.parameters()]
    monkeypatch.setattr(streaming, "release_freed_memory", lambda: alive.append(sum(f() is not None for f in floats)))
    lowvram.quantize(model)
    assert list(dict.fromkeys(alive)) == list(reversed(range(len(floats))))


def test_quantize_refuses_before_it_changes_anything(model):
    broken = tiny.build("llama")
    broken.lm_head.weight.data[0, 0] = torch.nan
    with pytest.raises(LowVramError, match=r"lm_head\.weight"):
        lowvram.quantize(broken)
    assert not packed_names(broken)
    for unsuitable, message in (
        (model, "already quantized"),
        (tiny.build("llama").to("meta"), "meta"),
        ("gpt2", "load"),
    ):
        with pytest.raises(LowVramError, match=message):
            lowvram.quantize(unsuitable)


def interrupt(monkeypatch, owner, name, call):
    real, calls = getattr(owner, name), iter(range(10**6))

    def interrupted(*args, **kwargs):
        if next(calls) == call:
            raise KeyboardInterrupt
        return real(*args, **kwargs)

    monkeypatch.setattr(owner, name, interrupted)


@pytest.mark.parametrize(
    ("owner", "name", "call"), [(Packed, "write", 5), *((torch.nn.Linear, "__init__", n) for n in (3, 20))]
)
def test_ctrl_c_in_mid_load_leaves_the_process_usable(saved, monkeypatch, owner, name, call):
    def load():
        return tiny.logits(lowvram.load(saved("llama"), precision="int4", dtype="bfloat16"))

    expected = load()
    interrupt(monkeypatch, owner, name, call)
    with pytest.raises(KeyboardInterrupt):
        load()
    fresh = torch.nn.Linear(2, 2).weight
    assert (fresh.dtype, fresh.device.type, torch.is_grad_enabled()) == (torch.float32, "cpu", True)
    with ThreadPoolExecutor() as pool:  # another thread would wait for ever on a lock that was left taken
        assert torch.equal(pool.submit(load).result(timeout=60), expected)


def test_an_interrupted_quantize_can_be_finished(monkeypatch):
    model, expected = tiny.build("llama"), tiny.logits(lowvram.quantize(tiny.build("llama")))
    interrupt(monkeypatch, Packed, "write", 5)
    with pytest.raises(KeyboardInterrupt):
        lowvram.quantize(model)
    assert torch.equal(tiny.logits(lowvram.quantize(model)), expected)


def test_loads_in_several_threads_do_not_disturb_each_other(saved):
    jobs = [(saved(name), dtype) for name in ("llama-tied", "mixtral") for dtype in ("float32", "bfloat16")]

    def load(job):
        return lowvram.load(job[0], dtype=job[1])

    with ThreadPoolExecutor(4) as pool:
        models = list(pool.map(load, jobs))
    assert all(torch.equal(tiny.logits(model), tiny.logits(load(job))) for model, job in zip(models, jobs, strict=True))


def test_a_model_loaded_in_inference_mode_works_outside_it(saved):
    with torch.inference_mode():
        model = lowvram.load(saved("gpt2"))
    assert model(**tiny.inputs(model)).logits.requires_grad
