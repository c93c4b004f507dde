"""Find how many cores and how much memory this process may really use, and its rank under a launcher.

`loky.cpu_count` reads the root control group only, and so misses the quota of a Slurm job or a systemd unit.
"""

import contextlib
import ctypes
import math
import os
from pathlib import Path

from .errors import TokenmillError

CGROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
YOUNG_OBJECTS = 200_000  # imports and tokenizers make many objects and no garbage, so the collector need seldom look


def return_freed_memory() -> None:
    """glibc keeps what was freed between blocks that live on: over 100 MB, after a large tokenizer is loaded."""
    with contextlib.suppress(AttributeError, OSError, TypeError):  # another C library
        ctypes.CDLL(None).malloc_trim(0)


def usable_cores(cgroups: Path = CGROUPS, membership: Path = MEMBERSHIP) -> int:
    """Return the CPU affinity, or a container's CPU quota if that is less."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for folder in _own_groups("cpu", cgroups, membership):
        version_1 = f"{_read(folder / 'cpu.cfs_quota_us')} {_read(folder / 'cpu.cfs_period_us')}"
        limit = (_read(folder / "cpu.max") or version_1).split()
        if len(limit) == 2 and limit[0].isdigit():  # no quota reads "max" or -1
            cores = min(cores, math.ceil(int(limit[0]) / int(limit[1])))
    return max(cores, 1)


def usable_memory(cgroups: Path = CGROUPS, membership: Path = MEMBERSHIP) -> float:
    """Return the machine's memory in bytes, or a container's limit if that is less; infinite if neither can be told."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf]
    for folder in _own_groups("memory", cgroups, membership):
        limit = (_read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")).strip()
        if limit.isdigit():
            limits.append(int(limit))
    return min(limits)


def _own_groups(controller: str, cgroups: Path, membership: Path) -> set[Path]:
    """Return the folders of this process's control group and those above it, in cgroup v1 or v2."""
    folders = {cgroups, cgroups / controller}
    for line in _read(membership).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(controllers and controller, path.lstrip("/"))
            folders |= {cgroups / folder for folder in (own, *own.parents)}
    return folders


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


# The number of ranks, and this one's: as torchrun and accelerate launch set them, and as MPI launchers do.
_RANK_VARIABLES = {"WORLD_SIZE": "RANK", "PMI_SIZE": "PMI_RANK", "OMPI_COMM_WORLD_SIZE": "OMPI_COMM_WORLD_RANK"}


class MainRankError(TokenmillError):
    """The other ranks raise this when the job has failed on the main one, which reports it."""


def launched_rank() -> int | None:
    """Return this process's rank, if a launcher started it as one of several."""
    for size, rank in _RANK_VARIABLES.items():
        if os.environ.get(size, "1") != "1" and os.environ.get(rank, "").isdigit():
            return int(os.environ[rank])
    return None
