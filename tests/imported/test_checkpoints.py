"""Other tools' checkpoints. Each was written by its tool's own library, as `make_checkpoints.py` shows."""

import json
import shutil
import warnings
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import lowvram
from lowvram import LowVramError, LowVramWarning
from lowvram.loading import deferred, reader
from lowvram.weights import operations, packed
from tests.support.checks import error
from tests.support.files import edit_config, tensors_of

CHECKPOINTS = Path(__file__).parent / "checkpoints"
UP = "model.layers.0.mlp.up_proj"

# The format that holds each one's codes.
KEPT = {
    "gpt-oss.mxfp4": "mxfp4",
    "llama.awq-int4": "int4",
    "llama.bnb-int8": "int8",
    "llama.compressed-int4": "int4",
    "llama.compressed-int4-asymmetric": "int4",
    "llama.compressed-int8": "int8",
    "llama.compressed-int8-packed": "int8",
    "llama.compressed-mxfp4": "mxfp4",
    "llama.gptq-int3": "int4",
    "llama.gptq-int4": "int4",
    "llama.gptq-int4-asymmetric": "int4",
    "llama.gptq-int8-v2": "int8",
    "llama.quanto-int2": "int4",
    "llama.quanto-int4": "int4",
    "llama.quanto-int8": "int8",
    "qwen3-moe.awq-int4": "int4",
}
ROUNDED_AGAIN = {"llama.bnb-nf4": "int6", "llama.gptq-int4-act-order": "int6"}
ROUNDED_AGAIN |= {"llama.bnb-fp4": "mxfp4", "gpt2.bnb-fp4": "mxfp4"}
ROUNDED_AGAIN |= {folder.name: "int8" for folder in sorted(CHECKPOINTS.glob("*fp8*"))}


@pytest.fixture(autouse=True)
def _in_small_pieces(monkeypatch):
    """So that these matrices are read as large ones are."""
    monkeypatch.setattr(packed, "CPU_TILE", 1)
    monkeypatch.setattr(deferred, "BOX_ELEMENTS", 1500)
    monkeypatch.setattr(reader, "STRIP_BYTES", 3000)


@pytest.fixture
def copied(tmp_path):
    return lambda case: shutil.copytree(CHECKPOINTS / case, tmp_path / case)


def logits(model):
    return model(torch.tensor([[5, 30, 17, 19, 3, 8]])).logits


def layers(model):
    """The formats of its quantized matrices, the head aside."""
    return {name: format for name, format in model.lowvram_plan.formats.items() if ".0." in name}


def settings_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.mark.parametrize("case", sorted(folder.name for folder in CHECKPOINTS.iterdir()))
def test_the_weights_are_those_that_the_tool_dequantizes(case):
    model = lowvram.load(CHECKPOINTS / case, precision="none", dtype="float32")
    expected = load_file(CHECKPOINTS / case / "expected.safetensors")
    in_float16 = "gptq" in case  # as its tool multiplies codes by scales
    assert error(model(expected["tokens"]).logits, expected["logits"]) < (2e-3 if in_float16 else 1e-5)
    assert case in KEPT | ROUNDED_AGAIN


