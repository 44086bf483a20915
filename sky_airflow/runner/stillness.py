"""Finding a moment at which a job is not in the middle of saving to a folder."""

from __future__ import annotations

import contextlib
import math
import os
import re
import time
from typing import Collection, Iterable, NamedTuple

from . import contents
from .manifest import file_digest, parents_of
from .patterns import Patterns
from .transfer_folder import Entries, Entry, Folder
from .writers import Inode, Writer, open_for_writing

#: A file that changed this recently is taken to be part of an unfinished save.
SETTLE_S = 1.0
#: No save is waited for longer than this.
LONGEST_SAVE_S = 600.0

LOG_NAME = re.compile(r"\.(log|out|err|csv|tsv|jsonl|wandb)$|tfevents")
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
        self._long_write_at = -math.inf

    @property
    def restless(self) -> set[str]:
        """Files that are rewritten all the time, so that there is no use in waiting for them to settle."""
        return {name for name, count in self._changes.items() if count >= _RESTLESS_AFTER_LOOKS}

    def still(self, waited_s: float, patience_s: float, doubtful: Collection[Inode] = ()) -> Moment | None:
        """Past `patience_s`, any moment will do at which nothing is open but logs and databases."""
        folder, entries = self._list()
        writers, recent = open_for_writing(), (time.time() - SETTLE_S) * 1e9
        opened = {name for name, entry in entries.items() if entry.inode in writers}
        busy = opened | {name for name, entry in entries.items() if entry.changed_ns > recent}
        self._changes = {n: self._changes.get(n, 0) + 1 for n in busy if entries[n] != self._previous.get(n)}
        self._logs = {name for name in busy if self._is_log(folder, name, entries[name], name in opened)}
        self.background = {
            name
            for name in opened
            if name in self.background
            or waited_s > (LONGEST_SAVE_S if self._is_save(name, entries[name], writers) else patience_s)
        }
        loose, blocked_before = self._logs | self.background, self.in_the_way
        self.in_the_way = sorted(opened - loose)
        # While long writes follow one another, the gaps between them are no sign of an endless stream.
        if set(blocked_before) & set(self.in_the_way):
            self._long_write_at = time.monotonic()
        is_late = (
            min(waited_s, time.monotonic() - self._long_write_at) > patience_s or waited_s > LONGEST_SAVE_S
        )
        loose |= self.restless - opened if is_late else set()
        unsettled = busy - self.restless - loose
        is_being_pruned = (
            entries.keys() != self._previous.keys() and _folders_changed(folder, entries) > recent
        )
        self._previous = entries
        is_doubtful = any(entries[name].inode in doubtful for name in entries.keys() - loose)
        if self.in_the_way or ((unsettled or is_being_pruned or is_doubtful) and not is_late):
            return None
        moment, self.is_churning = self._moment(folder, entries, loose), bool(unsettled)
        # One walk is no instant. Two that agree have one between them.
        return moment if busy <= loose or self.holds(moment) else None

    def _is_save(self, name: str, entry: Entry, writers: dict[Inode, Writer]) -> bool:
        """A new file that stays empty is where some program's errors would go."""
        return writers[entry.inode].is_saving and bool(entry.size or name in self.before)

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

    def may_be_checkpoint(self, folder: Folder, name: str, entry: Entry) -> bool:
        return bool(entry.size or name in self.before) and not self._may_be_log(folder, name)

    def _may_be_log(self, folder: Folder, name: str) -> bool:
        """Lines of text that carry on what was last taken. A checkpoint also grows, but has no lines."""
        if LOG_NAME.search(name):
            return True
        with contextlib.suppress(OSError), open(folder.path(name), "rb") as file:
            start = file.read(1 << 16)
            is_text = b"\0" not in start and (b"\n" in start or b"\r" in start)
            return is_text and (
                name not in self.before or _begins_with(folder.path(name), *self.before[name])
            )
        return False

    def _is_log(self, folder: Folder, name: str, entry: Entry, is_open: bool) -> bool:
        """By its name, or by having only grown since the last look."""
        path, earlier = folder.path(name), self._beginnings.pop(name, None)
        if LOG_NAME.search(name):
            return True
        with contextlib.suppress(OSError):
            if self._may_be_log(folder, name):
                self._beginnings[name] = entry.size, contents.short(file_digest(path, entry.size))
                is_live = earlier and (is_open or name in self._logs or entry.size > earlier[0])
                return bool(earlier and is_live and _begins_with(path, *earlier))
        return False


def _begins_with(path: str, size: int, digest: str) -> bool:
    return contents.short(file_digest(path, size)) == digest


def _without(entries: Entries, names: set[str]) -> Entries:
    return {name: entry for name, entry in entries.items() if name not in names}


def _folders_changed(folder: Folder, entries: Entries) -> int:
    """A rename or a deletion leaves its date only on a folder."""
    newest = 0
    for name in ("", *parents_of(entries)):
        with contextlib.suppress(OSError):
            newest = max(newest, os.stat(folder.path(name)).st_ctime_ns)
    return newest
