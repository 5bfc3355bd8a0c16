"""Refusing, before any work, what there is no room for; and refusing to pass on logits that have overflowed."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from lowvram.errors import DoesNotFitError, NonFiniteError
from lowvram.planning.devices import Device, size_text
from lowvram.planning.footprint import Footprint
from lowvram.planning.hardware import free_memory
from lowvram.planning.memory import Needs, Use
from lowvram.planning.packing import first_true
from lowvram.planning.plan import Plan
from lowvram.planning.precision import Storage
from lowvram.planning.search import LEAST_CHUNK
from lowvram.planning.sizes import Job

_WHOLE = (
    " The prompt cannot be fed in chunks, since it has images or token types, asks for every token's output, or does "
    "without lowvram's cache."
)


class Room:
    """Judges a job by how much more it needs than the planned one."""

    def __init__(self, footprint: Footprint, plan: Plan, storage: Storage | None = None) -> None:
        """`storage` stands for the plan's where a job brings another kind of cache."""
        self.plan, self.footprint, self._as_planned = plan, footprint, Needs(footprint, plan, plan.split)
        self.needs = Needs(footprint, storage, plan.split) if storage else self._as_planned
        first = plan.devices[0].device
        self.places = {unit: plan.places[unit.weights[0].name] if unit.weights else first for unit in footprint.units}

    def _uses(self, job: Job, needs: Needs | None = None) -> list[Use]:
        devices = [Device(use.device, use.budget, tuned=use.tuned) for use in self.plan.devices]
        return (needs or self.needs).uses(self.places, devices, job, self.plan.streams)

    @cached_property
    def _planned(self) -> list[Use]:
        return self._uses(self.plan.job, self._as_planned)

    def _lack(self, job: Job, cached: int) -> tuple[str, int] | None:
        """A device that is too small, and by how much. `cached` tokens have their memory already."""
        held = self._uses(job._replace(context=max(1, cached)))
        for promised, planned, wanted, have in zip(
            self.plan.devices, self._planned, self._uses(job), held, strict=True
        ):
            if (extra := wanted.total - planned.total) > 0:
                short, free = promised.total + extra - promised.budget, free_memory(wanted.device)
                if free is not None:
                    short = max(short, wanted.kv_cache + wanted.working - have.kv_cache - free)
                if short > 0:
                    return wanted.device, short
        return None

    def chunk_for(self, batch: int, prompt: int, tokens: int, cached: int, divisible: bool) -> int:
        """The tokens of each row to feed at once, for a prompt after `cached` tokens that may grow to `tokens`."""
        plan, positions = self.plan, self.footprint.positions
        if positions and tokens > positions:  # on a card, reading past the table would end the whole process
            room = positions + 1 - cached - prompt
            remedy = f"Lower max_new_tokens to {room:,}." if room > 0 else "Shorten the prompt."
            raise DoesNotFitError(
                f"The model has positions for {positions:,} tokens, and {tokens:,} are asked for. {remedy}"
            )
        size = min(prompt, max(1, plan.chunk // batch)) if divisible else prompt
        within = batch <= plan.batch and tokens <= plan.context and self.needs.storage is plan
        if within and (divisible or not self.footprint.chunked or batch * size <= plan.chunk):
            return size
        while lack := self._lack(job := Job(tokens, batch, batch * size), cached):
            if not divisible or batch * size <= LEAST_CHUNK or size == 1:
                whole = "" if divisible or not self.footprint.chunked else _WHOLE
                raise DoesNotFitError(
                    f"A batch of {batch:,} at up to {tokens:,} tokens needs {size_text(lack[1])} more than there is on "
                    f"{lack[0]}. The model was planned for a batch of {plan.batch:,} at {plan.context:,}.{whole} To go "
                    f"on, {', or '.join(self._remedies(job, cached, cached + prompt))}."
                )
            size //= 2
        return size

    def _remedies(self, job: Job, cached: int, prompt: int) -> Iterator[str]:
        def too_long(tokens: int) -> object:
            return self._lack(job._replace(context=tokens), cached)

        def too_many(batch: int) -> object:
            return self._lack(Job(job.context, batch, job.chunk // job.batch * batch), cached)

        def reserves_enough(context: int) -> bool:
            planned = self._uses(Job(context, job.batch, LEAST_CHUNK), self._as_planned)
            return all(ours.total >= wanted.total for ours, wanted in zip(planned, self._uses(job), strict=True))

        most = first_true(cached + 1, job.context, too_long) - 1
        if most > prompt:
            yield f"lower max_new_tokens to {most - prompt:,}"
        elif most > cached:
            yield f"keep the prompt and its answer within {most:,} tokens"
        if batch := first_true(1, job.batch, too_many) - 1:
            yield f"pass at most {batch:,} sequences at once, counting beams"
        usual = job.chunk <= max(LEAST_CHUNK, job.batch) and self.needs.storage is self.plan
        context = job.context if usual else first_true(job.context, 2**24, reserves_enough)
        yield f"load the model with context={context} and batch={job.batch}"


def check_files(model: Any) -> None:
    """Reading a mapped file that has been cut short would kill the process."""
    for file in getattr(model, "lowvram_mapped", ()):
        file.check()


def check_logits(logits: Tensor, plan: Plan, model: Any) -> None:
    """-inf is allowed: some models mask tokens with it."""
    if not logits.numel() or math.isfinite(logits.detach().max()):
        return
    if (dtype := model.dtype) == torch.float16:
        remedy = "Its values outgrew float16. Load it with dtype='bfloat16', or on an older card dtype='float32'."
    elif dtype == torch.float32 and plan.cache_dtype == "float16":
        remedy = "If the inputs are finite, its keys or values outgrew the float16 cache. Load it with dtype='float32'."
    else:
        remedy = f"{dtype} seldom overflows, so check the inputs, and any change made to the weights."
    raise NonFiniteError(f"The model's logits hold NaN or infinity. {remedy}")
