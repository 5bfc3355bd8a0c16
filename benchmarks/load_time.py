"""Seconds from a checkpoint to an int4 model: lowvram's first and later loads, beside bitsandbytes and llama.cpp.

    python -m benchmarks.load_time HuggingFaceTB/SmolLM2-1.7B-Instruct --convert convert_hf_to_gguf.py --programs bin

Each runs in a process of its own, and is timed from after its imports. lowvram's first load starts from an empty cache
folder, so it compiles its kernels too. llama.cpp converts, gathers an importance matrix on the same text, and
quantizes to Q4_K_M with it.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path


def timed(work) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def lowvram_load(model: str, cache: str) -> float:
    os.environ["LOWVRAM_CACHE"] = cache
    from lowvram.api import load

    return timed(lambda: load(model, precision="int4", max_memory={"cpu": "1000GiB"}))


def bitsandbytes_load(model: str) -> float:
    import bitsandbytes  # noqa: F401
    import transformers.modeling_utils

    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    return timed(
        lambda: transformers.AutoModelForCausalLM.from_pretrained(model, quantization_config=nf4, device_map="cpu")
    )


def llama_cpp_steps(model: str, convert: Path, programs: Path, work: str) -> list[float]:
    import transformers

    from lowvram.quality.texts import calibration_passages

    folder, threads = Path(transformers.utils.cached_file(model, "config.json")).parent, str(os.cpu_count())
    whole, text, matrix = (f"{work}/{name}" for name in ("f16.gguf", "text", "matrix.gguf"))
    Path(text).write_text("\n\n".join(calibration_passages("auto")), encoding="utf-8")
    commands = (
        [sys.executable, convert, folder, "--outtype", "f16", "--outfile", whole],
        [programs / "llama-imatrix", "-m", whole, "-f", text, "-o", matrix, "-c", "256", "-t", threads, "--no-ppl"],
        [programs / "llama-quantize", "--imatrix", matrix, whole, f"{work}/small.gguf", "Q4_K_M", threads],
    )
    return [timed(partial(subprocess.run, command, check=True, capture_output=True)) for command in commands]


def apart(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--convert", type=Path, help="llama.cpp's convert_hf_to_gguf.py; without it that is left out")
    parser.add_argument("--programs", type=Path, default=Path(), help="the folder of llama-imatrix and llama-quantize")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        peer = apart(bitsandbytes_load, options.model)
        first, later = (apart(lowvram_load, options.model, work) for _ in range(2))
        print(f"lowvram, first load {first:.1f} s; later load {later:.1f} s")
        print(f"bitsandbytes NF4 {peer:.1f} s; later load / this {later / peer:.2f}")
        if options.convert:
            steps = apart(llama_cpp_steps, options.model, options.convert, options.programs, work)
            print(
                f"llama.cpp {' + '.join(f'{step:.1f}' for step in steps)} s; first load / this {first / sum(steps):.2f}"
            )


if __name__ == "__main__":
    main()
