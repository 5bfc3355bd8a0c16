"""Which number type suits a model on some hardware, and why. It is pure."""

import textwrap
from dataclasses import asdict, dataclass, replace
from typing import Any

from lowvram.planning.devices import Hardware, size_text
from lowvram.planning.footprint import Footprint
from lowvram.planning.options import Options
from lowvram.planning.plan import Plan
from lowvram.planning.recipes import Recipe, Rung
from lowvram.planning.report import WIDTH, bullets
from lowvram.planning.search import Search

_TRAITS = {
    "float32": "It is exact, and twice the size of the 16-bit types for no gain in quality.",
    "bfloat16": "It has float32's range, so nothing overflows.",
    "float16": "It is finer than bfloat16 but ends at 65,504, which this family is not known to pass.",
    "int8": "It loses about as little as bfloat16 does.",
    "int4": "It loses a little quality, and reads the least for each token.",
}


@dataclass(frozen=True)
class Option:
    name: str
    bytes: int  # of the weights
    fits: bool  # on the GPUs, or in RAM if there are none, with the cache and working memory
    usable: bool
    reason: str


@dataclass(frozen=True, repr=False)
class Advice:
    model: str
    dtype: str
    precision: str
    fits: bool
    options: tuple[Option, ...]
    advice: tuple[str, ...]
    python: str

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"options": [asdict(option) for option in self.options], "advice": [*self.advice]}

    def __str__(self) -> str:
        choice = (
            f"{self.dtype}, unquantized"
            if self.precision == "none"
            else f"{self.precision} weights with {self.dtype} activations"
        )
        lines = [f"{self.model}: use {choice}." if self.fits else f"{self.model} does not fit, even as {choice}.", ""]
        for option in self.options:
            verdict = "unusable" if not option.usable else "fits" if option.fits else "too large"
            start = f"{option.name:<9}{size_text(option.bytes):>10}  {verdict:<11}"
            lines.append(textwrap.fill(option.reason, WIDTH, initial_indent=start, subsequent_indent=" " * len(start)))
        return "\n".join([*lines, "", *bullets(self.advice), "", self.python]).rstrip()

    __repr__ = __str__  # which is what a notebook shows


def _names(hardware: Hardware, test: Any) -> str:
    return " and the ".join(dict.fromkeys(gpu.label or gpu.name for gpu in hardware.gpus if test(gpu)))


def _judge(
    name: str, footprint: Footprint, hardware: Hardware, recipe: Recipe, options: Options, used: Hardware
) -> Option:
    """`used` has only the cards that the plan takes, so that an old card which is not needed rules nothing out."""
    quantized = name.startswith("int")
    asked = replace(options, precision=name) if quantized else replace(options, precision="none", dtype=name)
    search = Search(footprint, hardware, recipe, asked)
    attempt = search.on_cards if hardware.gpus else search.in_ram
    layout = next(filter(None, (attempt(rung, 0, search.job) for rung in search.recipe.ladder)), None)
    needs = layout.needs if layout else search.needs(Rung(search.recipe.ladder[0].precision), 0, hardware.gpus)
    size, usable, trait = sum(map(needs.weights, footprint.units)), True, _TRAITS[name]
    if name == "bfloat16" and (old := _names(used, lambda gpu: gpu.capability and not gpu.has_bfloat16)):
        usable, trait = False, f"The {old} cannot compute in it: that takes compute capability 8.0."
    elif name == "float16" and footprint.overflow:
        usable, trait = False, footprint.overflow.reason
    elif name == "float16" and (slow := _names(used, lambda gpu: gpu.slow_float16)):
        usable, trait = False, f"The {slow} has no fast float16, and is many times quicker in float32."
    elif not quantized and not hardware.gpus:
        trait = "On a CPU, int8 is several times faster."
    room = "" if layout else ", too much beside the cache and working memory"
    return Option(
        name, size, layout is not None, usable, f"{name} needs {size_text(size)} for the weights{room}. {trait}"
    )


def _fp8(hardware: Hardware) -> str:
    if not hardware.gpus:
        return "FP8 needs a recent GPU. int8 is the same size, and has fast CPU kernels."
    if lacking := _names(hardware, lambda gpu: (gpu.capability or 0) < 89):
        return f"FP8: the {lacking} has no FP8 units, which came with Ada and Hopper. int8 is the same size."
    return "FP8: the cards have FP8 units, but int8 is the same size, and rounds weights more finely."


def _python(plan: Plan, footprint: Footprint, recipe: Recipe, options: Options) -> str:
    given: dict[str, object] = {"recipe": recipe.name} if recipe.name != "balanced" else {}
    # By name, mixed would not fill the room, and a quantized source would not be left as it is.
    if options.precision or not (plan.precision == "mixed" or footprint.provenance.priors):
        given["precision"] = plan.precision
    given |= {"dtype": plan.dtype} if plan.dtype == plan.cache_dtype else {}  # naming float32 would widen the cache too
    given |= {name: getattr(options, name) for name in ("context", "kv_cache", "max_memory") if getattr(options, name)}
    given |= {"batch": options.batch} if options.batch > 1 else {}
    given |= {"offload_folder": str(options.offload_folder)} if options.offload_folder else {}
    return f"model = lowvram.load({', '.join([repr(plan.model), *(f'{k}={v!r}' for k, v in given.items())])})"


def make_advice(
    plan: Plan, footprint: Footprint, hardware: Hardware, recipe: Recipe, options: Options, extra: str = ""
) -> Advice:
    """`extra` holds further arguments for the line of Python."""
    taken = {use.device for use in plan.devices}
    used = replace(hardware, gpus=tuple(gpu for gpu in hardware.gpus if gpu.name in taken) or hardware.gpus)
    judged = tuple(_judge(name, footprint, hardware, recipe, options, used) for name in _TRAITS)
    mixed = [f"mixed gives tensors 5 or 6 bits as far as the room goes: {plan.bits_per_weight:.2f} on average."]
    sentences = (*mixed * (plan.precision == "mixed" and not footprint.provenance.priors), _fp8(hardware), *plan.advice)
    python = f"{_python(plan, footprint, recipe, options)[:-1]}{extra})" if plan.fits else ""
    return Advice(plan.model, plan.dtype, plan.precision, plan.fits, judged, sentences, python)
