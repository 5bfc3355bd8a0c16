"""The machines that lowvram is for. G and H, whose trouble is their set-up, are in tests/diagnosis too."""

import re
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import lowvram
from lowvram import LowVramError
from lowvram.planning import hardware
from lowvram.planning.search import CPU_CHUNK, ROOMY_CHUNK
from lowvram.weights.card_check import Verdict

HERE, MIB, GIB = Path(__file__).parent, 2**20, 2**30


def on_cards(plan):
    return sum(use.layers for use in plan.devices if use.device.startswith("cuda"))


def in_ram(plan):
    return {name for name, place in plan.places.items() if place == "cpu"}


@pytest.mark.parametrize(
    ("model", "gpus", "options", "precision", "dtype", "layers"),
    [
        pytest.param("llama-3.1-8b", "A5000", {}, "none", "bfloat16", 32, id="A"),
        pytest.param("llama-3.1-70b", "4xA5000", {}, "int8", "bfloat16", 80, id="B"),
        pytest.param("llama-2-13b", "2xV100", {"ram": "50GiB"}, "none", "float16", 40, id="C"),
        pytest.param("mixtral-8x7b", "4xA10G", {"context": 32000}, "int8", "bfloat16", 32, id="D"),
        pytest.param("llama-3.1-8b", "GTX 1080 Ti", {}, "int8", "float32", 32, id="F"),
        pytest.param("llama-2-13b", "4x1080ti", {}, "int8", "float32", 40, id="G"),
        pytest.param("llama-3.1-8b", "RTX 2080", {}, "mixed", "float16", 32, id="I"),
        pytest.param("gemma-2-9b", "T4", {}, "int8", "float32", 42, id="L"),
        pytest.param("gemma-4-e4b", "RTX 3060", {}, "none", "bfloat16", 42, id="N"),
    ],
)
def test_all_layers_stay_on_the_cards(planned, model, gpus, options, precision, dtype, layers):
    plan = planned(model, gpus, **options)
    assert (plan.fits, plan.precision, plan.dtype, on_cards(plan)) == (True, precision, dtype, layers)
    assert all("embed" in name for name in in_ram(plan))
    assert precision == "none" or plan.quantized_share > 0.9
    assert not plan.warnings


def test_e_the_cache_overflows_and_the_plan_says_what_fits(planned):
    plan = planned("mixtral-8x7b", "4xA10G", "32GiB", context=32000, batch=32)
    assert any("experts" in name for name in in_ram(plan))
    assert "KV cache is what overflows" in plan.advice[0]
    assert f"batch of {plan.max_batch} " in plan.advice[0]
    assert f"context of {plan.max_context:,} " in plan.advice[0]
    for job, past in (
        ({"context": 32000, "batch": plan.max_batch}, {"batch": plan.max_batch + 1}),
        ({"context": plan.max_context, "batch": 32}, {"context": plan.max_context + 1}),
    ):
        assert not planned("mixtral-8x7b", "4xA10G", "32GiB", **job).warnings
        assert planned("mixtral-8x7b", "4xA10G", "32GiB", **job | past).warnings


@pytest.fixture
def busy_a40s(monkeypatch):
    """Three A40s with 20 GiB free each, of which the second fails its check."""
    card = SimpleNamespace(name="NVIDIA A40", major=8, minor=6, total_memory=45416 * MIB)
    for name, answer in {
        "device_count": 3, "get_device_properties": card, "get_device_capability": (8, 6),
        "mem_get_info": (20 * GIB, card.total_memory), "memory_reserved": 0, "memory_allocated": 0,
    }.items():  # fmt: skip
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    monkeypatch.setattr(hardware, "verdict", lambda index: Verdict("ECC error" if index == 1 else None))
    monkeypatch.setattr(hardware, "unusable_gpu", lambda: None)


