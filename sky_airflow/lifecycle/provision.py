"""Bringing a cluster into being, exactly once."""

import contextlib
import logging
from collections.abc import Sequence
from typing import Any

from sky_airflow import clouds
from sky_airflow.clouds.site import Site
from sky_airflow.lifecycle import adoption, failover, nodes, peers
from sky_airflow.lifecycle.attempt import Attempt, Wait
from sky_airflow.lifecycle.log_groups import log_group
from sky_airflow.spec.cluster import Cluster, Node, Request, name_key
from sky_airflow.spec.errors import (
    Disconnected,
    HostsDown,
    InputError,
    NodeLost,
    NodeStopped,
    SkyError,
    Unavailable,
)
from sky_airflow.transport.threads import in_thread

log = logging.getLogger(__name__)

SEARCH_AGAIN_S = 60.0


class BootWait(Wait):
    """Returns the nodes once they are ready for jobs."""

    nodes: tuple[Node, ...]

    async def run(self, site: Site) -> list[dict[str, Any]]:
        with log_group("Waiting for the machines"):
            return [node.plain() for node in await clouds.named(self.nodes[0].cloud, site).boot(self.nodes)]


async def provision(attempt: Attempt, request: Request, avoid: Sequence[str] = ()) -> Cluster:
    """Adopt what exists under the request's identity, and create the rest. `avoid` is tried last."""
    while True:
        if attempt.done.get("searched"):
            await attempt.pause("search again", SEARCH_AGAIN_S)
            attempt.forget("searched", "search again", "died")
        try:
            if cluster := await _bring_up(attempt, request, avoid):
                return cluster
        except NodeStopped as error:
            log.warning("%s", error)
        except Unavailable as error:
            if not request.retry_until_up:
                raise InputError(str(error)) if isinstance(error, HostsDown) else error from None
            log.warning("%s\nTrying again in %d s.", error, SEARCH_AGAIN_S)
            attempt.done["searched"] = True
        attempt.forget("members", "boot")


async def booted(attempt: Attempt, members: Sequence[Node], step: str = "boot") -> list[Node]:
    """The nodes, once those that are new or off are ready."""
    if all(node.state == "running" for node in members):
        return list(members)
    wait = BootWait(nodes=tuple(members))
    slow = nodes.can_power_off(attempt.site, members)
    return [
        Node.model_validate(node)
        for node in await (attempt.wait(step, wait) if slow else wait.run(attempt.site))
    ]


async def _bring_up(attempt: Attempt, request: Request, avoid: Sequence[str]) -> Cluster | None:
    """None means that it is worth going round again."""
    site, alternatives = attempt.site, await in_thread(nodes.placed, attempt.site, request.hardware)
    died: dict[str, str] = attempt.done.setdefault("died", {})

    async def gather() -> list[list[dict[str, Any]]]:
        adopted = await adoption.existing(attempt, request, alternatives)
        launched = await failover.launch_missing(site, request, alternatives, adopted, died, avoid)
        return [[node.plain() for node in group] for group in (adopted, launched)]

    adopted, launched = (
        list(map(Node.model_validate, group)) for group in await attempt.once("members", gather)
    )
    members = sorted(adopted + launched, key=lambda node: node.rank)
    fresh = [node for node in members if not node.ready]
    try:
        members = await booted(attempt, members)
    except Disconnected:
        raise  # The cloud is in trouble, not the machines. A retry adopts them.
    except SkyError as error:
        with contextlib.suppress(SkyError):
            await nodes.terminate(site, fresh)
        if not isinstance(error, NodeLost):
            raise
        log.warning("%s", error)
        if fresh:
            died[fresh[0].infra] = str(error)
        return None
    # Only a name can be raced for, or a token outlived. By now the listing shows any rival.
    if request.name or fresh:
        everyone = [*await nodes.find(site, request.id, alternatives, launching=True), *members]
        winners = await adoption.without_duplicates(site, everyone, own=[*launched, *fresh])
        if {node.id for node in winners} != {node.id for node in members}:
            return None
    hardware = adoption.satisfied_alternative(request, alternatives, members)
    for node in members:
        log.info("Node %d: %s", node.rank, node.summary)
    gpus = hardware.gpu[1] if hardware.gpu else members[0].gpu_count if hardware.instance_type else 0
    cluster = Cluster(
        request=request,
        nodes=tuple(members),
        gpus_per_job=gpus,
        identity=hardware.identity and hardware.cloud,
    )
    await peers.introduce(site, cluster)
    if request.authorized_keys:
        await nodes.ask_all(site, members, "peers.authorize", keys=request.authorized_keys)
    if request.name:
        await in_thread(site.store, name_key(request.name), cluster.model_dump_json())
    return cluster
