"""The peak of resident memory against the plan, through a load and a prompt of the whole context, on the CPU.

    python -m benchmarks.ram_budget HuggingFaceTB/SmolLM2-360M-Instruct 512:420MiB 2048:500MiB 8192:600MiB

Each CONTEXT:BUDGET runs in a process of its own. The peak is counted from after `import lowvram.api`. Linux only.
"""

import argparse
import json
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from rich.console import Console
from rich.table import Table

NEW_TOKENS = 32  # enough for the step to be replayed, as the plan allows for


def status_mib(field: str) -> float:
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def run(model_id: str, context: int, budget: str, warm: bool) -> dict:
    import torch

    from lowvram.api import load

    def load_and_generate(length: int):
        model = load(model_id, context=context, max_memory={"cpu": budget})
        loaded = status_mib("VmHWM")
        model.generate(torch.randint(100, 20000, (1, length)), max_new_tokens=NEW_TOKENS, min_new_tokens=NEW_TOKENS)
        return model.lowvram_plan, loaded

    if warm:
        load_and_generate(4)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status_mib("VmRSS")
    plan, loaded = load_and_generate(context - NEW_TOKENS)
    peak, planned = status_mib("VmHWM") - before, plan.devices[0].total / 2**20
    sizes = {"Plan MiB": round(planned), "Load MiB": round(loaded - before), "Peak MiB": round(peak)}
    job = {"Context": context, "Budget": budget, "Weights, cache": f"{plan.precision}, {plan.kv_cache}"}
    return job | sizes | {"Peak / plan": round(peak / planned, 3)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("jobs", nargs="+", metavar="CONTEXT:BUDGET")
    parser.add_argument("--warm", action="store_true", help="measure a process's second load")
    parser.add_argument("--json", action="store_true")
    options, rows = parser.parse_args(), []
    for context, budget in (job.split(":") for job in options.jobs):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            rows.append(process.submit(run, options.model, int(context), budget, options.warm).result())
    table = Table(*rows[0])
    for row in rows:
        table.add_row(*map(str, row.values()))
    print(json.dumps(rows)) if options.json else Console(width=120).print(table)


if __name__ == "__main__":
    main()
