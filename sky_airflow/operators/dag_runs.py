"""What Airflow knows of the runs that share a cluster, as the lifecycle asks it."""

from typing import Any

from sky_airflow.lifecycle.attempt import Runs
from sky_airflow.operators.run_states import RunStates
from sky_airflow.runner.job import run_of


class DagRuns(Runs):
    def __init__(self, task: Any, ti: Any) -> None:
        self._task, self._ti = task, ti
        self._states: dict[str, RunStates] = {}

    def has_ended(self, run: str) -> bool:
        """A run that has been deleted has, too."""
        dag_id, _, run_id = run.partition("/")
        return not self._ti.get_dr_count(dag_id, run_ids=[run_id], states=["queued", "running"])

    def has_finished(self, owner: dict[str, Any]) -> bool:
        if (owner["dag_id"], owner["run_id"]) != (self._ti.dag_id, self._ti.run_id) and self.has_ended(
            run_of(owner)
        ):
            return True
        rows = self._ti.get_task_breadcrumbs(owner["dag_id"], owner["run_id"])
        return any(
            (row["task_id"], row["map_index"]) == (owner["task_id"], owner["map_index"]) for row in rows
        )

    def declined(self, owner: dict[str, Any], task: str, item: int | None) -> bool:
        dag = self._task.dag
        if owner.get("dag_id") != dag.dag_id or not dag.has_task(task):
            return False
        states = self._states.setdefault(owner["run_id"], RunStates(self._task, self._ti, owner["run_id"]))
        return states.declined(dag.get_task(task), item)
