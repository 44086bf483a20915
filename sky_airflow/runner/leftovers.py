"""Telling a run's output from what lay at its path before: code, inputs, or an earlier run's output."""

from __future__ import annotations

import os
from typing import Any

from . import contents
from .job import Job
from .jobs import every_job
from .node import NodeFolder
from .transfer_folder import Entries, Folder


def predate_jobs(node: NodeFolder, save: dict[str, Any], folder: Folder, entries: Entries) -> bool:
    """Whether jobs have run for that save, and none of these files is their work or their checkpoint."""
    began = first_start(node, save)
    if began is None or any(entry.changed_ns >= began * 1e9 for entry in entries.values()):
        return False
    return not contents.restored(node, folder, entries)


def fill(node: NodeFolder, save: dict[str, Any], folder: Folder, entries: Entries) -> bool:
    """Whether an `interval` folder has had nothing but leftovers. A job may delete its checkpoints."""
    if writer(node, save, folder, entries):
        return True
    is_unchanged = os.stat(folder.root).st_ctime < (first_start(node, save) or 0)
    return is_unchanged and predate_jobs(node, save, folder, entries)


def first_start(node: NodeFolder, save: dict[str, Any]) -> float | None:
    own = (job.saved_state() for job in every_job(node) if save["sync"] in _syncs(job, save["task"]))
    return min((state["started"] - contents.TICK_S for state in own if "started" in state), default=None)


def writer(node: NodeFolder, save: dict[str, Any], folder: Folder, entries: Entries) -> str | None:
    """The task whose jobs in other runs wrote all these files for that save. None if any file is not theirs.

    `save` has the save's `task`, and its key `sync` in this run.
    """
    jobs = [job for job in every_job(node) if _is_for_another_run(job, node, save)] if entries else []
    states = [(job.spec["owner"]["task_id"], job.saved_state()) for job in jobs]
    ended = [(task, state) for task, state in states if {"started", "ended"} <= state.keys()]
    if not ended or contents.restored(node, folder, entries):
        return None
    # A job that is stopped has a moment's grace, in which this run's may have started.
    began, task = first_start(node, save), None
    for entry in entries.values():
        task = next((task for task, state in ended if contents.changed_during(entry, state)), None)
        if not task or (began and entry.changed_ns >= began * 1e9):
            return None
    return task


def _is_for_another_run(job: Job, node: NodeFolder, save: dict[str, Any]) -> bool:
    is_same_dag = (job.spec.get("owner") or {}).get("dag_id") == save["sync"].partition("/")[0]
    is_same_folder = job.spec.get("workspace", "") == node.workspace
    return is_same_dag and is_same_folder and bool(_syncs(job, save["task"]) - {save["sync"]})


def _syncs(job: Job, task: str) -> set[str]:
    outputs = job.spec.get("outputs", [])
    return {output["sync"] for output in outputs if output["task"] == task and output.get("expected")}
