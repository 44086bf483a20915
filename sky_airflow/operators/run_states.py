"""How the tasks of this DAG run have ended so far."""

from functools import cached_property
from typing import Any

from airflow.sdk import TriggerRule
from airflow.sdk.definitions.mappedoperator import MappedOperator

from sky_airflow.operators.phase import Phase

# Under these rules, a task whose upstream tasks all succeeded always gets to run.
_RUNS_AFTER_SUCCESS = (
    TriggerRule.ALL_SUCCESS,
    TriggerRule.ALL_DONE,
    TriggerRule.ONE_SUCCESS,
    TriggerRule.NONE_FAILED,
    TriggerRule.NONE_SKIPPED,
    TriggerRule.NONE_FAILED_MIN_ONE_SUCCESS,
)


class RunStates:
    """Seen from one task: in a mapped task group, only its own item counts."""

    def __init__(self, task: Any, ti: Any) -> None:
        self._task, self._ti = task, ti

    def of(self, task: Any) -> set[str]:
        """The states of those of the task's instances that have finished."""
        return {row["state"] for row in self._rows(task)}

    def has_finished(self, task_id: str, map_index: int) -> bool:
        return any(row["map_index"] == map_index for row in self._finished.get(task_id, []))

    @cached_property
    def marked_failed(self) -> bool:
        """Marking a run failed between two tasks only skips the rest, so look for an unexplained skip."""
        return any(
            row["state"] == "skipped" and not self._skip_has_a_reason(task, row)
            for task in self._task.dag.tasks
            for row in self._rows(task)
        )

    def _skip_has_a_reason(self, task: Any, row: dict[str, Any]) -> bool:
        may_skip_itself = not isinstance(task, Phase) or task._pre_execute_hook or task._post_execute_hook
        mapped = isinstance(task, MappedOperator) or task.get_closest_mapped_task_group()
        return bool(
            (may_skip_itself and row["duration"])
            or (mapped and row["map_index"] < 0)  # It was mapped over nothing.
            or task.trigger_rule not in _RUNS_AFTER_SUCCESS
            or self._follows_a_skip(task)
            or any(self._branched_away(up, task, row) for up in task.get_flat_relatives(upstream=True))
        )

    def _follows_a_skip(self, task: Any) -> bool:
        before = {state for up in task.upstream_list for state in self.of(up)}
        if task.trigger_rule in (TriggerRule.ONE_SUCCESS, TriggerRule.NONE_FAILED_MIN_ONE_SUCCESS):
            return "skipped" in before and "success" not in before
        return "skipped" in before and task.trigger_rule in (
            TriggerRule.ALL_SUCCESS,
            TriggerRule.NONE_SKIPPED,
        )

    def _branched_away(self, upstream: Any, task: Any, row: dict[str, Any]) -> bool:
        """A branch names the tasks that it follows, and a short circuit all that it skips."""
        if not upstream.inherits_from_skipmixin:
            return False
        index = row["map_index"] if upstream.get_closest_mapped_task_group() else -1
        choice = self._ti.xcom_pull(task_ids=upstream.task_id, key="skipmixin_key", map_indexes=index) or {}
        if "followed" in choice:
            return upstream.task_id in task.upstream_task_ids and task.task_id not in choice["followed"]
        return task.task_id in choice.get("skipped", [])

    def _rows(self, task: Any) -> list[dict[str, Any]]:
        rows, group = self._finished.get(task.task_id, []), task.get_closest_mapped_task_group()
        if group and group is self._task.get_closest_mapped_task_group():
            return [row for row in rows if row["map_index"] == self._ti.map_index]
        return rows

    @cached_property
    def _finished(self) -> dict[str, list[dict[str, Any]]]:
        by_task: dict[str, list[dict[str, Any]]] = {}
        for row in self._ti.get_task_breadcrumbs(self._ti.dag_id, self._ti.run_id):
            by_task.setdefault(row["task_id"], []).append(row)
        return by_task
