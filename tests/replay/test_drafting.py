"""Tokens guessed from the text so far: fewer passes, and the same answers."""

import pytest
import torch

import lowvram
from lowvram.replay.drafting import Drafter
from tests.support.checks import error
from tests.support.replays import counted, eagerly, prompt, settings


def quoting(text):
    """Makes the model repeat its prompt."""
    return lambda _row, ids: [int(text[0, len(ids) % text.shape[1]])]


@pytest.mark.parametrize("name", ["llama", "mistral", "gemma4", "gpt2", "qwen3-moe"])
@pytest.mark.parametrize("kv_cache", ["none", "int8"])
def test_a_quotation_takes_few_passes_and_has_the_same_logits(saved, name, kv_cache):
    model, given = lowvram.load(saved(name), precision="int8", kv_cache=kv_cache), prompt(1, 50)
    with counted("drafted") as passes:
        output = model.generate(**given, **settings(90), prefix_allowed_tokens_fn=quoting(given["input_ids"]))
    assert len(passes) < 60
    found = sorted(map(error, output.logits, eagerly(model, given, output.sequences)))
    assert found[-5] < 5e-3
    assert output.past_key_values.get_seq_length() == 139


def test_a_seed_samples_the_same_text_with_and_without_drafts(saved):
    model, texts = lowvram.load(saved("llama"), precision="int8"), []
    few = {"suppress_tokens": list(range(5, 203)), "do_sample": True, "min_new_tokens": 150, "max_new_tokens": 150}
    for mode in ("replayed", "drafted"):
        torch.manual_seed(3)
        with counted(mode) as passes:
            texts.append(model.generate(torch.tensor([[3, 4, 1] * 9]), **few))
    assert max(passes) > 1
    assert torch.equal(*texts)


def test_a_recurrent_model_drafts_nothing(saved):
    model, given = lowvram.load(saved("qwen3.5"), precision="int8"), prompt(1, 20)
    with counted("drafted") as passes:
        model.generate(**given, **settings(), prefix_allowed_tokens_fn=quoting(given["input_ids"]))
    assert passes == [1] * 39


def test_it_backs_off_when_drafts_miss_and_comes_back_when_they_would_hit():
    drafter, drafts = Drafter([], {4: lambda _: 1.1, 8: lambda _: 1.7}, 10**6), []
    for turn in range(60):  # each phrase goes on in a new way
        for token in (1, 2, 100 + turn):
            drafter.hear(token)
            drafts.append(len(drafter.draft()))
    assert set(drafts[:20]) == {0, 3}
    assert not any(drafts[-100:])
    for token in [*range(200, 260)] * 2:
        drafter.hear(token)
    assert [drafter.draft(room) for room in (8, 7, 3)] == [[*range(200, 207)], [200, 201, 202], []]


def test_a_placeholder_that_has_no_row_does_not_stop_drafts(saved):
    model, text = lowvram.load(saved("llama"), precision="int8"), torch.arange(10, 60)[None]
    ids, cache = text.clone(), model.generate(text[:, :-1], **settings(1)).past_key_values
    ids[0, 30] = 5000
    with counted("drafted") as passes:
        model.generate(ids, past_key_values=cache, **settings(40), prefix_allowed_tokens_fn=quoting(text))
    assert max(passes) > 1
