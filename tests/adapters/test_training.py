"""QLoRA, and changing the vocabulary."""

import pytest
import torch
import transformers
from safetensors.torch import save_file

import lowvram
from lowvram import LowVramError
from lowvram.weights import operations, pages
from tests.support import tiny
from tests.support.checks import error, packed_names, typical_error

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore:No tokenizer is at hand")


def adapted(model, **settings):
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(**{"target_modules": "all-linear"} | settings))


def train(model, steps=5):
    ids, losses = tiny.inputs(model)["input_ids"], []
    optimizer = torch.optim.AdamW([weight for weight in model.train().parameters() if weight.requires_grad], 3e-3)
    for _ in range(steps):
        (loss := model(input_ids=ids, labels=ids).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    model.eval()
    return losses


@pytest.mark.parametrize(("name", "dtype"), [("llama", "auto"), ("llama-tied", "bfloat16"), ("gpt2", "auto")])
def test_lora_learns_as_it_does_in_float(saved, name, dtype):
    model = peft.prepare_model_for_kbit_training(lowvram.load(saved(name), precision="int4", dtype=dtype))
    assert model.is_gradient_checkpointing
    assert {weight.dtype for weight in model.parameters()} == {torch.float32}
    ours, theirs = train(adapted(model)), train(adapted(tiny.build(name)))
    assert ours[0] - ours[-1] == pytest.approx(theirs[0] - theirs[-1], rel=0.2)
    assert ours[-1] < ours[0] - 0.2
    assert not operations.dequantized


def test_gradient_checkpointing_changes_no_gradient(saved):
    def losses(checkpoints):
        model = lowvram.load(saved("mixtral"), precision="int8")
        return train(adapted(peft.prepare_model_for_kbit_training(model, checkpoints), target_modules=["q_proj"]), 3)

    assert losses(True) == pytest.approx(losses(False), rel=1e-5)


def test_new_tokens_and_saved_modules_are_trained_and_come_back(saved, tmp_path):
    model = lowvram.load(saved("llama-tied"), precision="int8")
    model.resize_token_embeddings(210)
    model = adapted(peft.prepare_model_for_kbit_training(model), modules_to_save=["lm_head"])
    before = model.lm_head.weight.detach().clone()
    train(model)
    assert error(model.lm_head.weight, before) > 0.05
    model.save_pretrained(tmp_path)
    assert typical_error(tiny.logits(lowvram.load(tmp_path)), tiny.logits(model)) < 0.03
    again = lowvram.load(saved("llama-tied"), precision="int8")
    again.resize_token_embeddings(210)
    assert typical_error(tiny.logits(peft.PeftModel.from_pretrained(again, tmp_path)), tiny.logits(model)) < 0.01


def test_the_trainer_trains_under_autocast_and_saves_the_adapter(saved, tmp_path):
    model = adapted(peft.prepare_model_for_kbit_training(lowvram.load(saved("llama"), precision="int4")))
    rows = [{"input_ids": row, "labels": row} for row in tiny.inputs(model)["input_ids"]]
    settings = {"max_steps": 3, "learning_rate": 3e-3, "logging_steps": 1, "use_cpu": True, "bf16": True}
    trainer = transformers.Trainer(model, transformers.TrainingArguments(tmp_path, **settings), train_dataset=rows)
    trainer.train()
    assert trainer.state.log_history[2]["loss"] < trainer.state.log_history[0]["loss"]
    assert (tmp_path / "checkpoint-3" / "adapter_model.safetensors").exists()
    assert not operations.dequantized


@pytest.mark.filterwarnings("ignore:.*has no kernel for quantized weights")
@pytest.mark.parametrize(("dora", "safe"), [(False, False), (False, True), (True, False), (True, True)])
def test_merge_and_unload_refuses_names_the_way_and_loses_nothing(saved, dora, safe, tmp_path):
    model = adapted(lowvram.load(saved("llama"), precision="int4"), use_dora=dora)
    train(model, 2)
    expected = tiny.logits(model)
    with pytest.raises(LowVramError, match=r"lowvram\.load\(folder\)"):
        model.merge_and_unload(safe_merge=safe)
    assert torch.equal(tiny.logits(model), expected)
    with pytest.raises(LowVramError, match="Save the adapter"):
        model.get_base_model().save_pretrained(tmp_path)


def test_transformers_own_adapters_are_saved_as_adapters(saved, tmp_path):
    model = lowvram.load(saved("llama"), precision="int8")
    model.add_adapter(peft.LoraConfig(target_modules=["up_proj"], init_lora_weights=False))
    model.save_pretrained(tmp_path)
    assert typical_error(tiny.logits(lowvram.load(tmp_path)), tiny.logits(model)) < 0.03


def test_safetensors_is_kept_from_reading_past_a_packed_weight(saved, tmp_path):
    with pytest.raises(LowVramError, match="save_pretrained"):
        save_file({"head": lowvram.load(saved("llama")).lm_head.weight}, tmp_path / "file")


@pytest.mark.parametrize("size", [150, 204, 300])
@pytest.mark.parametrize("name", ["llama", "llama-tied", "bert"])
def test_resizing_keeps_the_old_tokens_the_ties_and_the_packing(saved, name, size, tmp_path):
    model, ids = lowvram.load(saved(name), precision="int4", recipe="smallest"), torch.tensor([[5, 6, 140]])
    before, packed = model(ids).logits, packed_names(model)
    assert len(model.resize_token_embeddings(size).weight) == model.config.vocab_size == size
    after = model(ids).logits
    assert torch.equal(after[..., : tiny.VOCAB], before[..., :size])
    assert after.shape[-1] == size
    assert model(torch.tensor([[size - 1]])).logits.isfinite().all()
    assert packed_names(model) == packed
    assert (model.get_input_embeddings().weight is model.get_output_embeddings().weight) == (name != "llama")
    assert not operations.dequantized
    model.save_pretrained(tmp_path)
    assert torch.equal(lowvram.load(tmp_path)(ids).logits, after)


def test_new_rows_start_at_the_mean_or_at_random_and_can_be_set(saved):
    model = lowvram.load(saved("llama-tied"), precision="int8")
    mean, weight = model.lm_head.weight.dequantize().mean(0), model.resize_token_embeddings(205).weight
    assert error(weight[204], mean) < 0.02
    model.resize_token_embeddings(206, pad_to_multiple_of=8, mean_resizing=False)
    assert len(weight) == 208
    assert weight[207].std() == pytest.approx(0.02, rel=0.3)
    before, new = weight.dequantize(), torch.randn(2, 120)
    weight.data[-2:] = new
    assert error(weight.dequantize()[-2:], new) < 0.02
    assert torch.equal(weight.dequantize()[:-2], before[:-2])


def test_the_heap_is_curbed_for_a_prompt_and_left_alone_in_training(saved, monkeypatch):
    model, looks = lowvram.load(saved("llama")), []
    monkeypatch.setattr(pages, "_models", pages._models[-1:])  # other tests' models may be training
    monkeypatch.setattr(pages, "_resident", lambda: looks.append(model.training) or 0)
    tiny.logits(model.train())
    tiny.logits(model.eval())
    assert set(looks) == {False}
