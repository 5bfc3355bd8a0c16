"""Finding the best layout that fits: the rung, the cards, and what leaves them."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import product
from typing import Any

import torch

from lowvram.planning.devices import Device, Hardware
from lowvram.planning.footprint import Footprint, Kind, Unit
from lowvram.planning.memory import IN_RAM, Needs, Use
from lowvram.planning.options import Options
from lowvram.planning.packing import first_true, pack, pack_evenly
from lowvram.planning.precision import Storage, choose_dtype, choose_formats, precision_of, upgrades
from lowvram.planning.recipes import Recipe, Rung
from lowvram.planning.sizes import Job

# Tokens in one pass. A layout fits if the least does, and then takes the most that there is room for.
LEAST_CHUNK, CPU_CHUNK, GPU_CHUNK, STREAMED_CHUNK = 64, 256, 1024, 4096
ROOMY_CHUNK = 512  # what `mixed` leaves room for
STREAMING_SHARE = 0.1  # of the first card, at most, is kept for the large chunks that repay streaming

Cards = tuple[Device, ...]


@dataclass(frozen=True)
class Layout:
    needs: Needs
    cards: Cards
    places: Mapping[Unit, str]
    job: Job
    streams: bool = False

    @property
    def away(self) -> list[Unit]:
        """What has left the cards, other than embeddings, which cost them nothing."""
        return [
            u for u, place in self.places.items() if self.cards and place in IN_RAM and u.kind is not Kind.EMBEDDING
        ]


class Search:
    """Pure: no file, device or network is touched."""

    def __init__(self, footprint: Footprint, hardware: Hardware, recipe: Recipe, options: Options) -> None:
        self.footprint, self.hardware, self.options, self._asked = footprint, hardware, options, recipe
        self.recipe = (recipe if hardware.gpus else recipe.without("none")).obeying(options)
        self.bounds = footprint.provenance.bounds(options.precision)
        if footprint.provenance.as_saved(options.precision):  # only the cache is left to choose
            ladder = dict.fromkeys(Rung("none", rung.kv_cache) for rung in self.recipe.ladder)
            self.recipe = Recipe(recipe.name, tuple(ladder))
        self.job = Job(options.context or footprint.usual_context, options.batch, LEAST_CHUNK)
        self._needs: dict[tuple, Needs] = {}

    @cached_property
    def upgrades(self) -> list[tuple[str, str]]:
        return upgrades(self.footprint, self.recipe, self.bounds)

    @cached_property
    def card_sets(self) -> list[Cards]:
        """The fewest first, and of as many the fastest. More cards add room, and no speed."""
        gpus = self.hardware.gpus
        keys: list[Callable[[Device], tuple]] = [
            lambda gpu: (-gpu.bandwidth, -gpu.budget),
            lambda gpu: (-gpu.budget,),
            lambda gpu: (not gpu.has_bfloat16, -gpu.budget),
        ]
        orders = [sorted(gpus, key=key) for key in keys]
        chosen = ({gpu.name for gpu in order[: count + 1]} for count in range(len(gpus)) for order in orders)
        return list(dict.fromkeys(tuple(gpu for gpu in gpus if gpu.name in names) for names in chosen))

    def needs(self, rung: Rung, level: int, cards: Cards) -> Needs:
        """`level` counts the upgrades of `mixed`."""
        packs = rung.precision != "none" or bool(self.bounds)
        dtype = self.options.dtype or choose_dtype(self.footprint, cards, packs)
        # Beside rounded activations a 16-bit cache loses nothing, and it halves what each token reads.
        rounds = packs and all(device.tuned for device in cards or [self.hardware.ram])
        narrow = dtype == "float32" and rounds and not self.options.dtype and not self.footprint.overflow
        if (
            key := (
                rung,
                level,
                dtype,
                narrow,
                bool(cards),
                self.options.precision if self.footprint.provenance.priors else None,
            )
        ) not in self._needs:
            upgraded = dict(self.upgrades[:level]) if level else {}
            formats = choose_formats(
                self.footprint, self.recipe, rung.precision, getattr(torch, dtype), upgraded, self.bounds
            )
            storage = Storage(self._named(rung, formats), rung.kv_cache, dtype, "float16" if narrow else dtype, formats)
            self._needs[key] = Needs(self.footprint, storage, bool(cards))
        return self._needs[key]

    def _named(self, rung: Rung, formats: Mapping[str, str]) -> str:
        provenance = self.footprint.provenance
        if provenance.saved and provenance.as_saved(self.options.precision):
            return provenance.saved
        return precision_of(self.footprint, formats) if self.bounds and not self.options.precision else rung.precision

    def step_of(self, layout: Layout) -> tuple[Rung, int]:
        """The rung and the level at which it was found."""
        return next(key[:2] for key, needs in self._needs.items() if needs is layout.needs)

    def uses(self, layout: Layout) -> list[Use]:
        devices = [*layout.cards, self.hardware.ram, *filter(None, [self.hardware.disk])]
        return layout.needs.uses(layout.places, devices, layout.job, layout.streams, self.hardware.kernels_reserve)

    def fits(self, layout: Layout) -> bool:
        return all(use.total <= use.budget for use in self.uses(layout))

    def changed(self, hardware: Hardware | None = None, recipe: Recipe | None = None, **options: Any) -> "Search":
        """For asking whether a change would make the model fit. It has only the last rung, and is quick."""
        search = Search(
            self.footprint, hardware or self.hardware, recipe or self._asked, replace(self.options, **options)
        )
        search.recipe = replace(search.recipe, ladder=search.recipe.ladder[-1:])
        search._needs = {} if recipe else self._needs
        return search

    def best(self) -> Layout | None:
        ladder, on_cards = self.recipe.ladder, bool(self.hardware.gpus)
        attempts = [(rung, self.on_cards if on_cards else self.in_ram) for rung in ladder]
        for disk in (False, True)[: 1 + bool(self.hardware.disk)]:
            attempts += [(ladder[-1], partial(way, disk=disk)) for way in (self.offloaded, self.in_ram)]
        for index, (rung, attempt) in enumerate(attempts):
            if layout := self._highest_level(rung, attempt, fills=index < len(ladder) and not self.options.precision):
                return self._with_largest_chunk(layout)
        return None

    def _highest_level(self, rung: Rung, attempt: Callable[..., Layout | None], fills: bool) -> Layout | None:
        if rung.precision != "mixed":
            return attempt(rung, 0, self.job)
        top = len(self.upgrades) // (1 if fills else 2)
        roomy = self.job._replace(chunk=ROOMY_CHUNK if self.hardware.gpus else CPU_CHUNK // 2)
        if not (least := attempt(rung, min(1, top), self.job)):
            return None
        level = first_true(2, top, lambda level: not attempt(rung, level, roomy)) - 1
        return attempt(rung, level, roomy) if level > 1 else least

    def _with_largest_chunk(self, layout: Layout) -> Layout:
        if layout.needs.slot(layout.away) and self.fits(streamed := replace(layout, streams=True)):
            layout = streamed
        chunk = STREAMED_CHUNK if layout.streams else CPU_CHUNK if layout.away or not layout.cards else GPU_CHUNK
        while not self.fits(larger := replace(layout, job=layout.job._replace(chunk=chunk))):
            chunk //= 2
        return larger

    def _embeddings(self) -> list[Unit]:
        return sorted(self.footprint.of_kind(Kind.EMBEDDING), key=lambda unit: -unit.weights[0].count)

    def _laid_out(self, needs: Needs, cards: Cards, job: Job, away: list[Unit], slot: int = 0) -> Layout | None:
        places = pack(needs, cards, job, set(away), slot) and pack_evenly(needs, cards, job, set(away), slot)
        if not places:
            return None
        used = tuple(card for card in cards if card.name in places.values())
        return Layout(needs, used, places | dict.fromkeys(away, "cpu"), job)

    def on_cards(self, rung: Rung, level: int, job: Job) -> Layout | None:
        embeddings = self._embeddings()
        for count, cards in product(range(len(embeddings) + 1), self.card_sets):
            layout = self._laid_out(self.needs(rung, level, cards), cards, job, embeddings[:count])
            if layout and self.fits(layout):
                return layout
        return None

    def in_ram(self, rung: Rung, level: int, job: Job, disk: bool = False) -> Layout | None:
        layout = Layout(self.needs(rung, level, ()), (), dict.fromkeys(self.footprint.units, "cpu"), job)
        return self._settled(layout, disk)

    def leaving_orders(self) -> Iterator[list[Unit]]:
        """What is read least for a token leaves first. The later orders serve where RAM is too tight for that."""
        embeddings, head = self._embeddings(), self.footprint.of_kind(Kind.HEAD)
        blocks = [
            unit for kind in (Kind.TOWER, Kind.EXPERTS, Kind.LAYER) for unit in self.footprint.of_kind(kind)[::-1]
        ]
        yield [*embeddings, *blocks, *head]
        yield [*embeddings, *head, *blocks]
        yield [*blocks, *head]
        yield [*head, *blocks]

    def _settled(self, layout: Layout, disk: bool) -> Layout | None:
        """The layout if it fits, after moving to disk as little as RAM needs."""
        order = [unit for unit in next(self.leaving_orders()) if disk and layout.places[unit] == "cpu"]

        def spilled(count: int) -> Layout:
            return replace(layout, places={**layout.places, **dict.fromkeys(order[:count], "disk")})

        def ram_fits(count: int) -> bool:
            return all(use.total <= use.budget for use in self.uses(spilled(count)) if use.device == "cpu")

        count = first_true(0, len(order), ram_fits)
        return spilled(count) if count <= len(order) and self.fits(spilled(count)) else None

    def offloaded(self, rung: Rung, level: int, job: Job, disk: bool = False) -> Layout | None:
        whole = self.needs(rung, level, self.hardware.gpus)
        room = sum(device.budget for device in (*self.hardware.gpus, self.hardware.ram))
        if (
            not disk and sum(map(whole.weights, self.footprint.units)) > room * whole.storage.torch_dtype.itemsize // 2
        ):  # too large in any type
            return None
        for order in self.leaving_orders():
            counts = {
                cards: self._fewest_away(self.needs(rung, level, cards), cards, job, order) for cards in self.card_sets
            }
            for cards in sorted((cards for cards in counts if counts[cards] <= len(order)), key=counts.__getitem__):
                needs, least = self.needs(rung, level, cards), counts[cards]
                slot, count = self._room_for_streaming(needs, cards, job, order, least)
                for away in range(count, least - 1, -1):  # as many as RAM holds
                    layout = self._laid_out(needs, cards, job, order[:away], slot) or self._laid_out(
                        needs, cards, job, order[:away]
                    )
                    if layout and (layout := self._settled(layout, disk)):
                        return layout
        return None

    @staticmethod
    def _fewest_away(needs: Needs, cards: Cards, job: Job, order: list[Unit], slot: int = 0) -> int:
        return first_true(0, len(order), lambda count: pack(needs, cards, job, set(order[:count]), slot))

    def _room_for_streaming(
        self, needs: Needs, cards: Cards, job: Job, order: list[Unit], least: int
    ) -> tuple[int, int]:
        """The bytes to keep free, and the units that must leave for that. No attention leaves for the experts' sake."""
        layers = [index for index, unit in enumerate(order) if unit.kind is Kind.LAYER]
        if not (slot := needs.slot(order[:least])):
            return 0, least
        large = needs.running(cards[0], job._replace(chunk=STREAMED_CHUNK), True) - needs.running(cards[0], job, True)
        slot += min(large, max(0, int(STREAMING_SHARE * cards[0].budget) - slot // 2))
        most = max(least, layers[-1] + 1) if not layers or least > layers[0] else layers[0]
        return slot, min(most, self._fewest_away(needs, cards, job, order, slot))

    def largest(self, layout: Layout, field: str, limit: int) -> int:
        """The most context or batch that the cards hold, or RAM if there are none, with the layout's formats."""
        rung, level = self.step_of(layout)
        attempt = self.on_cards if self.hardware.gpus else self.in_ram
        return first_true(1, limit, lambda value: not attempt(rung, level, self.job._replace(**{field: value}))) - 1

    def nearest(self) -> Layout:
        """For when nothing fits: the layout that more RAM would allow, with the least of it."""

        def given(extra: int) -> Layout | None:
            ram = replace(self.hardware.ram, budget=self.hardware.ram.budget + extra)
            return self.changed(replace(self.hardware, ram=ram)).best()

        step = max(2**10, sum(weight.count for weight in self.footprint.weights) // 512)
        while not given(step * 1024):
            step *= 1024
        layout = given(step * first_true(1, 1024, lambda count: given(step * count)))
        assert layout
        return replace(layout, job=self.job, streams=False)
