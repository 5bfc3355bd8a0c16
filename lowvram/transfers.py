"""Moving tensors between devices."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

from lowvram.errors import warn

STAGING_BYTES = 2**25  # of each of the two pinned buffers
_one_filler = threading.Lock()


@cache
def link_works(source: torch.device, target: torch.device) -> bool:
    """With some boards' IOMMU settings, a direct copy between two cards silently gives zeros."""
    pattern = torch.arange(1, 2**12 + 1, dtype=torch.int32)
    landing = torch.zeros_like(pattern, device=target)  # else a lost copy might find an earlier check's pattern there
    landing.cpu()  # waits for the zeros
    if torch.equal(landing.copy_(pattern.to(source)).cpu(), pattern):
        return True
    warn(f"A direct copy from {source} to {target} gives wrong values, so activations go through RAM instead.")
    return False


def send(tensor: Tensor, device: torch.device) -> Tensor:
    if tensor.device == device:
        return tensor
    if device.type != "cpu" and not tensor.is_cpu and not link_works(tensor.device, device):
        tensor = tensor.cpu()
    return tensor.to(device)


@cache
def _staging() -> list[tuple[Tensor, list[torch.cuda.Event]]]:
    """Each buffer, with the event after which it is free again."""
    with torch.inference_mode(False):
        return [(torch.empty(STAGING_BYTES, dtype=torch.uint8, pin_memory=True), []) for _ in range(2)]


def _upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copies a large tensor from RAM. The CPU fills one pinned buffer while the card reads the other."""
    if device.type != "cuda" or tensor.nbytes < 2**16 or not tensor.is_contiguous():
        return tensor.to(device)
    result, buffers = torch.empty_like(tensor, device=device), _staging()
    pieces = (whole.detach().view(-1).view(torch.uint8).split(STAGING_BYTES) for whole in (tensor, result))
    for source, target in zip(*pieces, strict=True):
        with _one_filler:
            buffers.reverse()
            buffer, busy = buffers[0]
            if busy:
                busy.pop().synchronize()
            target.copy_(buffer[: len(source)].copy_(source), non_blocking=True)
            busy.append(torch.cuda.current_stream(device).record_event())
    return result


Upload = Callable[[Tensor, torch.dtype], Tensor]


@cache
def _lane(device: torch.device) -> tuple[torch.cuda.Stream, list[torch.cuda.Event]]:
    return torch.cuda.Stream(device), []


@contextmanager
def uploading(device: torch.device) -> Iterator[Upload]:
    """Copies one module's tensors to a card on a stream of their own, while the card computes the module before.

    It first waits for the one before that, so that the card never holds more than two.
    """
    if device.type != "cuda":
        yield lambda tensor, dtype: tensor.to(device, dtype)
        return
    (side, ends), main = _lane(device), torch.cuda.current_stream(device)

    def upload(tensor: Tensor, dtype: torch.dtype) -> Tensor:
        (result := _upload(tensor, device).to(dtype)).record_stream(main)
        return result

    ends.append(main.record_event())
    if len(ends) > 1:
        ends.pop(0).synchronize()
    with torch.cuda.stream(side):
        yield upload
    main.wait_stream(side)
