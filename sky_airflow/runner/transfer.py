"""Copies to, from and between buckets. We decide what has to move, and rclone moves it."""

from __future__ import annotations

import datetime
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Callable, Collection, NamedTuple, TypeVar

from .manifest import IF_OPTIONAL, parents_of
from .node import make_room
from .patterns import Matcher, Patterns
from .transfer_bucket import Bucket, is_bookkeeping, is_plain
from .transfer_calls import PARTIAL, Hiccup, Mismatch, call
from .transfer_folder import AT_ONCE, Entries, Folder, amount
from .wire import Refusal

#: How long a store may be out of reach before a transfer fails.
OUTAGE_S = 60.0
REPORT_EVERY_S = 5.0

_COPY_OPTIONS = (
    f"--transfers={AT_ONCE} --no-check-dest --partial-suffix={PARTIAL} --low-level-retries=10"
    " --use-server-modtime --buffer-size=0 --max-buffer-memory=512M"
    " --multi-thread-cutoff=64M --multi-thread-chunk-size=32M --multi-thread-streams=8"
    " --s3-no-head --s3-upload-cutoff=64M --s3-chunk-size=16M --s3-upload-concurrency=8"
)

T = TypeVar("T")


class End(NamedTuple):
    """A local path or, with a grant's folder, a key or prefix in that grant's bucket."""

    path: str
    grant: Path | None = None


def transfer(
    program: str | Path,
    source: End,
    destination: End,
    *,
    delete: bool = False,
    patterns: Patterns | None = None,
    only: Collection[str] | None = None,
    spare: Collection[str] = (),
    missing_ok: bool = False,
    say: Callable[[str], None] = print,
) -> dict[str, int]:
    """Make the destination hold the source's files. Returns how much that is, and how much was sent.

    `only` names the files to copy, and `spare` those at the destination that `delete` leaves too.
    """
    copy = _Copy(str(program), source, destination, say)
    return copy.bear(lambda: copy.run(delete, Matcher(patterns), only, set(spare), missing_ok))


def newest(program: str | Path, end: End) -> float:
    """When, by the store's clock, an object under this prefix last changed. 0 if there is none."""
    assert end.grant
    bucket = Bucket(str(program), end.grant, end.path)
    return max(patiently(bucket.server_times, lambda line: None).values(), default=0.0)


def send(program: str, source: End, destination: End, entries: Entries, say: Callable[[str], None]) -> None:
    """One try at copying these files, with no look at either end. Within one grant, the store does it."""
    if entries:
        copy = _Copy(program, source, destination, say)
        copy.start_counting(entries)
        copy.send(entries)


def patiently(step: Callable[[], T], say: Callable[[str], None]) -> T:
    return _Patience(say).bear(step)


def name_problem(name: str) -> str | None:
    if name and not is_plain(name):
        return "is not a path inside the destination"
    if name.encode(errors="replace").decode() != name:
        return "is not UTF-8, as an object's name must be"
    return None


