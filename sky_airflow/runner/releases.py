"""Fetching a tool from its makers, at a pinned version, checked against the checksum that they publish."""

from __future__ import annotations

import hashlib
import os
import shutil
import urllib.request
from pathlib import Path
from typing import Callable, NamedTuple


class Release(NamedTuple):
    version: str
    site: str
    file: str
    checksums: str


RELEASES = {
    "uv": Release(
        "0.13.7",
        "https://github.com/astral-sh/uv/releases/download/{version}",
        "uv-{arch}-unknown-linux-musl.tar.gz",
        "{file}.sha256",
    ),
    "conda": Release(
        "26.3.2-3",
        "https://github.com/conda-forge/miniforge/releases/download/{version}",
        "Miniforge3-{version}-Linux-{arch}.sh",
        "{file}.sha256",
    ),
    "rclone": Release(
        "1.73.3",
        "https://downloads.rclone.org/v{version}",
        "rclone-v{version}-linux-{go_arch}.zip",
        "SHA256SUMS",
    ),
}


class BadChecksum(Exception):
    pass


def fetch(tool: str, folder: Path, mirror: str | None, say: Callable[[str], None]) -> Path:
    """A mirror holds the makers' files as <tool>/<version>/<file>."""
    release, arch = RELEASES[tool], os.uname().machine
    names = {
        "version": release.version,
        "arch": arch,
        "go_arch": {"x86_64": "amd64", "aarch64": "arm64"}.get(arch, arch),
    }
    file = release.file.format(**names)
    site = f"{mirror.rstrip('/')}/{tool}/{release.version}" if mirror else release.site.format(**names)
    say(f"Installing {tool} {release.version} from {site}.")
    with urllib.request.urlopen(f"{site}/{release.checksums.format(file=file)}", timeout=30) as reply:
        rows = [line.split() for line in reply.read().decode(errors="replace").splitlines()]
    published = [row[0] for row in rows if row and (len(rows) == 1 or row[-1].lstrip("*./") == file)]
    with urllib.request.urlopen(f"{site}/{file}", timeout=30) as reply, open(folder / file, "wb") as saved:
        shutil.copyfileobj(reply, saved)
    if hashlib.sha256((folder / file).read_bytes()).hexdigest() not in published:
        raise BadChecksum(f"{file} does not match its published checksum.")
    return folder / file
