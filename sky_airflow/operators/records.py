"""Reading what a cluster's earlier tasks left in XCom, as the history that recovery replays."""

from typing import Any

from airflow.sdk.definitions.mappedoperator import MappedOperator

from sky_airflow.lifecycle.history import EarlierJob, History
from sky_airflow.lifecycle.workdir import Code
from sky_airflow.operators.wiring import companions

RECORD_KEY = "sky_record"


def history_of(task: Any, context: Any, records: list[tuple[str, dict[str, Any]]]) -> History:
    found = [(task.dag.get_task(task_id), record) for task_id, record in records]
    steps = [other.operator_class.recall(other, record, context) for other, record in found]
    return History(
        preparations=[step for step in steps if step and not isinstance(step, EarlierJob)],
        jobs=[step for step in steps if isinstance(step, EarlierJob)],
        code=_latest_code(records),
    )


def _latest_code(records: list[tuple[str, dict[str, Any]]]) -> Code | None:
    """None if the instances of a mapped task each brought their own, since none of those is the one."""
    sent = [(task_id, record["version"]) for task_id, record in records if record.get("version")]
    versions = {version["source"]: version for task_id, version in sent if task_id == sent[-1][0]}
    return Code.of(*versions.values()) if len(versions) == 1 else None


def records_before(task: Any, ti: Any) -> list[tuple[str, dict[str, Any]]]:
    """Those of the upstream tasks on the same cluster, each after all that it follows."""
    upstream = task.get_flat_relative_ids(upstream=True)
    earlier = [
        other
        for other in companions(task)
        if other.task_id in upstream and not other.operator_class.ends_cluster
    ]
    earlier.sort(key=lambda other: len(other.get_flat_relative_ids(upstream=True)))
    return [(other.task_id, record) for other in earlier for record in _pull(task, other, ti) if record]


def _pull(task: Any, other: Any, ti: Any) -> list[Any]:
    group = other.get_closest_mapped_task_group()
    if isinstance(other, MappedOperator) or (group and group is not task.get_closest_mapped_task_group()):
        found = ti.xcom_pull(task_ids=other.task_id, key=RECORD_KEY)
        return [found] if isinstance(found, dict) else list(found or [])
    return [ti.xcom_pull(task_ids=other.task_id, key=RECORD_KEY, map_indexes=ti.map_index if group else -1)]
