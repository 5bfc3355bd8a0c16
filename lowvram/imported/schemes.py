"""Which tool quantized a checkpoint, and how. What is not known here is refused by name."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from transformers.pytorch_utils import Conv1D

from lowvram.errors import CheckpointError
from lowvram.imported import bnb, gptq, quanto, scaled
from lowvram.imported.decoding import Tensors, integers
from lowvram.loading.source import Source, read_json
from lowvram.planning.provenance import Prior, Provenance
from lowvram.planning.tensors import Weight
from lowvram.weights.selection import Role

_SKIP_LISTS = ("modules_to_not_convert", "llm_int8_skip_modules", "ignore", "ignored_layers")
_COMPRESSED = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mxfp4-pack-quantized")


class _UnknownError(Exception):
    """Holds the name of a scheme that is not read."""


@dataclass(frozen=True)
class Scheme:
    name: str
    read: Callable[[Tensors, dict[str, Any]], Tensors]  # takes out each packed weight's parts, and gives it as floats
    settings: dict[str, Any]
    usual: Prior  # of a layer, as far as the config tells
    roles: tuple[Role, ...] = (Role.MATRIX, Role.EXPERTS)  # that the tool quantizes
    rounds_activations: bool = False

    def provenance(self, weights: Iterable[Weight]) -> Provenance:
        """From the config alone, for a plan. A load goes by the tensors."""
        skipped = [str(pattern) for field in _SKIP_LISTS for pattern in self.settings.get(field) or ()]
        exact, patterns = set(skipped), [pattern for pattern in skipped if "*" in pattern or pattern.startswith("re:")]

        def is_skipped(name: str) -> bool:
            parts = name.split(".")
            runs = {".".join(parts[start:stop]) for start in range(len(parts)) for stop in range(start + 1, len(parts))}
            return bool(runs & exact) or any(_matches(pattern, name.rpartition(".")[0]) for pattern in patterns)

        priors = {w.name: self.usual for w in weights if w.role in self.roles and not is_skipped(w.name)}
        note = f"The checkpoint's settings for rounding activations are not used: only its {self.name} weights are."
        return Provenance(self.name, priors, notes=(note,) * self.rounds_activations)

    def as_floats(self, stored: Tensors, skeleton: Any) -> Tensors:
        tensors, own = dict(stored), skeleton.state_dict()
        found = self.read(tensors, self.settings | {"shape_of": partial(_shape_of, own)})
        if not found:
            raise CheckpointError(
                f"The config says that the weights are quantized as {self.name}, but none is. If they were turned back "
                "into floats, remove quantization_config from config.json."
            )
        flipped = {_ending(f"{path}.weight") for path, module in skeleton.named_modules() if isinstance(module, Conv1D)}
        endings = set(map(_ending, own))
        for name, weight in found.items():
            tensors[name] = weight.mT if _ending(name) in flipped else weight  # type: ignore[assignment]
            bias = f"{name.removesuffix('weight')}bias"  # AutoGPTQ gives every layer one
            if bias in tensors and _ending(bias) not in endings and not tensors[bias].read().any():
                del tensors[bias]
        return tensors


def _matches(pattern: str, path: str) -> bool:
    try:
        return bool(re.match(pattern[3:], path)) if pattern.startswith("re:") else fnmatchcase(path, f"{pattern}*")
    except re.error:
        return False


def _ending(name: str) -> str:
    """Enough of a name to tell a kind of layer by, whatever a checkpoint puts before it."""
    return ".".join(name.split(".")[-3:])


def _shape_of(own: dict[str, Any], name: str, count: int) -> tuple[int, ...] | None:
    """Of the model's tensor that has as many weights and the most alike name."""
    sized = [key for key in ([name] if name in own else own) if own[key].numel() == count]
    best = max(sized, key=lambda key: sum(map(str.__eq__, key.split(".")[::-1], name.split(".")[::-1])), default=None)
    return None if best is None else tuple(own[best].shape)


def _group(settings: dict[str, Any], usual: int | None = 128) -> int | None:
    return size if (size := settings.get("group_size", usual)) and size > 0 else None


def _bitsandbytes(settings: dict[str, Any]) -> Scheme:
    kind = settings.get("bnb_4bit_quant_type", "fp4") if settings.get("load_in_4bit") else "int8"
    name = f"bitsandbytes {kind if kind == 'int8' else kind.upper()}"
    if kind not in bnb.PRIORS:
        raise _UnknownError(name)
    return Scheme(name, bnb.read, settings, bnb.PRIORS[kind], (Role.MATRIX,))


def _gptq(settings: dict[str, Any]) -> Scheme:
    bits, layout = settings.get("bits", 4), settings.get("checkpoint_format") or settings.get("format") or "gptq"
    if layout not in ("gptq", "gptq_v2") or settings.get("is_marlin_format") or bits not in (2, 3, 4, 8):
        raise _UnknownError(
            f"GPTQ of {bits!r} bits in the {'marlin' if settings.get('is_marlin_format') else layout} format"
        )
    for field in (field for field in ("rotation", "adapter") if settings.get(field)):
        raise _UnknownError(f"GPTQ and its {field} setting")
    prior = integers(bits, _group(settings), settings.get("sym", True))
    return Scheme(
        f"GPTQ int{bits}", gptq.read_gptq, settings, prior.off_grid() if gptq.is_shuffled(settings) else prior
    )


