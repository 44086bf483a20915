"""A node's part in saving an output: `look` at it, copy it, and `finish` once every node has.

Between those steps, a draft holds the files that were seen. Only `finish` counts them as saved.
"""

from __future__ import annotations

import contextlib
import math
import os
import time
from pathlib import Path
from typing import Any

from . import activity, contents, files, manifest
from .jobs import in_workspace
from .leftovers import Leftovers, started_jobs, without_printed
from .node import NodeFolder
from .patterns import split_local_glob
from .transfer_folder import Entries, Entry, Folder


def look(node: NodeFolder, token: str, place: dict[str, Any], task: dict[str, Any] | None, read: bool) -> Any:
    """The source's `root` and `patterns`, and a `manifest` that has every digest only if it is to be `read`.

    `place` has a `path` and `patterns`, and may ask only for files that have changed `since` a time.
    """
    began = time.time()
    if task:
        note(node, {**task, **place, "began": began, "done": False})
    root, patterns = split_local_glob(node.resolve(place["path"]), place["patterns"])
    with activity.busy():
        folder, entries = contents.files_at(root, patterns)
        if place.get("since"):
            entries = {
                name: entry for name, entry in entries.items() if entry.changed_ns > place["since"] * 1e9
            }
        if read:
            described = _read(node, folder, entries, patterns, only_these=bool(place.get("since")))
        else:
            known = contents.known_digests(node, folder, entries)
            described = {name: ["file", 0, entry.size, 0, known.get(name)] for name, entry in entries.items()}
    seen = {"root": root, "patterns": patterns}
    files.save(_draft(node, token), {**seen, "entries": entries, "began": began})
    given = [name for name, is_own in contents.restored(node, folder, entries).items() if not is_own]
    given += _from_an_earlier_save(node, entries)
    leftovers = Leftovers(node, task, started_jobs(node)) if task else None
    # A job that failed may have left nothing but its log.
    work = without_printed(place, entries) if leftovers and leftovers.has_job_succeeded else entries
    return {
        **seen,
        "manifest": described,
        "given": given,
        "exists": os.path.exists(root),
        "left_by": leftovers and leftovers.writer(folder, work),
        "predates_jobs": leftovers and leftovers.predate_jobs(folder, work),
        "nearby": None if entries else _newest_near(root),
    }


def assign(node: NodeFolder, token: str, copies: list[dict[str, Any]]) -> None:
    """Tell the job what to copy to a bucket."""
    files.save(_draft(node, token), {**files.load(_draft(node, token)), "copies": copies})


def finish(node: NodeFolder, token: str, place: dict[str, Any], task: dict[str, Any] | None) -> None:
    """The files that still are as `look` saw them are now safe elsewhere."""
    draft = files.load(_draft(node, token))
    if not draft:  # The request is a repeat.
        return
    folder, entries = _seen(draft)
    rows = {
        folder.path(name): [entries[name].size, content, draft["began"], None]
        for name, content in contents.known_digests(node, folder, entries).items()
        if contents.is_unchanged(folder.path(name), contents.stamp(entries[name]))
    }
    contents.note_saved(node, rows)
    if task:
        note(node, {**task, **place, "began": draft["began"], "done": True})
    _draft(node, token).unlink()


def withdraw(node: NodeFolder, task: dict[str, Any]) -> None:
    note(node, {**task, "path": None, "began": time.time(), "done": True})


def note(node: NodeFolder, save: dict[str, Any]) -> None:
    """How far a sync has come: its key `sync`, which `item` of how many `items` it is, and its source."""
    name = manifest.digest(f"{save['sync']} {save['item']}".encode())
    files.save(node.section("saves") / f"{name}.json", save)


def every_save(node: NodeFolder) -> list[dict[str, Any]]:
    return list(filter(None, map(files.load, (node.path / "saves").glob("*.json"))))


def main() -> None:
    """A job that reads the files of a draft, and makes the copies that it has been assigned."""
    from .syncing import perform

    perform(lambda node, _, request: _copy(node, files.load(_draft(node, request["token"]))))


def _copy(node: NodeFolder, draft: dict[str, Any]) -> list[dict[str, int]]:
    from concurrent.futures import ThreadPoolExecutor

    from .log import say
    from .syncing import end, program
    from .transfer import End, transfer

    source, moves = End(draft["root"]), []
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(contents.digests, node, *_seen(draft))
        for copy in draft.get("copies", []):
            destination = end(node, copy.pop("destination"))
            moves.append(
                transfer(program(node), source, destination, patterns=draft["patterns"], say=say, **copy)
            )
        reading.result()
    return moves


def _newest_near(root: str) -> str | None:
    """What the closest folder that exists does hold, for someone who has misspelt a source."""
    with contextlib.suppress(OSError):
        folder = next(filter(Path.is_dir, [Path(root), *Path(root).parents]))
        newest = sorted(folder.glob("[!.]*"), key=lambda path: -path.lstat().st_ctime_ns)[:8]
        return f"The newest in {folder}: {', '.join(path.name for path in newest)}." if newest else None
    return None


def _from_an_earlier_save(node: NodeFolder, entries: Entries) -> list[str]:
    """The files in a rank's folder that were there before this run's jobs."""
    names = [name for name in entries if name.startswith("rank-")]
    jobs = [job for job in in_workspace(node) if job.spec.get("kind") == "run"] if names else []
    began = min((job.saved_state().get("started", math.inf) for job in jobs), default=0)
    return [name for name in names if entries[name].changed_ns < (began - contents.TICK_S) * 1e9]


def _read(node: NodeFolder, folder: Folder, entries: Entries, patterns: Any, only_these: bool) -> Any:
    contents.await_next_tick(entries)
    if only_these and entries:
        paths = {*entries, *manifest.parents_of(entries)}
        described = manifest.scan(folder.root, lambda path, _: path in paths)
    else:
        described = {} if only_these else manifest.scan_matching(folder.root, patterns)
    # A link inside the source travels as a link, and what is behind it under its own name.
    by_inode = {
        entries[name].inode: contents.short(entry[4])
        for name, entry in manifest.of_kind("file", described).items()
        if name in entries
    }
    found = {name: by_inode[entry.inode] for name, entry in entries.items() if entry.inode in by_inode}
    contents.remember(node, folder, entries, found)
    return described


def _seen(draft: dict[str, Any]) -> tuple[Folder, Entries]:
    rows = draft["entries"].items()
    return Folder(draft["root"]), {name: Entry(row[0], row[1], tuple(row[2]), row[3]) for name, row in rows}


def _draft(node: NodeFolder, token: str) -> Path:
    return node.section("saves") / f"{token}.draft"
