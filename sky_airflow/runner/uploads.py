"""What a node sends to buckets by itself: folders on a period, and everything when a job ends."""

from __future__ import annotations

import math
import os
import sys
import threading
import time
from typing import Any

from . import contents, files, preemption, saving, snapshots
from .interval import Interval, covering
from .job import Job, boot_id
from .log import say
from .manifest import digest
from .mounts import every_mount
from .node import NodeFolder
from .processes import GRACE_S
from .publishing import publish
from .shelf import Shelf
from .stillness import SETTLE_S, Moment, Watch, is_named_like_a_log, open_for_writing
from .syncing import end, program, report
from .transfer import End, newest, patiently, transfer
from .wire import Refusal

LOOK_EVERY_S = 0.5
_STOPPED_FROM_OUTSIDE = ("cancelled", "timed_out", "lost")


def newest_object(node: NodeFolder, place: dict[str, Any]) -> float:
    return newest(program(node), end(node, place))


def shelf_of(interval: Interval) -> Shelf:
    node = interval.node
    return Shelf(program(node), end(node, interval.armed["bucket"]), interval.id, interval.file("cache"), say)


def main() -> None:
    """Arguments: the node, a job, and `periodic` or `last`. With neither, it repeats another job's last."""
    node = NodeFolder(sys.argv[2])
    job = Job(node.section("jobs") / sys.argv[3])
    if sys.argv[4:] == ["periodic"]:
        _keep_uploading(node, job)
    else:
        repeats = not sys.argv[4:]
        report(
            job.path / ("result.json" if repeats else "upload.json"), lambda: _upload_last(node, job, repeats)
        )


def _keep_uploading(node: NodeFolder, job: Job) -> None:
    spot, uploaders, warned = node.record.get("spot"), {}, threading.Event()
    was_open: list[Any] = []
    while True:
        _await_next_look()
        for interval in covering(node, job.spec["owner"]):
            if interval.rank < interval.ranks and interval.id not in uploaders:
                uploaders[interval.id] = _Uploader(interval)
                threading.Thread(target=uploaders[interval.id].keep_going, args=[warned], daemon=True).start()
        # Once the job has been killed, nothing else shows what it was in the middle of.
        if was_open != (now_open := sorted(inode for inode, saves in open_for_writing().items() if saves)):
            files.save(job.path / "open.json", {"inodes": (was_open := now_open)})
        if spot and not warned.is_set() and preemption.is_announced(spot):
            say("This machine is about to be preempted. Uploading now, and until it goes.")
            warned.set()


def _upload_last(node: NodeFolder, job: Job, repeats: bool) -> dict[str, Any]:
    problems: list[Refusal] = []
    outcome: dict[str, list[str]] = {"addresses": [], "empty": [], "published": []}
    for mount in every_mount(node):
        try:
            mount.flush(say)
        except Refusal as problem:
            problems.append(problem)
    for interval in covering(node, job.spec["owner"]) if repeats or job.spec["kind"] == "run" else []:
        try:
            if interval.rank < interval.ranks and _Uploader(interval).finish(None if repeats else job):
                outcome["published"].append(interval.address)
        except Refusal as problem:
            problems.append(problem)
        if interval.rank < interval.ranks and contents.has_files(interval.path, interval.patterns):
            outcome["addresses"].append(interval.address)
        elif not interval.state().get("appeared"):
            outcome["empty"].append(interval.save["task"])
    if problems:
        raise Refusal("\n".join(map(str, problems)), problems[0].kind)
    return outcome


