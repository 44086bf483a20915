"""Drives an `EmbeddedAirflow` as a user does, and breaks it as a crash does."""

import json
import uuid
from pathlib import Path

import psutil

from tests.rig.processes import kill
from tests.rig.waiting import wait_until

FINISHED = {"success", "failed", "skipped", "upstream_failed"}
PATIENCE_S = 240


def poll(predicate, what):
    # Many scenarios poll at once, and each request takes CPU from the tasks.
    return wait_until(predicate, PATIENCE_S, interval=1, what=what)


def kill_triggerer(airflow):
    triggerer = psutil.Process(airflow.processes["triggerer"].pid)
    # Only Airflow's own processes: a job that it started must get the chance to outlive it.
    kill([triggerer, *triggerer.children()])
    airflow.processes["triggerer"].wait()


class DagRun:
    """One run of a DAG, triggered on creation."""

    def __init__(self, airflow, dag_id, conf=None):
        self.airflow = airflow
        self.dag_id = dag_id
        self.run_id = f"test_{uuid.uuid4().hex[:8]}"
        self._path = f"/dags/{dag_id}/dagRuns/{self.run_id}"
        body = {"dag_run_id": self.run_id, "logical_date": None, "conf": conf or {}}
        airflow.api("POST", f"/dags/{dag_id}/dagRuns", json=body)

    def state(self):
        return self.airflow.api("GET", self._path)["state"]

    def tasks(self):
        """Task instances by name: the task id, followed by `[index]` for a mapped one."""
        found = self.airflow.api("GET", f"{self._path}/taskInstances")["task_instances"]
        return {ti["task_id"] + (f"[{ti['map_index']}]" if ti["map_index"] >= 0 else ""): ti for ti in found}

    def states(self):
        return {name: ti["state"] for name, ti in self.tasks().items()}

    def wait(self):
        """Wait for the run to end, and return its state."""
        return poll(lambda: (state := self.state()) in FINISHED and state, f"{self.run_id} to end")

    def wait_for(self, task, state):
        """Wait for a task to reach a state. Fails at once if it ends in another."""

        def reached():
            now = self.states().get(task)
            assert now == state or now not in FINISHED, f"{task} ended as {now}, not {state}"
            return now == state

        poll(reached, f"{task} to be {state}")

    def wait_for_trigger(self, task_id):
        """Wait until the task has deferred and a triggerer has taken it up."""
        self.wait_for(task_id, "deferred")
        poll(lambda: any(".trigger." in file.name for file in self.log_files(task_id)), "the trigger's log")

    def xcom(self, task_id, key="return_value", map_index=-1):
        path = f"{self._path}/taskInstances/{task_id}/xcomEntries/{key}"
        return self.airflow.api("GET", path, params={"map_index": map_index})["value"]

    def log_files(self, task_id="*"):
        """The logs of all tries and their triggers, read from disk since no log server runs."""
        logs = Path(self.airflow.home, "logs", f"dag_id={self.dag_id}")
        return sorted(logs.glob(f"run_id={self.run_id}/task_id={task_id}/**/*.log"))

    def log(self, task_id):
        """A task's messages, in order of time."""
        return "\n".join(str(record.get("event")) for record in self._log_records(task_id))

    def errors(self, task_id):
        """The exceptions that a task raised."""
        errors = [error for record in self._log_records(task_id) for error in record.get("error_detail", [])]
        return "\n".join(f"{error['exc_type']}: {error['exc_value']}" for error in errors)

    def clear(self, task_id):
        """Clear a task and those downstream, as the UI does by default. With None, the whole run."""
        if task_id is None:
            return self.airflow.api("POST", f"{self._path}/clear", json={"dry_run": False})
        body = {"dag_run_id": self.run_id, "task_ids": [task_id], "include_downstream": True}
        body.update(dry_run=False, only_failed=False)
        self.airflow.api("POST", f"/dags/{self.dag_id}/clearTaskInstances", json=body)

    def mark_failed(self):
        self.airflow.api("PATCH", self._path, json={"state": "failed"})

    def mark_task_failed(self, task_id):
        self.airflow.api("PATCH", f"{self._path}/taskInstances/{task_id}", json={"new_state": "failed"})

    def kill_worker(self, task, *, supervisor=True):
        """SIGKILL a running task's process and, as when a host dies, the one that supervises it."""
        process = psutil.Process(self.tasks()[task]["pid"])
        scheduler = self.airflow.processes["scheduler"].pid
        assert scheduler in [parent.pid for parent in process.parent().parents()]
        kill([process.parent(), process] if supervisor else [process])

    def _log_records(self, task_id):
        # The last line may be half written.
        try:
            lines = [line for file in self.log_files(task_id) for line in file.read_text().split("\n")[:-1]]
        except FileNotFoundError:  # A trigger's log has just been set aside.
            return self._log_records(task_id)
        return sorted(map(json.loads, lines), key=lambda record: record.get("timestamp", ""))
