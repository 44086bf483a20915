"""What the DAG says should be saved from a cluster."""

import contextlib
import os
import posixpath
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from airflow.sdk.definitions.mappedoperator import MappedOperator

from sky_airflow.operators.rendering import Renderer, context_for
from sky_airflow.operators.sync import StorageSyncOperator, patterns
from sky_airflow.operators.wiring import cluster_of, companions, given, is_mapped, is_mapped_over
from sky_airflow.spec.errors import InputError
from sky_airflow.spec.resources import is_template
from sky_airflow.spec.storage import Storage

if TYPE_CHECKING:
    from sky_airflow.spec.output import Output


def outputs_of(job: Any, owner: dict[str, Any], context: Any) -> "list[Output]":
    """The outbound syncs that are meant for this job: all but the plain copies that come before it."""
    from sky_airflow.spec.output import Output

    earlier = job.get_flat_relative_ids(upstream=True)
    return [
        Output(
            sync=sync_key(owner, sync),
            task=sync.task_id,
            item=owner["map_index"] if _goes_item_by_item(job, sync, context) else None,
            path=path,
            exact=is_exact and _is_settled(sync, "include") and _is_settled(sync, "exclude"),
            patterns=_patterns(sync, context),
            all_nodes=str(argument(sync, "all_nodes", context)).strip().lower() != "false",
            expected=_expectation(job, sync, context),
            optional=is_set(sync, "missing_ok", context),
            interval=sync.task_id in earlier,
        )
        for sync, path, is_exact in outbound_syncs(job, context)
        if sync.task_id not in earlier or is_set(sync, "interval", context)
    ]


def later_jobs(job: Any, context: Any) -> list[str] | None:
    """The cluster's jobs that may run beside or after this one. None if this is its only job."""
    job = job.dag.get_task(job.task_id)
    others, provision = [task for task in companions(job) if task.operator_class.is_job], cluster_of(job)
    shares_cluster = (
        isinstance(provision, str)
        or job.get_closest_mapped_task_group() is not provision.get_closest_mapped_task_group()
    )
    if not (others or shares_cluster or isinstance(job, MappedOperator)):
        return None
    earlier = job.get_flat_relative_ids(upstream=True)
    return [task.task_id for task in others if task.task_id not in earlier and not is_service(task, context)]


def declared_as(sync: Any, owner: dict[str, Any], context: Any) -> dict[str, Any] | None:
    """How jobs know this sync among their outputs, if they may have taken it for one."""
    if not sync.cluster or not _may_be_outbound(sync.dag.get_task(sync.task_id), sync.source):
        return None
    is_mapped, ti = owner["map_index"] >= 0, context["ti"]
    items = ti.get_ti_count(ti.dag_id, task_ids=[ti.task_id], run_ids=[ti.run_id]) if is_mapped else 1
    return {"sync": sync_key(owner, sync), "task": sync.task_id, "item": owner["map_index"], "items": items}


def outbound_syncs(task: Any, context: Any) -> Iterator[tuple[Any, str | None, bool]]:
    """The syncs that may take data off the cluster, what is known of each path, and if that is all."""
    for sync in syncs_beside(task):
        is_settled, written = _is_settled(sync, "source"), given(sync, "source")
        source = argument(sync, "source", context) if is_settled else None
        if _may_be_outbound(sync, source):
            beginning = posixpath.dirname(re.split(r"\{[{%]", written)[0]) if isinstance(written, str) else ""
            yield sync, str(source or beginning).strip() or None, bool(source)


def _may_be_outbound(sync: Any, rendered_source: Any) -> bool:
    source, destination = given(sync, "source"), given(sync, "destination")
    if _is_settled(sync, "source") and rendered_source is not None:
        source = rendered_source
    is_elsewhere = isinstance(source, Storage) or "://" in str(source).partition("{")[0]
    beginning = str(destination).partition("{")[0] if isinstance(destination, str | os.PathLike) else ""
    to_nodes = bool(beginning) and ":" not in beginning
    # With both ends on the nodes, someone forgot the destination's scheme.
    return not is_elsewhere and not (to_nodes and not _is_settled(sync, "source"))


def _is_settled(sync: Any, name: str) -> bool:
    """Whether the argument reads the same in every task of the run, unlike one that is made of XComs."""
    value = given(sync, name)
    if is_mapped_over(sync, name):
        return False
    return not any(
        is_template(each)
        and (
            re.search(r"\b(ti|task_instance|map_index)\b", each)
            if isinstance(each, str)
            else not _is_constant(each)
        )
        for each in (value if isinstance(value, list | tuple) else [value])
    )


def _is_constant(value: Any) -> bool:
    return type(value).__name__ in ("LiteralValue", "DagParam")


def _goes_item_by_item(job: Any, sync: Any, context: Any) -> bool:
    """As Airflow pairs them in a mapped task group. A mapped `interval` also goes with its index."""
    group = job.get_closest_mapped_task_group()
    if group and group is sync.get_closest_mapped_task_group():
        return True
    return context["ti"].map_index not in (None, -1) and is_mapped(sync) and is_set(sync, "interval", context)


def _expectation(job: Any, sync: Any, context: Any) -> Any:
    """When the sync must have found files. One that belongs to other jobs is owed nothing by this one."""
    if is_service(job, context):
        return None
    periodic = is_set(sync, "interval", context)
    related = sync.get_flat_relative_ids(upstream=True) | (
        sync.get_flat_relative_ids(upstream=False) if periodic else set()
    )
    if job.task_id in related:
        return "ever" if is_set(job, "detach", context) and not periodic else "after"
    has_own_job = any(task.operator_class.is_job and task.task_id in related for task in companions(sync))
    return None if has_own_job else "ever"


def syncs_beside(task: Any) -> Iterator[Any]:
    return (other for other in companions(task) if issubclass(other.operator_class, StorageSyncOperator))


def sync_key(owner: dict[str, Any], sync: Any) -> str:
    return f"{owner['dag_id']}/{owner['run_id']}/{sync.task_id}"


def is_service(job: Any, context: Any) -> bool:
    return is_set(job, "detach", context) and is_set(job, "ports", context)


def is_set(task: Any, name: str, context: Any) -> bool:
    value = argument(task, name, context)
    return bool(value) and str(value).strip().lower() != "false"


def argument(task: Any, name: str, context: Any) -> Any:
    """Another task's argument, if it can be known here."""
    # It may come from a task that has not run.
    with contextlib.suppress(Exception):
        return Renderer(task, context_for(task, context), set())(given(task, name))
    return None


def _patterns(sync: Any, context: Any) -> dict[str, list[str]] | None:
    with contextlib.suppress(InputError):  # The sync itself will say what is wrong.
        found = {name: list(patterns(argument(sync, name, context), name)) for name in ("include", "exclude")}
        return found if any(found.values()) else None
    return None
