import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lowvram import LowVramError
from lowvram.generation.cache import Layer, Settings, capacity_for
from lowvram.generation.store import head_bytes
from tests.support.attention_cases import filled
from tests.support.checks import error

STEPS = st.lists(
    st.tuples(st.sampled_from(["add", "add", "draft", "reorder", "repeat", "copy"]), st.sampled_from([1, 5, 70])),
    max_size=12,
)


def held(layer):
    return sum(part.nbytes for store in layer.stores for part in (store.codes, store.ranges, store.floats))


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("window", [None, 6, 100])
@given(steps=STEPS, tokens=st.sampled_from([3, 200]))
def test_any_sequence_of_operations_keeps_what_a_plain_tensor_would(int8, window, steps, tokens):
    layer, plain = Layer(Settings(tokens, int8, torch.float32), window), torch.zeros(2, 2, 0, 20)
    for step, count in [("add", 3), *steps, ("add", 1)]:
        if step in ("add", "draft"):
            layer.record_past = step == "draft"
            length, offset = layer.get_mask_sizes(count)
            plain = torch.cat([plain, torch.randn(len(plain), 2, count, 20)], 2)
            keys, values = layer.update(plain[:, :, -count:], -plain[:, :, -count:, :8])
            assert (keys.shape[2], offset + length) == (length, plain.shape[2])
            assert length == min(plain.shape[2], (window or 2**30) - 1 + count)
            assert error(keys, plain[:, :, offset:]) <= 0.02 * int8
            assert error(values, -plain[:, :, offset:, :8]) <= 0.02 * int8
            if step == "draft":
                layer.crop(-(count // 2))
                plain = plain[:, :, : plain.shape[2] - count // 2]
        elif step == "reorder":
            layer.reorder_cache(order := torch.randint(len(plain), (len(plain),)))
            plain = plain[order]
        elif step == "repeat":
            layer.batch_repeat_interleave(2)
            layer.batch_select_indices(torch.tensor([0, 2, 3]))
            plain = plain.repeat_interleave(2, 0)[[0, 2, 3]]
        else:
            layer = copy.deepcopy(layer)
        assert layer.get_seq_length() == plain.shape[2]


@pytest.mark.parametrize("int8", [False, True])
def test_a_sliding_layer_holds_its_window_and_no_more(int8):
    layer = Layer(Settings(5000, int8, torch.float16), 256)
    for count in (1000, 1000, *[1] * 100):
        layer.update(*torch.randn(2, 1, 2, count, 32))
        assert held(layer) == 4 * head_bytes(capacity_for(5000, 256, int8), 32, torch.float16, int8)
    assert held(layer) <= 1.07 * 4 * 256 * 32 * 2
    with pytest.raises(LowVramError, match="sliding layers"):
        layer.crop(-500)


def test_scripts_can_edit_keys_and_values():
    layer, states = Layer(Settings(100, False, torch.float32)), torch.randn(1, 2, 30, 20)
    layer.update(states, -states)
    with pytest.raises(LowVramError, match="only a copy"):
        layer.keys.zero_()
    layer.keys, layer.values = layer.keys[:, :, :10], layer.values[:, :, :10]
    assert layer.get_seq_length() == 10
    assert torch.equal(layer.update(states, -states)[1], -torch.cat([states[:, :, :10], states], 2))


def test_a_huge_bias_in_some_channels_costs_the_others_nothing():
    states = torch.randn(1, 2, 256, 32)
    bias = torch.zeros(32).index_fill(0, torch.tensor([3, 30]), 400)
    back = filled(states + bias, torch.float32, int8=True).read(
        slice(None), slice(0, 256), states.device, torch.float32
    )
    assert error(back - bias, states) < 0.007


@pytest.mark.parametrize("int8", [False, True])
def test_beams_copy_only_the_tokens_in_which_they_differ(int8, monkeypatch):
    ours, whole = (Layer(Settings(300, int8, torch.float32)) for _ in range(2))
    copied, select = [], torch.Tensor.index_select
    for step in range(150):
        states, sources = torch.randn(4, 2, 1 if step else 100, 16), torch.randint(4, (4,))
        for layer in (ours, whole):
            layer.update(states, -states)
            layer.crop(-3 if step == 90 else -1 if step == 130 else 300)
        for store in whole.stores:
            store.shared = None
        whole.reorder_cache(sources)
        with monkeypatch.context() as patch:
            patch.setattr(
                torch.Tensor, "index_select", lambda part, *how: copied.append(part.shape[2]) or select(part, *how)
            )
            ours.reorder_cache(sources)
        assert torch.equal(ours.keys, whole.keys)
    assert sorted(copied)[len(copied) // 2] < 10


@pytest.mark.parametrize("name", ["keys", "values"])
def test_keys_and_values_keep_one_capacity_when_either_is_assigned(name):
    layer, states = Layer(Settings(400, False, torch.float32)), torch.randn(1, 2, 30, 16)
    layer.update(states, states)
    layer.settings = Settings(50, False, torch.float32)
    setattr(layer, name, getattr(layer, name) * 1)
    assert layer.stores[0].floats.shape == layer.stores[1].floats.shape
    assert torch.equal(torch.cat([layer.keys, layer.values]), torch.cat([states, states]))
