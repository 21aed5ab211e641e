"""How many cores this process may keep busy."""

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

MEMBERSHIPS, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def usable_cores() -> int:
    """The least of its affinity, its container's CPU quota, and OMP_NUM_THREADS, which joblib sets."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    limits += _quotas()
    if (setting := os.environ.get("OMP_NUM_THREADS", "")).isdigit():
        limits.append(int(setting))
    return max(1, min(limits))


def _quotas() -> Iterator[int]:
    """The CPU quotas, in cores, of the process's cgroups and of those above them, which bind it too."""
    for line in _read(MEMBERSHIPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:  # cgroup v2
            root, files = CGROUPS, ["cpu.max"]
        elif "cpu" in controllers.split(","):  # cgroup v1
            root, files = CGROUPS / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        group = PurePosixPath(path.lstrip("/"))
        for folder in (group, *group.parents):
            words = [word for file in files for word in _read(root / folder / file).split()]
            if len(words) == 2 and all(map(str.isdigit, words)):  # No quota reads "max", or -1.
                quota, period = map(int, words)
                yield math.ceil(quota / period)


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:  # Other systems have no cgroups, and a container sees only some of them.
        return ""
