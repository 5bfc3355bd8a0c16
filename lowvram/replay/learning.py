"""From a model to a checked program for one shape of step.

Two steps are recorded on a small copy of the cache, so the caller's own is never touched. What differs between them is
taken to follow the cache's length. Then both are replayed, and must give the same logits.
"""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowvram.generation.cache import decoder_cache, our_layers, recording
from lowvram.generation.prefill import changing_rotaries
from lowvram.planning.families import replays_growing_tensors
from lowvram.replay import nodes as n
from lowvram.replay.program import Arenas, Program
from lowvram.replay.states import REHEARSED_TOKENS, rehearsal, state_facts, state_tensors
from lowvram.replay.tape import Tape, plain_attention

# Rounded activations magnify differences in the last bit: on SmolLM2-1.7B's rehearsals, to 6% of the logits and a KL
# divergence of 0.024. Now and then a router sends a token elsewhere for them, so only the better of two must be close.
USUAL_ERROR, LARGEST_ERROR = 0.12, 0.5
ATTEMPTS = 3


class Step(NamedTuple):
    """The arguments of the model's forward pass."""

    tokens: dict[str, Tensor]  # the ids, and all else that has one entry for each row, as [..., rows, 1]
    mask: Tensor | None  # None without padding
    cache: Any
    names: tuple[str, str]  # of the mask and the cache
    others: dict[str, Any]

    @property
    def rows(self) -> int:
        return max(tensor.shape[-2] for tensor in self.tokens.values())

    @property
    def single(self) -> "Step":
        """For the last token of its first row."""
        return self._replace(tokens={name: tensor[..., :1, -1:] for name, tensor in self.tokens.items()})

    @property
    def is_lasting(self) -> bool:
        """Whether a program for it would hold nothing that belongs to one call, as an encoder's output does."""
        return all(
            isinstance(value, int | float | str | None) or (type(value) is dict and not value)
            for value in self.others.values()
        )

    def moved(self, ahead: int) -> "Step":
        return self._replace(
            tokens={k: (v + ahead).clamp_min(0) if n.pace_of(k) else v.clone() for k, v in self.tokens.items()}
        )

    @property
    def arguments(self) -> dict[str, Any]:
        return self.tokens | dict(zip(self.names, (self.mask, self.cache), strict=True)) | self.others


class Learned(NamedTuple):
    program: Program
    output: Any  # makes the model's kind of output, from logits
    cache_key: str  # in that


@contextmanager
def _taping(model: Any, tape: Tape) -> Iterator[None]:
    """Rotaries that choose their frequencies by the position are called at every step."""
    rotaries = [module for module in changing_rotaries(model) if "forward" not in vars(module)]

    def called(forward: Any, *args: Any, **kwargs: Any) -> Any:
        return tape.calling(forward, *args, **kwargs) if recording.get() is tape else forward(*args, **kwargs)

    for module in rotaries:
        module.forward = partial(called, module.forward)
    token = recording.set(tape)
    try:
        with tape:
            yield
    finally:
        recording.reset(token)
        for module in rotaries:
            del module.forward


def _record(model: Any, step: Step) -> tuple[n.Recording, Any]:
    assert step.mask is not None
    layers = decoder_cache(step.cache).layers
    facts, states = state_facts(layers), state_tensors(layers)
    tape = Tape([*step.tokens.values(), *states], step.mask, layers)
    inputs, mask, before = n.substituted((step.tokens, step.mask, states), tape.name)
    with _taping(model, tape):
        output = model.forward(**step.arguments)
    if state_facts(layers) != facts:
        raise n.UnsuitedError("its recurrent state changes in shape")
    others = [value for key, value in output.items() if key != "logits" and value is not step.cache]
    if n.buffers(n.substituted(others, tape.name)) or type(logits := tape.name(output.logits)) is not n.View:
        raise n.UnsuitedError("it returns more than logits")
    after = n.substituted(state_tensors(layers), tape.name)
    found = n.Recording(tape.nodes, tape.sizes, inputs, mask, list(zip(before, after, strict=True)), logits)
    return replace(found, nodes=n.needed_for(found.nodes, found.outputs)), output


