"""What a model needs, once its weights are in place, to behave as any other transformers model does."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer

from lowvram.bound import Bound
from lowvram.generation.attention import use_attention
from lowvram.generation.runtime import Runtime, attach
from lowvram.loading import vocabulary
from lowvram.loading.placement import connect, torch_device
from lowvram.planning.footprint import Footprint, Kind
from lowvram.planning.hardware import note_loaded
from lowvram.planning.plan import Plan
from lowvram.saved.writing import take_over_saving
from lowvram.weights import experts
from lowvram.weights.backends import backend
from lowvram.weights.pages import watch_for_training
from lowvram.weights.tensor import PackedTensor


class ExactBuffers(dict):
    """A module's buffers, of which a cast to 16 bits leaves the fp32 ones as they are.

    Rotary frequencies that `model.to(torch.bfloat16)` had rounded would put distant tokens at the wrong angles.
    """

    def __setitem__(self, name: str, new: Tensor | None) -> None:
        old = self.get(name)
        if old is not None and new is not None and _is_rounded_copy(new, old):
            new = old.to(new.device)
        super().__setitem__(name, new)


def _is_rounded_copy(new: Tensor, old: Tensor) -> bool:
    narrowed = old.dtype == torch.float32 and new.dtype in (torch.float16, torch.bfloat16)
    return narrowed and not old.is_meta and not new.is_meta and torch.equal(old.to(new), new)


class _Method:
    quant_method = "lowvram"


class Quantizer(HfQuantizer):
    """Answers what transformers asks about a quantized model."""

    is_trainable = True  # gradients pass through packed weights, to whatever else is trained
    is_compileable = False  # else generate starts torch.compile by itself

    def __init__(self) -> None:
        super().__init__(_Method(), pre_quantized=False)
        take_over_saving()

    def __reduce__(self) -> tuple:
        return Quantizer, ()  # so that a model which is unpickled in another process can be saved there

    def is_serializable(self) -> bool:
        return False  # by transformers' own code

    def _dequantize(self, model: nn.Module, dtype: torch.dtype | None = None) -> nn.Module:
        plain: dict[Tensor, nn.Parameter] = {}  # so that tied weights stay tied
        for module in model.modules():
            for name, weight in module.named_parameters(recurse=False):
                if isinstance(weight, PackedTensor):
                    if weight not in plain:
                        plain[weight] = nn.Parameter(weight.dequantize())
                    setattr(module, name, plain[weight])
        del model.lowvram_plan
        vars(model).pop("is_loaded_in_8bit", None)
        return model.to(dtype)


def prepare_kernels(footprint: Footprint, plan: Plan) -> None:
    """Builds them before the weights come, while memory is still free."""
    needs: dict[torch.device, set[str]] = defaultdict(set)
    for unit in footprint.units:
        for weight in unit.weights if unit.kind is not Kind.EMBEDDING else ():
            wanted = {
                plan.formats.get(weight.name, "unquantized" if len(weight.shape) == 2 else None),
                "attention" if unit.cached else None,
            }
            wanted |= {"int4"} if wanted & {"int5", "int6"} else set()  # which calibration runs on
            needs[torch_device(plan.places[weight.name])].update(filter(None, wanted))
    for device, wanted_there in needs.items():
        if wanted_there:
            backend(device).prepare(wanted_there)


def finish(model: Any, footprint: Footprint, plan: Plan, our_attention: bool) -> None:
    for module in model.modules():
        if any("freq" in name for name in module._buffers):
            module._buffers = ExactBuffers(module._buffers)
        if hasattr(getattr(module, "config", None), "dtype"):
            module.config.dtype = plan.torch_dtype
    experts.use_kernels(model)
    if our_attention:
        use_attention(model)
    connect(model, footprint, plan)
    if isinstance(model, PreTrainedModel):
        attach(model, footprint, plan)
        vocabulary.attach(model)
        watch_for_training(model)
    if plan.formats:
        model.hf_quantizer = Quantizer()
        # By this PEFT knows a quantized model of any width. The flag for 4 bits would make transformers import
        # bitsandbytes.
        model.is_loaded_in_8bit = True
    model.lowvram_plan = plan
    note_loaded(model)


def unfinish(model: nn.Module) -> None:
    """Takes off the hooks of an earlier plan: a model that was loaded unquantized can be quantized later."""
    vars(model).pop("hf_device_map", None)
    for module in model.modules():
        for name in [name for name, value in vars(module).items() if isinstance(value, Bound)]:
            delattr(module, name)
        for hooks in (module._forward_pre_hooks, module._forward_hooks):
            for key in [key for key, hook in hooks.items() if isinstance(getattr(hook, "__self__", None), Runtime)]:
                del hooks[key]