class _Uploader:
    def __init__(self, interval: Interval) -> None:
        self._interval = interval
        self._watch = Watch(interval.path, interval.patterns, interval.state().get("background", []))
        self._patience_s = min(max(interval.armed["interval_s"], 10), 60)
        self._taken: Any = None

    def keep_going(self, warned: threading.Event) -> None:
        """Every rank looks at the same times by the clock, so that their snapshots can make a cut."""
        period_s = self._interval.armed["interval_s"]
        while True:
            warned.wait(math.ceil(time.time() / period_s) * period_s - time.time())
            try:
                self._upload_when_still(4 * SETTLE_S if warned.is_set() else self._patience_s)
            except (Refusal, OSError) as error:
                say(f"The upload to {self._interval.address} failed, and will be tried again: {error}")
            if warned.is_set():
                _await_next_look()

    def finish(self, job: Job | None) -> bool:
        """Returns whether this rank has published the folder."""
        for _ in range(3):
            if any(other.is_writing() for other in self._interval.jobs()):  # Its own end will be exact.
                return self._upload_when_still(self._patience_s)
            moment = self._watch.at_rest()
            if job and (unfinished := self._cut_short(job, moment)):
                say(
                    f"The job was stopped while it was saving {unfinished[0]}, "
                    f"so {self._interval.address} keeps the last whole state of the folder."
                )
                return False
            try:
                return self._upload(moment, until=None)
            except snapshots.Overtaken:
                continue
        return self._upload_when_still(0)  # Something that the job left in the background is writing there.

    def _upload_when_still(self, patience_s: float) -> bool:
        began, has_said = time.monotonic(), False
        while True:
            waited_s = time.monotonic() - began
            if moment := self._watch.still(waited_s, patience_s):
                try:
                    return self._upload(moment)
                except snapshots.Overtaken:
                    pass
            elif waited_s > 2 * self._patience_s and self._watch.in_the_way and not has_said:
                say(f"Uploading to {self._interval.address} waits for {self._watch.in_the_way[0]} to close.")
                has_said = True
            _await_next_look()

    def _upload(self, moment: Moment, **facts: Any) -> bool:
        interval = self._interval
        is_unchanged = moment.entries == self._taken and not facts
        if interval.ranks == 1 and (is_unchanged or not (moment.entries or interval.state().get("appeared"))):
            return True
        with files.locked(interval.file("lock")):
            # Another job's upload may have come between.
            if moment.until < interval.state().get("looked", 0) <= time.time():
                raise snapshots.Overtaken
            interval.update(
                boot=boot_id(),
                looked=moment.until,
                loose=sorted(moment.loose | self._watch.restless),
                background=sorted(self._watch.background),
                is_churning=self._watch.is_churning,
                **({"appeared": True} if moment.entries else {}),
            )
            published = self._send(moment, facts)
        self._taken = moment.entries
        return published

    def _send(self, moment: Moment, facts: dict[str, Any]) -> bool:
        interval, shelf = self._interval, shelf_of(self._interval)
        if os.path.isfile(interval.path) and not (shelf.bucket.is_folder or interval.apart):
            is_given = list(interval.ownership(moment).values()) != [True]
            return not (interval.rank and is_given) and self._send_as_one_object(shelf, moment)
        if interval.rank and not moment.entries and "" in patiently(shelf.bucket.listing, say):
            return False
        facts = {**self._about_jobs(), **facts}
        snapshot = patiently(lambda: snapshots.take(interval, shelf, self._watch, moment, facts), say)
        return patiently(lambda: publish(interval, shelf, snapshot), say)

    def _send_as_one_object(self, shelf: Shelf, moment: Moment) -> bool:
        """An object changes all at once, and nothing can be kept beside it."""
        interval, scratch = self._interval, self._interval.file("scratch")
        if interval.rank:
            raise Refusal(
                f"Several ranks have {interval.save['path']}, and {interval.address} is one object. "
                "End the destination with /, or pass all_nodes=False.",
                "input",
            )
        if interval.ranks > 1:
            shelf.tidy(
                [name for name in shelf.bucket.listing() if name.startswith(shelf.prefix("snapshots"))]
            )
        try:
            path, content = snapshots.frozen_copy(interval, moment, scratch)
            size = os.path.getsize(path)
            transfer(shelf.program, End(path), end(interval.node, interval.armed["bucket"]), say=say)
        finally:
            files.remove_tree(scratch)
        (name,) = moment.entries
        contents.note_saved(interval.node, {moment.folder.path(name): [size, content, moment.until, None]})
        saving.note(interval.node, {**interval.save, "began": moment.until, "done": True})
        return True

    def _about_jobs(self) -> dict[str, Any]:
        """`jobs` is the same on all ranks while the same jobs have started on them."""
        jobs, finished = self._interval.jobs(), self._interval.state().get("finished", {})
        for job in jobs:
            finished.pop(job.work, None)
            if job.ending().get("state") == "succeeded":
                finished[job.work] = job.attempt
        on_these_nodes = [job.attempt for job in jobs if job.nodes == jobs[-1].nodes]
        return {
            "jobs": digest(repr((sorted(on_these_nodes), jobs and jobs[-1].nodes)).encode()),
            "finished": finished,
        }

    def _cut_short(self, job: Job, moment: Moment) -> list[str]:
        """The files that may be half of a save. If one surely is, the next job gets the last whole state."""
        ending, state = job.ending(), self._interval.state()
        loose = set(state.get("loose", []))
        saves = {n: each for n, each in moment.entries.items() if not (n in loose or is_named_like_a_log(n))}
        if ending["state"] in _STOPPED_FROM_OUTSIDE:
            was_open = files.load(job.path / "open.json").get("inodes", [])
            if torn := sorted(name for name, entry in saves.items() if list(entry.inode) in was_open):
                self._interval.update(restored_on=None)
                return torn
        if (ending.get("script_status") or 0) < 128 or state.get("is_churning"):
            return []
        return sorted(
            name for name, entry in saves.items() if _is_interrupted(entry.changed_ns / 1e9, ending)
        )


def _is_interrupted(changed: float, ending: dict[str, Any]) -> bool:
    """A file that changed just before SIGTERM or SIGKILL. In between, the job may have saved on purpose."""
    after_s = changed - ending["ended"]
    return -SETTLE_S < after_s <= 0 or after_s > GRACE_S - SETTLE_S


def _await_next_look() -> None:
    time.sleep(LOOK_EVERY_S - time.time() % LOOK_EVERY_S)
