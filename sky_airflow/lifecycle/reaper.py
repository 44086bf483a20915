"""The last line of defence: deleting what has been off for days."""

import logging
import time
from collections.abc import Iterable

from sky_airflow import clouds
from sky_airflow.clouds.site import Site
from sky_airflow.lifecycle import disposal, nodes
from sky_airflow.lifecycle.attempt import Attempt
from sky_airflow.spec.cluster import Node
from sky_airflow.spec.errors import SkyError
from sky_airflow.spec.resources import Resources
from sky_airflow.transport.threads import together

log = logging.getLogger(__name__)


def known_places(site: Site) -> list[Resources]:
    """Everywhere that this deployment is set up to reach."""
    settings = site.settings
    infras = ["local", *(f"ssh/{pool}" for pool in settings.ssh_pools)]
    infras += [cloud for cloud in clouds.PUBLIC if settings.deployment and site.has_machines(cloud)]
    default = Resources(settings.default_infra)
    if default.cloud:
        infras.append(str(default.cloud if default.cloud in clouds.PUBLIC else default.infra))
    return [Resources(infra) for infra in dict.fromkeys(infras)]


async def survey(site: Site, places: Iterable[Resources]) -> tuple[dict[str, list[Node]], list[str]]:
    """The nodes of each cluster, and what went wrong. One place in trouble hides no other."""
    found: list[Node] = []
    problems = []

    async def look(place: Resources) -> None:
        try:
            found.extend(await nodes.find(site, None, [place]))
        except SkyError as error:
            problems.append(f"{place.infra}: {error}")

    await together(map(look, places))
    return nodes.by_cluster(found), problems


async def reap(
    site: Site, places: Iterable[Resources], dry_run: bool = False
) -> tuple[list[Node], list[str]]:
    """Delete the clusters whose every node has expired. Returns those nodes, and what went wrong.

    One that nobody has looked at since its last job is started and asked first, though not in a dry run.
    """
    clusters, problems = await survey(site, places)
    reaped, cutoff = [], time.time() - site.settings.reap_after
    for members in clusters.values():
        if any(node.state != "stopped" or node.keep for node in members):
            continue
        undated = [node for node in members if node.stopped_at is None]
        expired = not undated and all(float(node.stopped_at or 0) <= cutoff for node in members)
        try:
            if undated and not dry_run:
                await nodes.by_cloud(site, undated, lambda cloud, own: cloud.note_off(own))
            if expired and (dry_run or await disposal.expire(Attempt(site, "reaper"), members)):
                reaped += members
        except SkyError as error:
            problems.append(f"{members[0].cluster_id}: {error}")
    return reaped, problems
