"""Seconds to load a saved model, beside those to read its files into memory.

    lowvram quantize HuggingFaceTB/SmolLM2-1.7B-Instruct saved --precision int4
    python -m benchmarks.reload saved

Each is timed in a new process, from after the imports: once with the files dropped from the system's file cache, and
once with them in it. Linux only.
"""

import argparse
import os
import statistics
import time
from pathlib import Path

from benchmarks.load_time import apart


def timed(work, folder: Path, cached: bool) -> float:
    """Both import first. A virtual machine gives memory out sooner just after another process has freed it."""
    import lowvram.api  # noqa: F401

    for file in filter(Path.is_file, folder.iterdir()):
        with file.open("rb", buffering=0) as opened:
            while cached and opened.read(2**20):
                pass
            if not cached:
                os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    began = time.perf_counter()
    _held = work()
    return time.perf_counter() - began


def read(folder: Path, cached: bool) -> float:
    return timed(lambda: [file.read_bytes() for file in folder.iterdir() if file.is_file()], folder, cached)


def load(folder: Path, cached: bool) -> float:
    from lowvram.api import load

    return timed(lambda: load(folder), folder, cached)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print("| The files are | Reading s | Loading s | Loading / reading |")
    for place, cached in (("on the disk", False), ("in the file cache", True)):
        rounds = [[apart(work, options.folder, cached) for work in (read, load)] for _ in range(options.rounds)]
        reading, loading = map(statistics.median, zip(*rounds, strict=True))
        print(f"| {place} | {reading:.2f} | {loading:.2f} | {loading / reading:.2f} |")


if __name__ == "__main__":
    main()
