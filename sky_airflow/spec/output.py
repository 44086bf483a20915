"""What a DAG says is to be saved of a job. The job's nodes keep it, for whoever would delete their disks."""

from typing import Literal

from sky_airflow.spec.cluster import Record


class Output(Record):
    #: Names the save in its DAG run.
    sync: str
    task: str
    #: The one instance of a mapped save that is meant, if not all are.
    item: int | None = None
    path: str | None
    #: False if the source depends on tasks that have yet to run, so that `path` is at best a beginning.
    exact: bool = True
    patterns: dict[str, list[str]] | None = None
    all_nodes: bool = True
    #: When the save must have found files, for a successful job. None if it is meant for other jobs.
    expected: Literal["after", "ever"] | None = "after"
    optional: bool = False
    #: The save has an interval, and was armed before this job.
    interval: bool = False
