"""Waiting for a cluster's jobs before it goes."""

import logging
from collections.abc import Callable
from typing import Any

from sky_airflow.lifecycle import jobs, nodes
from sky_airflow.lifecycle.attempt import Attempt
from sky_airflow.lifecycle.watch import JobWait
from sky_airflow.runner.job import FINAL_STATES
from sky_airflow.spec.cluster import Node
from sky_airflow.spec.errors import JobFailed
from sky_airflow.transport.threads import together

log = logging.getLogger(__name__)

Row = dict[str, Any]


async def let_jobs_end(
    attempt: Attempt, members: list[Node], is_leftover: Callable[[Row], bool], started: dict[str, list[int]]
) -> str | None:
    """End the leftovers and wait for all other jobs but services. Returns how a job of this run failed."""
    links = await nodes.links(attempt.site, members)
    # Noted, since a job leaves no trace once its machine is gone.
    owed: dict[str, list[int]] = attempt.done.setdefault("detached", dict(started))
    lost: dict[str, int] = attempt.done.setdefault("lost", {})
    while True:
        listings = await together(link.ask("jobs.listing") for link in links)
        ranks: dict[str, list[tuple[Node, Row]]] = {}
        for node, listing in zip(members, listings, strict=True):
            for row in listing:
                ranks.setdefault(row["id"], []).append((node, row))
        rows = {job_id: parts[0][1] for job_id, parts in ranks.items() if not parts[0][1]["service"]}
        live = [
            job_id for job_id in rows if any(row["state"] not in FINAL_STATES for _, row in ranks[job_id])
        ]
        for job_id in owed.keys() - attempt.done.keys():
            if gone := set(owed[job_id]) - {node.rank for node, _ in ranks.get(job_id, ())}:
                lost.setdefault(job_id, min(gone))
        leftovers = [
            job_id
            for job_id in live
            if job_id in lost or (not rows[job_id]["detached"] and is_leftover(rows[job_id]))
        ]
        if leftovers:
            log.info("Ending what finished tasks left running: %s", ", ".join(leftovers))
            await together(link.ask("jobs.cancel", job_ids=leftovers) for link in links)
        awaited = [job_id for job_id in live if job_id not in leftovers]
        # Of a task's attempts, only the last one counts.
        detached = {
            job_id.rpartition(".")[0]: job_id
            for job_id, row in rows.items()
            if row["detached"] and is_leftover(row)
        }
        unseen = [job_id for job_id in detached.values() if job_id not in attempt.done]
        if not (awaited or unseen):
            break
        job_id = (awaited or unseen)[0]
        log.info("Waiting for job %s.", job_id)
        attempt.forget(job_id)
        its_nodes = tuple(node for node, _ in ranks[job_id])
        if job_id in detached.values():
            owed.setdefault(job_id, [node.rank for node in its_nodes])
        await attempt.wait(job_id, JobWait(nodes=its_nodes, job_id=job_id, reader=attempt.work, ours=False))
    if lost:
        job_id, rank = min(lost.items())
        return f"The detached job {job_id} may not have finished: the machine of rank {rank} is gone."
    try:
        for job_id in detached.values():
            jobs.check(
                attempt.done[job_id], f"The detached job {job_id}", [node.rank for node, _ in ranks[job_id]]
            )
    except JobFailed as error:
        return str(error)
    return None
