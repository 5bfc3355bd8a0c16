"""Replayed decoding steps against the model's own code."""

import copy
import gc
import warnings
import weakref

import pytest
import torch
import transformers

import lowvram
from lowvram import LowVramWarning
from lowvram.generation.cache import Layer
from lowvram.replay import elementwise, learning
from tests.support import tiny
from tests.support.checks import error
from tests.support.replays import counted, eagerly, errors, prompt, settings

STEPS = settings()


@pytest.fixture
def replays(monkeypatch):
    monkeypatch.setenv("LOWVRAM_DECODING", "replayed")  # else undoing a test's own setting would leave this one behind
    with counted() as seen:
        yield seen


@pytest.mark.parametrize("name", [name for name in tiny.ARCHITECTURES if name != "bert"])
@pytest.mark.parametrize(("batch", "kv_cache"), [(1, "none"), (2, "int8")])
def test_a_replay_gives_the_logits_of_the_models_own_code(saved, name, batch, kv_cache):
    found = errors(lowvram.load(saved(name), precision="int8", kv_cache=kv_cache), prompt(batch))
    assert found[-4] < (5e-4 if kv_cache == "none" else 5e-3)  # a near tie in a router may flip


def test_a_replayed_output_is_what_its_class_would_make():
    kind = transformers.modeling_outputs.CausalLMOutputWithPast
    first, logits = kind(logits=torch.ones(1), past_key_values="old"), torch.zeros(1)
    made, expected = learning._like(first, **dict(zip(first, (logits, "new"), strict=True))), kind(None, logits, "new")
    assert (type(made), made.to_tuple(), vars(made)) == (kind, expected.to_tuple(), vars(expected))
    assert first.past_key_values == first[1] == "old"


@pytest.mark.parametrize("name", ["gpt2", "gemma2", "mixtral", "gpt-oss", "qwen3.5", "t5"])
def test_an_unquantized_model_is_replayed(saved, name):
    assert errors(lowvram.load(saved(name), precision="none"), prompt(2), 9)[-1] < 5e-4


@pytest.mark.parametrize("precision", ["none", "int8"])
@pytest.mark.parametrize(("dtype", "bound"), [("float32", 5e-4), ("float16", 5e-3), ("bfloat16", 4e-2)])
@pytest.mark.parametrize(("name", "batch"), [("llama", 1), ("qwen2", 5)])
def test_each_type_of_float_is_replayed(saved, name, batch, precision, dtype, bound):
    assert (
        errors(lowvram.load(saved(name, aligned=True), precision=precision, dtype=dtype), prompt(batch), 9)[-1] < bound
    )


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_beams_are_replayed(saved, replays, monkeypatch, name):
    model, options = lowvram.load(saved(name), precision="int8"), {"max_new_tokens": 12, "num_beams": 3}
    tokens = model.generate(**prompt(2), **options)
    assert set(replays) == {6}
    monkeypatch.setenv("LOWVRAM_DECODING", "eager")
    assert torch.equal(tokens, model.generate(**prompt(2), **options))


def test_beams_leave_the_encoders_keys_where_they_are(saved, replays):
    model, seen = lowvram.load(saved("t5"), precision="none", dtype="float32"), set()
    cache = transformers.EncoderDecoderCache(transformers.DynamicCache(), transformers.DynamicCache())
    options = prompt(2) | {"max_new_tokens": 12, "num_beams": 3, "num_return_sequences": 3}

    def watch(ids, scores):
        seen.add(cache.cross_attention_cache.layers[0].keys)
        return scores

    tokens = model.generate(**options, past_key_values=cache, logits_processor=[watch])
    assert (set(replays), len(seen)) == ({6}, 1)
    assert torch.equal(tokens, tiny.build("t5").generate(**options))


def test_hooks_are_called_at_every_step_and_the_plan_says_why_it_is_slow(saved, replays):
    model, calls = lowvram.load(saved("llama"), precision="int8"), []
    hook = model.model.layers[1].register_forward_hook(lambda *_: calls.append(1))
    with pytest.warns(LowVramWarning, match="it has hooks"):
        model.generate(**prompt(1), **STEPS)
    assert (len(calls), replays) == (40, [])
    assert "it has hooks" in " ".join(model.lowvram_plan.advice)
    hook.remove()
    with pytest.warns(LowVramWarning, match="hidden states are asked for"):
        assert len(model.generate(**prompt(1), **STEPS, output_hidden_states=True).hidden_states[-1]) == 3
    model.generate(**prompt(1), **STEPS)
    assert len(replays) == 39


