"""What is saved comes back the same, and is planned for the machine that loads it."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import lowvram
from lowvram import LowVramError, LowVramWarning
from tests.support import tiny
from tests.support.checks import error, packed_names, python, typical_error
from tests.support.files import END_OF_TURN, add_tokenizer

VERSION_1 = Path(__file__).parent / "version-1"


def ties(model):
    return sorted(weight.names for weight in lowvram.planning.tensors.list_weights(model))


@pytest.mark.parametrize("name", tiny.ARCHITECTURES)
def test_a_reload_gives_the_same_bits(saved, name, tmp_path, monkeypatch):
    monkeypatch.setattr("lowvram.saved.reading.PIECE", 4096)
    model = lowvram.load(saved(name), precision="mixed")
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    again = lowvram.load(tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert type(again) is type(model)
    assert torch.equal(tiny.logits(again), tiny.logits(model))
    assert (again.lowvram_plan.precision, again.lowvram_plan.formats) == ("mixed", model.lowvram_plan.formats)
    assert all(torch.equal(again.get_buffer(key), buffer) for key, buffer in model.named_buffers())
    assert (ties(again), again.get_memory_footprint()) == (ties(model), model.get_memory_footprint())


@pytest.mark.parametrize("name", ["gemma3", "t5"])
def test_a_reload_in_sixteen_bits_gives_the_same_bits(saved, name, tmp_path):
    model = lowvram.load(saved(name), dtype="bfloat16")
    model.save_pretrained(tmp_path)
    assert torch.equal(tiny.logits(lowvram.load(tmp_path, dtype="bfloat16")), tiny.logits(model))


def test_a_classifier_keeps_its_new_head(saved, tmp_path):
    with pytest.warns(LowVramWarning, match="random values"):
        model = lowvram.load(saved("bert"), model_class=transformers.AutoModelForSequenceClassification)
    model.save_pretrained(tmp_path)
    assert torch.equal(tiny.logits(lowvram.load(tmp_path)), tiny.logits(model))


def test_a_model_without_a_head_or_without_its_towers_comes_back_so(saved, tmp_path):
    lowvram.load(saved("llama"), model_class=transformers.AutoModel).save_pretrained(tmp_path / "bare")
    assert type(lowvram.load(tmp_path / "bare")) is transformers.LlamaModel
    model, ids = lowvram.load(saved("llava"), text_only=True), torch.tensor([[5, 6, 7]])
    model.save_pretrained(tmp_path / "text")
    assert torch.equal(lowvram.load(tmp_path / "text")(ids).logits, model(ids).logits)


def test_a_save_takes_another_head(out):
    with pytest.warns(LowVramWarning, match=r"no score\.weight"):
        model = lowvram.load(out, model_class=transformers.AutoModelForSequenceClassification)
    assert tiny.logits(model).shape == (2, 2)
    assert set(model.lowvram_plan.formats.values()) == {"int4"}


@pytest.mark.hub
def test_flan_t5_keeps_the_head_that_its_config_calls_tied(tmp_path):
    model = lowvram.load("google/flan-t5-small", precision="int8", calibration=False)
    model.save_pretrained(tmp_path)
    assert torch.equal(tiny.logits(lowvram.load(tmp_path)), tiny.logits(model))


def test_the_first_format_still_opens(monkeypatch):
    """This folder is never written again. It holds every format, a stack of experts, a tie and two shards."""
    monkeypatch.setenv("LOWVRAM_KERNELS", "torch")
    model, expected = lowvram.load(VERSION_1), json.loads((VERSION_1.parent / "version-1-logits.json").read_text())
    assert set(model.lowvram_plan.formats.values()) == {"int4", "int5", "int6", "int8", "mxfp4"}
    assert error(model(torch.tensor([expected["tokens"]])).logits[0, -1], torch.tensor(expected["logits"])) < 1e-4


def test_the_source_is_not_needed_for_the_tokenizer_or_the_stops(folder, tmp_path):
    tokenizer = add_tokenizer(folder)
    lowvram.load(folder).save_pretrained(tmp_path / "out")
    shutil.rmtree(folder)
    again = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert (again.get_vocab(), again.chat_template) == (tokenizer.get_vocab(), tokenizer.chat_template)
    assert END_OF_TURN in lowvram.load(tmp_path / "out").generation_config.eos_token_id


def test_a_tokenizer_that_the_user_saved_first_is_kept(folder, tmp_path):
    tokenizer, model = add_tokenizer(folder), lowvram.load(folder)
    tokenizer.add_tokens(["mine"])
    tokenizer.save_pretrained(tmp_path / "out")
    with pytest.warns(LowVramWarning, match="tokenizer of its own"):
        model.save_pretrained(tmp_path / "out")
    assert "mine" in transformers.AutoTokenizer.from_pretrained(tmp_path / "out").get_vocab()


def test_a_model_quantized_in_memory_and_its_copy_can_be_saved(tmp_path):
    model = lowvram.quantize(tiny.build("gpt2"))
    copy.deepcopy(model).save_pretrained(tmp_path)
    assert torch.equal(tiny.logits(lowvram.load(tmp_path)), tiny.logits(model))


def test_floats_are_saved_as_narrow_as_their_source(tmp_path):
    tiny.build("llama").bfloat16().save_pretrained(tmp_path / "source")
    model = lowvram.load(tmp_path / "source")
    model.save_pretrained(tmp_path / "out")
    (file,) = (tmp_path / "out").glob("*.safetensors")
    assert (model.dtype, load_file(file)["model.embed_tokens.weight"].dtype) == (torch.float32, torch.bfloat16)
    assert torch.equal(tiny.logits(lowvram.load(tmp_path / "out")), tiny.logits(model))


def test_it_is_planned_afresh_and_keeps_its_formats(model, out):
    for recipe in ("balanced", "quality"):
        plan = lowvram.plan(out, "RTX 4090", recipe=recipe)
        assert (plan.devices[0].device, plan.dtype, plan.precision) == ("cuda:0", "bfloat16", "int4")
        assert plan.formats == model.lowvram_plan.formats
        assert not plan.warnings


@pytest.mark.parametrize("name", ["gpt2", "gpt-oss"])
def test_another_precision_is_obeyed_and_a_second_rounding_is_not_silent(saved, name, tmp_path):
    model = lowvram.load(saved(name), precision="int8")
    model.save_pretrained(tmp_path)
    with pytest.warns(LowVramWarning, match="quantized a second time, to int4"):
        narrow = lowvram.load(tmp_path, precision="int4")
    assert 0.01 < typical_error(tiny.logits(narrow), tiny.logits(model)) < 0.3
    floats = lowvram.load(tmp_path, precision="none")
    assert not packed_names(floats)
    assert all(torch.equal(floats.get_parameter(key), w) for key, w in model.dequantize().named_parameters())


def test_a_model_in_float_is_saved_by_transformers(model, tmp_path):
    model.dequantize().save_pretrained(tmp_path)
    assert error(tiny.logits(type(model).from_pretrained(tmp_path)), tiny.logits(model)) < 1e-5


FROM_PRETRAINED = """
import sys, torch, transformers
def fails(kind):
    try:
        kind.from_pretrained(sys.argv[1])
    except OSError:
        return True
