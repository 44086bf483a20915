"""One attempt at one phase, which can be put aside while it waits and picked up by another process.

A phase is a coroutine that runs again from its top after each wait. Steps that are already
`done` return what they returned before, so it soon arrives where it left off.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict

from sky_airflow.clouds.site import Site
from sky_airflow.runner.job import run_of
from sky_airflow.spec.errors import JobFailed

Plain = TypeVar("Plain")


class Wait(BaseModel):
    """Something to wait for, described in plain data so that a triggerer can take it over."""

    model_config = ConfigDict(defer_build=True)

    #: How long it is worth holding a worker in the hope that the wait is short.
    worth_holding_s: ClassVar[float] = 0

    async def run(self, site: Site) -> Any:
        raise NotImplementedError

    async def abandon(self, site: Site) -> None:
        """Stop whatever was being waited for, if it is ours."""


class Pause(Wait):
    until: float

    async def run(self, site: Site) -> None:
        await asyncio.sleep(self.until - time.time())


class Runs:
    """What the scheduler knows of DAG runs. These answers are for callers that have no scheduler."""

    def has_ended(self, run: str) -> bool:
        return True

    def has_finished(self, owner: dict[str, Any]) -> bool:
        """About the task that `owner` names."""
        return False

    def is_under_way(self, owner: dict[str, Any]) -> bool:
        """Not so a task that waits for its retry, or has been cleared and waits for others."""
        return True

    def declined(self, owner: dict[str, Any], task: str, item: int | None) -> bool:
        """Whether the DAG chose not to run this save in the owner's run. False in any doubt."""
        return False


def new_attempt_id() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%d-%H-%M-%S-%f")


@dataclass
class Attempt:
    site: Site
    #: Names the work, such as a task in a DAG run. Attempts at the same work never overlap.
    work: str
    #: Stays the same for as long as a repeated submit should find the same job.
    id: str = field(default_factory=new_attempt_id)
    #: dag_id, run_id, task_id, map_index and user.
    owner: dict[str, Any] = field(default_factory=dict)
    #: Counts the tries at this work. Each has a log of its own, and gets the job's output from its start.
    try_number: int = 1
    #: This process did not begin the try.
    is_taken_over: bool = False
    deadline: float | None = None
    #: Set once someone has cleared the task, and new each time. The task then wants today's code.
    clearing: str | None = None
    #: It brings nothing to its cluster, so it uses the main working folder without holding it.
    is_guest: bool = False
    runs: Runs = field(default_factory=Runs)
    done: dict[str, Any] = field(default_factory=dict)
    #: What to abandon if the attempt is cut short.
    under_way: Wait | None = None
    #: What people may want to know afterwards, whether or not it succeeds.
    report: dict[str, Any] = field(default_factory=dict)
    #: For a part of another attempt: that one, this part's name, and the work and owner that it redoes.
    whole: "Attempt | None" = None
    part_name: str = ""
    origin: tuple[str, dict[str, Any]] | None = None

    @property
    def root(self) -> "Attempt":
        return self.whole.root if self.whole else self

    @property
    def first_doer(self) -> tuple[str, dict[str, Any]]:
        """The work and the owner that this redoes, or else its own."""
        return self.origin or (self.work, self.owner)

    @property
    def run(self) -> str:
        return run_of(self.owner)

    @property
    def may_rejoin(self) -> bool:
        """Whether another process may have submitted this attempt's jobs."""
        return self.try_number > 1 or self.root.is_taken_over

    async def once(self, step: str, action: Callable[[], Awaitable[Plain]]) -> Plain:
        if step not in self.done:
            self.done[step] = await action()
        return self.done[step]

    async def wait(self, step: str, wait: Wait) -> Any:
        self.root.under_way = wait
        value = await self.once(step, lambda: self._wait(step, wait))
        self.root.under_way = None
        return value

    async def abandon(self) -> None:
        wait, self.root.under_way = self.root.under_way, None
        if wait:
            await wait.abandon(self.site)

    def within(self, name: str, **changes: Any) -> "Attempt":
        """A part of this attempt, with steps of its own."""
        shared = {
            key: getattr(self, key)
            for key in (
                "site",
                "work",
                "id",
                "owner",
                "try_number",
                "deadline",
                "origin",
                "clearing",
                "is_guest",
                "runs",
            )
        }
        return Attempt(
            **{**shared, **changes}, done=self.done.setdefault(name, {}), whole=self, part_name=name
        )

    async def pause(self, step: str, seconds: float) -> None:
        if step not in self.done:
            await self.wait(step, Pause(until=time.time() + min(seconds, self.seconds_left() or seconds)))

    def forget(self, *steps: str) -> None:
        """Have these steps done again."""
        for step in steps:
            self.done.pop(step, None)

    def seconds_left(self) -> float | None:
        if self.deadline is not None and self.deadline <= time.time():
            raise JobFailed("The task ran past its execution_timeout.")
        return self.deadline and self.deadline - time.time()

    async def _wait(self, step: str, wait: Wait) -> Any:
        if self.whole:
            return await self.whole._wait(f"{self.part_name}/{step}", wait)
        return await wait.run(self.site)
