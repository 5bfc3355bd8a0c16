"""Our layers for transformers' `DynamicCache`. Recurrent and other kinds of layer stay transformers' own."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from lowvram.errors import OptionError
from lowvram.generation.store import BLOCK, Store, Stored

# Set while a layer that lives in RAM runs on a GPU, so that its cache is made in RAM.
resident_device: ContextVar[torch.device | None] = ContextVar("resident_device", default=None)


# The tape, while a decoding step is being recorded.
recording: ContextVar[Any] = ContextVar("recording", default=None)


@dataclass(eq=False)
class Settings:
    """What the layers of one cache share."""

    tokens: int  # the length that it is made for
    int8: bool
    narrow_dtype: torch.dtype  # what float32 keys and values are kept in
    lazy: bool = True  # whether our attention reads it, and so can take it in its stored form
    checked: bool = False  # whether it is known that there is room for `tokens`
    in_crowd: bool = False  # whether it has taken a step beside other caches


def capacity_for(tokens: int, window: int | None, int8: bool) -> int:
    """A sliding layer has a little more than its window, and moves its tokens back when that is full."""
    return tokens if window is None else min(tokens, window + (BLOCK if int8 else max(16, window // 32)))


class Layer(DynamicLayer):
    def __init__(self, settings: Settings, window: int | None = None) -> None:
        self.settings, self.window, self.is_sliding, self.record_past = settings, window, window is not None, False
        if window is not None:
            self.sliding_window, self._sliding_window_tensor = window, torch.tensor(window)
        self.reset()

    def reset(self) -> None:
        self.stores: list[Store] = []  # of the keys and of the values
        self.dropped = 0  # tokens before the stores' first
        self.needed_from = 0  # the first token that must be kept

    @property
    def is_initialized(self) -> bool:
        return bool(self.stores)

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self.dtype, self.device = key_states.dtype, resident_device.get() or key_states.device
        self.stores = [self._store_for(states) for states in (key_states, value_states)]

    def _store_for(self, states: Tensor) -> Store:
        batch, heads, tokens, width = states.shape
        dtype = self.settings.narrow_dtype if states.dtype == torch.float32 else states.dtype
        return Store.empty((batch, heads, max(tokens, self._usual), width), dtype, self.settings.int8, self.device)

    @property
    def _usual(self) -> int:
        return capacity_for(self.settings.tokens, self.window, self.settings.int8)

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if tape := recording.get():
            return tape.appending(self, key_states, value_states)
        return self.append(key_states, value_states)

    def append(self, key_states: Tensor, value_states: Tensor) -> tuple[Tensor, Tensor]:
        if not self.stores:
            self.lazy_initialization(key_states, value_states)
        added, device = key_states.shape[2], key_states.device
        self.make_room(added)
        first = self.get_mask_sizes(added)[1] - self.dropped
        keys, values = self.stores
        keys.append(key_states)
        values.append(value_states)
        seen = Stored(keys, first, key_states.dtype, device), Stored(values, first, value_states.dtype, device)
        if not self.record_past:
            self.forget()
        return seen if self.settings.lazy else (seen[0].whole, seen[1].whole)

    def begin_token(self) -> int:
        """For a kernel that writes the next token to the stores itself. Returns the first token that it sees."""
        self.make_room(1)
        keys, values = self.stores
        keys.count = values.count = keys.count + 1
        return 0 if self.window is None else max(0, keys.count - self.window)

    @property
    def spare(self) -> int:
        """How many tokens could be written after the last, with nothing moved or sealed on the way."""
        keys = self.stores[0]
        return min(keys.capacity, keys.sealed + keys.floats.shape[2]) - keys.count

    def expect_ahead(self) -> None:
        """The next token will have others after it, which are not yet counted."""
        keys, values = self.stores
        keys.ahead_at = values.ahead_at = keys.count + 1

    @property
    def is_written_ahead(self) -> bool:
        """False once anything else has changed the layer."""
        keys, values = self.stores
        return keys.ahead_at == values.ahead_at == keys.count

    def abandon_token(self, length: int) -> None:
        """Back to the length before a token, whether or not that was begun or ended."""
        for store in self.stores:
            store.truncate(min(store.count, length - self.dropped))
        self.end_token()

    def end_token(self) -> None:
        for store in self.stores if self.stores[0].int8 else ():
            store.seal_waiting()
        if self.window and not self.record_past:
            self.forget()

    def make_room(self, added: int) -> None:
        if self.stores[0].count + added > self.stores[0].capacity:
            self._move(added)

    def forget(self) -> None:
        """Lets go of what has left the window, and of the extra room that a chunk of the prompt took."""
        if self.window is not None and self.stores:
            self.needed_from = self.get_mask_sizes(0)[1]
            if self.stores[0].capacity > capacity_for(2**62, self.window, self.settings.int8):
                self._move(0)

    def _move(self, added: int) -> None:
        dropped = self.needed_from - self.dropped
        dropped -= dropped % BLOCK if self.stores[0].int8 else 0
        needed = self.stores[0].count - dropped + added
        capacity = max(needed, self._usual)
        if self.get_seq_length() + added > self.settings.tokens:  # nothing says how far this will go
            capacity = max(needed, capacity_for(needed + needed // 8 + BLOCK, self.window, self.settings.int8))
        for index in range(2):  # one at a time, so that only one is held twice
            self.stores[index] = self.stores[index].moved(capacity, dropped)
        self.dropped += dropped

    def get_seq_length(self) -> int:
        return self.dropped + self.stores[0].count if self.stores else 0

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        length = self.get_seq_length()
        offset = 0 if self.window is None else max(0, length - self.window + 1)
        return length - offset + query_length, offset

    def get_max_length(self) -> int:
        return self.window or -1

    def activate_past_recording(self, **_: Any) -> None:
        self.record_past = True

    def crop(self, tokens_to_remove: int) -> None:
        """A negative number counts the tokens to remove, and a positive one those to keep."""
        length, asked = self.get_seq_length(), int(tokens_to_remove)
        kept = min(asked, length) if asked > 0 else max(0, length + asked)
        if self.window is not None and max(0, kept - self.window + 1) < self.dropped:
            raise OptionError(
                f"The cache cannot go back to {kept:,} tokens: its sliding layers hold only their last {self.window:,}."
                " Start a new cache, or call activate_past_recording() before filling it."
            )
        for store in self.stores:
            store.truncate(kept - self.dropped)
        self.forget()

    def _take_rows(self, choose: Callable[[Tensor], Tensor]) -> None:
        if self.stores:
            rows = choose(torch.arange(self.stores[0].floats.shape[0]))
            for index in range(2):  # one at a time, so that only one is held twice
                self.stores[index] = self.stores[index].with_rows(rows)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        sources = beam_idx.cpu()
        self._take_rows(lambda _: sources)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._take_rows(lambda rows: rows.repeat_interleave(repeats))

    def batch_select_indices(self, indices: Any) -> None:
        self._take_rows(lambda rows: rows[indices.cpu() if isinstance(indices, Tensor) else indices])

    def _get(self, index: int) -> Tensor | None:
        if not self.stores:
            return None
        return Stored(self.stores[index], self.needed_from - self.dropped, self.dtype, self.device)

    def _set(self, index: int, states: Tensor) -> None:
        """Scripts edit a cache by assigning to its keys and then to its values."""
        other, self.dropped, dropped = self.stores[1 - index], self.needed_from, self.dropped
        if dropped != self.dropped:
            self.stores[1 - index] = self._filled(Stored(other, self.dropped - dropped, self.dtype, self.device).whole)
        self.stores[index] = self._filled(states)
        capacity = max(store.capacity for store in self.stores)  # kernels take one for both
        self.stores = [store if store.capacity == capacity else store.moved(capacity) for store in self.stores]

    def _filled(self, states: Tensor) -> Store:
        store = self._store_for(states)
        store.append(states)
        return store

    keys = property(lambda self: self._get(0), lambda self, states: self._set(0, states))
    values = property(lambda self: self._get(1), lambda self, states: self._set(1, states))


def decoder_cache(cache: Any) -> Any:
    """Of an encoder-decoder model's two caches, the one that grows."""
    return getattr(cache, "self_attention_cache", cache)


