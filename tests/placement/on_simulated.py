"""Tests that need a process of their own, with LOWVRAM_KERNELS=torch. `test_simulated.py` runs them."""

import gc
import warnings

import pytest
import torch

import lowvram
from lowvram import LowVramError, LowVramWarning, transfers
from lowvram.generation import decoding
from lowvram.planning.hardware import describe
from lowvram.planning.options import parse_options
from lowvram.planning.packing import first_true
from lowvram.replay import tape
from lowvram.survey import survey
from lowvram.weights import backends
from tests.support import replays, simulated, tiny
from tests.support.checks import ROOT, error

CONTEXT = 160
LAYOUTS = [(1, 3), (2, 6), (4, 5)]  # cards, and the least layers on them
OPTIONS = {"precision": "int8", "kv_cache": "none", "context": CONTEXT}


@pytest.fixture(autouse=True)
def ledger():
    with simulated.cards() as book, warnings.catch_warnings():
        warnings.simplefilter("ignore", LowVramWarning)
        gc.collect()
        book.reset()
        transfers.link_works.cache_clear()
        yield book


def limits(cards, size):
    return {f"sim:{index}": size for index in range(cards)} | {"cpu": "1GiB"}


def least_size(folder, cards, holds, **options):
    """The smallest cards whose plan passes a test."""
    found = survey(folder, OPTIONS | options)

    def passes(size):
        sized = parse_options(**OPTIONS | options, max_memory=limits(cards, size * 2**14))
        return holds(found.plan(describe(None, sized)))

    return first_true(1, 2**11, passes) * 2**14


def layers_on_cards(plan):
    return sum(use.layers for use in plan.devices if use.device != "cpu")


def prompt(length, batch=1):
    return torch.randint(3, 200, (batch, length), generator=torch.Generator().manual_seed(0))


