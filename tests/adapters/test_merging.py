"""An adapter is merged into the float weights before they are quantized. PEFT's unmerged model is the reference."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import lowvram
from lowvram import LowVramError, LowVramWarning
from lowvram.loading import deferred
from tests.support import tiny
from tests.support.checks import error, packed_names, typical_error
from tests.support.files import add_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore:No tokenizer is at hand")

ALL, EXPERTS = {"target_modules": "all-linear"}, ["experts.gate_up_proj", "experts.down_proj"]
KINDS = {
    "plain": ("llama", ALL),
    "patterns": ("llama", ALL | {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"up_proj": 30}}),
    "dora": ("llama", ALL | {"use_dora": True}),
    "biases": ("qwen2", {"target_modules": ["q_proj", "v_proj"], "lora_bias": True, "bias": "all"}),
    "conv1d": ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
    "dora on conv1d": ("gpt2", {"target_modules": ["c_attn"], "fan_in_fan_out": True, "use_dora": True}),
    "embedding": ("llama", {"target_modules": ["embed_tokens"]}),
    "dora on an embedding": ("llama", {"target_modules": ["embed_tokens"], "use_dora": True}),
    "tied head": ("llama-tied", {"target_modules": ["lm_head"]}),
    "saved modules": ("llama-tied", ALL | {"modules_to_save": ["embed_tokens", "norm"]}),
    "tokens": ("llama-tied", {"target_modules": ["q_proj"], "trainable_token_indices": [178, 49, 3]}),
    "experts": ("mixtral", {"target_modules": ["q_proj"], "target_parameters": EXPERTS}),
    "transposed experts": ("gpt-oss", {"target_modules": [], "target_parameters": EXPERTS}),
    "encoder and decoder": ("t5", {"target_modules": ["q", "v"]}),
    "tower": ("llava", {"target_modules": ["q_proj", "patch_embedding"]}),
}


def base(saved, name):
    return type(tiny.build(name)).from_pretrained(saved(name), use_kernels=False)


def edit(adapter, **fields):
    file = adapter / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


@pytest.mark.parametrize("kind", KINDS)
def test_the_merged_model_is_pefts(saved, trained, kind, monkeypatch):
    monkeypatch.setattr(deferred, "BOX_ELEMENTS", 5000)
    name, settings = KINDS[kind]
    theirs, adapter = trained(base(saved, name), **settings)
    assert error(tiny.logits(tiny.build(name)), tiny.logits(theirs)) > 1e-3
    assert error(tiny.logits(lowvram.load(adapter, precision="none")), tiny.logits(theirs)) < 1e-5


def test_a_small_change_survives_int4_as_if_it_had_been_merged_in_float(saved, trained, tmp_path):
    theirs, adapter = trained(base(saved, "llama"), lora_alpha=1, **ALL)
    merged = theirs.merge_and_unload()
    change = merged.model.layers[0].mlp.up_proj.weight - tiny.build("llama").model.layers[0].mlp.up_proj.weight
    with_it, without = (lowvram.load(saved("llama"), adapter=one, precision="int4") for one in (adapter, None))
    assert typical_error(tiny.logits(with_it), tiny.logits(lowvram.quantize(merged, precision="int4"))) < 0.02
    with_it.save_pretrained(tmp_path / "out")
    assert torch.equal(tiny.logits(lowvram.load(tmp_path / "out")), tiny.logits(with_it))
    kept = torch.sub(*(model.model.layers[0].mlp.up_proj.weight.dequantize() for model in (with_it, without)))
    assert (kept * change).sum() / change.square().sum() > 0.8


def test_an_adapter_brings_its_vocabulary_and_its_tokenizer(saved, trained):
    grown = base(saved, "llama-tied")
    grown.resize_token_embeddings(210, mean_resizing=False)
    theirs, adapter = trained(grown, **ALL)
    add_tokenizer(adapter)
    model = lowvram.load(adapter)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert typical_error(tiny.logits(model), tiny.logits(theirs)) < 0.03
    assert 3 in model.generation_config.eos_token_id
    assert lowvram.plan(adapter).parameters == model.num_parameters()


def test_an_adapter_brings_its_classifier(saved, trained):
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(saved("llama"), num_labels=5)
    theirs, adapter = trained(classifier, task_type="SEQ_CLS", target_modules=["q_proj"])
    assert error(tiny.logits(lowvram.load(adapter, precision="none")), tiny.logits(theirs)) < 1e-5


@pytest.mark.filterwarnings("error::lowvram.LowVramWarning")
@pytest.mark.parametrize("family", ["bart", "roberta"])
def test_a_heads_tensors_are_not_taken_for_their_namesakes_in_the_layers(trained, tmp_path, family):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 64}
    more = {"decoder_layers": 1, "decoder_attention_heads": 2} if family == "bart" else {}
    config = transformers.AutoConfig.for_model(family, **sizes, **more)
    transformers.AutoModel.from_config(config).save_pretrained(tmp_path / "base")
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "base", num_labels=5)
    head, target = ("classification_head", "q_proj") if family == "bart" else ("classifier", "query")
    theirs, adapter = trained(classifier, task_type="SEQ_CLS", target_modules=[target], modules_to_save=[head])
    ids = torch.tensor([[0, 5, 6, 2]])
    assert error(lowvram.load(adapter, precision="none")(ids).logits, theirs(ids).logits) < 1e-5


def test_an_adapter_for_experts_by_their_checkpoints_names(saved, trained):
    """As transformers 4 had them, each a Linear of its own."""
    _, adapter = trained(base(saved, "mixtral"), target_modules=["q_proj"])
    a, b = torch.randn(4, 184), torch.randn(120, 4)
    path = "base_model.model.model.layers.1.block_sparse_moe.experts.2.w2"
    save_file({f"{path}.lora_A.weight": a, f"{path}.lora_B.weight": b}, adapter / "adapter_model.safetensors")
    ours, plain = (
        m.model.layers[1].mlp.experts.down_proj
        for m in (lowvram.load(adapter, precision="none"), tiny.build("mixtral"))
    )
    assert error((ours - plain).sum(0), 2 * b @ a) < 1e-5
    assert torch.equal(ours[3], plain[3])


def test_adapters_stack_and_a_towers_adapter_goes_with_the_tower(saved, trained, tmp_path):
    _, first = trained(base(saved, "llava"), target_modules=["q_proj"])
    theirs, second = trained(lowvram.load(first, precision="none"), tmp_path / "second", target_modules=["up_proj"])
    ids = torch.tensor([[5, 6, 7]])
    assert (
        error(lowvram.load(second, precision="none", text_only=True)(ids).logits, theirs(input_ids=ids).logits) < 1e-5
    )


def test_a_quantized_base_is_widened_for_the_adapter_or_the_merge_is_refused(saved, trained, tmp_path):
    lowvram.load(saved("llama"), precision="int4").save_pretrained(tmp_path / "int4")
    theirs, adapter = trained(lowvram.load(tmp_path / "int4"), target_modules=["up_proj"], lora_alpha=32)
    with pytest.warns(LowVramWarning, match="2 of the 15 .* second time, to int6"):
        model = lowvram.load(adapter)
    assert len(packed_names(model)) == 15
    assert typical_error(tiny.logits(model), tiny.logits(theirs)) < 0.03
    lowvram.load(saved("llama"), precision="int8").save_pretrained(tmp_path / "int8")
    with pytest.raises(LowVramError, match=r"would undo most of the adapter.*float model"):
        lowvram.load(tmp_path / "int8", adapter=adapter)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"peft_type": "IA3"}, "of the type 'IA3'.*PeftModel"),
        ({"init_lora_weights": "pissa"}, "began from pissa"),
        ({"layer_replication": [[0, 1]]}, "uses layer_replication"),
        ({"lora_alpha": "16"}, "lora_alpha must be a number"),
        ({"alpha_pattern": {"(?i)q_proj": 2}}, "alpha_pattern must map patterns"),
        ({"use_rslora": "false"}, "use_rslora must be true or false"),
        ({"base_model_name_or_path": "/no/such/base"}, "no folder /no/such/base.*adapter="),
        ({"base_model_name_or_path": None}, "no base model.*adapter="),
    ],
)
def test_what_cannot_be_merged_is_refused_by_name(saved, trained, fields, message):
    _, adapter = trained(base(saved, "llama"), **ALL)
    edit(adapter, **fields)
    with pytest.raises(LowVramError, match=message):
        lowvram.load(adapter)


def test_an_adapter_on_another_base_does_not_lend_the_model_its_name(saved, trained, folder):
    _, adapter = trained(base(saved, "llama"), **ALL)
    assert lowvram.load(adapter).name_or_path == str(adapter)
    with pytest.raises(LowVramError, match="with the adapter"):
        lowvram.load(lowvram.load(folder, adapter=adapter).name_or_path)


def test_a_config_that_windows_saved_gives_the_same_model(saved, trained):
    _, adapter = trained(base(saved, "llama"), **ALL)
    expected, file = tiny.logits(lowvram.load(adapter)), adapter / "adapter_config.json"
    text = file.read_text()
    for encoding in ("utf-8-sig", "utf-16"):
        file.write_text(text, encoding=encoding, newline="\r\n")
        assert torch.equal(tiny.logits(lowvram.load(adapter)), expected)


def test_an_adapter_is_never_applied_in_part(saved, trained):
    _, adapter = trained(base(saved, "llama"), **ALL)
    for other, message in (
        (saved("gpt2"), r"does not fit.*has no model\.layers"),
        (saved("deepseek-v3"), "does not fit"),
    ):
        with pytest.raises(LowVramError, match=message):
            lowvram.load(other, adapter=adapter)
    with pytest.raises(LowVramError, match="not a PEFT adapter"):
        lowvram.load(saved("llama"), adapter=saved("llama"))
    tensors = {key: tensor.clone() for key, tensor in load_file(adapter / "adapter_model.safetensors").items()}
    tensors.pop(min(tensors))
    save_file(tensors, adapter / "adapter_model.safetensors")
    with pytest.raises(LowVramError, match="are not a pair"):
        lowvram.load(adapter)
    edit(adapter, base_model_name_or_path=str(adapter))
    with pytest.raises(LowVramError, match="no base model"):
        lowvram.load(adapter)
