"""How many processors this process may really use."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def threads_per_worker(workers: int) -> int:
    """torch would give each worker every processor of the host, even in a small container."""
    has_affinity = hasattr(os, "sched_getaffinity")
    processors = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    return max(1, min([processors, *_quotas()]) // workers)


def _quotas() -> Iterator[int]:
    """The limits of this process's control group and of those above it, in either version."""
    lines = MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else []
    groups = {Path(line.split(":", 2)[-1].lstrip("/")) for line in lines}
    for group in {Path(), *groups, *(parent for each in groups for parent in each.parents)}:
        old = CGROUPS / "cpu" / group
        for files in (
            [CGROUPS / group / "cpu.max"],
            [old / "cpu.cfs_quota_us", old / "cpu.cfs_period_us"],
        ):
            if all(os.access(each, os.R_OK) for each in files):
                quota, period = " ".join(each.read_text() for each in files).split()
                if quota.isdigit():  # No limit is "max" or -1.
                    yield math.ceil(int(quota) / int(period))
