import json
import shutil

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import lowvram
from lowvram import LowVramError, LowVramWarning
from lowvram.loading import deferred
from lowvram.loading.checkpoint import open_checkpoint
from tests.support import tiny
from tests.support.files import edit_config, tensors_of

UP = "model.layers.1.mlp.up_proj.weight"


def logits(folder, **options):
    return tiny.logits(lowvram.load(folder, precision="int8", **options))


def as_bin(folder, shards=1, **save_options):
    tensors = load_file(folder / "model.safetensors")
    tensors[UP] = tensors[UP].T.contiguous().T  # torch keeps strides and offsets as they are
    tensors["model.norm.weight"] = torch.cat([torch.zeros(5), tensors["model.norm.weight"]])[5:]
    files = {name: f"pytorch_model{f'-{i % shards}' * (shards > 1)}.bin" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        torch.save({name: tensors[name] for name in tensors if files[name] == file}, folder / file, **save_options)
    if shards > 1:
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "model.safetensors").unlink()


@pytest.fixture
def sharded(tmp_path):
    tiny.build("llama").save_pretrained(tmp_path / "sharded", max_shard_size="300KB")
    return tmp_path / "sharded"


def test_sharded_safetensors_load(folder, sharded):
    assert torch.equal(logits(sharded), logits(folder))


@pytest.mark.parametrize("shards", [1, 3])
def test_bin_files_load(folder, shards):
    expected = logits(folder)
    as_bin(folder, shards)
    assert torch.equal(logits(folder), expected)


def test_the_oldest_bin_format_loads_and_says_that_it_is_not_streamed(folder):
    expected = logits(folder)
    as_bin(folder, _use_new_zipfile_serialization=False)
    with pytest.warns(LowVramWarning, match="read into RAM whole"):
        assert torch.equal(logits(folder), expected)


