"""The sending end of a copy: what a folder holds, and its bytes. Runs on workers and on nodes."""

from __future__ import annotations

import hashlib
import os
import stat
import sys
import zlib
from typing import Any, Callable, Dict, Iterable, List

from .patterns import Matcher, Patterns
from .wire import Refusal, Reply

# path -> ["dir", mode] | ["link", target] | ["file", mode, size, mtime_ns, digest] | ["text", mode, text]
Manifest = Dict[str, List[Any]]

#: As zlib.compress.
Deflate = Callable[[bytes, int], bytes]

CHUNK_BYTES = 4 << 20
DIGEST_CHARS = 32
MAX_FILES = 1_000_000
STAGING_PREFIX = ".sky-partial-"
IF_OPTIONAL = "If that is to be expected, pass missing_ok=True."


def scan(root: str, wanted: Callable[[str, bool], bool] | None = None, follow: bool = True) -> Manifest:
    """Describe a folder, or a file under the name "".

    With `follow`, a link to what is not in the copy is read as what it points to, since it would
    dangle at the other end.
    """
    if not os.path.exists(root):
        raise Refusal(f"{root} does not exist on {os.uname().nodename}.", "input")
    if not os.path.isdir(root):
        return {"": _file_entry(root, os.stat(root))}
    manifest: Manifest = {}
    top = os.path.realpath(root)
    folders: list[tuple[str, tuple[str, ...]]] = [("", (top,))]
    while folders:
        prefix, entered = folders.pop()
        with os.scandir(os.path.join(root, prefix)) as entries:
            for entry in entries:
                path = prefix + entry.name
                target = os.path.realpath(entry) if entry.is_symlink() else None
                kept_link = target and not (
                    follow and _would_dangle(entry, path, wanted) and target not in entered
                )
                is_folder = not kept_link and entry.is_dir()
                if entry.name.startswith(STAGING_PREFIX) or (wanted and not wanted(path, is_folder)):
                    continue
                if kept_link:
                    manifest[path] = ["link", os.readlink(entry)]
                elif is_folder:
                    manifest[path] = ["dir", stat.S_IMODE(entry.stat().st_mode)]
                    folders.append((path + "/", (*entered, target) if target else entered))
                elif entry.is_file():
                    manifest[path] = _file_entry(entry.path, entry.stat())
        if len(manifest) > MAX_FILES:
            raise Refusal(f"{root} holds more than {MAX_FILES:,} files. Send it through a bucket.", "input")
    return manifest


def scan_matching(root: str, patterns: Patterns | None = None) -> Manifest:
    """Empty if nothing is there."""
    wanted = Matcher(patterns)
    if not os.path.exists(root) or (os.path.isfile(root) and not wanted(os.path.basename(root))):
        return {}
    if not patterns:
        return scan(root)
    return without_empty_folders(
        scan(root, lambda path, is_folder: wanted.may_be_in(path) if is_folder else wanted(path))
    )


def without_empty_folders(manifest: Manifest) -> Manifest:
    parents = parents_of(path for path, entry in manifest.items() if entry[0] != "dir")
    return {path: entry for path, entry in manifest.items() if entry[0] != "dir" or path in parents}


def of_kind(kind: str, manifest: Manifest) -> Manifest:
    return {path: entry for path, entry in manifest.items() if entry[0] == kind}


def parents_of(names: Iterable[str]) -> set[str]:
    found: set[str] = set()
    for name in names:
        while (name := name.rpartition("/")[0]) and name not in found:
            found.add(name)
    return found


def digest(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()[:DIGEST_CHARS]


def file_digest(path: str, limit: int = sys.maxsize) -> str:
    """The digests of the chunks up to `limit`, joined, so that each chunk can be checked as it arrives."""
    descriptor, digests = os.open(path, os.O_RDONLY), []
    try:
        size = min(os.fstat(descriptor).st_size, limit)
        for at in range(0, size, CHUNK_BYTES):
            digests.append(digest(os.pread(descriptor, min(CHUNK_BYTES, size - at), at)))
    finally:
        os.close(descriptor)
    return "".join(digests)


def pack_files(root: str, sizes: dict[str, int], deflate: Deflate = zlib.compress) -> Reply:
    """The bytes of small files, one after the other."""
    parts = []
    for path, size in sizes.items():
        parts.append(_read(root, path, 0, size + 1))
        if len(parts[-1]) != size:
            raise changed(path or root)
    return _compress(b"".join(parts), deflate)


def pack_chunk(root: str, path: str, offset: int, deflate: Deflate = zlib.compress) -> Reply:
    return _compress(_read(root, path, offset, CHUNK_BYTES), deflate)


def changed(path: str) -> Refusal:
    return Refusal(f"{path} changed while it was being copied.", "changed")


def _read(root: str, path: str, offset: int, size: int) -> bytes:
    try:
        descriptor = os.open(f"{root}/{path}" if path else root, os.O_RDONLY)
    except FileNotFoundError:
        raise changed(path or root) from None
    try:
        return os.pread(descriptor, size, offset)
    finally:
        os.close(descriptor)


def _compress(data: bytes, deflate: Deflate) -> Reply:
    """Unless a sample shows that the data, such as model weights, would barely shrink."""
    sample = b"".join(data[at : at + 2048] for at in range(0, len(data), max(2048, len(data) // 8)))
    if len(deflate(sample, 1)) > 0.8 * len(sample):
        return Reply(False, data)
    return Reply(True, deflate(data, 1))


def _file_entry(path: str, status: os.stat_result) -> list[Any]:
    return ["file", status.st_mode & 0o777, status.st_size, status.st_mtime_ns, file_digest(path)]


def _would_dangle(link: os.DirEntry[str], path: str, wanted: Callable[[str, bool], bool] | None) -> bool:
    target = os.path.normpath(os.path.join(os.path.dirname(path), os.readlink(link)))
    leaves = os.path.isabs(target) or target.split("/")[0] == ".."
    return os.path.exists(link) and (leaves or bool(wanted and not wanted(target, False)))
