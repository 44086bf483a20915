"""Giving each DAG run on a shared cluster a working folder that no other is using, as on a CI agent."""

import itertools
import logging
from collections.abc import Sequence

from sky_airflow.lifecycle import nodes, proof
from sky_airflow.lifecycle.attempt import Attempt
from sky_airflow.lifecycle.proof import Claim
from sky_airflow.spec.cluster import Cluster, Node

log = logging.getLogger(__name__)


async def hold(attempt: Attempt, cluster: Cluster, may_take: bool = True) -> Cluster:
    """The cluster, in the workspace that this run holds. If it has none and takes none, in the main one."""
    if not cluster.is_shared or attempt.is_guest:
        return cluster
    return cluster.in_workspace(await attempt.once("workspace", lambda: _find(attempt, cluster, may_take)))


async def leave(attempt: Attempt, members: Sequence[Node]) -> list[str]:
    """Returns the other runs that hold a workspace and have yet to come to their own teardown."""
    staying = await nodes.ask_all(attempt.site, members[:1], "workspaces.leave", run=attempt.run)
    return [run for runs in staying for run in runs if not attempt.runs.has_ended(run)]


async def _find(attempt: Attempt, cluster: Cluster, may_take: bool) -> str:
    held = await nodes.ask_all(attempt.site, cluster.nodes, "workspaces.visit", run=attempt.run)
    name = next((name for name in held if name is not None), None)
    if name is None and not may_take:
        return ""
    while name is None:
        name = await _take_a_free_one(attempt, cluster)
    # The other nodes follow the head, and a new machine the old ones.
    lacking = [node for node, its in zip(cluster.nodes, held, strict=True) if its != name]
    await nodes.ask_all(
        attempt.site, lacking, "workspaces.take", run=attempt.run, workspace=name, visits=None
    )
    return name


async def _take_a_free_one(attempt: Attempt, cluster: Cluster) -> str | None:
    """None if another run was quicker."""
    site = attempt.site
    listings = await nodes.ask_all(site, cluster.nodes, "workspaces.listing")
    verdict, reasons = await proof.judge(attempt, cluster.nodes), []
    for name in itertools.chain([""], map(str, itertools.count(2))):
        known = [listing[name] for listing in listings if name in listing]
        others = {run for each in known for run in each["runs"]} - {attempt.run}
        if any(each["busy"] for each in known) or not all(map(attempt.runs.has_ended, others)):
            reasons.append("is in use")
        elif any(claim["workspace"] == name and _lies_inside(claim) for claim in verdict.held):
            reasons.append("holds an output that is not saved")
        else:
            break
    visits = listings[0].get(name, {}).get("visits", 0)
    (taken,) = await nodes.ask_all(
        site, cluster.nodes[:1], "workspaces.take", run=attempt.run, workspace=name, visits=visits
    )
    if taken == name:
        # From here on, what lies there is this run's.
        await proof.release(
            attempt, cluster.nodes, [claim for claim in verdict.released if claim["workspace"] == name]
        )
        if name:
            log.info("This run gets the working folder number %s, since the main one %s.", name, reasons[0])
    return taken


def _lies_inside(claim: Claim) -> bool:
    return claim.is_unaccounted_for or any(place["inside"] for _, place in claim.unsaved)
