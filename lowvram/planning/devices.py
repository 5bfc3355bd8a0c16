"""What the planner knows of a machine."""

from dataclasses import dataclass

MIB, GIB = 2**20, 2**30


@dataclass(frozen=True)
class Device:
    name: str  # torch's, or "disk"
    budget: int
    label: str = ""
    reserve: int = 0  # what drivers and libraries take of the budget
    capability: int | None = None  # of an NVIDIA card: 86 for 8.6
    slow_float16: bool = False
    tuned: bool = True  # whether our kernels run on it
    bandwidth: float = 100e9  # bytes a second
    flops: float = 1e12  # in a large matmul of the fastest type
    float32_flops: float = 1e12
    float16_flops: float = 1e12  # these two only of the CPU
    bfloat16_flops: float = 1e12
    held: int = 0  # what this process already has on it

    @property
    def has_bfloat16(self) -> bool:
        """Older cards emulate it, more slowly than they do float32."""
        return (self.capability or 0) >= 80


@dataclass(frozen=True)
class Hardware:
    gpus: tuple[Device, ...]
    ram: Device
    disk: Device | None = None
    kernels_reserve: int = 0  # RAM for the CPU kernels' loader, if anything runs on them
    notes: tuple[str, ...] = ()  # what was assumed
    warnings: tuple[str, ...] = ()

    @property
    def by_name(self) -> dict[str, Device]:
        return {device.name: device for device in (*self.gpus, self.ram, self.disk) if device}


def size_text(size: float) -> str:
    return (
        f"{size / GIB:,.1f} GiB"
        if size >= GIB
        else f"{size / MIB:,.0f} MiB"
        if size >= 10 * MIB
        else f"{size / MIB:.2f} MiB"
    )
