"""The edges that passing a ProvisionOperator as `cluster` adds, in whatever order tasks are declared."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from airflow.sdk import BaseOperator, TriggerRule
from airflow.sdk.definitions.mappedoperator import MappedOperator, OperatorPartial

from sky_airflow.operators import assets

# One more upstream task that succeeded changes nothing under these rules.
_INDIFFERENT_RULES = (TriggerRule.ALL_DONE, TriggerRule.NONE_FAILED, TriggerRule.NONE_SKIPPED)


@dataclass(frozen=True)
class ProvisionId:
    """Stands for a ProvisionOperator among a mapped task's arguments, which Airflow serialises."""

    task_id: str


class WiringPartial(OperatorPartial):
    """Airflow does not construct a mapped operator until it runs, so expansion has to wire it."""

    def _expand(self, *args: Any, **kwargs: Any) -> MappedOperator:
        task = super()._expand(*args, **kwargs)
        wire(task)
        return task


def cluster_of(task: Any) -> Any:
    """The task's ProvisionOperator or cluster name; None for a task that is not ours."""
    if not hasattr(task.operator_class, "ends_cluster"):
        return None
    cluster = given(task, "cluster")
    return task.dag.get_task(cluster.task_id) if isinstance(cluster, ProvisionId) else cluster


def companions(task: Any) -> Iterator[Any]:
    """The DAG's other tasks on the same cluster."""
    cluster = cluster_of(task)
    for other in task.dag.tasks if cluster else ():
        theirs = cluster_of(other)
        same = theirs == cluster if isinstance(theirs, str) else theirs is cluster
        if same and other.task_id != task.task_id:
            yield other


def wire(task: Any) -> None:
    if task.has_dag():
        _declare_assets(task)
    provision = cluster_of(task)
    if not isinstance(provision, BaseOperator):
        return
    group = provision.get_closest_mapped_task_group()
    if group and group is not task.get_closest_mapped_task_group():
        raise ValueError(f"{task.task_id} must be in the mapped task group that provisions its cluster.")
    ends_cluster = task.operator_class.ends_cluster
    if ends_cluster or task.trigger_rule == TriggerRule.ALL_SUCCESS:
        provision.set_downstream(task)
    elif task.trigger_rule in _INDIFFERENT_RULES:
        _gate(provision).set_downstream(task)
    for other in companions(task):
        if ends_cluster and other.operator_class.ends_cluster:
            raise ValueError(f"{other.task_id} already tears down the cluster of {provision.task_id}.")
        if ends_cluster:
            other.set_downstream(task)
        elif other.operator_class.ends_cluster:
            task.set_downstream(other)


def _declare_assets(task: Any) -> None:
    """A sync that may save something emits an event; for one with an interval, the jobs do."""

    def uploads_periodically(sync: Any) -> bool:
        return sync.operator_class.kind == "sync" and given(sync, "interval") is not None

    if task.operator_class.is_job:
        emitters = [task] * any(map(uploads_periodically, companions(task)))
    elif uploads_periodically(task):
        emitters = [other for other in companions(task) if other.operator_class.is_job]
    else:
        destination = given(task, "destination")
        stays_on_nodes = isinstance(destination, str) and "://" not in destination and "{" not in destination
        emitters = [task] * (task.operator_class.kind == "sync" and not stays_on_nodes)
    for emitter in emitters:
        assets.declare(emitter)


def given(task: Any, name: str) -> Any:
    return task.partial_kwargs.get(name) if isinstance(task, MappedOperator) else getattr(task, name, None)


def is_mapped(task: Any) -> bool:
    return isinstance(task, MappedOperator) or bool(task.get_closest_mapped_task_group())


def is_mapped_over(task: Any, name: str) -> bool:
    """Or may be, if its arguments come from another task as a whole."""
    if not isinstance(task, MappedOperator):
        return False
    mapped = task.expand_input.value
    if isinstance(mapped, list):
        return any(not isinstance(each, Mapping) or name in each for each in mapped)
    return name in mapped if isinstance(mapped, Mapping) else name not in task.partial_kwargs


def may_have(task: Any, name: str) -> bool:
    return given(task, name) is not None or is_mapped_over(task, name)


def _gate(provision: BaseOperator) -> Any:
    """Airflow allows only all_success straight after a setup task, which provision is."""
    from airflow.providers.standard.operators.empty import EmptyOperator

    gate_id = f"{provision.task_id}_ready"
    if not provision.dag.has_task(gate_id):
        provision.set_downstream(EmptyOperator(**beside(provision, "_ready")))
    return provision.dag.get_task(gate_id)


def beside(task: BaseOperator, suffix: str) -> dict[str, Any]:
    """The arguments that put a helper task next to `task`, named after it."""
    group = task.task_group
    name = task.task_id.removeprefix(group.child_id("")) if group else task.task_id
    return {"task_id": name + suffix, "dag": task.dag, "task_group": group, "depends_on_past": False}
