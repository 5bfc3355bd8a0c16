"""Lets transformers build the model and match the checkpoint to it, and refuses what it would let pass."""

import copy
import re
from collections.abc import Mapping
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from lowvram.errors import CheckpointError, some_of, warn
from lowvram.loading.architecture import Architecture
from lowvram.loading.checkpoint import already_quantized
from lowvram.loading.deferred import Deferred
from lowvram.loading.quiet import building

_PACKED_NAMES = re.compile(
    r"[._](qweight|qzeros|g_idx|weight_packed|weight_scale(_inv)?|scale_weight|absmax|SCB|_data|proj_blocks)$"
)
_NUMBERED = re.compile(r"\.\d+\.")


def bind(
    architecture: Architecture, tensors: dict[str, Deferred], dtype: torch.dtype, exact: dict[str, Deferred]
) -> Any:
    """A model whose weights are all still deferred, but for a new head's.

    `exact` holds those of the tensors that have the model's own names, layouts and ties, whatever its config says.
    """
    _refuse_quantized(tensors)
    wanted = {name: tensor.shape for name, tensor in architecture.skeleton.state_dict(keep_vars=True).items()}
    with building():
        if {name: tensor.shape for name, tensor in exact.items()} == wanted:
            model = _unmatched(architecture, dtype)
        else:
            # transformers would fill what is missing with random numbers, in RAM. So this pass is on the meta device.
            options = {"device_map": "meta", "ignore_mismatched_sizes": True}
            trial, report = _from_pretrained(architecture, tensors, dtype, **options)
            _check_shapes(report["mismatched_keys"])
            _check_missing(report["missing_keys"] & wanted.keys(), architecture.new_head)
            _check_leftovers(set(report["unexpected_keys"]), trial)
            absent = {name: trial.get_parameter_or_buffer(name) for name in report["missing_keys"] - wanted.keys()}
            tensors = tensors | {name: _left_out(name, like) for name, like in absent.items()}
            model = _from_pretrained(architecture, tensors, dtype)[0]
    assign(model, {name: tensor for name, tensor in exact.items() if name in wanted})
    return model


def _unmatched(architecture: Architecture, dtype: torch.dtype) -> Any:
    """With only the buffers that no checkpoint holds. Matching names would take as long as reading a gigabyte."""
    with torch.device("meta"):
        model = architecture.model_class._from_config(copy.deepcopy(architecture.config), dtype=dtype)
    stored = model.state_dict(keep_vars=True)
    for tensor in stored.values():
        tensor._is_hf_initialized = True
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        if name not in stored:
            path, _, leaf = name.rpartition(".")
            setattr(model.get_submodule(path), leaf, torch.empty_like(buffer, device="cpu"))
    model.initialize_weights()
    return model.eval()


def _left_out(name: str, like: torch.Tensor) -> Deferred:
    """Stands for a tensor of a tower that will be dropped."""
    return Deferred(like.shape, like.dtype, torch.zeros((), dtype=like.dtype).expand(like.shape).__getitem__, name)


def assign(model: Any, tensors: Mapping[str, torch.Tensor]) -> None:
    """Names that are given the same tensor are tied, and no others."""
    made: dict[int, torch.Tensor] = {}
    for name, tensor in tensors.items():
        path, _, leaf = name.rpartition(".")
        old = getattr(owner := model.get_submodule(path), leaf)
        if id(tensor) not in made:
            new = tensor.detach().to(old.dtype)
            made[id(tensor)] = torch.nn.Parameter(new, old.requires_grad) if leaf in owner._parameters else new
        setattr(owner, leaf, made[id(tensor)])


def _from_pretrained(
    architecture: Architecture, tensors: dict[str, Deferred], dtype: torch.dtype, **options: object
) -> tuple[Any, dict[str, Any]]:
    try:
        return architecture.model_class.from_pretrained(
            None, config=architecture.config, state_dict=dict(tensors), dtype=dtype, use_kernels=False,
            output_loading_info=True, **options,
        )  # fmt: skip
    except RuntimeError as error:
        raise _conversion_error(error) or error from error


def _conversion_error(error: RuntimeError) -> CheckpointError | None:
    """transformers logs which tensors could not be merged, and raises without naming them. Its frame knows."""
    trace, failed = error.__traceback__, None
    while trace:
        failed = getattr(trace.tb_frame.f_locals.get("loading_info"), "conversion_errors", None) or failed
        trace = trace.tb_next
    if not failed:
        return None
    return CheckpointError(
        f"The stored parts of {some_of(failed)} do not fit together: one is missing or has the wrong shape."
    )


def _refuse_quantized(tensors: dict[str, Deferred]) -> None:
    for name, tensor in tensors.items():
        file = tensor.origin.rpartition(" in ")[2]
        if _PACKED_NAMES.search(name):
            raise already_quantized(name, file, "is part of a packed weight")
        if name.endswith(("weight", "_proj")) and (tensor.itemsize == 1 or not tensor.is_floating_point()):
            raise already_quantized(name, file, f"has the type {tensor.dtype}")


def _check_shapes(mismatched: Any) -> None:
    if mismatched:
        name, stored, wanted = min(mismatched)
        others = f" {len(mismatched) - 1} more tensors differ." if len(mismatched) > 1 else ""
        raise CheckpointError(
            f"{name} has the shape {list(stored)} in the checkpoint, but config.json makes it {list(wanted)}.{others}"
        )


def _check_missing(missing: set[str], new_head: bool) -> None:
    lost = {name for name in missing if not new_head or _NUMBERED.search(name) or "embed" in name}
    if lost:
        raise CheckpointError(
            f"The checkpoint lacks {some_of(lost)}. Either it is incomplete, or config.json or model_class does not "
            "belong to it."
        )
    if missing:
        warn(f"The checkpoint has no {some_of(missing)}. They start from random values: train them before use.")


def _check_leftovers(leftovers: set[str], model: Any) -> None:
    """Other heads and old buffers are normal. Layers or biases that the config denies mean a wrong model."""
    modules, config = dict(model.named_modules()), model.config.get_text_config()
    prefix = f"{model.base_model_prefix}."
    predictors = max(getattr(config, name, None) or 0 for name in ("num_nextn_predict_layers", "num_mtp_layers"))

    def module_at(path: str) -> Any:
        return next((modules[at] for at in (path, prefix + path, path.removeprefix(prefix)) if at in modules), None)

    def denied(name: str) -> bool:
        owner, _, leaf = name.rpartition(".")
        if leaf == "bias" and isinstance(module_at(owner), torch.nn.Linear | Conv1D):
            return True
        lists = ((module_at(name[: match.start()]), int(match[0][1:-1])) for match in _NUMBERED.finditer(name))
        return any(
            isinstance(layers, torch.nn.ModuleList) and index >= len(layers) + predictors for layers, index in lists
        )

    if extra := set(filter(denied, leftovers)):
        raise CheckpointError(
            f"The checkpoint holds {some_of(extra)}, for which config.json has no place. Check its count of layers "
            "(num_hidden_layers) and its bias fields."
        )
