import pytest
import torch
import transformers

import lowvram
from lowvram.weights import operations
from tests.support.checks import python

pytestmark = pytest.mark.hub

CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "The lighthouse keeper climbed the stairs each evening, lit the lamp, and wrote the weather into his book."


@pytest.mark.parametrize("name", [CHAT, "openai-community/gpt2", "google/flan-t5-small"])
def test_int8_keeps_a_real_models_predictions(name):
    model = lowvram.load(name, precision="int8")
    ids = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    with torch.no_grad():
        exact = type(model).from_pretrained(name, dtype=torch.float32, use_kernels=False)
        ours, theirs = (one(input_ids=ids, labels=ids).logits[0].log_softmax(-1) for one in (model, exact))
    assert torch.nn.functional.kl_div(ours, theirs, log_target=True, reduction="batchmean") < 0.005
    assert not operations.dequantized


def test_run_answers_at_int4_and_stops():
    """Each token of this answer leads the next by 1.4 or more, so no rounding decides where it ends."""
    question = "What is the capital of France? Answer in one word."
    done = python("-m", "lowvram", "run", CHAT, question, "--precision", "int4")
    assert "Paris" in done.stdout
    assert "<|im_" not in done.stdout
    assert "int4" in done.stderr
    assert "cut short" not in done.stderr
