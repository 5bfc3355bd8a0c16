"""Many clients for a long time, some leaving in mid-answer: how each request ends, and the server's memory.

    python -m benchmarks.soak HuggingFaceTB/SmolLM2-135M-Instruct --budget 400MiB

As for a load, memory is counted from after the imports, which are measured in a process of their own. Linux only.
The exit status is 1 if the budget is passed, or a request ends in anything but an answer, a 429 or its client leaving.
"""

import argparse
import json
import random
import re
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.http_clients import chat, get, started
from lowvram.planning.options import parse_size

IMPORTS = "import lowvram.cli, lowvram.answering, lowvram.serving.server; print(open('/proc/self/status').read())"
WORDS = "river bread chess glass bees trains maps clocks salt paper wool stone".split()  # noqa: SIM905
OUTCOMES = {"answer", "429", "left"}


def mib(status: str, field: str) -> float:
    return int(re.search(rf"{field}:\s+(\d+)", status)[1]) / 1024


def client(port: int, seed: int, over: threading.Event) -> Counter[str]:
    chance, outcomes = random.Random(seed), Counter[str]()
    while not over.is_set():
        words = " ".join(chance.choices(WORDS, k=chance.choice([3, 10, 30, 200])))
        body = {"messages": [{"role": "user", "content": f"Write a story with these words: {words}"}]}
        body |= {"max_tokens": chance.choice([8, 32, 64, 400]), "temperature": chance.choice([0, 1]), "top_p": 0.9}
        body |= {"response_format": {"type": "json_object"}} if chance.random() < 0.1 else {}
        leave_after = chance.randrange(12) if chance.random() < 0.3 else None
        try:
            done = chat(port, body, leave_after)
            left = done.status == 200 and leave_after is not None
            outcome = "answer" if done.finished else "left" if left else str(done.status)
            outcomes["tokens"] += done.tokens
        except OSError as error:
            outcome = repr(error)
        outcomes[outcome] += 1
        time.sleep(chance.uniform(1, 3) if outcome == "429" else 0)
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--budget", required=True, help="as in 400MiB")
    parser.add_argument("--context", default="1024")
    parser.add_argument("--precision", default="int8")
    parser.add_argument("--clients", type=int, default=50)
    parser.add_argument("--seconds", type=int, default=600)
    options = parser.parse_args()

    imports = mib(
        subprocess.run([sys.executable, "-c", IMPORTS], capture_output=True, text=True, check=True).stdout, "VmRSS"
    )
    flags = f"--max-memory cpu={options.budget} --context {options.context} --precision {options.precision}"
    command = [sys.executable, "-m", "lowvram", "serve", options.model, *flags.split()]
    with (
        started([*command, "--max-requests", str(options.clients // 2)]) as (port, server),
        ThreadPoolExecutor(options.clients) as pool,
    ):
        for what, words in (("A prompt of 1 MB", 200_000), ("A body of 20 MB", 4_000_000)):
            began = time.perf_counter()
            refusal = chat(port, {"messages": [{"role": "user", "content": "word " * words}]})
            print(f"{what}: {refusal.status} after {time.perf_counter() - began:.2f} s.")
        over, status = threading.Event(), Path(f"/proc/{server.pid}/status")
        clients = [pool.submit(client, port, seed, over) for seed in range(options.clients)]
        try:
            for second in range(1, options.seconds + 1):  # counted, so that time spent suspended is left out
                time.sleep(1)
                if second % 60 == 0:
                    print(f"{mib(status.read_text(), 'VmRSS') - imports:.0f} MiB", end=", ", flush=True)
        finally:
            over.set()
        outcomes = sum((one.result() for one in clients), Counter[str]())
        time.sleep(2)
        info, peak = json.loads(get(port, "/info")), mib(status.read_text(), "VmHWM") - imports
    tokens, budget = outcomes.pop("tokens", 0), parse_size("--budget", options.budget) / 2**20
    print(f"\nRequests: {dict(outcomes)}, with {tokens:,} tokens answered; {info['requests']} left in the server.")
    print(f"Pool: {info['max_batch_total_tokens']:,} tokens. Plan: {info['planned_bytes']['cpu'] / 2**20:.0f} MiB.")
    print(f"Peak: {peak:.0f} MiB over the imports' {imports:.0f}, of a budget of {budget:.0f}.")
    sys.exit(peak > budget or bool(set(outcomes) - OUTCOMES) or info["requests"] > 0)


if __name__ == "__main__":
    main()
