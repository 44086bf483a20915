"""Working on a cluster whose machines may have stopped or vanished, before the task or during it."""

import logging
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from sky_airflow.lifecycle import nodes, workspaces
from sky_airflow.lifecycle.attempt import Attempt
from sky_airflow.lifecycle.history import History
from sky_airflow.lifecycle.jobs import retire_lost
from sky_airflow.lifecycle.provision import booted
from sky_airflow.lifecycle.replacement import current_nodes, replace_lost
from sky_airflow.spec.cluster import Cluster, Node
from sky_airflow.spec.errors import InputError, NodeLost, NodeStopped

log = logging.getLogger(__name__)

Result = TypeVar("Result")
Action = Callable[[Attempt, Cluster], Awaitable[Result]]

_MOST_RESTARTS = 3


async def with_recovery(
    attempt: Attempt, known: Cluster, history: History, action: Action[Result], limit: int
) -> Result:
    """Run `action` on machines that have all that `history` gave them, replacing those that are lost."""

    async def life(part: Attempt) -> Result:
        whole = await replace_lost(part, known, history, limit) if "replaced" in attempt.done else known
        cluster = await workspaces.hold(part, await _awake(part, whole))
        if "replaced" in attempt.done:
            await part.once("retire", lambda: retire_lost(part, cluster))
        await history.catch_up(part, cluster)
        return await action(part, cluster)

    while True:
        number = attempt.done.get("replaced", 0)
        try:
            return await _through_restarts(attempt.within(f"life {number}"), life)
        except NodeLost as error:
            log.warning("%s", error)
            await attempt.abandon()
            if number > limit + _MOST_RESTARTS:
                raise
            attempt.forget(f"life {number}")
            attempt.done["replaced"] = number + 1


async def with_outputs(
    attempt: Attempt, known: Cluster, history: History, action: Action[Result], all_nodes: bool | None
) -> Result:
    """Run `action` on the machines that hold a job's outputs. New ones would be of no use."""

    async def life(part: Attempt) -> Result:
        async def look() -> list[dict[str, Any]]:
            return [node.plain() for node in await current_nodes(part, known)]

        needed = known.nodes[:1] if all_nodes is False else known.nodes
        if not nodes.can_power_off(attempt.site, known.nodes):
            cluster = known.with_nodes(needed)
        else:
            members = [Node.model_validate(node) for node in await part.once("nodes", look)]
            members = [node for node in members if node.rank < len(needed)]
            if len(members) < len(needed):
                raise gone(f"Machines of cluster {known.name} are gone.")
            cluster = known.with_nodes(await booted(part, members, "wake"))
        so_far = await history.with_failed_jobs(part, cluster)
        cluster = await workspaces.hold(part, cluster, may_take=not so_far.jobs)
        await so_far.check_jobs(part, cluster)
        return await action(part, cluster)

    def gone(cause: object) -> InputError:
        return InputError(f"{cause} {history.what_to_clear(range(len(known.nodes)))}".strip())

    if "lost" not in attempt.done:
        try:
            return await _through_restarts(attempt, life)
        except NodeLost as error:
            log.warning("%s Looking for its disk.", error)
            await attempt.abandon()
            attempt.done["lost"] = True
    try:
        return await _through_restarts(attempt.within("again", work=f"{attempt.work}-again"), life)
    except NodeLost as error:
        raise gone(error) from None


async def _through_restarts(attempt: Attempt, life: Callable[[Attempt], Awaitable[Result]]) -> Result:
    while True:
        try:
            return await life(attempt)
        except NodeStopped as error:
            attempt.done["restarts"] = attempt.done.get("restarts", 0) + 1
            if attempt.done["restarts"] > _MOST_RESTARTS:
                raise
            log.warning("%s Starting it again, to see how far it got.", error)
            attempt.forget("nodes", "wake")


async def _awake(attempt: Attempt, known: Cluster) -> Cluster:
    if not nodes.can_power_off(attempt.site, known.nodes):
        return known

    async def look() -> list[dict[str, Any]]:
        members = [node for node in await nodes.refresh(attempt.site, known.nodes) if not node.lost]
        if len(members) < len(known.nodes):
            raise NodeLost(f"Cluster {known.name} no longer has the machines that it was provisioned with.")
        return [node.plain() for node in members]

    members = [Node.model_validate(node) for node in await attempt.once("nodes", look)]
    return known.with_nodes(await booted(attempt, members, "wake"))
