"""Decoding with and without tokens drafted from the prompt, on tasks that quote it and on some that do not.

    python -m benchmarks.drafting HuggingFaceTB/SmolLM2-1.7B-Instruct

The two take turns in one process, and medians are reported.
"""

import argparse
import os
import statistics

import transformers
from rich.console import Console
from rich.table import Table

import lowvram
from lowvram.timing import token_times

NOTE = (
    "The ferry to the island leaves at seven in the morning, and comes back before dark. In winter it runs only when "
    "the wind allows, so the harbour office puts a notice on its door each evening. Bicycles travel free, but cars "
    "must be booked a week ahead. There is one shop on the island, which closes at noon on Saturdays, and the "
    "lighthouse can be climbed by anyone who asks the keeper for the key. Visitors are asked to take their rubbish "
    "home, and to keep dogs on a lead while the terns are nesting."
)
CODE = """def summarize(orders):
    total = 0
    largest = None
    for order in orders:
        if order.cancelled:
            continue
        total += order.price * order.quantity
        if largest is None or order.price > largest.price:
            largest = order
    average = total / len(orders) if orders else 0
    return {"total": total, "average": average, "largest": largest}
"""
# Each is a request, and the start of its answer.
TASKS = {
    "Quote a text": (f"Repeat this text word for word.\n\n{NOTE}", "The ferry"),
    "Edit a text": (f"Write this text again with 'boat' in place of 'ferry'.\n\n{NOTE}", "The boat"),
    "Edit code": (f"Rename the variable total to amount.\n\n```python\n{CODE}```", "```python\n"),
    "Write a story": ("Write a long story about a baker who moves to the mountains.", ""),
    "Explain": ("Explain at length how vaccines work.", ""),
    "Discuss a text": (f"What would you advise a family that plans this trip?\n\n{NOTE}", ""),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--precision", default="int4")
    parser.add_argument("--tokens", type=int, default=96)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    model = lowvram.load(options.model, precision=options.precision)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)

    def speed(mode: str, request: str, start: str) -> float:
        os.environ["LOWVRAM_DECODING"], turn = mode, [{"role": "user", "content": request}]
        text = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False) + start
        ids = tokenizer(text, add_special_tokens=False, return_tensors="pt").input_ids.to(model.device)
        times = token_times(model, ids, options.tokens, eos_token_id=model.generation_config.eos_token_id)
        return (len(times) - 1) / (times[-1] - times[0])

    speed("drafted", *TASKS["Quote a text"])  # records the steps
    table = Table("Task", "Without, tok/s", "With drafts", "Ratio")
    for name, task in TASKS.items():
        rounds = [[speed(mode, *task) for mode in ("replayed", "drafted")] for _ in range(options.rounds)]
        plain, drafted = map(statistics.median, zip(*rounds, strict=True))
        table.add_row(name, f"{plain:.1f}", f"{drafted:.1f}", f"{drafted / plain:.2f}")
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
