"""Which outputs exist only on this node."""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path
from typing import Any

from . import files
from .jobs import every_job
from .manifest import digest
from .node import NodeFolder
from .patterns import Patterns, matcher


def mark_saved(node: NodeFolder, path: str, since: float, patterns: Patterns | None = None) -> None:
    """Note that all that `path` held at the time `since`, by this node's clock, is safe elsewhere."""
    files.save(_receipt(node, path, patterns), {"since": since})


def find(node: NodeFolder, pending: dict[str, str | None], waived: list[str]) -> list[dict[str, Any]]:
    """The outputs that jobs declared and that have files which no sync has taken since.

    A job names its outputs when it starts. `pending` has the syncs that have not succeeded, with their
    paths as they read now; `waived` lists those that were skipped on purpose.
    """
    unsaved: dict[str, dict[str, Any]] = {}
    for job in every_job(node):
        state = job.state()
        for output in job.spec.get("outputs", []) if "started" in state else []:
            # Either reading of a template may be the wrong one. With neither, anything may be the output.
            paths = {path for path in (output["path"], pending.get(output["sync"])) if path}
            paths = paths or ({"."} if output["sync"] in pending else set())
            for path in map(node.resolve, () if output["sync"] in waived else paths):
                since = files.load(_receipt(node, path, output.get("patterns"))).get("since", 0)
                if since < state.get("ended", float("inf")) and has_files(
                    path, output.get("patterns"), since
                ):
                    found = unsaved.setdefault(
                        path, {"task": output["task"], "path": path, "job_succeeded": False}
                    )
                    found["job_succeeded"] |= state.get("exit_code") == 0
    return list(unsaved.values())


def has_files(path: str, patterns: Patterns | None, since: float = 0) -> bool:
    # File times come from a coarser clock than ours.
    since, wanted = since - 0.02, matcher(patterns)
    if os.path.isfile(path):
        return os.stat(path).st_ctime >= since
    errors: list[OSError] = []
    for parent, folders, names in os.walk(path, onerror=errors.append):
        for name in names + [folder for folder in folders if os.path.islink(os.path.join(parent, folder))]:
            file = os.path.join(parent, name)
            with contextlib.suppress(FileNotFoundError):
                if wanted(os.path.relpath(file, path)) and os.lstat(file).st_ctime >= since:
                    return True
    # A folder that we may not read, such as one that a container wrote, may hold anything.
    return any(isinstance(error, PermissionError) for error in errors)


def _receipt(node: NodeFolder, path: str, patterns: Patterns | None) -> Path:
    return node.section("saved") / digest(json.dumps([node.resolve(path), patterns], sort_keys=True).encode())
