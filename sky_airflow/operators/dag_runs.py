"""What Airflow knows of the runs that share a cluster, as the lifecycle asks it."""

from typing import Any

from sky_airflow.lifecycle.attempt import Runs
from sky_airflow.operators.run_states import RunStates


class DagRuns(Runs):
    def __init__(self, task: Any, ti: Any) -> None:
        self._task, self._ti = task, ti
        self._states: dict[str, RunStates] = {}

    def has_ended(self, run: str) -> bool:
        """A run that has been deleted has, too."""
        dag_id, _, run_id = run.partition("/")
        return not self._ti.get_dr_count(dag_id, run_ids=[run_id], states=["queued", "running"])

    def has_finished(self, owner: dict[str, Any]) -> bool:
        return self._state(owner) in ("success", "failed", "skipped", "upstream_failed", "removed")

    def is_under_way(self, owner: dict[str, Any]) -> bool:
        # A task passes through the last two on its way back from the triggerer.
        return self._state(owner) in ("running", "deferred", "scheduled", "queued")

    def _state(self, owner: dict[str, Any]) -> str | None:
        run_ids = [owner["run_id"]]
        states = self._ti.get_task_states(
            owner["dag_id"], owner["map_index"], [owner["task_id"]], run_ids=run_ids
        )
        return next(iter(states.get(owner["run_id"], {}).values()), None)

    def declined(self, owner: dict[str, Any], task: str, item: int | None) -> bool:
        dag = self._task.dag
        if owner.get("dag_id") != dag.dag_id or not dag.has_task(task):
            return False
        states = self._states.setdefault(owner["run_id"], RunStates(self._task, self._ti, owner["run_id"]))
        return states.declined(dag.get_task(task), item)
