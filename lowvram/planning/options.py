"""The choices that a user can make about a plan, checked once."""

import difflib
import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lowvram.errors import OptionError

DEFAULT_CONTEXT = 4096

PRECISIONS = ("none", "int8", "mixed", "int4")
DTYPES = ("bfloat16", "float16", "float32")
KV_CACHES = ("none", "int8")

_SHORT_NAMES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32", "float": "float32"}
_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


@dataclass(frozen=True)
class Options:
    """None stands for "auto"."""

    recipe: str = "balanced"
    precision: str | None = None
    dtype: str | None = None
    context: int | None = None
    batch: int = 1
    kv_cache: str | None = None
    max_memory: Mapping[str, int] | None = None  # by device name
    offload_folder: Path | None = None
    spare_ram: int = 0


def one_of(what: str, value: object, allowed: Collection[str]) -> str:
    text = str(value).strip().lower()
    if text in allowed:
        return text
    close = difflib.get_close_matches(text, allowed, n=1)
    hint = f" Did you mean {close[0]}?" if close else ""
    raise OptionError(f"{what} is {value!r}, but must be one of {', '.join(allowed)}.{hint}")


def parse_size(what: str, size: object) -> int:
    """Bytes. As in accelerate, GB is 10^9 and GiB is 2^30."""
    match = None if isinstance(size, bool) else _SIZE.fullmatch(str(size).strip())
    if not match:
        raise OptionError(f"{what} is {size!r}, which is not a size. Write it as in 16GiB or 500MB.")
    number, prefix, binary = match.groups()
    count = float(number) * (1024 if binary else 1000) ** ("kmgt".index(prefix.lower()) + 1 if prefix else 0)
    if isinstance(size, str) and size.strip() == number and 0 < count < 2**16:
        raise OptionError(f"{what} is {size!r}, which has no unit. Write it as in {number}GiB.")
    return int(min(count, 2**60))


def whole_number(what: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not 1 <= value <= 2**31:
        raise OptionError(f"{what} is {value!r}, but must be a whole number from 1 to {2**31:,}.")
    return value


def _device_name(key: object) -> str:
    name = str(key).strip().lower()
    return f"cuda:{name}" if name.isdigit() else "cuda:0" if name == "cuda" else name


def _max_memory(limits: object) -> dict[str, int]:
    pairs: list[Any] = list(limits.items()) if isinstance(limits, Mapping) else []
    if isinstance(limits, str):  # as on the command line
        pairs = [pair.split("=") for pair in limits.split(",") if pair.strip()]
    if not pairs or any(len(pair) != 2 for pair in pairs):
        raise OptionError(f"max_memory is {limits!r}. Write it as {{0: '6GiB', 'cpu': '16GiB'}}, or 0=6GiB,cpu=16GiB.")
    sizes = {_device_name(key): parse_size(f"max_memory for {key}", size) for key, size in pairs}
    if len(sizes) < len(pairs):
        raise OptionError(f"max_memory is {limits!r}, which names a device twice.")
    return sizes


def parse_options(
    recipe: Any = "balanced",
    precision: Any = "auto",
    dtype: Any = "auto",
    context: Any = None,
    batch: Any = 1,
    kv_cache: Any = "auto",
    max_memory: Any = None,
    offload_folder: Any = None,
    spare_ram: Any = 0,
) -> Options:
    def choice(what: str, value: object, allowed: tuple[str, ...]) -> str | None:
        chosen = one_of(what, "auto" if value is None else value, ("auto", *allowed))
        return None if chosen == "auto" else chosen

    for what, path in (("recipe", recipe), ("offload_folder", offload_folder or ".")):
        if not isinstance(path, str | os.PathLike) or "\0" in str(path):
            raise OptionError(f"{what} is {path!r}, but must be a name or a path.")
    dtype = str(dtype or "auto").removeprefix("torch.")
    return Options(
        str(recipe),
        choice("precision", precision, PRECISIONS),
        choice("dtype", _SHORT_NAMES.get(dtype.lower(), dtype), DTYPES),
        None if context is None else whole_number("context", context),
        whole_number("batch", batch),
        choice("kv_cache", kv_cache, KV_CACHES),
        None if max_memory is None else _max_memory(max_memory),
        None if offload_folder is None else Path(os.path.expanduser(offload_folder)),
        parse_size("spare_ram", spare_ram),
    )
