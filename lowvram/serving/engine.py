"""A running batch that requests join and leave. The server, chat and batch jobs all use it.

Each step reads up to one chunk of prompts, in the order of arrival and in one pass if it can. It then adds a
token to every answer.
"""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lowvram.errors import OptionError
from lowvram.generation.prompts import TooLongError
from lowvram.generation.store import BLOCK
from lowvram.loading.text_files import add_stops
from lowvram.serving.passes import EncoderDecoderPasses, Passes
from lowvram.serving.pool import Lease, Pool, common_start
from lowvram.serving.request import Finish, Piece, Request
from lowvram.serving.sampling import Sampler, scores_of
from lowvram.serving.text import Text, special_tokens

LEAST_PLACES = 8  # short requests share the pool, also where it was planned for a batch of 1
GROWTH = 256  # tokens; most answers end long before their limit, so a cache is lent this much at a time
SHARED_TOKENS = 16  # of a prompt, which are not worth a pass of their own to reuse
SCORED_LOGITS = 2**20  # at one time, of a prompt whose every token is scored


@dataclass(eq=False)
class _Sequence:
    request: Request
    tokens: list[int]  # the prompt, and the answer so far
    longest: int
    sampler: Sampler
    text: Text
    lease: Lease
    decoding: bool = False
    apart: bool = False  # whether it gets a pass of its own


