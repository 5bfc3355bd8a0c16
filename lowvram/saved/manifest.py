"""What a saved folder says of itself (docs/format.md). Whatever is written by these rules must be read for ever."""

import hashlib
import json
import math
import re
import zlib
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch

from lowvram.errors import CheckpointError, ConfigError
from lowvram.loading.checkpoint import DTYPES
from lowvram.loading.source import Source
from lowvram.planning.provenance import Prior, Provenance
from lowvram.planning.tensors import Weight
from lowvram.weights.formats import FORMATS
from lowvram.weights.packed import Packed
from lowvram.weights.selection import Role

METHOD, VERSION = "lowvram", 1
OWN_FILE = re.compile(r"lowvram-[0-9a-f]{12}(\.json|-\d{5,}\.safetensors)")
CHECKED_BLOCK = 4096  # bytes

PLAIN = {str(dtype).removeprefix("torch."): dtype for dtype in DTYPES.values()}


def block_sums(data: memoryview) -> bytes:
    """Of the 64-bit words of each block. A last one that is short is filled with zeros."""
    whole = len(data) - len(data) % CHECKED_BLOCK
    parts = data[:whole], bytes(data[whole:]) + bytes(-len(data) % CHECKED_BLOCK)
    return b"".join(np.frombuffer(part, "<u8").reshape(-1, CHECKED_BLOCK // 8).sum(1).tobytes() for part in parts)


def checksum(sums: Iterable[bytes]) -> int:
    """The CRC-32 of a tensor's block sums: ten times as fast as one of its bytes."""
    return zlib.crc32(b"".join(sums))


@dataclass(frozen=True)
class Entry:
    """One tensor of the model."""

    names: tuple[str, ...]  # several, if it is tied
    shape: tuple[int, ...]
    format: str  # a packed format, or a dtype
    transposed: bool
    shard: int = 0  # from 1
    checksums: tuple[int, ...] = ()  # of each part

    @property
    def is_packed(self) -> bool:
        return self.format in FORMATS

    def packed(self, *parts: torch.Tensor) -> Packed:
        n, k = self.shape[:-3:-1] if self.transposed else self.shape[-2:]
        return Packed(parts[0], parts[1], parts[2], self.format, n, k)

    @property
    def parts(self) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        """The shape and type of each tensor that it has in its shard, by key."""
        if not self.is_packed:
            return {self.names[0]: (self.shape, PLAIN[self.format])}
        shape = (*self.shape[:-2], *self.shape[:-3:-1]) if self.transposed else self.shape
        like = Packed.empty(FORMATS[self.format], shape, torch.device("meta")).tensors
        keys = (f"{self.names[0]}.{part}" for part in ("codes", "scales", "steps"))
        return {key: (tuple(part.shape), part.dtype) for key, part in zip(keys, like, strict=True)}

    @property
    def nbytes(self) -> int:
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.parts.values())


@dataclass(frozen=True)
class Manifest:
    id: str  # of its content; the files are named after it
    precision: str
    text_only: bool
    tensors: tuple[Entry, ...]
    companions: dict[str, int]  # the CRC-32 of each other file that was written with it

    @property
    def file(self) -> str:
        return f"lowvram-{self.id}.json"

    def shard(self, number: int) -> str:
        return f"lowvram-{self.id}-{number:05}.safetensors"

    def content(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "id"}

    @property
    def stamp(self) -> dict[str, Any]:
        """The config's `quantization_config`."""
        return {"quant_method": METHOD, "format_version": VERSION, "manifest": self.file}

    def provenance(self, weights: Iterable[Weight]) -> Provenance:
        formats = {name: entry.format for entry in self.tensors if entry.is_packed for name in entry.names}
        priors = {
            w.name: Prior(formats[w.name], True) for w in weights if w.name in formats and w.role is not Role.OTHER
        }
        return Provenance(self.precision, priors, self.precision)


def id_of(content: dict[str, Any]) -> str:
    """It does not depend on line ends or indentation, which git and editors change."""
    return hashlib.sha256(json.dumps(content, sort_keys=True, separators=(",", ":")).encode()).hexdigest()[:12]


def is_stamp(settings: object) -> bool:
    return isinstance(settings, dict) and settings.get("quant_method") == METHOD


def read_manifest(source: Source, stamp: dict[str, Any]) -> Manifest:
    version, file = stamp.get("format_version"), str(stamp.get("manifest"))
    if isinstance(version, int) and version > VERSION:
        raise CheckpointError(
            f"{source.name} is saved in version {version} of lowvram's format, and this release reads up to version "
            f"{VERSION}. Upgrade lowvram."
        )
    if version != VERSION or not (OWN_FILE.fullmatch(file) and file.endswith(".json")):
        raise CheckpointError(f"{source.name}/config.json is damaged: it needs its format_version and its manifest.")
    try:
        content = source.json(file)
    except ConfigError as error:
        raise CheckpointError(f"The save is damaged: {error}") from error
    if content is None:
        raise CheckpointError(f"{file} is missing from {source.name}, though config.json names it.")
    if (found := id_of(content)) not in file:
        raise CheckpointError(f"{file} of {source.name} is damaged or was edited. Download or copy it again.")
    try:
        entries = tuple(
            Entry(tuple(e["names"]), tuple(e["shape"]), e["format"], e["transposed"], e["shard"], tuple(e["checksums"]))
            for e in content["tensors"]
        )
        manifest = Manifest(found, content["precision"], content["text_only"], entries, dict(content["companions"]))
    except (KeyError, TypeError, ValueError) as error:
        raise CheckpointError(f"{file} of {source.name} is not a manifest of lowvram's ({error!r}).") from error
    for entry in (entry for entry in entries if not entry.is_packed and entry.format not in PLAIN):
        raise CheckpointError(
            f"{source.name} holds {entry.names[0]} as {entry.format}, a newer format. Upgrade lowvram."
        )
    return manifest
