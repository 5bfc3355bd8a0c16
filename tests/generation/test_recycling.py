import gc
import sys
import weakref

import pytest
import torch

import lowvram
from lowvram.generation import recycling
from tests.support.replays import prompt, settings

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems use torch's allocator")


@pytest.fixture(autouse=True)
def _alone(monkeypatch):
    gc.collect()
    recycling._idle.clear()
    monkeypatch.setattr(recycling, "_owners", weakref.WeakSet())


def make(kib):
    return recycling.allocate((kib, 1024), torch.uint8, torch.device("cpu"))


def idle_kib():
    return sum(map(len, recycling._idle)) // 1024


def test_pages_are_used_again_only_once_no_view_is_left_and_never_add_up():
    recycling.recycle_for(owner := torch.nn.Module())
    first = make(64).fill_(1)
    view, address = first[3:], first.data_ptr()
    del first
    make(64).fill_(2)
    assert (idle_kib(), int(view.max())) == (64, 1)
    del view
    assert make(64).data_ptr() == address
    make(64)[::9].fill_(4)
    larger = make(101)
    assert not larger.any()
    larger.fill_(3)
    assert (idle_kib(), int(larger.sum())) == (0, 3 * 101 * 1024)
    del owner, larger
    assert idle_kib() == 0


def test_a_kept_cache_is_not_touched_by_later_calls_and_the_pages_go_with_the_model(saved):
    model = lowvram.load(saved("llama"), precision="int8")
    first = model.generate(**prompt(1, 90), **settings(2))
    keys = first.past_key_values.layers[0].keys.clone()
    for length in (200, 60):
        model.generate(**prompt(2, length), **settings(2))
    assert idle_kib() > 0
    assert torch.equal(model.generate(**prompt(1, 90), **settings(2)).logits[1], first.logits[1])
    assert torch.equal(first.past_key_values.layers[0].keys, keys)
    del model, first
    gc.collect()
    assert idle_kib() == 0
