"""How many cores this process may keep busy."""

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def usable_cores(root: Path = Path("/")) -> int:
    """The least of its affinity, its container's CPU quota, and OMP_NUM_THREADS, which joblib sets."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    limits += _quotas(root)
    setting = os.environ.get("OMP_NUM_THREADS", "")
    if setting.isdigit():
        limits.append(int(setting))
    return max(1, min(limits))


def _quotas(root: Path) -> Iterator[int]:
    """The CPU quotas, in cores, of the process's cgroups and of those above them, which bind it too."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:  # cgroup v2
            mount, files = root / "sys/fs/cgroup", ["cpu.max"]
        elif "cpu" in controllers.split(","):  # cgroup v1
            mount, files = root / "sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        group = PurePosixPath(path.lstrip("/"))
        for folder in (group, *group.parents):
            words = [word for file in files for word in _read(mount / folder / file).split()]
            if len(words) == 2 and all(map(str.isdigit, words)):  # No quota reads "max", or -1.
                quota, period = map(int, words)
                yield math.ceil(quota / period)


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:  # Other systems have no cgroups, and a container sees only some of them.
        return ""
