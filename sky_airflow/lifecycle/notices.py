"""What people are told about a kept cluster: what it holds, until when, and the command that fetches it."""

import shlex
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from sky_airflow.clouds.site import Site
from sky_airflow.lifecycle.proof import Claim, Verdict
from sky_airflow.runner.job import run_of
from sky_airflow.spec.cluster import EXPIRING, NO_OUTPUTS, PRECIOUS, Node, notice_key

_MOST_LINES = 30


def kept(site: Site, members: Sequence[Node], verdict: Verdict) -> str:
    # Of the jobs that answer for one path, the one that keeps it longest speaks.
    expiries: dict[str, float] = {}
    for claim in verdict.held:
        run = f"Run {run_of(claim['owner'])}: " if members[0].cluster_name and claim["owner"] else ""
        for line in (run + line for line in _lines(claim)):
            expiries[line] = max(
                expiries.get(line, 0), claim.expiry(site.settings.reap_after) or float("inf")
            )
    lines = [f"  {line} {_expiry_text(expiry)}" for line, expiry in expiries.items()]
    lines[_MOST_LINES:] = [f"  And {len(lines) - _MOST_LINES} more."] * (len(lines) > _MOST_LINES)
    lines += [
        f"  A mount's cache has writes that its bucket lacks: {problem} Once that is mended, tear down again."
        for problem in verdict.stuck_mounts
    ]
    heading = f"Cluster {_name(members)} is kept, because it may hold the only copy of:"
    return "\n".join([heading, *lines, way_out(site, members)])


def unasked(site: Site, members: Sequence[Node], sources: Sequence[str], error: Exception) -> str:
    return (
        f"Cluster {_name(members)} is off and kept, because it could not be asked whether it holds the only "
        f"copy of {', '.join(sources) or 'an output'}. {error}\n"
        f"It does not expire before it has answered. {way_out(site, members)}"
    )


def stored(site: Site, members: Sequence[Node]) -> str | None:
    """What was said when the cluster was stopped, for as long as that holds."""
    if any(node.state != "stopped" for node in members) or all(node.holds == NO_OUTPUTS for node in members):
        return None
    if any(node.holds in (PRECIOUS, EXPIRING) for node in members) and (
        notice := site.load(notice_key(members[0].cluster_id))
    ):
        return notice
    return f"Cluster {_name(members)} is off and may hold outputs, which are not deleted unseen.\n" + way_out(
        site, members
    )


def way_out(site: Site, members: Sequence[Node]) -> str:
    fetch, down = (command(site, members, verb) for verb in ("fetch", "down"))
    return f"To copy what it holds: {fetch}\nThen, to remove it: {down}"


def command(site: Site, members: Sequence[Node], verb: str) -> str:
    head = members[0]
    infra = "/".join(filter(None, (head.cloud, head.region)))
    return shlex.join(
        ["sky-airflow", verb, head.cluster_id, "--infra", infra, *site.command_options(head.cloud)]
    )


def _lines(claim: Claim) -> Iterator[str]:
    for node, place in claim.unsaved:
        what = f"What the job wrote in {place['where']}" if "since" in place else place["where"]
        yield f"{what} on node {node.rank} ({node.machine_id or node.host}), for the task {claim['task']!r}."
    if claim.must_be_sought:
        sought = ", ".join(claim["sought"]) or "its source"
        job = claim["owner"].get("task_id") or claim["job"]
        yield f"Whatever {job!r} made, since the task {claim['task']!r} has saved nothing new from {sought}."


def _expiry_text(expiry: float) -> str:
    if expiry == float("inf"):
        return "It never expires."
    date = datetime.fromtimestamp(expiry, UTC)
    return f"Its job failed, so it expires on {date:%Y-%m-%d at %H:%M} UTC and will be deleted after that."


def _name(members: Sequence[Node]) -> str:
    return members[0].cluster_name or members[0].cluster_id
