"""What is mounted on this machine."""

from __future__ import annotations

import os
import re
from pathlib import Path


def mount_points_under(path: str | Path) -> list[str]:
    """The mount points at or below `path`, deepest first."""
    top = os.path.realpath(path).rstrip("/") + "/"
    return sorted({point for point, _ in mounts() if f"{point}/".startswith(top)}, reverse=True)


def mounts_inside(root: str) -> set[str]:
    """As paths from `root`. Deleting through one could empty a bucket."""
    return {os.path.relpath(point, os.path.realpath(root)) for point in mount_points_under(root)}


def mounts() -> list[tuple[str, str]]:
    """Each mount point, with its device."""
    mounts = []
    for line in Path("/proc/self/mountinfo").read_bytes().split(b"\n")[:-1]:
        fields = line.split(b" ")
        point = re.sub(rb"\\([0-7]{3})", lambda escape: bytes([int(escape[1], 8)]), fields[4])
        mounts.append((os.fsdecode(point), os.fsdecode(fields[fields.index(b"-", 6) + 2])))
    return mounts