@pytest.mark.usefixtures("busy_a40s")
def test_h_budgets_are_what_is_free_and_a_failing_card_is_left_out():
    plan = lowvram.plan(HERE / "configs/llama-2-13b")
    assert [(use.device, use.budget) for use in plan.devices] == [("cuda:0", 20 * GIB), ("cuda:2", 20 * GIB)]
    assert "cuda:1 is left out" in plan.warnings[0]
    assert "ECC error" in plan.warnings[0]


@pytest.mark.usefixtures("busy_a40s")
def test_a_plan_says_when_this_process_holds_the_memory_and_windows_keeps_more(monkeypatch):
    usual = lowvram.plan(HERE / "configs/llama-2-13b", max_memory={0: "20GiB"})
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda *_: 24 * GIB)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda *_: 24 * GIB)
    monkeypatch.setattr(hardware.platform, "release", lambda: "5.15.167.4-microsoft-standard-WSL2")
    plan = lowvram.plan(HERE / "configs/llama-2-13b", max_memory={0: "20GiB"})
    assert "already holds 24.0 GiB on cuda:0" in plan.warnings[0]
    assert plan.devices[0].working - usual.devices[0].working == pytest.approx(0.6 * GIB)


def test_a_card_that_torch_cannot_use_stops_a_load_unless_the_cpu_is_asked_for(saved, monkeypatch):
    monkeypatch.setattr(hardware, "unusable_gpu", lambda: "torch is a build for the CPU.")
    with pytest.raises(LowVramError, match=r"build for the CPU.*max_memory"):
        lowvram.load(saved("llama"))
    assert lowvram.load(saved("llama"), max_memory={"cpu": "1GiB"}).device.type == "cpu"


def test_j_the_layers_that_do_not_fit_compute_on_the_cpu_and_the_cost_is_stated(planned):
    plan = planned("llama-3.1-70b", "RTX 3090", "64GiB")
    assert (plan.precision, plan.streams) == ("int4", True)
    assert 38 <= on_cards(plan) < 50
    assert plan.devices[1].layers == 80 - on_cards(plan)
    assert plan.decode_tokens_per_second < 5
    assert "tokens a second" in plan.warnings[0]


@pytest.mark.parametrize(("model", "layers"), [("qwen3-30b-a3b", 48), ("qwen3.6-35b-a3b", 40)], ids=["K", "M"])
def test_attention_stays_on_the_card_and_only_the_experts_that_do_not_fit_leave(planned, model, layers):
    plan = planned(model, "RTX 3060", "32GiB")
    assert on_cards(plan) == layers
    assert all(".experts." in name or "embed" in name for name in in_ram(plan))
    assert plan.devices[0].weights > 0.7 * plan.devices[0].budget


@pytest.mark.parametrize(("model", "mib"), [("qwen3.6-35b-a3b", 80 + 62), ("gemma-4-e4b", 84)], ids=["M", "N"])
def test_recurrent_shared_and_sliding_layers_keep_small_caches(planned, model, mib):
    plan = planned(model, "RTX 3060", kv_cache="none")
    assert sum(use.kv_cache for use in plan.devices) == pytest.approx(mib * MIB, rel=0.01)


def test_n_only_the_per_layer_embeddings_go_to_ram(planned):
    assert planned("gemma-4-e4b", "RTX 3060").devices[1].weights == pytest.approx(5.25 * GIB, rel=1e-3)


@pytest.mark.parametrize("gpus", ["RTX 4090", "H100"])
def test_o_mxfp4_stays_near_its_published_size_on_the_card(planned, gpus):
    plan = planned("gpt-oss-20b", gpus)
    assert (plan.precision, set(plan.formats.values()), on_cards(plan)) == ("int4", {"mxfp4"}, 24)
    assert [use.device for use in plan.devices] == ["cuda:0"]
    assert plan.devices[0].weights == pytest.approx(12.8 * GIB, rel=0.06)
    assert not plan.warnings


