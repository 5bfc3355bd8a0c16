import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, Phi3Config

import lowvram
from lowvram.generation import crowd
from lowvram.generation.cache import our_layers
from lowvram.serving import engine as engine_module
from lowvram.serving.engine import Engine
from lowvram.serving.request import Finish, Request, Sampling
from lowvram.serving.text import Text, special_tokens
from tests.support import tiny
from tests.support.files import add_tokenizer
from tests.support.talking import ask, tokens_of


def prompt(length, seed=0):
    return random.Random(seed).choices(range(9, 200), k=length)


@pytest.fixture
def make(saved, tmp_path):
    def make(name="llama", **options):
        folder = saved(name) if isinstance(name, str) else name
        return Engine(lowvram.load(folder, **{"precision": "none"} | options), add_tokenizer(tmp_path))

    return make


def generated(engine, request):
    ids, count = torch.tensor([request.prompt]), request.limit
    output = engine.model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False, eos_token_id=None
    )
    return output[0, -count:].tolist()


@pytest.mark.filterwarnings("error::FutureWarning")
@pytest.mark.parametrize("name", ["llama", "gemma2", "gemma4", "qwen3.5", "gpt2", "falcon", "mixtral", "t5"])
def test_requests_that_come_and_go_get_what_generate_gives(make, name):
    engine = make(name)
    first = ask(engine, prompt(20), 9)
    engine.step()
    others = [ask(engine, prompt(20)[:12] + prompt(3, 1), 3), ask(engine, prompt(1, 2), 7), ask(engine, prompt(20), 4)]
    engine.finish_all()
    going_on = ask(engine, first.prompt + tokens_of(first) + prompt(4, 3))
    engine.finish_all()
    for request in (first, *others, going_on):
        assert tokens_of(request) == generated(engine, request)
    assert name == "t5" or going_on.reused >= 20


@pytest.mark.parametrize(("kernels", "bound"), [("torch", 1e-6), ("cpu", 0.01)])
def test_logits_are_the_same_alone_and_in_a_crowd(make, monkeypatch, kernels, bound):
    monkeypatch.setenv("LOWVRAM_KERNELS", kernels)

    def logprobs(neighbours):
        engine = make(precision="int4", batch=8)
        sampling = Sampling(temperature=0, bias={50: 100})  # the same tokens, whatever the logits
        request = ask(engine, prompt(30), 12, sampling, alternatives=tiny.VOCAB)
        for index in range(neighbours):
            ask(engine, prompt(5 + 9 * index, index + 1), 3 + 2 * index)
        engine.finish_all()
        return torch.tensor([[value for _, value in sorted(piece.score.top)] for piece in request.pieces])

    alone, crowded = logprobs(0), logprobs(7)
    assert (alone.exp() * (alone - crowded)).sum(-1).abs().max() < bound
    assert kernels == "cpu" or torch.allclose(alone, crowded, atol=1e-4)


@pytest.mark.parametrize(("kv_cache", "copied"), [("none", 150), ("int8", 128)])
def test_a_common_prefix_is_read_once_and_both_conversations_go_on(make, kv_cache, copied):
    engine = make(kv_cache=kv_cache, batch=2)
    first, second = (ask(engine, prompt(150) + prompt(9, seed), alternatives=0) for seed in (1, 2))
    engine.finish_all()
    later = [ask(engine, one.prompt + tokens_of(one) + [9]) for one in (first, second)]
    fresh = ask(engine, second.prompt, alternatives=0, reuses=False)
    engine.finish_all()
    assert [one.reused for one in (first, second, *later, fresh)] == [0, copied, 164, 164, 0]
    assert second.pieces[0].score.logprob == pytest.approx(fresh.pieces[0].score.logprob, abs=1e-3)


def test_the_same_prompt_again_gets_the_same_bits(make):
    engine, answers = make(precision="int4"), []
    for _ in range(2):
        answers.append(ask(engine, prompt(40), 8, alternatives=3))
        engine.finish_all()
    assert answers[1].reused == 40
    assert answers[0].pieces == answers[1].pieces


@pytest.mark.parametrize("name", ["llama", "gemma2", "qwen3.5"])
def test_a_full_pool_pauses_the_youngest_and_stays_within_the_plan(make, monkeypatch, name):
    monkeypatch.setattr(engine_module, "GROWTH", 8)
    engine, most = make(name, context=256, batch=1 if name == "llama" else 2), 0
    requests = [ask(engine, prompt(50, seed), 90) for seed in range(4)]
    while engine.load:
        engine.step()
        most, leases = max(most, len(engine.running)), engine.pool.lent + engine.pool.kept
        stores = [store for lease in leases for layer in our_layers(lease.cache) for store in layer.stores]
        assert sum(store.floats.nbytes for store in stores) <= engine.plan.devices[0].kv_cache
    assert most > 1
    assert [tokens_of(request) for request in requests] == [generated(engine, request) for request in requests]


