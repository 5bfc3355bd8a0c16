"""Other tools' checkpoints are read within the same scratch as floats are."""

import json
import sys

import pytest
import torch
import transformers
from safetensors.torch import save_file

from lowvram.planning.memory import TILE_BYTES
from lowvram.weights.packed import BLOCK
from tests.loading.test_memory import MEASURE
from tests.support.checks import python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def words(*shape):
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


def scales(*shape):
    return torch.rand(shape).half() / 100


def gptq(n, k):
    order = torch.randperm(k).int() // 128
    return {
        "qweight": words(k // 8, n),
        "qzeros": words(k // 128, n // 8),
        "scales": scales(k // 128, n),
        "g_idx": order,
    }


def awq(n, k):
    return {"qweight": words(k, n // 8), "qzeros": words(k // 128, n // 8), "scales": scales(k // 128, n)}


def bitsandbytes(n, k):
    state = torch.tensor(list(json.dumps({"shape": [n, k], "blocksize": 64}).encode()), dtype=torch.uint8)
    parts = {"absmax": scales(n * k // 64), "quant_map": torch.randn(16), "quant_state.bitsandbytes__nf4": state}
    return {"weight": words(n * k // 8, 1).view(torch.uint8).view(-1, 1)} | {f"weight.{p}": parts[p] for p in parts}


def fp8(n, k):
    return {"weight": (words(n, k // 4) & 0x3F3F3F3F).view(torch.float8_e4m3fn), "weight_scale": scales(n // 128, 1)}


def write(folder, parts, width=1024, inner=16384):
    """One layer of random codes."""
    config = transformers.LlamaConfig(hidden_size=width, intermediate_size=inner, num_hidden_layers=1, vocab_size=64)
    with torch.device("meta"):
        shapes = {name: t.shape for name, t in transformers.LlamaForCausalLM(config).state_dict().items()}
    config.quantization_config = {"quant_method": parts.__name__, "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    config.save_pretrained(folder)
    tensors = {name: torch.ones(shape) for name, shape in shapes.items() if "_proj" not in name}
    for name in shapes.keys() - tensors.keys():
        tensors |= {name.removesuffix("weight") + key: part for key, part in parts(*shapes[name]).items()}
    save_file(tensors, folder / "model.safetensors")
    return folder


def test_a_load_takes_the_scratch_that_was_planned(tmp_path):
    """The MLP's matrices take 64 MiB each in float. The plan counts 28 for a tile; modules and huge pages get 4."""
    first = write(tmp_path / "first", gptq, 128, 128)
    folders = [write(tmp_path / parts.__name__, parts) for parts in (gptq, awq, bitsandbytes, fp8)]
    excesses = [json.loads(line)[0] for line in python("-c", MEASURE, first, *folders).stdout.splitlines()]
    assert len(excesses) == 4
    assert max(excesses) < TILE_BYTES * BLOCK * 16384 / 2**20 + 4, excesses
