"""What files hold, and which of those contents are safe elsewhere. No unchanged file is read twice."""

from __future__ import annotations

import contextlib
import math
import os
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from . import files
from .manifest import digest, file_digest
from .node import NodeFolder
from .patterns import Matcher, Patterns, split_local_glob
from .processes import GRACE_S
from .transfer_folder import Entries, Entry, Folder, entry_of

#: File times come from a coarser clock than ours.
TICK_S = 0.02


def files_at(path: str, patterns: Patterns | None) -> tuple[Folder, Entries]:
    """The files that a sync of this absolute path, which may be a glob, would take."""
    top, patterns = split_local_glob(path, patterns)
    parent, name = os.path.split(top)
    folder = Folder(os.path.join(os.path.realpath(parent), name))
    return folder, folder.offer(Matcher(patterns), skipped=lambda _: None) or {}


def has_files(path: str, patterns: Patterns | None) -> bool:
    try:
        return bool(files_at(path, patterns)[1])
    except PermissionError:  # A folder that we may not read, such as one that a container wrote.
        return True


def stamp(entry: Entry) -> list[Any]:
    """Changes whenever the file does. The device is left out, since a restart can renumber it."""
    return [entry.size, entry.mtime, entry.inode[1], entry.changed_ns]


def is_unchanged(path: str, before: list[Any]) -> bool:
    try:
        return stamp(entry_of(os.stat(path))) == before
    except OSError:
        return False


def changed_during(entry: Entry, job_state: dict[str, Any]) -> bool:
    """A job that is stopped has a moment's grace after its end."""
    grace_s = 0 if job_state["state"] == "succeeded" else GRACE_S
    return (
        job_state["started"] - TICK_S <= entry.changed_ns / 1e9 <= job_state.get("ended", math.inf) + grace_s
    )


def await_next_tick(entries: Entries) -> None:
    """File times advance in steps, and a second write within one step would leave the stamp as it was."""
    newest = max((entry.changed_ns for entry in entries.values()), default=1)
    step_s = TICK_S if newest % 10**9 else 1
    time.sleep(min(step_s, max(0, newest / 1e9 + step_s - time.time())))


def short(chunk_digests: str) -> str:
    return digest(chunk_digests.encode())


def known_digests(node: NodeFolder, folder: Folder, entries: Entries) -> dict[str, str]:
    return _recall(node, "digests", folder, entries)


def digests(node: NodeFolder, folder: Folder, entries: Entries) -> dict[str, str]:
    """Leaves out the files that have changed since `entries` were taken, or cannot be read."""
    known = known_digests(node, folder, entries)
    unread, threads = [name for name in entries if name not in known], min(os.cpu_count() or 1, 16)

    def read(first: int) -> dict[str, str]:
        found = {}
        for name in unread[first::threads]:
            with contextlib.suppress(OSError):
                content = short(file_digest(folder.path(name)))
                if is_unchanged(folder.path(name), stamp(entries[name])):
                    found[name] = content
        return found

    if unread:
        await_next_tick(entries)
        with ThreadPoolExecutor(threads) as pool:
            fresh = {
                name: content for part in pool.map(read, range(threads)) for name, content in part.items()
            }
        remember(node, folder, entries, fresh)
        known.update(fresh)
    return known


def remember(node: NodeFolder, folder: Folder, entries: Entries, found: dict[str, str]) -> None:
    with contextlib.suppress(OSError):  # On a full disk, they are read again next time.
        _add(node, "digests", {folder.path(name): [*stamp(entries[name]), found[name]] for name in found})


def restored(node: NodeFolder, folder: Folder, entries: Entries) -> dict[str, bool | None]:
    """The files that still are as a restore left them, and whose they are: see `Interval.ownership`."""
    return _recall(node, "restored", folder, entries)


def note_restored(node: NodeFolder, folder: Folder, entries: Entries, owners: dict[str, bool | None]) -> None:
    _add(node, "restored", {folder.path(name): [*stamp(entries[name]), owners[name]] for name in owners})


def saved(node: NodeFolder) -> dict[str, list[Any]]:
    """By path: the size and digest that were saved, when, and the snapshot that must be published first."""
    return files.load(node.path / "saved-files.json").get("files", {})


def note_saved(node: NodeFolder, rows: dict[str, list[Any]]) -> None:
    _add(node, "saved-files", rows)


def _recall(node: NodeFolder, table: str, folder: Folder, entries: Entries) -> dict[str, Any]:
    known = files.load(node.path / f"{table}.json").get("files", {}) if entries else {}
    rows = ((name, known.get(folder.path(name), [])) for name in (entries if known else ()))
    return {name: row[-1] for name, row in rows if row[:-1] == stamp(entries[name])}


def _add(node: NodeFolder, table: str, rows: dict[str, list[Any]]) -> None:
    if rows:
        with files.locked(node.path / f"{table}.lock"):
            path = node.path / f"{table}.json"
            files.save(path, {"files": {**files.load(path).get("files", {}), **rows}})