assert fails(transformers.AutoModelForCausalLM) and fails(transformers.LlamaForCausalLM)
import lowvram
lowvram.register()
lowvram.register()
ids = torch.tensor([[5, 6, 7]])
expected = lowvram.load(sys.argv[1])(ids).logits
for kind in (transformers.AutoModelForCausalLM, transformers.LlamaForCausalLM):
    assert torch.equal(kind.from_pretrained(sys.argv[1], device_map="auto", dtype="auto")(ids).logits, expected)
    assert not hasattr(kind.from_pretrained(sys.argv[2]), "lowvram_plan")
assert transformers.LlamaForCausalLM.from_pretrained(sys.argv[1], force_download=False, token=None).lowvram_plan
try:
    transformers.LlamaForCausalLM.from_pretrained(sys.argv[1], pad_token_id=0)
    sys.exit("an option was dropped")
except lowvram.LowVramError as error:
    assert "pad_token_id" in str(error)
"""


def test_transformers_fails_on_a_save_until_lowvram_is_registered(out, saved):
    assert python("-c", FROM_PRETRAINED, out, saved("llama"), LOWVRAM_KERNELS="torch").returncode == 0


def test_a_model_that_its_config_no_longer_describes_is_refused(model, tmp_path):
    model.lm_head = torch.nn.Linear(120, 7)
    with pytest.raises(LowVramError, match=r"does not describe lm_head"):
        model.save_pretrained(tmp_path / "out")
    assert not list(tmp_path.iterdir())