@pytest.mark.parametrize(
    "figure", tomllib.loads((HERE / "published_memory.toml").read_text())["figures"], ids=lambda f: f["model"]
)
def test_weights_and_cache_agree_with_what_others_measured(planned, figure):
    plan = planned(figure["model"], "4xH100", precision="none", dtype=figure["dtype"], context=figure.get("context"))
    weights, cache = (sum(getattr(use, part) for use in plan.devices) for part in ("weights", "kv_cache"))
    ours = {"weights_bytes": weights, "kv_bytes": cache, "total_bytes": weights + cache}
    measured = {name: figure[name] for name in ours if name in figure}
    assert measured
    assert {name: ours[name] for name in measured} == pytest.approx(measured, rel=0.02)


@pytest.mark.parametrize(
    ("recipe", "gpus", "precision", "devices"),
    [
        ("quality", "RTX 2080", "int8", ["cuda:0", "cpu"]),
        ("fast", "RTX 3060,RTX 4090", "int4", ["cuda:1"]),
        ("smallest", "RTX 4090", "int4", ["cuda:0"]),
        ("balanced", "none", "int8", ["cpu"]),
        ("balanced", "GTX 1080 Ti,RTX 3090", "none", ["cuda:1"]),
    ],
)
def test_each_recipe_does_what_it_says(planned, recipe, gpus, precision, devices):
    plan = planned("llama-3.1-8b", gpus, recipe=recipe)
    assert (plan.precision, [use.device for use in plan.devices]) == (precision, devices)
    assert ("model.embed_tokens.weight" in plan.formats) == (recipe == "smallest")


def test_mixed_gives_five_and_a_half_bits_when_asked_for_and_fills_the_room_when_chosen(planned):
    assert planned("llama-3.1-8b", "RTX 4090", precision="mixed").bits_per_weight == pytest.approx(5.5, abs=0.02)
    plans = [planned("llama-3.1-8b", "RTX 4090", max_memory={0: f"{size}GiB"}) for size in (5.7, 6.0, 6.3, 6.8)]
    bits = [plan.bits_per_weight for plan in plans]
    assert 4.5 < bits[0] < bits[1] < bits[2] < bits[3] < 6.5
    upgraded = {name.split(".")[-2] for name, format in plans[0].formats.items() if format == "int5"}
    assert "down_proj" in upgraded
    assert not upgraded & {"q_proj", "k_proj"}


@pytest.mark.parametrize("gib", [7.6, 7.9, 8.2])
def test_mixed_leaves_room_for_a_chunk_that_keeps_prompts_fast(planned, gib):
    on_cpu = planned("llama-3.1-8b", "none", f"{gib}GiB")
    on_card = planned("llama-3.1-8b", "RTX 4090", max_memory={0: f"{gib - 1.5}GiB"})
    assert (on_cpu.precision, on_card.precision) == ("mixed", "mixed")
    assert on_cpu.chunk >= CPU_CHUNK // 2
    assert on_card.chunk >= ROOMY_CHUNK


def test_when_nothing_fits_the_shortfall_and_each_remedy_are_true(planned, tmp_path):
    options = {"precision": "int8", "kv_cache": "none", "context": 32000, "batch": 4}
    plan = planned("llama-3.1-8b", "RTX 3060", "8GiB", **options)
    assert not plan.fits
    short = plan.devices[-1].total - plan.devices[-1].budget
    assert f"{short / GIB:.1f} GiB short" in plan.advice[0]
    assert planned("llama-3.1-8b", "RTX 3060", 8 * GIB + short, **options).fits
    assert not planned("llama-3.1-8b", "RTX 3060", 8 * GIB + short - 64 * MIB, **options).fits
    changes = [change.strip(" .") for change in plan.advice[1].partition(": ")[2].split(";") if "=" in change]
    assert len(changes) >= 3
    for change in changes:
        changed = {
            name: int(value) if value.isdigit() else value for name, value in re.findall(r"(\w+)='?(\w+)", change)
        }
        assert planned("llama-3.1-8b", "RTX 3060", "8GiB", **options | changed).fits


def test_too_little_ram_to_load_onto_a_card_is_not_silent(planned):
    assert "of RAM" in planned("llama-3.1-8b", "RTX 4090", "0.5GiB").warnings[0]
