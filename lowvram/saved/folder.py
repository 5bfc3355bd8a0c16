"""Putting a save in its folder, so that at every moment the folder holds the old model or the new one.

All is first written to a hidden folder. A new target is then made by one rename. In one that exists, the weights get
names of their own beside the old ones, and the rename of config.json, which names them, is what switches.
"""

import contextlib
import os
import re
import shutil
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from lowvram.errors import LowVramError, OptionError, some_of
from lowvram.loading.source import HubOptions, Source
from lowvram.planning.devices import size_text
from lowvram.saved.manifest import OWN_FILE, Manifest, read_manifest

WORK = ".lowvram-saving"
_WEIGHTS = re.compile(r".*\.(safetensors|gguf|h5|msgpack|onnx)|(pytorch|adapter)_model.*\.bin|consolidated.*\.pth")


def crc(file: Path) -> int:
    return zlib.crc32(file.read_bytes())


def earlier_save(target: Path) -> Manifest | None:
    source = Source(str(target), target, HubOptions())
    with contextlib.suppress(LowVramError):
        stamp = (source.json("config.json") or {}).get("quantization_config")
        return read_manifest(source, stamp) if isinstance(stamp, dict) else None
    return None


def _check_target(target: Path) -> None:
    if target.exists() and not target.is_dir():
        raise OptionError(f"{target} is a file. A model is saved as a folder.")
    names = os.listdir(target) if target.exists() else []
    if foreign := [name for name in names if _WEIGHTS.fullmatch(name) and not OWN_FILE.fullmatch(name)]:
        raise OptionError(f"{target} holds {some_of(foreign)}, which lowvram did not write. Save to another folder.")


def check_room(stage: Path, target: Path, needed: int) -> None:
    if (free := shutil.disk_usage(stage).free) < needed:
        raise OptionError(f"Saving to {target} takes {size_text(needed)} of disk, and {size_text(free)} is free there.")


@contextlib.contextmanager
def staging(target: Path) -> Iterator[Path]:
    """An empty folder to write in. What a killed save left in its place is cleared away."""
    try:
        _check_target(target)
        work = target / WORK if target.exists() else target.with_name(f".{target.name}{WORK}")
        work.mkdir(parents=True, exist_ok=True)
        with FileLock(work / "lock", timeout=0):
            _finish_leftovers(target)
            try:
                for leftover in filter(Path.is_dir, list(work.iterdir())):
                    shutil.rmtree(leftover)
                (stage := work / "new").mkdir()
                yield stage
            finally:
                _finish_leftovers(target)
                shutil.rmtree(work, ignore_errors=True)
    except Timeout as error:
        raise OptionError(f"Another save to {target} is under way.") from error
    except OSError as error:
        if isinstance(error, LowVramError):
            raise
        raise OptionError(f"The model cannot be saved to {target}: {error.strerror or error}.") from error


def _sync(path: Path) -> None:
    """Else a power cut could keep a rename and lose the bytes."""
    if sys.platform != "win32" or path.is_file():
        handle = os.open(path, os.O_RDWR if path.is_file() else os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


def _move(stage: Path, target: Path, files: list[Path]) -> None:
    for file in files:
        (destination := target / file.relative_to(stage)).parent.mkdir(exist_ok=True)
        os.replace(file, destination)


def commit(stage: Path, target: Path, manifest: Manifest) -> None:
    for path in (*stage.rglob("*"), stage):
        _sync(path)
    if not target.exists():
        os.rename(stage, target)
        return
    _check_target(target)
    before = earlier_save(target)
    dropped = {target / n: c for n, c in before.companions.items() if n not in manifest.companions} if before else {}
    stale = [
        file for file in (*target.glob("*"), *target.glob("*/*")) if file in dropped and dropped[file] == crc(file)
    ]
    stage = stage.rename(stage.with_name(manifest.id))  # which marks it as complete
    _move(stage, target, [file for file in stage.iterdir() if OWN_FILE.fullmatch(file.name)])
    _sync(target)
    _move(stage, target, [stage / "config.json"])
    _sync(target)
    for file in stale:
        file.unlink()
    _move(stage, target, [file for file in stage.rglob("*") if file.is_file()])


def _finish_leftovers(target: Path) -> None:
    """The other files follow a switch that was cut short. Weights that config.json does not name are removed."""
    if (manifest := earlier_save(target)) is None:
        return
    stage = target / WORK / manifest.id
    if not (stage / "config.json").exists():
        _move(stage, target, [file for file in stage.rglob("*") if file.is_file()])
    for file in list(target.iterdir()):
        if OWN_FILE.fullmatch(file.name) and manifest.id not in file.name:
            with contextlib.suppress(PermissionError):  # Windows keeps a file that is mapped
                file.unlink()


def recover(target: Path) -> None:
    """Completes a save that was killed in the instant after its switch."""
    if (target / WORK).is_dir():
        with contextlib.suppress(OSError), FileLock(target / WORK / "lock", timeout=0):
            _finish_leftovers(target)
