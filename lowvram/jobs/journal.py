"""A job's answers, written down as they come, so that it can go on after it was killed.

Beside OUT lies OUT.progress: a line that names the job, and then one for each answered row, in any order. OUT itself
appears only when it is whole. A hidden receipt then takes the journal's place, so that the job is known to be done.
"""

import hashlib
import json
import os
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from lowvram.errors import OptionError, some_of
from lowvram.jobs.rows import to_json

SYNC_SECONDS = 2  # a killed process loses nothing, and a power cut this much


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _record(line: bytes) -> dict[str, Any]:
    """Empty for a line that was cut short."""
    try:
        found = json.loads(line) if line.endswith(b"\n") else {}
    except ValueError:
        return {}
    return found if isinstance(found, dict) else {}


class Journal:
    def __init__(self, output: Path, job: dict[str, Any], overwrite: bool) -> None:
        """`job` holds all that decides the answers."""
        self.output, self.path = output, output.with_name(f"{output.name}.progress")
        self._receipt, self._job = output.with_name(f".{output.name}.done"), json.loads(to_json(job))
        self.offsets: dict[int, int] = {}  # by row
        self._synced = time.monotonic()
        self.complete = False
        self._file = self.path.open("a+b")
        try:
            self._lock()
            self._file.seek(0)
            self._begin(self._file.readline(), overwrite)
        except BaseException:
            self._file.close()
            raise

    def _lock(self) -> None:
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise OptionError(f"Another job is writing {self.output} now.") from None
            except OSError:  # some network file systems have no locks
                pass

    def _begin(self, first: bytes, overwrite: bool) -> None:
        earlier = _record(first).get("job")
        if earlier == self._job:
            return self._read(len(first))
        if first and not overwrite and (self._file.read(1) or not first.startswith(b'{"job"')):
            earlier = earlier if isinstance(earlier, dict) else {}
            changed = some_of(name for name in earlier | self._job if earlier.get(name) != self._job.get(name))
            raise OptionError(
                f"{self.path} is from a job that differs in: {changed}. Run that, or pass --overwrite to start anew."
            )
        if not overwrite and self.output.exists() and self.output.stat().st_size:
            self.path.unlink()
            receipt = _record(self._receipt.read_bytes()) if self._receipt.exists() else {}
            self.complete = receipt == {"job": self._job, "output": _digest(self.output)}
            if not self.complete:
                raise OptionError(
                    f"{self.output} exists, and is not this job's result. Pass --overwrite to replace it."
                )
            return None
        self._file.truncate(0)
        return self._append({"job": self._job})

    def _read(self, offset: int) -> None:
        for line in self._file:
            if isinstance(row := _record(line).get("row"), int):
                self.offsets[row] = offset
            offset += len(line) * line.endswith(b"\n")
        self._file.truncate(offset)

    def _append(self, record: dict[str, Any]) -> None:
        self._file.write(f"{to_json(record)}\n".encode())
        self._file.flush()
        if time.monotonic() - self._synced > SYNC_SECONDS:
            os.fsync(self._file.fileno())
            self._synced = time.monotonic()

    def add(self, record: dict[str, Any]) -> None:
        offset = self._file.seek(0, os.SEEK_END)
        self._append(record)
        self.offsets[record["row"]] = offset

    def __getitem__(self, row: int) -> dict[str, Any]:
        self._file.seek(self.offsets[row])
        return _record(self._file.readline())

    def finish(self, lines: Iterable[str]) -> None:
        whole = self.output.with_name(f".{self.output.name}.new")
        with whole.open("w", encoding="utf-8", newline="\n") as file:
            file.writelines(f"{line}\n" for line in lines)
            file.flush()
            os.fsync(file.fileno())
        self._receipt.write_bytes(f"{to_json({'job': self._job, 'output': _digest(whole)})}\n".encode())
        whole.replace(self.output)
        self.close()
        self.path.unlink(missing_ok=True)

    def close(self) -> None:
        self._file.close()
