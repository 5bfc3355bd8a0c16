"""What `load` and `plan` take in a launched process."""

from types import SimpleNamespace

import pytest
import torch

import lowvram
from lowvram import launch
from lowvram.planning import hardware
from lowvram.planning.devices import GIB
from lowvram.planning.options import parse_options
from lowvram.weights.card_check import Verdict
from tests.support.checks import ROOT


@pytest.fixture
def shares(monkeypatch):
    """Each process's cards with their budgets in GiB, on a machine with 24 GiB cards."""

    def shares(cards, processes, **options):
        card = SimpleNamespace(name="NVIDIA A10G", major=8, minor=6, total_memory=24 * GIB)
        answers = {"device_count": cards, "get_device_properties": card, "mem_get_info": (24 * GIB,)}
        for name, answer in (answers | {"memory_reserved": 0, "memory_allocated": 0}).items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
        monkeypatch.setattr(hardware, "verdict", lambda _: Verdict())
        monkeypatch.setattr(hardware, "unusable_gpu", lambda: None)
        monkeypatch.setenv("LOCAL_WORLD_SIZE", str(processes))
        for rank in range(processes):
            monkeypatch.setenv("LOCAL_RANK", str(rank))
            yield {int(gpu.name[5:]): gpu.budget / GIB for gpu in hardware.detect(parse_options(**options)).gpus}

    return lambda *given, **options: list(shares(*given, **options))


def test_cards_are_dealt_out_and_divided_where_they_are_too_few(shares, monkeypatch):
    assert shares(4, 2) == [{0: 24, 2: 24}, {1: 24, 3: 24}]
    assert shares(2, 3) == [{0: 12}, {1: 24}, {0: 12}]
    assert shares(4, 2, max_memory={2: "8GiB", 3: "8GiB"}) == [{2: 8}, {3: 8}]
    monkeypatch.setattr(launch, "_siblings", lambda: [({"CUDA_VISIBLE_DEVICES": "its own"}, 0)])
    assert shares(1, 2) == [{0: 24}, {0: 24}]


@pytest.mark.parametrize("loaded", [0, 9 * GIB])
def test_a_scripts_load_gets_half_the_ram_whether_it_is_first_or_last(folder, monkeypatch, loaded):
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.setattr(hardware, "_free_ram", lambda: 20 * GIB - loaded)
    monkeypatch.setattr(launch, "_private", lambda _: GIB)
    monkeypatch.setattr(launch, "_siblings", lambda: [({}, GIB + loaded), ({}, GIB)])
    plan = lowvram.load(folder, precision="none").lowvram_plan
    assert plan.devices[0].budget == 10 * GIB
    assert "process 1 of a launcher's 2" in plan.advice[-1]


def test_an_impossible_rank_is_named(folder, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "2")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    with pytest.raises(lowvram.LowVramError, match="LOCAL_RANK"):
        lowvram.plan(folder)


def test_mpis_ranks_make_one_job_only_with_an_address_to_meet_at(monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "1")
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "3")
    assert launch.job_place() == (0, 1)
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    assert launch.job_place() == (1, 3)


def test_spare_ram_is_counted_as_working_memory(folder):
    usual, sparing = (lowvram.plan(folder, spare_ram=size).devices[0].working for size in (0, "1GiB"))
    assert sparing - usual == pytest.approx(GIB, rel=0.001)


def test_the_plan_says_when_copies_would_be_faster():
    def advice(model, gpus):
        return " ".join(lowvram.plan(ROOT / "tests/planning/configs" / model, {"gpus": gpus, "ram": "256GiB"}).advice)

    assert "2 copies would give about 2.0 times" in advice("llama-2-13b", "4xA10G")
    assert "--nproc-per-node 2 -m lowvram" in (quantized := advice("llama-2-13b", "2xV100"))
    assert "--precision int4`" in quantized
    assert "copies" not in advice("llama-3.1-70b", "2xA5000")
