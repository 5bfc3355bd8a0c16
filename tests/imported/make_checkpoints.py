"""Writes the tiny checkpoints of these tests with each tool's own library, and the logits of the tool's own weights.

python -m tests.imported.make_checkpoints [NAME ...]
"""

import shutil
import sys
import tempfile
from pathlib import Path

import torch
import transformers as t
from safetensors.torch import save_file

from benchmarks.other_tools import MAKERS, make
from tests.support.files import add_tokenizer
from tests.support.tiny import TOKENS

HERE = Path(__file__).parent / "checkpoints"
KEPT = ("config.json", "model.safetensors", "quanto_qmap.json")

# The weights are large, so that the logits depend on every one of them.
COMMON = TOKENS | {"vocab_size": 32, "initializer_range": 0.15, "tie_word_embeddings": True}
SIZES = COMMON | {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
CONFIGS = {
    "llama": t.LlamaConfig(**SIZES, intermediate_size=192),
    "gpt2": t.GPT2Config(**COMMON, n_embd=64, n_inner=96, n_layer=1, n_head=2, n_positions=32),
    "qwen3-moe": t.Qwen3MoeConfig(**SIZES, head_dim=32, num_experts=2, num_experts_per_tok=2, moe_intermediate_size=64),
    "gpt-oss": t.GptOssConfig(**SIZES, head_dim=32, intermediate_size=96, num_local_experts=2, num_experts_per_tok=2),
}
CASES = [f"llama.{name}" for name in MAKERS if name != "mxfp4"]
CASES += ["gpt2.bnb-fp4", "qwen3-moe.awq-int4", "qwen3-moe.fp8-block", "gpt-oss.mxfp4"]


def write(case: str, work: Path) -> None:
    family, name = case.split(".")
    torch.manual_seed(0)
    t.AutoModelForCausalLM.from_config(CONFIGS[family]).half().save_pretrained(work / "source")
    add_tokenizer(work / "source")
    theirs, tokens = make(name, work / "source", work / "out"), torch.tensor([[5, 30, 17, 19, 3, 8]])
    (HERE / case).mkdir(parents=True, exist_ok=True)
    for file in (work / "out" / name for name in KEPT if (work / "out" / name).exists()):
        shutil.copyfile(file, HERE / case / file.name)
    logits = theirs(tokens).logits.detach()
    save_file({"tokens": tokens, "logits": logits}, HERE / case / "expected.safetensors")


if __name__ == "__main__":
    for case in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as work:
            write(case, Path(work))
