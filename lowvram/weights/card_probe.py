"""The program that `card_check.py` runs on one card: `python -m lowvram.weights.card_probe INDEX`."""

import sys
import time

import torch
import torch.nn.functional as F

from lowvram.errors import first_line
from lowvram.generation.attention import on_kernel
from lowvram.generation.store import Store
from lowvram.weights import fitting, reference
from lowvram.weights.backends import Backend, triton_backend
from lowvram.weights.formats import INT4, INT5, INT8
from lowvram.weights.packed import Packed, pack, unpack


def _expect(result: torch.Tensor, expected: torch.Tensor, what: str) -> None:
    if not (result.cpu().float() - expected).norm() < 0.03 * expected.norm():
        raise ArithmeticError(f"{what} gave wrong results")


def _matmul_seconds(device: torch.device, dtype: torch.dtype) -> float:
    matrix = torch.randn(2048, 2048, device=device, dtype=dtype)
    times = []
    for _ in range(4):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        times.append(time.perf_counter() - start)
    return min(times)


def check_torch(device: torch.device) -> bool:
    """Whether float16 is slower than float32 there."""
    x = torch.randn(64, 64)
    _expect(x.to(device) @ x.to(device), x @ x, "a plain matmul")
    return _matmul_seconds(device, torch.float16) > 1.5 * _matmul_seconds(device, torch.float32)


def check_kernels(device: torch.device) -> None:
    """Each kind of kernel once: for one row, for many, for very many, experts, a fused step, the fit and attention."""
    kernels = triton_backend(device)
    dtype = torch.bfloat16 if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8 else torch.half
    for format in (INT8, INT5, INT4):
        stack = pack(torch.randn(2, 80, 576), format)
        there = stack.map(lambda part: part.to(device))
        for rows, kind in ((1, dtype), (1, torch.float32), (100, dtype), (2500, dtype)):
            x = torch.randn(rows, 576).to(kind)
            result = kernels.linear(x.to(device), there.expert(1), None)
            _expect(result, reference.linear(x.float(), stack.expert(1)), f"the {format.name} kernel for {rows} rows")
        x, ids = torch.randn(2, 576).to(dtype), torch.tensor([1, 0, 0, 1])
        result = kernels.experts(x.to(device), there, ids.to(device))
        _expect(result, reference.experts(x.float(), stack, ids), f"the {format.name} kernel for experts")
    if kernels.fused:
        _check_fused(kernels, device, dtype)
    _check_fit(kernels, device)
    _check_attention(kernels, device, dtype)


def _check_fused(kernels: Backend, device: torch.device, dtype: torch.dtype) -> None:
    stack, x, gains = pack(torch.randn(2, 128, 576) / 24, INT4), torch.randn(1, 576), torch.rand(576) + 0.5
    there, out = stack.map(lambda part: part.to(device)), torch.zeros(1, 128, dtype=dtype, device=device)
    parts = [kernels.fused.Part(there.expert(index), None, out) for index in range(2)]
    norm = kernels.fused.Norm(gains.to(device, dtype), False, 1e-6)
    kernels.fused.product(x.to(device, dtype), norm, parts, "silu", None, None)()
    gate, up = (reference.linear(F.rms_norm(x, (576,), gains), stack.expert(index)) for index in range(2))
    _expect(out, F.silu(gate) * up, "the fused kernel")


def _check_fit(kernels: Backend, device: torch.device) -> None:
    values, packed = torch.randn(64, 128), Packed.empty(INT4, (64, 128), device)
    packed.write(values, fitting.encoder(INT4, None, 128, kernels.search))
    if not (unpack(packed).cpu() - values).norm() < (unpack(pack(values, INT4)) - values).norm():
        raise ArithmeticError("the fit gave wrong results")


def _check_attention(kernels: Backend, device: torch.device, dtype: torch.dtype) -> None:
    query, states = torch.randn(1, 4, 1, 128).to(dtype), torch.randn(1, 2, 200, 128).to(dtype)
    store = Store.empty((1, 2, 200, 128), dtype, True, device)
    store.append(states.to(device))
    expected = F.scaled_dot_product_attention(query.float(), states.float(), states.float(), scale=0.1, enable_gqa=True)
    if kernels.attend:
        result = on_kernel(kernels.attend, query.to(device), store, store, 0, None, 0.1, 0.0, None)
        _expect(result, expected.transpose(1, 2), "the attention kernel")


def main(device: torch.device) -> None:
    torch.manual_seed(0)
    try:
        print("slow-float16" * check_torch(device), "torch-passed", flush=True)
        check_kernels(device)
        print("kernels-passed", flush=True)
    except Exception as error:
        sys.exit(first_line(error))


if __name__ == "__main__":
    main(torch.device("cuda", int(sys.argv[1])))
