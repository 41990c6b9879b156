"""The number of CPU cores that a process may use."""

import contextlib
import functools
import math
import os
from pathlib import Path

_CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


def count_usable_cores(process_count: int = 1) -> int:
    """Return DATAPIPE_NUM_THREADS, or else the available cores divided by `process_count`.

    The CPU affinity limits both. The cgroup quota limits only the default.
    """
    has_affinity = hasattr(os, "sched_getaffinity")
    core_count = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    setting = os.environ.get("DATAPIPE_NUM_THREADS", "").strip()
    if not setting:
        return min(core_count, read_cpu_quota() or core_count) // process_count or 1
    if not setting.isdecimal() or int(setting) < 1:
        raise ValueError(f"DATAPIPE_NUM_THREADS must be a positive integer, got {setting!r}")
    return min(core_count, int(setting))


@functools.cache
def read_cpu_quota() -> int | None:
    """Return the smallest CPU quota of this cgroup and its ancestors, rounded up to cores."""
    try:
        memberships = os.fsdecode(_CGROUP_MEMBERSHIP_FILE.read_bytes()).splitlines()
    except OSError:
        return None
    quotas = []
    for _, controllers, group in (line.split(":", 2) for line in memberships):
        if controllers and "cpu" not in controllers.split(","):
            continue
        # Version 1 mounts a hierarchy for each controller. Version 2 lists no controller.
        mount = _CGROUP_ROOT / "cpu" if controllers else _CGROUP_ROOT
        filenames = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        group_path = Path(group.lstrip("/"))
        for directory in group_path, *group_path.parents:
            with contextlib.suppress(OSError, ValueError):  # Unlimited is "max" or -1.
                text = " ".join((mount / directory / name).read_text() for name in filenames)
                quota, period = map(int, text.split())
                if quota > 0:
                    quotas.append(math.ceil(quota / period))
    return min(quotas, default=None)
