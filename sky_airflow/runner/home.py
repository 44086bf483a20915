"""Makes `~/sky_workdir` the job's own working folder, wherever that lies.

One folder can have that name in the login's home. The jobs of any other get a home of their own, whose
entries are links to those of the real one.
"""

from __future__ import annotations

import contextlib
import os
import subprocess
from pathlib import Path

from . import files, mirror, workspaces
from .job import Job
from .node import NodeFolder, root

NAME = "sky_workdir"
_LARGEST_SCRIPT_BYTES = 1 << 20


def provide(node: NodeFolder, job: Job) -> None:
    dedicated, real = node.record["dedicated"], Path.home()
    if node.home == real:
        if dedicated and not node.workspace:
            return
        # A pool's home is somebody's own, so it is left alone unless the name is needed.
        if not dedicated and (_is_linked(node) or not _is_named(node, job) or _link(node)):
            return
    own = node.workspace_path / "home"
    own.mkdir(exist_ok=True)
    # Two runs must not install into one environment.
    shared = set(os.listdir(real)) - ({"sky-env"} if dedicated else set())
    for name, target in {**{name: real / name for name in shared}, NAME: node.workdir}.items():
        with contextlib.suppress(FileExistsError):
            (own / name).symlink_to(target)


def withdraw(node: NodeFolder) -> None:
    """On a pool's host, what scripts wrote under `~` stays."""
    for workspace in workspaces.every_workspace(node):
        if _is_linked(workspace):
            (Path.home() / NAME).unlink()
        for entry in (workspace.workspace_path / "home").glob("*"):
            if entry.name != NAME and not _points_to(entry, Path.home() / entry.name):
                target = Path.home() / entry.name
                entry.rename(
                    f"{target}.{node.name}{workspace.workspace}" if os.path.lexists(target) else target
                )


def _is_named(node: NodeFolder, job: Job) -> bool:
    """By the script, its variables or the code, which is read once for each version."""
    if _mentions_it(job.path / "script.sh") or _mentions_it(job.path / "job.json"):
        return True
    record = workspaces.read(node)
    if record.get("searched", False) == record.get("version") or not _is_in_code(node):
        with contextlib.suppress(OSError), workspaces.changing(node) as current:
            current["searched"] = record.get("version")
        return False
    return True


def _is_in_code(node: NodeFolder) -> bool:
    sent = mirror.placed(str(node.section("mirrors") / "workdir"))
    if any(_mentions_it(node.workdir / path) for path in sent if not path.startswith(".git/")):
        return True
    with contextlib.suppress(FileNotFoundError):
        tracked = ["git", "grep", "-qIF", "--recurse-submodules", NAME]
        if (node.workdir / ".git").exists():
            return not subprocess.run(tracked, cwd=node.workdir, capture_output=True).returncode
    return False


def _mentions_it(file: Path) -> bool:
    with contextlib.suppress(OSError):
        return file.stat().st_size <= _LARGEST_SCRIPT_BYTES and NAME.encode() in file.read_bytes()
    return False


def _link(node: NodeFolder) -> bool:
    """Take the name if it is free. It is kept until teardown, since setup may write it into its files."""
    link = Path.home() / NAME
    with contextlib.suppress(OSError), files.locked(root() / "home.lock"):
        if link.is_symlink() and not link.exists() and root() in Path(os.readlink(link)).parents:
            link.unlink()
        link.symlink_to(node.workdir)
    return _is_linked(node)


def _is_linked(node: NodeFolder) -> bool:
    return _points_to(Path.home() / NAME, node.workdir)


def _points_to(link: Path, target: Path) -> bool:
    return link.is_symlink() and os.readlink(link) == str(target)
