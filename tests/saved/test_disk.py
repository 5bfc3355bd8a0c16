"""The disk tier, and `lowvram quantize`, which uses it for a model that is larger than RAM."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers

import lowvram
from lowvram import LowVramError, LowVramWarning
from lowvram.weights.pages import allocate_on_disk
from tests.cli.conftest import cli  # noqa: F401
from tests.support import tiny
from tests.support.files import add_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:RAM cannot hold it all")


def tight(folder, **options):
    """A budget that holds half of the weights."""
    use = lowvram.plan(folder, context=16, **options).devices[0]
    return {"context": 16, "max_memory": {"cpu": use.total - use.weights // 2}}


@pytest.fixture
def source(saved, tmp_path):
    shutil.copytree(saved("llama", 8), tmp_path / "source")
    add_tokenizer(tmp_path / "source")
    return tmp_path / "source"


@pytest.fixture
def mapped(model, out):
    return lowvram.load(out, **tight(out))


@pytest.mark.parametrize("name", ["llama", "gpt2", "mixtral"])
def test_what_ram_cannot_hold_is_mapped_from_the_save_and_the_plan_says_how_slow_that_is(saved, name, tmp_path):
    model = lowvram.load(saved(name), precision="int8")
    model.save_pretrained(tmp_path)
    with pytest.warns(LowVramWarning, match=f"read from {tmp_path} .* tokens a second"):
        again = lowvram.load(tmp_path, **tight(tmp_path))
    assert again.lowvram_plan.formats == model.lowvram_plan.formats
    assert again.lowvram_plan.decode_tokens_per_second < model.lowvram_plan.decode_tokens_per_second
    assert torch.equal(tiny.logits(again), tiny.logits(model))
    assert sys.platform != "linux" or str(tmp_path) in Path("/proc/self/maps").read_text()


def test_a_mapped_model_outlives_its_files_and_never_writes_to_them(model, out, mapped, saved):
    for name in (name for name in mapped.lowvram_plan.formats if mapped.lowvram_plan.places[name] == "disk"):
        mapped.get_parameter(name).mul_(2)
    changed = tiny.logits(mapped)
    assert not torch.equal(changed, tiny.logits(model))
    assert torch.equal(tiny.logits(lowvram.load(out)), tiny.logits(model))
    mapped.save_pretrained(out)
    assert torch.equal(tiny.logits(lowvram.load(out)), changed)
    shutil.rmtree(out)
    assert torch.equal(tiny.logits(mapped), changed)


def test_a_mapped_file_that_is_written_into_stops_the_model_and_not_the_process(out, mapped):
    (file,) = out.glob("*.safetensors")
    file.write_bytes(b"")
    with pytest.raises(LowVramError, match=f"{file.name} was written to"):
        tiny.logits(mapped)
    with pytest.raises(LowVramError, match="was written to"):
        mapped.save_pretrained(out.with_name("other"))


def test_damage_is_found_in_what_is_mapped_too(out, mapped):
    name = next(name for name in mapped.lowvram_plan.formats if mapped.lowvram_plan.places[name] == "disk")
    (file,), codes = out.glob("*.safetensors"), mapped.get_parameter(name).codes.numpy().tobytes()
    file.write_bytes(file.read_bytes().replace(codes, bytes(len(codes))))
    with pytest.raises(LowVramError, match=f"damaged: {name}"):
        lowvram.load(out, **tight(out))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_tensors_in_the_offload_folder_hold_no_file_open(tmp_path):
    before = len(os.listdir("/proc/self/fd"))
    held = [allocate_on_disk((256, 256), torch.int32, tmp_path).fill_(index) for index in range(20)]
    assert len(os.listdir("/proc/self/fd")) <= before
    assert [int(tensor.max()) for tensor in held] == list(range(20))
    assert Path("/proc/self/maps").read_text().count(str(tmp_path)) == 20
    assert not list(tmp_path.iterdir())


def test_an_offload_folder_without_room_is_refused_before_the_load(source, tmp_path, monkeypatch):
    usage, options = shutil.disk_usage(tmp_path), tight(source, precision="int4")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1000))
    with pytest.raises(LowVramError, match=r"would need .* of disk in .*spill, where 0\.00 MiB is free"):
        lowvram.load(source, precision="int4", offload_folder=tmp_path / "spill", **options)


def test_the_command_quantizes_what_ram_cannot_hold_and_gives_what_load_gives(cli, source, tmp_path):  # noqa: F811
    options = tight(source, precision="int4")
    assert not lowvram.plan(source, precision="int4", **options).fits
    flags = "--precision", "int4", "--context", 16, "--max-memory", f"cpu={options['max_memory']['cpu']}", "--json"
    done = cli("quantize", source, tmp_path / "out", *flags)
    assert done.status == 0, done.err
    assert json.loads(done.out).items() >= {"precision": "int4", "shards": 1}.items()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "source"]
    expected = tiny.logits(lowvram.load(source, precision="int4", context=16))
    assert torch.equal(tiny.logits(lowvram.load(tmp_path / "out")), expected)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template
    assert cli("run", tmp_path / "out", "w20", "--max-new-tokens", 2).status == 0
    assert "int4" in cli("eval", tmp_path / "out", "--precision", "auto", "--windows", 1, "--context", 16).out


def test_the_command_refuses_before_any_work(cli, source, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setattr("lowvram.quantizing.load", None)
    assert "did not write" in cli("quantize", source, source).err
    assert "nothing to quantize" in cli("quantize", source, tmp_path / "out", "--precision", "none").err
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1000))
    assert "of disk" in cli("quantize", source, tmp_path / "out").err
    assert [path.name for path in tmp_path.iterdir()] == ["source"]
