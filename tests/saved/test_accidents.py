"""Nothing is lost when a save goes wrong, and nothing damaged is loaded."""

import errno
import itertools
import json
import os
import shutil
import zlib

import pytest
import torch

import lowvram
from lowvram import LowVramError
from lowvram.saved import folder as saving
from lowvram.saved import shards
from lowvram.saved.manifest import block_sums, checksum
from tests.support import tiny
from tests.support.files import edit_config


def contents(folder):
    return {str(file.relative_to(folder)): file.is_file() and file.read_bytes() for file in folder.rglob("*")}


def state(folder):
    model = lowvram.load(folder)
    return tiny.logits(model).tolist(), model.generation_config.max_new_tokens


@pytest.fixture
def other(saved):
    model = lowvram.load(saved("qwen2"), precision="int8")
    model.generation_config.max_new_tokens = 77
    return model


@pytest.mark.parametrize("replacing", [True, False])
def test_a_kill_at_any_step_leaves_the_old_model_or_the_new(out, other, tmp_path, monkeypatch, replacing):
    """The disk is copied before each step that changes it, which is what a kill there would leave."""
    target, snapshots = tmp_path / "disk" / "model", []
    shutil.copytree(out, target) if replacing else target.parent.mkdir()

    def watched(real):
        def step(*args, **kwargs):
            snapshots.append(shutil.copytree(target.parent, tmp_path / str(len(snapshots))) / "model")
            return real(*args, **kwargs)

        return step

    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "unlink"):
            patch.setattr(os, name, watched(getattr(os, name)))
        other.save_pretrained(target)
    old, new = state(out) if replacing else None, state(target)
    found = [state(snapshot) if snapshot.exists() else None for snapshot in snapshots]
    assert [key for key, _ in itertools.groupby([*found, new])] == [old, new]
    for snapshot in snapshots[::3]:  # the next save clears up
        other.save_pretrained(snapshot)
        assert contents(snapshot.parent) == contents(target.parent)


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_full_disk_or_ctrl_c_leaves_what_was_there(out, other, monkeypatch, failure):
    def fail(_data):
        raise failure

    before = contents(out.parent)
    monkeypatch.setattr(shards, "block_sums", fail)
    for target in (out, out.with_name("new")):
        with pytest.raises((LowVramError, KeyboardInterrupt), match=r"No space left|^$"):
            other.save_pretrained(target)
    assert contents(out.parent) == before


def test_too_little_disk_is_refused_before_any_weight_is_written(model, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1000))
    monkeypatch.delattr(shards, "write_shard")
    with pytest.raises(LowVramError, match=r"takes .* of disk, and 0\.00 MiB is free"):
        model.save_pretrained(tmp_path / "out")


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin", "adapter_model.safetensors", "m.gguf"])
def test_weights_that_lowvram_did_not_write_are_never_replaced(model, folder, name):
    (folder / "model.safetensors").rename(folder / name)
    before = contents(folder)
    with pytest.raises(LowVramError, match=f"holds {name}, which lowvram did not write"):
        model.save_pretrained(folder)
    assert contents(folder) == before


def test_saving_over_a_save_keeps_the_users_files_and_drops_the_old_weights(out, other):
    (out / "README.md").write_text("mine")
    other.save_pretrained(out)
    assert (out / "README.md").read_text() == "mine"
    assert len(list(out.glob("lowvram-*"))) == 2
    assert torch.equal(tiny.logits(lowvram.load(out)), tiny.logits(other))


def test_two_saves_to_one_folder_do_not_mix(model, out):
    with saving.staging(out), pytest.raises(LowVramError, match="under way"):
        model.save_pretrained(out)


def test_bad_arguments_are_named(model, out):
    for target, options, message in (
        (out / "config.json", {}, "is a file"),
        (out / "config.json" / "below", {}, "cannot be saved"),
        ("", {}, "must be a path"),
        (out, {"max_shard_size": "big"}, "not a size"),
        (out, {"push_to_hub": True}, "model.push_to_hub"),
    ):
        with pytest.raises(LowVramError, match=message):
            model.save_pretrained(target, **options)


def flip(file, at):
    data = bytearray(file.read_bytes())
    data[int(at * (len(data) - 1))] ^= 1
    file.write_bytes(data)


DAMAGE = {
    "a bit in the header": ("safetensors", lambda file: flip(file, 0.001)),
    "a bit in the codes": ("safetensors", lambda file: flip(file, 0.2)),
    "the last bit": ("safetensors", lambda file: flip(file, 1)),
    "a shard cut short": ("safetensors", lambda file: os.truncate(file, 50000)),
    "a shard missing": ("safetensors", os.remove),
    "the manifest missing": ("json", os.remove),
    "the manifest cut short": ("json", lambda file: os.truncate(file, 500)),
    "the manifest edited": ("json", lambda file: file.write_text(file.read_text().replace("int4", "mxfp4"))),
}


@pytest.mark.parametrize("precision", ["auto", "none"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_save_is_refused_by_the_name_of_the_file(out, damage, precision):
    (file,) = out.glob(f"lowvram-*.{DAMAGE[damage][0]}")
    DAMAGE[damage][1](file)
    with pytest.raises(LowVramError, match=file.name):
        lowvram.load(out, precision=precision)


def test_a_folder_that_appears_during_the_save_gets_every_file(model, out, tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "check_room", lambda _stage, target, _needed: target.mkdir())
    model.save_pretrained(tmp_path / "late")
    assert contents(tmp_path / "late") == contents(out)


def test_a_newer_format_and_a_config_of_another_shape_are_refused(out):
    stamp = json.loads((out / "config.json").read_text())["quantization_config"]
    edit_config(out, quantization_config=stamp | {"format_version": 2})
    with pytest.raises(LowVramError, match=r"version 2 .* Upgrade lowvram"):
        lowvram.load(out)
    edit_config(out, quantization_config=stamp, intermediate_size=190)
    with pytest.raises(LowVramError, match=r"config\.json makes it"):
        lowvram.load(out)


def test_windows_line_ends_and_marks_are_no_damage(model, out):
    for file in out.glob("*.json"):
        file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert torch.equal(tiny.logits(lowvram.load(out)), tiny.logits(model))


def test_the_checksum_is_the_one_that_the_manual_describes():
    data = torch.randint(256, (10000,), dtype=torch.uint8).numpy().tobytes()
    found = checksum(block_sums(memoryview(piece)) for piece in (data[:4096], data[4096:]))
    words = [int.from_bytes(data[at : at + 8], "little") for at in range(0, len(data), 8)]
    sums = (sum(words[at : at + 512]) % 2**64 for at in range(0, len(words), 512))
    assert found == zlib.crc32(b"".join(total.to_bytes(8, "little") for total in sums))
