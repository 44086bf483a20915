"""Which DAG run holds each working folder of a cluster. The head node decides, and the others follow."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator

from . import files
from .job import run_of
from .jobs import in_workspace
from .node import NodeFolder


def every_workspace(node: NodeFolder) -> list[NodeFolder]:
    others = sorted((path.name for path in (node.path / "workspaces").glob("*")), key=int)
    return [node.at(name) for name in ("", *others)]


@contextlib.contextmanager
def changing(node: NodeFolder) -> Iterator[dict[str, Any]]:
    """The workspace's record, which is saved afterwards if it has changed."""
    with files.locked(node.section(".") / "workspaces.lock"):
        record = read(node)
        yield record
        if record != read(node):
            files.save(node.workspace_path / "workspace.json", record)


def read(node: NodeFolder) -> dict[str, Any]:
    return files.load(node.workspace_path / "workspace.json")


def visit(node: NodeFolder, run: str) -> str | None:
    """The workspace that the run holds, if any. A visit tells others that the run is not over."""
    for workspace in every_workspace(node):
        with changing(workspace) as record:
            if run in _holders(workspace, record):
                record.update(visits=record.get("visits", 0) + 1, left=False)
                return workspace.workspace
    return None


def listing(node: NodeFolder) -> dict[str, dict[str, Any]]:
    found = {}
    for workspace in every_workspace(node):
        record = read(workspace)
        found[workspace.workspace] = {
            "runs": _holders(workspace, record),
            "visits": record.get("visits", 0),
            "busy": any(job.is_live() for job in in_workspace(workspace)),
        }
    return found


def take(node: NodeFolder, run: str, workspace: str, visits: int | None) -> str | None:
    """Returns the run's workspace, or None if this one has had more than these `visits` meanwhile."""
    with files.locked(node.section(".") / "taking.lock"):
        held = visit(node, run)
        if held is not None and (visits is not None or held == workspace):
            return held
        node = node.at(workspace)
        with changing(node) as record:
            if visits not in (None, record.get("visits", 0)):
                return None
            node.workdir.mkdir(parents=True, exist_ok=True)
            for job in in_workspace(node):
                (job.path / "displaced").touch()
            for section in ("marks", "uploads", "shelved"):
                files.remove_tree(node.workspace_path / section)
            visited = record.get("visits", 0) + 1
            record.clear()
            record.update(run=run, visits=visited)
    return workspace


def leave(node: NodeFolder, run: str) -> list[str]:
    """Note that the run has come to its teardown. Returns the runs that hold a workspace and have not."""
    staying = []
    for workspace in every_workspace(node):
        with contextlib.suppress(OSError), changing(workspace) as record:  # The disk may be full.
            if record.get("run") == run:
                record["left"] = True
    for record in map(read, every_workspace(node)):
        if record.get("run") not in (None, run) and not record.get("left"):
            staying.append(record["run"])
    return staying


def _holders(node: NodeFolder, record: dict[str, Any]) -> list[str]:
    """Release 0.1 kept no record, and its runs all shared the main folder."""
    if "run" in record:
        return [record["run"]]
    return sorted(
        {run_of(job.spec.get("owner")) for job in in_workspace(node) if "workspace" not in job.spec}
    )
