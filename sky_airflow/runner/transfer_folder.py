"""A local folder or file as one end of a transfer."""

from __future__ import annotations

import contextlib
import hashlib
import heapq
import os
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from typing import Callable, Collection, Dict, NamedTuple

from . import files
from .manifest import parents_of
from .mount_table import mounts_inside
from .patterns import Matcher
from .transfer_calls import PARTIAL, spell
from .wire import Refusal

#: How many files move at a time.
AT_ONCE = 32


class Entry(NamedTuple):
    size: int
    mtime: float
    #: Of a local file: its device and inode, and its ctime in nanoseconds.
    inode: tuple[int, int] = (0, 0)
    changed_ns: int = 0


#: By path from the top of the copy. A single file has the path "".
Entries = Dict[str, Entry]


def entry_of(status: os.stat_result) -> Entry:
    return Entry(status.st_size, status.st_mtime, (status.st_dev, status.st_ino), status.st_ctime_ns)


def md5(path: str, size: int) -> str:
    """Of the first `size` bytes. Empty if the file cannot be read."""
    digest = hashlib.md5()
    try:
        with open(path, "rb", buffering=0) as file:
            while size and (block := file.read(min(size, 1 << 20))):
                digest.update(block)
                size -= len(block)
    except OSError:
        return ""
    return digest.hexdigest()


def amount(size: float) -> str:
    unit = min(len(str(int(size))) - 1, 12) // 3
    return f"{size / 1000**unit:.{1 if unit else 0}f} {('B', 'kB', 'MB', 'GB', 'TB')[unit]}"


