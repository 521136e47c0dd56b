"""How much more memory this process can take. In a container that is less than the machine has."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import psutil

OWN_GROUPS, GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By the controller that names a hierarchy, in Linux's second version and its first: the file that
# has a group's limit, and the statistic of the memory that can't be dropped to make room.
LIMITS = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}


def free_bytes() -> int:
    return min([psutil.virtual_memory().available, *_room_in_control_groups()])


def _room_in_control_groups() -> Iterator[int]:
    for line in OWN_GROUPS.read_text().splitlines() if OWN_GROUPS.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller not in LIMITS:
            continue
        own, (limit, held) = Path(path.lstrip("/")), LIMITS[controller]
        for group in (GROUPS / controller / folder for folder in (own, *own.parents)):
            with contextlib.suppress(OSError, ValueError):  # it has no limit
                statistics = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                yield int((group / limit).read_text()) - int(statistics[held])
