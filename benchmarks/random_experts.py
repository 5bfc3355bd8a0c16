"""Writes a mixture of experts with random weights, for `cpu_peers` and for llama.cpp's converter.

python -m benchmarks.random_experts FOLDER
"""

import sys

import torch
import transformers

if __name__ == "__main__":
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    config = transformers.Qwen3MoeConfig(
        vocab_size=len(tokenizer), hidden_size=1024, num_hidden_layers=12, num_attention_heads=16,
        num_key_value_heads=4, head_dim=128, num_experts=32, num_experts_per_tok=4, moe_intermediate_size=512,
        norm_topk_prob=True,
    )  # fmt: skip
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(sys.argv[1])
    tokenizer.save_pretrained(sys.argv[1])
