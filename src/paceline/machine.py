"""What this process may use of the machine, within the limits of its container."""

import math
import os
import platform
import resource
import sys
from collections.abc import Iterator
from pathlib import Path

import platformdirs
import psutil


def available_cores(root: Path = Path("/")) -> int:
    """Count the cores that the affinity mask and every CPU quota allow.

    `root` is the folder that holds `proc` and `sys`, here and below.
    """
    if sys.platform == "darwin":  # macOS has no affinity masks
        cores = os.cpu_count() or 1
    else:
        cores = len(psutil.Process().cpu_affinity())
    for group in _control_groups("cpu", root):
        version_1 = _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        match _words(group / "cpu.max") or version_1:
            case [quota, period] if quota.isdigit():  # no quota reads "max" or "-1"
                # Round down: one throttled thread would hold up the whole team.
                cores = min(cores, math.floor(int(quota) / int(period)))
    return max(cores, 1)


def available_memory(root: Path = Path("/")) -> int:
    """Count the bytes that can be taken without swapping or reaching a memory limit."""
    available = int(psutil.virtual_memory().available)
    for group in _control_groups("memory", root):
        version_1 = _words(group / "memory.limit_in_bytes", group / "memory.usage_in_bytes")
        match _words(group / "memory.max", group / "memory.current") or version_1:
            case [limit, used] if limit.isdigit():
                available = min(available, int(limit) - int(used) + _file_cache_bytes(group))
    return max(min([available, *_room_under_ulimits()]), 0)


def cpu_name(root: Path = Path("/")) -> str:
    """Return the processor's marketing name, or its architecture where it gives none."""
    for line in _text(root / "proc/cpuinfo").splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def cache_folder() -> Path:
    """Return where packed weights and compiled kernels are kept. It may not exist yet."""
    chosen = os.environ.get("PACELINE_CACHE")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("paceline")


def _room_under_ulimits() -> Iterator[int]:
    """`ulimit -v` and `-d`, which batch systems set, count memory that is only reserved too."""
    if sys.platform == "linux":  # macOS does not enforce them
        used = psutil.Process().memory_info()
        for kind, size in ((resource.RLIMIT_AS, used.vms), (resource.RLIMIT_DATA, used.data)):
            if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                yield limit - size


def _control_groups(controller: str, root: Path) -> Iterator[Path]:
    """Yield the folders of this process's cgroup and its ancestors, whose limits all bind."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        # Version 2 names no controllers, and mounts one tree for all of them.
        mount = root / "sys/fs/cgroup" / (controller if controllers else "")
        group = Path(path.lstrip("/"))
        yield from (mount / folder for folder in (group, *group.parents))


def _file_cache_bytes(group: Path) -> int:
    """A group's usage includes cached files, which the kernel gives up on demand."""
    words = _words(group / "memory.stat")
    stat = dict(zip(words[::2], words[1::2], strict=True))
    names = ("active_file", "inactive_file")
    return sum(int(stat.get(f"total_{name}", stat.get(name, 0))) for name in names)


def _words(*paths: Path) -> list[str]:
    return [word for path in paths for word in _text(path).split()]


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:  # which of these files exist depends on the system
        return ""
