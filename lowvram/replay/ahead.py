"""Steps of one sequence that are run before `generate` asks for them.

Their tokens are written to the cache's room, and not counted. `generate` still chooses every token, one at a time.
If it chooses the one that was guessed, its logits are at hand.
"""

from collections import deque
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowvram.errors import warn
from lowvram.generation.cache import cached_tokens, our_layers
from lowvram.replay.drafting import Drafter
from lowvram.replay.learning import Learned, Step
from lowvram.replay.library import Library
from lowvram.replay.nodes import UnsuitedError
from lowvram.replay.program import Onward

TOKENS_A_RISK = 3  # that a call must have made for each step that a stopping criterion could leave unused


class Greedy(NamedTuple):
    """Of a call that takes the likeliest token, so that some steps can follow each other with no Python between."""

    steps: int  # the most in one run
    ends: frozenset[int]  # the tokens that no step follows
    vocabulary: int
    longest: int  # the tokens that the cache may come to hold


class Ahead:
    def __init__(self, drafter: Drafter | None, greedy: Greedy | None) -> None:
        self._drafter, self._greedy, self._made = drafter, greedy, 0
        self._drafting: dict[int, Learned] = {}  # by rows
        self._ready = deque[tuple[int, Tensor]]()  # the tokens in the cache's room, with their logits
        self._likeliest = deque[int]()  # what a greedy call should choose next, which the drafter has heard already

    def step(self, model: Any, library: Library, usual: Learned, step: Step) -> Tensor:
        """Returns the logits."""
        token, layers = int(step.tokens["input_ids"]), [layer for layer in our_layers(step.cache) if layer.stores]
        self._hear(token)
        if self._ready and self._ready[0][0] == token and all(layer.is_written_ahead for layer in layers):
            for layer in layers:
                layer.expect_ahead()
                layer.begin_token()
                layer.end_token()
            return self._ready.popleft()[1]
        self._ready.clear()
        if self._likeliest:  # the caller has changed the cache
            self._stop_guessing()
        if not (self._greedy or (self._drafter and self._drafter.has_guess)):
            return library.run(usual, step, [step.cache])
        for layer in layers:
            layer.expect_ahead()
        room = min((layer.spare for layer in layers), default=0)
        guesses, logits = self._drafted(model, library, step, room) or self._run_on(library, usual, step, room)
        first, *later = logits.split(1)
        self._ready.extend(zip(guesses[: len(later)], later, strict=True))
        return first

    def _hear(self, token: int) -> None:
        self._made += 1
        if self._likeliest:
            if self._likeliest.popleft() == token:
                return
            self._stop_guessing()  # a logits processor has a say
        if self._drafter:
            self._drafter.hear(token)

    def _stop_guessing(self) -> None:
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
        tokens = {name: given + ahead * ("position" in name) for name, given in step.tokens.items()}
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

        most = min(greedy.steps, 1 + self._made // TOKENS_A_RISK, room, greedy.longest - cached_tokens(step.cache))
        logits = library.run(usual, step, [step.cache], onward=Onward(max(1, most), goes_on))
        return list(self._likeliest), logits
