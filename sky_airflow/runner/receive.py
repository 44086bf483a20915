"""The receiving end of a copy. Runs on workers and on nodes.

Bytes are checked in a staging folder inside the destination, and moved into place only when
all have arrived. Until then the destination keeps what it had.
"""

from __future__ import annotations

import contextlib
import os
import stat
import subprocess
import zlib
from pathlib import Path
from typing import Any, Callable, Sequence

from . import files, mirror
from .manifest import STAGING_PREFIX, Manifest, digest, file_digest
from .patterns import Patterns, matcher
from .wire import Refusal


def plan(
    root: str,
    token: str,
    manifest: Manifest,
    delete: bool = False,
    patterns: Patterns | None = None,
    receipt: str | None = None,
    dropped: Sequence[str] = (),
) -> list[str]:
    """Return the files whose bytes are needed.

    With `delete`, all is removed that the source lacks and `patterns` cover. A mirror has a `receipt`,
    is told only what differs, and removes only what it put here under the `dropped` keys.
    """
    _check_paths(manifest)
    placed, gone = mirror.placed(receipt), set(dropped)
    needed, stale, absent = [], [], set()
    for path, entry in sorted(manifest.items()):
        status = None if path.rpartition("/")[0] in absent else _lstat(f"{root}/{path}")
        if status and stat.S_ISDIR(status.st_mode) != (entry[0] == "dir"):
            if not (delete or path in placed):
                clash = (
                    "is in the way of a folder" if entry[0] == "dir" else "is a folder in the way of a file"
                )
                raise Refusal(f"{root}/{path} {clash} of that name. Move it, then clear the task.", "input")
            stale.append(path)
            status = None
        if status is None:
            absent.add(path)
        if entry[0] == "file" and not (status and _holds(f"{root}/{path}", status, entry)):
            needed.append(path)
    stale += (
        _extras(root, manifest, matcher(patterns))
        if delete
        else [path for path, (key, *_) in placed.items() if key in gone and path not in manifest]
    )
    staging = _staging(root, token)
    files.remove_tree(staging)
    created = not os.path.lexists(root)
    os.makedirs(staging)
    agreed = {"manifest": manifest, "stale": stale, "delete": delete, "receipt": receipt, "created": created}
    files.save(staging / "plan.json", agreed)
    return needed


def stage_files(
    root: str, token: str, batch: int, digests: dict[str, str], packed: bool, blob: bytes
) -> None:
    # Each archive gets an empty folder, so that none can write through a link that another left.
    folder = _staging(root, token) / str(batch)
    files.remove_tree(folder)
    folder.mkdir()
    archive = zlib.decompress(blob) if packed else blob
    tar = subprocess.run(["tar", "-xmof", "-"], input=archive, cwd=folder, capture_output=True)
    if tar.returncode:
        raise Refusal(f"{root} could not be written: {tar.stderr.decode(errors='replace').splitlines()[0]}")
    one_per_folder = {os.path.dirname(path): path for path in digests}.values()
    plain = all(_is_inside(str(folder), path) for path in one_per_folder)
    for path, expected in digests.items():
        staged = f"{folder}/{path}"
        if not (plain and stat.S_ISREG(os.lstat(staged).st_mode) and file_digest(staged) == expected):
            raise _changed(path)


def stage_chunk(
    root: str, token: str, batch: int, path: str, offset: int, expected: str, packed: bool, blob: bytes
) -> None:
    data = zlib.decompress(blob) if packed else blob
    if (digest(data) if data else "") != expected:
        raise _changed(path)
    staged = _staging(root, token) / str(batch) / path
    staged.parent.mkdir(parents=True, exist_ok=True)
    with open(staged, "r+b", opener=lambda name, flags: os.open(name, flags | os.O_CREAT, 0o600)) as file:
        file.seek(offset)
        file.write(data)


