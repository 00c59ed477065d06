"""The memory that this process may still allocate, which a container or a job can limit."""

from contextlib import suppress
from pathlib import Path

import psutil

CGROUP_LIST, CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By controller name ("" in cgroup v2, "memory" in v1): the limit's file name, and the key of the
# anonymous memory in `memory.stat`. The page cache is reclaimable, so it does not count as used.
CGROUP_FIELDS = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}


def get_available_bytes() -> int:
    """Return the minimum of the machine's available memory and that of each enclosing cgroup."""
    byte_counts = [psutil.virtual_memory().available]
    for line in CGROUP_LIST.read_text().splitlines() if CGROUP_LIST.exists() else ():
        _, controller, group = line.split(":", 2)
        if controller not in CGROUP_FIELDS:
            continue
        (limit_name, usage_key), path = CGROUP_FIELDS[controller], Path(group.lstrip("/"))
        for ancestor in (path, *path.parents):
            directory = CGROUP_ROOT / controller / ancestor
            with suppress(OSError, ValueError):  # the limit is absent, or is "max"
                limit = int((directory / limit_name).read_text())
                byte_counts.append(limit)
                stat_tokens = (directory / "memory.stat").read_text().split()
                byte_counts.append(limit - int(stat_tokens[stat_tokens.index(usage_key) + 1]))
    return max(0, int(min(byte_counts)))
