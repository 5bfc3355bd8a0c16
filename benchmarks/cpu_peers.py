"""Load memory, prefill and decode on the CPU: lowvram beside llama.cpp and bitsandbytes, in one run.

    python -m benchmarks.cpu_peers HuggingFaceTB/SmolLM2-1.7B-Instruct --gguf model-Q4_0.gguf

Each system lives in a process of its own. They take turns, with equal threads, and medians are reported. A shared
machine changes its speed within seconds, so a ratio is the median of those within each turn.
With --budget, lowvram and accelerate's disk offload are both held to that much RAM.
It needs llama-cpp-python, built for this CPU.
"""

import argparse
import math
import multiprocessing
import os
import random
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import NamedTuple
from unittest import mock

import numpy as np
import psutil
from rich.console import Console
from rich.table import Table

PREFILL_TOKENS, DECODE_PROMPT_TOKENS = 512, 16


class Round(NamedTuple):
    """lowvram's tokens a second, and the machine's speed at that time."""

    prefill: float
    decode: float
    read: float  # bytes a second
    rates: tuple  # the planner's


def spread(values) -> str:
    """The median, and the middle half."""
    low, median, high = np.percentile(values, (25, 50, 75))
    return "not timed" if math.isnan(median) else f"{median:.2f} ({low:.2f} to {high:.2f})"


def prompt(length: int) -> list[int]:
    return random.Random(length).choices(range(100, 20000), k=length)


class Transformers:
    """A model that is timed through plain `generate`."""

    def __init__(self, options: argparse.Namespace) -> None:
        import torch
        import transformers.modeling_utils

        torch.set_num_threads(options.threads)
        self.auto = transformers.AutoModelForCausalLM

    def token_times(self, tokens: list[int], count: int, cached: int = 0) -> list[float]:
        """The first `cached` tokens are run once, and then kept."""
        import torch

        from lowvram.timing import token_times

        ids, options = torch.tensor([tokens]), {}
        if cached:
            if not hasattr(self, "cache"):
                first = self.model.generate(ids[:, :cached], max_new_tokens=1, return_dict_in_generate=True)
                self.cache = first.past_key_values
            self.cache.crop(cached)
            options = {"past_key_values": self.cache}
        return token_times(self.model, ids, count, **options)


class LowVram(Transformers):
    """With drafting off."""

    def load(self, options: argparse.Namespace) -> None:
        import lowvram

        os.environ["LOWVRAM_DECODING"], self.cached = "replayed", options.cached
        context = 512 if options.budget else options.cached + 1024
        limits = {"max_memory": {"cpu": options.budget or "1000GiB"}, "context": context}
        self.model = lowvram.load(options.model, precision=options.precision, kv_cache=options.kv_cache, **limits)

    def _outside_kernels(self) -> float:
        """Seconds a token."""
        from lowvram.replay.program import Program

        inside, run = [], Program.run

        def timed(call) -> None:
            began = time.perf_counter()
            call()
            inside.append(time.perf_counter() - began)

        def clocked(program, *given, **how):
            with mock.patch.object(program, "calls", [partial(timed, call) for call in program.calls]):
                return run(program, *given, **how)

        def outside() -> float:
            inside.clear()
            times = self.token_times(prompt(DECODE_PROMPT_TOKENS), 65)
            return (times[-1] - times[0] - sum(inside)) / 64

        with mock.patch.object(Program, "run", clocked):
            return statistics.median(outside() for _ in range(3))

    def remarks(self, rounds: list[Round]) -> list[str]:
        from lowvram.benching import estimates
        from lowvram.planning.cpu_rates import usual_rates
        from lowvram.planning.speeds import bytes_read

        def compared(rates: Callable[[Round], tuple]) -> str:
            ratios = [np.divide(estimates(self.model, rates(one)), (one.decode, one.prefill)) for one in rounds]
            decode, prefill = map(spread, zip(*ratios, strict=True))
            return f"prefill {prefill}, decode {decode}"

        room = self.model.lowvram_runtime.room
        size = bytes_read(room.needs, room.places, 1, self.cached + DECODE_PROMPT_TOKENS + 32)["cpu"]
        ours, plain = np.array([(one.decode * size, one.read) for one in rounds]).T / 1e9
        estimated = [
            f"The plan's estimate / measured, from usual rates: {compared(lambda _: usual_rates())}",
            f"From rates timed in each round, as by `lowvram bench`: {compared(lambda one: one.rates)}",
        ]
        return [
            f"GB/s: lowvram {spread(ours)}, plain reads {spread(plain)}, ours / those {spread(ours / plain)}",
            f"Outside the kernels: {1000 * self._outside_kernels():.2f} ms a token",
            *([] if self.cached else estimated),  # estimates are for a short cache
        ]


class BitsAndBytes(Transformers):
    def load(self, options: argparse.Namespace) -> None:
        import torch
        from transformers import BitsAndBytesConfig

        # Its fast CPU kernel needs AVX-512 with bf16. Without that, fp32 is its quicker choice.
        dtype = torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
        nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
        self.model = self.auto.from_pretrained(options.model, quantization_config=nf4, dtype=dtype, device_map="cpu")


