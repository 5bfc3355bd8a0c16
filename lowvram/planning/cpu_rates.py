"""How fast this machine's CPU is: as `lowvram bench` last measured it, or else as such a CPU usually is."""

import json
import math
import os
import platform
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from lowvram.cache import cache_folder, cache_key, read_checked, write_checked
from lowvram.limits import cpu_quota

# For one core. VNNI's were timed on Zen 4, and AVX2's on the same CPU; the portable one is an estimate.
CORE_BANDWIDTH, MOST_BANDWIDTH = 16e9, 50e9
CORE_OPERATIONS = {"AVX-512 VNNI": 350e9, "AVX2": 240e9, "portable": 30e9}

_OTHERWISE = "plans estimate speeds from usual rates"


class CpuRates(NamedTuple):
    """The fields of a `Device`, in bytes or operations a second."""

    bandwidth: float  # of one row times int4 weights
    flops: float  # of a prompt's rows times them
    float32_flops: float  # of torch's own products
    float16_flops: float
    bfloat16_flops: float


def _cores_and_kind() -> tuple[int, str]:
    cores = min(psutil.cpu_count(logical=False) or 1, torch.get_num_threads(), math.ceil(cpu_quota() or 2**20))
    has_avx2 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return cores, "AVX-512 VNNI" if torch.cpu._is_vnni_supported() else "AVX2" if has_avx2 else "portable"


def cpu_label() -> str:
    cores, kind = _cores_and_kind()
    return f"{cores} {'core' if cores == 1 else 'cores'}, {kind}"


def usual_rates() -> CpuRates:
    cores, kind = _cores_and_kind()
    flops = cores * CORE_OPERATIONS[kind]
    bfloat16 = flops / (2 if torch.cpu._is_avx512_bf16_supported() else 12)
    return CpuRates(min(MOST_BANDWIDTH, cores * CORE_BANDWIDTH), flops, flops / 4, flops / 12, bfloat16)


def _file() -> Path:
    """Several machines may share a home folder."""
    chosen = sorted(pair for pair in os.environ.items() if pair[0].startswith("NUMBA_CPU_"))  # for the kernels
    return (
        cache_folder()
        / "rates"
        / cache_key(Path(__file__).parents[1] / "cpu_kernels", chosen, platform.node(), cpu_label())
    )


def known_rates() -> CpuRates:
    kept = read_checked(_file(), _OTHERWISE)
    return usual_rates() if kept is None else CpuRates(*json.loads(kept))


def keep_rates(rates: CpuRates) -> None:
    write_checked(_file(), json.dumps(rates).encode(), _OTHERWISE)
