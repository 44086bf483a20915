"""Syncs that have a bucket at one end or both. The nodes move the data themselves, with rclone."""

import logging
import os
import shutil
from typing import Any

from sky_airflow.lifecycle import grants, nodes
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
    if wish.destination.kind != "nodes" and not wish.all_nodes:
        cluster = cluster.with_nodes(cluster.nodes[:1])
    ends = {"source": wish.source, "destination": wish.destination}
    ids = {name: f"{attempt.work}-{name}" for name, address in ends.items() if address.bucket}

    async def equip() -> None:
        await together(
            _equip(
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

    await attempt.once("equip", equip)
    requests = [
        {
            "source": _place(wish.source, ids.get("source")),
            "destination": _place(wish.destination_of(node.rank), ids.get("destination")),
            "options": {"delete": wish.delete, "patterns": wish.patterns},
            "withdraw": list(ids.values()),
        }
        for node in cluster.nodes
    ]
    return await _run(attempt, cluster, requests)


async def mount(attempt: Attempt, cluster: Cluster, wish: Sync) -> None:
    # A mount outlives its task, so its grant goes by where it is.
    grant_id = "mount-" + fingerprint(wish.destination.path, str(wish.source))[:16]
    links = await _equip(attempt, cluster, grant_id, wish.source, write=None, run=None)
    place, cached = _place(wish.source, grant_id), wish.mode == "MOUNT_CACHED"
    await together(
        link.ask("mounts.add", path=wish.destination.path, place=place, cached=cached) for link in links
    )


async def arm(attempt: Attempt, cluster: Cluster, wish: Sync) -> Sync:
    """Restore fresh nodes' folders, then have the nodes upload. Returns the wish for next time."""
    work, owner = attempt.first_doer
    grant_id, links = f"{work}-upload", await nodes.links(attempt.site, cluster.nodes)

    async def look() -> dict[str, Any]:
        await _equip(attempt, cluster, grant_id, wish.destination, write=True, run=attempt.run)
        armed = await together(link.ask("uploads.armed", work=work) for link in links)
        known = (
            [upload["ours_after"] for upload in armed if upload]
            if wish.ours_after is None
            else [wish.ours_after]
        )
        place = _place(wish.destination, grant_id)
        return {
            "fresh": [not upload for upload in armed],
            "uploaded_before": bool(known),
            "ours_after": known[0] if known else await links[0].ask("syncing.newest_object", place=place),
        }

    found = await attempt.once("look", look)
    folder = _place(wish.source, None)
    buckets = [_place(wish.destination_of(node.rank), grant_id) for node in cluster.nodes]
    options = {"delete": wish.delete, "patterns": wish.patterns}
    restore = {
        "patterns": wish.patterns,
        "missing_ok": True,
        "newer_than": None if wish.resume else found["ours_after"],
    }
    requests: dict[int, dict[str, Any]] = {}
    for rank, (fresh, bucket) in enumerate(zip(found["fresh"], buckets, strict=True)):
        uploads = wish.all_nodes or rank == 0
        # In a recovery, a surviving rank must resume from the same files as the one that uploads.
        if (fresh or (attempt.origin and not uploads)) and (wish.resume or found["uploaded_before"]):
            requests[rank] = {"source": bucket, "destination": folder, "options": restore}
        elif not fresh and wish.ours_after is None and uploads:
            # The task was cleared, which is how someone saves what a last upload could not.
            requests[rank] = {
                "source": folder,
                "destination": bucket,
                "options": {**options, "missing_ok": True},
            }
    if requests:
        some = cluster.with_nodes(cluster.nodes[rank] for rank in requests)
        await _run(attempt, some, list(requests.values()))
    upload = {
        "task": owner.get("task_id"),
        "owner": owner,
        "address": str(wish.destination),
        "interval_s": wish.interval_s,
        "ours_after": found["ours_after"],
        "source": folder,
        "options": options,
    }
    await together(
        link.ask(
            "uploads.arm",
            work=work,
            upload={**upload, "destination": bucket if wish.all_nodes or rank == 0 else None},
        )
        for rank, (link, bucket) in enumerate(zip(links, buckets, strict=True))
    )
    return wish.model_copy(update={"ours_after": found["ours_after"]})


async def _run(attempt: Attempt, cluster: Cluster, requests: list[dict[str, Any]]) -> list[Moved]:
    outcome = await run_job(attempt, cluster, Job("sync", module="syncing", requests=requests))
    return [state["result"] for state in outcome.states]


async def _equip(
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


def _place(address: Address, grant_id: str | None) -> dict[str, Any]:
    return {"path": address.path, "grant": grant_id}
