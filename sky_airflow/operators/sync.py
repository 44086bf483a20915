import os
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from airflow.sdk import XComArg

from sky_airflow.operators import assets
from sky_airflow.operators.links import BucketLink, RunLink, bucket_url
from sky_airflow.operators.on_cluster import DEFAULT_RECOVERIES, OnCluster, recovering
from sky_airflow.operators.wiring import companions
from sky_airflow.spec import address, units
from sky_airflow.spec.errors import InputError
from sky_airflow.spec.storage import Storage, read_mode

if TYPE_CHECKING:
    from sky_airflow.lifecycle.attempt import Attempt
    from sky_airflow.lifecycle.history import Preparation
    from sky_airflow.operators.turn import TaskAttempt
    from sky_airflow.spec.cluster import Cluster


class StorageSyncOperator(OnCluster):
    """Copies a file, or a folder's contents, and succeeds only when the bytes are there and checked.

    `s3://` and `gs://` are buckets and `file://` is the Airflow worker. Anything else is a path on the
    nodes, relative to the working folder. Data goes to every node, and comes from all as one tree.

    :param cluster: Not needed if neither end is on the nodes.
    :param source: An address, which may be a glob, or a `Storage`, whose bucket is first created and filled.
    :param destination: An address, or a `Storage`, whose bucket is first created.
    :param mode: `COPY`, or for a bucket as source also `MOUNT` or `MOUNT_CACHED`.
    :param interval: Have the nodes upload on this period and when each job ends. Put the task before the job.
    :param resume: With `interval`, first fetch all that the destination holds, even from earlier runs.
    :param delete: Also remove from `destination` whatever `source` lacks.
    :param include: Patterns, as in .gitignore. Only the files that match are copied.
    :param exclude: Patterns of files to leave out.
    :param all_nodes: True saves each node into `rank-<n>/`. False saves rank 0 and gives up the others.
    :param missing_ok: A source that is absent or empty is no failure.
    """

    template_fields = (
        *("source", "destination", "mode", "interval", "resume", "delete", "include", "exclude", "all_nodes"),
        *("missing_ok", "aws_conn_id", "gcp_conn_id"),
    )
    operator_extra_links = (RunLink(), BucketLink())
    kind = "sync"
    ui_color = "#fff1c9"
    runs_jobs = True
    needs_cluster = False

    def __init__(
        self,
        *,
        source: str | os.PathLike[str] | Storage,
        destination: str | os.PathLike[str] | Storage,
        cluster: Any = None,
        mode: str | None = None,
        interval: units.Duration | None = None,
        resume: bool | str = False,
        delete: bool | str = False,
        include: str | Sequence[str] = (),
        exclude: str | Sequence[str] = (),
        all_nodes: bool | str | None = None,
        missing_ok: bool | str = False,
        **kwargs: Any,
    ) -> None:
        # Wiring reads these two.
        self.destination = destination
        self.interval = interval
        super().__init__(cluster=cluster, **kwargs)
        self.source = source
        self.mode = mode or (source.mode if isinstance(source, Storage) else "COPY")
        self.resume = resume
        self.delete = delete
        self.include = include
        self.exclude = exclude
        self.all_nodes = all_nodes
        self.missing_ok = missing_ok
        XComArg.apply_upstream_relationship(
            self, [vars(end) for end in (source, destination) if isinstance(end, Storage)]
        )

    async def perform(self, attempt: "TaskAttempt", context: Any) -> dict[str, Any]:
        from sky_airflow.lifecycle.recovery import with_outputs
        from sky_airflow.lifecycle.sync import bucket_of, sync
        from sky_airflow.operators.outputs import declared_as
        from sky_airflow.spec.sync import Sync

        options: dict[str, Any] = {
            "mode": read_mode(self.mode),
            "interval_s": None if self.interval is None else units.seconds(self.interval, "interval"),
            **{name: units.flag(getattr(self, name), name) for name in ("resume", "delete", "missing_ok")},
            "all_nodes": None
            if self.all_nodes in (None, "", "None")
            else units.flag(self.all_nodes, "all_nodes"),
            "declared_as": declared_as(self, attempt.owner, context),
            **{name: patterns(getattr(self, name), name) for name in ("include", "exclude")},
        }

        if self.interval is not None:
            self._require_a_later_job()

        async def act(part: "Attempt", cluster: "Cluster | None", history: object = None) -> dict[str, Any]:
            # Named in the address, a connection holds for whichever task renews the credentials later.
            chosen = {**attempt.site.conn_ids, **self.conn_ids}
            for cloud, name in chosen.items():
                if name is None and attempt.site.conn_ids[cloud] and attempt.site.has_credentials(cloud):
                    raise InputError(
                        f"{cloud}_conn_id cannot be None here, since the cluster has a connection."
                    )
            conn_ids = {
                cloud: name for cloud, name in chosen.items() if name and name != attempt.site.conn_ids[cloud]
            }
            ends = {}
            for name, end in (("source", self.source), ("destination", self.destination)):
                if isinstance(end, Storage):
                    ends[name] = await bucket_of(part, cluster, end, self.dag_folder, conn_ids)
                else:
                    ends[name] = address.parse(end, name, self.dag_folder).through(conn_ids)
            self.outside_url = next((bucket_url(end) for end in reversed(ends.values()) if end.bucket), "")
            return await sync(part, cluster, Sync.model_validate({**ends, **options}))

        if self.cluster:
            saves = (
                isinstance(self.source, str | os.PathLike)
                and "://" not in str(self.source)
                and self.interval is None
            )
            keeping = partial(with_outputs, all_nodes=options["all_nodes"])
            outcome = await self.on_cluster(
                attempt, context, act, keeping if saves else recovering(DEFAULT_RECOVERIES)
            )
        else:
            outcome = {name: value for name, value in (await act(attempt, None)).items() if name != "record"}
            attempt.report.update(outcome)
        if "://" in outcome["destination"] and outcome["files"]:
            results = [
                record["result"] for _, record in attempt.done.get("records", []) if "result" in record
            ]
            assets.emit(self, context, [outcome["destination"]], results[-1] if results else None)
        return outcome

    def _require_a_later_job(self) -> None:
        task = self.dag.get_task(self.task_id)
        jobs = {other.task_id for other in companions(task) if other.operator_class.is_job}
        if jobs and not jobs & task.get_flat_relative_ids(upstream=False):
            raise InputError(
                f"With an interval, {self.task_id} uploads while later jobs run, and no job comes after it. "
                f"Write {self.task_id} >> {min(jobs)}, or leave out interval to copy once."
            )

    @classmethod
    def recall(cls, task: Any, record: dict[str, Any], context: Any) -> "Preparation":
        from sky_airflow.lifecycle.sync import recall_sync

        return recall_sync(task.task_id, record)


def patterns(value: Any, name: str) -> tuple[str, ...]:
    items = [value] if isinstance(value, str) else value or []
    if not isinstance(items, list | tuple) or not all(
        isinstance(item, str) and item.strip("/ ") for item in items
    ):
        raise InputError(f"{name} must be a pattern such as '*.pt', or a list of them, not {value!r}.")
    if any(item.startswith("!") for item in items):
        raise InputError(
            f"A pattern in {name} cannot start with '!'. Use include and exclude together instead."
        )
    return tuple(items)
