"""lowvram on a card beside its peers, at int4 and with random weights. It needs no network.

    python -m benchmarks.gpu_peers [--config tests/planning/configs/llama-3.1-8b] [--only matmul generate offload]

matmul: one layer's products beside torch's `_weight_int4pack_mm` and cuBLAS in bfloat16, with cold caches.
generate: `lowvram bench`. offload: both lowvram and accelerate are held to --budget on the card.
"""

import argparse
import gc
import statistics

import accelerate
import torch
import torch.nn.functional as F
import transformers
from lowvram.triton_kernels import matmul
from rich.console import Console
from rich.table import Table

import lowvram
from benchmarks.gpu_timing import cold_copies, copies_needed, microseconds
from lowvram.benching import bench
from lowvram.timing import random_prompt, token_times
from lowvram.weights.formats import INT4
from lowvram.weights.packed import pack

ROWS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512)
TORCH_GROUP = 128  # its fastest


def product_times(n: int, k: int) -> list[list[float]]:
    """For each count of rows: ours, torch's int4 and cuBLAS."""
    values = torch.randn(n, k, device="cuda", dtype=torch.bfloat16)
    codes = torch._convert_weight_to_int4pack(torch.randint(256, (n, k // 2), device="cuda", dtype=torch.uint8), 8)
    scales = values.new_ones(k // TORCH_GROUP, n, 2)
    ours = cold_copies(pack(values, INT4))
    theirs = [(codes.clone(), scales.clone()) for _ in range(copies_needed(codes.nbytes))]
    plain = [values.clone() for _ in range(copies_needed(values.nbytes))]

    def at(x: torch.Tensor) -> list[float]:
        return [
            microseconds(lambda weight: matmul.linear(x, weight), ours),
            microseconds(lambda pair: torch._weight_int4pack_mm(x, pair[0], TORCH_GROUP, pair[1]), theirs),
            microseconds(lambda weight: F.linear(x, weight), plain),
        ]

    return [at(values.new_empty(rows, k).normal_()) for rows in ROWS]


def time_matmul(options: argparse.Namespace) -> Table:
    config = transformers.AutoConfig.from_pretrained(options.config)
    width, inner, keys = config.hidden_size, config.intermediate_size, config.num_key_value_heads * config.head_dim
    shapes = (width + 2 * keys, width), (width, width), (2 * inner, width), (width, inner)
    table = Table("Rows", "lowvram µs", "torch int4 µs", "this / ours", "cuBLAS µs", "this / ours")
    totals = torch.tensor([product_times(*shape) for shape in shapes]).sum(0).tolist()
    for rows, (ours, *peers) in zip(ROWS, totals, strict=True):
        table.add_row(
            str(rows), f"{ours:.1f}", *(text for one in peers for text in (f"{one:.1f}", f"{one / ours:.2f}"))
        )
    return table


def time_generate(options: argparse.Namespace) -> str:
    return str(bench(options.config, 512, 256, 5, precision="int4", random_weights=True))


def offloaded_by_accelerate(options: argparse.Namespace) -> torch.nn.Module:
    config = transformers.AutoConfig.from_pretrained(options.config)
    with accelerate.init_empty_weights(include_buffers=False):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    weights = {name: torch.full(like.shape, 1e-3, dtype=like.dtype) for name, like in model.state_dict().items()}
    model.load_state_dict(weights, assign=True)
    limits, whole = {0: options.budget, "cpu": "1000GiB"}, list(model._no_split_modules)
    places = accelerate.infer_auto_device_map(model, limits, no_split_module_classes=whole)
    return accelerate.dispatch_model(model, places, main_device=0, skip_keys=model._skip_keys_device_placement)


def time_offload(options: argparse.Namespace) -> Table:
    ours = lowvram.load(options.config, precision="int4", random_weights=True, max_memory={0: options.budget})
    models, ids = {"lowvram": ours, "accelerate": offloaded_by_accelerate(options)}, random_prompt(ours, 1, 2048)

    def speeds(model: torch.nn.Module, count: int) -> tuple[float, float]:
        first, times = token_times(model, ids, 1)[0], token_times(model, ids[:, :16], count + 1)
        return ids.numel() / first, count / (times[-1] - times[0])

    rounds = [{name: speeds(one, 32 if one is ours else 4) for name, one in models.items()} for _ in range(3)]
    table = Table("System", "Prompt tok/s", "Decoding tok/s", title=ours.lowvram_plan.summary)
    for name in models:
        table.add_row(name, *(f"{statistics.median(one[name][phase] for one in rounds):.1f}" for phase in (0, 1)))
    return table


def main() -> None:
    parts = {"matmul": time_matmul, "generate": time_generate, "offload": time_offload}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--config", default="tests/planning/configs/llama-3.1-8b", help="a Llama's folder")
    parser.add_argument("--budget", default="4GiB")
    parser.add_argument("--only", nargs="*", choices=parts, default=parts)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("there is no NVIDIA card here")
    for name in options.only:
        Console(width=120).print(parts[name](options))
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


if __name__ == "__main__":
    main()
