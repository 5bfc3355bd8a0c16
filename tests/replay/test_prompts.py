"""Prompts and batches on one token's step, against the model's own code."""

import copy
from unittest import mock

import pytest
import torch
import transformers

import lowvram
from lowvram.cpu_kernels import rotation
from lowvram.generation import crowd, decoding
from lowvram.replay import learning, library, reading
from lowvram.replay.stretch import Stretch
from tests.support import tiny
from tests.support.checks import error, typical_error
from tests.support.replays import counted, eagerly, prompt, settings

STRETCHY = [name for name in tiny.ARCHITECTURES if name not in ("bert", "t5", "qwen3.5", "falcon", "deepseek-v3")]


@pytest.fixture
def passes(monkeypatch):
    """The tokens of each part of each pass over prompts."""
    seen, fill = [], reading.Reading.fill
    monkeypatch.setattr(
        reading.Reading, "fill", lambda *given: seen.append([one.shape.numel() for one in given[1]]) or fill(*given)
    )
    return seen


@pytest.mark.parametrize("name", STRETCHY)
@pytest.mark.parametrize(("batch", "kv_cache", "aligned"), [(1, "none", True), (3, "int8", False)])
def test_a_long_prompt_gives_the_logits_of_the_models_own_code(saved, passes, name, batch, kv_cache, aligned):
    folder = saved(name, aligned=aligned and name not in ("gemma4", "llava", "gpt-neox"))
    model, given = lowvram.load(folder, precision="int8", kv_cache=kv_cache), prompt(batch, 301)
    output = model.generate(**given, **settings(3))
    assert sum(map(sum, passes)) == batch * 301
    assert 1 < len(passes) <= 2 * batch
    expected = eagerly(model, given, output.sequences)
    assert max(map(error, output.logits, expected)) < (5e-4 if kv_cache == "none" else 1e-2)


def test_a_prompt_of_many_wide_rows_gives_the_logits_of_float_activations(tmp_path, monkeypatch, passes):
    """With VNNI they are rotated, also for a gate."""
    sizes = tiny.SIZES | {"hidden_size": 512, "intermediate_size": 704, "num_hidden_layers": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).save_pretrained(tmp_path)
    ids = prompt(1, 400)["input_ids"]
    found = lowvram.load(tmp_path, precision="int4").generate(ids, **settings(1)).logits[0]
    assert min(map(sum, passes)) >= rotation.LEAST_ROWS
    monkeypatch.setenv("LOWVRAM_KERNELS", "torch")
    assert error(found, lowvram.load(tmp_path, precision="int4")(ids).logits[:, -1]) < 0.04


def test_a_short_call_is_not_recorded_whatever_came_before(saved, passes):
    model = lowvram.load(saved("llama"), precision="int4")
    first = model.generate(**prompt(1), **settings(2)).logits
    assert not passes
    model.generate(**prompt(1), **settings(decoding.REPLAY_FROM_STEPS))
    assert all(map(torch.equal, first, model.generate(**prompt(1), **settings(2)).logits))
    assert passes == [[40]]


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_a_prompt_goes_on_from_a_cache(saved, passes, name):
    model, whole = lowvram.load(saved(name), precision="int8"), prompt(1, 90)
    first = model.generate(whole["input_ids"][:, :50], **settings(1))
    with counted():
        second = model.generate(**whole, **settings(3), past_key_values=copy.deepcopy(first.past_key_values))
    assert passes == [[40]]
    assert max(map(error, second.logits, eagerly(model, whole, second.sequences))) < 2e-3


def test_one_recording_serves_a_prompt_and_every_size_of_batch(saved, monkeypatch):
    model = lowvram.load(saved("mixtral"), precision="int4")
    monkeypatch.setattr(library, "learn", learn := mock.Mock(wraps=learning.learn))
    ids = prompt(5)["input_ids"].clamp_min(3)
    with counted() as rows:
        found = [model.generate(ids[:size], **settings(6)).logits[-1][0] for size in (1, 5, 2)]
    assert (learn.call_count, set(rows)) == (1, {1, 2, 5})
    assert max(error(one, found[0]) for one in found) < 2e-2


