"""Taking a snapshot of a folder: staging what the bucket lacks, and then the record that makes it count."""

from __future__ import annotations

import os
import shutil
import time
from pathlib import Path
from typing import Any

from . import contents, files
from .interval import Interval
from .manifest import file_digest
from .shelf import Shelf, Snapshot, new_id
from .stillness import Moment, Watch
from .transfer import End, name_problem, send
from .transfer_calls import Hiccup
from .wire import Refusal

#: This much goes up from private copies, which the job cannot change. The rest is checked afterwards.
COPY_BYTES = 4 << 30


class Overtaken(Exception):
    """The job changed a file before it was safe."""


def take(interval: Interval, shelf: Shelf, watch: Watch, moment: Moment, facts: dict[str, Any]) -> Snapshot:
    """`facts` go into the record. With `until` None among them, the folder will not change any more."""
    scratch, is_last = interval.file("scratch"), "until" in facts
    files.remove_tree(scratch)
    try:
        moment = _with_valid_names(moment, shelf, is_last)
        found = _freeze(interval, moment, scratch, 0 if is_last else COPY_BYTES)
        until = time.time() if not is_last and watch.holds(moment) else moment.until
        shelf.refresh(interval.resume)
        snapshot = {"id": new_id(interval.rank), "upload": interval.id, "since": moment.since, "until": until}
        snapshot.update(
            facts, rank=interval.rank, ranks=interval.ranks, is_file=os.path.isfile(interval.path)
        )
        rows = snapshot["files"] = _stage(interval, shelf, moment, found, scratch, snapshot["id"])
    finally:
        files.remove_tree(scratch)
    shelf.put("snapshots", snapshot)
    published = shelf.sources([])
    saved = {
        moment.folder.path(name): [
            size,
            content,
            moment.until,
            None if (name, content) in published else snapshot["id"],
        ]
        for name, (size, content, _, _) in rows.items()
    }
    contents.note_saved(interval.node, saved)
    watch.before = {name: (size, content) for name, (size, content, _, _) in rows.items()}
    return snapshot


def frozen_copy(interval: Interval, moment: Moment, scratch: Path) -> tuple[str, str]:
    """For a source that is one file: a path at which it will not change if there is room, and its digest."""
    ((name, content),) = _freeze(interval, moment, scratch, shutil.disk_usage(scratch.parent).total).items()
    return str(scratch / name) if (scratch / name).exists() else moment.folder.path(name), content


def _with_valid_names(moment: Moment, shelf: Shelf, is_last: bool) -> Moment:
    odd = {name: problem for name in moment.entries if (problem := name_problem(name))}
    for name, problem in odd.items():
        if is_last:
            raise Refusal(
                f"Cannot copy to {shelf.bucket.label}: {name!r} {problem}. Rename it, or `exclude` it.",
                "input",
            )
        shelf.say(f"Skipping {name!r}, which {problem}.")
    entries = {name: entry for name, entry in moment.entries.items() if name not in odd}
    return moment._replace(entries=entries, loose=moment.loose | odd.keys())


def _freeze(interval: Interval, moment: Moment, scratch: Path, room: int) -> dict[str, str]:
    """Every file's digest. What is new is first copied aside, as far as there is room."""
    folder, entries, node = moment.folder, moment.entries, interval.node
    found, copied = contents.known_digests(node, folder, entries), []
    room = min(room, shutil.disk_usage(scratch.parent).free // 4)  # The job needs the disk more.
    contents.await_next_tick(entries)
    for name in sorted(entries, key=lambda name: entries[name].size):
        entry, copy = entries[name], scratch / name
        if name in moment.loose or (name not in found and entry.size < room):
            copy.parent.mkdir(parents=True, exist_ok=True)
            try:
                shutil.copyfile(folder.path(name), copy)
            except FileNotFoundError:
                raise Overtaken from None
            if name not in moment.loose and not contents.is_unchanged(
                folder.path(name), contents.stamp(entry)
            ):
                raise Overtaken
            os.utime(copy, (entry.mtime, entry.mtime))
            room -= entry.size
            copied.append(name)
    found.update((name, contents.short(file_digest(str(scratch / name)))) for name in copied)
    contents.remember(
        node, folder, entries, {name: found[name] for name in copied if name not in moment.loose}
    )
    unread = {name: entry for name, entry in entries.items() if name not in found}
    found.update(contents.digests(node, folder, unread))
    for name in unread.keys() - found.keys():
        if contents.is_unchanged(folder.path(name), contents.stamp(entries[name])):
            open(folder.path(name), "rb").close()  # Raises with the reason why it cannot be read.
        raise Overtaken
    return found


def _stage(
    interval: Interval, shelf: Shelf, moment: Moment, found: dict[str, str], scratch: Path, staged_id: str
) -> dict[str, list[Any]]:
    before, published, is_own = (
        interval.state().get("files", {}),
        shelf.sources([]),
        interval.ownership(moment),
    )
    rows, pending, in_place = {}, {}, []
    for name, entry in moment.entries.items():
        if is_own[name] is None:
            continue
        copy, old = scratch / name, before.get(name, [None] * 3)
        entry = entry._replace(size=copy.stat().st_size) if copy.exists() else entry
        is_staged = old[1] == found[name] and shelf.staged(old[2]) + name in shelf.objects
        rows[name] = [entry.size, found[name], old[2] if is_staged else staged_id, is_own[name]]
        if not (is_staged or (name, found[name]) in published):
            pending[name] = entry
            if not copy.exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.symlink_to(moment.folder.path(name))
                in_place.append(name)

    def overtaken() -> list[str]:
        return [
            n
            for n in in_place
            if not contents.is_unchanged(moment.folder.path(n), contents.stamp(pending[n]))
        ]

    try:
        send(shelf.program, End(f"{scratch}/"), shelf.end(shelf.staged(staged_id)), pending, shelf.say)
    except Hiccup:
        if not overtaken():
            raise
    spoilt = overtaken()
    # What did arrive whole need not be sent again, even if this snapshot comes to nothing.
    interval.update(files={name: row for name, row in rows.items() if name not in spoilt})
    if spoilt:
        raise Overtaken
    if pending:
        shelf.say(f"Uploaded {len(pending)} changed file(s) to {interval.address}.")
    return rows
