"""A conversation with one person, whose history stays in the cache from turn to turn."""

from collections.abc import Callable
from dataclasses import replace

from lowvram.serving.conversation import Conversation, Message
from lowvram.serving.engine import Engine
from lowvram.serving.request import Finish, Piece, Request, Sampling


class Chat:
    def __init__(self, engine: Engine, system: str | None, limit: int | None, sampling: Sampling) -> None:
        self._engine, self._limit, self._sampling = engine, limit, sampling
        self._opening: list[Message] = [{"role": "system", "content": system}] if system else []
        self.turns: list[Message] = []
        self.request = Request([])  # the latest

    @property
    def full(self) -> bool:
        return len(self.request.prompt) + self.request.generated >= self._engine.context

    def interrupt(self) -> None:
        """Safe in a signal's handler. What was said so far stays in the history."""
        self.request.cancelled = True

    def say(self, text: str, write: Callable[[str], None]) -> Finish | None:
        """How the answer ended, or None if it was interrupted. After an error, the history is as it was."""
        engine, turn, pieces = self._engine, {"role": "user", "content": text}, list[Piece]()
        outcomes: list[Piece | Exception] = []
        seed = None if self._sampling.seed is None else self._sampling.seed + len(self.turns)
        request = self.request = Request([], None, replace(self._sampling, seed=seed), listener=outcomes.append)
        request.prompt = Conversation(engine.tokenizer, [*self._opening, *self.turns, turn]).tokens(engine.context)
        if self._limit and len(request.prompt) + self._limit <= engine.context:
            request.limit = self._limit
        engine.submit(request)
        while engine.load:
            engine.step()
            while outcomes:
                if isinstance(piece := outcomes.pop(0), Exception):
                    raise piece
                pieces.append(piece)
                write(piece.text)
        if not pieces:
            return None
        self.turns += [turn, {"role": "assistant", "content": "".join(piece.text for piece in pieces)}]
        return pieces[-1].finish
