"""What is known of model families that their configs do not say."""

import tomllib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any


@dataclass(frozen=True)
class Overflow:
    reason: str
    source: str


def float16_overflow(model_type: str, attention: str | None = None) -> Overflow | None:
    """Why float16 is unsafe for this model type with this attention implementation, if it is known to be."""
    overflows = _overflows()
    return overflows.get((model_type, None)) or overflows.get((model_type, attention))


def suits_our_attention(layer_types: Iterable[str]) -> bool:
    return set(layer_types) <= set(_table()["attention"]["layer_types"])


def takes_chunks(model_type: str, stateful: bool) -> bool:
    """Whether a prompt in chunks gives the logits that it gives whole."""
    return model_type in _table()["chunks"]["stateful"] if stateful else model_type not in _table()["chunks"]["never"]


def marks_prefix_by_zero(model_type: str) -> bool:
    return model_type in _table()["chunks"]["marked_by_zero"]


def replays_growing_tensors(model_type: str) -> bool:
    return model_type in _table()["replay"]["growing"]


@cache
def _table() -> dict[str, Any]:
    return tomllib.loads(files("lowvram.recipes").joinpath("families.toml").read_text(encoding="utf-8"))


@cache
def _overflows() -> dict[tuple[str, str | None], Overflow]:
    """By model type and attention implementation, where None stands for all of them."""
    return {
        (model_type, family.get("attention")): Overflow(family["reason"], family["source"])
        for family in _table()["float16_overflow"]
        for model_type in family["model_types"]
    }
