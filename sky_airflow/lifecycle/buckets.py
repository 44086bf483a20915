"""Syncs that have a bucket at one end or both. The nodes move the data themselves, with rclone."""

import logging
import os
import shutil
from typing import Any

from sky_airflow.lifecycle import disposal, grants, nodes
from sky_airflow.lifecycle.attempt import Attempt
from sky_airflow.lifecycle.jobs import Job, run_job
from sky_airflow.runner import rclone
from sky_airflow.spec.address import Address
from sky_airflow.spec.cluster import Cluster, fingerprint
from sky_airflow.spec.sync import Moved, Sync
from sky_airflow.transport.copy import Place, copy
from sky_airflow.transport.link import Link
from sky_airflow.transport.threads import in_thread, together

log = logging.getLogger(__name__)


async def transfer(attempt: Attempt, cluster: Cluster, wish: Sync) -> list[Moved]:
    """To every node, or from bucket to bucket on the head."""
    if wish.destination.kind != "nodes":
        cluster = cluster.with_nodes(cluster.nodes[:1])
    ends = {"source": wish.source, "destination": wish.destination}
    ids = {name: f"{attempt.work}-{name}" for name, address in ends.items() if address.bucket}

    async def equip_both() -> None:
        await together(
            equip(
                attempt,
                cluster,
                ids[name],
                ends[name],
                name == "destination",
                attempt.run,
                name == next(iter(ids)),
            )
            for name in ids
        )

    await attempt.once("equip", equip_both)
    request = {
        **{name: place(address, ids.get(name)) for name, address in ends.items()},
        "options": {"delete": wish.delete, "patterns": wish.patterns, "missing_ok": wish.missing_ok},
        "withdraw": list(ids.values()),
    }
    outcome = await run_job(
        attempt, cluster, Job("sync", module="syncing", requests=[request] * len(cluster.nodes))
    )
    return [state["result"] for state in outcome.states]


async def mount(attempt: Attempt, cluster: Cluster, wish: Sync) -> None:
    # A mount outlives its task, so its grant goes by where it is.
    grant_id = "mount-" + fingerprint(wish.destination.path, str(wish.source))[:16]
    await disposal.expect_mount(attempt.site, cluster)
    links = await equip(attempt, cluster, grant_id, wish.source, write=None, run=None)
    where, cached = place(wish.source, grant_id), wish.mode == "MOUNT_CACHED"
    await together(
        link.ask("mounts.add", path=wish.destination.path, place=where, cached=cached) for link in links
    )


async def equip(
    attempt: Attempt,
    cluster: Cluster,
    grant_id: str,
    address: Address,
    write: bool | None,
    run: str | None,
    tool: bool = True,
) -> list[Link]:
    """Give the nodes a grant, and rclone."""
    links = await nodes.links(attempt.site, cluster.nodes)
    identity = "worker" if cluster.nodes[0].cloud == "local" else cluster.identity
    await grants.give(attempt.site, links, grant_id, grants.wish_for(address, write, identity, run))
    if tool:
        await together(_supply_rclone(attempt, link) for link in links)
    return links


async def _supply_rclone(attempt: Attempt, link: Link) -> None:
    found, ours = await link.ask("syncing.find_rclone"), shutil.which("rclone")
    if (
        not found["path"]
        and ours
        and found["machine"] == os.uname().machine
        and await in_thread(rclone.usable, ours)
    ):
        log.info("Copying this worker's rclone to %s.", link.endpoint.label)
        source = Place(os.path.realpath(ours))
        await copy(
            source, (await source.do("scan")).value, Place(found["folder"] + "/rclone", link), attempt.work
        )
        found = await link.ask("syncing.find_rclone")
    if not found["path"]:
        log.info("Installing rclone on %s.", link.endpoint.label)
        await link.ask("tools.install_rclone", mirror=attempt.site.settings.tool_mirror)


def place(address: Address, grant_id: str | None) -> dict[str, Any]:
    return {"path": address.path, "grant": grant_id}
