"""The folder in which a cluster keeps everything that it has on one machine."""

from __future__ import annotations

import os
import shutil
import subprocess
import time
from pathlib import Path
from typing import Any

from . import files, machine
from .wire import Refusal

_OF_A_WORKSPACE = ("marks", "mirrors", "setups", "uploads")


def root() -> Path:
    return Path.home() / ".sky_airflow"


class NodeFolder:
    """`address` is the folder's name, followed by `@` and a workspace unless the main one is meant."""

    def __init__(self, address: str) -> None:
        self.address = address
        self.name, _, self.workspace = address.partition("@")
        self.path = root() / "clusters" / self.name
        #: Holds what belongs to one working folder.
        self.workspace_path = self.path / "workspaces" / self.workspace if self.workspace else self.path

    def at(self, workspace: str) -> NodeFolder:
        return NodeFolder(f"{self.name}@{workspace}".rstrip("@"))

    @property
    def record(self) -> dict[str, Any]:
        record = files.load(self.path / "node.json")
        if not record:
            raise Refusal(f"The cluster's folder {self.path} is gone from {os.uname().nodename}.", "gone")
        return record

    @property
    def workdir(self) -> Path:
        """A machine that belongs to the cluster has the working folder where SkyPilot scripts expect it."""
        in_home = self.record["dedicated"] and not self.workspace
        return Path.home() / "sky_workdir" if in_home else self.workspace_path / "workdir"

    @property
    def home(self) -> Path:
        """What `~` means to this workspace's scripts. See home.py."""
        own = self.workspace_path / "home"
        return own if own.exists() else Path.home()

    def resolve(self, path: str) -> str:
        # Where SkyPilot has the working folder, which on a shared host is elsewhere.
        if f"{path}/".startswith("~/sky_workdir/"):
            path = "." + path[len("~/sky_workdir") :]
        elif f"{path}/".startswith("~/"):
            name, _, rest = path[2:].partition("/")
            shared = os.path.lexists(Path.home() / name) and not os.path.exists(self.home / name)
            path = f"{Path.home() if shared or (self.home / name).is_symlink() else self.home}/{name}/{rest}"
        return os.path.normpath(self.workdir / os.path.expanduser(path))

    def section(self, name: str) -> Path:
        """A subfolder, made on first use. It never brings a removed cluster back."""
        folder = (self.workspace_path if name in _OF_A_WORKSPACE else self.path) / name
        if self.record:
            folder.mkdir(exist_ok=True)
        return folder


def make_room(path: str) -> None:
    """Make a place that needs root, such as /data, ours to write, if the login has sudo."""
    top = Path(path)
    while not os.path.lexists(top.parent):
        top = top.parent
    if os.path.lexists(top):
        needs_root = os.path.isdir(top) and not os.access(top, os.W_OK) and not os.listdir(top)
    else:
        needs_root = not os.access(top.parent, os.W_OK)
    if needs_root:
        command = [
            "sudo",
            "-n",
            "install",
            "-d",
            "-o",
            str(os.getuid()),
            "-g",
            str(os.getgid()),
            "--",
            str(top),
        ]
        if not shutil.which("sudo") or subprocess.run(command, capture_output=True).returncode:
            raise Refusal(
                f"Only root can write {top}, and this login has no sudo. Use a path under ~.", "input"
            )


def create(node: NodeFolder, record: dict[str, Any]) -> dict[str, Any]:
    """Make the folder unless it exists, and return the record of whoever was first."""
    node.path.mkdir(mode=0o700, parents=True, exist_ok=True)
    with files.locked(node.path / "lock"):
        if not files.load(node.path / "node.json"):
            files.save(node.path / "node.json", {**record, "created": time.time()})
    node.workdir.mkdir(exist_ok=True)
    return node.record


def update(node: NodeFolder, changes: dict[str, Any]) -> None:
    with files.locked(node.section(".") / "lock"):
        files.save(node.path / "node.json", {**node.record, **changes})


def records(_: NodeFolder) -> dict[str, dict[str, Any]]:
    """The record of every cluster on this machine, by folder name."""
    found = {path.parent.name: files.load(path) for path in root().glob("clusters/*/node.json")}
    return {name: record for name, record in found.items() if record}


def survey(node: NodeFolder) -> dict[str, Any]:
    """This machine's hardware and the clusters that it already serves."""
    return {**machine.describe(), "clusters": records(node)}
