from typing import Any

from airflow.sdk import BaseOperator
from airflow.sdk.exceptions import AirflowFailException

from sky_airflow.operators.run_states import RunStates


class ResultOperator(BaseOperator):
    """Gives the DAG run its colour, which Airflow would not take from a teardown and all before it."""

    ui_color = "#ececec"

    def __init__(self, *, teardown_id: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.teardown_id = teardown_id

    def execute(self, context: Any) -> None:
        states, teardown = RunStates(self, context["ti"]), self.dag.get_task(self.teardown_id)
        phases = [*teardown.upstream_list, teardown]
        failed = sorted(task.task_id for task in phases if "failed" in states.of(task))
        blocked = sorted(task.task_id for task in phases if "upstream_failed" in states.of(task))
        if failed:
            raise AirflowFailException(f"These tasks failed; their logs say why: {', '.join(failed)}.")
        if blocked:
            raise AirflowFailException(
                f"These tasks never ran, since one before them failed: {', '.join(blocked)}."
            )
        # After a timeout, a task that was cut short looks as if it had skipped itself.
        may_have_timed_out = bool(self.dag.dagrun_timeout and context["dag_run"].clear_number)
        if states.was_cut_short(may_have_timed_out):
            raise AirflowFailException(
                "The run was stopped from outside, and its remaining tasks were skipped."
            )
