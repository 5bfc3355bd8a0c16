"""Where lowvram keeps what it can make again: compiled kernels, calibration, and each card's verdict."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

from lowvram.errors import warn


def cache_folder() -> Path:
    if chosen := os.environ.get("LOWVRAM_CACHE"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lowvram"


def cache_key(sources: Path, *facts: object) -> str:
    """A name that changes with the code in a folder, and with any of the facts."""
    digest = hashlib.sha256(repr(facts).encode())
    for file in sorted([*sources.glob("*.py"), *sources.glob("*.toml")]):
        digest.update(file.read_bytes())
    return digest.hexdigest()[:16]


def read_checked(file: Path, otherwise: str) -> bytes | None:
    """The file starts with the SHA-256 of the rest."""
    with contextlib.suppress(OSError):
        content = file.read_bytes()
        if content[:32] == hashlib.sha256(body := content[32:]).digest():
            return body
        warn(f"{file} is damaged, so {otherwise}.")
    return None


def write_checked(file: Path, body: bytes, otherwise: str) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=file.parent) as beside:
            Path(beside, "new").write_bytes(hashlib.sha256(body).digest() + body)
            os.replace(Path(beside, "new"), file)
    except OSError as error:
        warn(f"{file.parent} cannot be written ({error.strerror}), so {otherwise}.")
