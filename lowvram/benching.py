"""What `lowvram bench` does: loads a model, and times it beside its plan's estimates and the machine's limit."""

import os
import statistics
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any
from unittest import mock

import psutil
import torch

from lowvram.api import load
from lowvram.errors import OptionError
from lowvram.generation.decoding import chosen_mode
from lowvram.loading.progress import progress_bar
from lowvram.loading.text_files import reads_text
from lowvram.planning import speeds
from lowvram.planning.cpu_rates import CpuRates, keep_rates, known_rates
from lowvram.planning.devices import size_text
from lowvram.planning.hardware import device_here, free_memory
from lowvram.planning.memory import IN_RAM
from lowvram.planning.options import whole_number
from lowvram.planning.search import Layout
from lowvram.survey import survey
from lowvram.timing import cpu_rates, median_rates, random_prompt, read_speeds, token_times

SAMPLE_SECONDS = 0.01
LEAST_SPARE = 2**28  # bytes for timing the CPU's rates: fewer might be read from its caches
SHORT_PROMPT = 16  # before the tokens that time decoding


@dataclass(frozen=True)
class DeviceFigures:
    device: str
    planned_bytes: int
    peak_bytes: int
    read_bytes_per_second: float  # in decoding, over the whole step
    limit_bytes_per_second: float


@dataclass(frozen=True)
class Bench:
    model: str
    summary: str
    batch: int
    prompt_tokens: int
    load_seconds: float
    first_token_seconds: float
    prefill_tokens_per_second: float
    estimated_prefill_tokens_per_second: float
    decode_tokens_per_second: float | None  # None for a model that does not generate
    estimated_decode_tokens_per_second: float
    devices: tuple[DeviceFigures, ...]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        def speed(name: str, measured: float, estimate: float) -> str:
            return f"{name:<13}{measured:,.1f} tokens/s (the plan says {estimate:,.1f})"

        lines = [f"{self.model}: {self.summary}, batch {self.batch:,}", "", f"{'Load':<13}{self.load_seconds:.1f} s"]
        lines += [f"{'First token':<13}{self.first_token_seconds:.2f} s after a prompt of {self.prompt_tokens:,}"]
        lines += [speed("Prompt", self.prefill_tokens_per_second, self.estimated_prefill_tokens_per_second)]
        if self.decode_tokens_per_second:
            lines += [speed("Decoding", self.decode_tokens_per_second, self.estimated_decode_tokens_per_second)]
        for one in self.devices:
            lines += [
                f"{one.device:<13}peak {size_text(one.peak_bytes)} (the plan says {size_text(one.planned_bytes)})"
            ]
            if one.read_bytes_per_second:
                lines[-1] += (
                    f"; reads {one.read_bytes_per_second / 1e9:,.1f} of {one.limit_bytes_per_second / 1e9:,.1f} GB/s"
                )
        return "\n".join(lines)


@contextmanager
def _watching_ram() -> Iterator[list[int]]:
    """Its one item is the most that the process has grown by."""
    process, ended = psutil.Process(), threading.Event()
    before, rise = process.memory_info().rss, [0]

    def watch() -> None:
        while not ended.wait(SAMPLE_SECONDS):
            rise[0] = max(rise[0], process.memory_info().rss - before)

    (watcher := threading.Thread(target=watch, daemon=True)).start()
    try:
        yield rise
    finally:
        ended.set()
        watcher.join()


@torch.no_grad()
def _round(model: Any, prompt_tokens: int, new_tokens: int, seed: int) -> tuple[float, float]:
    """Seconds to the first token, and for each later one."""
    plan = model.lowvram_plan
    ids, began = random_prompt(model, plan.batch, prompt_tokens, seed), time.perf_counter()
    if not model.can_generate():
        model(input_ids=ids)[0].flatten()[0].item()
        return time.perf_counter() - began, 0
    first, times = token_times(model, ids, 1)[0], token_times(model, ids[:, :SHORT_PROMPT], new_tokens)
    return first, (times[-1] - times[0]) / (new_tokens - 1)


def _spare(device: str) -> int:
    return max(2**20, (free_memory(device) or 0) // 2)


def estimates(model: Any, cpu: CpuRates) -> tuple[float, float]:
    """The plan's for decoding and for a prompt, on a CPU of these rates."""
    plan, room = model.lowvram_plan, model.lowvram_runtime.room
    devices = {use.device: device_here(use.device, use.tuned, cpu) for use in plan.devices}
    cards = tuple(device for name, device in devices.items() if name not in IN_RAM)
    return speeds.estimate(Layout(room.needs, cards, room.places, plan.job, plan.streams), devices)


def bench(model_id: str, prompt_tokens: int, new_tokens: int, rounds: int, **options: Any) -> Bench:
    """`options` are `load`'s. Both lengths are cut to the plan's context."""
    for name, value in {"prompt-tokens": prompt_tokens, "new-tokens": new_tokens, "rounds": rounds}.items():
        whole_number(name, value)
    options = options | {"text_only": True}
    if not reads_text((found := survey(model_id, options)).architecture.skeleton):
        raise OptionError(f"{model_id} is a {found.architecture.model_class.__name__}, which does not read text.")
    # Random prompts make a model repeat itself, and drafts would flatter it.
    with mock.patch.dict(os.environ, LOWVRAM_DECODING=chosen_mode().replace("drafted", "replayed")):
        with _watching_ram() as rise:
            began, model = time.perf_counter(), load(model_id, progress=True, **options)
            load_seconds, plan = time.perf_counter() - began, model.lowvram_plan
            lengths = max(1, min(prompt_tokens, plan.context - 1)), max(2, min(new_tokens, plan.context - SHORT_PROMPT))
            _round(model, *lengths, 0)  # which also records the decoding step
        on_cpu = any(use.device == "cpu" and use.tuned and use.layers for use in plan.devices)
        times_cpu, timed, rates = on_cpu and _spare("cpu") >= LEAST_SPARE, [], []
        with progress_bar("Timing", rounds, True) as done:
            for seed in range(rounds):
                timed.append(_round(model, *lengths, seed + 1))
                if times_cpu:
                    rates.append(cpu_rates(_spare("cpu")))
                done(1)
    cpu = median_rates(rates) if rates else known_rates()
    if rates:
        keep_rates(cpu)
    decoding, prompt = estimates(model, cpu)
    first, later = (statistics.median(times) for times in zip(*timed, strict=True))
    room, devices = model.lowvram_runtime.room, []
    read = speeds.bytes_read(room.needs, room.places, plan.batch, SHORT_PROMPT + lengths[1] // 2)
    for use in (use for use in plan.devices if use.device.startswith(("cpu", "cuda"))):
        peak = rise[0] if use.device == "cpu" else torch.cuda.max_memory_reserved(use.device)
        limit = max(read_speeds(torch.device(use.device), _spare(use.device)))
        devices.append(DeviceFigures(use.device, use.total, peak, later and read[use.device] / later, limit))
    return Bench(
        found.name, plan.summary, plan.batch, lengths[0], load_seconds, first,
        plan.batch * lengths[0] / first, prompt,
        plan.batch / later if later else None, decoding, tuple(devices),
    )  # fmt: skip
