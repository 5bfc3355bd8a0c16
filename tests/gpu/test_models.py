from dataclasses import replace

import pytest
import torch

import lowvram
from lowvram.weights import operations
from lowvram.weights.backends import backend
from tests.support import replays, tiny
from tests.support.checks import packed_names, typical_error

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", tiny.ARCHITECTURES)
def test_each_architecture_runs_on_the_card(saved, name):
    model = lowvram.load(saved(name), precision="int8")
    assert (model.device.type, backend(model.device).name) == ("cuda", "triton")
    assert typical_error(tiny.logits(model), tiny.logits(tiny.build(name))) < 0.04
    assert not model.can_generate() or tiny.generate(model).shape[1] in (5, 15)
    assert not operations.dequantized


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("name", ["llama-tied", "gpt-oss"])
def test_int4_agrees_with_plain_torch(saved, name, dtype, monkeypatch):
    model = lowvram.load(saved(name), precision="int4", dtype=dtype)
    tuned = tiny.logits(model)
    monkeypatch.setenv("LOWVRAM_KERNELS", "torch")
    assert typical_error(tuned, tiny.logits(model)) < {"float16": 2e-2, "bfloat16": 3e-2, "float32": 2e-2}[dtype]


def test_a_model_moves_between_the_card_and_ram(saved):
    model = lowvram.quantize(tiny.build("mixtral"), precision="int8", dtype="float32")
    expected, packed = tiny.logits(model), packed_names(model)
    assert typical_error(tiny.logits(model.cpu()), expected) < 1e-3
    assert torch.equal(tiny.logits(model.cuda()), expected)
    assert packed_names(model) == packed


def test_deleting_a_model_returns_the_cards_memory(saved):
    before = torch.cuda.memory_allocated()
    model = lowvram.load(saved("llama"), precision="int4")
    assert torch.cuda.memory_allocated() > before
    del model
    assert torch.cuda.memory_allocated() <= before


@pytest.mark.parametrize("name", ["llama", "gemma2", "gemma4", "gpt-oss", "deepseek-v3", "t5"])
@pytest.mark.parametrize("kv_cache", ["none", "int8"])
def test_our_attention_in_chunks_gives_transformers_own_logits(saved, name, kv_cache):
    plan = lowvram.plan(saved(name), precision="none", dtype="float32", kv_cache=kv_cache, batch=2)
    model, theirs = lowvram.load(saved(name), plan=replace(plan, chunk=128)), tiny.build(name).cuda()
    theirs.set_attn_implementation("eager")
    ids = torch.randint(3, 200, (2, 200), device="cuda")
    given = {"input_ids": ids, "attention_mask": (torch.arange(200) >= torch.tensor([[30], [0]])).long().cuda()}
    steps = {"max_new_tokens": 2, "min_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    ours, expected = (torch.stack(one.generate(**given, **steps).logits) for one in (model, theirs))
    assert typical_error(ours, expected) < (1e-4 if kv_cache == "none" else 0.02)


@pytest.mark.parametrize("name", [name for name in tiny.ARCHITECTURES if name != "bert"])
@pytest.mark.parametrize(("batch", "kv_cache"), [(1, "none"), (3, "int8")])
def test_a_cuda_graph_gives_the_logits_of_the_models_own_code(saved, name, batch, kv_cache):
    model = lowvram.load(saved(name), precision="int8", dtype="float32", kv_cache=kv_cache)
    assert replays.errors(model, replays.prompt(batch, device="cuda"))[-4] < 5e-3


@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3", "gemma2", "phi3", "qwen3-moe"])
@pytest.mark.parametrize("precision", ["none", "int4"])
@pytest.mark.parametrize("batch", [1, 12])
def test_a_fused_step_gives_the_logits_of_plain_torch(saved, name, precision, batch):
    model = lowvram.load(saved(name, aligned=True), precision=precision)
    assert replays.errors(model, replays.prompt(batch, device="cuda"), LOWVRAM_KERNELS="torch")[20] < 3e-2


def test_drafts_are_checked_on_the_card(saved):
    model, given = lowvram.load(saved("llama", aligned=True), precision="int8"), replays.prompt(1, device="cuda")
    text = given["input_ids"][0].tolist()
    with replays.counted("drafted") as passes:
        output = model.generate(
            **given, **replays.settings(), prefix_allowed_tokens_fn=lambda _, ids: [text[len(ids) % 40]]
        )
    assert len(passes) < 20
    assert typical_error(torch.cat(output.logits), torch.cat(replays.eagerly(model, given, output.sequences))) < 3e-2
