"""What earlier tasks did to a cluster, so that it can be done again on machines that lack it."""

import logging
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from sky_airflow.lifecycle import nodes
from sky_airflow.lifecycle.attempt import Attempt
from sky_airflow.lifecycle.workdir import Code
from sky_airflow.spec.address import is_within
from sky_airflow.spec.cluster import Cluster, fingerprint
from sky_airflow.spec.errors import InputError
from sky_airflow.transport.threads import together

log = logging.getLogger(__name__)

Result = TypeVar("Result")


@dataclass(frozen=True)
class Preparation:
    """A setup, or a sync that brought data or armed an upload."""

    task: str
    #: The work and the owner of the attempt that did it.
    work: str
    owner: dict[str, Any]
    redo: Callable[[Attempt, Cluster], Awaitable[Any]]
    #: A copy is redone only on the nodes that lack it.
    is_copy: bool = False
    #: The folder on the nodes that it fills, or uploads on a period.
    path: str | None = None
    #: A setup is also redone for a task that has been cleared, in case today's code differs.
    is_setup: bool = False


@dataclass(frozen=True)
class EarlierJob:
    task: str
    job_id: str
    ranks: Sequence[int]


@dataclass(frozen=True)
class History:
    #: In an order in which they can be done.
    preparations: Sequence[Preparation] = ()
    jobs: Sequence[EarlierJob] = ()
    #: The working folder that the last of them sent.
    code: Code | None = None

    async def catch_up(self, attempt: Attempt, cluster: Cluster) -> None:
        if not (self.preparations or self.jobs):
            return
        marks = await attempt.once("marks", lambda: self._marks(attempt, cluster))
        for step in self.preparations:
            lacking = [node for node, its in zip(cluster.nodes, marks, strict=True) if step.work in its]
            if not (lacking or (step.is_setup and attempt.clearing)):
                continue
            # It has a name of its own, so that two tasks that both redo it do not cancel each other.
            part = attempt.within(
                step.work, work=f"{attempt.work}-{fingerprint(step.work)[:6]}", origin=(step.work, step.owner)
            )
            some = cluster.with_nodes(lacking) if step.is_copy and not self._is_rolled_back(step) else cluster

            async def redo(step: Preparation = step, part: Attempt = part, some: Cluster = some) -> None:
                log.info("Applying %s again.", step.task)
                await step.redo(part, some)

            await attempt.once(f"redone {step.work}", redo)

    def code_for(self, own: Code | None) -> Code | None:
        """A task with no working folder of its own runs on that of the task before it."""
        return self.code if not own or (self.code and self.code.source == own.source) else own

    async def with_failed_jobs(self, attempt: Attempt, cluster: Cluster) -> "History":
        """For a save. A job that failed has left no record in Airflow, so the nodes are asked."""
        if self.jobs or not cluster.is_shared:
            return self
        asked = {"run": attempt.run, "save": attempt.owner.get("task_id")}
        found = await nodes.ask_all(attempt.site, cluster.nodes, "marks.last_job", **asked)
        pairs = zip(cluster.nodes, found, strict=True)
        return replace(self, jobs=[EarlierJob(**job, ranks=[node.rank]) for node, job in pairs if job])

    async def check_jobs(self, attempt: Attempt, cluster: Cluster) -> None:
        if self.jobs:
            await attempt.once("marks", lambda: self._marks(attempt, cluster))

    def what_to_clear(self, ranks: Iterable[int]) -> str:
        return _advice([job for job in self.jobs if set(job.ranks) & set(ranks)])

    def _is_rolled_back(self, copy: Preparation) -> bool:
        """An `interval` folder goes back on all nodes alike: to its inputs, and then to its checkpoint."""
        uploaded = [step.path for step in self.preparations if step.path and not step.is_copy]
        return any(is_within(str(copy.path), folder) for folder in uploaded)

    async def _marks(self, attempt: Attempt, cluster: Cluster) -> list[list[str]]:
        """What each node lacks."""
        works, job_ids = [step.work for step in self.preparations], [job.job_id for job in self.jobs]
        marks = await nodes.ask_all(attempt.site, cluster.nodes, "marks.look", works=works, job_ids=job_ids)
        by_rank = {node.rank: its for node, its in zip(cluster.nodes, marks, strict=True)}
        gone = [job for job in self.jobs if any(job.job_id in by_rank.get(rank, []) for rank in job.ranks)]
        if gone:
            raise InputError(
                f"Cluster {cluster.name} has new machines, or a later run has reused the working folder. "
                + _advice(gone)
            )
        return marks


async def prepare(
    attempt: Attempt, cluster: Cluster, step: Awaitable[Result], copied_to: str | None = None
) -> tuple[Result, dict[str, Any]]:
    """Do a preparation, and note it on the nodes. Also returns who did it, for its record."""
    work, owner = attempt.first_doer

    def mark() -> Awaitable[Any]:
        return nodes.ask_all(attempt.site, cluster.nodes, "marks.leave", work=work, copied_to=copied_to)

    if attempt.origin:
        result = await step
        await mark()
    else:  # Nobody looks for the mark unless this task succeeds, so it need not cost a round trip.
        result, _ = await together([step, attempt.once("mark", mark)])
    return result, {"work": work, "owner": owner}


def _advice(jobs: Sequence[EarlierJob]) -> str:
    tasks = ", ".join(dict.fromkeys(job.task for job in jobs))
    return (
        tasks and f"What {tasks} made is gone, and jobs are not replayed. Clear {tasks} and all downstream."
    )
