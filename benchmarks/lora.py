"""QLoRA on the CPU: loss, step time and peak memory, on lowvram's int4 beside bitsandbytes' NF4.

    python -m benchmarks.lora HuggingFaceTB/SmolLM2-135M-Instruct wikitext-2-test.txt

Both take the same batches from the same adapter, of rank 8 on every linear layer, after PEFT's
`prepare_model_for_kbit_training`. Each lives in a process of its own, and they take their steps in turn. Memory is
counted from after the imports. Linux only.
"""

import argparse
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.ram_budget import status_mib


class Training:
    def __init__(self, system: str, options: argparse.Namespace) -> None:
        import bitsandbytes  # noqa: F401
        import peft
        import torch
        import transformers

        from lowvram.api import load

        ids = transformers.AutoTokenizer.from_pretrained(options.model)(options.text.read_text()[:200_000]).input_ids
        self.batches = torch.tensor(ids).split(options.tokens)
        self.before = status_mib("VmRSS")
        if system == "lowvram":
            model = load(options.model, precision="int4", max_memory={"cpu": "1000GiB"})
        else:
            dtype = getattr(torch, system)
            nf4 = transformers.BitsAndBytesConfig(
                load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
            )
            model = transformers.AutoModelForCausalLM.from_pretrained(
                options.model, quantization_config=nf4, device_map="cpu"
            )
        torch.manual_seed(0)
        lora = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
        self.model = peft.get_peft_model(peft.prepare_model_for_kbit_training(model), lora).train()
        self.optimizer = torch.optim.AdamW([weight for weight in self.model.parameters() if weight.requires_grad], 5e-4)
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak, so that it is the training's

    def loss(self, batch: int):
        ids = self.batches[batch][None]
        return self.model(input_ids=ids, labels=ids, use_cache=False).loss


_training = None


def start(system: str, options: argparse.Namespace) -> None:
    global _training
    _training = Training(system, options)


def step(index: int) -> float:
    began = time.perf_counter()
    _training.loss(index).backward()
    _training.optimizer.step()
    _training.optimizer.zero_grad()
    return time.perf_counter() - began


def held_out_loss() -> float:
    import torch

    with torch.no_grad():
        return statistics.mean(_training.loss(batch).item() for batch in (-2, -3))


def peak() -> float:
    return status_mib("VmHWM") - _training.before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--tokens", type=int, default=256, help="in a step")
    parser.add_argument("--compute", nargs="+", default=["bfloat16", "float32"], help="bitsandbytes' types")
    options = parser.parse_args()
    systems = {"lowvram int4": "lowvram"} | {f"bitsandbytes NF4, {kind}": kind for kind in options.compute}
    workers = {name: ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for name in systems}

    def each(function, *arguments) -> dict:
        return {name: worker.submit(function, *arguments).result() for name, worker in workers.items()}

    for started in [workers[name].submit(start, system, options) for name, system in systems.items()]:
        started.result()
    first, steps = each(held_out_loss), [each(step, index) for index in range(options.steps)]
    peaks, last = each(peak), each(held_out_loss)
    print("| System | Held-out loss before | After | Step s | Peak MiB |")
    for name in systems:
        seconds = statistics.median(one[name] for one in steps)
        print(f"| {name} | {first[name]:.3f} | {last[name]:.3f} | {seconds:.2f} | {peaks[name]:,.0f} |")


if __name__ == "__main__":
    main()
