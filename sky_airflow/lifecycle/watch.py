"""Following a job on all its nodes, and keeping its ranks in step."""

import asyncio
import contextlib
import math
import time
from collections.abc import Iterable
from typing import Any, ClassVar, Literal

from sky_airflow.clouds.site import Site
from sky_airflow.lifecycle import grants, nodes
from sky_airflow.lifecycle.attempt import Wait
from sky_airflow.lifecycle.log_groups import log_group
from sky_airflow.lifecycle.output import Output
from sky_airflow.runner.job import FINAL_STATES
from sky_airflow.spec.cluster import Node
from sky_airflow.spec.errors import NodeLost, SkyError
from sky_airflow.transport.link import Link
from sky_airflow.transport.threads import together

State = dict[str, Any]

_ABANDON_LIMIT_S = 25
_LAST_LINES_LIMIT_S = 3
_LAST_UPLOAD_LIMIT_S = 900


class JobWait(Wait):
    """Returns the job's state on each node."""

    worth_holding_s: ClassVar[float] = 2

    nodes: tuple[Node, ...]
    job_id: str
    until: Literal["ended", "started"] = "ended"
    #: Whose place in the logs the nodes remember.
    reader: str | None = None
    #: A job that someone else started is only looked at.
    ours: bool = True
    #: The DAG run whose bucket credentials to keep fresh meanwhile; None for every run.
    dag_run: str | None = None
    #: The output is folded under this, if it is given.
    title: str | None = None
    offsets: dict[int, int] = {}  # noqa: RUF012

    async def run(self, site: Site) -> list[State]:
        links = await nodes.links(site, self.nodes)
        watch = _Watch(self, links)
        try:
            with log_group(self.title):
                await together(
                    [
                        watch.conduct(),
                        grants.keep_fresh(site, links, self.dag_run),
                        *map(watch.follow, range(len(links))),
                    ]
                )
        except _Done:
            if len(links) > 1 and any(map(went_wrong, watch.states)):
                # Also where a rank had ended, since others may have started things there.
                await self._cancel(site, _ABANDON_LIMIT_S, leftovers=False)
        except NodeLost:
            # The survivors' last uploads are what the job will resume from.
            await self._cancel(site, _LAST_UPLOAD_LIMIT_S, leftovers=True)
            raise
        return watch.states

    async def abandon(self, site: Site) -> None:
        began = time.monotonic()
        await self._cancel(site, _ABANDON_LIMIT_S, leftovers=False)
        if self.ours and self.reader:  # Nobody else will read the lines that it printed last.
            with contextlib.suppress(SkyError, TimeoutError):
                async with asyncio.timeout(
                    min(_LAST_LINES_LIMIT_S, began + _ABANDON_LIMIT_S - time.monotonic())
                ):
                    watch = _Watch(self, await nodes.links(site, self.nodes))
                    await together(map(watch.follow, range(len(self.nodes))))

    async def _cancel(self, site: Site, limit_s: float, leftovers: bool) -> None:
        async def cancel(node: Node) -> None:
            with contextlib.suppress(SkyError, TimeoutError):
                async with asyncio.timeout(limit_s):
                    await nodes.ask_all(
                        site, [node], "jobs.cancel", job_ids=[self.job_id], leftovers=leftovers
                    )

        if self.ours:
            await together(map(cancel, self.nodes))


class _Done(Exception):
    pass


class _Watch:
    def __init__(self, wait: JobWait, links: list[Link]) -> None:
        self.wait, self.links = wait, links
        self.states: list[State] = [{"state": "starting"} for _ in links]
        self.drained: set[int] = set()
        self.news = asyncio.Event()
        self.told: set[tuple[int, str]] = set()

    async def follow(self, index: int) -> None:
        rank, seen = self.wait.nodes[index].rank, None
        output = Output(f"[rank {rank}] " if len(self.links) > 1 else "")
        try:
            while index not in self.drained:
                offset = self.wait.offsets.get(rank, 0)
                news, data = await self.links[index].call(
                    "jobs.read", job_id=self.wait.job_id, reader=self.wait.reader, offset=offset, seen=seen
                )
                if data:
                    output.write(data)
                self.wait.offsets[rank] = news["offset"]
                self.states[index] = seen = news["state"]
                if news["ended"]:
                    self.drained.add(index)
                self.news.set()
        finally:
            output.close()

    async def conduct(self) -> None:
        while True:
            await self.news.wait()
            self.news.clear()
            if len(self.drained) == len(self.links) or (self.wait.until == "started" and self._all_started()):
                raise _Done
            for order, indexes in self._orders():
                fresh = [index for index in indexes if (index, order) not in self.told]
                self.told.update((index, order) for index in fresh)
                await together(
                    self.links[index].ask("jobs.tell", job_id=self.wait.job_id, order=order)
                    for index in fresh
                )

    def _orders(self) -> Iterable[tuple[str, list[int]]]:
        def where(*names: str) -> list[int]:
            return [index for index, state in enumerate(self.states) if state["state"] in names]

        if any(map(went_wrong, self.states)):
            yield "cancel", [index for index in where(*_LIVE) if not self.states[index].get("failing")]
            return
        if not where("starting", "queued"):
            # Every gang takes its hosts in the same order, so no two can wait for each other.
            held = sorted(where("held"), key=lambda index: (self.wait.nodes[index].host, index))
            yield ("admit", held[:1]) if held else ("go", where("ready") if len(self.links) > 1 else [])
        if all(state.get("standby") or state["state"] in ("finishing", "succeeded") for state in self.states):
            yield "release", where("running")

    def _all_started(self) -> bool:
        started = all(state.get("serving") or state.get("standby") for state in self.states)
        return started and not any(map(went_wrong, self.states))


_LIVE = ("starting", "held", "queued", "ready", "running")


def went_wrong(state: State) -> bool:
    return bool(state.get("failing")) or (state["state"] in FINAL_STATES and state["state"] != "succeeded")


def blame(state: State) -> tuple[int, float]:
    """Least for the cause. The ranks that we stopped, or that tripped over the first to fail, are not it."""
    return {"lost": 0, "cancelled": 2, "succeeded": 3}.get(state["state"], 1), state.get("ended") or math.inf
