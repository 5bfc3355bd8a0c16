"""Decoding under a RAM budget that holds only a part of the weights: lowvram beside accelerate's disk offload.

    lowvram quantize HuggingFaceTB/SmolLM2-1.7B-Instruct saved --precision int4
    python -m benchmarks.disk_tier HuggingFaceTB/SmolLM2-1.7B-Instruct --saved saved --budget 500MiB

Without --saved, lowvram quantizes into an offload folder. The peak is of memory that the system cannot drop (RssAnon),
from after the imports. Both systems map files, which stay in the file cache if the machine has room. Linux only.
"""

import argparse
import tempfile
import threading
import time

from benchmarks.load_time import apart
from benchmarks.ram_budget import status_mib

QUESTION = [{"role": "user", "content": "Why is the sky blue?"}]


def run(system: str, options: argparse.Namespace, tokens: int) -> tuple[float, float, str]:
    import transformers

    from lowvram.api import load

    tokenizer, times = transformers.AutoTokenizer.from_pretrained(options.model), []
    inputs = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt")
    sizes = [status_mib("RssAnon")]

    def watch() -> None:
        while not time.sleep(0.02):
            sizes.append(status_mib("RssAnon"))

    class Clock:
        put = staticmethod(lambda _: times.append(time.perf_counter()))
        end = staticmethod(lambda: None)

    threading.Thread(target=watch, daemon=True).start()
    with tempfile.TemporaryDirectory() as folder:
        limits = {"max_memory": {"cpu": options.budget}, "offload_folder": folder}
        if system == "lowvram":
            model = load(options.saved or options.model, context=options.context, **limits)
        else:
            model = transformers.AutoModelForCausalLM.from_pretrained(options.model, device_map="auto", **limits)
        lengths = {"max_new_tokens": tokens + 1, "min_new_tokens": tokens + 1}
        answer = model.generate(**inputs, do_sample=False, streamer=Clock(), **lengths)[0, -tokens - 1 :]
    return tokens / (times[-1] - times[1]), max(sizes) - sizes[0], tokenizer.decode(answer[:12])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--saved", help="the folder that `lowvram quantize` wrote for it")
    parser.add_argument("--budget", default="500MiB")
    parser.add_argument("--context", type=int, default=512)
    parser.add_argument("--tokens", type=int, default=32)
    options = parser.parse_args()
    rows = {system: apart(run, system, options, options.tokens) for system in ("lowvram", "accelerate")}
    print("| System | Peak MiB | Decoding tokens/s | lowvram / this | Answer |")
    for system, (speed, peak, answer) in rows.items():
        print(f"| {system} | {peak:,.0f} | {speed:.2f} | {rows['lowvram'][0] / speed:.1f} | {answer!r} |")


if __name__ == "__main__":
    main()
