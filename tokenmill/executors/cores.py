"""How many cores this process may really use."""

import math
import os
from pathlib import Path


def usable_cores(cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """The CPU affinity, or a container's CPU quota if that is less."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    folders = {cgroups, cgroups / "cpu"}
    for line in _read(membership).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            own = Path(controllers and "cpu", path.lstrip("/"))
            folders |= {cgroups / folder for folder in (own, *own.parents)}
    for folder in folders:
        version_1 = f"{_read(folder / 'cpu.cfs_quota_us')} {_read(folder / 'cpu.cfs_period_us')}"
        limit = (_read(folder / "cpu.max") or version_1).split()
        if len(limit) == 2 and limit[0].isdigit():  # no quota reads "max" or -1
            cores = min(cores, math.ceil(int(limit[0]) / int(limit[1])))
    return max(cores, 1)


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