@pytest.mark.parametrize("threads", [1, 3])
def test_a_stretched_row_has_the_bits_that_it_has_alone(saved, threads):
    model, before = lowvram.load(saved("qwen3-moe", aligned=True), precision="int4"), torch.get_num_threads()
    together = [next(iter(model.lowvram_runtime.new_cache(model, 64).values())) for _ in range(7)]
    torch.set_num_threads(threads)
    try:
        crowd.read(model, [[*range(10 + row, 20 + 3 * row)] for row in range(7)], together)
        alone = [crowd.step(model, [50 + row], [cache]) for row, cache in enumerate(copy.deepcopy(together))]
        assert torch.equal(crowd.step(model, range(50, 57), together), torch.cat(alone))
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("name", ["llama", "gemma4", "gpt2", "gpt-oss"])
@torch.no_grad()
def test_prompts_of_other_lengths_share_a_pass(saved, passes, name):
    model, texts = lowvram.load(saved(name), precision="int8"), [prompt(1, n)["input_ids"] for n in (1, 70, 9)]
    caches = [next(iter(model.lowvram_runtime.new_cache(model, 128).values())) for _ in texts]
    model(texts[1][:, :30], past_key_values=caches[1])
    logits = crowd.read(
        model, [ids[0, cache.get_seq_length() :].tolist() for ids, cache in zip(texts, caches, strict=True)], caches
    )
    assert passes == [[1, 40, 9]]
    assert typical_error(logits, torch.cat([model(ids).logits[:, -1] for ids in texts])) < 5e-3


def test_only_the_last_token_goes_past_the_last_keys(saved, monkeypatch):
    model, sizes, make = lowvram.load(saved("llama"), precision="int8"), [], Stretch.__init__
    monkeypatch.setattr(Stretch, "__init__", lambda *given: sizes.append(given[2:4]) or make(*given))
    model.generate(**prompt(1, 400), **settings(1))
    (tokens, body), (last, tail) = sizes[-2:]
    assert (tokens, last, body.stop) == (200, 1, tail.start)
    assert len(tail) > len(body) / 5


def test_hooks_see_a_long_prompt(saved, passes):
    model, seen = lowvram.load(saved("llama"), precision="int8"), []
    model.model.norm.register_forward_hook(lambda _, given, __: seen.append(given[0].shape[1]))
    with pytest.warns(lowvram.LowVramWarning, match="it has hooks"):
        model.generate(**prompt(1, 300), **settings(1))
    assert (sum(seen), passes) == (300, [])


def test_a_step_that_cannot_be_stretched_is_recorded_for_its_own_shape(tmp_path, passes):
    config = transformers.LlamaConfig(**tiny.GROUPED, hidden_act="prelu")
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    model, given = lowvram.load(tmp_path, precision="int8"), prompt(2)
    with counted() as rows:
        output = model.generate(**given, **settings(4))
    assert (rows, passes) == ([2, 2, 2], [])
    assert max(map(error, output.logits, eagerly(model, given, output.sequences))) < 5e-4


@pytest.mark.parametrize("name", ["llama", "llama-tied"])
def test_a_token_that_the_model_lacks_is_an_error_that_leaves_no_trace(saved, passes, name):
    model, ids = lowvram.load(saved(name, aligned=True), precision="int8"), prompt(1, 256)["input_ids"]
    for place in (3, 255):
        with pytest.raises(IndexError):
            model.generate(ids.index_fill(1, torch.tensor(place), tiny.VOCAB), max_new_tokens=1)
    model.generate(ids, max_new_tokens=1)
    assert passes == [[256]]


@pytest.mark.parametrize("length", [40, 300])
def test_tokens_of_a_prefix_see_one_another(tmp_path, length):
    vision = transformers.SiglipVisionConfig(hidden_size=16, intermediate_size=16, num_attention_heads=2, image_size=16)
    text = transformers.GemmaConfig(**tiny.GROUPED)
    config = transformers.PaliGemmaConfig(vision_config=vision, text_config=text, projection_dim=120, hidden_size=120)
    transformers.PaliGemmaForConditionalGeneration(config).save_pretrained(tmp_path)
    model, given = lowvram.load(tmp_path, precision="int8"), prompt(1, length)
    given["token_type_ids"] = torch.zeros(1, length, dtype=torch.long)
    with counted():
        first = model.generate(**given, **settings(2)).logits[0]
    assert error(first, model(**given).logits[:, -1]) < 1e-3


def test_a_batch_runs_outside_inference_mode_after_one_inside(saved):
    model = lowvram.load(saved("llama"), precision="int8")
    with counted():
        with torch.inference_mode():
            inside = model.generate(**prompt(3), **settings(4)).sequences
        assert torch.equal(model.generate(**prompt(3), **settings(4)).sequences, inside)


def test_a_cache_that_was_cut_back_to_nothing_takes_a_prompt(saved, passes):
    model = lowvram.load(saved("llama"), precision="int8")
    first = model.generate(**prompt(1), **settings(1))
    first.past_key_values.crop(-40)
    with counted():
        again = model.generate(**prompt(1), **settings(2), past_key_values=first.past_key_values)
    assert passes == [[40]]
    assert error(again.logits[0], first.logits[0]) < 1e-3


def test_a_model_may_set_the_cache_aside_for_a_long_prompt(tmp_path):
    config = transformers.Phi3Config(**tiny.SIZES, original_max_position_embeddings=64, max_position_embeddings=512)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    model, given = lowvram.load(tmp_path, precision="int8"), prompt(1, 300)
    assert error(model.generate(**given, **settings(2)).logits[0], model(**given).logits[:, -1]) < 2e-3
