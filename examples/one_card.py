"""Llama 3.1 8B on one RTX A5000, which runs out of memory if the model is loaded in float32.

    python examples/one_card.py [MODEL]

It shows which number type suits that card and why, and then loads the model on this machine and has it answer.
"""

import sys

from transformers import pipeline

import lowvram

name = sys.argv[1] if len(sys.argv) > 1 else "meta-llama/Llama-3.1-8B-Instruct"
print(lowvram.advise(name, "A5000"), end="\n\n")

model = lowvram.load(name)
print(model.lowvram_plan, end="\n\n")
chat = [{"role": "user", "content": "What is the capital of France?"}]
generate = pipeline("text-generation", model, tokenizer=name)
print(generate(chat, max_new_tokens=20, do_sample=False)[0]["generated_text"][-1]["content"])
