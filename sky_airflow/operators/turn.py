"""One stay of a phase on a worker: from its start, or a trigger's event, to its end or its next deferral."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Coroutine
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from airflow.sdk._shared.secrets_masker import redact
from airflow.sdk.exceptions import (
    AirflowException,
    AirflowFailException,
    AirflowRuntimeError,
    AirflowTaskTimeout,
    ErrorType,
)

from sky_airflow.lifecycle.attempt import Attempt, Wait, new_attempt_id
from sky_airflow.operators import trigger_logs
from sky_airflow.operators.dag_runs import DagRuns
from sky_airflow.operators.links import RunLink
from sky_airflow.operators.site import AirflowSite
from sky_airflow.operators.trigger import SkyTrigger
from sky_airflow.spec import errors
from sky_airflow.spec.cluster import identity
from sky_airflow.transport import threads

if TYPE_CHECKING:
    from sky_airflow.operators.phase import Phase

SUMMARY_KEY = "sky_summary"
_NOISY = ("botocore", "boto3", "google", "urllib3", "httpx", "airflow.task.hooks", "airflow.providers")


class _Suspend(Exception):
    def __init__(self, step: str, wait: Wait) -> None:
        self.step, self.wait = step, wait


class _Killed(BaseException):
    pass


@dataclass
class TaskAttempt(Attempt):
    site: AirflowSite
    deferrable: bool = True
    #: The step that a trigger waited for, and its event.
    answer: tuple[str, dict[str, Any]] | None = None

    async def _wait(self, step: str, wait: Wait) -> Any:
        if self.answer and self.answer[0] == step:
            (_, event), self.answer = self.answer, None
            if "error" in event:
                raise getattr(errors, event["error"])(event["message"])
            return event["value"]
        if not self.deferrable:
            return await wait.run(self.site)
        with contextlib.suppress(TimeoutError):
            return await asyncio.wait_for(wait.run(self.site), wait.worth_holding_s)
        raise _Suspend(step, wait)


class Turn:
    def __init__(self, phase: "Phase", context: Any, rejoin: bool) -> None:
        self.phase, self.context, self.ti = phase, context, context["ti"]
        self._may_rejoin = rejoin or self.ti.try_number > 1
        # Only some ways of clearing a task wipe its state store, but they raise max_tries.
        self._attempt_key = f"sky_attempt_{self.ti.max_tries}"
        self._outcome: Future[Any] | None = None

    def take(
        self, saved: dict[str, Any] | None = None, answer: tuple[str, dict[str, Any]] | None = None
    ) -> Any:
        try:
            attempt = self._attempt(saved, answer)
        except errors.InputError as error:
            raise AirflowFailException(str(error)) from None
        for library in _NOISY:
            logging.getLogger(library).setLevel(logging.WARNING)
        if saved is None and self.phase.kind:
            # Airflow stores links only when a task leaves its worker.
            self.ti.xcom_push(RunLink().xcom_key, RunLink().get_link(self.phase, ti_key=self.ti))
        try:
            value = self._drive(self.phase.perform(attempt, self.context))
            self._summarise(attempt)
            return value
        except _Suspend as suspension:
            if answer:
                trigger_logs.set_aside(self.context)
            saved = {key: getattr(attempt, key) for key in ("id", "deadline", "clearing", "done")}
            trigger = SkyTrigger.taking_over(suspension.wait, attempt.site)
            self.phase.defer(
                trigger=trigger, method_name="carry_on", kwargs={"saved": saved, "step": suspension.step}
            )
        except _Killed:
            if self._is_still_wanted():
                raise AirflowException(
                    "The worker is stopping. The job runs on, for a retry to rejoin."
                ) from None
            self._abandon(attempt)
            with contextlib.suppress(AirflowRuntimeError):  # Airflow may not listen to this try any more.
                self.context["task_state_store"].delete(self._attempt_key)
            raise AirflowFailException("The task was stopped from outside, and its job with it.") from None
        except (Exception, AirflowTaskTimeout) as error:
            # What an earlier turn found is more likely out of reach than gone.
            doubtful = isinstance(error, errors.Undefined) and (saved or self._may_rejoin)
            failure = self._failure(attempt, errors.Disconnected(str(error)) if doubtful else error)
            # An outage here must not replace the failure, which decides whether there is a retry.
            with contextlib.suppress(AirflowRuntimeError):
                self._summarise(attempt, error)
            raise failure from None

    def interrupt(self) -> None:
        """Called in a signal handler, which runs on the thread that waits in `_drive`."""
        if self._outcome and not self._outcome.done():
            raise _Killed

    def _attempt(
        self, saved: dict[str, Any] | None, answer: tuple[str, dict[str, Any]] | None
    ) -> TaskAttempt:
        ti, timeout = self.ti, self.phase.execution_timeout
        where = {"dag_id": ti.dag_id, "run_id": ti.run_id, "task_id": ti.task_id, "map_index": map_index(ti)}
        if saved is None:
            deadline = timeout and time.time() + timeout.total_seconds()
            saved = {"id": self._attempt_id(), "deadline": deadline, "clearing": self._clearing(where)}
        return TaskAttempt(
            site=AirflowSite(self.phase.conn_ids),
            work=identity(ti.task_id, where),
            owner={**where, "user": self.phase.owner},
            try_number=ti.try_number,
            is_taken_over=self._may_rejoin or answer is not None,
            runs=DagRuns(self.phase, ti),
            deferrable=self.phase.deferrable,
            answer=answer,
            **saved,
        )

    def _clearing(self, where: dict[str, Any]) -> str | None:
        """Clearing raises max_tries, unless the task had not run. Then only the run shows it."""
        ti = self.ti
        was_cleared = ti.max_tries > self.phase.retries or (
            ti.try_number == 1 and self.context["dag_run"].clear_number
        )
        return (
            identity(ti.task_id, where, ti.max_tries)
            if was_cleared and self.phase.kind in ("setup", "run")
            else None
        )

    def _attempt_id(self) -> str:
        """Stored before anything is submitted. It outlives a dead worker, but not the task's clearing."""
        if not self.phase.runs_jobs:
            return new_attempt_id()
        store = self.context["task_state_store"]
        known = store.get(self._attempt_key) if self._may_rejoin else None
        if not known:
            store.set(self._attempt_key, known := new_attempt_id())
        return known

    def _drive(self, work: Coroutine[Any, Any, Any]) -> Any:
        """Airflow stops a task with signals. They must land here, not somewhere inside the event loop."""
        running: Future[asyncio.Task[Any]] = Future()

        async def tracked() -> Any:
            running.set_result(task := asyncio.ensure_future(work))
            return await task

        self._outcome = outcome = threads.start(asyncio.run, tracked())
        try:
            return outcome.result()
        finally:
            self._outcome = None
            if not outcome.done():
                running.result().get_loop().call_soon_threadsafe(running.result().cancel)
                outcome.exception()

    def _summarise(self, attempt: TaskAttempt, error: BaseException | None = None) -> None:
        """What the Sky page shows once the cluster is gone."""
        if not self.phase.kind:
            return
        summary = {"format": 1, "kind": self.phase.kind, "cluster_id": None, **attempt.report}
        summary["recoveries"] = attempt.done.get("losses", [])
        summary["error"] = error and redact(str(error) or type(error).__name__)
        if isinstance(error, errors.JobFailed):
            summary["exit_code"] = error.exit_code
        self.ti.xcom_push(SUMMARY_KEY, summary)

    def _is_still_wanted(self) -> bool:
        """SIGTERM means either that someone stopped the task or that this worker is going down."""
        ti = self.ti
        try:
            states = ti.get_task_states(ti.dag_id, map_index(ti), [ti.task_id], run_ids=[ti.run_id])
        except Exception:
            return True
        return "running" in states.get(ti.run_id, {}).values()

    def _abandon(self, attempt: TaskAttempt) -> None:
        threads.start(asyncio.run, attempt.abandon()).result()

    def _failure(self, attempt: TaskAttempt, error: BaseException) -> BaseException:
        """Leave the job to a retry that can rejoin it; otherwise make sure that it has ended."""
        spare_only = self.phase.retries_are_spare and not _is_outage(error)
        final = isinstance(error, errors.InputError) or spare_only
        job_over = isinstance(
            error, errors.JobFailed | errors.NodeLost | errors.SourceChanged | AirflowTaskTimeout
        )
        if final or job_over or self.ti.try_number > self.ti.max_tries:
            self._abandon(attempt)
        if isinstance(error, errors.JobFailed) and error.exit_code is not None:
            self.ti.xcom_push("exit_code", error.exit_code)
        # Last, so that a retry after an outage above finds the ended job and starts no new one.
        if job_over and self.phase.runs_jobs:
            self.context["task_state_store"].delete(self._attempt_key)
        if isinstance(error, errors.SkyError):
            return (AirflowFailException if final else AirflowException)(str(error))
        if final:
            self.phase.log.error("The task failed.", exc_info=error)
            return AirflowFailException(f"{type(error).__name__}: {error}")
        return error


def _is_outage(error: BaseException) -> bool:
    """The way to the nodes, or Airflow itself, is down. That says nothing about the job."""
    if isinstance(error, AirflowRuntimeError):
        return error.error.error == ErrorType.API_SERVER_ERROR
    return isinstance(error, errors.Disconnected)


def map_index(ti: Any) -> int:
    return -1 if ti.map_index is None else ti.map_index
