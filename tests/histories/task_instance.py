"""A stand-in for what Airflow gives a running task as `ti` and `task_state_store`."""

import json

FINISHED = ("success", "failed", "skipped", "upstream_failed")
_ALL = object()


def stored(value):
    """As it comes back from the database."""
    return json.loads(json.dumps(value))


class StateStore(dict):
    def set(self, key, value):
        self[key] = stored(value)

    def delete(self, key):
        self.pop(key, None)


class TaskInstance:
    map_index = -1

    def __init__(self, run, task):
        self._run, self.task = run, task
        self.dag_id, self.run_id, self.task_id = run.dag_id, run.run_id, task.task_id
        self.state, self.duration, self.try_number, self.max_tries = None, None, 0, task.retries
        self.xcoms, self.store = {}, StateStore()
        #: The TaskDeferred that it is waiting in, and what its last try raised.
        self.deferral, self.error = None, None

    def xcom_push(self, key, value):
        self.xcoms[key] = stored(value)

    def xcom_pull(
        self, task_ids=None, dag_id=None, key="return_value", *, map_indexes=_ALL, default=None, run_id=None
    ):
        if not isinstance(task_ids, str | None):
            options = {"map_indexes": map_indexes, "default": default, "run_id": run_id}
            return [self.xcom_pull(task_id, dag_id, key, **options) for task_id in task_ids]
        found = self._instances(dag_id or self.dag_id, [run_id or self.run_id], [task_ids or self.task_id])
        value = found[0].xcoms.get(key) if found and map_indexes in (_ALL, None, -1) else None
        return default if value is None else stored(value)

    def get_task_breadcrumbs(self, dag_id, run_id):
        return [
            {"task_id": ti.task_id, "map_index": -1, "state": ti.state, "duration": ti.duration}
            for ti in self._instances(dag_id, [run_id], None)
            if ti.state in FINISHED
        ]

    def get_task_states(self, dag_id, map_index=None, task_ids=None, *, run_ids=None):
        states = {}
        for ti in self._instances(dag_id, run_ids, task_ids):
            states.setdefault(ti.run_id, {})[ti.task_id] = ti.state
        return states

    def get_ti_count(self, dag_id, map_index=None, task_ids=None, *, run_ids=None, states=None):
        return sum(not states or ti.state in states for ti in self._instances(dag_id, run_ids, task_ids))

    def get_dr_count(self, dag_id, *, run_ids=None, states=None):
        return sum(not states or run.state in states for run in self._runs(dag_id, run_ids))

    def _runs(self, dag_id, run_ids):
        return [
            run for run in self._run.all if run.dag_id == dag_id and (not run_ids or run.run_id in run_ids)
        ]

    def _instances(self, dag_id, run_ids, task_ids):
        instances = [ti for run in self._runs(dag_id, run_ids) for ti in run.instances.values()]
        return [ti for ti in instances if not task_ids or ti.task_id in task_ids]
