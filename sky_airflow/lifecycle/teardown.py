"""Ending a cluster without cutting a job short or deleting the only copy of an output."""

import asyncio
import contextlib
import logging
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from sky_airflow.clouds.site import Site
from sky_airflow.lifecycle import disposal, nodes, notices, proof, workspaces
from sky_airflow.lifecycle.attempt import Attempt
from sky_airflow.lifecycle.draining import Row, let_jobs_end
from sky_airflow.lifecycle.proof import Verdict
from sky_airflow.lifecycle.reaper import reap
from sky_airflow.runner.job import FINAL_STATES
from sky_airflow.spec.cluster import NO_OUTPUTS, Node, cost_usd
from sky_airflow.spec.errors import NodeLost, NodeStopped, SkyError
from sky_airflow.spec.resources import Resources
from sky_airflow.transport.threads import in_thread

log = logging.getLogger(__name__)

_DEAF_AFTER_S = 15.0


@dataclass(frozen=True)
class Teardown:
    cluster_id: str
    places: Sequence[Resources]
    #: Nodes that were once known. They are asked after by name, in case a search misses them.
    expected: Sequence[Node] = ()
    #: Whether a job's task has finished, so that nobody is waiting for the job any more.
    is_leftover: Callable[[Row], bool] = lambda job: False
    #: The sources of the DAG's saves, to name if the nodes cannot be asked.
    sources: Sequence[str] = ()
    #: Whether this run detached a job.
    detached: bool = False
    #: The ranks of each such job that is known to have started, by its id.
    detached_jobs: dict[str, list[int]] = field(default_factory=dict)
    #: Called before their machines go.
    on_jobs_succeeded: Callable[[], None] = lambda: None
    #: Whether other runs may be using it.
    is_shared: bool = False
    linger_s: float = 0
    force: bool = False


async def tear_down(attempt: Attempt, wish: Teardown) -> dict[str, Any]:
    """Returns how many nodes were `removed` and `kept`, their cost, a `notice` of why, and any `failure`."""
    site = attempt.site
    while True:
        members = await nodes.find(site, wish.cluster_id, wish.places, unlisted="await")
        missed = [node for node in wish.expected if node.id not in {member.id for member in members}]
        members = nodes.distinct(members + await nodes.refresh(site, missed))
        try:
            failure, verdict, users = await _wind_down(attempt, members, wish)
            break
        except (NodeLost, NodeStopped):
            troubles = attempt.done["troubles"] = attempt.done.get("troubles", 0) + 1
            if troubles > len(members) + 1:
                raise
            attempt.forget("wake")
    summary = {"machine_hours": round(sum(node.hours for node in members), 4), "cost_usd": cost_usd(members)}
    if not failure:
        await in_thread(wish.on_jobs_succeeded)
    if verdict or users:
        notice = await (
            _leave_up(site, members, verdict, users) if users else disposal.keep(site, members, verdict)
        )
        failure = notice if verdict.is_precious else failure
        return {
            "removed": 0,
            "kept": 0 if users else len(members),
            **summary,
            "notice": notice,
            "failure": failure,
        }
    # Machines that are gone already may have left their key behind.
    await disposal.remove(site, nodes.distinct([*missed, *members]))
    cost = "" if summary["cost_usd"] is None else f", about ${summary['cost_usd']:.2f}"
    log.info(
        "Removed cluster %s: %d node(s), %.2f machine-hours%s.",
        wish.cluster_id,
        len(members),
        summary["machine_hours"],
        cost,
    )
    await _reap_nearby(site, members)
    return {"removed": len(members), "kept": 0, **summary, "notice": None, "failure": failure}


async def tear_down_by_hand(site: Site, members: list[Node], force: bool) -> dict[str, Any]:
    """For a person who picked a cluster from a list, with no DAG to say what it may hold."""
    head = members[0]
    wish = Teardown(
        head.cluster_id,
        [Resources(cloud=head.cloud, region=head.region)],
        members,
        is_shared=True,
        force=force,
    )
    return await tear_down(Attempt(site, f"down-{uuid.uuid4().hex[:8]}"), wish)


async def _wind_down(
    attempt: Attempt, members: list[Node], wish: Teardown
) -> tuple[str | None, Verdict, list[str]]:
    """Returns how a detached job failed, what is not saved, and the other runs that need the cluster."""
    site, awake = attempt.site, await _worth_asking(attempt, members, wish)
    failure = None if wish.force else await let_jobs_end(attempt, awake, wish.is_leftover, wish.detached_jobs)
    if wish.linger_s and awake and "linger" not in attempt.done:
        if "lingering" not in attempt.done:
            log.info("Lingering for %d s before the cluster goes.", wish.linger_s)
            await nodes.ask_all(site, awake, "activity.stay_up", seconds=wish.linger_s)
            attempt.done["lingering"] = True
        await attempt.pause("linger", wish.linger_s)
        return await _wind_down(attempt, members, wish)
    if wish.force:
        await _cancel_visibly(site, awake)
        return None, Verdict(), []
    if wish.is_shared and attempt.owner and (users := await workspaces.leave(attempt, awake)):
        return failure, (await proof.judge(attempt, awake)).of_run(attempt.run), users
    return failure, await disposal.close(attempt, awake), []


async def _worth_asking(attempt: Attempt, members: list[Node], wish: Teardown) -> list[Node]:
    """The nodes to look at first. One that is off or deaf is bothered with only if it may hold something."""
    site, used = attempt.site, [node for node in members if node.ready]
    if not used:
        return []
    if not nodes.can_power_off(site, used):
        return used
    if wish.force or not (wish.detached or wish.is_shared or any(node.holds != NO_OUTPUTS for node in used)):
        running = [node for node in used if node.state == "running"]
        with contextlib.suppress(SkyError, TimeoutError):
            await asyncio.wait_for(nodes.ask_all(site, running, "node.records"), _DEAF_AFTER_S)
            return running
        return []
    return await disposal.wake(attempt, used, wish.sources)


async def _cancel_visibly(site: Site, members: list[Node]) -> None:
    """A task whose machines just vanished would replace them. One that sees its job cancelled does not."""
    listings = await nodes.ask_all(site, members, "jobs.listing")
    live = {
        row["id"]
        for rows in listings
        for row in rows
        if row["state"] not in FINAL_STATES and not row["detached"]
    }
    if live:
        await nodes.ask_all(site, members, "jobs.cancel", job_ids=list(live))
        await asyncio.sleep(2)


async def _reap_nearby(site: Site, members: list[Node]) -> None:
    places = {Resources(cloud=node.cloud, region=node.region) for node in members}
    for problem in (await reap(site, places))[1]:
        log.warning("The reaper could not finish: %s", problem)


async def _leave_up(site: Site, members: list[Node], verdict: Verdict, users: list[str]) -> str:
    notice = f"The cluster stays up, since other runs are still using it: {', '.join(users)}."
    notice += f"\n{notices.kept(site, members, verdict)}" if verdict.held else ""
    log.warning("%s", notice)
    return notice
