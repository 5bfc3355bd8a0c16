"""How far other tools' checkpoints are, once lowvram has loaded them, from the tools' own weights in float32.

    python -m benchmarks.imported HuggingFaceTB/SmolLM2-135M-Instruct wikitext-2-test.txt bnb-nf4 awq-int4

lowvram's side is a whole load with default options. It runs once on plain torch, with activations in float as on a GPU,
and once on the CPU kernels, which round them. `other_tools.py` lists the names.
"""

import argparse
import os
import tempfile
import warnings
from functools import partial
from pathlib import Path
from unittest import mock

import transformers

import lowvram
from benchmarks.other_tools import MAKERS, float_model, make
from lowvram.evaluating import logits_in_chunks
from lowvram.quality.metrics import WINDOW_TOKENS, Reference, cut_windows, predictions


def row(name: str, source: Path, original: Reference, work: Path) -> str:
    theirs, own = make(name, source, work / "checkpoint"), Reference(original.windows, work)
    own.record(theirs)
    first_loss = original.score(lambda window: predictions(theirs, window)[0]).kl_divergence
    with warnings.catch_warnings(action="ignore"):
        model = lowvram.load(work / "checkpoint", progress=False)
    plan = model.lowvram_plan
    added = own.score(partial(logits_in_chunks, model)).kl_divergence
    with mock.patch.dict(os.environ, LOWVRAM_KERNELS="torch"):
        by_weights = own.score(lambda window: predictions(model, window)[0]).kl_divergence
    codes = "rounded again" if any("second time" in warning for warning in plan.warnings) else "kept"
    return f"| {name} | {codes} | {plan.bits_per_weight:.2f} | {by_weights:.4f} | {added:.4f} | {first_loss:.4f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("names", nargs="+", choices=MAKERS, metavar="NAME")
    parser.add_argument("--windows", type=int, default=4)
    options = parser.parse_args()
    source = Path(transformers.utils.cached_file(options.model, "model.safetensors")).parent
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    windows = cut_windows(tokenizer, options.text.read_text(), options.windows, WINDOW_TOKENS)
    print("| Checkpoint | Codes | Bits a weight | KL, torch | KL, kernels | The tool's KL from the source |")
    with tempfile.TemporaryDirectory() as folder:
        (original := Reference(windows, Path(folder))).record(float_model(source, {}))
        for name in options.names:
            with tempfile.TemporaryDirectory() as work:
                print(row(name, source, original, Path(work)), flush=True)


if __name__ == "__main__":
    main()