def test_keys_are_made_again_where_the_rotation_changes(make, tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 15, "long_factor": [8.0] * 15, "rope_theta": 1e4}
    sizes = {"max_position_embeddings": 128, "original_max_position_embeddings": 16, "initializer_range": 0.2}
    AutoModelForCausalLM.from_config(Phi3Config(**tiny.SIZES, **sizes, rope_parameters=rope)).save_pretrained(tmp_path)
    engine = make(tmp_path, batch=4)
    requests = [ask(engine, prompt(length), 8) for length in (4, 12, 30)]
    engine.finish_all()
    for request in requests:
        whole = request.prompt + tokens_of(request)
        for length in range(len(request.prompt), len(whole)):
            assert engine.model(torch.tensor([whole[:length]])).logits[0, -1].argmax() == whole[length]


def test_a_cancelled_request_costs_no_more_work(make):
    engine = make()
    running = ask(engine, prompt(5), 400)
    engine.step()
    waiting, count = ask(engine, prompt(5, 1)), running.generated
    running.cancelled = waiting.cancelled = True
    engine.step()
    assert (engine.load, engine.pool.lent, running.generated, waiting.pieces) == (0, [], count, [])


def test_one_requests_failure_does_not_end_the_others(make, monkeypatch):
    engine, step = make(), crowd.step

    def failing(model, tokens, caches):
        if 50 in tokens:
            raise RuntimeError("overflow")
        return step(model, tokens, caches)

    monkeypatch.setattr(crowd, "step", failing)
    good, bad = ask(engine, prompt(9)), ask(engine, prompt(9, 1), 6, Sampling(temperature=0, bias={50: 100}))
    engine.finish_all()
    assert str(bad.pieces[-1]) == "overflow"
    assert tokens_of(good) == generated(engine, good)


def test_prompts_that_arrive_together_share_a_pass_unless_one_can_reuse_another(make, monkeypatch):
    engine, read, passes = make(precision="int8", batch=8), crowd.read, []
    monkeypatch.setattr(crowd, "read", lambda *given: passes.append([*map(len, given[1])]) or read(*given))
    prompts = [prompt(30), prompt(2) + prompt(20, 1), prompt(5, 2), prompt(30) + prompt(4, 3), prompt(300, 4)]
    requests = [ask(engine, one, 3) for one in prompts]
    engine.finish_all()
    assert passes == [[30, 22, 5], [4], [256], [44]]
    assert [tokens_of(request) for request in requests] == [generated(engine, request) for request in requests]


def test_one_prompts_failure_does_not_end_those_that_were_read_with_it(make):
    engine = make(precision="int8")
    engine.model.get_input_embeddings().weight.data[5] = torch.nan
    good, bad = ask(engine, prompt(9)), ask(engine, [5, *prompt(9, 1)])
    engine.finish_all()
    assert isinstance(bad.pieces[-1], lowvram.LowVramError)
    assert tokens_of(good) == generated(engine, good)


def test_a_seed_decides_a_sample_whatever_runs_beside_it(make):
    engine = make()
    requests = [ask(engine, prompt(9), 12, Sampling(temperature=1, seed=seed)) for seed in (1, 2, 1, None, None)]
    engine.finish_all()
    samples = [tuple(tokens_of(request)) for request in requests]
    assert samples[0] == samples[2]
    assert len(set(samples)) == 4


def test_penalties_and_filters_change_the_choice(make):
    engine, biased = make(), {"temperature": 0, "bias": {50: 1.5}}
    plain, once, narrow = (
        ask(engine, prompt(9), 8, Sampling(**fields))
        for fields in (biased, biased | {"presence_penalty": 2}, {"temperature": 5, "top_k": 1})
    )
    engine.finish_all()
    assert (tokens_of(plain).count(50), tokens_of(once).count(50)) == (8, 1)
    assert tokens_of(narrow) == generated(engine, narrow)


def test_the_end_of_turn_ends_an_answer_and_the_context_cuts_one(make):
    engine = make(context=16)
    ended = ask(engine, prompt(9), None, Sampling(bias={2: 100}), endless=False)
    cut = ask(engine, prompt(9), None)
    engine.finish_all()
    assert [(one.generated, one.pieces[-1].finish) for one in (ended, cut)] == [(1, Finish.END), (7, Finish.LENGTH)]


@given(st.text("ab é🙂", max_size=12), st.lists(st.text("ab é", min_size=1, max_size=3), max_size=3), st.booleans())
def test_streamed_text_has_whole_characters_and_ends_at_the_first_stop(speller, text, stops, keeps):
    tokenizer = speller[1]
    stream = Text(tokenizer, Request([], stops=tuple(stops), keeps_stop=keeps), special_tokens(tokenizer))
    shown = ""
    for token in [*tokenizer(text).input_ids, None]:
        shown += "" if stream.stopped else stream.add(token, last=token is None)
    end, start = min(((text.find(s) + len(s), text.find(s)) for s in stops if s in text), default=(None, None))
    assert shown == text[: end if keeps else start]
