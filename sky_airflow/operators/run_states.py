"""How the tasks of a DAG run have ended so far."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from airflow.sdk import TriggerRule
from airflow.sdk.definitions.mappedoperator import MappedOperator

from sky_airflow.operators.phase import Phase
from sky_airflow.operators.wiring import is_mapped

Row = dict[str, Any]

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

    def __init__(self, task: Any, ti: Any, run_id: str | None = None) -> None:
        self._task, self._ti, self._run_id = task, ti, run_id or ti.run_id
        self._chosen: dict[tuple[str, int], bool] = {}

    def of(self, task: Any) -> set[str]:
        """The states of those of the task's instances that have finished."""
        return {row["state"] for row in self._rows(task)}

    def has_finished(self, task_id: str, map_index: int) -> bool:
        return any(row["map_index"] == map_index for row in self._finished.get(task_id, []))

    def declined(self, task: Any, item: int | None) -> bool:
        """Whether the DAG chose to skip the task. Of a mapped one, other instances may have succeeded."""
        rows = [row for row in self._rows(task, item) if row["state"] != "success"]
        if rows and item is None and is_mapped(task):
            count = self._ti.get_ti_count(self._ti.dag_id, task_ids=[task.task_id], run_ids=[self._run_id])
            if count > len(self._finished[task.task_id]):
                return False
        return bool(rows) and all(self._is_chosen(task, row) for row in rows)

    def was_cut_short(self, may_have_timed_out: bool) -> bool:
        """Marking a run failed between two tasks only skips the rest, so look for an unexplained skip."""

        def is_explained(task: Any, row: Row) -> bool:
            may_skip_itself = not isinstance(task, Phase) or task._pre_execute_hook or task._post_execute_hook
            return bool(
                (may_skip_itself and row["duration"] and not may_have_timed_out)
                or (is_mapped(task) and row["map_index"] < 0)  # It was mapped over nothing.
                or task.trigger_rule not in _RUNS_AFTER_SUCCESS
                or self._skips_by_rule(task, row, lambda *_: True)
                or self._is_branched_away(task, row)
            )

        rows = ((task, row) for task in self._task.dag.tasks for row in self._rows(task))
        return any(row["state"] == "skipped" and not is_explained(task, row) for task, row in rows)

    def _is_chosen(self, task: Any, row: Row) -> bool:
        """Whether a skip goes back to a branch or a short circuit. A timeout leaves the same states."""
        key = (task.task_id, row["map_index"])
        if key not in self._chosen:
            self._chosen[key] = row["state"] == "skipped" and (
                self._is_branched_away(task, row)
                or self._skips_by_rule(task, row, self._is_chosen)
                or (row["map_index"] < 0 and self._is_mapped_over_nothing(task))
            )
        return self._chosen[key]

    def _skips_by_rule(self, task: Any, row: Row, counts: Callable[[Any, Row], bool]) -> bool:
        """Whether its trigger rule skips it, going only by the upstream skips that count."""
        group, before = task.get_closest_mapped_task_group(), set()
        for up in task.upstream_list:
            item = row["map_index"] if group and group is up.get_closest_mapped_task_group() else None
            states = [
                "unknown" if each["state"] == "skipped" and not counts(up, each) else each["state"]
                for each in self._rows(up, item)
            ]
            before.update(states or ["unknown"])
        rules = {
            TriggerRule.ALL_SUCCESS: "skipped" in before,
            TriggerRule.NONE_SKIPPED: "skipped" in before,
            TriggerRule.ONE_SUCCESS: before == {"skipped"},
            TriggerRule.ONE_DONE: before == {"skipped"},
            TriggerRule.NONE_FAILED_MIN_ONE_SUCCESS: before == {"skipped"},
            TriggerRule.ONE_FAILED: before <= {"success", "skipped"},
            TriggerRule.ALL_FAILED: bool(before & {"success", "skipped"}),
            TriggerRule.ALL_SKIPPED: bool(before & {"success", "failed"}),
        }
        return rules.get(task.trigger_rule, False)

    def _is_branched_away(self, task: Any, row: Row) -> bool:
        """A branch names the tasks that it follows, and a short circuit all that it skips."""
        for upstream in task.get_flat_relatives(upstream=True):
            index = row["map_index"] if upstream.get_closest_mapped_task_group() else -1
            if upstream.inherits_from_skipmixin and self._has_succeeded(upstream, index):
                choice = self._pull(upstream, key="skipmixin_key", map_indexes=index) or {}
                is_next = upstream.task_id in task.upstream_task_ids
                if task.task_id in choice.get("skipped", []) or (
                    is_next and task.task_id not in choice.get("followed", [task.task_id])
                ):
                    return True
        return False

    def _is_mapped_over_nothing(self, task: Any) -> bool:
        mapped = task if isinstance(task, MappedOperator) else task.get_closest_mapped_task_group()
        sources = mapped.iter_mapped_dependencies() if mapped else []
        return any(
            self._has_succeeded(each, -1) and self._pull(each, map_indexes=-1) in ([], {}) for each in sources
        )

    def _has_succeeded(self, task: Any, index: int) -> bool:
        return any(
            (row["map_index"], row["state"]) == (index, "success")
            for row in self._finished.get(task.task_id, [])
        )

    def _pull(self, task: Any, **which: Any) -> Any:
        return self._ti.xcom_pull(task_ids=task.task_id, run_id=self._run_id, **which)

    def _rows(self, task: Any, item: int | None = None) -> list[Row]:
        rows, group = self._finished.get(task.task_id, []), task.get_closest_mapped_task_group()
        if item is None and group and group is self._task.get_closest_mapped_task_group():
            item = self._ti.map_index
        return rows if item is None else [row for row in rows if row["map_index"] == item]

    @cached_property
    def _finished(self) -> dict[str, list[Row]]:
        by_task: dict[str, list[Row]] = {}
        for row in self._ti.get_task_breadcrumbs(self._ti.dag_id, self._run_id):
            by_task.setdefault(row["task_id"], []).append(row)
        return by_task
