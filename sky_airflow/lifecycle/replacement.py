"""Making a cluster whole again after it has lost machines."""

import logging
import time
from typing import Any

from sky_airflow.lifecycle import disposal, nodes
from sky_airflow.lifecycle.attempt import Attempt
from sky_airflow.lifecycle.history import History
from sky_airflow.lifecycle.provision import provision
from sky_airflow.spec.cluster import Cluster, Node
from sky_airflow.spec.errors import InputError, JobFailed, Unavailable
from sky_airflow.transport.threads import in_thread

log = logging.getLogger(__name__)


async def replace_lost(attempt: Attempt, known: Cluster, history: History, limit: int) -> Cluster:
    """Another task may have seen to it already, and then nothing is counted or launched."""
    request, memory = known.request, attempt.root.done

    async def rebuild() -> dict[str, Any]:
        can_move = await attempt.once("assess", lambda: _assess(attempt, known, history, limit))
        if can_move and "moved" not in attempt.done:
            impatient = request.model_copy(update={"retry_until_up": False})
            try:
                return (await provision(attempt.within("here"), impatient)).plain()
            except Unavailable as error:
                if not await disposal.give_up(attempt, await current_nodes(attempt, known)):
                    raise
                log.warning("%s\nThe whole cluster moves.", error)
                attempt.done["moved"] = True
        avoid = [loss["place"] for loss in memory.get("losses", []) if loss["again"]]
        return (await provision(attempt.within("anywhere"), request, avoid)).plain()

    cluster = Cluster.model_validate(await attempt.once("replace", rebuild))
    memory["place"] = cluster.nodes[0].infra
    return cluster.model_copy(update={"request": request})


async def current_nodes(attempt: Attempt, known: Cluster) -> list[Node]:
    """The cluster's nodes now, wherever a recovery may have taken them."""
    members = await nodes.refresh(attempt.site, known.nodes)
    if len(members) == len(known.nodes):
        return members
    places = await in_thread(nodes.placed, attempt.site, known.request.hardware)
    return await nodes.find(attempt.site, known.id, places)


async def _assess(attempt: Attempt, known: Cluster, history: History, limit: int) -> bool:
    """Count the loss. Returns whether there are survivors that may be given up, to start elsewhere."""
    survivors = [node for node in await current_nodes(attempt, known) if not node.lost]
    lost = sorted(set(range(known.request.num_nodes)) - {node.rank for node in survivors})
    if not lost:
        return False
    ranks, losses = ", ".join(map(str, lost)), attempt.root.done.setdefault("losses", [])
    if advice := history.what_to_clear(lost):
        raise InputError(f"Rank {ranks} of cluster {known.name} is gone. {advice}")
    if len(losses) >= limit:
        raise JobFailed(f"Machines were lost {len(losses) + 1} time(s), and max_recoveries is {limit}.")
    place = survivors[0].infra if survivors else attempt.root.done.get("place", known.nodes[0].infra)
    again = any(loss["place"] == place for loss in losses)
    losses.append({"place": place, "ranks": lost, "time": time.time(), "again": again})
    log.info("Recovery %d of at most %d: replacing rank %s.", len(losses), limit, ranks)
    if not survivors or await _must_stay(attempt, known, survivors):
        return False
    if again and await disposal.give_up(attempt, await current_nodes(attempt, known)):
        log.info("%s keeps losing machines, so the whole cluster moves if it can.", place)
    return not again


async def _must_stay(attempt: Attempt, known: Cluster, survivors: list[Node]) -> bool:
    """Survivors may hold what other tasks have made."""
    if known.request.name or not nodes.can_power_off(attempt.site, survivors):
        return True
    if any(node.state != "running" for node in survivors):
        return True
    jobs = [job for jobs in await nodes.ask_all(attempt.site, survivors, "jobs.listing") for job in jobs]
    return any(
        job["kind"] == "run" and not (job["service"] or job["id"].startswith(attempt.work)) for job in jobs
    )