def test_a_pickle_never_runs(folder, tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    as_bin(folder)
    torch.save({"weight": Payload()}, folder / "pytorch_model.bin")
    with pytest.raises(LowVramError, match=r"pytorch_model\.bin holds pickled objects"):
        lowvram.load(folder)
    assert not (tmp_path / "ran").exists()


@given(st.data())
def test_any_box_of_any_conversion_reads_as_the_whole_does(tmp_path_factory, data):
    parts = {name: torch.randn(6, 10)[:, 1:].T if name == "a" else torch.randn(9, 6) for name in "abcd"}
    torch.save(parts, file := tmp_path_factory.getbasetemp() / "boxes.bin")
    convert = data.draw(st.sampled_from([
        lambda a, b, c, d: torch.cat([torch.stack([a, b]), torch.stack([c, d])], 1),
        lambda a, b, c, d: torch.stack([a, b, c], 1).transpose(1, 2).contiguous(),
        lambda a, b, c, d: torch.cat([a, d], -1).chunk(3, 1)[1].reshape(2, -1),
        lambda a, b, c, d: (b.clone().mul_(2) + torch.ones(6)).T,
    ]))  # fmt: skip
    expected = convert(**parts)
    starts = [data.draw(st.integers(0, size - 1)) for size in expected.shape]
    box = tuple(
        slice(at, data.draw(st.integers(at + 1, size))) for at, size in zip(starts, expected.shape, strict=True)
    )
    with open_checkpoint([file]) as tensors:
        assert torch.equal(convert(**tensors).read(box), expected[box])


@pytest.mark.parametrize("keep", [0, 5, 100, -1000])
@pytest.mark.parametrize("kind", ["safetensors", "bin"])
def test_a_truncated_file_is_named(folder, kind, keep):
    if kind == "bin":
        as_bin(folder)
    file = next(folder.glob(f"*.{kind}"))
    file.write_bytes(file.read_bytes()[:keep])
    with pytest.raises(LowVramError, match=f"{file.name} is cut short"):
        lowvram.load(folder)


def test_a_git_lfs_pointer_is_recognised(folder):
    (folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    with pytest.raises(LowVramError, match="git lfs pull"):
        lowvram.load(folder)


def test_a_missing_shard_is_named(sharded):
    (shard := sorted(sharded.glob("model-*"))[1]).unlink()
    with pytest.raises(LowVramError, match=f"{shard.name} is missing"):
        lowvram.load(sharded)


def test_an_index_cannot_point_outside_the_folder(sharded, folder):
    (sharded / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": {UP: "../llama/model.safetensors"}})
    )
    with pytest.raises(LowVramError, match="outside the model's folder"):
        lowvram.load(sharded)


def test_no_weights_at_all(folder):
    (folder / "model.safetensors").unlink()
    with pytest.raises(LowVramError, match=r"no model\.safetensors"):
        lowvram.load(folder)


@pytest.mark.parametrize("precision", ["none", "int4"])
@pytest.mark.parametrize("name", [UP, "model.norm.weight", "lm_head.weight"])
@pytest.mark.parametrize("damage", ["missing", "nan", "inf", "shape", "int8"])
def test_a_broken_tensor_is_named(folder, name, damage, precision):
    with tensors_of(folder) as tensors:
        if damage == "missing":
            del tensors[name]
        elif damage in ("nan", "inf"):
            tensors[name].view(-1)[-1] = float(damage)
        else:
            tensors[name] = tensors[name][1:].clone() if damage == "shape" else tensors[name].to(torch.int8)
    with pytest.raises(LowVramError, match=name):
        lowvram.load(folder, precision=precision)


@pytest.mark.parametrize("damage", ["one matrix", "whole expert", "shape", "nan"])
def test_a_broken_expert_is_named(saved, tmp_path, damage):
    folder, name = (
        shutil.copytree(saved("mixtral"), tmp_path / "m"),
        "model.layers.1.block_sparse_moe.experts.2.w1.weight",
    )
    with tensors_of(folder) as tensors:
        if damage == "nan":
            tensors[name][0, 0] = torch.nan
        elif damage == "shape":
            tensors[name] = tensors[name][1:].clone()
        else:
            for matrix in ("w1",) if damage == "one matrix" else ("w1", "w2", "w3"):
                del tensors[name.replace("w1", matrix)]
    with pytest.raises(LowVramError, match=r"model\.layers\.1\.\w+\.experts\."):
        lowvram.load(folder)


def test_weights_too_large_for_float16_are_named(folder):
    with tensors_of(folder) as tensors:
        tensors["model.norm.weight"][0] = 1e6
    with pytest.raises(LowVramError, match=r"model\.norm\.weight .* float16"):
        lowvram.load(folder, dtype="float16")


def test_layers_and_biases_that_the_config_denies_are_refused(folder):
    edit_config(folder, num_hidden_layers=1)
    with pytest.raises(LowVramError, match=r"model\.layers\.1\..*num_hidden_layers"):
        lowvram.load(folder)
    edit_config(folder, num_hidden_layers=2)
    with tensors_of(folder) as tensors:
        tensors[UP.replace("weight", "bias")] = torch.ones(184)
    with pytest.raises(LowVramError, match=r"up_proj\.bias"):
        lowvram.load(folder)


def test_harmless_leftovers_are_ignored(folder):
    expected = logits(folder)
    with tensors_of(folder) as tensors:
        tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(14)
        tensors["value_head.weight"] = torch.ones(1, 120)
    assert torch.equal(logits(folder), expected)


@pytest.mark.parametrize("method", ["hqq", "aqlm", "torchao", "modelopt", "exl2"])
def test_an_unknown_scheme_is_refused_by_name(folder, method):
    edit_config(folder, quantization_config={"quant_method": method})
    with pytest.raises(LowVramError, match=f"already quantized, with {method}"):
        lowvram.load(folder)


def test_fp8_weights_are_refused_though_the_config_is_silent(folder):
    with tensors_of(folder) as tensors:
        tensors[UP] = tensors[UP].to(torch.float8_e4m3fn)
    with pytest.raises(LowVramError, match=r"float8_e4m3fn.*already quantized"):
        lowvram.load(folder)


@pytest.mark.parametrize("head", ["absent", "equal", "different"])
def test_ties_are_decided_by_the_tensors(folder, head, monkeypatch):
    monkeypatch.setattr(deferred, "BOX_ELEMENTS", 1000)
    edit_config(folder, tie_word_embeddings=True)
    with tensors_of(folder) as tensors:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
        tensors["lm_head.weight"][-1, -1] += head == "different"
        if head == "absent":
            del tensors["lm_head.weight"]
    model = lowvram.load(folder, precision="int4")
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (head != "different")
    assert model.lm_head.weight.packed.bits == 8


def test_a_new_head_is_allowed_when_asked_for_and_announced(saved):
    with pytest.warns(LowVramWarning, match=r"classifier\.weight.*train them|classifier\.bias.*train them"):
        model = lowvram.load(saved("bert"), model_class=transformers.AutoModelForSequenceClassification)
    assert tiny.logits(model).shape == (2, 2)
    assert model.classifier.weight.requires_grad
