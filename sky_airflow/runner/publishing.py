"""Making the plain files at a destination show the newest cut. It can be cut short at any point."""

from __future__ import annotations

from typing import Any

from . import saving
from .interval import Interval
from .merging import merge, rank_folder
from .patterns import Matcher, split_local_glob
from .shelf import Cut, Shelf, Snapshot, new_id
from .transfer_bucket import is_plain
from .transfer_calls import Hiccup
from .transfer_folder import Entries, Entry
from .wire import Refusal


def publish(interval: Interval, shelf: Shelf, own: Snapshot) -> bool:
    """The lowest rank that still runs does it, or else whichever ends last. Returns whether this one did."""
    shelf.refresh(interval.resume)

    def is_current(snapshot: Snapshot) -> bool:
        return (snapshot["upload"], snapshot["jobs"]) == (own["upload"], own["jobs"])

    newest = {each["rank"]: each for each in reversed(shelf.records("snapshots")) if is_current(each)}
    running = [rank for rank in range(interval.ranks) if rank not in newest or newest[rank]["until"]]
    if running[:1] not in ([], [interval.rank]):
        return False
    cut = next(filter(shelf.is_whole, shelf.cuts(is_current)), None)
    if not running and cut != [newest[rank] for rank in sorted(newest)]:
        ids = sorted(each["id"] for each in newest.values())
        if not any(index["cut"] == ids for index in shelf.records("index")):
            raise Refusal(f"Something else changed {interval.address} during the upload.")
        cut = [newest[rank] for rank in sorted(newest)]  # Another rank ended at the same time.
    elif cut:
        _show(interval, shelf, cut)
    if cut and any(snapshot["files"] for snapshot in cut):
        began = int(cut[interval.rank]["id"].partition("-")[0]) / 1e9
        published = [snapshot["id"] for snapshot in cut]
        saving.note(interval.node, {**interval.save, "began": began, "done": True, "published": published})
    return bool(cut)


def _show(interval: Interval, shelf: Shelf, cut: Cut) -> None:
    tree, indexed, sources = _tree(cut, interval.apart), shelf.indexed(), shelf.sources(cut)
    rescues: dict[tuple[str, str], Entries] = {}
    moves: dict[tuple[str, str], Entries] = {}
    for name, (prefix, (size, content, staged_id, _)) in tree.items():
        if name not in indexed or indexed[name][2] != content:
            path = name[len(prefix) :]
            source = sources[path, content]
            if source + path in indexed:  # It changes its place, and another file may take the old one.
                rescues.setdefault((source, shelf.staged(staged_id)), {})[path] = Entry(size, 0)
                source = shelf.staged(staged_id)
            moves.setdefault((source, prefix), {})[path] = Entry(size, 0)
    _rescue(interval, shelf, rescues)
    shelf.copy(moves)
    if interval.delete and tree:
        wanted = Matcher(split_local_glob(interval.path, interval.patterns)[1])
        unwanted = shelf.plain.keys() - tree.keys()
        shelf.bucket.remove(
            [n for n in unwanted if is_plain(n) and wanted(n[len(indexed.get(n, [""])[-1]) :])]
        )
    ids, older = sorted(snapshot["id"] for snapshot in cut), shelf.records("index")
    older = [index for index in older if index["upload"] == interval.id]
    if moves:
        shelf.objects = shelf.bucket.listing()
    objects = {
        name: row for index in reversed(older) for name, row in index["objects"].items() if name in indexed
    }
    for name, (prefix, (size, content, _, _)) in tree.items():
        if shelf.objects.get(name, Entry(-1, 0)).size != size:
            raise Refusal(f"Something else changed {interval.address} during the upload.")
        objects[name] = [size, shelf.objects[name].mtime, content, prefix]
    shelf.put("index", {"id": new_id(interval.rank), "upload": interval.id, "cut": ids, "objects": objects})
    shelf.tidy([*(f"{shelf.prefix('index')}{index['id']}.json" for index in older), *_superseded(shelf, cut)])


def _rescue(interval: Interval, shelf: Shelf, rescues: dict[tuple[str, str], Entries]) -> None:
    """Stage plain files again. A rank that ended at the same time may be replacing them already."""
    if rescues:
        stem, before = shelf.staged(new_id(interval.rank)), shelf.objects
        drafts = {ends: f"{stem}{number}/" for number, ends in enumerate(rescues)}
        shelf.copy({(ends[0], drafts[ends]): entries for ends, entries in rescues.items()})
        now = shelf.bucket.listing()
        try:
            if any(
                now.get(ends[0] + path) != before[ends[0] + path]
                for ends in rescues
                for path in rescues[ends]
            ):
                raise Hiccup(f"{interval.address} changed during the upload")
            shelf.copy({(drafts[ends], ends[1]): entries for ends, entries in rescues.items()})
        finally:
            shelf.tidy([name for name in now if name.startswith(stem)])


def _tree(cut: Cut, apart: bool) -> dict[str, tuple[str, list[Any]]]:
    """For each plain name, its prefix and its row in a snapshot."""
    rows = {snapshot["rank"]: snapshot["files"] for snapshot in cut}
    shares = merge(
        {rank: {path: row[1] for path, row in own.items()} for rank, own in rows.items()},
        apart,
        yielding={rank: [path for path, row in own.items() if not row[3]] for rank, own in rows.items()},
    )
    return {
        prefix + path: (prefix, rows[rank][path])
        for rank, share in shares.items()
        for prefix, paths in zip(("", rank_folder(rank)), share)
        for path in paths
    }


def _superseded(shelf: Shelf, cut: Cut) -> list[str]:
    """Older snapshots, and all that was staged up to this cut."""
    newest = {str(snapshot["rank"]): snapshot["id"] for snapshot in cut}
    found = []
    for name in shelf.objects:
        for section in ("snapshots", "files"):
            if name.startswith(shelf.prefix(section)):
                its_id = name[len(shelf.prefix(section)) :].partition("/")[0].replace(".json", "")
                limit = newest.get(its_id.partition("-")[2], "")
                found += [name] * (its_id < limit or (its_id == limit and section == "files"))
    return found
