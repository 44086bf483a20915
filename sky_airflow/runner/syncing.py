"""A job that moves data between this node and a bucket, or between two buckets."""

from __future__ import annotations

import json
import os
import shutil
import sys
from pathlib import Path
from typing import Any, Callable

from . import access, rclone
from . import node as nodes
from .job import Job
from .log import say
from .node import NodeFolder
from .transfer import End, transfer
from .wire import Refusal


def find_rclone(node: NodeFolder) -> dict[str, Any]:
    """Where a recent enough rclone is, if anywhere, and which build would fit."""
    known = node.record.get("rclone")
    if not (known and os.path.exists(known)):
        places = [str(node.section("tools") / "bin"), *os.get_exec_path(), os.path.expanduser("~/.local/bin")]
        found = (shutil.which("rclone", path=place) for place in places)
        known = next((path for path in found if path and rclone.usable(path)), None)
        nodes.update(node, {"rclone": known})
    return {"path": known, "machine": os.uname().machine, "folder": str(node.path / "tools" / "bin")}


def program(node: NodeFolder) -> str:
    path = find_rclone(node)["path"]
    if not path:
        raise Refusal(
            f"{os.uname().nodename} has no rclone. Install it there or on the Airflow workers.", "input"
        )
    return path


def end(node: NodeFolder, place: dict[str, Any]) -> End:
    if place.get("grant"):
        return End(place["path"], access.folder(node, place["grant"]))
    return End(node.resolve(place["path"]) + "/" * place["path"].endswith("/"))


def main() -> None:
    perform(lambda node, _, request: _sync(node, request))


def perform(action: Callable[[NodeFolder, Job, dict[str, Any]], Any]) -> None:
    """The body of a job that is one of the runner's modules. Its arguments are the node and the job."""
    node = NodeFolder(sys.argv[2])
    job = Job(node.section("jobs") / sys.argv[3])
    request = job.spec["request"]
    try:
        report(job.path / "result.json", lambda: action(node, job, request))
    finally:
        for grant_id in request.get("withdraw", []):
            access.withdraw(node, grant_id)


def report(path: Path, action: Callable[[], Any]) -> None:
    """Write down what `action` returns, or why it failed and then exit."""
    try:
        path.write_text(json.dumps(action()))
    except (Refusal, OSError) as error:
        say(str(error))
        path.write_text(json.dumps({"error": str(error), "kind": getattr(error, "kind", "node")}))
        sys.exit(1)


def _sync(node: NodeFolder, request: dict[str, Any]) -> dict[str, Any]:
    source, destination = end(node, request["source"]), end(node, request["destination"])
    return transfer(program(node), source, destination, say=say, **request["options"])
