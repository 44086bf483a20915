"""The destination of a periodic upload: plain files for everyone, and records from which to restore them.

.sky-checkpoints/<upload>/snapshots/<id>.json   what one rank's folder held, from when until when
.sky-checkpoints/<upload>/files/<id>/<path>     contents that are not among the plain files yet
.sky-checkpoints/<upload>/index/<id>.json       what the plain files hold, and the cut that they show

A *cut* is a snapshot of each rank, all true at one moment. Plain files change only to show a complete cut,
so the newest one can always be restored. An id is a time and a rank, and no record is ever rewritten.
"""

from __future__ import annotations

import contextlib
import math
import time
from pathlib import Path
from typing import Any, Callable, Collection, Dict, Iterator, List

from . import files
from .transfer import End, send
from .transfer_bucket import BOOKKEEPING, Bucket, is_bookkeeping
from .transfer_folder import Entries, Entry, Folder
from .wire import Refusal

#: Has its `id`, `upload`, `rank` of `ranks`, `jobs`, `since`, `until`, `finished`, and `files`: for each
#: path, the size, the digest, the id under which it is staged, and whether a job wrote it on this rank.
Snapshot = Dict[str, Any]
Cut = List[Snapshot]


def new_id(rank: int) -> str:
    return f"{time.time_ns()}-{rank}"


class Shelf:
    def __init__(
        self, program: str, end: End, upload_id: str, cache: Path, say: Callable[[str], None]
    ) -> None:
        assert end.grant
        self.program, self.upload_id, self.say, self._end, self._cache = program, upload_id, say, end, cache
        self.bucket = Bucket(program, end.grant, end.path)
        self.objects: Entries = {}
        self._records: dict[str, dict[str, Any]] = {}

    def end(self, prefix: str = "") -> End:
        return End(f"{self.bucket.key}/{prefix}".lstrip("/"), self._end.grant)

    def prefix(self, section: str, upload_id: str | None = None) -> str:
        return f"{BOOKKEEPING}/{upload_id or self.upload_id}/{section}/"

    @property
    def plain(self) -> Entries:
        return {name: entry for name, entry in self.objects.items() if not is_bookkeeping(name)}

    def refresh(self, of_all_uploads: bool) -> None:
        self.objects = self.bucket.listing()
        start = f"{BOOKKEEPING}/" if of_all_uploads else f"{BOOKKEEPING}/{self.upload_id}/"
        names = [
            n for n in self.objects if n.startswith(start) and n.split("/")[2:3] in (["snapshots"], ["index"])
        ]
        self._cache.mkdir(exist_ok=True)
        cached = Folder(f"{self._cache}/").holdings(names, everything=True)
        lacking = {
            n: self.objects[n] for n in names if n not in cached or cached[n].size != self.objects[n].size
        }
        send(self.program, self.end(), End(f"{self._cache}/"), lacking, self.say)
        self._records = {name: self._records.get(name) or files.load(self._cache / name) for name in names}
        Folder(f"{self._cache}/").remove(cached.keys() - self.objects.keys())

    def put(self, section: str, record: dict[str, Any]) -> None:
        name = f"{self.prefix(section)}{record['id']}.json"
        outbox = self._cache.with_suffix(".outbox")
        for folder in (outbox, self._cache):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
        files.save(outbox / name, record)
        send(
            self.program,
            End(f"{outbox}/"),
            self.end(),
            {name: Entry((outbox / name).stat().st_size, 0)},
            self.say,
        )
        (outbox / name).rename(self._cache / name)

    def records(self, section: str) -> list[dict[str, Any]]:
        """Newest first."""
        found = (record for name, record in self._records.items() if name.split("/")[2] == section)
        return sorted(filter(None, found), key=lambda record: record["id"], reverse=True)

    def cuts(self, is_meant: Callable[[Snapshot], bool]) -> Iterator[Cut]:
        """Newest first. The nodes' clocks say what was true at one moment."""
        snapshots, found = list(filter(is_meant, self.records("snapshots"))), {}
        for pivot in snapshots:
            by_rank: dict[int, Snapshot] = {}
            for other in snapshots:
                same_jobs = (other["upload"], other["jobs"]) == (pivot["upload"], pivot["jobs"])
                if same_jobs and other["since"] <= pivot["since"] <= (other["until"] or math.inf):
                    by_rank.setdefault(other["rank"], other)
            if len(by_rank) == pivot["ranks"]:
                found[tuple(sorted(each["id"] for each in by_rank.values()))] = [
                    by_rank[n] for n in sorted(by_rank)
                ]
        return (found[ids] for ids in sorted(found, reverse=True))

    def indexed(self, exactly: bool = True) -> dict[str, list[Any]]:
        """The plain files that we made and that seem untouched: their size, date, digest and prefix."""
        found = {}
        for index in reversed(self.records("index")):
            for name, row in index["objects"].items():
                there = self.objects.get(name)
                if there and there.size == row[0] and (there.mtime == row[1] or not exactly):
                    found[name] = row
        return found

    def sources(self, cut: Cut, exactly: bool = True) -> dict[tuple[str, str], str]:
        """For a path and a digest, the prefix under which to find that file. Staged copies come first."""
        found = {(name[len(row[3]) :], row[2]): row[3] for name, row in self.indexed(exactly).items()}
        for snapshot in cut:
            for path, (_, content, staged_id, _) in snapshot["files"].items():
                if self.staged(staged_id, snapshot["upload"]) + path in self.objects:
                    found[path, content] = self.staged(staged_id, snapshot["upload"])
        return found

    def is_whole(self, cut: Cut, exactly: bool = True) -> bool:
        sources = self.sources(cut, exactly)
        return all((path, row[1]) in sources for snapshot in cut for path, row in snapshot["files"].items())

    def staged(self, staged_id: str, upload_id: str | None = None) -> str:
        return f"{self.prefix('files', upload_id)}{staged_id}/"

    def copy(self, moves: dict[tuple[str, str], Entries]) -> None:
        """By the two prefixes. The store does the copying."""
        for (source, destination), entries in moves.items():
            send(self.program, self.end(source), self.end(destination), entries, self.say)

    def tidy(self, names: Collection[str]) -> None:
        with contextlib.suppress(Refusal):  # A bucket may well allow no deleting.
            self.bucket.remove(names)
