"""Steps of one sequence that are run before `generate` asks for them.

Their tokens are written to the cache's room, and not counted. `generate` still chooses every token, one at a time.
If it chooses the one that was guessed, its logits are at hand.
"""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowvram.errors import warn
from lowvram.generation.cache import Layer, cached_tokens, our_layers
from lowvram.replay.drafting import Drafter
from lowvram.replay.learning import Learned, Step
from lowvram.replay.library import Library
from lowvram.replay.nodes import UnsuitedError, pace_of
from lowvram.replay.program import Onward

TOKENS_A_RISK = 3  # that a call must have made for each step that a stopping criterion could leave unused


class Greedy(NamedTuple):
    """Of a call that takes the likeliest token, so that some steps can follow each other with no Python between."""

    steps: Callable[[int], int]  # the most in one run, after so many tokens
    ends: frozenset[int]  # the tokens that no step follows
    vocabulary: int
    longest: int  # the tokens that the cache may come to hold


class Ahead:
    def __init__(self, drafter: Drafter | None, greedy: Greedy | None, edge: int | None) -> None:
        """No guess crosses the position `edge`, where a table of the model's may end."""
        self._drafter, self._greedy, self._edge, self._made = drafter, greedy, edge or 0, 0
        self._origins: dict[str, list[int]] = {}  # the last step's other inputs, taken back to before the first
        self._drafting: dict[int, Learned] = {}  # by rows
        self._ready = deque[tuple[int, Tensor]]()  # the tokens in the cache's room, with their logits
        self._likeliest = deque[int]()  # what a greedy call should choose next, which the drafter has heard already

    def step(self, model: Any, library: Library, usual: Learned, step: Step) -> Tensor:
        """Returns the logits."""
        token, layers = int(step.tokens["input_ids"]), [layer for layer in our_layers(step.cache) if layer.stores]
        self._hear(token)
        foreseen = self._follows(step) and self._ready and self._ready[0][0] == token
        if foreseen and all(layer.is_written_ahead for layer in layers):
            for layer in layers:
                layer.expect_ahead()
                layer.begin_token()
                layer.end_token()
            return self._ready.popleft()[1]
        self._ready.clear()
        if self._likeliest:  # the caller has changed the cache, or the other inputs
            self._stop_guessing()
        if not (self._greedy or (self._drafter and self._drafter.has_guess)):
            return library.run(usual, step, [step.cache])
        for layer in layers:
            layer.expect_ahead()
        room = self._room(layers)
        guesses, logits = self._drafted(model, library, step, room) or self._run_on(library, usual, step, room)
        first, *later = logits.split(1)
        self._ready.extend(zip(guesses[: len(later)], later, strict=True))
        return first

    def _hear(self, token: int) -> None:
        self._made += 1
        if self._likeliest:
            if self._likeliest[0] == token:
                self._likeliest.popleft()
                return
            self._stop_guessing()  # a logits processor has a say
        if self._drafter:
            self._drafter.hear(token)

    def _follows(self, step: Step) -> bool:
        """Whether all but the token is as a guess takes it to be."""
        before, self._origins = (
            self._origins,
            {
                name: [value - self._made * pace_of(name) for value in given.flatten().tolist()]
                for name, given in step.tokens.items()
                if name != "input_ids"
            },
        )
        return before == self._origins

    def _room(self, layers: list[Layer]) -> int:
        """For this step's token and the guesses."""
        positions = [max(values) + self._made for name, values in self._origins.items() if pace_of(name)]
        places = positions or [layer.get_seq_length() for layer in layers[:1]]
        rooms = [*(layer.spare for layer in layers), *(self._edge - place for place in places if place < self._edge)]
        return min(rooms, default=0)

    def _stop_guessing(self) -> None:
        if self._drafter:
            self._drafter.forget(len(self._likeliest))
        self._greedy = None
        self._likeliest.clear()

    def _draft(self, room: int) -> list[int]:
        return self._drafter.draft(room) if self._drafter and self._drafter.has_guess else []

    def _drafted(self, model: Any, library: Library, step: Step, room: int) -> tuple[list[int], Tensor] | None:
        """One pass, in which each drafted token is a further row."""
        if not (draft := self._draft(room)):
            return None
        ids = torch.cat([last := step.tokens["input_ids"], last.new_tensor(draft)[:, None]])
        ahead = torch.arange(len(ids), device=ids.device)[:, None]
        tokens = {name: given + ahead * pace_of(name) for name, given in step.tokens.items()}
        step = step._replace(tokens=tokens | {"input_ids": ids})
        try:
            self._drafting[len(ids)] = self._drafting.get(len(ids)) or library.find(model, step)
        except UnsuitedError as error:
            self._drafter = None
            warn(f"No tokens are drafted from the prompt, since {error}.")
            return None
        return draft, library.run(self._drafting[len(ids)], step, [step.cache], drafted=True)

    def _run_on(self, library: Library, usual: Learned, step: Step, room: int) -> tuple[list[int], Tensor]:
        """A pass for each token, until one is due to be drafted from."""
        if not (greedy := self._greedy) or not usual.program.runs_on:
            return [], library.run(usual, step, [step.cache])

        def goes_on(token: int) -> bool:
            if token in greedy.ends or token >= greedy.vocabulary:
                return False
            self._likeliest.append(token)
            if self._drafter:
                self._drafter.hear(token)
            return not self._draft(room - len(self._likeliest))

        length = cached_tokens(step.cache)
        most = min(greedy.steps(length), 1 + self._made // TOKENS_A_RISK, room, greedy.longest - length)
        logits = library.run(usual, step, [step.cache], onward=Onward(max(1, most), goes_on))
        return list(self._likeliest), logits
