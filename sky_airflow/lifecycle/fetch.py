"""The way out for a kept cluster: copying whatever keeps it to a place that a person names."""

import logging
import posixpath
import re
import uuid
from collections.abc import Sequence
from typing import Any

from sky_airflow.clouds.site import Site
from sky_airflow.lifecycle import disposal, nodes, notices, proof, saves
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
    attempt, used = Attempt(site, f"fetch-{uuid.uuid4().hex[:8]}"), [node for node in members if node.ready]
    was_off = all(node.state == "stopped" for node in members)
    holds = PRECIOUS if any(node.keep for node in members) else UNCHECKED
    awake = await disposal.wake(attempt, used) if nodes.can_power_off(site, members) else used
    notice = f"A fetch from it did not finish.\n{notices.way_out(site, members)}"
    try:
        had_to_search = await _copy_all(attempt, awake, destination, paths)
        if verdict := await proof.judge(attempt, awake):
            holds, notice = (
                PRECIOUS if verdict.is_precious else EXPIRING,
                notices.kept(site, members, verdict),
            )
            raise SkyError(f"{notice}\n{_why_still_kept(site, members, verdict.held)}")
        # Only a person can tell whether a search has found the model.
        holds = PRECIOUS if had_to_search else EXPIRING
        check = " Check that the model is among the files; --path fetches any other." * had_to_search
        notice = (
            f"What it held is in {destination}.{check} To remove it: {notices.command(site, members, 'down')}"
        )
        return notice
    finally:
        if was_off:
            await disposal.stop(site, members, holds, notice)


async def _copy_all(attempt: Attempt, awake: list[Node], destination: Address, paths: Sequence[str]) -> bool:
    """Returns whether any output had to be searched for."""
    claims = [claim for claim in (await proof.judge(attempt, awake)).held if not claim.is_live]
    cluster = Cluster(request=Request(id=awake[0].cluster_id, hardware=()), nodes=tuple(awake))
    workspaces = sorted({claim["workspace"] for claim in claims} or {""})
    found, searched = list[Claim](), False
    for workspace in workspaces:
        there, own = (
            cluster.in_workspace(workspace),
            [claim for claim in claims if claim["workspace"] == workspace],
        )
        folder = destination.joined(f"folder-{workspace or 1}") if len(workspaces) > 1 else destination
        wanted = [
            [*await _places(attempt, there, claim), *({"path": path, "patterns": None} for path in paths)]
            for claim in own
        ]
        wanted = wanted or [[{"path": path, "patterns": None} for path in paths]]
        # Of places that differ only in their time, the earliest covers the rest.
        places = {
            _key(place): place
            for place in sorted((p for each in wanted for p in each), key=lambda p: -p.get("since", 0))
        }
        counts = {
            key: await _copy(attempt.within(key, work=f"{attempt.work}-{key}"), there, place, folder)
            for key, place in places.items()
        }
        found += [
            claim
            for claim, its in zip(own, wanted, strict=False)
            if any(counts[_key(place)] for place in its)
        ]
        searched |= any("since" in place for place in places.values())
        attempt.forget(*places)
    # The files themselves still have to match, in case one changed meanwhile.
    held = (await proof.judge(attempt, awake)).held
    fetched = {(claim["job"], claim["sync"]) for claim in found}
    await proof.release(
        attempt, awake, [c for c in held if (c["job"], c["sync"]) in fetched and not c.unsaved]
    )
    if not (claims or paths):
        raise InputError("The cluster holds no unsaved output. To copy something else, name it with --path.")
    return searched


async def _places(attempt: Attempt, cluster: Cluster, claim: Claim) -> list[Place]:
    places = [place for _, row in claim.rows for place in row["places"]]
    if not claim.unsaved:
        since = min(row["started"] for _, row in claim.rows)
        found = await nodes.ask_all(
            attempt.site, cluster.nodes, "outputs.surroundings", path=claim["path"], since=since
        )
        places += [place for own in found for place in own]
    return places


async def _copy(attempt: Attempt, cluster: Cluster, place: Place, folder: Address) -> int:
    patterns: Any = {name: tuple(each) for name, each in (place["patterns"] or {}).items()}
    destination = folder.joined(_name_at_destination(place["path"]))
    wish = Sync(source=Address("nodes", place["path"]), destination=destination, missing_ok=True, **patterns)
    moved = await saves.save(attempt, cluster, wish, place.get("since"))
    if moved["files"] or "since" not in place:
        log.info("%s -> %s: %s.", place["path"], destination, describe([moved]))
    return moved["files"]


def _name_at_destination(path: str) -> str:
    """As from the working folder; else under `home/`, or as from the root."""
    name = re.sub(r"^/~/sky_workdir(/|$)", "", re.sub(r"/[^/]*[*?[].*", "/", absolute(path)))
    return posixpath.join(re.sub(r"^/~(?=/|$)", "home", name).lstrip("/"))


def _key(place: Place) -> str:
    return fingerprint(place["path"], place["patterns"])[:8]


def _why_still_kept(site: Site, members: Sequence[Node], held: Sequence[Claim]) -> str:
    if any(claim.is_live for claim in held):
        return "A job is still running. Fetch again once it has ended."
    if any(claim.unsaved for claim in held):
        return "Some files changed during the copy, or could not be read."
    return (
        "The job left no file in the usual places. Name any other with --path, after a look with: "
        f"{notices.command(site, members, 'ssh')}\n"
        "If there is nothing, add --force to the command that removes it."
    )
