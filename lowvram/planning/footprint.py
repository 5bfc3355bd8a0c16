"""What a model needs, from its skeleton alone: its tensors in units that can be placed, and its memory as it runs."""

import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes
from transformers.modeling_layers import GradientCheckpointingLayer

from lowvram.errors import first_line
from lowvram.generation.attention_tiles import Shape
from lowvram.loading.quiet import building
from lowvram.planning import families
from lowvram.planning.options import DEFAULT_CONTEXT
from lowvram.planning.provenance import Provenance
from lowvram.planning.sizes import QUERIES, QUERIES_BY_KEYS, Size
from lowvram.planning.tensors import Weight, list_weights
from lowvram.planning.tracing import Cached, Trace, trace
from lowvram.weights.selection import Role


class Kind(StrEnum):
    REST = "rest"  # what belongs to no other unit, and stays on the first device
    EMBEDDING = "embedding"  # a large one that is not also the head
    TOWER = "tower"  # a block of an encoder, or of a vision or audio tower: it runs once a prompt
    LAYER = "layer"  # a decoder layer, without its experts
    EXPERTS = "experts"
    HEAD = "head"


@dataclass(frozen=True, eq=False)
class Unit:
    """Tensors that share a device."""

    kind: Kind
    path: str
    weights: tuple[Weight, ...]
    cached: tuple[Cached, ...] = ()
    state: Size = field(default_factory=Size)  # in cache layers that are transformers' own
    layer: str | None = None  # of experts


@dataclass(frozen=True, eq=False)
class Footprint:
    units: tuple[Unit, ...]
    peaks: tuple[Size, ...]  # of activations; the highest for a job is its peak
    attentions: tuple[tuple[Shape, bool], ...] = ()
    chosen_experts: int = 1
    chunked: bool = False  # whether a prompt can be fed in chunks
    vocabulary: int = 0
    saved_dtype: torch.dtype | None = None
    overflow: families.Overflow | None = None  # why float16 is unsafe
    longest_context: int | None = None
    usual_context: int = DEFAULT_CONTEXT
    untraced: str | None = None  # why the running memory comes from a formula
    provenance: Provenance = field(default_factory=Provenance)

    @cached_property
    def weights(self) -> tuple[Weight, ...]:
        return tuple(weight for unit in self.units for weight in unit.weights)

    @cached_property
    def parameters(self) -> int:
        return sum(weight.count for weight in self.weights if not weight.is_buffer)

    @cached_property
    def positions(self) -> int | None:
        """The longest context, where a table of learned positions makes it a hard limit."""
        tables = (w for w in self.weights if w.role is Role.EMBEDDING and re.search(r"(wpe|pos\w*)\.weight$", w.name))
        limit = self.longest_context
        return limit if limit and any(limit <= table.shape[0] <= limit + 2 for table in tables) else None

    def of_kind(self, kind: Kind) -> list[Unit]:
        return [unit for unit in self.units if unit.kind is kind]


def _field(config: Any, *names: str) -> int:
    """The first that is set. Some configs raise for a field that differs between their layers."""
    for name in names:
        try:
            value = getattr(config, name, None)
        except Exception:
            continue
        if isinstance(value, int) and value > 0:
            return value
    return 0


def _text_config(model: Any) -> Any:
    config = getattr(model, "config", None)
    return config.get_text_config(decoder=True) if config is not None and hasattr(config, "get_text_config") else None


def context_limit(config: Any) -> int | None:
    return _field(config.get_text_config(decoder=True), "max_position_embeddings") or None


def _stacks(model: nn.Module) -> list[list[str]]:
    """The outermost lists of blocks, the largest first."""
    lists: dict[str, nn.ModuleList] = {}
    for path, module in model.named_modules():
        if isinstance(module, nn.ModuleList) and len(module) and not path.startswith(tuple(f"{p}." for p in lists)):
            lists[path] = module
    whole = {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}
    ordered = sorted(lists.items(), key=lambda item: -sum(tensor.numel() for tensor in item[1].parameters()))
    return [
        [f"{path}.{index}" for index in range(len(blocks))]
        for rank, (path, blocks) in enumerate(ordered)
        if all(type(block).forward is not nn.Module.forward for block in blocks)
        if rank == 0 or isinstance(blocks[0], GradientCheckpointingLayer) or type(blocks[0]).__name__ in whole
    ]


def _estimate(config: Any, weights: Sequence[Weight], layers: Sequence[str], generates: bool) -> Trace:
    """As for a plain transformer that keeps all its attention scores."""
    heads, width = _field(config, "num_attention_heads"), _field(config, "hidden_size")
    store = _field(config, "num_key_value_heads") or heads, _field(config, "head_dim", "d_kv") or width // max(heads, 1)
    layer: tuple[Cached, ...] = (Cached((store, store), direct=False),)
    cached = dict.fromkeys(layers, layer) if generates and heads else {}
    chosen = _field(config, "num_experts_per_tok") or 1
    widest = max((max(w.shape[-2:]) for w in weights if w.role in (Role.MATRIX, Role.EXPERTS)), default=0)
    peak = Size.of(QUERIES, 4 * chosen * (4 * widest + 6 * width)) + Size.of(QUERIES_BY_KEYS, 12 * heads)
    return Trace(cached, peaks=(peak,), chosen_experts=chosen)