class Accelerate(Transformers):
    """What does not fit is mapped from the checkpoint, which here stays in the system's file cache."""

    def load(self, options: argparse.Namespace) -> None:
        self.folder = tempfile.TemporaryDirectory()
        limits = {"max_memory": {"cpu": options.budget}, "offload_folder": self.folder.name}
        self.model = self.auto.from_pretrained(options.model, device_map="auto", **limits)


class LlamaCpp:
    """Timed on `eval` alone, so it pays for no sampling."""

    def __init__(self, options: argparse.Namespace) -> None:
        from llama_cpp import Llama

        self.kind = Llama

    def load(self, options: argparse.Namespace) -> None:
        threads = {"n_threads": options.threads, "n_threads_batch": options.threads}
        context = options.cached + 1024
        self.model = self.kind(options.gguf, n_ctx=context, flash_attn=options.flash_attn, verbose=False, **threads)

    def token_times(self, tokens: list[int], count: int, cached: int = 0) -> list[float]:
        kept = self.model.n_tokens = cached if self.model.n_tokens >= cached else 0
        times, began = [], time.perf_counter()
        for step in [tokens[kept:], *([token] for token in prompt(count - 1))]:
            self.model.eval(step)
            times.append(time.perf_counter() - began)
        return times


_system = None


def start(kind: type, options: argparse.Namespace) -> tuple[float, float]:
    """Seconds to load and give a first token, and the MiB by which that raised the peak RSS over the imports'."""
    global _system
    _system = kind(options)
    before, began = psutil.Process().memory_info().rss, time.perf_counter()
    _system.load(options)
    _system.token_times(prompt(4), 1)
    return time.perf_counter() - began, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before) / 2**20


def prefill_speed(_decode_tokens: int, _cached: int) -> float:
    return PREFILL_TOKENS / _system.token_times(prompt(PREFILL_TOKENS), 1)[0]


def decode_speed(tokens: int, cached: int) -> float:
    times = _system.token_times(prompt(cached + DECODE_PROMPT_TOKENS), tokens + 1, cached)
    return tokens / (times[-1] - times[0])


def machine() -> tuple[float, tuple]:
    """The speed of plain reads, and the planner's rates."""
    import torch

    from lowvram.timing import cpu_rates, read_speeds

    return statistics.median(read_speeds(torch.device("cpu"))), cpu_rates()


def remarks(rounds: list[Round]) -> list[str]:
    return _system.remarks(rounds)


def beside_ours(turns: list[dict[str, float]], name: str) -> tuple[str, str]:
    """A system's median speed, and the first system's ratios to it."""
    if not turns:
        return "", ""
    ratios = [next(iter(turn.values())) / turn[name] for turn in turns]
    return f"{statistics.median(turn[name] for turn in turns):.2f}", spread(ratios)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--gguf", help="the same model as a GGUF file; without it llama.cpp is left out")
    parser.add_argument("--precision", default="int4")
    parser.add_argument("--kv-cache", default="auto")
    parser.add_argument("--cached", type=int, default=0, help="tokens in the cache before decoding")
    parser.add_argument("--budget", help="as in 1.5GiB")
    parser.add_argument("--decode-only", action="store_true")
    parser.add_argument("--bitsandbytes", action="store_true", help="time its NF4 too")
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--turns", type=int, default=2, help="of decoding, in each round")
    options = parser.parse_args()

    systems = {f"lowvram {options.precision}": (LowVram, options, 64)}
    for flash_attn in (False, True) if options.gguf else ():  # either can be the faster
        name = f"llama.cpp, flash attention {'on' if flash_attn else 'off'}"
        systems[name] = LlamaCpp, argparse.Namespace(**vars(options), flash_attn=flash_attn), 64
    if options.bitsandbytes:
        systems["bitsandbytes NF4"] = BitsAndBytes, options, 8
    if options.budget:
        systems["accelerate, disk offload"] = Accelerate, options, 8
    workers = {name: ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for name in systems}
    loads = {name: workers[name].submit(start, *system[:2]).result() for name, system in systems.items()}
    (ours, first), prefills, decodes, rounds = next(iter(workers.items())), [], [], []

    def turn(speed: Callable[[int, int], float], count: int) -> dict[str, float]:
        """Each system goes first in its turn."""
        names = np.roll(list(systems), count)
        found = {name: workers[name].submit(speed, systems[name][2], options.cached).result() for name in names}
        return {name: found[name] for name in systems}

    for _ in range(options.rounds):
        if not (options.decode_only or options.cached):
            prefills.append(turn(prefill_speed, len(prefills)))
        speeds = first.submit(machine).result()
        for _ in range(options.turns):
            decodes.append(turn(decode_speed, len(decodes)))
        decode = statistics.median(one[ours] for one in decodes[-options.turns :])
        rounds.append(Round(prefills[-1][ours] if prefills else math.nan, decode, *speeds))

    table = Table("System", "Load s", "Peak MiB", "Prefill tok/s", "ours / this", "Decode tok/s", "ours / this")
    for name, (seconds, peak) in loads.items():
        table.add_row(name, f"{seconds:.1f}", f"{peak:,.0f}", *beside_ours(prefills, name), *beside_ours(decodes, name))
    Console(width=140).print(table)
    print(*first.submit(remarks, rounds).result(), sep="\n")
    for worker in workers.values():
        worker.shutdown()


if __name__ == "__main__":
    main()
