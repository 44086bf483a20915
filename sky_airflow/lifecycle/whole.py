"""A task file from provision to teardown, in one process and with no scheduler."""

import asyncio
import contextlib
import getpass
import logging
import os
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from sky_airflow.clouds.site import Site
from sky_airflow.lifecycle import nodes
from sky_airflow.lifecycle.attempt import Attempt, Runs
from sky_airflow.lifecycle.history import History, Preparation
from sky_airflow.lifecycle.provision import provision
from sky_airflow.lifecycle.reaper import survey
from sky_airflow.lifecycle.recovery import Action, with_recovery
from sky_airflow.lifecycle.run import Run, run
from sky_airflow.lifecycle.setup import Setup, set_up
from sky_airflow.lifecycle.sync import bucket_of, recall_sync, sync
from sky_airflow.lifecycle.teardown import Teardown, tear_down
from sky_airflow.lifecycle.workdir import Code
from sky_airflow.spec import address, layout, scripts, units
from sky_airflow.spec.cluster import Cluster, Node, Request, fingerprint, identity
from sky_airflow.spec.errors import InputError, JobFailed, SkyError
from sky_airflow.spec.resources import Resources
from sky_airflow.spec.storage import Storage, read_mode
from sky_airflow.spec.sync import Sync
from sky_airflow.spec.task import Task
from sky_airflow.transport.threads import together

log = logging.getLogger(__name__)

MAX_RECOVERIES = 10
_LAUNCH_GRACE_S = 10


class _Commands(Runs):
    """A run is a command on this machine, and its id starts with the process's."""

    def has_ended(self, run: str) -> bool:
        pid = run.rpartition("/")[2].partition("-")[0]
        return not (pid.isdigit() and int(pid) != os.getpid() and psutil.pid_exists(int(pid)))


