"""Checkpoints that other tools have quantized, each made and dequantized by its tool's own library.

Every maker takes the folder of a float model and one to write, and returns the tool's weights in float. They need
bitsandbytes, optimum-quanto, compressed-tensors, gptqmodel, autoawq and torchao, of which the last three may be
installed with --no-deps. On fewer than three cores, gptqmodel needs GPTQMODEL_CPU_WORKERS=2.
"""

import contextlib
import json
import shutil
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor

Weights = dict[str, Tensor]
AUTO = transformers.AutoModelForCausalLM


def float_model(source: Path, weights: Weights):
    """The source in float32, with some of its weights replaced."""
    config, stored = transformers.AutoConfig.from_pretrained(source), load_file(source / "model.safetensors")
    tensors = {name: tensor.detach().float() for name, tensor in (stored | weights).items()}
    kind = getattr(transformers, config.architectures[0])
    return kind.from_pretrained(None, config=config, state_dict=tensors, dtype=torch.float32, use_kernels=False)


def _tensor_by_tensor(source: Path, out: Path, settings: dict, pack, endings=("_proj.weight",)) -> Weights:
    """For tools whose whole pipeline needs a GPU. `pack` gives a weight's stored parts, and the weight as they are."""
    stored, weights = load_file(source / "model.safetensors"), {}
    for name in [name for name in stored if name.endswith(endings)]:
        parts, weights[name] = pack(name, stored.pop(name))
        stored |= {key: part.contiguous() for key, part in parts.items()}
    out.mkdir(parents=True)
    save_file(stored, out / "model.safetensors", {"format": "pt"})
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": settings}
    (out / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    return weights


def bitsandbytes(source: Path, out: Path, **settings) -> Weights:
    from bitsandbytes import functional, nn

    config = transformers.BitsAndBytesConfig(**settings)
    model = AUTO.from_pretrained(source, quantization_config=config, dtype=torch.float32, device_map="cpu")
    model.save_pretrained(out)
    weights = {}
    for path, module in model.named_modules():
        if isinstance(module, nn.Linear4bit):
            weight = functional.dequantize_4bit(module.weight.data, module.weight.quant_state)
        elif isinstance(module, nn.Linear8bitLt):
            weight = functional.int8_vectorwise_dequant(module.weight.data, module.weight.SCB)
        else:
            continue
        weights[f"{path}.weight"] = weight.T if module.source_cls is transformers.Conv1D else weight
    return weights


def quanto(source: Path, out: Path, weights: str) -> Weights:
    from optimum.quanto import QModuleMixin, QuantizedModelForCausalLM

    model = AUTO.from_pretrained(source, dtype=torch.float32)
    QuantizedModelForCausalLM.quantize(model, weights=weights, exclude="lm_head").save_pretrained(out)
    return {f"{path}.weight": m.weight.dequantize() for path, m in model.named_modules() if isinstance(m, QModuleMixin)}


def gptq(source: Path, out: Path, **settings) -> Weights:
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    from lowvram.quality.texts import calibration_passages

    config = QuantizeConfig(**settings, device="cpu", offload_to_disk=False)
    model, tokenizer = GPTQModel.load(str(source), config), transformers.AutoTokenizer.from_pretrained(source)
    texts = [tokenizer(text).input_ids for text in calibration_passages("auto")]
    if (vocabulary := model.config.vocab_size) < 1000:  # a tiny model, which knows none of those words
        texts = torch.randint(vocabulary, (8, 128), generator=torch.Generator().manual_seed(0)).tolist()
    model.quantize([{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in texts], backend=BACKEND.TORCH)
    model.save(str(out))
    layers = GPTQModel.load(str(out), device="cpu", backend=BACKEND.TORCH, dtype=torch.float16).model.named_modules()
    weights = {f"{path}.weight": m.dequantize_weight().T for path, m in layers if hasattr(m, "qweight")}
    return {name: t for name, t in load_file(out / "model.safetensors").items() if name.endswith(".weight")} | weights


def awq(source: Path, out: Path, group: int) -> Weights:
    """AutoAWQ's rounding and packing. Its search for scales only changes the float weights beforehand."""
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    def pack(name: str, weight: Tensor) -> tuple[Weights, Tensor]:
        quantizer, linear = SimpleNamespace(group_size=group, w_bit=4, zero_point=True), torch.nn.Linear(1, 1, False)
        linear.weight.data, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(quantizer, weight.half())
        linear.out_features, linear.in_features = weight.shape
        layer = WQLinear_GEMM.from_linear(linear, 4, group, False, scales.T.contiguous(), zeros.T.contiguous())
        parts = layer.state_dict(prefix=name.removesuffix("weight"))
        return parts, dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, group).T

    settings = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm", "zero_point": True}
    return _tensor_by_tensor(source, out, settings, pack)


def compressed(source: Path, out: Path, preset: str, **changes) -> Weights:
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams

    model, scheme = AUTO.from_pretrained(source), quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=changes)
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    layers = {f"{path}.weight": m for path, m in model.named_modules() if hasattr(m, "weight_scale")}
    for layer in layers.values():
        down, across = (*layer.weight_scale.shape, 1)[:2]
        blocks = layer.weight.data.view(down, len(layer.weight) // down, across, -1)
        found = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), scheme.weights)
        for name, values in zip(("weight_scale", "weight_zero_point"), found, strict=True):
            if hasattr(layer, name):
                getattr(layer, name).data.copy_(values.view_as(getattr(layer, name)))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(out)
    compressor.update_config(out)
    for layer in (layer for layer in layers.values() if layer.weight_scale.is_floating_point()):
        layer.weight_scale.data = layer.weight_scale.data.float()  # so that the product is not rounded
    compressor.decompress_model(model)
    return {name: layer.weight for name, layer in layers.items()}


