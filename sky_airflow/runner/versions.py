"""Which code a working folder holds, and whose turn it is to use or to change it.

A version is a `source`, a `digest` and a `commit`. A task reserves the folder on the head node until its job
has been submitted, so that nobody changes the code in between.
"""

from __future__ import annotations

import contextlib
import shutil
import time
from pathlib import Path
from typing import Any

from . import files, manifest, mirror, workspaces
from .job import Job
from .jobs import cancel, in_workspace
from .node import NodeFolder

_READS_CODE = ("run", "setup", "post_setup")


def ask(node: NodeFolder, task: dict[str, Any], source: str | None) -> dict[str, Any]:
    """Returns the `turn`: `use`, `send`, or `wait` for the `jobs` and `tasks` that are in the way.

    `task` has its `work`, `attempt`, `owner` and `clearing`, and `resend` if another node lacks the code.
    """
    record = workspaces.read(node)
    version, others = record.get("version"), record.get("reserved", {}).items()
    refreshes = bool(task["clearing"]) and [task["clearing"], source] not in record.get("refreshed", [])
    must_send = source and (task["resend"] or refreshes or source != (version or {}).get("source"))
    tasks = {
        work: its["owner"] for work, its in others if work != task["work"] and (must_send or its["sends"])
    }
    jobs = [job.path.name for job in _readers(node) if not _is_of(job, task)] if must_send else []
    turn = "wait" if jobs or tasks else "send" if must_send else "use"
    return {
        "turn": turn,
        "source": source,
        "version": version,
        "refreshes": refreshes,
        "jobs": jobs,
        "tasks": tasks,
    }


def reserve(
    node: NodeFolder, task: dict[str, Any], source: str | None, finished: list[str]
) -> dict[str, Any]:
    """As `ask`, and take the turn if it has come. The `finished` works lose their reservations first."""
    for work in (*finished, task["work"]):
        release(node, work)
    with workspaces.changing(node) as record:
        turn = ask(node, task, source)
        if turn["turn"] != "wait":
            record.setdefault("reserved", {})[task["work"]] = {
                "owner": task["owner"],
                "sends": turn["turn"] == "send",
            }
    return {**turn, "change": begin_change(node, task, turn) if turn["turn"] == "send" else None}


def current(node: NodeFolder) -> dict[str, Any] | None:
    return workspaces.read(node).get("version")


def begin_change(node: NodeFolder, task: dict[str, Any], turn: dict[str, Any]) -> dict[str, Any]:
    """Returns the `jobs` that still run here or else, once the change has begun, what this source gave
    `earlier` in the run and where a copy of that is `shelved`."""
    readers = _readers(node)
    # The task's own earlier attempts would see the change too.
    earlier = [job for job in readers if _is_of(job, task) and job.attempt != task["attempt"]]
    cancel(node, [job.path.name for job in earlier], leftovers=True)
    if jobs := [job.path.name for job in readers if not _is_of(job, task)]:
        return {"jobs": jobs}
    version = current(node)
    if version and version["source"] != turn["source"] and not version.get("is_git"):
        _shelve(node, version)
    with workspaces.changing(node) as record:
        record.update(version=None, refreshing=turn["refreshes"], outranked=[])
        sent = record.get("sent", {}).get(turn["source"])
    shelved = str(_shelf(node, sent)) if sent and _shelf(node, sent).exists() else None
    return {"jobs": [], "earlier": sent, "shelved": shelved}


def note(node: NodeFolder, task: dict[str, Any], version: dict[str, Any], keep: bool) -> list[str]:
    """The folder now holds this version. Returns the files in which a job's work outranked it."""
    with workspaces.changing(node) as record:
        record["version"] = record.setdefault("sent", {})[version["source"]] = version
        record.setdefault("first_sent", time.time())
        if task["clearing"]:
            record.setdefault("refreshed", []).append([task["clearing"], version["source"]])
        reservation = record.get("reserved", {}).pop(task["work"], None)
        if reservation and keep:
            record["reserved"][task["work"]] = {**reservation, "sends": False}
        return record.pop("outranked", [])


def release(node: NodeFolder, work: str) -> None:
    with workspaces.changing(node) as record:
        record.get("reserved", {}).pop(work, None)


def read_shelved(_: NodeFolder, path: str) -> manifest.Manifest:
    return manifest.scan(path, follow=False)


def _shelve(node: NodeFolder, version: dict[str, Any]) -> None:
    """Copy the code aside, as setup left it, for any task of the run that needs it back."""
    shelf = _shelf(node, version)
    draft = shelf.with_suffix(".draft")
    for folder in (draft, shelf):
        files.remove_tree(folder)
    draft.mkdir(parents=True)
    for path, (_, *dates) in mirror.placed(str(node.section("mirrors") / "workdir")).items():
        with contextlib.suppress(FileNotFoundError, IsADirectoryError, NotADirectoryError):
            if dates:
                shutil.copy2(node.workdir / path, draft / path, follow_symlinks=False)
            else:
                (draft / path).mkdir()
    draft.rename(shelf)


def _shelf(node: NodeFolder, version: dict[str, Any]) -> Path:
    return node.workspace_path / "shelved" / version["digest"]


def _readers(node: NodeFolder) -> list[Job]:
    """A service never ends by itself, so nothing can wait for it."""
    scripts = (job for job in in_workspace(node) if job.spec.get("kind") in _READS_CODE)
    return [job for job in scripts if not job.spec.get("service") and job.is_live()]


def _is_of(job: Job, task: dict[str, Any]) -> bool:
    return job.work.startswith(task["work"] + "-")
