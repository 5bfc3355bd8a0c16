"""Guessing the next tokens from the text so far, where that is likely to pay. No clock is read, so calls repeat."""

from collections.abc import Callable

LEAST_MATCH = 2  # tokens that must have come in this order before
LONGEST_MATCH = 16
# By the length of the match: the chance that it goes on for one more token, before this call has shown otherwise.
PRIOR = ((2, 0.3), (3, 0.45), (4, 0.55), (6, 0.7), (10, 0.8), (LONGEST_MATCH, 0.9))
PRIOR_WEIGHT, MEMORY = 6, 0.95  # in guesses; what is left of each one after the next
MARGIN = 1.15
CANDIDATES = 8  # earlier places that are compared


class Drafter:
    def __init__(self, prompt: list[int], costs: dict[int, Callable[[int], float]], longest: int) -> None:
        """`costs` give, by a step's tokens and for a length of text, its time in steps of one token."""
        self._costs, self._longest = costs, longest
        self._tokens: list[int] = []
        self._places: dict[tuple[int, ...], list[int]] = {}  # where the tokens after each pair stand
        self._next = self._matched = 0  # the place of the guess, and how many tokens before it match
        self._scores = [[0.0, 0.0] for _ in PRIOR]  # hits and guesses, whether or not they were drafted
        for token in prompt:
            self._add(token)
        self._search()

    def hear(self, token: int) -> None:
        hit = self._matched > 0 and self._tokens[self._next] == token
        if self._matched:
            score = self._scores[self._grade(self._matched)]
            score[:] = MEMORY * score[0] + hit, MEMORY * score[1] + 1
        self._add(token)
        self._next, self._matched = (self._next + 1, min(self._matched + 1, LONGEST_MATCH)) if hit else (0, 0)
        if self._matched < LONGEST_MATCH:
            self._search()

    def forget(self, count: int) -> None:
        """The last tokens that were heard did not come."""
        for _ in range(count):
            self._tokens.pop()
            self._places[tuple(self._tokens[-LEAST_MATCH:])].pop()
        self._next = self._matched = 0
        self._search()

    def _add(self, token: int) -> None:
        self._places.setdefault(tuple(self._tokens[-LEAST_MATCH:]), []).append(len(self._tokens))
        self._tokens.append(token)

    def _search(self) -> None:
        tokens = self._tokens
        for place in self._places.get(tuple(tokens[-LEAST_MATCH:]), [])[: -CANDIDATES - 1 : -1]:
            most = min(place, LONGEST_MATCH)
            matched = next((back for back in range(most) if tokens[place - 1 - back] != tokens[-1 - back]), most)
            if matched > max(self._matched, LEAST_MATCH - 1):
                self._next, self._matched = place, matched

    @staticmethod
    def _grade(matched: int) -> int:
        return sum(matched >= least for least, _ in PRIOR) - 1

    def _gain(self, rows: int) -> float:
        """The tokens that a step of so many is expected to give."""
        chance = gain = 1.0
        for ahead in range(rows - 1):
            hits, guesses = self._scores[grade := self._grade(self._matched + ahead)]
            chance *= (hits + PRIOR_WEIGHT * PRIOR[grade][1]) / (guesses + PRIOR_WEIGHT)
            gain += chance
        return gain

    @property
    def has_guess(self) -> bool:
        return self._matched > 0

    def draft(self, room: int = 2**31) -> list[int]:
        """The tokens to try after the last one heard, or none. With that one, they are at most `room`."""
        length = len(self._tokens)
        sizes = [rows for rows in self._costs if self._matched and rows <= min(room, self._longest - length)]
        speed, rows = max(((self._gain(rows) / self._costs[rows](length), rows) for rows in sizes), default=(0, 0))
        if speed < MARGIN:
            return []
        source = self._tokens[self._next : self._next + rows]  # if it reaches the end, the text is going round
        return [source[index % len(source)] for index in range(rows - 1)]
