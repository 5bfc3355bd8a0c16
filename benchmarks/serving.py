"""Tokens a second and time to the first token, for one client and for eight: lowvram beside other servers, in one run.

    python -m benchmarks.serving HuggingFaceTB/SmolLM2-1.7B-Instruct --gguf Q4_0.gguf --llama-server llama-server

The servers take turns, with the others suspended. Each client streams one greedy answer to a prompt that is new to it.
Tokens a second are all answers' tokens over the whole time, with the reading of the prompts. Medians are reported.
"""

import argparse
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import count

import psutil
from rich.console import Console
from rich.table import Table

from benchmarks.http_clients import chat, started

TOPICS = ("rivers", "bread", "chess", "glass", "bees", "trains", "maps", "clocks", "salt", "paper", "wool")


def measure(port: int, model: str, clients: int, tokens: int, numbers: count) -> tuple[float, float]:
    def ask(number: int):
        prompt = f"{number}. Write a long essay on the history of {TOPICS[number % len(TOPICS)]}."
        return chat(
            port,
            {"model": model, "messages": [{"role": "user", "content": prompt}], "max_tokens": tokens, "temperature": 0},
        )

    began = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        answers = list(pool.map(ask, [next(numbers) for _ in range(clients)]))
    assert all(answer.finished and answer.tokens for answer in answers), answers
    rate = sum(answer.tokens for answer in answers) / (time.perf_counter() - began)
    return rate, statistics.median(answer.first_token for answer in answers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--gguf", help="the same model as a GGUF file; without it llama.cpp is left out")
    parser.add_argument("--llama-server", default="llama-server", help="llama.cpp's program")
    parser.add_argument("--no-transformers", action="store_true")
    parser.add_argument("--transformers-dtype", default="auto", help="float32 is faster on a CPU without bfloat16")
    parser.add_argument("--precision", default="int4")
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--transformers-rounds", type=int, help="fewer, since it is slow")
    options = parser.parse_args()

    model, clients, context = options.model, options.clients, 256 + options.tokens
    ours = f"-m lowvram serve --precision {options.precision} --batch {clients} --context {context}"
    commands = {f"lowvram {options.precision}": [sys.executable, *ours.split(), model]}
    if options.gguf:
        flags = f"--parallel {clients} --ctx-size {clients * context} --threads {psutil.cpu_count(logical=False)}"
        commands["llama.cpp"] = [options.llama_server, "--model", options.gguf, *flags.split()]
    if not options.no_transformers:
        flags = f"--continuous-batching --dtype {options.transformers_dtype} --cb-max-batch-tokens 512"
        flags += f" --cb-block-size 32 --cb-num-blocks {clients * context // 16}"
        command = f"-m transformers.cli.transformers serve {flags}"
        commands["transformers serve"] = [sys.executable, *command.split(), model]

    results: dict[str, list[tuple[float, ...]]] = {name: [] for name in commands}
    numbers = {name: count() for name in commands}
    with ExitStack() as stack:
        servers = {}
        for name, command in commands.items():
            port, server = servers[name] = stack.enter_context(started(command))
            measure(port, model, clients, 4, numbers[name])
            server.suspend()
        for index in range(options.rounds):
            for name, (port, server) in servers.items():
                if name != "transformers serve" or index < (options.transformers_rounds or options.rounds):
                    server.resume()
                    one, many = (measure(port, model, size, options.tokens, numbers[name]) for size in (1, clients))
                    server.suspend()
                    results[name].append((one[0], many[0], many[0] / one[0], one[1], many[1]))
                    print(name, *(f"{figure:.2f}" for figure in results[name][-1]), file=sys.stderr)
    many = f"{clients} clients"
    table = Table(
        "Server", "1 client, tok/s", f"{many}, tok/s", "Ratio", "First token s, 1", f"First token s, {clients}"
    )
    for name, rounds in results.items():
        table.add_row(name, *(f"{statistics.median(column):.2f}" for column in zip(*rounds, strict=True)))
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
