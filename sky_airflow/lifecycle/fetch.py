"""The way out for a kept cluster: copying whatever keeps it to a place that a person names."""

import itertools
import logging
import os
import posixpath
import re
import uuid
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from sky_airflow.clouds.site import Site
from sky_airflow.lifecycle import buckets, disposal, nodes, notices, proof, saves
from sky_airflow.lifecycle.attempt import Attempt
from sky_airflow.lifecycle.proof import Claim
from sky_airflow.spec.address import Address, absolute
from sky_airflow.spec.cluster import EXPIRING, PRECIOUS, UNCHECKED, Cluster, Node, Request, fingerprint
from sky_airflow.spec.errors import InputError, SkyError
from sky_airflow.spec.sync import Sync, describe

log = logging.getLogger(__name__)

#: A `path`, its `patterns`, and perhaps the time `since` which files count.
Place = dict[str, Any]


async def fetch(site: Site, members: Sequence[Node], destination: Address, paths: Sequence[str] = ()) -> str:
    """Returns what to tell the person. A cluster that was off is off again afterwards."""
    attempt, used = Attempt(site, "fetch"), [node for node in members if node.ready]
    if not used:
        raise InputError("The cluster has never been ready for a job, so it holds nothing.")
    was_off, was_precious = (
        all(node.state == "stopped" for node in members),
        any(node.keep for node in members),
    )
    awake = await disposal.wake(attempt, used) if nodes.can_power_off(site, members) else used
    holds, notice = PRECIOUS if was_precious else UNCHECKED, None
    try:
        cluster = Cluster(request=Request(id=awake[0].cluster_id, hardware=()), nodes=tuple(awake))
        if await _is_occupied(attempt, cluster, destination):
            destination = destination.joined(new_folder(members))
        claims = [claim for claim in (await proof.judge(attempt, awake)).held if not claim.is_live]
        copied = await _copy_all(attempt, cluster, claims, destination, paths)
        verdict = await (disposal.close if was_off else proof.judge)(attempt, awake)
        if left := verdict.only(lambda claim: not claim.is_live):
            notice = notices.kept(site, members, left)
            raise SkyError(f"{notice}\n{_why_still_kept(site, members, left.held)}".strip())
        name = f"Cluster {cluster.nodes[0].cluster_name or cluster.id}"
        if any("since" in place for place in copied):  # Only a person can tell if a search found the model.
            holds = PRECIOUS
            news = f"{name}: what its jobs wrote is in {destination}. If the model is not there, try --path."
        elif copied:
            holds, news = EXPIRING if claims else holds, f"{name}: what it held is in {destination}."
        else:
            news = f"{name} holds no unsaved output. To copy something else, name it with --path."
        if verdict:
            return f"{news} A job is still running there, and its outputs were left to it."
        notice = f"{news} To remove the cluster: {notices.command(site, members, 'down')}"
        return notice
    finally:
        if was_off:
            await disposal.stop(site, members, holds, notice)


def new_folder(members: Sequence[Node]) -> str:
    return f"{members[0].cluster_id}-{datetime.now():%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:4]}"


async def _is_occupied(attempt: Attempt, cluster: Cluster, destination: Address) -> bool:
    """What is there may be the only copy of an earlier rescue."""
    if not destination.bucket:
        return os.path.isdir(destination.path) and bool(os.listdir(destination.path))
    head, grant_id = cluster.with_nodes(cluster.nodes[:1]), "fetch-destination"
    (link,) = await buckets.equip(attempt, head, grant_id, destination, write=True, run=attempt.run)
    newest = await link.ask("uploads.newest_object", place=buckets.place(destination, grant_id))
    await link.ask("access.withdraw", grant_id=grant_id)
    return bool(newest)


async def _copy_all(
    attempt: Attempt, cluster: Cluster, claims: list[Claim], destination: Address, paths: Sequence[str]
) -> list[Place]:
    """Returns the places that had files. With nothing else to copy, those of an earlier fetch go again."""
    site, named = attempt.site, [{"path": path} for path in paths]
    (again,) = [{}] if claims or paths else await nodes.ask_all(site, cluster.nodes[:1], "outputs.fetched")
    workspaces = sorted({claim["workspace"] for claim in claims} or again or {""})
    copied, found = list[Place](), set()
    for workspace in workspaces:
        there = cluster.in_workspace(workspace)
        folder = destination.joined(f"folder-{workspace or 1}") if len(workspaces) > 1 else destination
        wanted = {
            claim.key: await _places(attempt, there, claim)
            for claim in claims
            if claim["workspace"] == workspace
        }
        for place in _distinct([*named, *again.get(workspace, []), *itertools.chain(*wanted.values())]):
            if await _copy(there, site, place, folder):
                await nodes.ask_all(site, there.nodes[:1], "outputs.note_fetched", place=place)
                copied.append(place)
                found |= {
                    key for key, own in wanted.items() if place in named or _key(place) in map(_key, own)
                }
    if absent := [place["path"] for place in named if place not in copied]:
        raise InputError(f"There is no file at {', '.join(absent)}. Correct --path, and fetch again.")
    # The files themselves still have to match, in case one changed meanwhile.
    held = (await proof.judge(attempt, cluster.nodes)).held
    await proof.release(
        attempt, cluster.nodes, [claim for claim in held if claim.key in found and not claim.unsaved]
    )
    return copied


def _distinct(places: list[Place]) -> list[Place]:
    """Of places that differ only in their time, the earliest covers the rest."""
    latest_first = sorted(places, key=lambda place: -place.get("since", 0))
    return list({_key(place): place for place in latest_first}.values())


async def _places(attempt: Attempt, cluster: Cluster, claim: Claim) -> list[Place]:
    places = [place for _, row in claim.rows for place in row["places"]]
    if claim.must_be_sought:
        since = min(row["started"] for _, row in claim.rows)
        found = await nodes.ask_all(
            attempt.site, cluster.nodes, "surroundings.places", path=claim["path"], since=since
        )
        places += [place for own in found for place in own]
    return places


async def _copy(cluster: Cluster, site: Site, place: Place, folder: Address) -> int:
    patterns: Any = {name: tuple(each) for name, each in (place.get("patterns") or {}).items()}
    source, destination = Address("nodes", place["path"]), folder.joined(_name_at_destination(place["path"]))
    wish = Sync(source=source, destination=destination, missing_ok=True, **patterns)
    moved = await saves.save(
        Attempt(site, f"fetch-{uuid.uuid4().hex[:8]}"), cluster, wish, place.get("since")
    )
    if moved["files"]:
        log.info("%s -> %s: %s.", source, destination, describe([moved]))
    return moved["files"]


def _name_at_destination(path: str) -> str:
    """As from the working folder; else under `home/`, or as from the root."""
    name = re.sub(r"^/~/sky_workdir(/|$)", "", re.sub(r"/[^/]*[*?[].*", "/", absolute(path)))
    return posixpath.join(re.sub(r"^/~(?=/|$)", "home", name).lstrip("/"))


def _key(place: Place) -> str:
    return fingerprint(place["path"], place.get("patterns"))


def _why_still_kept(site: Site, members: Sequence[Node], held: Sequence[Claim]) -> str:
    if any(claim.unsaved for claim in held):
        return "Some files changed during the copy, or could not be read."
    if not held:
        return ""
    return (
        "The job left no file in the usual places. Name any other with --path, after a look with: "
        f"{notices.command(site, members, 'ssh')}\n"
        "If there is nothing, add --force to the command that removes it."
    )
