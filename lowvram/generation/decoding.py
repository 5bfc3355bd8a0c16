"""Whether a model's decoding steps are replayed, and saying so where they are not."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from lowvram.errors import warn
from lowvram.generation.cache import Settings
from lowvram.generation.guards import Room
from lowvram.planning import speeds
from lowvram.planning.cpu_rates import usual_rates
from lowvram.planning.devices import Device
from lowvram.planning.hardware import device_here
from lowvram.planning.options import one_of
from lowvram.replay.ahead import Ahead, Greedy
from lowvram.replay.decoder import Decoder
from lowvram.replay.drafting import Drafter
from lowvram.replay.library import Library, has_hooks, stamp
from lowvram.weights.backends import backend

MODES = ("drafted", "replayed", "eager")
REPLAY_FROM_STEPS = 24  # recording costs about as much as this many replayed steps save
REPLAY_FROM_TOKENS = 256  # or as a prompt of this many does


def chosen_mode() -> str:
    return one_of("LOWVRAM_DECODING", os.environ.get("LOWVRAM_DECODING") or MODES[0], MODES)


def is_watched() -> bool:
    """Whether something changes or records torch's operations in this thread."""
    return bool(torch._C._len_torch_dispatch_stack() or torch._C._is_any_autocast_enabled())


class Decoding:
    def __init__(self, room: Room) -> None:
        self._room, self._plan = room, room.plan
        self.unsuited: str | None = None  # why the model last had to decode through Python
        recurrent = any(unit.state for unit in room.footprint.units)
        stretches = bool(room.plan.formats) and not (room.plan.split or recurrent)
        self.reads_prompts = room.footprint.chunked and stretches  # whether a program may
        self.forget()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_library": None, "_for_crowd": None}

    def forget(self) -> None:
        self._library: Library | None = None
        self._for_crowd: Library | None = None

    def for_crowd(self, model: Any, settings: list[Settings]) -> Library | None:
        """The model is looked over whenever a sequence joins."""
        if not all(one.in_crowd for one in settings):
            self._for_crowd = self.library(model)
            for one in settings:
                one.in_crowd = True
        return self._for_crowd

    def library(self, model: Any) -> Library | None:
        """The programs for the model as it now is. None if its own code must run."""
        on_cpu = model.device.type == "cpu"  # where, beside plain torch's products, Python hardly shows
        if chosen_mode() == "eager" or (on_cpu and backend(model.device).name == "torch"):
            return None
        obstacles = {
            "it has hooks": has_hooks(model, model.lowvram_runtime),
            "it is in training mode": model.training,
            "it runs under autocast or a tracer": is_watched(),
            "it has code of its own": model.is_remote_code(),
            "its attention works in chunks": getattr(
                model.config.get_text_config(decoder=True), "attention_chunk_size", None
            ),
        }
        if reason := next((reason for reason, found in obstacles.items() if found), None):
            self.fall_back(model, reason)
            return None
        if (stamped := stamp(model)) is None:
            self.forget()
            return Library(None)
        if self._library is None or self._library.stamp != stamped:
            self._library = Library(stamped)
        return self._library

    def decoder(self, model: Any, config: Any, prompt: torch.Tensor, longest: int) -> Decoder | None:
        """For a call with this generation config, whose text may grow to `longest` tokens."""
        if (config.max_new_tokens or longest - prompt.shape[-1]) < REPLAY_FROM_STEPS:
            return None
        if config.output_attentions or config.output_hidden_states:
            self.fall_back(model, "its attentions or hidden states are asked for")
            return None
        if (library := self.library(model)) is None:
            return None
        if len(prompt) > 1 or model.config.is_encoder_decoder:
            return Decoder(library, None)
        known = prompt[0].clamp(0, max(0, self._room.footprint.vocabulary - 1))  # an image's token may have no row
        drafter = Drafter(known.tolist(), self._drafts, longest) if chosen_mode() == "drafted" else None
        greedy = None if config.do_sample else self._greedy(config, longest)
        edge = getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", None)
        return Decoder(library, Ahead(drafter, greedy, edge) if drafter or greedy else None)

    def _greedy(self, config: Any, longest: int) -> Greedy | None:
        if self._plan.split or self._runs(0) < 2:
            return None
        ends = frozenset(() if config._eos_token_tensor is None else config._eos_token_tensor.flatten().tolist())
        return Greedy(self._runs, ends, self._room.footprint.vocabulary, longest)

    def for_prompt(self, model: Any, prompt: torch.Tensor, decoder: Decoder | None) -> Library | None:
        """Where the steps will be recorded anyway, or the prompt alone repays that. Earlier calls play no part."""
        if not self.reads_prompts or model.device.type != "cpu":
            return None
        return decoder.library if decoder else self.library(model) if prompt.numel() >= REPLAY_FROM_TOKENS else None

    @cached_property
    def _devices(self) -> dict[str, Device]:
        cpu = usual_rates()  # not measured ones, so that a call gives the same before and after `lowvram bench`
        return {use.device: device_here(use.device, use.tuned, cpu) for use in self._plan.devices}

    @cached_property
    def _drafts(self) -> dict[int, Callable[[int], float]]:
        return speeds.drafts(self._room.needs, self._room.places, self._devices)

    @cached_property
    def _runs(self) -> Callable[[int], int]:
        return speeds.runs(self._room.needs, self._room.places, self._devices)

    def fall_back(self, model: Any, reason: str) -> None:
        self.unsuited, sentence = reason, f"The model decodes through Python, which is slower, since {reason}."
        if (plan := getattr(model, "lowvram_plan", None)) and sentence not in plan.advice:
            model.lowvram_plan = replace(plan, advice=(*plan.advice, sentence))
            warn(sentence)