def _awq(settings: dict[str, Any]) -> Scheme:
    bits, layout = settings.get("bits", 4), str(settings.get("version") or settings.get("format") or "gemm").lower()
    if (bits, layout) != (4, "gemm") or settings.get("backend") == "llm-awq":
        raise _UnknownError(
            f"AWQ of {bits!r} bits in the {layout if layout != 'gemm' else settings.get('backend')} layout"
        )
    return Scheme("AWQ int4", gptq.read_awq, settings, integers(4, _group(settings)))


def _compressed_tensors(settings: dict[str, Any]) -> Scheme:
    groups = [group for group in (settings.get("config_groups") or {}).values() if group.get("weights")]
    layouts = {group.get("format") or settings.get("format") for group in groups} or {settings.get("format")}
    layouts |= {(settings.get("sparsity_config") or {}).get("format", "dense")} - {"dense"}
    if odd := sorted(map(str, layouts - set(_COMPRESSED))) + ["transform_config"] * bool(
        settings.get("transform_config")
    ):
        raise _UnknownError(f"compressed-tensors' {odd[0]}")
    first = groups[0]["weights"]
    if not all(1 <= group["weights"]["num_bits"] <= 8 for group in groups):
        raise ValueError("num_bits must be from 1 to 8")
    if first.get("type", "int") == "int":
        kind, prior = (
            f"int{first['num_bits']}",
            integers(first["num_bits"], _group(first, None), first.get("symmetric", True)),
        )
        prior = prior.off_grid() if scaled.is_shuffled(first) else prior
    else:
        kind, prior = ("FP8", scaled.FP8) if first["num_bits"] == 8 else ("MXFP4", scaled.MXFP4)
    rounds = any(group.get("input_activations") for group in groups)
    return Scheme(f"compressed-tensors {kind}", scaled.read_compressed, settings, prior, rounds_activations=rounds)


def _fp8(settings: dict[str, Any]) -> Scheme:
    if (block := settings.get("weight_block_size")) and len(block) != 2:
        raise ValueError("weight_block_size must be two numbers")
    return Scheme("FP8", scaled.read_fp8, settings, scaled.FP8, rounds_activations=True)


def _mxfp4(settings: dict[str, Any]) -> Scheme:
    return Scheme("MXFP4", scaled.read_mxfp4, settings, scaled.MXFP4, (Role.EXPERTS,))


def _quanto(settings: dict[str, Any]) -> Scheme:
    kind = str(settings.get("weights", "int8")).removeprefix("q")
    prior = integers(int(kind[3:]), None) if kind.startswith("int") else scaled.FP8
    rounds = settings.get("activations") not in (None, "none")
    return Scheme(f"optimum-quanto {kind}", quanto.read, settings, prior, (Role.MATRIX,), rounds)


_METHODS = {
    "awq": _awq,
    "bitsandbytes": _bitsandbytes,
    "compressed-tensors": _compressed_tensors,
    "fbgemm_fp8": _fp8,
    "fp8": _fp8,
    "gptq": _gptq,
    "mxfp4": _mxfp4,
    "quanto": _quanto,
}


def find_scheme(source: Source, settings: Any) -> Scheme | None:
    """`settings` is the config's quantization_config. optimum-quanto writes a file of its own instead."""
    layers = read_json(file) if not settings and (file := source.rare_file(quanto.MAP)) else None
    try:
        if layers is not None:
            usual = next(layer for layer in layers.values() if layer["weights"] != "none")
            scheme = _quanto(usual)
            return replace(scheme, roles=(Role.MATRIX, Role.HEAD)) if "lm_head" in layers else scheme
        if not settings:
            return None
        details = settings if isinstance(settings, dict) else {}
        old = details.get("load_in_4bit") or details.get("load_in_8bit")
        method = str(details.get("quant_method") or ("bitsandbytes" if old else "an unnamed method")).lower()
        if method not in _METHODS:
            raise _UnknownError(method)
        if not all(isinstance(details.get(field) or [], list) for field in _SKIP_LISTS):
            raise TypeError("the layers that it leaves out must be a list")
        return _METHODS[method](details)
    except _UnknownError as error:
        raise CheckpointError(
            f"{source.name} is already quantized, with {error}, which lowvram does not read. It reads bitsandbytes, "
            "optimum-quanto, GPTQ, AWQ, compressed-tensors, FP8 and MXFP4. Load the model that this was made from."
        ) from None
    except (AttributeError, LookupError, StopIteration, TypeError, ValueError) as error:
        raise CheckpointError(f"The quantization settings of {source.name} are not valid: {error!r}") from error
