"""Greedy steps that follow each other before `generate` asks: the same passes, the same bits, and little wasted."""

from contextlib import contextmanager
from functools import wraps
from unittest import mock

import pytest
import torch
import transformers

import lowvram
from lowvram.generation.decoding import Decoding
from lowvram.planning import speeds
from lowvram.replay.drafting import Drafter
from lowvram.replay.library import Library
from tests.support.checks import error
from tests.support.replays import counted, eagerly, prompt, settings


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
    options = settings(90) | {"min_new_tokens": 0, "eos_token_id": [[end]], "pad_token_id": 0}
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

    assert 0 < both_ways(call)[2] < 8


@pytest.mark.parametrize("mode", ["replayed", "drafted"])
@pytest.mark.parametrize("name", ["token_type_ids", "position_ids"])
def test_inputs_that_go_their_own_way_are_not_guessed_past(saved, monkeypatch, mode, name):
    model = lowvram.load(saved("gpt2"), precision="none", dtype="float32")
    given, usual = (
        prompt(1, 30) | {"token_type_ids": torch.ones(1, 30, dtype=torch.long)},
        model.prepare_inputs_for_generation,
    )

    @wraps(usual)
    def prepare(*args, **kwargs):
        inputs = usual(*args, **kwargs)
        return inputs | {name: inputs[name] + 2 * (inputs["position_ids"] > 60)}

    monkeypatch.setattr(model, "prepare_inputs_for_generation", prepare)
    with counted(mode) as passes, runs() as lengths:
        output = model.generate(**given, **settings(60))
    assert max(*passes, *lengths) > 1
    assert max(map(error, output.logits, eagerly(model, given, output.sequences))) < 1e-4


@pytest.mark.parametrize("mode", ["replayed", "drafted"])
def test_no_guess_reads_past_a_table_of_positions(tmp_path, mode):
    config = transformers.GPTJConfig(vocab_size=203, n_positions=64, n_embd=64, n_layer=1, n_head=2, rotary_dim=16)
    transformers.GPTJForCausalLM(config).save_pretrained(tmp_path)
    model, full = lowvram.load(tmp_path, precision="int8"), [lambda ids, _: torch.tensor([ids.shape[1] > 64])]
    for length in range(20, 28):
        with counted(mode):
            assert model.generate(**prompt(1, length), **settings(70), stopping_criteria=full).sequences.shape[1] == 65


def test_no_step_is_run_for_a_token_that_only_the_head_has(saved):
    model = lowvram.load(saved("llama"), precision="int8")
    size, head = model.config.vocab_size, torch.nn.Linear(model.config.hidden_size, model.config.vocab_size + 1)
    head.bias.data[size], model.lm_head = -100, head

    def tempt(ids, scores):
        head.bias.data[size] = 100 if ids.shape[1] > 60 else -100
        return scores[:, :size]

    with counted(), runs() as lengths:
        model.generate(**prompt(1), **settings(), logits_processor=[tempt])
    assert (max(lengths) > 1, lengths[-9:]) == (True, [1] * 9)


def test_the_drafter_forgets_guesses_that_did_not_come():
    drafter = Drafter([*range(40), *range(20)], {4: lambda _: 1.1}, 100)
    for token in (20, 77, 78):
        drafter.hear(token)
    drafter.forget(2)
    assert drafter.draft() == [21, 22, 23]


def test_a_long_cache_shortens_the_runs(saved):
    steps = lowvram.load(saved("llama"), precision="int8").lowvram_runtime.decoding._runs
    assert (steps(0), steps(10**8)) == (8, 0)


def test_sampling_and_slow_models_take_a_step_at_a_time(saved, monkeypatch):
    for options, seconds in (({"do_sample": True}, speeds.RUN_SECONDS), ({}, 1e-4)):
        monkeypatch.setattr(speeds, "RUN_SECONDS", seconds)
        with counted(), runs() as lengths:
            lowvram.load(saved("llama"), precision="int8").generate(**prompt(1), **settings() | options)
        assert lengths == [1] * 39
