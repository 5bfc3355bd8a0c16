"""When several copies of a model, each in a process of its own, would give more throughput than one. It is pure."""

from collections.abc import Iterator
from dataclasses import replace

from lowvram.launch import Place
from lowvram.planning import speeds
from lowvram.planning.devices import Hardware
from lowvram.planning.recipes import Rung
from lowvram.planning.search import Layout, Search

_PRECISIONS = ("none", "int8", "mixed", "int4")
WORTHWHILE = 1.3  # times the throughput


def _share(hardware: Hardware, place: Place) -> Hardware:
    ram = replace(hardware.ram, budget=hardware.ram.budget // place.processes)
    return replace(hardware, gpus=tuple(place.cards(hardware.gpus)[0]), ram=ram)


def _throughput(search: Search, rung: Rung, copies: int) -> float:
    """0 unless every copy is wholly on its cards."""
    total = 0.0
    for rank in reversed(range(copies)):  # the last has the fewest cards
        share = search.changed(_share(search.hardware, Place(rank, copies)))
        if not (layout := share.on_cards(rung, 0, search.job)):
            return 0
        total += speeds.estimate(layout, share.hardware.by_name)[0]
    return total


def copies_advice(search: Search, layout: Layout) -> Iterator[str]:
    """The cards of one split model take turns, so all but one are idle at any time."""
    cards, storage = len(search.hardware.gpus), layout.needs.storage
    if cards < 2 or layout.away or not layout.cards or not search.footprint.vocabulary:
        return
    alone = speeds.estimate(layout, search.hardware.by_name)[0]
    lower = [] if search.options.precision else _PRECISIONS[_PRECISIONS.index(storage.precision) + 1 :]
    for precision in (one for one in (storage.precision, *lower) if one != "mixed"):
        for copies in sorted({cards // each for each in range(1, cards // 2 + 1)}, reverse=True):
            if (gain := _throughput(search, Rung(precision, storage.kv_cache), copies) / alone) >= WORTHWHILE:
                same = precision == storage.precision
                yield (
                    f"For many prompts, {copies} copies{'' if same else f' at {precision}'} would give about "
                    f"{gain:.1f} times the throughput of this one: `torchrun --nproc-per-node {copies} -m lowvram run "
                    f"MODEL --input in.jsonl --output out.jsonl{'' if same else f' --precision {precision}'}`."
                )
                return
