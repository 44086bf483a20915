"""Following a job on all its nodes, and keeping its ranks in step."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Iterable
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
        await self._cancel(site, _ABANDON_LIMIT_S, leftovers=False)

    async def _cancel(self, site: Site, limit_s: float, leftovers: bool) -> None:
        async def cancel(node: Node) -> None:
            with contextlib.suppress(SkyError, TimeoutError):
                async with asyncio.timeout(limit_s):
                    (link,) = await nodes.links(site, [node])
                    await link.ask("jobs.cancel", job_ids=[self.job_id], leftovers=leftovers)
                    # Nobody else will read the lines that it printed last.
                    await asyncio.wait_for(self._read_rest(node, link), _LAST_LINES_LIMIT_S)

        if self.ours:
            await together(map(cancel, self.nodes))

    async def _read_rest(self, node: Node, link: Link) -> None:
        async for _ in self.follow(node, link):
            pass
        # Asking for the end confirms it, so that the worker that takes over repeats nothing.
        await link.ask(
            "jobs.read", job_id=self.job_id, reader=self.reader, offset=self.offsets[node.rank], seen=None
        )

    async def follow(self, node: Node, link: Link) -> AsyncIterator[dict[str, Any]]:
        """Log one rank's output to its end, and yield each piece of news."""
        output = Output(f"[rank {node.rank}] " if len(self.nodes) > 1 else "")
        news: dict[str, Any] = {"state": None, "ended": False}
        try:
            while not news["ended"]:
                offset = self.offsets.get(node.rank, 0)
                news, data = await link.call(
                    "jobs.read", job_id=self.job_id, reader=self.reader, offset=offset, seen=news["state"]
                )
                if data:
                    output.write(data)
                self.offsets[node.rank] = news["offset"]
                yield news
        finally:
            output.close()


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
        async for news in self.wait.follow(self.wait.nodes[index], self.links[index]):
            self.states[index] = news["state"]
            if news["ended"]:
                self.drained.add(index)
            self.news.set()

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
