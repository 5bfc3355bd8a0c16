"""What is asked of the engine, and what it answers with."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple


@dataclass(frozen=True)
class Sampling:
    """What is None is left to the model's generation config."""

    temperature: float | None = None  # 0 is greedy
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    typical_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    grammar: Any = None  # an llguidance matcher, which is copied for each use


class Finish(StrEnum):
    END = "end"  # the model ended its answer
    STOP = "stop"  # at a stop string
    LENGTH = "length"


class Score(NamedTuple):
    """Log probabilities from the model's own logits, before any temperature, penalty or grammar."""

    token: int
    logprob: float
    top: list[tuple[int, float]]


class Piece(NamedTuple):
    """One token of an answer. Its text is what can now be shown, which may lag behind the tokens."""

    text: str
    token: int | None = None
    score: Score | None = None
    finish: Finish | None = None


@dataclass(eq=False)
class Request:
    prompt: list[int]
    limit: int | None = None  # of new tokens; None is up to the end of the context
    sampling: Sampling = field(default_factory=Sampling)
    stops: tuple[str, ...] = ()
    keeps_stop: bool = False  # whether a stop string stays in the text
    keeps_special: bool = False  # whether special tokens are in the text
    continues: bool = False  # whether the text goes on from the prompt's, and so may start with a space
    endless: bool = False  # whether it goes on past the model's own end
    alternatives: int | None = None  # in each token's score; None gives no scores
    scores_prompt: bool = False
    reuses: bool = True  # whether a cached prefix may stand in for the start of the prompt

    # Called on the engine's thread, until a piece has a `finish` or an exception is passed.
    listener: Callable[[Piece | Exception], None] = lambda _: None
    cancelled: bool = False  # any thread may set it

    # The engine fills these in.
    reused: int = 0
    generated: int = 0
    prompt_scores: list[Score] = field(default_factory=list)  # from the second token on

    @property
    def is_scoring(self) -> bool:
        """Whether its prompt's tokens have yet to get their scores."""
        return self.scores_prompt and not self.generated
