"""How a launcher's processes talk: each with the first, in JSON, through torch.distributed on gloo.

Only the first touches the files, so machines need share no disk. Nothing is pickled.
"""

import contextlib
import json
import threading
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from lowvram.errors import first_line
from lowvram.jobs.ledger import Dealt, JobError, Ledger, Record

STARTING = timedelta(days=1)  # for reading the input, and for downloading and loading the model
SILENCE = timedelta(minutes=30)  # a killed process is noticed at once, and a machine that has vanished after this
PARTING_SECONDS = 10


@contextlib.contextmanager
def joined(rank: int, processes: int) -> Iterator[None]:
    try:
        dist.init_process_group("gloo", rank=rank, world_size=processes, timeout=SILENCE)
    except (RuntimeError, ValueError) as error:
        raise JobError(
            f"The job's processes cannot reach each other: {first_line(error):.300}. If a machine's name leads to "
            "its loopback address, set GLOO_SOCKET_IFNAME to its network interface."
        ) from error
    yield
    dist.destroy_process_group()


def _transfer(move: Any, tensor: torch.Tensor, peer: int, patience: timedelta) -> None:
    try:
        move(tensor, peer).wait(patience)
    except RuntimeError as error:
        raise JobError(f"Process {peer} was killed, or can no longer be reached.") from error


def _send(peer: int, message: dict[str, Any], patience: timedelta = SILENCE) -> None:
    data = torch.frombuffer(bytearray(json.dumps(message).encode()), dtype=torch.uint8)
    for part in (torch.tensor([len(data)]), data):
        _transfer(dist.isend, part, peer, patience)


def _receive(peer: int, patience: timedelta) -> dict[str, Any]:
    _transfer(dist.irecv, size := torch.zeros(1, dtype=torch.long), peer, patience)
    _transfer(dist.irecv, data := torch.empty(int(size), dtype=torch.uint8), peer, SILENCE)
    message = json.loads(data.numpy().tobytes())
    if "problem" in message:
        raise JobError(message["problem"])
    return message


def tell_problem(peer: int, problem: str) -> None:
    with contextlib.suppress(JobError):  # it may be gone too
        _send(peer, {"problem": problem}, timedelta(seconds=PARTING_SECONDS))


class Follower:
    """A process other than the first."""

    def start(self) -> dict[str, Any]:
        """The job's settings, as the first process has them."""
        return _receive(0, STARTING)

    def exchange(self, records: list[Record], wanted: int) -> Dealt:
        _send(0, {"records": records, "wanted": wanted})
        return _receive(0, SILENCE)["rows"]

    def finish(self) -> None:
        """Waits for the whole job, so that every machine's launcher ends as the job does."""
        _send(0, {"finished": True})
        _receive(0, STARTING)


class Leader:
    """The first process's side. A thread serves each of the others, so that none waits for this one's model."""

    def __init__(self, processes: int) -> None:
        self.processes, self._peers = processes, range(1, processes)
        self._listening = list(self._peers)  # those that wait for a word, and have no thread
        self._threads: list[threading.Thread] = []

    def start(self, settings: dict[str, Any], ledger: Ledger | None) -> None:
        """Without a ledger, there is nothing for the others to do."""
        for peer in self._peers:
            _send(peer, settings)
            self._listening.remove(peer)
            self._threads.append(threading.Thread(target=self._serve, args=(peer, ledger), daemon=True))
            self._threads[-1].start()

    def _serve(self, peer: int, ledger: Ledger | None) -> None:
        try:
            message = _receive(peer, STARTING)
            while ledger and "finished" not in message:
                try:
                    dealt = ledger.exchange(message["records"], message["wanted"], peer)
                except Exception as error:
                    tell_problem(peer, first_line(error))
                    raise
                _send(peer, {"rows": dealt})
                message = _receive(peer, SILENCE)
            self._listening.append(peer)
        except Exception as error:
            if ledger:
                ledger.fail(first_line(error))

    def wait(self, ledger: Ledger | None) -> None:
        while alive := [thread for thread in self._threads if thread.is_alive()]:
            alive[0].join(0.2)
            if ledger and ledger.problem:
                break
        if ledger and ledger.problem:
            raise JobError(ledger.problem)

    def finish(self) -> None:
        for peer in self._listening:
            with contextlib.suppress(JobError):  # its rows are all here
                _send(peer, {})

    def abandon(self, problem: str) -> None:
        """Those at work hear of it from the ledger, with their next report."""
        deadline = time.monotonic() + PARTING_SECONDS
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))
        for peer in self._listening:
            tell_problem(peer, problem)