def fp8(source: Path, out: Path, **settings) -> Weights:
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    quantizer = SimpleNamespace(quantization_config=transformers.FineGrainedFP8Config(**settings))

    def pack(name: str, weight: Tensor) -> tuple[Weights, Tensor]:
        parts = Fp8Quantize(quantizer).convert({name: weight})
        return parts, Fp8Dequantize(quantizer)._dequantize_one(*parts.values(), torch.float32)

    return _tensor_by_tensor(source, out, json.loads(quantizer.quantization_config.to_json_string(False)), pack)


def mxfp4(source: Path, out: Path) -> Weights:
    """gpt-oss's experts: torchao rounds them, and transformers reads them back."""
    from torchao.prototype.mx_formats.mx_tensor import to_mx
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def pack(name: str, weight: Tensor) -> tuple[Weights, Tensor]:
        scales, codes = to_mx(weight.mT.float().contiguous(), torch.float4_e2m1fn_x2, 32)
        scales = scales.view(torch.uint8).view(*codes.shape[:2], -1)
        blocks = codes.view(torch.uint8).view(*scales.shape, 16)
        return {f"{name}_blocks": blocks, f"{name}_scales": scales}, convert_moe_packed_tensors(blocks, scales)

    return _tensor_by_tensor(source, out, {"quant_method": "mxfp4"}, pack, ("gate_up_proj", "experts.down_proj"))


_4BIT = partial(bitsandbytes, load_in_4bit=True)
# Groups are of 64, which divides the widths of SmolLM2.
MAKERS = {
    "bnb-nf4": partial(_4BIT, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True),
    "bnb-fp4": partial(_4BIT, bnb_4bit_quant_type="fp4"),
    "bnb-int8": partial(bitsandbytes, load_in_8bit=True),
    "quanto-int2": partial(quanto, weights="qint2"),
    "quanto-int4": partial(quanto, weights="qint4"),
    "quanto-int8": partial(quanto, weights="qint8"),
    "quanto-fp8": partial(quanto, weights="qfloat8"),
    "gptq-int3": partial(gptq, bits=3, group_size=64, desc_act=False),
    "gptq-int4": partial(gptq, bits=4, group_size=64, desc_act=False),
    "gptq-int4-asymmetric": partial(gptq, bits=4, group_size=32, desc_act=False, sym=False),
    "gptq-int4-act-order": partial(gptq, bits=4, group_size=64, desc_act=True, act_group_aware=False),
    "gptq-int8-v2": partial(gptq, bits=8, group_size=64, desc_act=False, format="gptq_v2"),
    "awq-int4": partial(awq, group=64),
    "compressed-int4": partial(compressed, preset="W4A16", group_size=64),
    "compressed-int4-asymmetric": partial(compressed, preset="W4A16_ASYM", group_size=64),
    "compressed-int8": partial(compressed, preset="W8A8"),
    "compressed-int8-packed": partial(compressed, preset="W8A16", strategy="group", group_size=64),
    "compressed-fp8-channel": partial(compressed, preset="FP8_DYNAMIC"),
    "compressed-fp8-block": partial(compressed, preset="FP8_BLOCK", block_structure=[32, 64]),
    "compressed-mxfp4": partial(compressed, preset="MXFP4A16"),
    "fp8-tensor": partial(fp8, weight_block_size=None),
    "fp8-block": partial(fp8, weight_block_size=(32, 64)),
    "fp8-block-ue8m0": partial(fp8, weight_block_size=(32, 64), scale_fmt="ue8m0"),
    "mxfp4": mxfp4,
}


def make(name: str, source: Path, out: Path):
    """Writes the checkpoint with the source's tokenizer, and returns the tool's model in float32."""
    source, out = source.absolute(), out.absolute()
    with torch.no_grad(), tempfile.TemporaryDirectory() as logs, contextlib.chdir(logs):  # which GPTQModel writes
        model = float_model(source, MAKERS[name](source, out))
    for file in source.glob("token*"):
        shutil.copyfile(file, out / file.name)
    return model
