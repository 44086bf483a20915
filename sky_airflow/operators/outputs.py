"""What the DAG says should be saved from a cluster."""

import contextlib
from collections.abc import Iterator
from typing import Any

from sky_airflow.operators.rendering import Renderer, context_for
from sky_airflow.operators.sync import StorageSyncOperator, patterns
from sky_airflow.operators.wiring import companions, given
from sky_airflow.spec.errors import InputError


def outputs_of(job: Any, owner: dict[str, Any], context: Any) -> list[dict[str, Any]]:
    """The outbound syncs that are meant for this job: all but the plain copies that come before it."""
    earlier = job.get_flat_relative_ids(upstream=True)
    others = [
        task for task in companions(job) if task.operator_class.is_job and not is_service(task, context)
    ]
    is_last = all(task.task_id in earlier for task in others) and not is_service(job, context)
    return [
        {
            "sync": sync_key(owner, sync),
            "task": sync.task_id,
            "path": path,
            "patterns": _patterns(sync, context),
            "all_nodes": is_set(sync, "all_nodes", context),
            # By the end of the last job, a folder that does not exist is a mistake.
            "must_exist": is_last and sync.task_id in earlier,
        }
        for sync, path in outbound_syncs(job, context)
        if sync.task_id not in earlier or is_set(sync, "interval", context)
    ]


def outbound_syncs(task: Any, context: Any) -> Iterator[tuple[Any, str | None]]:
    """The syncs that may take data off the task's cluster, each with its path if that can be known yet."""
    for sync in syncs_beside(task):
        source, destination = (argument(sync, name, context) for name in ("source", "destination"))
        inbound = "://" in str(source) if source else destination and "://" not in str(destination)
        if not inbound:
            yield sync, source and str(source).strip()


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
