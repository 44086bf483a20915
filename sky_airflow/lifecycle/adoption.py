"""Taking over the machines that already exist under a cluster's identity."""

import logging
from collections.abc import Sequence

from sky_airflow.clouds.site import Site
from sky_airflow.lifecycle import disposal, nodes
from sky_airflow.lifecycle.attempt import Attempt
from sky_airflow.spec import gpus
from sky_airflow.spec.cluster import Cluster, Node, Request, name_key
from sky_airflow.spec.errors import InputError
from sky_airflow.spec.resources import Resources
from sky_airflow.transport.threads import in_thread

log = logging.getLogger(__name__)


async def existing(attempt: Attempt, request: Request, alternatives: Sequence[Resources]) -> list[Node]:
    site = attempt.site
    found = await nodes.find(site, request.id, alternatives, unlisted="finish", launching=True)
    # A search passes over a pool's host that is down, so the nodes that a name had are asked one by one.
    if request.name and (described := await in_thread(site.load, name_key(request.name))):
        known = Cluster.model_validate_json(described).nodes
        found += await nodes.refresh(
            site, [node for node in known if node.id not in {each.id for each in found}]
        )
    members = await without_duplicates(site, await disposal.without_wrecks(attempt, found))
    if members:
        satisfied_alternative(request, alternatives, members)
        log.info("Cluster %s has %d node(s) already; using them.", request.name or request.id, len(members))
    return members


async def without_duplicates(site: Site, found: Sequence[Node], own: Sequence[Node] = ()) -> list[Node]:
    """One node for each rank. The older launch wins, which both sides of a race see alike at any moment."""
    ranked = sorted(nodes.distinct(found), key=lambda node: (node.created, node.id))
    kin = [node for node in ranked if _lineage(node) == _lineage(ranked[0])]
    winners = {node.rank: node for node in reversed(kin)}
    ours = {node.id for node in own}
    # Another's node that is ready may have jobs. If they do not remove it, teardown will, after a look.
    losers = [node for node in ranked if winners.get(node.rank) is not node]
    if doomed := [node for node in losers if node.id in ours or not node.ready]:
        log.info("Two launches raced for this cluster; removing the later one.")
        await nodes.terminate(site, doomed)
    return sorted(winners.values(), key=lambda node: node.rank)


def _lineage(node: Node) -> tuple[str | None, ...]:
    return node.cloud, node.region, node.key


def satisfied_alternative(
    request: Request, alternatives: Sequence[Resources], members: Sequence[Node]
) -> Resources:
    differences = []
    for hardware in alternatives:
        difference = next(filter(None, (_difference(request, hardware, node) for node in members)), None)
        if not difference:
            return hardware
        differences.append(difference)
    raise InputError(
        f"Cluster {request.name or request.id} exists and is not what this task asks for: "
        f"{'; '.join(differences)}. Use another cluster_name, or tear it down first."
    )


def _difference(request: Request, hardware: Resources, node: Node) -> str | None:
    if node.cluster_size != request.num_nodes:
        return f"it has {node.cluster_size} node(s), not {request.num_nodes}"
    place = zip(
        (hardware.cloud, hardware.region, hardware.zone), (node.cloud, node.region, node.zone), strict=True
    )
    if any(wanted not in (None, actual) for wanted, actual in place):
        return f"it is on {node.infra}, not {hardware.infra}"
    if (
        node.instance_type
        and (hardware.instance_type or node.instance_type).lower() != node.instance_type.lower()
    ):
        return f"it is a {node.instance_type}, not a {hardware.instance_type}"
    if node.spot and not hardware.use_spot:
        return "it is on spot machines"
    if not node.cpus:  # An instance type whose size shows only once it has booted.
        return None
    if hardware.gpu and not node.has_gpus(*hardware.gpu):
        return f"it has {node.gpus_text}, not {gpus.describe(hardware.accelerators)}"
    return hardware.shortfall(node.cpus, node.memory_gb, exact=False)
