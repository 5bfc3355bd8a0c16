"""The first process's view of a job: which rows are left, and what has been answered."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from lowvram.errors import LowVramError
from lowvram.jobs.journal import Journal
from lowvram.jobs.rows import Rows, with_result

Record = dict[str, Any]  # "row", and either "text" and "cut" or "error"
Dealt = list[tuple[int, str]]  # rows, each with its index


class JobError(LowVramError):
    """A job has stopped before its end."""


class Ledger:
    """Any thread may call it. Rows are dealt as they are asked for, so a faster process takes more of them."""

    def __init__(self, rows: Rows, journal: Journal, measure: Callable[[str], int]) -> None:
        """`measure` gives a row's tokens, or raises what is wrong with it."""
        self._rows, self._journal, self._lock = rows, journal, threading.Lock()
        self.problem: str | None = None
        self.advance: Callable[[int], None] = lambda _: None
        self.counts = Counter[str]()
        lengths, first_problem = dict[int, int](), ""
        for index in (index for index in range(len(rows)) if index not in journal.offsets):
            try:
                lengths[index] = measure(rows[index])
            except LowVramError as error:
                lengths[index], first_problem = 0, first_problem or f"Line {rows.number(index):,}: {error}"
        self.longest = max(lengths.values(), default=0)
        if not self.longest and not journal.offsets:
            journal.path.unlink()
            raise JobError(f"No row can be answered. {first_problem}")
        self._left = sorted(lengths, key=lambda index: (lengths[index], -index))  # dealt from the end

    @property
    def answered(self) -> int:
        return len(self._journal.offsets)

    def fail(self, problem: str) -> None:
        self.problem = self.problem or problem

    def exchange(self, records: list[Record], wanted: int, process: int = 0) -> Dealt:
        """Takes answers, and gives up to `wanted` rows, the longest first, so that the last to finish are short."""
        with self._lock:
            for record in records:
                self._journal.add(record | {"process": process})
            self.advance(len(records))
            if self.problem:
                raise JobError(self.problem)
            dealt = [self._left.pop() for _ in range(min(wanted, len(self._left)))]
            return [(index, self._rows[index]) for index in dealt]

    def lines(self, field: str) -> Iterator[str]:
        """Of the output. `counts` then tells how many were cut short, and how many failed."""
        for index in range(len(self._rows)):
            record = self._journal[index]
            self.counts.update(name for name in ("cut", "error") if record.get(name))
            result = {"error": record["error"]} if "error" in record else {field: record["text"]}
            yield with_result(self._rows[index], self._rows.number(index), result)
