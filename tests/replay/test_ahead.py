"""Greedy steps that follow each other before `generate` asks: the same passes, the same bits, and little wasted."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch

import lowvram
from lowvram.generation.decoding import Decoding
from lowvram.planning import speeds
from lowvram.replay.library import Library
from tests.support.replays import counted, prompt, settings


@contextmanager
def runs():
    """The steps of each call of a program."""
    seen, run = [], Library.run

    def counting(*given, **how):
        logits = run(*given, **how)
        seen.append(1 if how.get("drafted") else len(logits))
        return logits

    with mock.patch.object(Library, "run", counting):
        yield seen


def both_ways(call, mode="replayed"):
    """Checks its logits against those of one step at a time. Returns its output, its runs, and its wasted passes."""
    with counted(mode) as alone, mock.patch.object(Decoding, "_greedy", return_value=None):
        expected = call()
    with counted(mode) as passes, runs() as lengths:
        output = call()
    assert torch.equal(torch.stack(output.logits), torch.stack(expected.logits))
    assert [rows for rows in passes if rows > 1] == [rows for rows in alone if rows > 1]
    return output, lengths, len(passes) - len(alone)


@pytest.mark.parametrize("name", ["llama", "mistral", "gemma4", "gpt2", "qwen3-moe"])
@pytest.mark.parametrize("kv_cache", ["none", "int8"])
def test_runs_change_no_bit_and_waste_no_pass(saved, name, kv_cache):
    model = lowvram.load(saved(name), precision="int8", kv_cache=kv_cache)
    output, lengths, wasted = both_ways(lambda: model.generate(**prompt(1, 30), **settings(110)))
    assert (max(lengths), wasted, output.past_key_values.get_seq_length()) == (8, 0, 139)


def test_a_run_ends_where_a_draft_is_due(saved):
    model = lowvram.load(saved("llama"), precision="int8")
    with counted("drafted") as passes:
        _, lengths, wasted = both_ways(lambda: model.generate(**prompt(1, 30), **settings(200)), "drafted")
    assert (max(lengths) > 1, max(passes) > 1, wasted) == (True, True, 0)


def test_no_step_follows_the_end_of_the_text(saved):
    model, given = lowvram.load(saved("llama"), precision="int8"), prompt(1, 30)
    text = model.generate(**given, **settings(60)).sequences[0, 30:].tolist()
    end = max(set(text), key=text.index)
    options = settings(90) | {"min_new_tokens": 0, "eos_token_id": end}
    output, lengths, wasted = both_ways(lambda: model.generate(**given, **options))
    assert (output.sequences[0, -1], max(lengths) > 1, wasted) == (end, True, 0)


@pytest.mark.parametrize("made", [2, 3, 7, 20, 45])
def test_a_call_that_is_stopped_wastes_little_and_leaves_a_cache_to_go_on_from(saved, made):
    model = lowvram.load(saved("llama"), precision="int8")

    def call():
        stop = [lambda ids, _: torch.tensor([ids.shape[1] == 30 + made])]
        first = model.generate(**prompt(1, 30), **settings(90), stopping_criteria=stop)
        assert first.past_key_values.get_seq_length() == 29 + made
        ids = torch.cat([first.sequences[:, :-1], torch.tensor([[5, 6]])], 1)
        return model.generate(ids, past_key_values=first.past_key_values, **settings(9))

    assert both_ways(call)[2] <= min(7, made // 3)


def test_a_processor_that_chooses_otherwise_ends_the_runs(saved):
    model = lowvram.load(saved("llama"), precision="int8")
    late = [lambda ids, scores: -scores.nan_to_num(neginf=1e9) if ids.shape[1] > 60 else scores]
    _, lengths, wasted = both_ways(lambda: model.generate(**prompt(1, 30), **settings(70), logits_processor=late))
    assert (max(lengths), set(lengths[-35:]), 0 < wasted < 8) == (8, {1}, True)


@pytest.mark.parametrize("change", ["tried and cropped", "assigned", "replaced"])
@pytest.mark.parametrize("at", [60, 61])
def test_a_cache_that_is_changed_in_mid_call_is_not_taken_to_hold_the_run(saved, change, at):
    model = lowvram.load(saved("llama"), precision="int8")

    def call():
        (cache,) = model.lowvram_runtime.new_cache(model, 200).values()

        def meddle(ids, scores):
            if ids.shape[1] == at and change == "tried and cropped":
                model(input_ids=torch.tensor([[7, 8, 9]]), past_key_values=cache)
                cache.crop(-3)
            elif ids.shape[1] == at and change == "assigned":
                cache.layers[1].values = 2 * cache.layers[1].values
            elif ids.shape[1] == at:
                cache.layers[0].stores = [store.moved(200) for store in cache.layers[0].stores]
            return scores

        return model.generate(**prompt(1, 30), **settings(50), past_key_values=cache, logits_processor=[meddle])

    assert both_ways(call)[2] > 0


def test_sampling_and_slow_models_take_a_step_at_a_time(saved, monkeypatch):
    for options, seconds in (({"do_sample": True}, speeds.RUN_SECONDS), ({}, 1e-4)):
        monkeypatch.setattr(speeds, "RUN_SECONDS", seconds)
        with counted(), runs() as lengths:
            lowvram.load(saved("llama"), precision="int8").generate(**prompt(1), **settings() | options)
        assert lengths == [1] * 39
