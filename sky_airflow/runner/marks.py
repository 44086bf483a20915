"""Which preparations and jobs this node has seen."""

from __future__ import annotations

from typing import Any

from . import files
from .job import Job, boot_id, run_of
from .jobs import every_job
from .node import NodeFolder


def leave(node: NodeFolder, work: str, copied_to: str | None) -> None:
    files.save(node.section("marks") / work, {"boot": boot_id(), "copied_to": copied_to})


def look(node: NodeFolder, works: list[str], job_ids: list[str]) -> list[str]:
    """Those of the works and jobs whose files this working folder lacks."""
    jobs = [job_id for job_id in job_ids if not _ran_here(node, Job(node.section("jobs") / job_id))]
    return jobs + [work for work in works if not _holds(node, files.load(node.section("marks") / work))]


def last_job(node: NodeFolder, run: str, save: str) -> dict[str, str] | None:
    """The run's newest job that declared an output for the task `save`, however it ended."""
    specs = [job.spec for job in every_job(node)]
    own = [spec for spec in specs if run_of(spec.get("owner")) == run]
    declaring = [spec for spec in own if any(output["task"] == save for output in spec.get("outputs", []))]
    newest = max(declaring, key=lambda spec: spec["submitted"], default=None)
    return newest and {"task": newest["owner"]["task_id"], "job_id": newest["id"]}


def forget_setups(node: NodeFolder) -> None:
    files.remove_tree(node.section("setups"))


def _ran_here(node: NodeFolder, job: Job) -> bool:
    return job.path.exists() and not job.is_displaced and job.spec.get("workspace", "") == node.workspace


def _holds(node: NodeFolder, mark: dict[str, Any]) -> bool:
    """A reboot can empty /tmp or a local disk. A copy that outlived one is left as jobs have made it."""
    if not mark.get("copied_to") or mark["boot"] == boot_id():
        return bool(mark)
    from .contents import has_files

    return has_files(node.resolve(mark["copied_to"]), None)
