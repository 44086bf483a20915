"""What a node sends to buckets by itself: folders on a period, and everything when a job ends."""

from __future__ import annotations

import contextlib
import math
import os
import sys
import threading
import time
from typing import Any

from . import contents, files, killings, preemption, saving, snapshots, writers
from .interval import Interval, covering
from .job import Job, boot_id
from .leftovers import Leftovers, started_jobs
from .log import say
from .manifest import digest
from .mounts import every_mount
from .node import NodeFolder
from .processes import GRACE_S
from .publishing import publish
from .shelf import Shelf
from .stillness import SETTLE_S, Moment
from .syncing import end, program, report
from .transfer import End, newest, patiently, transfer
from .wire import Refusal

LOOK_EVERY_S = 0.5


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
    saves, witness = writers.Saves(job.path / "saves.json"), killings.Witness(job)
    while True:
        _await_next_look()
        intervals = covering(node, job.spec["owner"])
        under_way = {inode: each for inode, each in writers.open_for_writing().items() if each.is_saving}
        witness.follow(list(under_way.values()), intervals)
        with contextlib.suppress(OSError):  # The disk may be full.
            saves.note(under_way)
        for interval in intervals:
            if interval.rank < interval.ranks and interval.id not in uploaders:
                uploaders[interval.id] = _Uploader(interval, job, saves)
                threading.Thread(target=uploaders[interval.id].keep_going, args=[warned], daemon=True).start()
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
            if interval.rank < interval.ranks and _Uploader(interval, job).finish():
                outcome["published"].append(interval.address)
        except Refusal as problem:
            problems.append(problem)
        has_files = interval.rank < interval.ranks and contents.has_files(interval.path, interval.patterns)
        is_empty = not interval.state().get("appeared")
        if has_files:
            outcome["addresses"].append(interval.address)
            leftovers = Leftovers(node, interval.save, started_jobs(node))
            is_empty = leftovers.are_all_at(interval.path, interval.patterns)
        if is_empty:
            outcome["empty"].append(interval.save["task"])
            if not (interval.rank or repeats):
                say(f"No new file has appeared at {interval.save['path']}, for {interval.address}.")
    if problems:
        raise Refusal("\n".join(map(str, problems)), problems[0].kind)
    return outcome


class _Uploader:
    def __init__(self, interval: Interval, job: Job, saves: writers.Saves | None = None) -> None:
        self._interval, self._job, self._saves, self._watch = interval, job, saves, interval.watch()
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

    def finish(self) -> bool:
        """Returns whether this rank has published the folder."""
        for _ in range(3):
            if any(other.is_writing() for other in self._interval.jobs()):  # Its own end will be exact.
                return self._upload_when_still(self._patience_s)
            moment = self._watch.at_rest()
            if unfinished := self._cut_short(moment):
                say(
                    f"The job ended while it was saving {unfinished[0]}, "
                    f"so {self._interval.address} keeps the last whole state of the folder."
                )
                self._publish_earlier()
                return False
            try:
                return self._upload(moment, until=None)
            except snapshots.Overtaken:
                continue
        return self._upload_when_still(0)  # Something that the job left in the background is writing there.

    def _publish_earlier(self) -> None:
        """Other ranks may have completed a cut since this one last published."""
        interval = self._interval
        if interval.ranks > 1:
            own = {"upload": interval.id, **self._about_jobs()}
            with files.locked(interval.file("lock")):
                patiently(lambda: publish(interval, shelf_of(interval), own), say)

    def _upload_when_still(self, patience_s: float) -> bool:
        began, has_said = time.monotonic(), False
        while True:
            waited_s = time.monotonic() - began
            doubtful = self._saves.doubtful() if self._saves else ()
            if moment := self._watch.still(waited_s, patience_s, doubtful):
                if killings.torn_files(self._job, self._interval):
                    return False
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
        if interval.needs_restore(self._job.nodes):  # What is there now must not pass for the newest state.
            return False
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
        latest = {job.work: job for job in jobs if not job.spec.get("service")}
        unfinished = [job for job in latest.values() if job.ending().get("state") != "succeeded"]
        for work, job in latest.items():
            finished.pop(work, None)
            # Nothing tells its files from those of a job beside it, whose progress must not be given up.
            if not any(_are_side_by_side(job, other) for other in unfinished):
                finished[work] = job.attempt
        on_these_nodes = [job.attempt for job in jobs if job.nodes == jobs[-1].nodes]
        return {
            "jobs": digest(repr((sorted(on_these_nodes), jobs and jobs[-1].nodes)).encode()),
            "finished": finished,
        }

    def _cut_short(self, moment: Moment) -> list[str]:
        """The files that may be half of a save. If there are any, the next job gets the last whole state."""
        ending, state = self._job.ending(), self._interval.state()
        if ending.get("state") in (None, "succeeded"):
            return []
        was_open, orphaned = writers.unfinished(self._job.path / "saves.json", ending["ended"])
        was_killed = (ending.get("script_status") or 0) >= 128 and not state.get("is_churning")
        loose, taken = set(state.get("loose", [])), state.get("looked", 0) * 1e9
        doubtful = sorted(
            name
            for name, entry in moment.entries.items()
            if name not in loose
            and (
                entry.inode in was_open
                or (entry.inode in orphaned and entry.changed_ns > taken)
                or (was_killed and _is_interrupted(entry.changed_ns / 1e9, ending))
            )
            and self._watch.may_be_checkpoint(moment.folder, name, entry)
        ) or killings.torn_files(self._job, self._interval)
        if doubtful:
            self._interval.update(is_torn=True)
        return doubtful


def _are_side_by_side(job: Job, other: Job) -> bool:
    """Items of one mapped task, or jobs that ran at the same time."""
    if job.spec["owner"].get("task_id") == other.spec["owner"].get("task_id"):
        return True
    one, two = ({"ended": math.inf, **each.saved_state(), **each.ending()} for each in (job, other))
    return one["started"] < two["ended"] and two["started"] < one["ended"]


def _is_interrupted(changed: float, ending: dict[str, Any]) -> bool:
    """A file that changed just before SIGTERM or SIGKILL. In between, the job may have saved on purpose."""
    after_s = changed - ending["ended"]
    return -SETTLE_S < after_s <= 0 or after_s > GRACE_S - SETTLE_S


def _await_next_look() -> None:
    time.sleep(LOOK_EVERY_S - time.time() % LOOK_EVERY_S)
