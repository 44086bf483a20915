"""The receiving end of a copy. Runs on workers and on nodes.

Bytes are checked in a staging folder inside the destination, and moved into place only when
all have arrived. Until then the destination keeps what it had.
"""

from __future__ import annotations

import contextlib
import os
import stat
import zlib
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, Sequence

from . import files, mirror
from .manifest import CHUNK_BYTES, STAGING_PREFIX, Manifest, changed, digest, file_digest, of_kind, parents_of
from .mount_table import mounts_inside
from .patterns import Matcher, Patterns
from .wire import Refusal

if TYPE_CHECKING:
    from .edits import Edits


def survey(root: str, token: str, receipt: str, edits: Edits) -> dict[str, str]:
    abandon(root, token)
    return mirror.survey(root, receipt, edits)


def plan(
    root: str,
    token: str,
    manifest: Manifest,
    delete: bool = False,
    patterns: Patterns | None = None,
    receipt: str | None = None,
    dropped: Sequence[str] = (),
    edits: Edits | None = None,
    spare: Sequence[str] = (),
) -> list[str]:
    """Return the files whose bytes are needed.

    With `delete`, all is removed that `patterns` cover and neither the source nor `spare` has. A mirror has
    a `receipt`, is told only what differs, removes only what it put here under the `dropped` keys, and
    leaves the `edits` of jobs alone.
    """
    _check_paths(manifest)
    placed, gone = mirror.placed(receipt), set(dropped)

    def is_a_jobs(path: str) -> bool:
        status, dates = edits and _lstat(f"{root}/{path}"), placed.get(path, [])[1:2]
        return bool(edits and status and [status.st_mtime_ns] != dates and edits.outrank_code_at(path))

    if edits and edits.are_possible:
        manifest = {
            path: entry for path, entry in manifest.items() if entry[0] == "dir" or not is_a_jobs(path)
        }
        placed = {path: entry for path, entry in placed.items() if not is_a_jobs(path)}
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
        _extras(root, {*manifest, *spare, *parents_of(spare)}, Matcher(patterns))
        if delete
        else [path for path, (key, *_) in placed.items() if key in gone and path not in manifest]
    )
    staging = _staging(root, token)
    if not receipt:  # A mirror's files do not wait for the plan, so its survey did this.
        files.remove_tree(staging)
    created = not os.path.lexists(root)
    os.makedirs(staging, exist_ok=True)
    agreed = {"manifest": manifest, "stale": stale, "delete": delete, "receipt": receipt, "created": created}
    files.save(staging / "plan.json", {**agreed, "needed": needed})
    return needed


def stage_files(root: str, token: str, entries: Manifest, packed: bool, blob: bytes) -> None:
    """`entries` are files, whose bytes follow each other in `blob`, and the folders above them."""
    data, start, tree = memoryview(zlib.decompress(blob) if packed else blob), 0, _tree(root, token, entries)
    for path, (_, mode, size, mtime_ns, expected) in of_kind("file", entries).items():
        content, start = data[start : start + size], start + size
        if (digest(content) if size else "") != expected:
            raise changed(path)
        descriptor = _create(f"{tree}/{path}")
        try:
            while content:
                content = content[os.write(descriptor, content) :]
            _stamp(descriptor, mode, mtime_ns)
        finally:
            os.close(descriptor)


def stage_chunk(
    root: str, token: str, folders: Manifest, path: str, offset: int, expected: str, packed: bool, blob: bytes
) -> None:
    data = zlib.decompress(blob) if packed else blob
    if digest(data) != expected:
        raise changed(path)
    staged = f"{_tree(root, token, folders)}/{path}"
    with open(staged, "r+b", opener=lambda name, flags: os.open(name, flags | os.O_CREAT, 0o600)) as file:
        file.seek(offset)
        file.write(data)


