"""Deleting or keeping machines on which jobs have run. All goes by `proof`, unless a person forces it.

A machine that is off cannot be asked, so its mark says whether it has to be started for that.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace

from sky_airflow import clouds
from sky_airflow.clouds.site import Site
from sky_airflow.lifecycle import grants, nodes, notices, proof
from sky_airflow.lifecycle.attempt import Attempt
from sky_airflow.lifecycle.proof import Claim, Verdict
from sky_airflow.runner.job import FINAL_STATES
from sky_airflow.spec.cluster import (
    EXPIRING,
    NO_OUTPUTS,
    PRECIOUS,
    UNCHECKED,
    Cluster,
    Node,
    fingerprint,
    name_key,
    notice_key,
)
from sky_airflow.spec.errors import Disconnected, InputError, SkyError, Unavailable
from sky_airflow.transport.threads import in_thread

log = logging.getLogger(__name__)

#: A mount's cache may hold writes, though only those of a job that has not ended well.
_MOUNTS = "mounts"


async def expect_outputs(attempt: Attempt, cluster: Cluster, alone: bool) -> None:
    """Mark the machines before a job can write anything. `alone` says that no other job will run there."""
    if not nodes.can_power_off(attempt.site, cluster.nodes):
        return
    is_only_job = alone and not cluster.is_shared
    if is_only_job and any(_is_in_doubt(attempt, node) for node in cluster.nodes):
        is_only_job = not await _judge_for_recovery(attempt, cluster.nodes)  # An earlier try has run there.
    holds = _only_job_mark(attempt) if is_only_job else UNCHECKED
    await _mark(attempt.site, [node for node in cluster.nodes if node.holds != holds], holds)


async def expect_mount(site: Site, cluster: Cluster) -> None:
    await _mark(site, [node for node in cluster.nodes if node.holds == NO_OUTPUTS], _MOUNTS)
    await _mark(site, [node for node in cluster.nodes if node.holds == EXPIRING], UNCHECKED)


async def _mark(site: Site, members: Sequence[Node], holds: str) -> None:
    await nodes.by_cloud(site, members, lambda cloud, own: cloud.mark(own, holds))


async def wake(attempt: Attempt, members: Sequence[Node], sources: Sequence[str] = ()) -> list[Node]:
    """The nodes, once they answer. If they do not, they are stopped and kept."""
    from sky_airflow.lifecycle.provision import booted

    try:
        awake = await booted(attempt, members, "wake")
        await nodes.ask_all(attempt.site, awake, "node.records")
    except (Disconnected, InputError, Unavailable) as error:
        notice = notices.unasked(attempt.site, members, sources, error)
        await stop(
            attempt.site, members, PRECIOUS if any(node.keep for node in members) else UNCHECKED, notice
        )
        raise SkyError(notice) from None
    return awake


async def close(attempt: Attempt, awake: Sequence[Node]) -> Verdict:
    """End all that still runs, and say what stands against deleting the disks."""
    await grants.renew(attempt.site, await nodes.links(attempt.site, awake), run=None)
    stuck = await nodes.ask_all(attempt.site, awake, "closing.wind_down")
    return replace(
        await proof.judge(attempt, awake), stuck_mounts=[line for lines in stuck for line in lines]
    )


async def keep(site: Site, members: Sequence[Node], verdict: Verdict) -> str:
    """Returns the notice."""
    notice = notices.kept(site, members, verdict)
    await stop(site, members, PRECIOUS if verdict.is_precious else EXPIRING, notice)
    log.warning("%s", notice)
    return notice


async def stop(site: Site, members: Sequence[Node], holds: str, notice: str | None) -> None:
    """With no `notice`, any earlier one stands."""
    await nodes.by_cloud(site, members, lambda cloud, own: cloud.stop(own, holds))
    if notice:
        await in_thread(site.store, notice_key(members[0].cluster_id), notice)


async def remove(site: Site, members: Sequence[Node]) -> None:
    await nodes.terminate(site, members)
    keys = {name_key(node.cluster_name) for node in members if node.cluster_name}
    for key in keys | {notice_key(node.cluster_id) for node in members if node.holds != NO_OUTPUTS}:
        if await in_thread(site.load, key):
            await in_thread(site.forget, key)


async def expire(attempt: Attempt, members: Sequence[Node]) -> bool:
    """For a cluster that has been off so long that a failed job's files may go. Returns whether it went."""
    site, used = attempt.site, [node for node in members if node.ready]
    can_be_asked = not nodes.can_power_off(site, members)
    if used and (can_be_asked or any(node.holds not in (NO_OUTPUTS, EXPIRING) for node in used)):
        used = used if can_be_asked else await wake(attempt, used)
        listings = await nodes.ask_all(site, used, "jobs.listing")
        if any(row["state"] not in FINAL_STATES for rows in listings for row in rows):
            return False  # A task has started to use it again.
        if (verdict := await close(attempt, used)).is_precious:
            await keep(site, members, verdict)
            return False
    await remove(site, members)
    log.info("Reaped cluster %s on %s.", members[0].cluster_name or members[0].cluster_id, members[0].infra)
    return True


