"""The kind of processor that code is generated for, and how many of its cores may be used."""

import contextlib
import math
import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from llvmlite import binding


@dataclass(frozen=True)
class Target:
    """A processor, and the tile of a product that fits its registers."""

    triple: str
    cpu: str
    features: str
    lanes: int
    """The floats in a vector."""

    tile_vectors: int
    tile_rows: int = 6

    @property
    def panel(self) -> int:
        """The columns of a tile."""
        return self.lanes * self.tile_vectors

    @property
    def is_x86(self) -> bool:
        """Whether it is an x86 processor. The other kind is 64-bit Arm."""
        return self.triple.startswith("x86_64")


AVX2 = Target(binding.get_process_triple(), "haswell", "", lanes=8, tile_vectors=2)
NEON = Target("aarch64-unknown-linux-gnu", "generic", "+neon", lanes=4, tile_vectors=4)


@cache
def host() -> Target:
    """The processor that this process runs on."""
    triple, features = binding.get_process_triple(), binding.get_host_cpu_features()
    if features.get("avx512f"):
        shape = 16, 4
    elif features.get("avx"):
        shape = 8, 2
    else:
        shape = 4, (2 if triple.startswith("x86_64") else 4)
    return Target(triple, binding.get_host_cpu_name(), features.flatten(), *shape)


def usable_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """The cores that this process may run on, or as many as its container's quota pays for."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
            quota, period = map(int, " ".join((cgroup / f).read_text() for f in files).split())
            if quota > 0:
                cores = min(cores, math.ceil(quota / period))
    return cores
