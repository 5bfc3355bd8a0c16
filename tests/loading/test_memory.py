"""Resident memory, measured in a process of its own."""

import json
import sys

import pytest
import torch
import transformers

from tests.support.checks import python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

MEASURE = """
import json, pathlib, re, sys, lowvram
def mib(field):
    return int(re.search(field + r":\\s+(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]) / 1024
lowvram.load(sys.argv[1], precision="int4")  # imports and kernels
for folder in sys.argv[2:]:
    pathlib.Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = mib("VmRSS")
    model = lowvram.load(folder, precision="int4")
    excess = mib("VmHWM") - before - model.get_memory_footprint() / 2**20
    del model
    print(json.dumps([excess, mib("VmRSS") - before]))
"""


def test_the_peak_is_the_result_plus_bounded_scratch_and_deleting_returns_it(saved, tmp_path):
    """One layer's experts take 96 MiB in float32, and so does the embedding."""
    for layers in (1, 4):
        config = transformers.MixtralConfig(
            hidden_size=512, intermediate_size=2048, num_hidden_layers=layers, num_attention_heads=8, vocab_size=49152,
            tie_word_embeddings=True,
        )  # fmt: skip
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(
            tmp_path / str(layers)
        )
    for line in python("-c", MEASURE, saved("mixtral"), tmp_path / "1", tmp_path / "4").stdout.splitlines():
        excess, kept = json.loads(line)
        assert excess < 24
        assert kept < 8


@pytest.mark.hub
@pytest.mark.parametrize("mode", ["replayed", "eager"])
def test_a_full_prompt_stays_within_a_tight_budget_and_near_the_plan(mode):
    """The plan's fixed reserves are a fifth of so small a model's. A larger one's peak is in docs/benchmarks.md."""
    job = "HuggingFaceTB/SmolLM2-135M-Instruct", "1024:310MiB", "--json"
    (found,) = json.loads(python("-m", "benchmarks.ram_budget", *job, LOWVRAM_DECODING=mode).stdout)
    assert 0.7 * found["Plan MiB"] < found["Peak MiB"] <= found["Plan MiB"] <= 310
