"""A checkpoint's tensors, read on demand with plain reads. Mapped pages would count against the process's memory."""

import json
import pickle
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from io import FileIO
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from lowvram.errors import CheckpointError, warn
from lowvram.loading.deferred import Box, Deferred
from lowvram.loading.reader import Reader, Stored, damaged
from lowvram.loading.source import Source

DTYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "BOOL": torch.bool,
    "I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu,
}  # fmt: skip


def weight_files(source: Source) -> list[Path]:
    """Downloads them if need be. safetensors come before .bin files, as in transformers."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        if single := source.file(name, optional=True):
            return [single]
        if (index := source.json(f"{name}.index.json")) is not None:
            shards = index.get("weight_map")
            if not isinstance(shards, dict) or not shards or not all(isinstance(v, str) for v in shards.values()):
                raise CheckpointError(f"{name}.index.json of {source.name} has no weight_map from tensors to files.")
            return [shard(source, file, f"{name}.index.json") for file in sorted(set(shards.values()))]
    source.file("model.safetensors")  # raises if the Hub is out of reach
    where = " in the cache, and lowvram is offline" if source.offline else ""
    raise CheckpointError(
        f"{source.name} has no model.safetensors or pytorch_model.bin, nor an index of either{where}."
    )


def shard(source: Source, name: str, index: str) -> Path:
    if Path(name).is_absolute() or ".." in PurePosixPath(name.replace("\\", "/")).parts:
        raise CheckpointError(f"{index} of {source.name} names {name}, which is outside the model's folder.")
    if path := source.file(name):
        return path
    raise CheckpointError(f"{name} is missing from {source.name}, though {index} lists it.")


def already_quantized(name: str, file: str, sign: str) -> CheckpointError:
    return CheckpointError(
        f"{name} in {file} {sign}, so the weights are already quantized, in a way that config.json does not "
        "describe or that lowvram does not read. Load the model that they were made from."
    )


def _list_safetensors(path: Path, file: FileIO) -> Iterator[tuple[str, Stored]]:
    """The library checks the header against the file. Its own slices read the whole tensor, so we read them."""
    with safe_open(path, "pt", backend="pread"):
        header_bytes = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(header_bytes))
    header.pop("__metadata__", None)
    for name, entry in header.items():
        if entry["dtype"] not in DTYPES:
            raise already_quantized(name, path.name, f"has the type {entry['dtype']}")
        shape, offset = tuple(entry["shape"]), 8 + header_bytes + entry["data_offsets"][0]
        yield name, Stored(file, offset, DTYPES[entry["dtype"]], shape, torch.empty(shape, device="meta").stride())


def _list_pickle(path: Path, file: FileIO) -> Iterator[tuple[str, Stored | Tensor]]:
    """torch unpickles tensors only. On the meta device it reads none, and notes where each one lies."""
    streams = zipfile.is_zipfile(path)
    try:
        tensors = torch.load(path, map_location="meta" if streams else "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        if "GLOBAL" not in str(error):
            raise
        raise CheckpointError(
            f"{path} holds pickled objects other than tensors. They could run code, so it is not loaded."
        ) from error
    if not isinstance(tensors, dict) or not all(isinstance(tensor, Tensor) for tensor in tensors.values()):
        raise CheckpointError(f"{path} holds something other than tensors by name.")
    if not streams:
        warn(f"{path.name} is in the format of torch before 1.6, which cannot be streamed. It is read into RAM whole.")
    for name, tensor in tensors.items():
        if tensor.dtype not in DTYPES.values():
            raise already_quantized(name, path.name, f"has the type {tensor.dtype}")
        if streams:
            offset = tensor.untyped_storage()._checkpoint_offset + tensor.storage_offset() * tensor.itemsize
            tensor = Stored(file, offset, tensor.dtype, tuple(tensor.shape), tensor.stride())
        yield name, tensor


def _read_checked(read: Callable[[Box], Tensor], origin: str, box: Box) -> Tensor:
    """Here NaN can still be traced to its stored tensor. Infinity is judged later, since some buffers hold it."""
    values = read(box)
    if values.is_floating_point() and values.itemsize > 1 and values.numel() and values.max().isnan():
        raise CheckpointError(f"{origin} holds NaN. The checkpoint is damaged, or its training diverged.")
    return values


def list_file(path: Path, files: ExitStack) -> dict[str, Any]:
    """Where each tensor lies. The file stays open as long as `files` does."""
    try:
        file = files.enter_context(path.open("rb", buffering=0))
        return dict((_list_safetensors if path.suffix == ".safetensors" else _list_pickle)(path, file))
    except CheckpointError:
        raise
    except (OSError, SafetensorError, RuntimeError, pickle.UnpicklingError, EOFError, ValueError, LookupError) as error:
        raise damaged(path, error) from error


@contextmanager
def open_checkpoint(paths: list[Path]) -> Iterator[dict[str, Deferred]]:
    reader, tensors = Reader(), dict[str, Deferred]()
    with ExitStack() as files:
        for path in paths:
            for name, held in list_file(path, files).items():
                read = partial(reader.read, held) if isinstance(held, Stored) else held.__getitem__
                origin = f"{name} in {path.name}"
                tensors[name] = Deferred(held.shape, held.dtype, partial(_read_checked, read, origin), origin)
        yield tensors
