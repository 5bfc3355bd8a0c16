"""The programs of one model. They are kept from call to call, for as long as nothing about the model changes."""

import sys
import threading
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules import module as all_modules
from transformers import PreTrainedConfig

from lowvram.bound import Bound
from lowvram.errors import LowVramError, first_line
from lowvram.generation.cache import cached_tokens, decoder_cache, our_layers, settings_of
from lowvram.replay.learning import Learned, Step, learn
from lowvram.replay.nodes import UnsuitedError
from lowvram.replay.program import Arenas
from lowvram.replay.states import rehearsal, state_facts, state_tensors
from lowvram.weights.backends import forced_backend

MOST_PROGRAMS = 20
_SIMPLE = {int, float, bool, str, type(None)}
_IDLE = {"generation_config", "lowvram_plan", "_modules"}  # nothing in a step reads these, or they are walked anyway


def _stamped(value: Any) -> Any:
    kind = type(value)
    if kind in _SIMPLE:
        return value
    if isinstance(value, Tensor):
        return id(value), value.data_ptr(), value.dtype
    if isinstance(value, dict):
        return [(key, _stamped(item)) for key, item in value.items()] if value else ()
    return [_stamped(item) for item in value] if kind in (list, tuple, set) else id(value)


def stamp(model: Any) -> list[Any] | None:
    """Changes with any attribute, config or code of the model. Programs read the weights' values where they lie.

    None if a module has a function of the user's own, whose state cannot be seen.
    """
    found: list[Any] = [torch.get_num_threads(), forced_backend()]
    kinds, configs = dict[type, None](), dict[int, Any]()
    for module in model.modules():
        held = vars(module)
        if not isinstance(held.get("forward"), Bound | None):
            return None
        if isinstance(config := held.get("config"), PreTrainedConfig):
            configs[id(config)] = config
        kinds[type(module)] = None
        found += [id(module), *[_stamped(value) for name, value in held.items() if name not in _IDLE]]
    files = {kind.__module__: None for kind in kinds}
    code = [*map(vars, kinds), *(vars(sys.modules[name]) for name in files if name in sys.modules)]
    functions = [id(value) for names in code for value in names.values() if callable(value)]
    return [found, functions, [_stamped(vars(config)) for config in configs.values()]]


def has_hooks(model: Any, ours: object) -> bool:
    """A replay would not call them. transformers' own serve only the outputs that are asked for."""
    hooks = [*all_modules._global_forward_hooks.values(), *all_modules._global_forward_pre_hooks.values()]
    for part in model.modules():
        hooks += [*part._forward_hooks.values(), *part._forward_pre_hooks.values()]
    return any(
        getattr(hook, "__self__", None) is not ours
        and not str(getattr(hook, "__module__", "")).startswith("transformers.")
        for hook in hooks
    )


class Library:
    def __init__(self, stamped: list[Any] | None) -> None:
        self.stamp = stamped
        self._programs: OrderedDict[Any, Learned | str] = OrderedDict()  # or why there can be none
        self._arenas, self._seeds = Arenas(), dict[Any, Any]()
        self._lock = threading.RLock()  # over the arenas

    def find(self, model: Any, step: Step) -> Learned:
        """Raises UnsuitedError."""
        return (step.rows > 1 and self.find_stretchy(model, step)) or self._find(model, step)

    def find_stretchy(self, model: Any, step: Step) -> Learned | None:
        """The program of one token, if it serves any number of them. The cache may be empty."""
        layers = decoder_cache(step.cache).layers
        if model.lowvram_runtime.plan.split or not step.is_lasting or state_tensors(layers):
            return None
        single = step.single if cached_tokens(step.cache) else self._seeded(model, step.single)
        return found if (found := self._find(model, single)).program.stretchy else None

    def _seeded(self, model: Any, step: Step) -> Step:
        """With a cache of the same kind that holds a token, which a rehearsal needs."""
        settings = settings_of(step.cache)
        assert settings
        key = settings.int8, settings.narrow_dtype, settings.lazy, *(layer.window for layer in our_layers(step.cache))
        with self._lock:
            if key not in self._seeds:
                model.forward(**step._replace(cache=(seed := rehearsal(step.cache, 1)), mask=None).arguments)
                self._seeds[key] = seed
            return step._replace(cache=self._seeds[key])

    def _find(self, model: Any, step: Step) -> Learned:
        settings, layers = settings_of(step.cache), decoder_cache(step.cache).layers
        assert settings
        shapes = [(name, tensor.shape, tensor.dtype) for name, tensor in step.tokens.items()]
        cached = [(one.window, s.floats.dtype, s.int8) for one in our_layers(step.cache) for s in one.stores[:1]]
        plain = {name: value if type(value) in _SIMPLE else type(value) for name, value in step.others.items()}
        key = repr((shapes, step.mask is None, cached, settings.lazy, state_facts(layers), sorted(plain.items())))
        with self._lock:
            if key not in self._programs:
                self._programs[key] = self._learned(model, step)
                if len(self._programs) > MOST_PROGRAMS:
                    self._programs.popitem(last=False)
            self._programs.move_to_end(key)
            if isinstance(found := self._programs[key], str):
                raise UnsuitedError(found)
            return found

    def _learned(self, model: Any, step: Step) -> Learned | str:
        try:
            return learn(model, step, self._arenas)
        except UnsuitedError as error:
            return str(error)
        except (LowVramError, torch.OutOfMemoryError) as error:  # which the next call may not meet
            raise UnsuitedError(f"recording it failed ({first_line(error)})") from error
        except Exception as error:  # a model's code can raise anything, and so can a driver's
            return f"recording it failed ({first_line(error)})"

    def run(self, learned: Learned, step: Step, caches: Sequence[Any], **how: Any) -> Tensor:
        with self._lock:
            return learned.program.run(step.tokens, caches, step.mask, **how)
