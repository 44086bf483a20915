"""What a node remembers of the working folder, so that only differences need be described again.

Its receipt has, for each path that a sync put there, a key for what was put and the dates that it then had.
"""

from __future__ import annotations

import hashlib
import os
import stat
from pathlib import Path
from typing import TYPE_CHECKING, Any, Iterable

from . import files

if TYPE_CHECKING:
    from .edits import Edits

KEY_CHARS = 16


def key_of(path: str, entry: list[Any]) -> str:
    """Dates are left out, since every checkout changes them."""
    what = f"{path}\0{entry[1]}\0{entry[4]}" if entry[0] == "file" else f"{path}\0{entry}"
    return hashlib.sha256(what.encode(errors="surrogateescape")).hexdigest()[:KEY_CHARS]


def split_keys(joined: str) -> set[str]:
    return {joined[at : at + KEY_CHARS] for at in range(0, len(joined), KEY_CHARS)}


def placed(receipt: str | None) -> dict[str, list[Any]]:
    return files.load(Path(receipt)).get("placed", {}) if receipt else {}


def survey(root: str, receipt: str, edits: Edits) -> dict[str, str]:
    """The keys, joined, of what need not be put there again, and of what has been touched and must be."""
    intact: list[str] = []
    touched: list[str] = []
    moved: set[str] = set()
    for path, (key, *dates) in placed(receipt).items():
        try:
            same = not (moved and path.rpartition("/")[0] in moved) and _dates(f"{root}/{path}") == dates
        except OSError:
            same = False
        (intact if same or (dates and edits.stand_at(path)) else touched).append(key)
        if not same and not dates:
            moved.add(path)
    return {"intact": "".join(intact), "touched": "".join(touched)}


def record(root: str, receipt: str, entries: dict[str, list[Any]], removed: Iterable[str]) -> None:
    with files.locked(Path(receipt + ".lock")):
        known = placed(receipt)
        for path in removed:
            known.pop(path, None)
        known.update(
            (path, [key_of(path, entry), *_dates(f"{root}/{path}")]) for path, entry in entries.items()
        )
        # Sorted, parents come before their children, which `survey` relies on.
        files.save(Path(receipt), {"placed": dict(sorted(known.items()))})


def _dates(path: str) -> list[int]:
    status = os.lstat(path)
    return [] if stat.S_ISDIR(status.st_mode) else [status.st_mtime_ns, status.st_ctime_ns]
