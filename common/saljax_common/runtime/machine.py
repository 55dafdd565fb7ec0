"""The CPU features, cores and memory that are available to this process."""

import contextlib
import functools
import math
import os
from pathlib import Path

_CGROUP_ROOT = Path("/sys/fs/cgroup")


@functools.cache
def get_cpu_features() -> frozenset[str]:
    """Returns the CPU's feature flags from `/proc/cpuinfo`, or an empty set outside Linux."""
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        feature_lines = (line for line in lines if line.startswith(("flags", "Features")))
        return frozenset(next(feature_lines, "").split())
    return frozenset()


def count_usable_cores() -> int:
    """Returns the number of cores, limited by this process's CPU affinity and cgroup quotas."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([count or 1, *_read_cpu_quotas()])


@functools.cache
def _read_cpu_quotas() -> list[int]:
    """Returns the CPU quotas of this process's cgroups, rounded up to whole cores."""
    quotas = []
    for cgroup in _list_cgroups():
        v1_files = [f"cpu/{cgroup}/cpu.cfs_{name}_us" for name in ("quota", "period")]
        v2_files = [f"{cgroup}/cpu.max"]
        for names in (v2_files, v1_files):
            with contextlib.suppress(OSError, ValueError):  # An unlimited quota is "max".
                content = " ".join((_CGROUP_ROOT / name).read_text() for name in names)
                quota, period = map(int, content.split())
                quotas.append(math.ceil(quota / period))
    return [quota for quota in quotas if quota > 0]


def get_memory_limit() -> float:
    """Returns the bytes of physical memory, capped by cgroup limits, or infinity outside POSIX."""
    if os.name != "posix":
        return math.inf
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for cgroup in _list_cgroups():
        for name in (f"{cgroup}/memory.max", f"memory/{cgroup}/memory.limit_in_bytes"):
            with contextlib.suppress(OSError, ValueError):  # An unlimited value is "max".
                limits.append(int((_CGROUP_ROOT / name).read_text()))
    return min(limits)


def _list_cgroups() -> set[Path]:
    """Returns the relative paths of this process's cgroups and of their ancestors."""
    cgroups = {Path()}
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            cgroup = Path(line.split(":", 2)[2].lstrip("/"))
            cgroups |= {cgroup, *cgroup.parents}
    return cgroups
