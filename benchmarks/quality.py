"""KL divergence from the float32 model against size: lowvram beside bitsandbytes, optimum-quanto and llama.cpp.

    python -m benchmarks.quality HuggingFaceTB/SmolLM2-360M-Instruct wikitext-2-test.txt --work /tmp/quality

Rows named "lowvram PRECISION" are whole loads: the head is quantized, and they run on the real kernels and cache. In
the others, each decoder matrix is quantized by the tool's own code and turned back to float32, and nothing else is
rounded. llama.cpp's importance matrix is the mean square of each input on lowvram's calibration text.

Results are kept in the work folder, so a run can be resumed, or limited with --only. --plot draws them.
"""

import argparse
import ctypes
import json
from collections import defaultdict
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path

import torch
import transformers

import lowvram
from lowvram.evaluating import logits_in_chunks
from lowvram.generation import crowd
from lowvram.generation.prompts import encode_passage
from lowvram.planning.packing import first_true
from lowvram.planning.tensors import list_weights
from lowvram.quality.calibration import SEQUENCE_TOKENS
from lowvram.quality.metrics import WINDOW_TOKENS, Reference, cut_windows, predictions
from lowvram.quality.texts import calibration_passages, read_text
from lowvram.weights.selection import Role
from lowvram.weights.tensor import PackedTensor

GGML_TYPES = {"Q4_0": 2, "Q4_K": 12, "IQ4_NL": 20}


def nf4(weight, _importance):
    import bitsandbytes.functional as bnb

    codes, state = bnb.quantize_4bit(weight, quant_type="nf4")
    return bnb.dequantize_4bit(codes, state), codes.nbytes + state.absmax.nbytes


def bnb_int8(weight, _importance):
    import bitsandbytes.functional as bnb

    codes, scales, _ = bnb.int8_vectorwise_quant(weight.half())
    return bnb.int8_vectorwise_dequant(codes, scales), codes.nbytes + scales.nbytes


def quanto(name, weight, _importance):
    from optimum import quanto

    layer = torch.nn.Sequential(torch.nn.Linear(*weight.shape[::-1], bias=False, dtype=torch.bfloat16))
    layer[0].weight.data = weight.bfloat16()
    quanto.quantize(layer, weights=name)
    quanto.freeze(layer)
    stored = sum(part.nbytes for key, part in layer.state_dict().items() if key.startswith("0.weight"))
    return layer[0].weight.dequantize().float(), stored


def ggml(name, weighted, weight, importance):
    from llama_cpp._ggml import libggml

    (rows, k), kind, address = weight.shape, GGML_TYPES[name], lambda tensor: ctypes.c_void_p(tensor.data_ptr())
    if name == "Q4_K" and k % 256:
        raise ValueError("its widths are no multiple of 256")
    stored, back, count = torch.empty(weight.numel(), dtype=torch.uint8), torch.empty_like(weight), ctypes.c_int64
    libggml.ggml_quantize_chunk.restype = ctypes.c_size_t
    columns = address(importance) if weighted else None
    size = libggml.ggml_quantize_chunk(kind, address(weight), address(stored), count(0), count(rows), count(k), columns)
    getattr(libggml, "dequantize_row_" + name.lower().replace("_k", "_K"))(
        address(stored), address(back), count(rows * k)
    )
    return back, size


ROUND_TRIPS = {
    "bitsandbytes NF4": nf4,
    "bitsandbytes int8": bnb_int8,
    **{f"optimum-quanto {name[1:]}": partial(quanto, name) for name in ("qint4", "qint8")},
    **{
        f"llama.cpp {name}{' with importance' * w}": partial(ggml, name, w)
        for name in GGML_TYPES
        for w in (False, True)
    },
}
LOADS = {
    "lowvram int4": {"precision": "int4"},
    "lowvram int4, uncalibrated": {"precision": "int4", "calibration": False},
    "lowvram int4, int8 cache": {"precision": "int4", "kv_cache": "int8"},
    "lowvram mixed": {"precision": "mixed"},
    **{f"lowvram mixed, in a budget for {bits} bits": bits for bits in (5.0, 6.0, 6.5)},
    "lowvram int8": {"precision": "int8"},
    "lowvram none, int8 cache": {"precision": "none", "dtype": "float32", "kv_cache": "int8"},
}
LAYERS, ONE_ROW = "lowvram int4, layers only", "lowvram int8, a token at a time"
ROWS = [*LOADS, LAYERS, ONE_ROW, *ROUND_TRIPS]


@torch.no_grad()
def logits_one_by_one(model, window):
    cache = model.lowvram_runtime.new_cache(model, window.shape[1])
    first = model(input_ids=window[:, :1].to(model.device), **cache).logits[0]
    return torch.cat(
        [first, *(crowd.step(model, [token], [*cache.values()]) for token in window[0, 1:-1].tolist())]
    ).cpu()


