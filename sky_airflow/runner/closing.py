"""A node's part in teardown."""

from __future__ import annotations

from typing import Any

from . import files, home, jobs, peers
from .node import NodeFolder
from .wire import Refusal


def wind_down(node: NodeFolder) -> list[str]:
    """End all that runs. Returns why any mount still has writes that its bucket lacks."""
    _end_jobs(node)
    stuck = []
    for mount in _mounts(node):
        try:
            if mount.has_unsent():
                mount.flush(say=lambda _: None)
        except Refusal as problem:
            stuck.append(str(problem))
    vacate(node)
    return stuck


def vacate(node: NodeFolder) -> None:
    """Leave no process, mount or credential."""
    _end_jobs(node)
    for mount in _mounts(node):
        mount.unmount()
    files.remove_tree(node.path / "grants")


def remove(node: NodeFolder) -> None:
    if (node.path / "node.json").exists():
        vacate(node)
        peers.revoke(node)
        home.withdraw(node)
        # The record goes last, so that a folder that cannot be removed is found again.
        for part in node.path.iterdir():
            if part.is_dir() and not part.is_symlink():
                files.remove_tree(part)
    files.remove_tree(node.path)


def _end_jobs(node: NodeFolder) -> None:
    jobs.cancel(node, [job.path.name for job in jobs.every_job(node)], leftovers=True)


def _mounts(node: NodeFolder) -> list[Any]:
    if not (node.path / "mounts").exists():
        return []
    from .mounts import every_mount

    return every_mount(node)
