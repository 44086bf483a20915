"""A job that puts periodically uploaded folders back as they were at their newest cut.

Every rank reads the same records, and so comes to the same cut. Each gets all the ranks' files, since a
checkpoint's shards are read across ranks, and its own version of those that differ.
"""

from __future__ import annotations

import datetime
import os
from typing import Any, Dict, NamedTuple

from . import contents, files
from .edits import Edits
from .interval import Interval, covering
from .job import Job, boot_id
from .log import say
from .manifest import parents_of
from .merging import merge, rank_folder
from .mount_table import mounts_inside
from .node import NodeFolder
from .patterns import Matcher, split_local_glob
from .shelf import Cut, Shelf
from .syncing import end, perform
from .transfer import End, patiently, transfer
from .transfer_folder import Entries, Folder, amount
from .uploads import shelf_of
from .wire import Refusal


class _File(NamedTuple):
    prefix: str
    size: int
    digest: str | None
    #: As `Interval.ownership` has it.
    is_own: bool | None
    #: No job wrote it. It came with the code, the setup or the inputs, whose present version stands.
    was_given: bool = False


_Plan = Dict[str, _File]


def main() -> None:
    perform(_restore_all)


def _restore_all(node: NodeFolder, job: Job, request: dict[str, Any]) -> None:
    """The request has the set of `nodes`, the next job's `work` and `attempt`, and the `damaged` uploads.

    With an `upload` instead, that one is only fetched ahead.
    """
    for interval in covering(node, job.spec["owner"]):
        with files.locked(interval.file("lock")):
            if "upload" in request:
                if interval.id == request["upload"]:
                    _restore(interval, request)
            elif interval.needs_restore(request["nodes"]) or (
                interval.id in request["damaged"] and not any(each.is_writing() for each in interval.jobs())
            ):
                _restore(interval, request)
                interval.update(restored_on=request["nodes"], boot=boot_id(), is_torn=False)


def _restore(interval: Interval, request: dict[str, Any]) -> None:
    shelf, interval.starting = shelf_of(interval), request.get("attempt")
    patiently(lambda: shelf.refresh(interval.resume), say)
    if "" in shelf.objects:
        return _restore_one_object(interval, shelf)
    cuts = list(shelf.cuts(lambda snapshot: snapshot["upload"] == interval.id))
    cut = next((cut for cut in cuts if shelf.is_whole(cut, exactly=False)), None)
    if not cut and any(index["upload"] == interval.id for index in shelf.records("index")):
        raise _changed(interval)
    finished = _finished(cut or [])
    if (
        finished.get(request.get("work", ""), request.get("attempt")) != request.get("attempt")
        and not interval.resume
    ):
        say(
            f"This job has succeeded before, so it starts afresh: nothing comes back from {interval.address}."
        )
        return None
    plan, is_exact = _planned(interval, shelf, cut or []), bool(cut)
    if not cut and (interval.resume or interval.armed.get("by_date")):
        cut = next((cut for cut in shelf.cuts(bool) if shelf.is_whole(cut, exactly=False)), None)
        plan = {**_planned(interval, shelf, cut or []), **_unrecorded(interval, shelf, bool(cut))}
    _roll_back(interval, plan if is_exact else None)
    if not plan:
        return say(f"There is nothing to restore from {interval.address}.")
    _fetch(
        interval, shelf, plan, is_file=any(snapshot["is_file"] for snapshot in cut or []), must_match=is_exact
    )
    interval.update(finished=finished, appeared=True)
    moment = cut and datetime.datetime.fromtimestamp(
        max(each["since"] for each in cut), datetime.timezone.utc
    )
    names = ", ".join(sorted({path.partition("/")[0] for path in plan})[-10:])
    say(
        f"Restored {interval.save['path']} from {interval.address}"
        + (f" as it was at {moment:%Y-%m-%d %H:%M:%S} UTC" if moment else "")
        + f": {len(plan)} file(s), {amount(sum(file.size for file in plan.values()))}, in {names}."
    )


def _finished(cut: Cut) -> dict[str, str]:
    """The attempts that had succeeded on every rank, by their work."""
    return dict(set.intersection(*(set(each["finished"].items()) for each in cut))) if cut else {}


def _planned(interval: Interval, shelf: Shelf, cut: Cut) -> _Plan:
    order = [each for each in cut if each["rank"] == interval.rank]
    order += [] if interval.apart else [each for each in cut if each["rank"] != interval.rank]
    shares = merge(
        {n: {path: row[1] for path, row in each["files"].items()} for n, each in enumerate(order)},
        yielding={
            n: [path for path, row in each["files"].items() if not row[3]] for n, each in enumerate(order)
        },
    )
    plan, sources = {}, shelf.sources(cut, exactly=False)
    for n, snapshot in enumerate(order):
        # The head answers for the files of ranks that this cluster does not have.
        heir = False if snapshot["rank"] >= interval.ranks and not interval.rank else None
        for path in shares[n][0]:
            size, content, _, is_own = snapshot["files"][path]
            plan[path] = _File(
                sources[path, content],
                size,
                content,
                is_own if snapshot["rank"] == interval.rank else heir,
                not is_own,
            )
    return plan