def commit(root: str, token: str, batches: dict[str, int]) -> bool:
    """Move all into place. Returns False if nothing is staged."""
    staging = _staging(root, token)
    agreed = files.load(staging / "plan.json")
    if not agreed:
        return False
    manifest: Manifest = agreed["manifest"]
    for path in sorted(agreed["stale"], reverse=True):
        _remove(root, path, whole=agreed["delete"] and path in manifest)
    for path, (kind, *details) in sorted(manifest.items()):
        target = f"{root}/{path}"
        if kind == "dir":
            with contextlib.suppress(FileExistsError):
                os.mkdir(target, details[0] | 0o700)
        elif kind == "file":
            mode, _, mtime_ns, _ = details
            arrived = f"{staging}/{batches[path]}/{path}" if path in batches else target
            if path in batches or os.lstat(target).st_mode & 0o777 != mode:
                os.chmod(arrived, mode)
            if path in batches:
                os.utime(arrived, ns=(mtime_ns, mtime_ns))
                os.replace(arrived, target)
        else:
            draft = staging / "draft"
            if kind == "link":
                draft.symlink_to(details[0])
            else:
                draft.write_bytes(os.fsencode(details[1]))
                draft.chmod(details[0])
            os.replace(draft, target)
    if agreed["receipt"]:
        mirror.record(root, agreed["receipt"], manifest, agreed["stale"])
    files.remove_tree(staging)
    return True


def receive_at_once(root: str, token: str, packed: bool, blob: bytes, **agreement: Any) -> list[str]:
    """All three steps for a small difference, whose files come unasked to save two round trips."""
    needed = plan(root, token, **agreement)
    try:
        if needed:
            digests = {path: agreement["manifest"][path][4] for path in needed}
            stage_files(root, token, 1, digests, packed, blob)
        commit(root, token, dict.fromkeys(needed, 1))
    finally:
        abandon(root, token)
    return needed


def abandon(root: str, token: str) -> None:
    staging = _staging(root, token)
    created = files.load(staging / "plan.json").get("created")
    files.remove_tree(staging)
    if created:
        with contextlib.suppress(OSError):
            os.rmdir(root)


def _staging(root: str, token: str) -> Path:
    return Path(root, STAGING_PREFIX + token)


def _check_paths(manifest: Manifest) -> None:
    """Every path must hang from a real folder of this copy, so none can lead outside it."""
    for path in manifest:
        parent, slash, name = path.rpartition("/")
        if name in ("", ".", "..") or (slash and manifest.get(parent, [None])[0] != "dir"):
            raise Refusal(f"The path {path!r} would lead outside the destination.", "input")


def _holds(path: str, status: os.stat_result, entry: list[Any]) -> bool:
    _, _, size, _, content = entry
    return stat.S_ISREG(status.st_mode) and status.st_size == size and file_digest(path) == content


def _extras(root: str, manifest: Manifest, wanted: Callable[[str], bool]) -> list[str]:
    extras = []
    for parent, folders, names in os.walk(root):
        # Deleting through a mount would empty its bucket.
        folders[:] = [
            name
            for name in folders
            if not (name.startswith(STAGING_PREFIX) or os.path.ismount(f"{parent}/{name}"))
        ]
        paths = (os.path.relpath(os.path.join(parent, name), root) for name in folders + names)
        extras += [path for path in paths if path not in manifest and wanted(path)]
    return extras


def _remove(root: str, path: str, whole: bool) -> None:
    """Remove a stale path. A folder in which something is left stays, unless it is to go `whole`."""
    target = f"{root}/{path}"
    status = _lstat(target)
    if status and _is_inside(root, path):
        if not stat.S_ISDIR(status.st_mode):
            os.unlink(target)
        elif whole or not os.listdir(target):
            files.remove_tree(target)


def _is_inside(root: str, path: str) -> bool:
    """Whether `path` is reached without passing through a link."""
    parent = os.path.dirname(path)
    return os.path.realpath(f"{root}/{parent}") == os.path.normpath(f"{os.path.realpath(root)}/{parent}")


def _lstat(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def _changed(path: str) -> Refusal:
    return Refusal(f"{path} changed while it was being copied.", "changed")
