import dataclasses
from collections.abc import Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from airflow.sdk import BaseOperator, TriggerRule
from airflow.sdk.exceptions import AirflowFailException, XComNotFound
from jinja2 import TemplateError

from sky_airflow.operators.on_cluster import OnCluster, provision_index
from sky_airflow.operators.outputs import is_service, is_set, outbound_syncs
from sky_airflow.operators.provision import ProvisionOperator
from sky_airflow.operators.result import ResultOperator
from sky_airflow.operators.run_states import RunStates
from sky_airflow.operators.wiring import ProvisionId, beside, companions
from sky_airflow.spec import units
from sky_airflow.spec.errors import Disconnected, HostsDown, InputError, Undefined
from sky_airflow.spec.resources import Resources

if TYPE_CHECKING:
    from sky_airflow.lifecycle.teardown import Teardown
    from sky_airflow.operators.turn import TaskAttempt

_NEEDS_SUCCESS = (TriggerRule.ALL_SUCCESS, TriggerRule.NONE_FAILED, TriggerRule.NONE_FAILED_MIN_ONE_SUCCESS)
# These may come from default_args, and would hold a teardown back or cut it short.
_UNHINDERED = {"depends_on_past": False, "wait_for_downstream": False, "execution_timeout": None}
_SEEN_KEY = "sky_detached_jobs_that_succeeded"
_STOPS_PROVISION_TOO = (InputError, AirflowFailException, TemplateError, XComNotFound)


class TeardownOperator(OnCluster):
    """Removes the cluster, whatever happened before, unless it holds the only copy of an output.

    It also adds the task `<task_id>_result`, which turns the run red if any phase failed.

    :param linger: How long to leave the cluster up first, so that someone can look around.
    :param force: Wait for no job and keep no output.
    """

    template_fields = ("linger", "force")
    kind = "teardown"
    ui_color = "#ffdcd6"
    ends_cluster = True
    _result_id: str | None = None

    def __init__(
        self, *, linger: units.Duration | None = None, force: bool | str = False, **kwargs: Any
    ) -> None:
        super().__init__(**{**kwargs, **_UNHINDERED})
        self.linger = linger
        self.force = force
        if self.has_dag() and not isinstance(self.cluster, ProvisionId):
            self._add_result()

    @classmethod
    def partial(cls, **kwargs: Any) -> Any:
        raise TypeError("A teardown cannot be mapped by itself. Map a task group that holds all the phases.")

    async def perform(self, attempt: "TaskAttempt", context: Any) -> dict[str, Any]:
        from sky_airflow.lifecycle import nodes
        from sky_airflow.lifecycle.teardown import Teardown, tear_down

        known, site = self.known_cluster(attempt, context), attempt.site
        try:
            cluster_id, name, hardware = self._identity(attempt, context, known)
            places = nodes.placed(site, hardware)
        except Exception as error:
            if not (known or isinstance(error, _STOPS_PROVISION_TOO)):
                raise
            if not known:
                self.log.info("Nothing can have been created: %s", error)
                return {"removed": 0, "kept": 0}
            cluster_id, name, places = known.id, known.request.name, []
        if known:
            site.conn_ids.update(known.request.conn_ids)
            cluster_id, places = (
                known.id,
                [*places, *(Resources(cloud=node.cloud, region=node.region) for node in known.nodes)],
            )
        wish = self._with_run_states(
            Teardown(cluster_id, places, known.nodes if known else (), is_shared=bool(name)),
            attempt,
            context,
        )
        try:
            summary = await tear_down(attempt, wish)
        except (HostsDown, Undefined) as error:
            # If provision never reached them either, the address is wrong and retries will not mend it.
            raise (Disconnected if known else InputError)(str(error)) from None
        failure, attempt.report["notice"] = summary.pop("failure"), summary.pop("notice")
        attempt.report.update(summary, cluster_id=cluster_id)
        if failure:
            raise InputError(failure)
        return summary

    def set_downstream(self, task_or_task_list: Any, edge_modifier: Any = None) -> None:
        super().set_downstream(task_or_task_list, edge_modifier)
        for other in task_or_task_list if isinstance(task_or_task_list, Sequence) else [task_or_task_list]:
            self.update_relative(other, upstream=False)

    def update_relative(self, other: Any, upstream: bool = True, edge_modifier: Any = None) -> None:
        """What follows a teardown also follows its result, so that it does not start after a failed job."""
        if self._result_id and not upstream:
            followers = [
                task for task in other.roots if getattr(task, "trigger_rule", None) in _NEEDS_SUCCESS
            ]
            if followers:
                self.dag.get_task(self._result_id).set_downstream(followers)

    def _add_result(self) -> None:
        provisions = [self.cluster] if isinstance(self.cluster, ProvisionOperator) else []
        result = ResultOperator(
            teardown_id=self.task_id,
            retries=3,  # For a dead worker or an outage. Its own verdict is never retried.
            retry_delay=timedelta(seconds=10),
            wait_for_downstream=False,
            **beside(self, "_result"),
        )
        # Tied to provision like the teardown, it is cleared whenever a phase is.
        self.as_teardown(setups=provisions)
        result.as_teardown(setups=provisions, on_failure_fail_dagrun=True)
        self.trigger_rule = result.trigger_rule = TriggerRule.ALL_DONE
        self.set_downstream(result)
        self._result_id = result.task_id

    def _identity(
        self, attempt: "TaskAttempt", context: Any, known: object
    ) -> tuple[str, str | None, Sequence[Resources]]:
        """Worked out from the DAG, as provision did, so that it holds even if provision died half way."""
        from sky_airflow.spec.cluster import cluster_id

        if isinstance(self.cluster, BaseOperator):
            provision: Any = self.cluster.rendered_for(context)
            owner = {
                **attempt.owner,
                "task_id": provision.task_id,
                "map_index": provision_index(provision, attempt),
            }
            request = provision.request(attempt.site, owner)
            attempt.site.conn_ids.update(request.conn_ids)
            return request.id, request.name, request.hardware
        name = self.cluster_name(context).strip()
        return cluster_id(attempt.site.settings.deployment, name, {}), name, [] if known else [Resources()]

    def _with_run_states(self, wish: "Teardown", attempt: "TaskAttempt", context: Any) -> "Teardown":
        from sky_airflow.operators.records import records_before

        states, owner = RunStates(self, context["ti"]), attempt.owner

        def is_leftover(job: dict[str, Any]) -> bool:
            theirs = job["owner"] or {}
            same_run = all(theirs.get(key) == owner[key] for key in ("dag_id", "run_id"))
            return same_run and states.has_finished(theirs["task_id"], theirs["map_index"])

        jobs = [task for task in companions(self) if task.operator_class.is_job]
        detached = any(is_set(job, "detach", context) and not is_service(job, context) for job in jobs)
        records = records_before(self, context["ti"]) if detached else []
        started = {record["job_id"]: record["ranks"] for _, record in records if record.get("detached")}
        # A retry must not take machines that an earlier try removed for lost ones.
        store = context["task_state_store"]
        if started and store.get(_SEEN_KEY) == sorted(started):
            started = {}
        linger_s = units.seconds(self.linger or 0, "linger")
        force = units.flag(self.force, "force")
        return dataclasses.replace(
            wish,
            is_leftover=is_leftover,
            sources=[path for _, path, _ in outbound_syncs(self, context) if path],
            detached=detached,
            detached_jobs=started,
            on_jobs_succeeded=lambda: store.set(_SEEN_KEY, sorted(started)) if started else None,
            linger_s=linger_s,
            force=force,
        )