def _unrecorded(interval: Interval, shelf: Shelf, has_cut: bool) -> _Plan:
    """The plain files that no cut accounts for: those of other tools, and of release 0.1."""
    prefix = rank_folder(interval.rank) if interval.apart else ""
    wanted = Matcher(split_local_glob(interval.path, interval.patterns)[1])
    names = shelf.plain.keys() - (shelf.indexed(exactly=False).keys() if has_cut else set())
    if not interval.resume:
        times = patiently(shelf.bucket.server_times, say)
        names = {name for name in names if times.get(name, 0) > interval.armed["ours_after"]}
    paths = {name[len(prefix) :]: shelf.objects[name].size for name in names if name.startswith(prefix)}
    is_own = False if interval.apart or not interval.rank else None
    return {path: _File(prefix, size, None, is_own) for path, size in paths.items() if wanted(path)}


def _roll_back(interval: Interval, plan: _Plan | None) -> None:
    """Remove what the folder has beyond the plan. With no plan, only what the interrupted job wrote."""
    folder, entries = contents.files_at(interval.path, interval.patterns)
    extras = entries.keys() - _unsaved_successes(interval, folder, entries) - {""}
    mounted = mounts_inside(folder.root)
    extras = {name for name in extras if mounted.isdisjoint(parents_of([name]))}
    if plan is not None:
        edits = Edits(interval.node)
        return folder.remove(
            [name for name in extras - plan.keys() if not edits.is_prepared(folder.path(name))]
        )
    stopped = [job.state() for job in interval.jobs() if job.attempt == interval.starting]
    folder.remove([n for n in extras if any(contents.changed_during(entries[n], state) for state in stopped)])


def _unsaved_successes(interval: Interval, folder: Folder, entries: Entries) -> set[str]:
    """What another job, which succeeded, may have left here and nowhere else."""
    saved, now = contents.saved(interval.node), contents.known_digests(interval.node, folder, entries)
    successes = [
        job.state()
        for job in interval.jobs()
        if job.attempt != interval.starting and job.ending().get("state") == "succeeded"
    ]
    return {
        name
        for name, entry in entries.items()
        if any(contents.changed_during(entry, state) for state in successes)
        and saved.get(folder.path(name), [None, ""])[1] != now.get(name)
    }


def _fetch(interval: Interval, shelf: Shelf, plan: _Plan, is_file: bool, must_match: bool) -> None:
    top = split_local_glob(interval.path, None)[0]
    folder = Folder((os.path.dirname(top) if is_file else top) + "/")
    given = {path for path, file in plan.items() if file.was_given and os.path.lexists(folder.path(path))}
    standing = folder.holdings(given, everything=False)
    contents.note_restored(interval.node, folder, standing, dict.fromkeys(standing, False))
    plan = {path: file for path, file in plan.items() if path not in given}
    for path in filter(os.path.islink, map(folder.path, sorted(parents_of(plan)))):
        os.unlink(path)  # A bucket has no links, so `latest` comes back as the folder that it stood for.
    present = folder.holdings(plan, everything=False)
    spared = _unsaved_successes(interval, folder, present)
    alike = {path: entry for path, entry in present.items() if entry.size == plan[path].size}
    now = contents.digests(interval.node, folder, alike)
    by_prefix: dict[str, list[str]] = {}
    for path, file in plan.items():
        if path not in spared and (not file.digest or now.get(path) != file.digest):
            by_prefix.setdefault(file.prefix, []).append(path)
    for prefix, paths in by_prefix.items():
        transfer(shelf.program, shelf.end(prefix), End(folder.root + "/"), only=paths, say=say)
    present = folder.holdings(plan.keys() - spared, everything=False)
    now = contents.digests(interval.node, folder, present)
    if must_match and any(now.get(path) != plan[path].digest for path in plan.keys() - spared):
        folder.remove([path for paths in by_prefix.values() for path in paths])
        raise _changed(interval)
    contents.note_saved(
        interval.node, {folder.path(path): [present[path].size, now[path], 0, None] for path in now}
    )
    contents.note_restored(interval.node, folder, present, {path: plan[path].is_own for path in present})


def _restore_one_object(interval: Interval, shelf: Shelf) -> None:
    if interval.resume or patiently(shelf.bucket.server_times, say)[""] > interval.armed["ours_after"]:
        transfer(shelf.program, end(interval.node, interval.armed["bucket"]), End(interval.path), say=say)
        folder, entries = contents.files_at(interval.path, None)
        for name, content in contents.digests(interval.node, folder, entries).items():
            contents.note_saved(interval.node, {folder.path(name): [entries[name].size, content, 0, None]})
        contents.note_restored(
            interval.node, folder, entries, dict.fromkeys(entries, None if interval.rank else False)
        )
        say(f"Restored {interval.save['path']} from {interval.address}.")


def _changed(interval: Interval) -> Refusal:
    return Refusal(
        f"{interval.address} no longer holds a whole checkpoint of this run: something else has changed or "
        "deleted its files, such as another run that uploads there. "
        f"To start afresh, clear {interval.save['task']}.",
        "input",
    )
