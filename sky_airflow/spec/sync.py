"""A request to move data, and what came of it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypedDict

from sky_airflow.runner.patterns import split_glob, split_local_glob
from sky_airflow.spec.address import Address
from sky_airflow.spec.cluster import Record
from sky_airflow.spec.errors import InputError


class Moved(TypedDict):
    files: int
    sent_files: int
    sent_bytes: int


class Sync(Record):
    source: Address
    destination: Address
    mode: str = "COPY"
    interval_s: float | None = None
    resume: bool = False
    delete: bool = False
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    #: None merges all the nodes' files, True gives each rank a folder, and False takes rank 0 alone.
    all_nodes: bool | None = None
    missing_ok: bool = False
    #: The rest of a source that had wildcards.
    glob: tuple[str, ...] = ()
    #: How jobs know it among their outputs: its key `sync`, its `task`, and which `item` of its `items`.
    declared_as: dict[str, Any] | None = None
    #: With an interval: names this series of uploads in the bucket.
    upload_id: str | None = None
    #: With an interval: an object later than this, by the bucket's clock, was uploaded by this DAG run.
    ours_after: float | None = None

    @property
    def patterns(self) -> dict[str, list[str]] | None:
        given = {"include": list(self.include), "exclude": list(self.exclude)}
        if self.glob:
            return {**given, "glob": list(self.glob)}
        return given if self.include or self.exclude else None

    @property
    def is_copy(self) -> bool:
        """Whether it is over when its task is, unlike a mount or a periodic upload."""
        return self.mode == "COPY" and self.interval_s is None

    def unglobbed(self) -> "Sync":
        """With a folder in place of a source that has wildcards. The nodes do this for their own paths."""
        if self.source.kind == "nodes" or self.mode != "COPY":
            return self
        path, patterns = (
            split_glob(self.source.path, None, "*")
            if self.source.bucket
            else split_local_glob(self.source.path, None)
        )
        glob = tuple((patterns or {}).get("glob", ()))
        return self.model_copy(update={"source": replace(self.source, path=path), "glob": glob})

    def check(self) -> None:
        source, destination = self.source, self.destination
        inbound, outbound = (
            source.bucket and destination.kind == "nodes",
            source.kind == "nodes" and destination.bucket,
        )
        rules = {
            "source and destination are both on the nodes. For the Airflow worker, write file://<path>.": (
                source.kind == destination.kind == "nodes"
            ),
            "source and destination are both on the worker.": source.kind == destination.kind == "worker",
            "source and destination are the same.": source == destination,
            f"mode {self.mode} needs a bucket as source and a path on the nodes as destination.": (
                self.mode != "COPY" and not inbound
            ),
            f"mode {self.mode} shows the bucket as it is: delete, include and exclude need COPY.": (
                self.mode != "COPY" and (self.delete or self.patterns)
            ),
            "interval needs a path on the nodes as source and a bucket as destination.": (
                self.interval_s is not None and not outbound
            ),
            "interval must be at least a second.": self.interval_s is not None and self.interval_s < 1,
            "resume restores the folder of a sync that has an interval.": self.resume
            and self.interval_s is None,
            f"mode {self.mode} shows even an empty bucket, so missing_ok needs COPY.": (
                self.mode != "COPY" and self.missing_ok
            ),
            "all_nodes is for outputs. Data that goes to the nodes always goes to all of them.": (
                self.all_nodes and source.kind != "nodes"
            ),
        }
        for message, broken in rules.items():
            if broken:
                raise InputError(message)


def describe(moves: Sequence[Moved]) -> str:
    import humanize

    most = max(moves, key=lambda moved: moved["sent_bytes"])
    each = f", at most, for each of {len(moves)} nodes" if len(moves) > 1 else ""
    files = f"{most['files']} file{'s' * (most['files'] != 1)}"
    return f"{files}, {most['sent_files']} sent ({humanize.naturalsize(most['sent_bytes'])}){each}"


def how_to_mend(task: str) -> str:
    """For a save that has found nothing of its job's."""
    return (
        f"If the source is wrong, correct it and clear {task}. If the job may write nothing there, pass "
        "missing_ok=True; teardown then deletes any model that lies under another name."
    )
