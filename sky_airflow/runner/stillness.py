"""Finding a moment at which a job is not in the middle of saving to a folder."""

from __future__ import annotations

import contextlib
import os
import re
import stat
import time
from typing import Iterable, NamedTuple

from . import contents
from .manifest import file_digest, parents_of
from .patterns import Patterns
from .transfer_folder import Entries, Entry, Folder

#: A file that changed this recently is taken to be part of an unfinished save.
SETTLE_S = 1.0
#: No save is waited for longer than this.
LONGEST_SAVE_S = 600.0

_LOG_NAME = re.compile(r"\.(log|out|err|csv|tsv|jsonl|wandb)$|tfevents")
_RESTLESS_AFTER_LOOKS = 4


class Moment(NamedTuple):
    folder: Folder
    entries: Entries
    #: Files that never hold still, such as logs. They are taken as they are, and the rest as they were.
    loose: set[str]
    #: The rest has been like this from one time until the other.
    since: float
    until: float


class Watch:
    """Looks at one folder again and again."""

    def __init__(self, path: str, patterns: Patterns | None, background: Iterable[str] = ()) -> None:
        self._path, self._patterns = path, patterns
        #: Files that stay open, and are no longer waited for.
        self.background = set(background)
        #: Whether the last moment had to be taken while files kept changing.
        self.is_churning = False
        self._logs: set[str] = set()
        #: The size and digest that each file had when it was last taken.
        self.before: dict[str, tuple[int, str]] = {}
        self.in_the_way: list[str] = []
        self._previous: Entries = {}
        self._changes: dict[str, int] = {}
        self._beginnings: dict[str, tuple[int, str]] = {}
        self._steady: Entries | None = None
        self._steady_since = 0.0

    @property
    def restless(self) -> set[str]:
        """Files that are rewritten all the time, so that there is no use in waiting for them to settle."""
        return {name for name, count in self._changes.items() if count >= _RESTLESS_AFTER_LOOKS}

    def still(self, waited_s: float, patience_s: float) -> Moment | None:
        """Past `patience_s`, any moment will do at which nothing is open but logs and databases."""
        folder, entries = self._list()
        writers, recent = open_for_writing(), (time.time() - SETTLE_S) * 1e9
        opened = {name: writers[entry.inode] for name, entry in entries.items() if entry.inode in writers}
        busy = {name for name, entry in entries.items() if name in opened or entry.changed_ns > recent}
        self._changes = {n: self._changes.get(n, 0) + 1 for n in busy if entries[n] != self._previous.get(n)}
        is_late = waited_s > patience_s
        self._logs = {name for name in busy if self._is_log(folder, name, entries[name], name in opened)}
        self.background = {
            name
            for name, is_saving in opened.items()
            if name in self.background or (is_late and not is_saving) or waited_s > LONGEST_SAVE_S
        }
        loose = self._logs | self.background | (self.restless - opened.keys() if is_late else set())
        is_being_pruned = (
            entries.keys() != self._previous.keys() and _folders_changed(folder, entries) > recent
        )
        unsettled = busy - self.restless - loose
        self._previous, self.in_the_way = entries, sorted(opened.keys() - loose)
        if self.in_the_way or ((unsettled or is_being_pruned) and not is_late):
            return None
        moment, self.is_churning = self._moment(folder, entries, loose), bool(unsettled)
        # One walk is no instant. Two that agree have one between them.
        return moment if busy <= loose or self.holds(moment) else None

    def at_rest(self) -> Moment:
        """For when the job has ended."""
        folder, entries = self._list()
        writers = open_for_writing()  # A service, or what the job left in the background.
        return self._moment(folder, entries, {name for name in entries if entries[name].inode in writers})

    def holds(self, moment: Moment) -> bool:
        return _without(self._list()[1], moment.loose) == _without(moment.entries, moment.loose)

    def _list(self) -> tuple[Folder, Entries]:
        folder, entries = contents.files_at(self._path, self._patterns)
        if "" in entries:
            return Folder(os.path.dirname(folder.root)), {os.path.basename(folder.root): entries[""]}
        return folder, entries

    def _moment(self, folder: Folder, entries: Entries, loose: set[str]) -> Moment:
        steady, now = _without(entries, loose), time.time()
        if steady != self._steady:
            newest = max([_folders_changed(folder, steady), *(entry.changed_ns for entry in steady.values())])
            self._steady, self._steady_since = steady, min(now, newest / 1e9)
        return Moment(folder, entries, set(loose), self._steady_since, now)

    def _is_log(self, folder: Folder, name: str, entry: Entry, is_open: bool) -> bool:
        """Text that only grows. A checkpoint that is written slowly also only grows, but holds no lines."""
        path, earlier = folder.path(name), self._beginnings.pop(name, None)
        if is_named_like_a_log(name):
            return True
        with contextlib.suppress(OSError), open(path, "rb") as file:
            start = file.read(1 << 16)
            if b"\0" not in start and (b"\n" in start or b"\r" in start):
                self._beginnings[name] = entry.size, contents.short(file_digest(path, entry.size))
                versions = [earlier, self.before.get(name, earlier)]
                grew = earlier and (is_open or name in self._logs or entry.size > earlier[0])
                return bool(grew) and all(
                    old and contents.short(file_digest(path, old[0])) == old[1] for old in versions
                )
        return False


def is_named_like_a_log(name: str) -> bool:
    return bool(_LOG_NAME.search(name))


def open_for_writing() -> dict[tuple[int, int], bool]:
    """The inodes that visible processes may write, and whether they do as in a save: front to back, once."""
    inodes = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            for descriptor in os.listdir(f"/proc/{pid}/fd"):
                link = f"/proc/{pid}/fd/{descriptor}"
                with contextlib.suppress(OSError, IndexError):
                    if os.lstat(link).st_mode & stat.S_IWUSR and stat.S_ISREG(
                        (file := os.stat(link)).st_mode
                    ):
                        with open(f"/proc/{pid}/fdinfo/{descriptor}") as info:
                            flags = int(info.read().split("flags:")[1].split()[0], 8)
                        inodes[file.st_dev, file.st_ino] = not flags & (os.O_RDWR | os.O_APPEND)
    return inodes


def _without(entries: Entries, names: set[str]) -> Entries:
    return {name: entry for name, entry in entries.items() if name not in names}


def _folders_changed(folder: Folder, entries: Entries) -> int:
    """A rename or a deletion leaves its date only on a folder."""
    newest = 0
    for name in ("", *parents_of(entries)):
        with contextlib.suppress(OSError):
            newest = max(newest, os.stat(folder.path(name)).st_ctime_ns)
    return newest