class _Patience:
    """Repeats a step until it has gone on failing, and getting no further, for OUTAGE_S."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._least_left = float("inf")
        self._failing_since: float | None = None

    def bear(self, step: Callable[[], T]) -> T:
        while True:
            try:
                return step()
            except Hiccup as hiccup:
                if self._failing_since is None:
                    self._failing_since = time.monotonic()
                    self._say(f"{hiccup}. Trying again.")
                failing_for = time.monotonic() - self._failing_since
                if failing_for > OUTAGE_S:
                    raise Refusal(f"{hiccup}. Gave up after {failing_for:.0f} s.") from None
                time.sleep(min(0.2 + failing_for / 4, 5))

    def note(self, bytes_left: float) -> None:
        if bytes_left < self._least_left:
            self._least_left, self._failing_since = bytes_left, None


class _Copy:
    def __init__(self, program: str, source: End, destination: End, say: Callable[[str], None]) -> None:
        self.program, self.say, self.patience = program, say, _Patience(say)
        self.source, self.asked_for = (
            Bucket(program, end.grant, end.path) if end.grant else Folder(end.path)
            for end in (source, destination)
        )
        self.destination = self.asked_for
        self.name = os.path.basename(source.path)
        self.failure = f"Cannot copy {self.source.label} to {self.destination.label}"
        self.sent: Entries = {}

    def bear(self, step: Callable[[], T]) -> T:
        try:
            return self.patience.bear(step)
        except OSError as error:
            raise Refusal(f"{self.failure}: {error}.", "input") from None

    def run(
        self, delete: bool, wanted: Matcher, only: Collection[str] | None, spare: set[str], missing_ok: bool
    ) -> dict[str, int]:
        """One try, from a fresh look at both ends."""
        offered = self.source.offer(wanted, self.say)
        if offered and only is not None:
            offered = {name: offered[name] for name in only if name in offered}
        if not offered:
            if missing_ok:
                return self._summary({})
            what = "does not exist, or is an empty prefix" if offered is None else "has no files to copy"
            raise Refusal(
                f"{self.source.label} {what}.{' Nothing was deleted.' * delete} {IF_OPTIONAL}", "input"
            )
        if "" in offered:
            delete = False
            if self.asked_for.is_folder:
                self.destination = self.asked_for.child(self.name)
        destination = self.destination
        self._refuse_overlap(offered)
        offered = self._with_valid_names(offered)
        present = destination.holdings(offered, everything=delete)
        extras = present.keys() - offered.keys() - spare if delete else set()
        doomed = {name for name in extras if wanted(name) and is_plain(name) and not is_bookkeeping(name)}
        pending = self._differing(offered, present)
        self.start_counting(pending)
        if pending:
            if isinstance(destination, Folder):
                make_room(os.path.dirname(destination.root) if "" in pending else destination.root)
                destination.make_way(pending, present, doomed)
            self.sent.update(pending)
            self.send(pending)
        destination.remove(doomed)
        return self._summary(offered)

    def _summary(self, copied: Entries) -> dict[str, int]:
        sent = {name: entry for name, entry in self.sent.items() if name in copied}
        return {
            "files": len(copied),
            "bytes": _size(copied),
            "sent_files": len(sent),
            "sent_bytes": _size(sent),
        }

    def _refuse_overlap(self, offered: Entries) -> None:
        one, other = self.source, self.destination
        if isinstance(one, Bucket) and isinstance(other, Bucket) and one.identity == other.identity:
            outer, inner = sorted((end.key and end.key + "/" for end in (one, other)), key=len)
            if inner.startswith(outer) and "" not in offered:
                raise Refusal(f"{self.failure}: one lies inside the other. Choose another prefix.", "input")

    def _with_valid_names(self, offered: Entries) -> Entries:
        folders = parents_of(offered) if isinstance(self.destination, Folder) else set()
        # Some tools mark a folder with an empty object.
        valid = {name: entry for name, entry in offered.items() if entry.size or name not in folders}
        for name in valid:
            if problem := "is both an object and a folder" if name in folders else name_problem(name):
                raise Refusal(f"{self.failure}: {name!r} {problem}. Rename it, or `exclude` it.", "input")
        return valid

    def _differing(self, offered: Entries, present: Entries) -> Entries:
        alike = {n: entry for n, entry in offered.items() if n in present and present[n].size == entry.size}
        equal = {name for name, entry in alike.items() if not entry.size}
        unsure = {name: entry for name, entry in alike.items() if name not in equal}
        with ThreadPoolExecutor(2) as pool:
            ours, theirs = pool.map(lambda end: end.md5s(unsure), (self.source, self.destination))
        equal.update(name for name in unsure if ours.get(name) and ours[name] == theirs.get(name))
        if isinstance(self.source, Bucket):
            odd = next((name for name in unsure if ours.get(name) and name not in equal), None)
            if odd is not None and self.source.discover_kms(odd):
                return self._differing(offered, present)
            equal.update(self._dated_alike({n: e for n, e in unsure.items() if not ours.get(n)}, present))
        return {name: entry for name, entry in offered.items() if name not in equal}

    def _dated_alike(self, objects: Entries, present: Entries) -> list[str]:
        """With no MD5 to go by, a copy is known by bearing its object's date, perhaps in whole seconds."""
        if isinstance(self.destination, Bucket):
            dates = self.destination.original_times(objects)
        else:
            dates = {name: present[name].mtime for name in objects}
        return [
            name
            for name, date in dates.items()
            if abs(date - objects[name].mtime) < 1e-3 or date == int(objects[name].mtime)
        ]

    def start_counting(self, pending: Entries) -> None:
        self._total, self._done = _size(pending), 0
        self._began = self._reported = time.monotonic()
        self.patience.note(self._total + len(pending))

    def send(self, entries: Entries) -> None:
        single, source, destination = "" in entries, self.source, self.destination
        buckets = [end for end in (source, destination) if isinstance(end, Bucket)]
        arguments = ["copyto" if single else "copy", source.address(single), destination.address(single)]
        arguments += _COPY_OPTIONS.split()
        if len({end.grant_folder for end in buckets}) > 1:  # Neither grant may do both halves of a copy.
            arguments.append("--disable=Copy")
        if isinstance(source, Bucket):
            arguments += source.finding(entries)
        else:
            arguments += ["--copy-links", "--no-traverse"]
        if isinstance(destination, Bucket) and destination.kind == "s3":
            # S3 checks each request against its Content-MD5 before it accepts it. rclone's own check
            # would hash the file again, and delete a good upload to a bucket that uses KMS.
            arguments.append("--ignore-checksum")
        moved, landed, moved_at = 0, 0, time.monotonic()

        def tick(statistics: dict[str, Any]) -> None:
            nonlocal moved, landed, moved_at
            if statistics["bytes"] > moved or statistics["transfers"] > landed:
                moved, moved_at = max(moved, statistics["bytes"]), time.monotonic()
                landed = statistics["transfers"]
            elif time.monotonic() - moved_at > OUTAGE_S:  # An outage, or rclone is hashing a huge file.
                self._require_answer(buckets)
                moved_at = time.monotonic()
            self._report(min(self._done + moved, self._total))

        names = [] if single else list(entries)
        try:
            call(self.program, [end.grant_folder for end in buckets], arguments, self.failure, names, tick)
        except Mismatch as mismatch:
            if isinstance(source, Bucket) and source.discover_kms("" if single else mismatch.name):
                return self.send(entries)
            raise
        if landed < len(entries):  # rclone passes over a file that has gone.
            raise Hiccup(f"{self.failure}: {len(entries) - landed} of the files could not be found")
        self._done += _size(entries)

    def _require_answer(self, buckets: list[Bucket]) -> None:
        try:
            for bucket in buckets:
                bucket.probe()
        except Hiccup as hiccup:
            raise Refusal(f"{hiccup}. Nothing has moved for {OUTAGE_S:.0f} s.") from None

    def _report(self, done: int) -> None:
        now = time.monotonic()
        if now - self._reported >= REPORT_EVERY_S:
            self._reported, rate = now, done / (now - self._began)
            left = datetime.timedelta(seconds=round((self._total - done) / rate)) if rate else "unknown time"
            self.say(f"{amount(done)} of {amount(self._total)}, {amount(rate)}/s, {left} left")


def _size(entries: Entries) -> int:
    return sum(entry.size for entry in entries.values())
