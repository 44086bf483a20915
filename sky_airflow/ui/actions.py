"""Cancelling and tearing down, in the cache's thread, since either can outlast a request."""

import asyncio
import threading
import time
import uuid
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from fastapi import HTTPException

from sky_airflow.clouds.site import Site
from sky_airflow.lifecycle import queue
from sky_airflow.lifecycle.teardown import tear_down_by_hand
from sky_airflow.spec.errors import SkyError
from sky_airflow.ui.cache import Cache, LiveCluster, explain
from sky_airflow.ui.views import Action

_SHOWN_FOR_S = 600
_CANCEL_PATIENCE_S = 120


@dataclass
class Order:
    action: Action
    #: Whose readers may see it, and the run in whose view it stays.
    dag_id: str | None
    run_id: str | None
    force: bool
    work: Future[None] | None = None

    def end(self, state: str, message: str) -> None:
        self.action = self.action.model_copy(
            update={"state": state, "message": message, "ended": time.time()}
        )


class Actions:
    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        #: The latest for each cluster and job.
        self._orders: dict[tuple[str, str | None], Order] = {}
        self._lock = threading.Lock()

    def recent(self) -> list[Order]:
        now = time.time()
        with self._lock:
            self._orders = {
                key: order
                for key, order in self._orders.items()
                if now - (order.action.ended or now) < _SHOWN_FOR_S
            }
            return sorted(self._orders.values(), key=lambda order: order.action.started)

    def cancel(self, cluster: LiveCluster, job: dict[str, Any]) -> Action:
        async def work(site: Site) -> str:
            await asyncio.wait_for(queue.cancel(site, cluster.awake, job["id"]), _CANCEL_PATIENCE_S)
            return "The job was cancelled."

        action = _action(cluster, kind="cancel", job_id=job["id"], message="Cancelling the job.")
        owner = job if job["dag_id"] else cluster.nodes[0].owner
        return self._start(Order(action, owner.get("dag_id"), owner.get("run_id"), False), cluster, work)

    def tear_down(self, cluster: LiveCluster, force: bool) -> Action:
        async def work(site: Site) -> str:
            if notice := (await tear_down_by_hand(site, cluster.nodes, force))["notice"]:
                raise SkyError(f"It was stopped and not removed. {notice}")
            return "The cluster was removed."

        message = "Removing the cluster." if force else "Removing the cluster once its jobs have ended."
        action = _action(cluster, kind="teardown", message=message)
        order = Order(action, cluster.dag_id, cluster.nodes[0].owner.get("run_id"), force)
        return self._start(order, cluster, work)

    def _start(self, order: Order, cluster: LiveCluster, work: Callable[[Site], Awaitable[str]]) -> Action:
        action = order.action

        async def carry_out() -> None:
            try:
                message = await work(await self._cache.site(cluster.login))
            except Exception as error:
                await self._cache.changed(action.cluster_id)
                order.end("failed", explain(error))
            else:
                await self._cache.changed(action.cluster_id, removed=action.kind == "teardown")
                order.end("done", message)

        with self._lock:
            earlier = self._orders.get((action.cluster_id, action.job_id))
            if earlier and earlier.work and earlier.action.state == "running":
                if earlier.force or not order.force:
                    raise HTTPException(409, f"That is under way already. {earlier.action.message}")
                earlier.work.cancel()  # Force overtakes a teardown that is waiting for a job.
            self._orders[action.cluster_id, action.job_id] = order
            order.work = self._cache.submit(carry_out())
        return action


def _action(cluster: LiveCluster, **details: Any) -> Action:
    head = cluster.nodes[0]
    return Action(
        id=uuid.uuid4().hex,
        cluster_id=head.cluster_id,
        cluster_name=head.cluster_name or head.cluster_id,
        started=time.time(),
        **details,
    )
