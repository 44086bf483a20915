"""Telling a run's output from what lay at its path before: code, inputs, or an earlier run's output."""

from __future__ import annotations

import os
import re
from typing import Any

from . import contents
from .job import Job
from .jobs import every_job
from .node import NodeFolder
from .transfer_folder import Entries, Folder

#: `| tee model/train.log` puts a new file at a path, wherever the model goes.
PRINTED = re.compile(r"\.log$|(^|/)log\.txt$")


def without_printed(place: dict[str, Any], entries: Entries) -> Entries:
    """All of them, if the source's path or patterns show that it is meant for logs."""
    if "log" in f"{place['path']} {place['patterns']}".lower():
        return entries
    return {name: entry for name, entry in entries.items() if not PRINTED.search(name)}


def started_jobs(node: NodeFolder) -> dict[Job, dict[str, Any]]:
    """With their saved states."""
    return {job: state for job in every_job(node) if "started" in (state := job.saved_state())}


class Leftovers:
    """At the path of one save. `save` has the save's `task`, and its key `sync` in this run."""

    def __init__(self, node: NodeFolder, save: dict[str, Any], started: dict[Job, dict[str, Any]]) -> None:
        self._node = node
        syncs = {job: _syncs(job, save["task"]) for job in started}
        own = [state for job, state in started.items() if save["sync"] in syncs[job]]
        own.sort(key=lambda state: state["started"])
        #: What changed before this time is no work of the save's jobs. None if none has started.
        self.began: float | None = own[0]["started"] - contents.TICK_S if own else None
        self.has_job_succeeded = bool(own) and own[-1].get("exit_code") == 0
        self._of_other_runs = [
            (job.spec["owner"]["task_id"], state)
            for job, state in started.items()
            if syncs[job] - {save["sync"]} and "ended" in state and _is_same_dag_and_folder(job, node, save)
        ]

    def predate_jobs(self, folder: Folder, entries: Entries) -> bool:
        """Whether jobs have run for the save, and none of these files is their work or their checkpoint."""
        return self.began is not None and self._are_old(folder, entries)

    def writer(self, folder: Folder, entries: Entries) -> str | None:
        """The task whose jobs in other runs wrote all these files. None if any file is not theirs."""
        # A job that is stopped has a moment's grace, in which this run's may have started.
        if not (self._of_other_runs and self._are_old(folder, entries)):
            return None
        task = None
        for entry in entries.values():
            writers = (task for task, state in self._of_other_runs if contents.changed_during(entry, state))
            if not (task := next(writers, None)):
                return None
        return task

    def are_all_at(self, path: str, patterns: Any) -> bool:
        """Whether an `interval` folder has had nothing else. A job may delete its checkpoints."""
        try:
            folder, entries = contents.files_at(path, patterns)
            is_unchanged = os.stat(folder.root).st_ctime < (self.began or 0)
            return bool(self.writer(folder, entries)) or (is_unchanged and self.predate_jobs(folder, entries))
        except OSError:  # The upload reports that.
            return False

    def _are_old(self, folder: Folder, entries: Entries) -> bool:
        if self.began and any(entry.changed_ns >= self.began * 1e9 for entry in entries.values()):
            return False
        return not contents.restored(self._node, folder, entries)


def _is_same_dag_and_folder(job: Job, node: NodeFolder, save: dict[str, Any]) -> bool:
    is_same_dag = (job.spec.get("owner") or {}).get("dag_id") == save["sync"].partition("/")[0]
    return is_same_dag and job.spec.get("workspace", "") == node.workspace


def _syncs(job: Job, task: str) -> set[str]:
    outputs = job.spec.get("outputs", [])
    return {output["sync"] for output in outputs if output["task"] == task and output.get("expected")}