def _units(weights: Sequence[Weight], stacks: list[list[str]], traced: Trace, vocabulary: int) -> tuple[Unit, ...]:
    decoder = max(
        stacks, key=lambda stack: sum(bool(traced.cached.get(p) or traced.states.get(p)) for p in stack), default=[]
    )
    blocks = {path: Kind.LAYER if stack is decoder else Kind.TOWER for stack in stacks for path in stack}

    def block_of(name: str) -> str | None:
        return next((name[:end] for end, sign in enumerate(name) if sign == "." and name[:end] in blocks), None)

    owners: dict[str, tuple[Kind, str]] = {}  # modules whose own tensors form a unit
    for weight in weights:
        paths, block = [name.rpartition(".")[0] for name in weight.names], block_of(weight.name)
        if weight.role is Role.EXPERTS and block and blocks[block] is Kind.LAYER:
            owners |= dict.fromkeys(paths, (Kind.EXPERTS, paths[0]))
        elif weight.role is Role.HEAD and not block:
            owners |= dict.fromkeys(paths, (Kind.HEAD, ""))
        elif weight.role is Role.EMBEDDING and not block and 2 * weight.shape[0] >= vocabulary > 0:
            owners |= dict.fromkeys(paths, (Kind.EMBEDDING, paths[0]))

    members: dict[tuple[Kind, str], list[Weight]] = {(Kind.REST, ""): []} | {(k, p): [] for p, k in blocks.items()}
    for weight in weights:
        keys = set()
        for name in weight.names:
            block = block_of(name)
            keys.add(owners.get(name.rpartition(".")[0]) or ((blocks[block], block) if block else (Kind.REST, "")))
        key = keys.pop() if len(keys) == 1 else (Kind.HEAD, "") if (Kind.HEAD, "") in keys else (Kind.REST, "")
        members.setdefault(key, []).append(weight)

    def unit(kind: Kind, path: str, own: list[Weight]) -> Unit:
        if kind in (Kind.REST, Kind.LAYER, Kind.TOWER):
            return Unit(kind, path, tuple(own), traced.cached.get(path, ()), traced.states.get(path, Size()))
        return Unit(kind, path, tuple(own), layer=block_of(f"{path}.") if kind is Kind.EXPERTS else None)

    return tuple(unit(*key, own) for key, own in members.items())


def _overflow(model: nn.Module, our_attention: bool) -> families.Overflow | None:
    configs: Iterator[Any] = (getattr(module, "config", None) for module in model.modules())
    found = (
        families.float16_overflow(config.model_type, None if our_attention else config._attn_implementation)
        for config in {id(config): config for config in configs if hasattr(config, "_attn_implementation")}.values()
    )
    return next(filter(None, found), None)


def measure(model: Any, saved_dtype: torch.dtype | None, our_attention: bool = True) -> Footprint:
    weights, stacks, config = list_weights(model), _stacks(model), _text_config(model)
    limit = _field(config, "max_position_embeddings") or None
    generates, untraced = getattr(model, "can_generate", bool)(), None
    log = logging.getLogger("torch._subclasses.fake_tensor")  # which would print each error before raising it
    was_off, log.disabled = log.disabled, True
    try:
        if getattr(model, "main_input_name", None) != "input_ids":
            raise TypeError("it does not read tokens")
        with building(), _disable_current_modes(), torch._C.DisableTorchFunction():  # as torch.device(...) is one
            traced = trace(model, weights, [path for stack in stacks for path in stack], limit, our_attention)
    except Exception as error:  # a model's code can ask anything of values that are not there
        untraced, traced = first_line(error)[:120], _estimate(config, weights, stacks[0] if stacks else [], generates)
    finally:
        log.disabled = was_off
    vocabulary = _field(config, "vocab_size")
    stateful = any(traced.states.values())
    caches = generates and not untraced and (stateful or any(traced.cached.values()))
    chunked = caches and model._supports_logits_to_keep() and not model.config.is_encoder_decoder
    return Footprint(
        _units(weights, stacks, traced, vocabulary),
        traced.peaks,
        tuple(sorted(traced.attentions)),
        traced.chosen_experts,
        chunked and families.takes_chunks(config.model_type, stateful),
        vocabulary,
        saved_dtype,
        _overflow(model, our_attention),
        limit,
        min(DEFAULT_CONTEXT, limit or _field(config, "n_positions", "max_target_positions") or DEFAULT_CONTEXT),
        untraced,
    )