def our_layers(cache: Any) -> list[Layer]:
    return [layer for layer in decoder_cache(cache).layers if isinstance(layer, Layer)]


def cached_tokens(cache: Any) -> int:
    """A cache's own `get_seq_length` raises in transformers 5.17 if all its layers are recurrent."""
    return max((layer.get_seq_length() for layer in our_layers(cache)), default=0)


def replace_layers(cache: Any, make: Callable[[Any, int | None], Any]) -> bool:
    """Replaces each plain or sliding layer with `make(layer, window)`. False for a kind of cache that is left alone."""
    cache = decoder_cache(cache)
    if type(cache) is not DynamicCache or cache.offloading:
        return False
    for index, layer in enumerate(cache.layers):
        if type(layer) in (DynamicLayer, DynamicSlidingWindowLayer):
            cache.layers[index] = make(layer, getattr(layer, "sliding_window", None))
    return True


def adopt(cache: Any, config: Any, settings: Settings) -> None:
    """Gives a cache our layers, in place, so that one which the user holds stays the one that is filled."""

    def convert(old: Any, window: int | None) -> Layer:
        new = Layer(settings, window)
        new.record_past = getattr(old, "record_past", False)
        if length := old.get_seq_length():
            new.lazy_initialization(old.keys, old.values)
            for store, states in zip(new.stores, (old.keys, old.values), strict=True):
                store.append(states)
            new.dropped = new.needed_from = length - old.keys.shape[2]
        return new

    cache = decoder_cache(cache)
    if type(cache) is DynamicCache and not cache.layers and not cache.offloading:  # made without a config
        cache.layers, cache.layer_class_to_replicate = DynamicCache(config=config).layers, None
    if replace_layers(cache, convert):
        cache.lowvram_settings = settings
        for layer in our_layers(cache):
            layer.settings = settings


def settings_of(cache: Any) -> Settings | None:
    return getattr(decoder_cache(cache), "lowvram_settings", None)
