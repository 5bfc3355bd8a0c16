"""A process's place among those that a launcher has started, and what the others on this machine have taken."""

import contextlib
import os
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import psutil

from lowvram.errors import OptionError

T = TypeVar("T")

# Of torchrun and `accelerate launch`, of Open MPI, and of MPICH and Intel MPI.
_LOCAL = (
    ("LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    ("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)
_MPI = (("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"), ("PMI_RANK", "PMI_SIZE"))


class Place(NamedTuple):
    rank: int = 0
    processes: int = 1

    def cards(self, cards: Sequence[T]) -> tuple[Sequence[T], int]:
        """Its cards, and how many processes use them. As in accelerate, its first is the card of its rank."""
        if not cards or len(cards) >= self.processes:
            return cards[self.rank :: self.processes], 1
        index = self.rank % len(cards)
        return cards[index : index + 1], len(range(index, self.processes, len(cards)))


def _place(*pairs: tuple[str, str]) -> Place:
    for names in pairs:
        rank, processes = (os.environ.get(name, "").strip() for name in names)
        if rank and processes:
            if not (rank.isdecimal() and processes.isdecimal() and int(rank) < int(processes)):
                raise OptionError(
                    f"{names[0]} is {rank!r} and {names[1]} is {processes!r}, which no launcher would set."
                )
            return Place(int(rank), int(processes))
    return Place()


def job_place() -> Place:
    """Over all machines. MPI's ranks count only where there is an address to meet at, as accelerate gives one."""
    return _place(("RANK", "WORLD_SIZE"), *(_MPI if "MASTER_ADDR" in os.environ else ()))


def local_place() -> Place:
    return _place(*_LOCAL)


def _siblings() -> list[tuple[dict[str, str], int]]:
    """The environment and the private memory of each of the launcher's processes here, this one among them."""
    found, parent = [], psutil.Process().parent()
    for process in parent.children() if parent else ():
        with contextlib.suppress(psutil.Error):
            if any(rank in (environment := process.environ()) for rank, _ in _LOCAL):
                found.append((environment, _private(process)))
    return found


def _private(process: psutil.Process) -> int:
    memory = process.memory_info()
    return memory.rss - getattr(memory, "shared", 0)


def ram_share(free: int) -> int:
    """What the others have already loaded counts too, so that a process that is late gets no less than they did."""
    processes = local_place().processes
    if processes == 1:
        return free
    own = _private(psutil.Process())
    taken = max(own, sum(size for _, size in _siblings()))
    return max(0, min(free, (free + taken) // processes - own))


def sees_own_cards() -> bool:
    """Whether each process has been shown other cards, which then need no dividing."""
    name = "CUDA_VISIBLE_DEVICES"
    return any(environment.get(name) != os.environ.get(name) for environment, _ in _siblings())