class Engine:
    """`check` and `submit` may be called from any thread, and `step` from one."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.model, self.tokenizer, self.plan = model, tokenizer, model.lowvram_plan
        self.context, self.places = self.plan.context, max(self.plan.batch, LEAST_PLACES)
        self.vocabulary: int = model.lowvram_runtime.room.footprint.vocabulary
        self._passes = (EncoderDecoderPasses if model.config.is_encoder_decoder else Passes)(model)
        self.pool = Pool(model, 2 * self.places, self._passes.turning_point)
        add_stops(model.generation_config, [token for token in [tokenizer.eos_token_id] if token is not None])
        ends = model.generation_config.eos_token_id
        self.ends: list[int] = [ends] if isinstance(ends, int) else list(ends or ())
        self.special = special_tokens(tokenizer)
        self.running: list[_Sequence] = []  # the oldest first
        self._paused: list[_Sequence] = []  # those that had to give their cache back, the oldest first
        self._waiting: deque[Request] = deque()
        self._wake = threading.Event()

    @property
    def load(self) -> int:
        """The requests that are not over."""
        return len(self.running) + len(self._paused) + len(self._waiting)

    def check(self, request: Request) -> None:
        if not request.prompt:
            raise OptionError("The prompt is empty.")
        if len(request.prompt) + (1 if request.limit is None else request.limit) > self.context:
            raise TooLongError(len(request.prompt), self.context, request.limit)
        tokens = [*request.prompt, *request.sampling.bias]
        if odd := [token for token in (min(tokens), max(tokens)) if not 0 <= token < self.vocabulary]:
            raise OptionError(f"There is no token {odd[0]}: the model's go from 0 to {self.vocabulary - 1}.")
        if request.scores_prompt and not self._divides(len(request.prompt)):
            raise OptionError("This model reads such a prompt whole, so the prompt's tokens cannot be scored.")

    def submit(self, request: Request) -> None:
        self.check(request)
        self._waiting.append(request)
        self._wake.set()

    def wait(self, seconds: float) -> None:
        """Until there is work."""
        self._wake.clear()
        if not self.load:
            self._wake.wait(seconds)

    def finish_all(self) -> None:
        while self.load:
            self.step()

    @torch.inference_mode()
    def step(self) -> None:
        self._paused = [sequence for sequence in self._paused if not sequence.request.cancelled]
        for request in [request for request in self._waiting.copy() if request.cancelled]:
            self._waiting.remove(request)
        for sequence in [sequence for sequence in self.running if sequence.request.cancelled]:
            self._leave(sequence)
        budget, group = self.plan.chunk, list[_Sequence]()
        while budget > 0 and (reading := self._next_to_read(group)):
            budget -= max(1, len(reading.tokens) - len(reading.lease.tokens))
            if budget < 0:  # a pass holds one chunk
                self._read_all(group)
            group.append(reading)
        self._read_all(group)
        self._decode()

    def _next_to_read(self, group: list[_Sequence]) -> _Sequence | None:
        """The group is read first if a new request could then take much of its prompt from there."""
        if unread := next((one for one in self.running if not one.decoding and one not in group), None):
            return unread
        prompt = self._waiting[0].prompt if self._waiting else []
        for one in group:
            held = len(one.lease.tokens)
            if common_start(one.tokens, prompt) - held > min(SHARED_TOKENS, max(0, len(prompt) - held) // 2):
                self._read_all(group)
                break
        return self._admit()

    def _divides(self, length: int) -> bool:
        return self._passes.divides and length <= (self._passes.turning_point or length)

    def _room(self, length: int, longest: int) -> int:
        """An encoder's output cannot be made again from a paused answer, so such a model gets all at once."""
        wanted = longest if self.model.config.is_encoder_decoder else min(longest, length + max(GROWTH, length // 4))
        return min(self.context, wanted + -wanted % BLOCK)

    def _lend(self, request: Request, tokens: list[int], longest: int) -> Lease | None:
        reuses = request.reuses and self._passes.divides and not request.is_scoring
        return self.pool.lend(tokens, self._room(len(tokens), longest), reuses)

    def _admit(self) -> _Sequence | None:
        while (self._paused or self._waiting) and len(self.running) < self.places:
            request = self._paused[0].request if self._paused else self._waiting[0]
            try:
                sequence = self._resumed() if self._paused else self._started(request)
            except Exception as error:
                self._paused.pop(0) if self._paused else self._waiting.popleft()
                request.listener(error)
                continue
            if sequence:
                self.running.append(sequence)
                self._paused.pop(0) if self._paused else self._waiting.popleft()
            return sequence
        return None

    def _started(self, request: Request) -> _Sequence | None:
        prompt = request.prompt
        longest = self.context if request.limit is None else len(prompt) + request.limit
        if not (lease := self._lend(request, prompt, longest)):
            return None
        try:
            sampler = Sampler(self.model, request.sampling, self._passes.history(prompt), longest - len(prompt))
        except Exception:
            self.pool.take_back(lease, keep=False)
            raise
        request.reused = len(lease.tokens)
        text, apart = Text(self.tokenizer, request, self.special), self.model.config.is_encoder_decoder
        return _Sequence(request, list(prompt), longest, sampler, text, lease, apart=apart)

    def _resumed(self) -> _Sequence | None:
        sequence = self._paused[0]
        if not (lease := self._lend(sequence.request, sequence.tokens, sequence.longest)):
            return None
        sequence.lease, sequence.decoding = lease, False
        return sequence

    def _leave(self, sequence: _Sequence, keep: bool = True) -> None:
        self.running.remove(sequence)
        self.pool.take_back(sequence.lease, keep and self._passes.divides)
        del sequence.lease

    def _pause(self, sequence: _Sequence, keep: bool) -> None:
        self._leave(sequence, keep)
        self._paused.insert(0, sequence)

    @contextmanager
    def _failing(self, sequence: _Sequence) -> Iterator[None]:
        """Whatever goes wrong with one request ends only that one."""
        try:
            yield
        except Exception as error:
            if sequence in self.running:
                self._leave(sequence, keep=False)
            sequence.request.listener(error)

    def _unread(self, sequence: _Sequence) -> list[int]:
        """The tokens for its next pass."""
        start, size = len(sequence.lease.tokens), self.plan.chunk
        size = min(size, max(8, SCORED_LOGITS // self.vocabulary)) if sequence.request.is_scoring else size
        return sequence.tokens[start : start + size if self._divides(len(sequence.tokens)) else None]

    def _read_all(self, group: list[_Sequence]) -> None:
        """Empties the group."""
        sharing = [one for one in group if not (one.apart or one.request.is_scoring) and self._unread(one)]
        leases, rows = [one.lease for one in sharing], dict[_Sequence, Tensor]()
        try:
            logits = self._passes.read_together(leases, [*map(self._unread, sharing)]) if sharing else None
            rows = {} if logits is None else dict(zip(sharing, logits.split(1), strict=True))
        except Exception as error:
            self._part(sharing, error)
        for sequence in (sequence for sequence in group if sequence in self.running):
            with self._failing(sequence):
                self._read(sequence, rows.get(sequence))
        group.clear()

    def _read(self, sequence: _Sequence, logits: Tensor | None) -> None:
        """There are `logits` if it has been read with others."""
        request, lease, tokens = sequence.request, sequence.lease, sequence.tokens
        if unread := self._unread(sequence):
            logits = self._passes.read(lease, unread, request.is_scoring) if logits is None else logits
            start, stop = len(lease.tokens), len(lease.tokens) + len(unread)
            lease.tokens += unread
            if request.is_scoring and (following := tokens[start + 1 : stop + 1]):
                request.prompt_scores[start:] = scores_of(
                    logits[: len(following)], following, request.alternatives or 0
                )
            if stop == len(tokens):
                lease.prompt, lease.logits = stop, logits[-1].to("cpu", copy=True)
        if lease.logits is not None:
            sequence.decoding = True
            self._advance(sequence, lease.logits)

    def _part(self, batch: list[_Sequence], error: Exception) -> None:
        """After a pass has failed, each goes on by itself, which shows whose fault it was."""
        for sequence in reversed(batch):
            if len(batch) == 1:
                self._leave(sequence, keep=False)
                sequence.request.listener(error)
            else:
                sequence.apart = True
                self._pause(sequence, keep=False)

    def _find_room(self, sequence: _Sequence) -> None:
        """When the pool is full, the youngest wait. The oldest can always go on, since the pool holds a context."""
        length = len(sequence.tokens)
        if length - 1 == self._passes.turning_point:  # its keys have to be made again
            self._pause(sequence, keep=False)
        while sequence in self.running and length > sequence.lease.room:
            if not self.pool.grow(sequence.lease, self._room(length, sequence.longest)):
                self._pause(self.running[-1], keep=True)

    def _decode(self) -> None:
        for sequence in [sequence for sequence in self.running if sequence.decoding]:
            self._find_room(sequence)
        decoding = [sequence for sequence in self.running if sequence.decoding]
        for batch in filter(
            None, [[one for one in decoding if not one.apart], *([one] for one in decoding if one.apart)]
        ):
            self._add_tokens(batch)

    def _add_tokens(self, batch: list[_Sequence]) -> None:
        try:
            logits = self._passes.step([one.lease for one in batch], [one.tokens[-1] for one in batch])
        except Exception as error:
            self._part(batch, error)
            return
        for sequence, row in zip(batch, logits, strict=True):
            sequence.lease.tokens.append(sequence.tokens[-1])
            with self._failing(sequence):
                self._advance(sequence, row)

    def _advance(self, sequence: _Sequence, logits: Tensor) -> None:
        request, piece = sequence.request, Piece("", finish=Finish.LENGTH)
        if len(sequence.tokens) < sequence.longest:
            token = sequence.sampler.choose(logits)
            sequence.tokens.append(token)
            request.generated += 1
            ends, full = token in self.ends and not request.endless, len(sequence.tokens) == sequence.longest
            text = sequence.text.add(None if ends else token, last=ends or full)
            score = None if request.alternatives is None else scores_of(logits[None], [token], request.alternatives)[0]
            finish = Finish.STOP if sequence.text.stopped else Finish.END if ends else Finish.LENGTH if full else None
            piece = Piece(text, token, score, finish)
        if piece.finish:
            self._leave(sequence)
        request.listener(piece)
