"""A script under a launcher: each process loads a copy of the model into its share of the cards and the RAM.

torchrun --standalone --nproc-per-node 2 examples/own_script.py MODEL
"""

import os
import sys

from transformers import pipeline

import lowvram

QUESTIONS = ["What is the capital of France?", "What is the capital of Japan?"]

rank, processes = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
model = lowvram.load(sys.argv[1])
print(model.lowvram_plan)
generate = pipeline("text-generation", model, tokenizer=sys.argv[1])
for question in QUESTIONS[rank::processes]:
    answer = generate([{"role": "user", "content": question}], max_new_tokens=12, do_sample=False)
    print(answer[0]["generated_text"][-1]["content"])
