"""Ending a cluster without cutting a job short or deleting the only copy of an output."""

import asyncio
import contextlib
import logging
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from sky_airflow.clouds.site import Site
from sky_airflow.lifecycle import grants, nodes
from sky_airflow.lifecycle.attempt import Attempt
from sky_airflow.lifecycle.draining import Row, let_jobs_end
from sky_airflow.lifecycle.provision import booted
from sky_airflow.lifecycle.reaper import forget_name, reap
from sky_airflow.runner.job import FINAL_STATES
from sky_airflow.spec.cluster import Node, cost_usd
from sky_airflow.spec.errors import Disconnected, InputError, NodeLost, NodeStopped, SkyError, Unavailable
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
    #: The path of each outbound sync that has not succeeded, and the syncs that were skipped on purpose.
    pending: dict[str, str | None] = field(default_factory=dict)
    waived: Sequence[str] = ()
    #: Whether this run detached a job.
    detached: bool = False
    #: The ranks of each such job that is known to have started, by its id.
    detached_jobs: dict[str, list[int]] = field(default_factory=dict)
    #: Called before their machines go.
    on_jobs_succeeded: Callable[[], None] = lambda: None
    #: Whether only the nodes can tell if all is saved: others have used them, or they upload by themselves.
    may_hold_more: bool = False
    linger_s: float = 0
    force: bool = False


async def tear_down(attempt: Attempt, wish: Teardown) -> dict[str, Any]:
    """Returns how many nodes were `removed` and `kept`, their cost, and any `failure` to raise."""
    site = attempt.site
    while True:
        members = await nodes.find(site, wish.cluster_id, wish.places, unlisted="await")
        missed = [node for node in wish.expected if node.id not in {member.id for member in members}]
        members = nodes.distinct(members + await nodes.refresh(site, missed))
        try:
            failure, unsaved = await _wind_down(attempt, members, wish)
            break
        except (NodeLost, NodeStopped):
            troubles = attempt.done["troubles"] = attempt.done.get("troubles", 0) + 1
            if troubles > len(members) + 1:
                raise
            attempt.forget("wake")
    summary = {"machine_hours": round(sum(node.hours for node in members), 4), "cost_usd": cost_usd(members)}
    if not failure:
        await in_thread(wish.on_jobs_succeeded)
    if unsaved:
        failure = await _keep(site, members, unsaved) or failure
        return {"removed": 0, "kept": len(members), **summary, "failure": failure}
    # Machines that are gone already may have left their key behind.
    await nodes.terminate(site, nodes.distinct([*missed, *members]))
    for name in {node.cluster_name for node in [*missed, *members]}:
        await in_thread(forget_name, site, name)
    cost = "" if summary["cost_usd"] is None else f", about ${summary['cost_usd']:.2f}"
    log.info(
        "Removed cluster %s: %d node(s), %.2f machine-hours%s.",
        wish.cluster_id,
        len(members),
        summary["machine_hours"],
        cost,
    )
    await _reap_nearby(site, members)
    return {"removed": len(members), "kept": 0, **summary, "failure": failure}


async def tear_down_by_hand(site: Site, members: list[Node], force: bool) -> dict[str, Any]:
    """For a person who picked a cluster from a list, with no DAG to say what it may hold."""
    head = members[0]
    wish = Teardown(
        head.cluster_id,
        [Resources(cloud=head.cloud, region=head.region)],
        members,
        may_hold_more=True,
        force=force,
    )
    return await tear_down(Attempt(site, f"down-{uuid.uuid4().hex[:8]}"), wish)


async def _wind_down(
    attempt: Attempt, members: list[Node], wish: Teardown
) -> tuple[str | None, list[tuple[Node, Row]]]:
    """Returns how a detached job failed, and the outputs that are not saved."""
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
        return None, []
    if wish.may_hold_more:
        await grants.renew(site, await nodes.links(site, awake), run=None)
    found = await nodes.ask_all(site, awake, "closing.wind_down", pending=wish.pending, waived=wish.waived)
    return failure, [(node, output) for node, outputs in zip(awake, found, strict=True) for output in outputs]


async def _worth_asking(attempt: Attempt, members: list[Node], wish: Teardown) -> list[Node]:
    """The nodes to look at first. One that is off or deaf is bothered with only if it may hold something."""
    site, used = attempt.site, [node for node in members if node.ready]
    if not used:
        return []
    if not nodes.can_power_off(site, used):
        return used
    if wish.force or not (
        wish.pending or wish.detached or wish.may_hold_more or any(node.keep for node in used)
    ):
        running = [node for node in used if node.state == "running"]
        with contextlib.suppress(SkyError, TimeoutError):
            await asyncio.wait_for(nodes.ask_all(site, running, "node.records"), _DEAF_AFTER_S)
            return running
        return []
    try:
        used = await booted(attempt, used, "wake")
        await nodes.ask_all(site, used, "node.records")
    except (Disconnected, InputError, Unavailable) as error:
        await nodes.by_cloud(site, used, lambda cloud, own: cloud.stop(own, keep=True))
        raise SkyError(
            f"The machines are off but kept: they may hold outputs and could not be asked. {error}"
        ) from None
    return used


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


async def _keep(site: Site, members: list[Node], unsaved: list[tuple[Node, Row]]) -> str | None:
    precious = any(output["job_succeeded"] for _, output in unsaved)
    await nodes.by_cloud(site, members, lambda cloud, own: cloud.stop(own, keep=precious))
    places = "\n".join(
        f"  {output['path']} on {node.machine_id or node.host}, for the task {output['task']}"
        for node, output in unsaved
    )
    message = (
        f"The cluster was kept, because it holds the only copy of:\n{places}\n"
        "Clear that task to save it; teardown then runs again. To discard it, tear down with force=True."
    )
    log.warning("%s", message)
    return message if precious else None
