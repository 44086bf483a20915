"""Searching for an output that is not where its save looks."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path
from typing import Any

from . import activity, contents
from .contents import TICK_S
from .jobs import in_workspace
from .leftovers import PRINTED, Leftovers, started_jobs
from .mount_table import mounts_inside
from .node import NodeFolder
from .stillness import LOG_NAME


def places(node: NodeFolder, path: str | None, since: float) -> list[dict[str, Any]]:
    """The places in which a job may have left an output that is not at `path`, and that teardown removes."""
    paths = ["."]
    if node.record["dedicated"]:
        ours = re.compile(r"\..*|sky-env|sky_workdir")
        paths += [f"~/{name}" for name in sorted(os.listdir(node.home)) if not ours.fullmatch(name)]
    parent = next(filter(Path.is_dir, Path(node.resolve(path or ".")).parents))
    if node.record["dedicated"] and node.record["login"] and Path.home() not in (parent, *parent.parents):
        for sibling in sorted(set(parent.iterdir()) - set(Path.home().parents) - {Path.home()}):
            status = sibling.lstat()
            paths += [str(sibling)] * (status.st_uid == os.getuid() and status.st_ctime >= since - TICK_S)
    found = []
    for each in paths:
        mounted = mounts_inside(node.resolve(each))
        exclude = [".git/", *("/" + re.sub(r"[*?[\\]", r"\\\g<0>", point) for point in mounted)]
        found += [{"path": each, "patterns": {"exclude": exclude}, "since": since - TICK_S}] * (
            "." not in mounted
        )
    return found


def strays(node: NodeFolder, save: dict[str, Any], source: dict[str, Any]) -> list[str]:
    """A few of the files that the jobs before this save wrote, and no save takes. Logs and caches aside."""
    outputs = [output for job in in_workspace(node) for output in job.spec.get("outputs", [])]
    began = Leftovers(node, save, started_jobs(node)).began
    if not (
        began and any(each["sync"] == save["sync"] and each.get("expected") == "after" for each in outputs)
    ):
        return []
    written, taken = set(), set()
    with activity.busy():
        for place in places(node, source["path"], began):
            place["patterns"]["exclude"] += [".*", "__pycache__/"]
            written |= _changed_at(node, place, began)
        for output in outputs:
            taken |= _changed_at(node, output, began) if output["path"] else set()
        printed = _changed_at(node, source, began)
    is_work_saved = not all(map(PRINTED.search, taken))
    if is_work_saved and (printed or os.path.isfile(node.resolve(source["path"]))):
        return []  # Logs or a configuration, saved beside the model.
    return sorted(name for name in written - taken if not LOG_NAME.search(name))[:3]


def _changed_at(node: NodeFolder, place: dict[str, Any], since: float) -> set[str]:
    with contextlib.suppress(OSError):
        folder, entries = contents.files_at(node.resolve(place["path"]), place["patterns"])
        names = (name for name, entry in entries.items() if entry.changed_ns >= since * 1e9)
        return {os.path.realpath(folder.path(name)) for name in names}
    return set()