@pytest.mark.parametrize("case", KEPT)
def test_codes_are_kept_and_can_be_saved(case, tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("error", LowVramWarning)
        model = lowvram.load(CHECKPOINTS / case, calibration=False)
    floats = lowvram.load(CHECKPOINTS / case, precision="none", dtype="float32")
    kept = [name for name, format in layers(model).items() if format == KEPT[case]]
    assert f"{len(kept)} tensors that are stored as" in " ".join(model.lowvram_plan.advice)
    assert case.startswith("gpt-oss") or kept == list(layers(model))
    for name in kept:  # only the scales are rounded, to 8 bits; rounding to 4 bits anew would be 0.05 away
        assert error(model.get_parameter(name).dequantize(), floats.get_parameter(name)) < 0.004
    assert lowvram.plan(CHECKPOINTS / case).formats == model.lowvram_plan.formats
    with pytest.warns(LowVramWarning, match="No tokenizer"):
        model.save_pretrained(tmp_path)
    assert torch.equal(logits(lowvram.load(tmp_path)), logits(model))
    assert not operations.dequantized


@pytest.mark.parametrize("case", ROUNDED_AGAIN)
def test_a_second_rounding_is_in_the_plan_and_is_as_narrow_as_keeps_the_quality(case):
    assert "quantized a second time" in lowvram.plan(CHECKPOINTS / case).warnings[0]
    with pytest.warns(LowVramWarning, match=f"quantized a second time, to {ROUNDED_AGAIN[case]}"):
        model = lowvram.load(CHECKPOINTS / case)
    floats = lowvram.load(CHECKPOINTS / case, precision="none", dtype="float32")
    assert ROUNDED_AGAIN[case] == max(layers(model).values())
    for name, format in layers(model).items():
        bound = 0.025 if format == "int6" else 0.008
        assert error(model.get_parameter(name).dequantize(), floats.get_parameter(name)) < bound


@pytest.mark.parametrize("recipe", ["balanced", "quality"])
def test_room_does_not_widen_four_bits_and_asking_does(recipe):
    folder = CHECKPOINTS / "llama.awq-int4"
    plan = lowvram.plan(folder, "H100", recipe=recipe)
    assert (plan.precision, set(plan.formats.values())) == ("int4", {"int4"})
    assert set(lowvram.plan(folder, "H100", precision="int8").formats.values()) == {"int8"}
    assert not lowvram.plan(folder, "H100", precision="none").formats
    assert "second time, to int4" in lowvram.plan(CHECKPOINTS / "llama.bnb-int8", precision="int4").warnings[0]


def test_activations_that_the_tool_would_round_are_mentioned():
    assert "rounding activations are not used" in str(lowvram.plan(CHECKPOINTS / "llama.compressed-int8").advice)


def test_the_tensors_decide_where_the_config_does_not_tell(copied):
    folder = copied("llama.gptq-int4-act-order")
    edit_config(folder, quantization_config=settings_of(folder) | {"desc_act": False})
    with pytest.warns(LowVramWarning, match="second time, to int6"):
        model = lowvram.load(folder)
    assert error(logits(model), load_file(folder / "expected.safetensors")["logits"]) < 0.1


def test_as_autogptq_wrote_it_with_a_bias_of_zeros_on_every_layer(copied):
    folder = copied("llama.gptq-int4")
    edit_config(folder, quantization_config={"quant_method": "gptq", "bits": 4, "group_size": 64})
    with tensors_of(folder) as tensors:
        tensors[f"{UP}.bias"] = torch.zeros(192, dtype=torch.float16)
    assert torch.equal(logits(lowvram.load(folder)), logits(lowvram.load(CHECKPOINTS / "llama.gptq-int4")))


def test_the_scales_that_awq_puts_on_an_activation_function_are_applied(copied):
    plain, divisors = lowvram.load(folder := copied("llama.awq-int4"), precision="none"), torch.rand(192) + 0.5
    with tensors_of(folder) as tensors:
        tensors["model.layers.0.mlp.act_fn.scales"] = divisors
    plain.float().model.layers[0].mlp.act_fn.register_forward_hook(lambda _module, _inputs, output: output / divisors)
    assert error(logits(lowvram.load(folder, precision="none", dtype="float32")), logits(plain)) < 2e-3


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        ("llama.awq-int4", {"quant_method": "hqq"}, "with hqq, which lowvram does not read"),
        ("llama.awq-int4", {"version": "gemv"}, "AWQ of 4 bits in the gemv layout"),
        ("llama.awq-int4", {"group_size": "64"}, "settings .* are not valid"),
        ("llama.awq-int4", {"quant_method": "fp8"}, "quantized as FP8, but none is"),
        ("llama.awq-int4", {"quant_method": "gptq"}, r"qweight .* has the shape"),
        ("llama.gptq-int4", {"checkpoint_format": "marlin"}, "marlin format"),
        ("llama.bnb-nf4", {"bnb_4bit_quant_type": "af4"}, "bitsandbytes AF4"),
        ("llama.compressed-int4", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("llama.compressed-int4", {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        (
            "llama.compressed-mxfp4",
            {"config_groups": {"all": {"format": "nvfp4-pack-quantized", "weights": {"num_bits": 4}}}},
            "nvfp4-pack-quantized",
        ),
    ],
)
def test_any_other_scheme_is_refused_by_name(copied, case, changes, message):
    folder = copied(case)
    edit_config(folder, quantization_config=settings_of(folder) | changes)
    with pytest.raises(LowVramError, match=message):
        lowvram.load(folder)


@pytest.mark.parametrize(
    "case",
    [
        "bnb-nf4",
        "bnb-int8",
        "quanto-int4",
        "gptq-int4-act-order",
        "awq-int4",
        "compressed-int4-asymmetric",
        "fp8-block",
    ],
)
def test_a_part_that_is_missing_or_cut_short_is_refused_by_name(copied, case):
    folder = copied(f"llama.{case}")
    whole = (folder / "model.safetensors").read_bytes()
    parts = [name for name, part in load_file(folder / "model.safetensors").items() if UP in name and part.dim()]
    assert len(parts) > 1
    for name in parts:
        for cut in (True, False):
            (folder / "model.safetensors").write_bytes(whole)
            with tensors_of(folder) as tensors:
                tensors |= {name: tensors[name][:-1].clone()} if cut else {}
                cut or tensors.pop(name)
            with pytest.raises(LowVramError, match="up_proj"):
                lowvram.load(folder, precision="none")


@pytest.mark.parametrize(
    ("case", "name", "value"),
    [
        ("llama.awq-int4", f"{UP}.scales", float("nan")),
        ("llama.gptq-int4", f"{UP}.scales", float("inf")),
        ("llama.gptq-int4", f"{UP}.g_idx", 9),
        ("llama.fp8-block", f"{UP}.weight", float("nan")),
        ("gpt-oss.mxfp4", "model.layers.0.mlp.experts.down_proj_scales", 255),
    ],
)
def test_a_damaged_value_is_refused_by_name(copied, case, name, value):
    with tensors_of(folder := copied(case)) as tensors:
        tensors[name].view(-1)[1] = value
    with warnings.catch_warnings(action="ignore"), pytest.raises(LowVramError, match=r"(up|down)_proj"):
        lowvram.load(folder)


def test_an_order_of_inputs_that_was_never_filled_in_is_refused(copied):
    with tensors_of(folder := copied("llama.gptq-int4")) as tensors:
        tensors["model.layers.0.mlp.down_proj.g_idx"].zero_()
    with pytest.raises(LowVramError, match=r"down_proj\.g_idx .* is damaged"):
        lowvram.load(folder)


def test_packed_bytes_are_never_read_as_weights(copied):
    for case in ("llama.bnb-nf4", "llama.bnb-int8", "llama.gptq-int4", "llama.fp8-tensor", "gpt-oss.mxfp4"):
        edit_config(folder := copied(case), quantization_config=None)
        with pytest.raises(LowVramError, match="already quantized"):
            lowvram.load(folder)