def commit(root: str, token: str) -> bool:
    """Move all into place. Returns False unless all is staged."""
    staging = _staging(root, token)
    agreed = files.load(staging / "plan.json")
    if not agreed:
        return False
    manifest, needed, tree = agreed["manifest"], set(agreed["needed"]), _tree(root, token, {})
    for path in needed:
        (_, mode, size, mtime_ns, _), status = manifest[path], _lstat(f"{tree}/{path}")
        if not status or status.st_size != size:
            return False
        if size > CHUNK_BYTES:
            _stamp(f"{tree}/{path}", mode, mtime_ns)
    for path in sorted(agreed["stale"], reverse=True):
        _remove(root, path, whole=agreed["delete"] and path in manifest)
    moved_whole: set[str] = set()
    for path, (kind, *details) in sorted(manifest.items()):
        staged, target, there = f"{tree}/{path}", f"{root}/{path}", path.rpartition("/")[0] in moved_whole
        if kind == "dir":
            if there or _move_folder(staged, target):
                moved_whole.add(path)
            _make_folder(target, details[0])  # An empty one was never staged.
        elif kind != "file":
            _make(staging / "draft", kind, details)
            os.replace(staging / "draft", target)
        elif path not in needed:
            if os.lstat(target).st_mode & 0o777 != details[0]:
                os.chmod(target, details[0])
        elif not there:
            os.replace(staged, target)
    if agreed["receipt"]:
        mirror.record(root, agreed["receipt"], manifest, agreed["stale"])
    files.remove_tree(staging)
    return True


def receive_at_once(root: str, token: str, packed: bool, blob: bytes, **agreement: Any) -> list[str]:
    """All three steps for a small difference, whose files come unasked to save two round trips."""
    needed = plan(root, token, **agreement)
    try:
        if needed:
            stage_files(root, token, agreement["manifest"], packed, blob)
        commit(root, token)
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


def _tree(root: str, token: str, entries: Manifest) -> str:
    """Holds the staged files at their paths, and never a link that one could be written through."""
    tree = f"{_staging(root, token)}/tree"
    os.makedirs(tree, exist_ok=True)
    for path, (_, mode) in sorted(of_kind("dir", entries).items()):
        _make_folder(f"{tree}/{path}", mode)
    return tree


def _make_folder(path: str, mode: int) -> None:
    with contextlib.suppress(FileExistsError):
        os.mkdir(path, mode | 0o700)


def _create(path: str) -> int:
    try:
        return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except FileExistsError:  # The request is a repeat, and the file may be read-only by now.
        os.unlink(path)
        return _create(path)


def _stamp(file: int | str, mode: int, mtime_ns: int) -> None:
    os.chmod(file, mode)
    os.utime(file, ns=(mtime_ns, mtime_ns))


def _make(path: Path, kind: str, details: list[Any]) -> None:
    if kind == "link":
        path.symlink_to(details[0])
    else:
        path.write_bytes(os.fsencode(details[1]))
        path.chmod(details[0])


def _move_folder(staged: str, target: str) -> bool:
    """Only if it is new. Another sync may make it at this very moment, and some mounts cannot do this."""
    with contextlib.suppress(OSError):
        if not os.path.lexists(target):
            os.rename(staged, target)
            return True
    return False


def _check_paths(manifest: Manifest) -> None:
    """Every path must hang from a real folder of this copy, so none can lead outside it."""
    for path in manifest:
        parent, slash, name = path.rpartition("/")
        if name in ("", ".", "..") or (slash and manifest.get(parent, [None])[0] != "dir"):
            raise Refusal(f"The path {path!r} would lead outside the destination.", "input")


def _holds(path: str, status: os.stat_result, entry: list[Any]) -> bool:
    _, _, size, _, content = entry
    return stat.S_ISREG(status.st_mode) and status.st_size == size and file_digest(path) == content


def _extras(root: str, staying: set[str], wanted: Callable[[str], bool]) -> list[str]:
    extras, mounted = [], mounts_inside(root)
    for parent, folders, names in os.walk(root):
        folders[:] = [
            name
            for name in folders
            if not (name.startswith(STAGING_PREFIX) or os.path.relpath(f"{parent}/{name}", root) in mounted)
        ]
        paths = (os.path.relpath(os.path.join(parent, name), root) for name in folders + names)
        extras += [path for path in paths if path not in staying and wanted(path)]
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
