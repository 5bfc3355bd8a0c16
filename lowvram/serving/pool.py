"""The plan's cache memory, lent to requests. A finished request's cache is kept for its prefix while there is room."""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from torch import Tensor

from lowvram.generation.cache import capacity_for, decoder_cache, our_layers, settings_of
from lowvram.generation.store import BLOCK
from lowvram.planning.sizes import Job


def common_start(ours: list[int], theirs: list[int]) -> int:
    """How many first tokens are the same."""
    pairs = enumerate(zip(ours, theirs, strict=False))
    return next((index for index, (left, right) in pairs if left != right), min(len(ours), len(theirs)))


@dataclass(eq=False)
class Lease:
    cache: Any
    room: int  # the tokens that it may grow to
    tokens: list[int] = field(default_factory=list)  # those that it holds
    prompt: int = 0  # how many of them were read as a prompt
    logits: Tensor | None = None  # after that prompt, so that the same prompt again gets the same bits
    encoded: Any = None  # an encoder's output

    @property
    def plain(self) -> bool:
        """Whether it is all keys and values. A recurrent state cannot go back, nor be copied in part."""
        return len(our_layers(self.cache)) == len(decoder_cache(self.cache).layers)

    @property
    def whole(self) -> bool:
        return self.plain and not any(layer.dropped for layer in our_layers(self.cache))

    def reaches(self, count: int) -> bool:
        """Whether it can be cut back to that many tokens."""
        windows = (layer for layer in our_layers(self.cache) if layer.window)
        return count == len(self.tokens) or (
            self.plain and all(max(0, count - (layer.window or 0) + 1) >= layer.dropped for layer in windows)
        )

    def shared_with(self, tokens: list[int]) -> int:
        """How much of a prompt it can stand in for. The last token is read again unless its logits are here."""
        count = common_start(self.tokens, tokens)
        count = count if count == self.prompt else min(count, len(tokens) - 1)
        return count if self.reaches(count) else 0


class Pool:
    """Its unit is one token of a cache of the planned context. A short cache can cost more than its length, since
    sliding and recurrent layers do not shrink with it."""

    def __init__(self, model: Any, most_kept: int, turning_point: int | None = None) -> None:
        """Sequences on the two sides of `turning_point` share nothing: their keys are rotated differently."""
        self._model, self._most_kept, self._turning_point = model, most_kept, turning_point or 2**62
        plan, room = model.lowvram_plan, model.lowvram_runtime.room
        self.size, self._int8 = plan.context * plan.batch, plan.kv_cache == "int8"
        self.lent: list[Lease] = []
        self.kept: list[Lease] = []  # the least recently used first

        def by_device(tokens: int) -> Counter[str]:
            sizes = Counter[str]()
            for unit, place in room.places.items():
                sizes[place] += room.needs.cache(unit, Job(tokens, 1, plan.chunk))
            return +sizes

        full = by_device(plan.context)
        self.cost = cache(
            lambda tokens: max(-(-size * plan.context // full[place]) for place, size in by_device(tokens).items())
        )

    def used(self, leases: list[Lease]) -> int:
        return sum(self.cost(lease.room) for lease in leases)

    def _make_room(self, needed: int, sparing: Lease | None = None) -> bool:
        """Drops kept caches, but none unless that is enough."""
        spared = [sparing] if sparing in self.kept and sparing else []
        if self.used(self.lent + spared) + needed > self.size:
            return False
        while self.used(self.lent + self.kept) + needed > self.size:
            self.kept.remove(next(lease for lease in self.kept if lease is not sparing))
        return True

    def _best(self, tokens: list[int]) -> tuple[Lease | None, int]:
        side = len(tokens) > self._turning_point
        able = [*reversed(self.kept), *(lease for lease in self.lent if lease.whole)]
        offers = [(one, one.shared_with(tokens)) for one in able if (len(one.tokens) > self._turning_point) == side]
        source, count = max(offers, key=lambda offer: offer[1], default=(None, 0))
        return (source if count else None), count

    def lend(self, tokens: list[int], room: int, reuses: bool) -> Lease | None:
        """A cache that holds as much of the start of `tokens` as is at hand. None while there is no room."""
        if self.used(self.lent) + self.cost(room) > self.size:
            return None
        source, count = self._best(tokens) if reuses else (None, 0)
        # Another conversation's cache is copied, so that it can go on too. One that this prompt continues is taken.
        copies = source and source.whole and (source in self.lent or count < source.prompt)
        if source and not (copies and self._make_room(self.cost(room), source)):
            self.kept.remove(source)
            lease, room = source, max(room, source.room)
            self._make_room(self.cost(room))
            for layer in our_layers(lease.cache):
                layer.crop(count)
            del lease.tokens[count:]
            self._resize(lease, room)
        else:
            self._make_room(self.cost(room), source)
            (empty,) = self._model.lowvram_runtime.new_cache(self._model, room).values()
            lease = Lease(empty, room)
            if source:
                self._copy(source, lease, count - count % BLOCK * self._int8)
        same = source is not None and len(lease.tokens) == len(tokens)
        lease.prompt, lease.logits = (source.prompt, source.logits) if source and same else (0, None)
        self.lent.append(lease)
        return lease

    def _copy(self, source: Lease, target: Lease, count: int) -> None:
        for old, new in zip(our_layers(source.cache), our_layers(target.cache), strict=True):
            if old.stores and count:
                capacity = max(count, capacity_for(target.room, old.window, self._int8))
                cut = (replace(store, count=count, sealed=min(count, store.sealed)) for store in old.stores)
                new.dtype, new.device, new.stores = old.dtype, old.device, [store.moved(capacity) for store in cut]
                new.forget()
        target.tokens = source.tokens[:count]

    @staticmethod
    def _resize(lease: Lease, room: int) -> None:
        """Each layer moves to larger stores when it is full."""
        lease.room = room
        if settings := settings_of(lease.cache):
            settings.tokens = room

    def grow(self, lease: Lease, room: int) -> bool:
        if fits := self._make_room(self.cost(room) - self.cost(lease.room)):
            self._resize(lease, room)
        return fits

    def take_back(self, lease: Lease, keep: bool) -> None:
        self.lent.remove(lease)
        if keep and lease.tokens:
            self.kept = [*self.kept, lease][-self._most_kept :]
