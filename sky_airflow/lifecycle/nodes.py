"""Finding a cluster's nodes and talking to all of them."""

import logging
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, Literal, TypeVar

from sky_airflow import clouds
from sky_airflow.clouds.contract import Cloud
from sky_airflow.clouds.site import Site
from sky_airflow.spec.cluster import Node
from sky_airflow.spec.errors import HostsDown, InputError, SkyError
from sky_airflow.spec.resources import Resources
from sky_airflow.transport.link import Link
from sky_airflow.transport.threads import together

log = logging.getLogger(__name__)

Result = TypeVar("Result")


def placed(site: Site, hardware: Iterable[Resources]) -> list[Resources]:
    """The alternatives, each with a cloud that we know."""
    alternatives = []
    for resources in hardware:
        for default in [resources] if resources.cloud else _default_places(site):
            parts = [default.cloud, resources.region or default.region, resources.zone or default.zone]
            clouds.named(str(default.cloud), site)
            alternatives.append(resources.copy(infra="/".join(part or "*" for part in parts)))
    return alternatives


def _default_places(site: Site) -> list[Resources]:
    default = site.settings.default_infra
    infras = [default] if default else list(filter(site.has_machines, clouds.PUBLIC))
    if not infras:
        raise InputError(
            f"Say where to run: give Resources an infra ({clouds.INFRA_FORMS}), set [sky_airflow] "
            "default_infra, or add the connection aws_default or google_cloud_default."
        )
    return list(map(Resources, infras))


async def find(
    site: Site,
    cluster_id: str | None,
    places: Iterable[Resources],
    unlisted: Literal["finish", "await"] | None = None,
    launching: bool = False,
) -> list[Node]:
    """Every node with this identity. `unlisted` says what to do about a launch that was cut short."""
    places = {place.infra: place for place in places}.values()
    found: list[Node] = []
    problems: list[SkyError] = []

    async def gather(search: Awaitable[list[Node]]) -> None:
        try:
            found.extend(await search)
        except SkyError as error:
            problems.append(error)

    if cluster_id and unlisted:
        names = dict.fromkeys(str(place.cloud) for place in places)
        await together(
            gather(clouds.named(name, site).find_unlisted(cluster_id, unlisted == "finish")) for name in names
        )
    await together(gather(clouds.named(str(place.cloud), site).find(cluster_id, place)) for place in places)
    members = sorted(distinct(found), key=lambda node: node.rank)
    # A cluster is in one place, so trouble elsewhere hides none of it. A launch moves on from a dead pool.
    whole = len(places) > 1 and members and len({node.rank for node in members}) >= members[0].cluster_size
    can_move_on = launching and len(problems) < len(places)
    for problem in problems:
        if not (whole or (can_move_on and isinstance(problem, HostsDown))):
            raise problem
        log.warning("Not every place could be searched. %s", problem)
    return members


def distinct(nodes: Iterable[Node]) -> list[Node]:
    """Of two descriptions of one node, the later counts."""
    return list({node.id: node for node in nodes}.values())


def by_cluster(nodes: Iterable[Node]) -> dict[str, list[Node]]:
    clusters: dict[str, list[Node]] = {}
    for node in sorted(distinct(nodes), key=lambda node: node.rank):
        clusters.setdefault(node.cluster_id, []).append(node)
    return clusters


def can_power_off(site: Site, nodes: Sequence[Node]) -> bool:
    return clouds.named(nodes[0].cloud, site).powers_off


async def terminate(site: Site, nodes: Sequence[Node]) -> None:
    await by_cloud(site, nodes, lambda cloud, own: cloud.terminate(own))


async def by_cloud(
    site: Site, nodes: Sequence[Node], action: Callable[[Cloud, list[Node]], Awaitable[Result]]
) -> list[Result]:
    names = dict.fromkeys(node.cloud for node in nodes)
    return await together(
        action(clouds.named(name, site), [node for node in nodes if node.cloud == name]) for name in names
    )


async def refresh(site: Site, nodes: Sequence[Node]) -> list[Node]:
    groups = await by_cloud(site, nodes, lambda cloud, own: cloud.refresh(own))
    return sorted((node for group in groups for node in group), key=lambda node: node.rank)


async def links(site: Site, nodes: Sequence[Node]) -> list[Link]:
    found = await together(clouds.named(node.cloud, site).link(node) for node in nodes)
    for node, link in zip(nodes, found, strict=True):
        link.folder += f"@{node.workspace}" if node.workspace else ""
    return found


async def ask_all(site: Site, nodes: Sequence[Node], operation: str, **arguments: Any) -> list[Any]:
    return await together(link.ask(operation, **arguments) for link in await links(site, nodes))