def generated_logits(model, ids, **options):
    settings = {"max_new_tokens": 3, "min_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    return torch.stack([step.cpu() for step in model.generate(ids.to(model.device), **settings | options).logits])


@pytest.mark.parametrize(
    ("name", "cards", "kept"),
    [
        *((name, *layout) for name in ("llama", "llama-tied", "mixtral", "qwen3.5", "t5") for layout in LAYOUTS),
        *((name, 2, 4) for name in ("gemma4", "falcon", "deepseek-v3", "gpt-oss", "llava")),
    ],
)
def test_a_split_model_gives_the_same_logits_within_its_budgets(saved, ledger, name, cards, kept):
    folder, ids = saved(name, layers=6), prompt(CONTEXT - 3)
    whole = lowvram.load(folder, **OPTIONS, max_memory={"cpu": "1GiB"})
    size = least_size(folder, cards, lambda plan: layers_on_cards(plan) >= kept)
    model = lowvram.load(folder, **OPTIONS, max_memory=limits(cards, size))
    plan = model.lowvram_plan
    assert len(plan.devices) > 1
    assert model.device == torch.device("sim:0")
    assert error(generated_logits(model, ids), generated_logits(whole, ids)) < 1e-4
    for use in plan.devices[: -1 if plan.devices[-1].device == "cpu" else None]:
        assert use.weights <= ledger.peak[use.device] <= use.total <= size
    assert error(tiny.logits(model), tiny.logits(whole)) < 1e-4


@pytest.mark.parametrize("name", ["llama", "qwen3-moe"])
def test_decoding_moves_activations_only_and_a_long_prompt_moves_weights(saved, ledger, name):
    folder = saved(name, layers=6)
    size = least_size(folder, 1, lambda plan: layers_on_cards(plan) >= 3 and (plan.streams or len(plan.devices) == 1))
    model = lowvram.load(folder, **OPTIONS, max_memory=limits(1, size))
    assert model.lowvram_plan.streams
    ledger.reset()
    generated_logits(model, prompt(1))
    assert 0 < sum(ledger.moved.values()) < 3 * 6 * 3000
    ledger.reset()
    ids = prompt(CONTEXT - 3)
    result = generated_logits(model, ids)
    assert ledger.moved["cpu", "sim:0"] > 100_000
    assert ledger.peak["sim:0"] <= size
    assert error(result, generated_logits(lowvram.load(folder, **OPTIONS, max_memory={"cpu": "1GiB"}), ids)) < 1e-4


@pytest.mark.parametrize(("name", "cards", "kept"), [("llama", 2, 4), ("mixtral", 1, 6), ("gemma4", 2, 4)])
def test_steps_are_replayed_across_cards_and_ram(saved, ledger, monkeypatch, name, cards, kept):
    monkeypatch.setattr(tape, "storage_of", lambda tensor: getattr(tensor, "held", tensor).untyped_storage())
    monkeypatch.setattr(decoding, "is_watched", lambda: False)  # the simulation is such a watcher
    monkeypatch.setattr(backends, "forced_backend", lambda: None)  # what is in RAM runs on the CPU kernels
    folder = saved(name, layers=6)
    size = least_size(folder, cards, lambda plan: layers_on_cards(plan) >= kept)
    model = lowvram.load(folder, **OPTIONS, max_memory=limits(cards, size))
    assert model.lowvram_plan.devices[-1].device == "cpu"
    with warnings.catch_warnings(action="ignore"):
        backends.backend(model.device), backends.backend(torch.device("sim", cards - 1))
    assert replays.errors(model, replays.prompt(1, 9, model.device), 10)[-2] < 1e-3
    assert ledger.peak["sim:0"] <= size


def test_experts_leave_the_card_before_any_attention_does(saved):
    folder = saved("mixtral", layers=6)
    model = lowvram.load(
        folder, **OPTIONS, max_memory=limits(1, least_size(folder, 1, lambda p: layers_on_cards(p) == 6))
    )
    assert {str(layer.self_attn.q_proj.weight.device) for layer in model.model.layers} == {"sim:0"}
    assert model.model.layers[-1].mlp.experts.down_proj.is_cpu


def test_offloaded_layers_compute_in_float32_beside_16_bit_cards(saved):
    folder, options = saved("llama", layers=6), {"dtype": "bfloat16", "kv_cache": "int8"}
    size = least_size(folder, 1, lambda plan: layers_on_cards(plan) >= 3, **options)
    model = lowvram.load(folder, **OPTIONS | options, max_memory=limits(1, size))
    assert (model.dtype, model.model.layers[-1].input_layernorm.weight.dtype) == (torch.bfloat16, torch.float32)
    whole, ids = lowvram.load(folder, **OPTIONS, max_memory={"cpu": "1GiB"}), prompt(100)
    assert error(generated_logits(model, ids)[0], generated_logits(whole, ids)[0]) < 0.05


@pytest.fixture
def two_cards(saved):
    folder = saved("llama", layers=6)
    return folder, limits(2, least_size(folder, 2, lambda plan: layers_on_cards(plan) == 6))


def test_a_link_that_gives_zeros_is_staged_through_ram(two_cards, ledger):
    expected = tiny.logits(lowvram.load(two_cards[0], **OPTIONS, max_memory={"cpu": "1GiB"}))
    ledger.broken_links = {("sim:0", "sim:1"), ("sim:1", "sim:0")}
    model = lowvram.load(two_cards[0], **OPTIONS, max_memory=two_cards[1])
    with pytest.warns(LowVramWarning, match="through RAM"):
        assert error(tiny.logits(model), expected) < 1e-4


def test_beams_padding_and_inputs_in_ram_work_over_two_cards(two_cards):
    model = lowvram.load(two_cards[0], **OPTIONS, max_memory=two_cards[1])
    whole, ids = lowvram.load(two_cards[0], **OPTIONS, max_memory={"cpu": "1GiB"}), prompt(9, batch=2)
    mask = torch.ones_like(ids)
    mask[0, :4] = 0
    options = {"max_new_tokens": 4, "num_beams": 2}
    there = model.generate(ids.to(model.device), attention_mask=mask.to(model.device), **options)
    assert torch.equal(there.cpu(), whole.generate(ids, attention_mask=mask, **options))
    assert error(model(input_ids=ids).logits, whole(input_ids=ids).logits) < 1e-4
    assert model.hf_device_map[""] == "sim:0"
    assert "sim:1" in model.hf_device_map.values()


def test_a_save_goes_from_cards_to_a_card_and_ram(two_cards, tmp_path):
    model, ids = lowvram.load(two_cards[0], **OPTIONS, max_memory=two_cards[1]), prompt(20)
    model.save_pretrained(tmp_path)
    size = least_size(tmp_path, 1, lambda plan: layers_on_cards(plan) >= 2)
    again = lowvram.load(tmp_path, **OPTIONS, max_memory=limits(1, size))
    assert [use.device for use in again.lowvram_plan.devices] == ["sim:0", "cpu"]
    assert error(generated_logits(again, ids), generated_logits(model, ids)) < 1e-4


@pytest.mark.parametrize("case", ["llama.awq-int4", "llama.bnb-int8", "gpt-oss.mxfp4"])
def test_another_tools_codes_are_kept_on_a_card(case):
    folder = ROOT / "tests/imported/checkpoints" / case
    on_card, in_ram = (lowvram.load(folder, context=16, max_memory=limits(cards, "1GiB")) for cards in (1, 0))
    assert on_card.device == torch.device("sim:0")
    for name in on_card.lowvram_plan.formats:
        assert torch.equal(on_card.get_parameter(name).codes.cpu(), in_ram.get_parameter(name).codes)


def test_deleting_a_model_returns_every_cards_memory(two_cards, ledger):
    before = ledger.live.copy()
    model = lowvram.load(two_cards[0], **OPTIONS, max_memory=two_cards[1])
    generated_logits(model, prompt(5))
    assert ledger.live["sim:1"] > before["sim:1"]
    del model
    assert not ledger.live - before


def test_memory_taken_during_a_load_brings_one_new_plan(saved, ledger):
    folder = saved("llama", layers=6)
    ledger.limits = {"sim:0": 1_000_000}
    with pytest.warns(LowVramWarning, match="planned again"):
        model = lowvram.load(folder, **OPTIONS, max_memory=limits(1, "1GiB"))
    assert layers_on_cards(model.lowvram_plan) < 6
    assert generated_logits(model, prompt(CONTEXT - 3)).isfinite().all()


def test_past_the_plan_is_refused_before_any_work_and_the_remedy_works(two_cards, ledger):
    model = lowvram.load(two_cards[0], **OPTIONS, max_memory=two_cards[1])
    ledger.reset()
    with pytest.raises(LowVramError, match=r"lower max_new_tokens to (\d+).*context=") as refusal:
        generated_logits(model, prompt(20), max_new_tokens=490)
    assert not ledger.moved["sim:0", "sim:1"]
    allowed = int(str(refusal.value).partition("max_new_tokens to ")[2].partition(",")[0])
    assert allowed >= CONTEXT - 20
    generated_logits(model, prompt(20), max_new_tokens=allowed, max_time=0)  # which allocates all, and then stops
    assert max(ledger.peak.values()) <= two_cards[1]["sim:0"]


def test_a_longer_prompt_costs_only_its_cache(saved, ledger):
    model, peaks = (
        lowvram.load(saved("llama", layers=6), **OPTIONS | {"context": 6000}, max_memory=limits(1, "1GiB")),
        [],
    )
    for length in (1500, 6000):
        ledger.reset()
        generated_logits(model, prompt(length - 3))
        peaks.append(ledger.peak["sim:0"])
    assert peaks[1] - peaks[0] <= 0.75 * model.lowvram_plan.devices[0].kv_cache + 2**22  # tiles of attention differ
