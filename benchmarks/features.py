"""Each way of running a model, on small and large inputs, through Python and the command line.

    python -m benchmarks.features HuggingFaceTB/SmolLM2-360M-Instruct [--encoder google-bert/bert-base-uncased]

Drafting is off. "First" is a shape's first call; "later" is the faster of two more calls.
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Iterator

import torch
from rich.console import Console
from rich.table import Table

import lowvram
from lowvram.timing import random_prompt, token_times

NEW_TOKENS = 32
# Rows, the prompt's length, and options of `generate`.
CALLS = {
    "greedy": (1, 16, {}),
    "sampling, top-p": (1, 16, {"do_sample": True, "top_p": 0.9, "top_k": 0}),
    "sampling, top-k and a penalty": (1, 16, {"do_sample": True, "top_k": 50, "repetition_penalty": 1.1}),
    "4 beams": (1, 16, {"num_beams": 4}),
    "4 beams after 1,000 tokens": (1, 1000, {"num_beams": 4}),
    **{f"batch {rows}": (rows, 16, {}) for rows in (3, 8, 32)},
    "300 tokens": (1, 300, {}),
    "3,000 tokens": (1, 3000, {}),
}


def generation(model, rows: int, length: int, options: dict) -> list[float]:
    def speeds() -> tuple[float, float]:
        times = token_times(model, random_prompt(model, rows, length), NEW_TOKENS, **options)
        return rows * length / times[0], rows * (len(times) - 1) / (times[-1] - times[0])

    first, *later = (speeds() for _ in range(3 if length < 1000 else 2))
    return [max(one[0] for one in later), first[1], max(one[1] for one in later)]


@torch.no_grad()
def encoding(model, rows: int, length: int) -> float:
    ids, times = random_prompt(model, rows, length), []
    for _ in range(3):
        began = time.perf_counter()
        model(input_ids=ids)
        times.append(time.perf_counter() - began)
    return ids.numel() / min(times)


def lines(options: argparse.Namespace) -> Iterator[tuple[str, list[float]]]:
    for precision in ("int4", "mixed", "int8", "none"):
        model = lowvram.load(options.model, precision=precision)
        for name in CALLS if precision == "int4" else ["300 tokens"]:
            yield f"{precision}, {name}", generation(model, *CALLS[name])
    model = lowvram.load(options.model, precision="int4", kv_cache="int8")
    yield "int4, 3,000 tokens in an int8 cache", generation(model, *CALLS["3,000 tokens"])
    model = lowvram.load(options.translator, precision="int8")
    yield "encoder-decoder, int8, 300 tokens", generation(model, *CALLS["300 tokens"])
    for precision in ("int8", "none"):
        model = lowvram.load(options.encoder, precision=precision, batch=8)
        for rows, length in ((1, 16), (8, 128)):
            yield f"encoder, {precision}, {rows} x {length}", [encoding(model, rows, length)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--encoder", default="distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    parser.add_argument("--translator", default="google/flan-t5-small")
    options, os.environ["LOWVRAM_DECODING"] = parser.parse_args(), "replayed"
    table = Table("Tokens a second", "Prompt", "Decoding, first", "Decoding, later")
    for name, figures in lines(options):
        table.add_row(name, *(f"{figure:,.0f}" for figure in figures))
    Console(width=120).print(table)
    began, command = (
        time.perf_counter(),
        ["run", options.model, "Tell a story.", "--precision", "int4", "--max-new-tokens", "32"],
    )
    subprocess.run([sys.executable, "-m", "lowvram", *command], check=True, capture_output=True)
    print(f"lowvram run, from its start to 32 tokens: {time.perf_counter() - began:.1f} s")


if __name__ == "__main__":
    main()
