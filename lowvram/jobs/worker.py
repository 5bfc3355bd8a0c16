"""What every process of a job does: it keeps its engine full of rows."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from lowvram.errors import LowVramError
from lowvram.generation.prompts import TooLongError
from lowvram.jobs.ledger import Dealt, Record
from lowvram.jobs.rows import prompt_of
from lowvram.serving.engine import Engine
from lowvram.serving.request import Finish, Piece, Request, Sampling

REPORT_SECONDS = 2  # how soon a process learns that the job has stopped elsewhere


@dataclass(frozen=True)
class Answering:
    max_new_tokens: int
    temperature: float | None
    seed: int | None
    field: str


def work(engine: Engine, how: Answering, exchange: Callable[[list[Record], int], Dealt]) -> None:
    records: list[Record] = []
    crashes: list[Exception] = []

    def hear(index: int, texts: list[str], piece: Piece | Exception) -> None:
        if isinstance(piece, Piece):
            texts.append(piece.text)
            if piece.finish:
                records.append({"row": index, "text": "".join(texts), "cut": piece.finish is Finish.LENGTH})
        elif isinstance(piece, LowVramError):
            remedy = " A larger --context may hold it." * isinstance(piece, TooLongError)
            records.append({"row": index, "error": f"{piece}{remedy}"})
        else:  # such as a card that has failed: the row is not at fault, and is tried again when the job resumes
            crashes.append(piece)

    def start(index: int, line: str) -> None:
        try:
            prompt = prompt_of(line, engine.tokenizer, engine.context, how.field)
            request = Request(
                prompt,
                how.max_new_tokens if len(prompt) + how.max_new_tokens <= engine.context else None,
                Sampling(how.temperature, seed=None if how.seed is None else how.seed + index),
                continues=not (engine.tokenizer.chat_template or engine.model.config.is_encoder_decoder),
                listener=partial(hear, index, []),
            )
            engine.submit(request)
        except LowVramError as error:
            hear(index, [], error)

    more, reported = True, time.monotonic()
    while more or engine.load or records:
        wanted = (engine.places - engine.load) * more
        if wanted or records or time.monotonic() - reported > REPORT_SECONDS:
            dealt, reported = exchange(records, wanted), time.monotonic()
            records.clear()
            more = more and len(dealt) == wanted
            for index, line in dealt:
                start(index, line)
        engine.step()
        if crashes:
            raise crashes[0]