async def without_wrecks(attempt: Attempt, members: Sequence[Node]) -> list[Node]:
    """Delete the disks of lost machines, but put any that holds an output back into the cluster."""
    members, wrecks = list(members), [node for node in members if node.lost]
    doubtful = [node for node in wrecks if _is_in_doubt(attempt, node)]
    if doubtful:
        log.info("Starting the disk of rank %s, to see whether it holds an unsaved output.", _ranks(doubtful))
        try:
            revived = await clouds.named(doubtful[0].cloud, attempt.site).boot(doubtful)
        except Unavailable as error:
            raise Unavailable(
                f"The disk of rank {_ranks(doubtful)} may hold an unsaved output, and cannot be started on "
                f"demand to see: {error}\n{notices.way_out(attempt.site, members)}"
            ) from None
        members = nodes.distinct([*members, *revived])
        awake = [node for node in members if node.state == "running" and not node.lost]
        verdict = await _judge_for_recovery(attempt, awake)
        needed = {node.id for claim in verdict.held for node, _ in _witnesses(claim)} & {
            node.id for node in revived
        }
        wrecks = [node for node in members if node.id in {wreck.id for wreck in wrecks} - needed]
        if needed:
            log.warning(
                "Rank %s stays, on demand, since it does.",
                _ranks([node for node in revived if node.id in needed]),
            )
    await nodes.terminate(attempt.site, wrecks)
    return [node for node in members if node not in wrecks]


async def give_up(attempt: Attempt, members: Sequence[Node]) -> bool:
    """Delete a recovering job's machines so that it can start elsewhere, unless they hold an output."""
    doubtful = [node for node in members if _is_in_doubt(attempt, node)]
    if any(node.state != "running" for node in doubtful) or await _judge_for_recovery(attempt, doubtful):
        return False
    await nodes.terminate(attempt.site, members)
    return True


async def _judge_for_recovery(attempt: Attempt, awake: Sequence[Node]) -> Verdict:
    """The jobs that a loss has interrupted start again, and so give up what they had not saved."""

    def is_interrupted(claim: Claim) -> bool:
        if "replaced" not in attempt.root.done:
            return False
        lost = any(row["state"] == "lost" for _, row in claim.rows)
        return f".{attempt.id}-" in claim["job"] or (lost and attempt.runs.is_under_way(claim["owner"]))

    return (await proof.judge(attempt, awake)).only(lambda claim: not is_interrupted(claim))


def _witnesses(claim: Claim) -> list[tuple[Node, proof.Row]]:
    """The nodes on which the output may lie."""
    return claim.rows if claim.is_unaccounted_for or claim.is_live else claim.unsaved


def _is_in_doubt(attempt: Attempt, node: Node) -> bool:
    return node.ready and node.holds not in (NO_OUTPUTS, _MOUNTS, _only_job_mark(attempt))


def _only_job_mark(attempt: Attempt) -> str:
    """Spares this attempt's recovery the starting of a disk that can hold only its own half-done work."""
    return f"job-{fingerprint(attempt.root.work, attempt.id)[:12]}"


def _ranks(members: Sequence[Node]) -> str:
    return ", ".join(str(node.rank) for node in members)