class Folder:
    def __init__(self, path: str) -> None:
        self.label = self.root = os.path.abspath(path)
        self.is_folder = path.endswith("/") or os.path.isdir(path)
        if self.is_folder:
            self.root = os.path.realpath(path)

    def child(self, name: str) -> Folder:
        child = Folder(self.path(name))
        child.root, child.is_folder = self.path(name), False  # A link there is not followed.
        return child

    def path(self, name: str) -> str:
        return os.path.join(self.root, name) if name else self.root

    def address(self, single: bool) -> str:
        return spell(self.root)

    def offer(self, wanted: Matcher, skipped: Callable[[str], None]) -> Entries | None:
        """The wanted files, read through links. None if nothing is at this path."""
        if not os.path.exists(self.root):
            return None
        if os.path.isfile(self.root):
            return {"": entry_of(os.stat(self.root))} if wanted(os.path.basename(self.root)) else {}
        found: Entries = {}
        folders = [("", {entry_of(os.stat(self.root)).inode})]
        while folders:
            prefix, above = folders.pop()
            try:
                children = os.listdir(self.path(prefix))
            except (FileNotFoundError, PermissionError) as error:
                if not prefix or (isinstance(error, PermissionError) and wanted(prefix + "\0")):
                    raise
                continue
            for name in (prefix + child for child in children if not child.endswith(PARTIAL)):
                try:
                    status = os.stat(self.path(name))
                except OSError as error:
                    if wanted(name) and os.path.islink(self.path(name)):
                        skipped(f"Skipping the link {self.path(name)}: {error.strerror}.")
                    elif wanted(name) and not isinstance(error, FileNotFoundError):
                        raise
                    continue
                entry = entry_of(status)
                if stat.S_ISDIR(status.st_mode) and entry.inode not in above:
                    folders += [(name + "/", above | {entry.inode})] * wanted.may_be_in(name)
                elif stat.S_ISREG(status.st_mode) and wanted(name):
                    found[name] = entry
                elif wanted(name):
                    why = "it leads back to a folder above" if stat.S_ISDIR(status.st_mode) else "not a file"
                    skipped(f"Skipping {self.path(name)}: {why}.")
        return found

    def holdings(self, names: Collection[str], everything: bool) -> Entries:
        """What is here of `names`, or of `everything`. Links are not followed, and equal no file."""
        if "" not in names and os.path.lexists(self.root) and not os.path.isdir(self.root):
            raise Refusal(f"{self.label} is a file, so a folder cannot be copied into it.", "input")
        found: Entries = {}
        for name in self._walk("") if everything else self._reachable(names):
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                status = os.lstat(self.path(name))
                if not stat.S_ISDIR(status.st_mode):
                    found[name] = entry_of(status) if stat.S_ISREG(status.st_mode) else Entry(-1, 0)
        return found

    def md5s(self, entries: Entries) -> dict[str, str]:
        names, threads = list(entries), min(os.cpu_count() or 1, 16)

        def share(first: int) -> dict[str, str]:
            return {name: md5(self.path(name), entries[name].size) for name in names[first::threads]}

        with ThreadPoolExecutor(threads) as pool:
            return {name: digest for part in pool.map(share, range(threads)) for name, digest in part.items()}

    def make_way(self, incoming: Entries, present: Entries, doomed: set[str]) -> None:
        """Refuse what cannot land safely, before anything changes. Then clear what is in the way."""
        parents = parents_of(incoming)
        in_the_way = {name for name in parents if self._blocks(name)}
        for name in self._reachable(incoming):
            if os.path.islink(self.path(name)):
                doomed = doomed | {name}
                in_the_way.add(name)
            elif os.path.isdir(self.path(name)):
                in_the_way.add(name)
                inside = set(self._walk(name + "/" if name else ""))
                doomed = doomed | {name} if inside <= doomed else doomed
        behind_links = {name for name in in_the_way if parents_of([name]) & in_the_way}
        for name in sorted(in_the_way - behind_links - doomed):
            path = self.path(name)
            what = "a link" if os.path.islink(path) else "a folder" if os.path.isdir(path) else "a file"
            raise Refusal(
                f"{path} is {what}, and the source has something else there. Nothing was copied."
                " Remove it, or pass delete=True.",
                "input",
            )
        self._remove_partials(incoming)
        self._require_room(incoming, present)
        for path in map(self.path, in_the_way - behind_links):
            if os.path.isdir(path) and not os.path.islink(path):
                files.remove_tree(path)
            else:
                os.unlink(path)

    def remove(self, names: Collection[str]) -> None:
        reachable = self._reachable(names)
        for name in reachable:
            with contextlib.suppress(FileNotFoundError, IsADirectoryError):
                os.unlink(self.path(name))
        for folder in sorted(parents_of(reachable), reverse=True):
            with contextlib.suppress(OSError):
                os.rmdir(self.path(folder))

    def _blocks(self, folder: str) -> bool:
        path = self.path(folder)
        return os.path.islink(path) or (os.path.exists(path) and not os.path.isdir(path))

    def _reachable(self, names: Collection[str]) -> list[str]:
        """Those with only real folders above them."""
        blocked = tuple(folder + "/" for folder in parents_of(names) if self._blocks(folder))
        return [name for name in names if not name.startswith(blocked)]

    def _walk(self, prefix: str) -> list[str]:
        found, folders, mounted = [], [prefix], mounts_inside(self.root)
        while folders:
            prefix = folders.pop()
            with contextlib.suppress(FileNotFoundError), os.scandir(self.path(prefix)) as children:
                for child in children:
                    if not child.is_dir(follow_symlinks=False):
                        found.append(prefix + child.name)
                    elif prefix + child.name not in mounted:
                        folders.append(prefix + child.name + "/")
        return found

    def _remove_partials(self, incoming: Entries) -> None:
        """What a killed rclone left of these files. It calls them NAME.HASH.sky-partial."""
        paths = set(map(self.path, self._reachable(incoming)))
        for folder in set(map(os.path.dirname, paths)):
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                for path in (os.path.join(folder, n) for n in os.listdir(folder) if n.endswith(PARTIAL)):
                    start = path.rsplit(".", 2)[0]  # A long name is cut short.
                    if start in paths or any(whole.startswith(start) for whole in paths):
                        os.unlink(path)

    def _require_room(self, incoming: Entries, present: Entries) -> None:
        # An old file stays until its replacement is whole.
        replaced = [max(present[name].size, 0) for name in incoming if name in present]
        needed = sum(entry.size for entry in incoming.values())
        needed -= sum(replaced) - sum(heapq.nlargest(AT_ONCE, replaced))
        nearest = self.root
        while not os.path.isdir(nearest):
            nearest = os.path.dirname(nearest)
        disk = shutil.disk_usage(nearest)
        if disk.total and needed > disk.free:
            raise Refusal(
                f"The disk is too small for {self.label}: it needs {amount(needed)} and has"
                f" {amount(disk.free)} free. Ask for a larger `disk_size`, or use the mode MOUNT.",
                "input",
            )