def _generalized(first: n.Recording, second: n.Recording, windowed: bool, model_type: str) -> n.Recording:
    nodes, sizes, mask = (
        n.generalized(getattr(first, name), getattr(second, name), REHEARSED_TOKENS)
        for name in ("nodes", "sizes", "mask")
    )
    for node in nodes:  # the mask of padding is all that goes on growing past a window
        masks = node.operation is plain_attention or n.buffers(node.args) == [mask.buffer]
        growing = [] if masks else [leaf for leaf in n.leaves(node[1:]) if n.grows(leaf)]
        if growing and windowed:
            raise n.UnsuitedError("it computes on a sliding cache outside attention")
        if n.View in map(type, growing) and not replays_growing_tensors(model_type):
            raise n.UnsuitedError("it computes on the cache outside attention, which may change with its length")
    return replace(first, nodes=nodes, sizes=sizes, mask=mask)


def _error(ours: Tensor, theirs: Tensor) -> float:
    """Relative to the logits' spread. Some models mask tokens with -inf, or the lowest number."""
    used = theirs.float() > -1e4
    ours, theirs = ours.float()[used], theirs.float()[used]
    return float((ours - theirs).norm() / (theirs - theirs.mean()).norm().clamp_min(1e-30))


def _stretches(program: Program, tokens: dict[str, Tensor], cache: Any) -> bool:
    """Whether a token gives the same logits alone, and as the second of two."""
    pair = {name: torch.cat([given // 2, given], -2) for name, given in tokens.items()}
    alone = program.run(tokens, [rehearsal(cache, 1)], None)
    return _error(program.run(pair, [rehearsal(cache, 2)], None)[1:], alone) < USUAL_ERROR


def learn(model: Any, step: Step, arenas: Arenas) -> Learned:
    """Raises UnsuitedError. A few tokens make a model chaotic, so a failed check is tried again with others."""
    for attempt in range(1, ATTEMPTS + 1):
        tokens = {name: given // attempt if "input_ids" in name else given for name, given in step.tokens.items()}
        if learned := _checked(model, step._replace(tokens=tokens), arenas):
            return learned
    raise n.UnsuitedError("a replay gave other logits")


def _checked(model: Any, step: Step, arenas: Arenas) -> Learned | None:
    with torch.inference_mode(False), torch.no_grad():  # in which operations arrive in their basic forms

        def rehearsed() -> Iterator[Step]:
            cache, like = rehearsal(step.cache, step.rows), next(iter(step.tokens.values()))
            for ahead in range(2):
                mask = torch.ones(step.rows, REHEARSED_TOKENS + 1 + ahead, dtype=torch.long, device=like.device)
                mask[-1, 1] = step.mask is None
                yield step.moved(ahead - 1)._replace(mask=mask, cache=cache)

        steps = list(rehearsed())
        (first, output), (second, later) = (_record(model, one) for one in steps)
        windowed = any(layer.window for layer in our_layers(step.cache))
        program = Program(
            _generalized(first, second, windowed, model.config.model_type), decoder_cache(steps[0].cache).layers, arenas
        )
        errors = [
            _error(program.run(one.tokens, [one.cache], None if step.mask is None else one.mask), expected.logits)
            for one, expected in zip(rehearsed(), (output, later), strict=True)
        ]
        if program.stretchy and not _stretches(program, steps[0].tokens, step.cache):
            program.stretchy = None
    if not (min(errors) < USUAL_ERROR and sum(errors) < LARGEST_ERROR):
        return None
    key = next(key for key in output if output[key] is steps[0].cache)
    return Learned(program, partial(_like, _like(output, logits=None, **{key: None})), key)


def _like(output: Any, **fields: Any) -> Any:
    """A copy with other values. Its own constructor would take a fiftieth of a small model's step."""
    made = OrderedDict.__new__(type(output))
    vars(made).update(vars(output), **fields)
    for name, value in OrderedDict.items(output):
        OrderedDict.__setitem__(made, name, fields.get(name, value))
    return made
