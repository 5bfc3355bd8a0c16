"""The passes over a model's tensors that carry out a plan.

The fit needs statistics, and those need a model that runs. So a first load rounds plainly, runs the calibration text,
and reads the tensors again to fit them. Later loads find the statistics in the cache, and take one pass.
"""

import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from lowvram.errors import warn
from lowvram.loading.finishing import finish, prepare_kernels, unfinish
from lowvram.loading.progress import progress_bar
from lowvram.loading.streaming import Target, put, stream, targets
from lowvram.planning.footprint import Footprint
from lowvram.planning.plan import Plan
from lowvram.quality import calibration
from lowvram.quality.calibration import Calibration, is_coarse
from lowvram.quality.statistics import Importance
from lowvram.weights import experts
from lowvram.weights.fitting import is_spiky

FIT_SLOWDOWN = 2.0  # a fitting pass against a plain one


def _is_refitted(target: Target) -> bool:
    return is_coarse(target.format) and not target.kept


@dataclass(frozen=True)
class Passes:
    model: Any
    footprint: Footprint
    plan: Plan
    folder: Path | None  # for what is kept on disk
    progress: bool | None
    our_attention: bool = True

    def _stream(self, label: str, wanted: list[Target], watchful: bool) -> None:
        with progress_bar(label, sum(target.weight.count for target in wanted), self.progress) as done:
            stream(self.model, wanted, self.plan, done, watchful)

    def _targets(self, importance: Importance | None) -> list[Target]:
        known = importance or {}
        return [
            replace(t, importance=known.get(t.weight.name)) for t in targets(self.footprint, self.plan, self.folder)
        ]

    def _load(self, wanted: list[Target], watchful: bool) -> None:
        self._stream(f"Loading {self.plan.model} ({self.plan.summary})", wanted, watchful)
        finish(self.model, self.footprint, self.plan, self.our_attention)

    def _calibrate(self, text: Calibration) -> Importance | None:
        with progress_bar(f"Calibrating on {text.tokens:,} tokens", text.tokens, self.progress) as done:
            return text.run(self.model, done)

    def _begin(self) -> None:
        for message in self.plan.warnings:
            warn(message)
        prepare_kernels(self.footprint, self.plan)

    def in_memory(self, text: Calibration | None) -> None:
        """The float model gives the statistics, before any of it is freed."""
        self._begin()
        experts.use_kernels(self.model)
        importance = self._calibrate(text) if text else None
        unfinish(self.model)
        self._load(self._targets(importance), watchful=False)

    def from_files(self, text: Calibration | None, kept: Path | None) -> None:
        self._begin()
        importance = calibration.read(kept) if kept else None
        if text is None or kept is None or importance is not None:
            self._load(self._targets(importance), watchful=True)
            return
        sources = {
            weight.name: self.model.get_parameter(weight.name)
            for weight in self.footprint.weights
            if weight.name in self.plan.formats
        }
        began, final = time.perf_counter(), self._targets(None)
        self._load([replace(t, format="int4", fitted=False) if _is_refitted(t) else t for t in final], watchful=True)
        if self.progress is not False and any(map(_is_refitted, final)):
            seconds = FIT_SLOWDOWN * (time.perf_counter() - began) + text.tokens / self.plan.prefill_tokens_per_second
            wait = f"{seconds / 60:.0f} minutes" if seconds > 100 else f"{max(1, round(seconds))} s"
            print(
                f"This first load calibrates the model, which takes about {wait} more. Later loads skip that.",
                file=sys.stderr,
            )
        if (importance := self._calibrate(text)) is not None:
            calibration.write(kept, importance)
        again = [
            t
            for t in self._targets(importance)
            if _is_refitted(t) or (t.importance is not None and is_spiky(t.importance))
        ]
        for target in again:  # all are freed first, since they may come back larger
            put(self.model, target.weight, sources[target.weight.name])
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()
        if again:
            self._stream("Fitting the weights", again, watchful=False)