def test_widths_that_need_no_padding_and_a_reused_cache(tmp_path, replays):
    config = transformers.MistralConfig(
        **tiny.SIZES | {"hidden_size": 128, "intermediate_size": 192}, num_key_value_heads=2, sliding_window=20
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    model = lowvram.load(tmp_path, precision="int8")
    with torch.inference_mode():
        first = model.generate(**prompt(1), **STEPS)
    given = {"input_ids": torch.cat([first.sequences, prompt(1)["input_ids"]], 1)}
    second = model.generate(**given, **STEPS, past_key_values=copy.deepcopy(first.past_key_values))
    assert len(replays) == 78
    assert max(map(error, second.logits, eagerly(model, given, second.sequences))) < 2e-3


def test_a_cache_that_was_made_without_the_config_keeps_the_window(saved):
    model, given, cache = lowvram.load(saved("mistral"), precision="int8"), prompt(1), transformers.DynamicCache()
    usual = model.generate(**given, **STEPS)
    with torch.no_grad():
        model(given["input_ids"][:, :30], past_key_values=cache)
    with warnings.catch_warnings(action="ignore"):
        assert max(map(error, model.generate(**given, **STEPS, past_key_values=cache).logits, usual.logits)) < 2e-3


def test_a_branch_that_only_a_long_cache_takes_is_not_lost(tmp_path, replays):
    config = transformers.DogeConfig(**tiny.SIZES | {"hidden_size": 128}, keep_window_size=16)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    with pytest.warns(LowVramWarning, match="may change with its length"):
        lowvram.load(tmp_path, precision="int8").generate(**prompt(1), **STEPS)
    assert not replays


def test_a_change_to_the_model_between_calls_is_seen(saved):
    model = lowvram.load(saved("llama"), precision="int8")
    before = model.generate(**prompt(1), **STEPS).logits[-1]
    model.model.norm.weight = torch.nn.Parameter(2 * model.model.norm.weight)
    assert error(model.generate(**prompt(1), **STEPS).logits[-1], 2 * before) < 1e-5


@pytest.mark.parametrize(
    ("meddle", "reason", "rehearsed"),
    [
        (lambda x, steps: x * (1 + len(steps) / 1e6), "steps differ", 2),
        (lambda x, _: x if x.sum() > -1e9 else -x, "depends on the tokens", 1),
        (lambda x, _: x + 0 * torch.rand(()), "calls aten.rand", 1),
    ],
)
def test_a_step_that_cannot_be_replayed_stays_in_python_and_says_so(saved, replays, meddle, reason, rehearsed):
    model, steps = lowvram.load(saved("llama"), precision="int8"), []
    usual = model.model.norm.forward
    model.model.norm.forward = lambda x: steps.append(1) or meddle(usual(x), steps)
    with pytest.warns(LowVramWarning, match=reason):
        model.generate(**prompt(1), **STEPS)
    assert (len(steps), len(replays)) == (41 + rehearsed, 0)


def test_a_wrong_kernel_is_caught_by_the_check(saved, monkeypatch):
    monkeypatch.setitem(elementwise.LOOPS, torch.ops.aten.rsqrt.default, elementwise.LOOPS[torch.ops.aten.neg.default])
    model = lowvram.load(saved("llama"), precision="int8")
    with pytest.warns(LowVramWarning, match="other logits"):
        output = model.generate(**prompt(1), **STEPS)
    assert max(map(error, output.logits, eagerly(model, prompt(1), output.sequences))) < 1e-5


def test_one_chaotic_rehearsal_does_not_rule_replays_out(saved, replays, monkeypatch):
    usual, verdicts = learning._error, iter([0.4, 0.4])
    monkeypatch.setattr(learning, "_error", lambda *logits: next(verdicts, None) or usual(*logits))
    lowvram.load(saved("llama"), precision="int8").generate(**prompt(1), **STEPS)
    assert len(replays) == 39


def test_neither_the_cache_nor_the_weights_are_kept_alive(saved):
    model = lowvram.load(saved("llama"), precision="int8")
    model.generate(**prompt(1), **STEPS)
    gc.collect()
    gc.disable()
    try:
        cache = model.generate(**prompt(1), **STEPS).past_key_values
        floats = weakref.ref(cache.layers[0].stores[0].floats)
        del cache
        assert floats() is None
        cache, codes = model.generate(**prompt(1), **STEPS).past_key_values, weakref.ref(model.lm_head.weight.codes)
        del model
        assert codes() is None
        assert cache.get_seq_length() == 79
    finally:
        gc.enable()


@pytest.mark.parametrize("batch", [1, 2])
def test_a_step_that_fails_adds_nothing_to_the_cache(saved, batch):
    model, given = lowvram.load(saved("llama"), precision="int8"), prompt(batch)
    (cache,) = model.lowvram_runtime.new_cache(model, 100).values()

    def stray(ids, scores):
        return torch.nn.functional.pad(scores, (0, 1), value=1e9 if ids.shape[1] == 45 else -1e9)

    with counted(), pytest.raises(IndexError, match="outside the model's embedding"):
        model.generate(**given, max_new_tokens=30, eos_token_id=None, past_key_values=cache, logits_processor=[stray])
    assert {layer.get_seq_length() for layer in cache.layers} == {45}


@pytest.mark.parametrize("method", ["begin_token", "end_token"])
@pytest.mark.parametrize(("name", "kv_cache"), [("llama", "int8"), ("mistral", "none")])
def test_a_step_that_is_interrupted_between_two_layers_adds_to_neither(saved, monkeypatch, method, name, kv_cache):
    """The token is the one that completes a block of the int8 cache."""
    model, given = lowvram.load(saved(name), precision="int8", kv_cache=kv_cache), prompt(2, 60)
    (cache,), usual = model.lowvram_runtime.new_cache(model, 100).values(), getattr(Layer, method)

    def interrupted(layer):
        if layer is cache.layers[1] and cache.get_seq_length() == 64:
            monkeypatch.setattr(Layer, method, usual)
            raise KeyboardInterrupt
        return usual(layer)

    with counted():
        whole = model.generate(**given, **settings(8))
        monkeypatch.setattr(Layer, method, interrupted)
        with pytest.raises(KeyboardInterrupt):
            model.generate(**given, **settings(8), past_key_values=cache)
    assert {layer.get_seq_length() for layer in cache.layers} == {63}
    mask = torch.nn.functional.pad(given["attention_mask"], (0, 4), value=1)
    resumed = model.generate(whole.sequences[:, :64], attention_mask=mask, past_key_values=cache, **settings(1))
    assert error(resumed.logits[0], whole.logits[4]) < 5e-3
