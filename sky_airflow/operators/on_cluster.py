"""The base of the operators that take a `cluster`."""

import functools
import json
import os
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from airflow.sdk import BaseOperator
from airflow.sdk.bases.operator import get_merged_defaults
from airflow.sdk.definitions._internal.contextmanager import DagContext, TaskGroupContext

from sky_airflow.operators.phase import Phase, spare_retries
from sky_airflow.operators.provision import ProvisionOperator
from sky_airflow.operators.rendering import Renderer
from sky_airflow.operators.wiring import ProvisionId, WiringPartial, cluster_of, companions, may_have, wire
from sky_airflow.spec import units
from sky_airflow.spec.errors import InputError

if TYPE_CHECKING:
    from sky_airflow.lifecycle.history import EarlierJob, History, Preparation
    from sky_airflow.lifecycle.recovery import Action
    from sky_airflow.lifecycle.workdir import Code
    from sky_airflow.operators.turn import TaskAttempt
    from sky_airflow.spec.cluster import Cluster

    #: An Action that also takes the `history`.
    Act = Callable[..., Awaitable[dict[str, Any]]]
    Recover = Callable[[TaskAttempt, Cluster, History, Action[Any]], Awaitable[Any]]

DEFAULT_RECOVERIES = 10


class OnCluster(Phase):
    """
    :param cluster: A ProvisionOperator, which then runs before this task while its teardown runs
        after it; or the `cluster_name` of a cluster that exists.
    """

    ends_cluster: ClassVar[bool] = False
    is_job: ClassVar[bool] = False
    needs_cluster: ClassVar[bool] = True

    def __init__(self, *, cluster: ProvisionOperator | str | None, **kwargs: Any) -> None:
        self._check(cluster)
        if isinstance(cluster, ProvisionOperator):
            kwargs.setdefault("dag", cluster.dag)
        self.cluster = cluster
        super().__init__(**kwargs)
        if not isinstance(cluster, ProvisionId):
            wire(self)

    @classmethod
    def partial(cls, **kwargs: Any) -> WiringPartial:
        stock = super().partial(**cls.for_mapping(kwargs))
        stock._expand_called = True  # Or Airflow would warn that it was never expanded.
        return WiringPartial(operator_class=cls, kwargs=stock.kwargs, params=stock.params)

    @classmethod
    def for_mapping(cls, kwargs: dict[str, Any]) -> dict[str, Any]:
        """The arguments as a mapped task must hold them."""
        dag = kwargs.get("dag") or DagContext.get_current()
        group = kwargs.get("task_group") or TaskGroupContext.get_current(dag)
        defaults, _ = get_merged_defaults(dag, group, None, kwargs.get("default_args"))
        # Airflow passes a mapped task only the default_args that every operator has.
        kwargs = {
            **{
                key: defaults[key]
                for key in ("cluster", "deferrable", "aws_conn_id", "gcp_conn_id")
                if key in defaults
            },
            **kwargs,
        }
        cls._check(cluster := kwargs.get("cluster"))
        if isinstance(cluster, ProvisionOperator):
            kwargs = {"dag": cluster.dag, **kwargs, "cluster": ProvisionId(cluster.task_id)}
        return {**kwargs, **spare_retries({**defaults, **kwargs})}

    def known_cluster(self, attempt: "TaskAttempt", context: Any) -> "Cluster | None":
        """The description that provision left. The machines may have changed since."""
        from sky_airflow.spec.cluster import Cluster, name_key

        provision, ti = cluster_of(self), context["ti"]
        if isinstance(provision, BaseOperator):
            description = ti.xcom_pull(
                task_ids=provision.task_id, map_indexes=provision_index(provision, attempt)
            )
        else:
            description = json.loads(attempt.site.load(name_key(self.cluster_name(context))) or "null")
        return description and Cluster.model_validate(description)

    @classmethod
    def recall(cls, task: Any, record: dict[str, Any], context: Any) -> "Preparation | EarlierJob":
        """What a finished task of this class did, from the record that it left."""
        raise NotImplementedError

    async def on_cluster(
        self, attempt: "TaskAttempt", context: Any, act: "Act", recover: "Recover"
    ) -> dict[str, Any]:
        """Run `act` under `recover`, and leave its record in XCom."""
        from sky_airflow.operators.records import RECORD_KEY, history_of, records_before
        from sky_airflow.spec.cluster import Cluster

        async def read_records() -> list[Any]:
            return records_before(self.dag.get_task(self.task_id), context["ti"])

        async def look_up() -> dict[str, Any]:
            if cluster := self.known_cluster(attempt, context):
                return cluster.plain()
            if isinstance(provision := cluster_of(self), BaseOperator):
                raise InputError(f"The task {provision.task_id} has not made the cluster. Clear it first.")
            name = self.cluster_name(context)
            raise InputError(
                f"There is no cluster {name!r}. Make it with ProvisionOperator(cluster_name={name!r})."
            )

        known = Cluster.model_validate(await attempt.once("cluster", look_up))
        attempt.site.conn_ids.update(known.request.conn_ids)
        attempt.report["cluster_id"] = known.id
        history = history_of(self, context, await attempt.once("records", read_records))
        attempt.is_guest = known.is_shared and self._brings_nothing()
        outcome = await recover(attempt, known, history, functools.partial(act, history=history))
        if record := outcome.pop("record"):
            context["ti"].xcom_push(RECORD_KEY, record)
        attempt.report.update(outcome)
        return outcome

    def cluster_name(self, context: Any) -> str:
        return Renderer(self, context, set())(self.cluster)

    def _brings_nothing(self) -> bool:
        """Whether the DAG only works on what is there. If it only names the cluster, just code counts."""
        task: Any = self.dag.get_task(self.task_id)
        tasks = [task, *companions(task)]
        prepares = any(each.operator_class.kind in ("setup", "sync") for each in tasks)
        return not (
            any(may_have(each, "workdir") for each in tasks)
            or (prepares and not isinstance(cluster_of(task), str))
        )

    @classmethod
    def _check(cls, cluster: object) -> None:
        if not isinstance(cluster, ProvisionOperator | ProvisionId | str) and (
            cls.needs_cluster or cluster is not None
        ):
            raise TypeError(
                f"cluster must be a ProvisionOperator or a cluster's name, not {type(cluster).__name__}. "
                "For a cluster per item, map a task group that holds all the phases."
            )


def provision_index(provision: BaseOperator, attempt: "TaskAttempt") -> int:
    return attempt.owner["map_index"] if provision.get_closest_mapped_task_group() else -1


def code_of(task: Any, workdir: Any, earlier: Any = None) -> "Code | None":
    from sky_airflow.lifecycle.workdir import Code

    if workdir is None or isinstance(workdir, Mapping):
        return None if workdir is None else Code(workdir, earlier)
    if not isinstance(workdir, str | os.PathLike) or not str(workdir).strip():
        raise InputError(f"workdir must be a folder or {{'url': ..., 'ref': ...}}, not {workdir!r}.")
    return Code(Path(os.path.normpath(Path(task.dag.fileloc).parent / Path(workdir).expanduser())), earlier)


def recovering(limit: Any) -> "Recover":
    from sky_airflow.lifecycle.recovery import with_recovery

    return functools.partial(with_recovery, limit=int(units.number(limit, "max_recoveries")))