@dataclass(frozen=True)
class Whole:
    site: Site
    #: Absolute, since it tells this file's clusters from those of any other.
    file: Path
    #: Where the secrets that have no value of their own are looked up.
    environment: Mapping[str, str]
    infra: str | None = None
    #: Leave the clusters up. The next run that keeps them uses the same ones.
    keep: bool = False
    #: The ids of the clusters that it has asked for and not removed.
    left: list[str] = field(default_factory=list)

    async def run(self, tasks: Sequence[Task]) -> None:
        """Each task in turn, on its own cluster. Only the failure of a `run` script raises JobFailed.

        Cancelling it stops the job and still tears down.
        """
        run_id = f"{os.getpid()}-{uuid.uuid4().hex[:8]}"
        # All are checked before any starts, so that a chain cannot stop half way for this.
        plans = [
            (task, self._request(task, run_id, number), self._steps(task))
            for number, task in enumerate(tasks, start=1)
        ]
        for task, request, steps in plans:
            cluster = None
            self.left.append(request.id)
            try:
                cluster = await self._provision(request)
                await self._perform(steps, cluster, task.retries or 0)
            finally:
                if not self.keep:
                    ending = asyncio.ensure_future(self._end(request, cluster))
                    try:
                        await asyncio.shield(ending)
                    finally:
                        await ending

    async def clusters(self, places: Sequence[Resources]) -> tuple[list[list[Node]], list[str]]:
        """What runs of this file have there, and what went wrong in looking."""
        found, problems = await survey(self.site, places)
        prefix = identity(self._label).rpartition("-")[0]
        return [members for key, members in found.items() if key.startswith(f"{prefix}-")], problems

    def places(self, task: Task) -> list[Resources]:
        return nodes.placed(self.site, layout.hardware_of(task, self.infra))

    @property
    def _label(self) -> str:
        """Short enough to stay whole at the start of a cluster's id."""
        return f"{self.file.stem[:15]}-{fingerprint(self.site.settings.deployment, str(self.file))[:8]}"

    def _request(self, task: Task, run_id: str, number: int) -> Request:
        idle = task.idle_timeout
        return Request(
            id=identity(self._label, "kept" if self.keep else run_id, number),
            reused=self.keep,
            hardware=tuple(self.places(task)),
            num_nodes=task.num_nodes,
            owner={
                "dag_id": self._label,
                "run_id": run_id,
                "task_id": "provision",
                "map_index": -1,
                "user": getpass.getuser(),
            },
            ordered=task.ordered,
            idle_timeout_s=None if idle is None else units.seconds(idle, "idle_timeout"),
            inputs=dict(task.inputs),
            outputs=dict(task.outputs),
        )

    def _steps(self, task: Task) -> list[tuple[layout.Step, Action[dict[str, Any]]]]:
        return [(step, self._action(step)) for step in layout.steps_of(task, Path.cwd())]

    def _action(self, step: layout.Step) -> Action[dict[str, Any]]:
        given = dict(step.arguments)
        if step.kind == "sync":
            return partial(_mount, **given)
        given["envs"] = scripts.variables(given.get("envs"), "envs")
        given["secrets"] = self._secrets(given.get("secrets") or {})
        if workdir := given.pop("workdir", None):
            given["code"] = Code(Path(workdir) if isinstance(workdir, str) else workdir)
        return (
            partial(run, wish=Run(**given)) if step.kind == "run" else partial(set_up, setup=Setup(**given))
        )

    def _secrets(self, secrets: Mapping[str, Any]) -> dict[str, str]:
        named, values = scripts.split_secrets(secrets)
        for name, key in named.items():
            if key not in self.environment:
                raise InputError(f"The secret {name} has no value. Set the environment variable {key}.")
            values[name] = self.environment[key]
        return scripts.variables(values, "secrets")

    async def _provision(self, request: Request) -> Cluster:
        work = asyncio.ensure_future(provision(Attempt(self.site, request.id, owner=request.owner), request))
        try:
            return await asyncio.shield(work)
        except asyncio.CancelledError:
            # A node that is being made could otherwise appear just after teardown has looked.
            with contextlib.suppress(SkyError, TimeoutError):
                await asyncio.wait_for(work, _LAUNCH_GRACE_S)
            raise

    async def _perform(
        self, steps: list[tuple[layout.Step, Action[dict[str, Any]]]], cluster: Cluster, retries: int
    ) -> None:
        started: dict[str, asyncio.Future[dict[str, Preparation]]] = {}

        async def perform(step: layout.Step, action: Action[dict[str, Any]]) -> dict[str, Preparation]:
            """Returns what fresh machines would need: its own work, after that of the steps before it."""
            before: dict[str, Preparation] = {}
            for name in step.after:
                before |= await started[name]
            history = History(list(before.values()))
            if step.kind == "run":
                await self._try(step, action, cluster, history, retries)
                return before
            try:
                record = (await self._try(step, action, cluster, history))["record"]
            except JobFailed as error:
                raise SkyError(str(error)) from None
            if step.kind == "sync":
                return {**before, step.name: recall_sync(step.name, record)}
            return {**before, step.name: Preparation(step.name, record["work"], record["owner"], action)}

        for step, action in steps:
            started[step.name] = asyncio.ensure_future(perform(step, action))
        try:
            await together(started.values())
        finally:
            # Steps that were cut short are still stopping their jobs.
            await asyncio.gather(*started.values(), return_exceptions=True)

    async def _try(
        self, step: layout.Step, action: Action[Any], cluster: Cluster, history: History, retries: int = 0
    ) -> dict[str, Any]:
        owner, number = {**cluster.request.owner, "task_id": step.name}, 1
        while True:
            attempt = Attempt(
                self.site, identity(step.name, owner), owner=owner, try_number=number, runs=_Commands()
            )
            try:
                return await with_recovery(attempt, cluster, history, action, MAX_RECOVERIES)
            except JobFailed as error:
                if number > retries:
                    raise
                log.warning("%s\nRestart %d of at most %d.", error, number, retries)
                number += 1
            finally:
                await attempt.abandon()

    async def _end(self, request: Request, cluster: Cluster | None) -> None:
        wish = Teardown(
            request.id,
            request.hardware,
            cluster.nodes if cluster else (),
            is_leftover=lambda job: True,
        )
        summary = await tear_down(Attempt(self.site, f"{request.id}-down", owner=request.owner), wish)
        if not summary["kept"]:
            self.left.remove(request.id)
        if summary["failure"]:
            raise SkyError(summary["failure"])


async def _mount(
    attempt: Attempt, cluster: Cluster, source: str | Storage, destination: str, missing_ok: bool = False
) -> dict[str, Any]:
    here = Path.cwd()
    wish = Sync(
        source=await bucket_of(attempt, cluster, source, here, {})
        if isinstance(source, Storage)
        else address.parse(source, "source", here),
        destination=address.parse(destination, "destination", here),
        mode=read_mode(source.mode) if isinstance(source, Storage) else "COPY",
        missing_ok=missing_ok,
    )
    return await sync(attempt, cluster, wish)
