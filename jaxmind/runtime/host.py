"""The cores and memory that this process may use, which in a container are not the machine's."""

import math
import os
import re
from contextlib import suppress
from pathlib import Path

_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_MEMINFO = Path("/proc/meminfo")


def usable_cores() -> int:
    has_affinity = hasattr(os, "sched_getaffinity")
    limits = [len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1]
    for group in _groups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # Without a limit, it reads "max" or -1.
                quota, period = (int(x) for name in names for x in _words(group / name))
                if quota > 0:
                    limits.append(math.ceil(quota / period))
    return min(limits)


def spare_bytes() -> int:
    """Cached files count as spare. 0 if the system does not say."""
    try:
        limits = [1024 * _field(_MEMINFO, "MemAvailable:")]
    except (OSError, ValueError):
        return 0
    for group in _groups("memory"):
        for limit, used in (("memory.max", "anon"), ("memory.limit_in_bytes", "total_rss")):
            with suppress(OSError, ValueError):
                limits.append(int((group / limit).read_text()))
                limits.append(limits[-1] - _field(group / "memory.stat", used))
    return max(0, min(limits))


def _groups(controller: str) -> list[Path]:
    """This process's control groups of either version, and all above them."""
    paths = ["/"]
    with suppress(OSError):
        paths += re.findall(rf"(?m)^\d+:(?:|.*\b{controller}\b.*):(/.*)$", _MEMBERSHIP.read_text())
    own = [Path(path.lstrip("/")) for path in paths]
    roots = _CGROUPS, _CGROUPS / controller
    return [root / each for root in roots for path in own for each in (path, *path.parents)]


def _field(path: Path, name: str) -> int:
    words = _words(path)
    return int(words[words.index(name) + 1])


def _words(path: Path) -> list[str]:
    return path.read_text().split()
