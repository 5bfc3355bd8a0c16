import codecs
import json

import pytest
import torch

import lowvram
from lowvram import LowVramError, LowVramWarning
from lowvram.planning.options import parse_options, parse_size
from lowvram.planning.recipes import BUILT_IN, read_recipe
from tests.support import tiny

MINE = """description = "Mine, café"
ladder = [{ precision = "int4" }]
[tensors]
"*.0.mlp.down_proj" = "none"
"*.down_proj" = "int8"
"""


@pytest.fixture
def written(tmp_path):
    def write(content):
        (tmp_path / "mine.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / "mine.toml"

    return write


@pytest.mark.parametrize("name", BUILT_IN)
def test_each_built_in_recipe_reads(name):
    assert read_recipe(name.upper()).description


@pytest.mark.parametrize(
    "content", [MINE, MINE.replace("\n", "\r\n"), codecs.BOM_UTF8 + MINE.encode(), MINE.replace("int", "INT")]
)
def test_the_first_matching_pattern_wins_however_the_file_is_saved(saved, written, content):
    layers = lowvram.load(saved("llama"), recipe=written(content)).model.layers
    assert type(layers[0].mlp.down_proj.weight) is torch.nn.Parameter
    assert (layers[1].mlp.down_proj.weight.packed.bits, layers[1].mlp.up_proj.weight.packed.bits) == (8, 4)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('lader = [{ precision = "int4" }]', "'lader'.*Did you mean ladder"),
        ('ladder = [{ precison = "int4" }]', "'precison'.*Did you mean precision"),
        ('ladder = [{ precision = "int3" }]', "rung 1 is 'int3'"),
        ('ladder = [{ kv_cache = "int8" }]', "rung 1 has no precision"),
        ('ladder = ["int4"]', "must be a table"),
        ("ladder = []", "list of rungs"),
        ("", "list of rungs"),
        ('ladder = [{ precision = "int4" }, { precision = "int8" }]', "rung 2 .* rung 1"),
        ('ladder = [{ precision = "none" }]\nembeddings = "int8"', "quantized rungs"),
        ('ladder = [{ precision = "int4" }]\n[tensors]\nmodel.norm = "int8"', "needs quotes"),
        ('ladder = [{ precision = "int4" }]\n[tensors]\n"*" = "fp8"', "'fp8'"),
        ("ladder = [{ precision = int4 }]", "not valid TOML.*line 1"),
        (MINE.encode("utf-16"), "UTF-8"),
        (b"#" * 70000, "larger than"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_fault_in_a_file_is_named(written, content, message):
    with pytest.raises(LowVramError, match=rf"mine\.toml.*{message}"):
        read_recipe(str(written(content)))


def test_a_wrong_name_or_path_is_told_apart(tmp_path):
    for name, message in (
        ("balenced", "Did you mean balanced"),
        ("no.toml", "No such file"),
        ("~nobody-here/x.toml", "No such file"),
        (tmp_path, "directory|denied"),
    ):
        with pytest.raises(LowVramError, match=message):
            read_recipe(str(name))


def test_a_pattern_that_matches_nothing_is_not_silent(saved, written):
    with pytest.warns(LowVramWarning, match="dwon_proj"):
        lowvram.load(saved("llama"), recipe=written(MINE.replace("*.down", "*.dwon")))


@pytest.mark.parametrize(
    ("text", "size"), [("16 GB", 16e9), ("16gib", 2**34), (" 1.5G ", 1.5e9), ("500MiB", 500 * 2**20), (123, 123)]
)
def test_sizes_are_read_as_people_type_them(text, size):
    assert parse_size("it", text) == size


@pytest.mark.parametrize("limits", ["0=16", "0=lots", "16GiB", "0=1GiB,cuda:0=2GiB", {0: -1}, {}, "0=1,5GiB"], ids=str)
def test_a_wrong_limit_is_named(limits):
    with pytest.raises(LowVramError, match="max_memory"):
        parse_options(max_memory=limits)


def test_load_carries_out_a_saved_plan(saved, tmp_path):
    plan = lowvram.plan(saved("mixtral"), precision="mixed", context=77)
    (tmp_path / "plan.json").write_text(json.dumps(plan.to_dict()), encoding="utf-16")  # as PowerShell's > writes it
    for given in (plan, tmp_path / "plan.json"):
        model = lowvram.load(saved("mixtral"), plan=given)
        assert model.lowvram_plan.context == 77
        assert model.get_memory_footprint() == plan.devices[0].weights


def test_a_plan_that_does_not_suit_is_refused(saved, tmp_path):
    plan = lowvram.plan(saved("llama"), precision="int8")
    (tmp_path / "plan.json").write_text('{"fits": true}')
    for name, options, message in (
        ("qwen2", {"plan": plan}, "tensors differ"),
        ("llama", {"plan": plan, "precision": "int4"}, "already decided"),
        ("llama", {"plan": plan, "max_memory": {"cpu": "1MiB"}}, "now has"),
        ("llama", {"plan": lowvram.plan(saved("llama"), "T4")}, "cuda:0"),
        ("llama", {"plan": tmp_path / "plan.json"}, "has no 'precision'"),
    ):
        with pytest.raises(LowVramError, match=message):
            lowvram.load(saved(name), **options)


def test_what_ram_cannot_hold_goes_to_the_offload_folder(saved, tmp_path):
    folder, options = saved("mixtral", layers=6), {"precision": "int8", "kv_cache": "int8", "context": 32}
    whole = lowvram.load(folder, **options)
    limit = {"cpu": lowvram.plan(folder, **options).devices[0].total - 2**20}
    with pytest.raises(LowVramError, match="offload_folder"):
        lowvram.load(folder, **options, max_memory=limit)
    with pytest.warns(LowVramWarning, match="RAM cannot hold it all"):
        model = lowvram.load(folder, **options, max_memory=limit, offload_folder=tmp_path / "new")
    assert model.lowvram_plan.devices[1].weights > 2**19
    assert torch.equal(tiny.logits(model), tiny.logits(whole))
    assert not list((tmp_path / "new").iterdir())
