"""Which files are being written, and which were when their writer went."""

from __future__ import annotations

import contextlib
import os
import stat
import time
from pathlib import Path
from typing import NamedTuple, Tuple

from . import files

#: A device and an inode.
Inode = Tuple[int, int]

#: A launcher such as torchrun takes a while to end after one of its workers has died.
LAUNCHER_EXIT_S = 45.0
_DOUBT_S = 5.0


class Writer(NamedTuple):
    pid: str
    #: It writes as in a save, once from front to back, and not as to a log or a database.
    is_saving: bool
    descriptor: str
    path: str

    def is_open(self) -> bool:
        with contextlib.suppress(OSError):
            return os.readlink(f"/proc/{self.pid}/fd/{self.descriptor}") == self.path
        return False


def open_for_writing() -> dict[Inode, Writer]:
    """Among the processes that we may look at. Of those that share a file, the first: the rest inherit it."""
    inodes: dict[Inode, Writer] = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            for descriptor in os.listdir(f"/proc/{pid}/fd"):
                with contextlib.suppress(OSError, IndexError):
                    if found := _written_through(pid, descriptor):
                        inodes.setdefault(*found)
    return inodes


def _written_through(pid: str, descriptor: str) -> tuple[Inode, Writer] | None:
    link = f"/proc/{pid}/fd/{descriptor}"
    if not (os.lstat(link).st_mode & stat.S_IWUSR and stat.S_ISREG((file := os.stat(link)).st_mode)):
        return None
    flags = int(Path(f"/proc/{pid}/fdinfo/{descriptor}").read_text().split("flags:")[1].split()[0], 8)
    is_saving = not flags & (os.O_RDWR | os.O_APPEND)
    return (file.st_dev, file.st_ino), Writer(pid, is_saving, descriptor, os.readlink(link))


class Saves:
    """Follows the saves under way. Once a job is dead, nothing else shows what it was in the middle of."""

    def __init__(self, record: Path) -> None:
        self._record = record
        self._pids: dict[Inode, str] = {}
        self._orphaned: dict[Inode, float] = {}

    def note(self, saving: dict[Inode, Writer]) -> None:
        now, before = time.time(), self._pids
        pids = {inode: writer.pid for inode, writer in saving.items()}
        if pids != before:
            left = {inode: now for inode, pid in before.items() if inode not in pids and not _is_alive(pid)}
            recent = {inode: when for inode, when in self._orphaned.items() if when > now - LAUNCHER_EXIT_S}
            self._orphaned, self._pids = {**recent, **left}, pids
            files.save(self._record, {"open": list(pids), "orphaned": list(self._orphaned.items())})

    def doubtful(self) -> set[Inode]:
        """The files that are open, or were until their writer ended a moment ago, perhaps by dying."""
        since = time.time() - _DOUBT_S
        return {*self._pids, *(inode for inode, when in self._orphaned.items() if when > since)}


def unfinished(record: Path, ended: float) -> tuple[set[Inode], set[Inode]]:
    """What a `Saves` last saw open, and what it saw orphaned shortly before the job `ended`."""
    seen = files.load(record)
    orphaned = (inode for inode, when in seen.get("orphaned", []) if when > ended - LAUNCHER_EXIT_S)
    return {(device, number) for device, number in seen.get("open", [])}, {
        (device, number) for device, number in orphaned
    }


def _is_alive(pid: str) -> bool:
    """A zombie has no descriptors."""
    with contextlib.suppress(OSError):
        return bool(os.listdir(f"/proc/{pid}/fd"))
    return False
