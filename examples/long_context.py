"""Mixtral 8x7B with a context of 32,000 tokens on four A10Gs: 87 GiB of weights, and 88 GiB of memory.

    python examples/long_context.py [MODEL] [--context TOKENS] [--document FILE]

It shows the plan for those cards: int8, experts included, with the whole context counted in. Then it loads the model on
this machine, in one process and with no launcher, and streams an answer about a document.
"""

import argparse
from pathlib import Path

from transformers import AutoTokenizer, TextStreamer

import lowvram

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("model", nargs="?", default="mistralai/Mixtral-8x7B-Instruct-v0.1")
parser.add_argument("--context", type=int, default=32_000)
parser.add_argument("--document", type=Path, default=Path(__file__))
options = parser.parse_args()
print(lowvram.plan(options.model, "4xA10G", context=options.context), end="\n\n")

model, tokenizer = lowvram.load(options.model, context=options.context), AutoTokenizer.from_pretrained(options.model)
chat = [{"role": "user", "content": f"{options.document.read_text(encoding='utf-8-sig')}\n\nWhat is this about?"}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(model.device)
model.generate(
    **inputs, max_new_tokens=60, streamer=TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
)