class Bench:
    def __init__(self, options):
        self.name, self.work = options.model, options.work
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(self.name)
        windows = cut_windows(self.tokenizer, read_text("text", options.text), options.windows, WINDOW_TOKENS)
        self.reference = Reference(windows, self.work)
        if not (self.work / str(len(windows) - 1)).exists():
            self.reference.record(self.exact())

    def exact(self):
        return transformers.AutoModelForCausalLM.from_pretrained(self.name, dtype=torch.float32, use_kernels=False)

    @cache  # noqa: B019
    def importance(self):
        file, squares = self.work / "importance", defaultdict(float)
        if not file.exists():
            model = self.exact().model

            def add(name, _module, inputs):
                squares[f"{name}.weight"] += inputs[0][0].square().sum(0)

            for name, module in model.named_modules():
                if isinstance(module, torch.nn.Linear):
                    module.register_forward_pre_hook(partial(add, name))
            sequences = [
                encode_passage(self.tokenizer, text)[:SEQUENCE_TOKENS] for text in calibration_passages("auto")
            ]
            with torch.no_grad():
                for tokens in sequences:
                    model(torch.tensor([tokens]))
            torch.save({name: total / sum(map(len, sequences)) for name, total in squares.items()}, file)
        return {f"model.{name}": values for name, values in torch.load(file).items()}

    def with_layers(self, replace):
        model, size, count = self.exact(), 0, 0
        for weight in (weight for weight in list_weights(model) if weight.role is Role.MATRIX):
            parameter = model.get_parameter(weight.name)
            parameter.data, stored = replace(weight.name, parameter.data.contiguous())
            size, count = size + stored, count + weight.count
        return 8 * size / count, self.reference.score(lambda window: predictions(model, window)[0])

    def loaded(self, options, logits=logits_in_chunks):
        if isinstance(bits := options, float):

            def holds(mib):
                plan = lowvram.plan(self.name, context=WINDOW_TOKENS, max_memory={"cpu": mib * 2**20})
                return plan.fits and plan.bits_per_weight >= bits

            options = {"max_memory": {"cpu": first_true(1, 2**14, holds) * 2**20}}
        model = lowvram.load(self.name, context=WINDOW_TOKENS, **options)
        return model.lowvram_plan.bits_per_weight or 32, self.reference.score(partial(logits, model))

    def measure(self, row):
        if row in LOADS:
            return self.loaded(LOADS[row])
        if row == ONE_ROW:
            return self.loaded({"precision": "int8"}, logits_one_by_one)
        if row == LAYERS:
            ours = dict(lowvram.load(self.name, precision="int4", context=WINDOW_TOKENS).named_parameters())
            return self.with_layers(lambda name, _: (PackedTensor.dequantize(ours[name]), ours[name].nbytes))
        importance = self.importance() if "importance" in row else {}
        return self.with_layers(lambda name, weight: ROUND_TRIPS[row](weight, importance.get(name)))


def plot(results, title, file):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(8, 5), layout="constrained")
    whole = [row for row in results if row.startswith("lowvram") and ("," not in row or "budget" in row)]
    points = sorted((results[row]["bits"], results[row]["kl_divergence"]) for row in whole)
    axes.plot(*zip(*points, strict=True), "o-", color="black", label="lowvram: whole loads, on the real kernels")
    for row, marker in zip((row for row in results if not row.startswith("lowvram")), "sDv^<>PX*h", strict=False):
        axes.scatter(results[row]["bits"], results[row]["kl_divergence"], marker=marker, label=row, alpha=0.8)
    axes.set(
        yscale="log", xlabel="Bits a weight in the decoder layers", ylabel="KL divergence from float32", title=title
    )
    axes.grid(alpha=0.3), axes.legend(fontsize=8)
    figure.savefig(file, dpi=110, metadata={"Software": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--work", type=Path, required=True, help="a folder for this model and text alone")
    parser.add_argument("--windows", type=int, default=16)
    parser.add_argument("--only", nargs="*", choices=ROWS, metavar="ROW")
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    file, bench = options.work / "results.json", Bench(options)
    results = json.loads(file.read_text()) if file.exists() else {}
    for row in ROWS if options.only is None else options.only:
        if row not in results:
            try:
                bits, scores = bench.measure(row)
            except (ImportError, ValueError) as error:
                print(f"{row} is left out: {error}")
                continue
            results[row] = {"bits": bits} | asdict(scores)
            file.write_text(json.dumps(results, indent=1))
    for row, found in results.items():
        figures = "{bits:6.2f} bits  KL {kl_divergence:.4f}  top token {top_token_agreement:.1%}".format(**found)
        print(f"{row:<36}{figures}")
    if options.plot:
        plot(results, options.model, options.plot)


if __name__ == "__main__":
    main()
