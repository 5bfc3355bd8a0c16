"""How numbers are held: the activations' type for some cards, and each tensor's format at a rung."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

import torch

from lowvram.planning.devices import Device
from lowvram.planning.footprint import Footprint, Kind, Unit
from lowvram.planning.provenance import Prior
from lowvram.planning.recipes import Recipe
from lowvram.planning.tensors import Weight
from lowvram.weights.formats import FORMATS
from lowvram.weights.selection import Role

# The order in which `mixed` spends bits, which is that of the loss per weight. What matches none comes with the third.
_SENSITIVITY = (
    r"down_proj|mlp\.c_proj|dense_4h_to_h|fc2|\bwo\b|\bw2\b|\d\.output\.dense",
    r"v_proj|o_proj|out_proj|attn\.c_proj|attention\.dense|\.[vo]\.|\bvalue\b|kv_b_proj",
    r"gate|up_proj",
    r"\b[qk]_proj|\.[qk]\.|\bquery\b|\bkey\b|q_[ab]_proj",
)


@dataclass(frozen=True)
class Storage:
    precision: str
    kv_cache: str
    dtype: str
    cache_dtype: str  # of keys and values that are not in int8
    formats: Mapping[str, str] = field(repr=False)  # of the tensors that are packed

    @property
    def torch_dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype)

    def dtype_of(self, unit: Unit, offloaded: bool) -> torch.dtype:
        """What leaves a GPU computes in float32, since a CPU's 16-bit arithmetic is several times slower."""
        widened = offloaded and self.precision != "none" and unit.kind is not Kind.EMBEDDING
        return torch.float32 if widened else self.torch_dtype


def choose_dtype(footprint: Footprint, cards: Sequence[Device], packs: bool) -> str:
    saved = str(footprint.saved_dtype).removeprefix("torch.")
    if not cards or any(card.capability is None for card in cards):
        safe = saved == "bfloat16" or (saved == "float16" and not footprint.overflow)
        return saved if safe and not packs else "float32"
    halves = not footprint.overflow and not any(card.slow_float16 for card in cards)
    if all(card.has_bfloat16 for card in cards):
        return "float16" if halves and saved == "float16" else "bfloat16"
    return "float16" if halves else "float32"


def matches(pattern: str, weight: Weight) -> bool:
    return any(fnmatchcase(given, pattern) for name in weight.names for given in (name, name.removesuffix(".weight")))


def _override(recipe: Recipe, weight: Weight) -> str | None:
    return next((format for pattern, format in recipe.tensors if matches(pattern, weight)), None)


def upgrades(footprint: Footprint, recipe: Recipe, bounds: Mapping[str, Prior]) -> list[tuple[str, str]]:
    """The steps by which `mixed` leaves int4, as (tensor, format). All go to 5 bits before any goes to 6."""

    def rank(weight: Weight) -> int:
        return next((rank for rank, pattern in enumerate(_SENSITIVITY) if re.search(pattern, weight.name)), 2)

    free = [w for w in footprint.weights if w.role in (Role.MATRIX, Role.EXPERTS) and not _override(recipe, w)]
    steps = ((weight.name, format) for format in ("int5", "int6") for weight in sorted(free, key=rank))
    return [(name, format) for name, format in steps if _within(format, bounds.get(name)) == format]


def _within(format: str, bound: Prior | None) -> str:
    """Bits beyond those that a quantized source needs would hold nothing."""
    wider = bound and (format == "none" or FORMATS[format].bits >= FORMATS[bound.format].bits)
    return bound.format if bound and wider else format


def choose_formats(
    footprint: Footprint,
    recipe: Recipe,
    precision: str,
    dtype: torch.dtype,
    upgraded: Mapping[str, str],
    bounds: Mapping[str, Prior],
) -> dict[str, str]:
    if precision == "none":  # which quantizes nothing that was not
        return {name: bound.format for name, bound in bounds.items()}
    formats = {}
    for unit in footprint.units:
        for weight in (weight for weight in unit.weights if weight.role is not Role.OTHER):
            if weight.role is Role.EMBEDDING:
                usual = recipe.embeddings if unit.kind is Kind.EMBEDDING else "none"
            else:  # an int4 head alone loses more than all the layers do
                usual = "int8" if precision == "int8" or weight.role is Role.HEAD else upgraded.get(weight.name, "int4")
            format = _override(recipe, weight) or _within(usual, bounds.get(weight.name))
            if format != "none" and weight.nbytes(format, dtype) < weight.nbytes(None, dtype):  # padding may undo it
                formats[weight.name] = format
    return formats


def precision_of(footprint: Footprint, formats: Mapping[str, str]) -> str:
    """The name for formats that a quantized source decided, by the bits of most of its layers' weights."""
    counts = Counter[int]()
    for weight in footprint.weights:
        if weight.name in formats and weight.role in (Role.MATRIX, Role.EXPERTS):
            counts[FORMATS[formats[weight.name]].bits] += weight.count
    names = (name for bits, name in ((8, "int8"), (4, "int4")) if counts[bits] >= 0.9 * counts.total())
    return next(names, "mixed")
