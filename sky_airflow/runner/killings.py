"""Saves whose writers were killed. The script may carry on and even succeed, as with `train | tee log`."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from pathlib import Path

from . import contents, files
from .interval import Interval
from .job import Job
from .patterns import split_local_glob
from .processes import GRACE_S
from .stillness import LOG_NAME
from .writers import Writer

#: A signal shows only while the process frees its memory, which takes about 10 ms for 100 MB.
_POLL_S = 0.004
_PF_EXITING = 4


class Witness:
    """Looks closely at the processes that are saving into periodically uploaded folders."""

    def __init__(self, job: Job) -> None:
        self._record = job.killings
        self._saving: dict[str, list[Writer]] = {}
        self._news = threading.Event()
        threading.Thread(target=self._keep_looking, daemon=True).start()

    def follow(self, writers: list[Writer], intervals: list[Interval]) -> None:
        roots = tuple(os.path.realpath(split_local_glob(each.path, None)[0]) for each in intervals)
        saving: dict[str, list[Writer]] = {}
        for writer in writers:
            if writer.path.startswith(roots) and not LOG_NAME.search(writer.path):
                saving.setdefault(writer.pid, []).append(writer)
        self._saving = saving
        self._news.set()

    def _keep_looking(self) -> None:
        while True:
            self._news.clear()
            saving = self._saving
            for pid, writers in list(saving.items()):
                is_open = any(writer.is_open() for writer in writers)
                if _is_being_killed(pid):
                    self._note(writers)
                elif is_open:
                    continue
                del saving[pid]
            self._news.wait(_POLL_S if saving else None)

    def _note(self, writers: list[Writer]) -> None:
        killed = {**_killed(self._record), **{writer.path: time.time() for writer in writers}}
        with contextlib.suppress(OSError):  # The disk may be full.
            files.save(self._record, {"killed": killed})


def torn_files(job: Job, interval: Interval) -> list[str]:
    """Those that are as a killed process left them, unless the job has since gone on to save others."""
    if not (killed := _killed(job.killings)):
        return []
    folder, entries = contents.files_at(interval.path, interval.patterns)
    watch = interval.watch()
    changed = {
        os.path.realpath(folder.path(name)): entry.changed_ns / 1e9
        for name, entry in entries.items()
        if watch.may_be_checkpoint(folder, name, entry)
    }
    latest = max(changed.values(), default=0)  # Fellow workers may write on for a moment.
    return sorted(
        path
        for path, when in killed.items()
        if path in changed and changed[path] <= when + contents.TICK_S and latest < when + GRACE_S
    )


def _killed(record: Path) -> dict[str, float]:
    return files.load(record).get("killed", {})


def _is_being_killed(pid: str) -> bool:
    with contextlib.suppress(OSError, IndexError):
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].split()
        return bool(int(fields[6]) & _PF_EXITING) and os.WIFSIGNALED(int(fields[49]))
    return False
