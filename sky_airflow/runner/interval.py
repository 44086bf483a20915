"""One periodic upload as a node knows it: what the worker armed, and how far it has come here."""

from __future__ import annotations

import math
import re
import time
from pathlib import Path
from typing import Any

from . import contents, files, saving
from .job import Job, boot_id, run_of
from .jobs import in_workspace
from .node import NodeFolder
from .stillness import Moment, Watch

#: In place of the mark of a set of nodes: the folder needs no restore on whichever they are.
ANY_NODES = "any"


class Interval:
    def __init__(self, node: NodeFolder, path: Path) -> None:
        self.node, self._path = node, path
        armed = self.armed = files.load(path)
        if "id" not in armed:
            armed = self.armed = _from_first_release(node, path.stem, armed)
        self.id, self.address, self.owner = armed["id"], armed["address"], armed["owner"]
        self.rank, self.ranks, self.apart = armed["rank"], armed["ranks"], armed["apart"]
        self.delete, self.resume = armed["delete"], armed["resume"]
        #: During a restore, the attempt that is about to start.
        self.starting: str | None = None
        #: What `saving.note` is told about it.
        self.save = armed["save"]
        self.path, self.patterns = node.resolve(self.save["path"]), self.save["patterns"]

    def file(self, suffix: str) -> Path:
        return self._path.with_suffix("." + suffix)

    def state(self) -> dict[str, Any]:
        return files.load(self.file("state"))

    def update(self, **changes: Any) -> None:
        files.save(self.file("state"), {**self.state(), **changes})

    def watch(self) -> Watch:
        """One that knows what the uploads so far have seen."""
        state = self.state()
        watch = Watch(self.path, self.patterns, state.get("background", []))
        watch.before = {name: (row[0], row[1]) for name, row in state.get("files", {}).items()}
        return watch

    def covers(self, owner: dict[str, Any]) -> bool:
        indexes = {self.owner.get("map_index", -1), owner.get("map_index", -1)} - {-1}
        return len(indexes) < 2 and run_of(self.owner) == run_of(owner)

    def jobs(self) -> list[Job]:
        """The users' jobs that it is for and that have started, oldest first."""
        own = (job for job in in_workspace(self.node) if job.spec.get("kind") == "run")
        started = (
            job for job in own if self.covers(job.spec.get("owner") or {}) and "started" in job.saved_state()
        )
        return sorted(started, key=lambda job: job.spec["submitted"])

    def needs_restore(self, nodes: str) -> bool:
        """Once on each set of nodes, and again after damage."""
        return self._restored_on not in (nodes, ANY_NODES) or self.is_damaged

    @property
    def is_damaged(self) -> bool:
        """A job may have left a file half written, or a restart has emptied the folder."""
        state, endings = self.state(), [job.state() for job in self.jobs()]
        last = max(endings, key=lambda ending: ending.get("ended", math.inf), default={})
        if last.get("state") == "lost":  # Nobody saw what it was in the middle of.
            return True
        was_restarted = state.get("boot") != boot_id() and state.get("files")
        return bool(
            state.get("is_torn") or (was_restarted and not contents.has_files(self.path, self.patterns))
        )

    @property
    def _restored_on(self) -> str | None:
        return self.state().get("restored_on", self.armed.get("restored_on"))

    def ownership(self, moment: Moment) -> dict[str, bool | None]:
        """True for a file that a job wrote on this rank, None for another rank's, False for any other."""
        restored = contents.restored(self.node, moment.folder, moment.entries)
        began = min((job.saved_state()["started"] for job in self.jobs()), default=math.inf)
        return {
            name: restored.get(name, entry.changed_ns >= (began - contents.TICK_S) * 1e9)
            for name, entry in moment.entries.items()
        }


def covering(node: NodeFolder, owner: dict[str, Any] | None) -> list[Interval]:
    found = (Interval(node, path) for path in sorted((node.workspace_path / "uploads").glob("*.json")))
    return [interval for interval in found if interval.covers(owner or {})]


def arm(node: NodeFolder, work: str, upload: dict[str, Any], restored_on: str | None) -> None:
    path = node.section("uploads") / f"{work}.json"
    files.save(path, upload)
    interval = Interval(node, path)
    if restored_on:
        interval.update(restored_on=restored_on, is_torn=False)
    # Every rank must know the source, though only one publishes it.
    if not any(interval.save.items() <= save.items() for save in saving.every_save(node)):
        saving.note(node, {**interval.save, "began": time.time(), "done": False})


def armed(node: NodeFolder, work: str) -> dict[str, Any] | None:
    path = node.section("uploads") / f"{work}.json"
    return Interval(node, path).armed if path.exists() else None


def unrestored(node: NodeFolder, owner: dict[str, Any], nodes_mark: str) -> dict[str, bool]:
    """The uploads whose folders need a restore, and whether damage is why."""
    return {each.id: each.is_damaged for each in covering(node, owner) if each.needs_restore(nodes_mark)}


def forget_restores(node: NodeFolder, owner: dict[str, Any]) -> None:
    for interval in covering(node, owner):
        interval.update(restored_on=None)


def _from_first_release(node: NodeFolder, work: str, old: dict[str, Any]) -> dict[str, Any]:
    """It told only the ranks that uploaded where to, and kept no snapshots."""
    path, own = old["address"].split("/", 3)[3:] or [""], (old["destination"] or {}).get("path")
    rank, ranks, config = (
        node.record.get("rank", 0),
        node.record.get("cluster_size", 1),
        node.path / "ssh/config",
    )
    if "rank" not in node.record and config.exists():  # A cloud machine knows its place only by its peers.
        hosts = re.findall(r"(?m)^Host (\S+)", config.read_text())
        rank, ranks = hosts.index(node.record["ip"]), len(hosts)
    save = {"sync": f"{run_of(old['owner'])}/{old['task']}", "task": old["task"], "item": -1, "items": 1}
    return {
        **{key: old[key] for key in ("address", "owner", "interval_s", "ours_after")},
        "id": work,
        "save": {**save, "path": old["source"]["path"], "patterns": old["options"].get("patterns")},
        "bucket": {"path": path[0], "grant": f"{work}-upload"},
        "rank": rank,
        "ranks": ranks,
        "apart": own not in (None, path[0]),
        "delete": old["options"]["delete"],
        "resume": False,
        "by_date": True,
        "restored_on": ANY_NODES,
    }
