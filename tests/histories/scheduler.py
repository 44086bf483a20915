"""A stand-in for Airflow's scheduler, worker and triggerer, which moves one task when it is told to."""

import asyncio
import contextlib

from airflow.sdk.exceptions import (
    AirflowFailException,
    AirflowSkipException,
    DownstreamTasksSkipped,
    TaskDeferred,
)
from airflow.sdk.execution_time.context import OutletEventAccessors

from tests.histories.task_instance import FINISHED, TaskInstance, stored


class DagRun:
    def __init__(self, dag, run_id, all_runs):
        self.dag, self.dag_id, self.run_id, self.all = dag, dag.dag_id, run_id, all_runs
        self.clear_number, self._stopped = 0, False
        self.instances = {task.task_id: TaskInstance(self, task) for task in dag.tasks}

    @property
    def state(self):
        states = {ti.state for ti in self.instances.values()}
        if not states <= set(FINISHED):
            return "running"
        return "failed" if states & {"failed", "upstream_failed"} or self._stopped else "success"

    def ready(self):
        """The task instances that could start, or be resumed."""
        return [
            ti
            for ti in self.instances.values()
            if ti.state in ("deferred", "up_for_retry") or (ti.state is None and self._verdict(ti) == "run")
        ]

    def advance(self, ti, leave_deferred):
        """Run the task's try to its end, or until `leave_deferred()` is true while its trigger waits."""
        if ti.state != "deferred":
            ti.try_number, ti.xcoms, ti.error = ti.try_number + 1, {}, None
            self._work(ti)
        while ti.state == "deferred" and (event := asyncio.run(_event(_trigger(ti), leave_deferred))):
            self._work(ti, event)
        self._settle()

    def clear(self, task_id, downstream, wipe_store):
        """As in Airflow, the cluster's setup and teardown tasks are cleared with a phase."""
        task = self.dag.get_task(task_id)
        chosen = [task, *(task.get_flat_relatives(upstream=False) if downstream else ())]
        if not task.is_teardown:
            chosen += [other for other in self.dag.tasks if other.is_setup or other.is_teardown]
        cleared = [self.instances[name] for name in sorted({task.task_id for task in chosen})]
        for ti in cleared:
            self._stop(ti, None, kill=True)
            ti.max_tries = ti.try_number + ti.task.retries
            if wipe_store:
                ti.store.clear()
        self.clear_number, self._stopped = self.clear_number + 1, False
        self._settle()
        return [ti.task_id for ti in cleared]

    def time_out(self, kill):
        """Without `kill`, no triggerer is there to end what the deferred tasks wait for."""
        for ti in self._unfinished():
            self._stop(ti, "skipped", kill)
        self._stopped = True

    def mark_failed(self):
        for ti in self._unfinished():
            if not ti.task.is_teardown:
                self._stop(ti, "failed" if ti.state == "deferred" else "skipped", kill=True)
        self._stopped = True

    def _unfinished(self):
        return [ti for ti in self.instances.values() if ti.state not in FINISHED]

    def _stop(self, ti, state, kill):
        if ti.state == "deferred" and kill:
            asyncio.run(_trigger(ti).on_kill())
        ti.state, ti.duration = state, ti.duration if ti.state == "deferred" else 0

    def _work(self, ti, event=None):
        ti.task = task = self.dag.get_task(ti.task_id).prepare_for_execution()
        context = {
            **{"dag": self.dag, "dag_run": self, "run_id": self.run_id, "params": {}},
            **{"task": task, "ti": ti, "task_instance": ti, "task_state_store": ti.store},
            "outlet_events": OutletEventAccessors(),
        }
        ti.state, ti.duration = "running", 1.0
        try:
            task.render_template_fields(context)
            if event:
                arguments = {**stored(ti.deferral.kwargs), "event": stored(event.payload)}
                value = task.resume_execution(ti.deferral.method_name, arguments, context)
            else:
                value = task.execute(context)
            ti.xcom_push("return_value", value)
            ti.state = "success"
        except TaskDeferred as deferral:
            ti.state, ti.deferral = "deferred", deferral
        except DownstreamTasksSkipped as skipping:
            ti.state = "success"
            for other in self._unfinished():
                if other.task_id in skipping.tasks or (other.task_id, -1) in skipping.tasks:
                    self._stop(other, "skipped", kill=True)
        except AirflowSkipException:
            ti.state = "skipped"
        except Exception as error:
            final = isinstance(error, AirflowFailException) or ti.try_number > ti.max_tries
            ti.state, ti.error = "failed" if final else "up_for_retry", error

    def _settle(self):
        """Pass failures and skips on to the tasks that follow."""
        for _ in self.instances:
            for ti in self.instances.values():
                if ti.state is None and self._verdict(ti) in FINISHED:
                    ti.state, ti.duration = self._verdict(ti), 0

    def _verdict(self, ti):
        task = self.dag.get_task(ti.task_id)
        parents = [self.instances[name] for name in task.upstream_task_ids]
        states = {parent.state for parent in parents}
        if not task.is_teardown and any(_turned_away(parent, ti.task_id) for parent in parents):
            return "skipped"
        if task.trigger_rule == "all_done":
            return "run" if states <= set(FINISHED) else "wait"
        if states & {"failed", "upstream_failed"}:
            return "upstream_failed"
        return "skipped" if "skipped" in states else "run" if states <= {"success"} else "wait"


def _turned_away(parent, task_id):
    choice = parent.xcoms.get("skipmixin_key", {}) if parent.state == "success" else {}
    return task_id in choice.get("skipped", []) or task_id not in choice.get("followed", [task_id])


def _trigger(ti):
    """A new one from what was stored, as a triggerer makes it."""
    return type(ti.deferral.trigger)(**stored(ti.deferral.trigger.serialize()[1]))


async def _event(trigger, give_up):
    async with contextlib.aclosing(trigger.run()) as events:
        waiting = asyncio.ensure_future(anext(events))
        while not (waiting.done() or give_up()):
            await asyncio.wait([waiting], timeout=0.01)
        if waiting.done():
            return waiting.result()
        waiting.cancel()
        await asyncio.wait([waiting])
    return None
