"""The worker's part in periodic uploads: arming them, restoring before a job, and checking after it."""

from collections.abc import Sequence
from typing import Any

from sky_airflow.lifecycle import buckets, grants, nodes
from sky_airflow.lifecycle.attempt import Attempt
from sky_airflow.lifecycle.jobs import Job, Outcome, run_job
from sky_airflow.lifecycle.watch import State
from sky_airflow.runner.job import FINAL_STATES, run_of
from sky_airflow.spec.cluster import Cluster, fingerprint
from sky_airflow.spec.errors import InputError, JobFailed, SkyError
from sky_airflow.spec.output import Output
from sky_airflow.spec.sync import Sync, how_to_mend
from sky_airflow.transport.threads import together


async def arm(attempt: Attempt, cluster: Cluster, wish: Sync) -> Sync:
    """Have the nodes upload during this run's jobs. Returns the wish that carries the same series on."""
    work, owner = attempt.first_doer
    bucket, links = (
        buckets.place(wish.destination, f"{work}-upload"),
        await nodes.links(attempt.site, cluster.nodes),
    )

    async def tell_nodes() -> dict[str, Any]:
        await buckets.equip(attempt, cluster, bucket["grant"], wish.destination, write=True, run=attempt.run)
        armed = next(
            filter(None, await together(link.ask("interval.armed", work=work) for link in links)), None
        )
        if wish.ours_after is not None:  # Release 0.1 gave its series no id, and kept no snapshots.
            series = {
                "id": wish.upload_id or work,
                "ours_after": wish.ours_after,
                "by_date": not wish.upload_id,
            }
        elif armed:
            series = {key: armed.get(key) for key in ("id", "ours_after", "by_date")}
        else:
            newest = await links[0].ask("uploads.newest_object", place=bucket)
            series = {"id": fingerprint(work, attempt.id)[:16], "ours_after": newest, "by_date": False}
        task = {
            "sync": f"{run_of(owner)}/{owner.get('task_id')}",
            "task": owner.get("task_id", "upload"),
            "item": -1,
            "items": 1,
        }
        upload = {
            **series,
            "owner": owner,
            "address": str(wish.destination),
            "bucket": bucket,
            "save": {**(wish.declared_as or task), "path": wish.source.path, "patterns": wish.patterns},
            "interval_s": wish.interval_s,
            "ranks": 1 if wish.all_nodes is False else len(links),
            "apart": bool(wish.all_nodes),
            "delete": wish.delete,
            "resume": wish.resume,
        }
        has_past = wish.ours_after is not None or (wish.resume and not armed)
        await together(
            link.ask(
                "interval.arm",
                work=work,
                upload={**upload, "rank": rank},
                restored_on=None if has_past else cluster.nodes_mark,
            )
            for rank, link in enumerate(links)
        )
        return {**series, "was_armed": bool(armed)}

    series = await attempt.once("series", tell_nodes)
    if wish.ours_after is None and series["was_armed"]:
        # The task was cleared, which is how someone saves what a last upload could not.
        await _on_every_node(attempt, cluster, "upload", "uploads", {})
    elif wish.ours_after is None and wish.resume:  # Early, so that it overlaps setup.
        await _on_every_node(attempt, cluster, "restore", "restoring", {"upload": series["id"]})
    upload_id = None if series["by_date"] else series["id"]
    return wish.model_copy(update={"ours_after": series["ours_after"], "upload_id": upload_id})


async def restore(attempt: Attempt, cluster: Cluster) -> None:
    """The last step before a job, so that no inbound sync lands on top of the checkpoint."""

    async def look() -> dict[str, list[str]] | None:
        asked = {"owner": attempt.owner, "nodes_mark": cluster.nodes_mark}
        found = await nodes.ask_all(attempt.site, cluster.nodes, "interval.unrestored", **asked)
        if not any(found):
            return None
        await grants.renew(attempt.site, await nodes.links(attempt.site, cluster.nodes), attempt.run)
        # If one node's folder is damaged, all go back, so that they agree.
        return {"damaged": [upload for own in found for upload, is_damaged in own.items() if is_damaged]}

    if needed := await attempt.once("unrestored", look):
        job = {"work": f"{attempt.work}-run", "attempt": attempt.id, "nodes": cluster.nodes_mark}
        await _on_every_node(attempt, cluster, "restore", "restoring", {**job, **needed})


async def conclude(
    attempt: Attempt, cluster: Cluster, outcome: Outcome, outputs: Sequence[Output], later_jobs: Sequence[str]
) -> list[str]:
    """After a successful job. Returns the addresses that its files went to."""
    reports = [{**state, "addresses": state.get("uploaded")} for state in outcome.states]
    is_unpublished = "published" in reports[0] and _listed(reports, "addresses") - _listed(
        reports, "published"
    )
    if is_unpublished or any(state.get("upload_problem") for state in outcome.states):
        reports = await _upload_again(attempt, cluster)
    for output in outputs:
        is_empty = all(output.task in (report.get("empty") or ()) for report in reports)
        is_owed = output.interval and output.expected and not output.optional
        if is_empty and is_owed and not await _may_still_be_written(attempt, cluster, later_jobs):
            raise InputError(
                f"The job succeeded, but no new file has appeared at {output.path}, "
                f"which the task {output.task!r} uploads. {how_to_mend(output.task)} "
                f"Clearing {output.task} alone saves what the job made, and leaves this task failed. "
                "Clearing both runs the job again."
            )
    return sorted(_listed(reports, "addresses"))


async def _upload_again(attempt: Attempt, cluster: Cluster) -> list[State]:
    """The job succeeded and must not run again, so a retry of the task comes back to this."""
    links = await nodes.links(attempt.site, cluster.nodes)
    await attempt.once("renew", lambda: grants.renew(attempt.site, links, attempt.run))
    try:
        return await _on_every_node(attempt, cluster, f"upload{attempt.try_number}", "uploads", {})
    except (JobFailed, InputError) as error:
        kind = InputError if isinstance(error, InputError) else SkyError
        raise kind(f"The job succeeded, but its outputs are not in the bucket. {error}") from None


async def _may_still_be_written(attempt: Attempt, cluster: Cluster, later_jobs: Sequence[str]) -> bool:
    """Of two jobs that end together, Airflow shows neither as finished yet. The nodes do."""
    (rows,) = await nodes.ask_all(attempt.site, cluster.nodes[:1], "jobs.listing")
    own = [row for row in rows if row["kind"] == "run" and run_of(row["owner"]) == attempt.run]
    has_ended = {row["owner"].get("task_id"): row["state"] in FINAL_STATES for row in own}
    return not all(
        has_ended.get(task)
        or any(
            attempt.runs.has_finished({**attempt.owner, "task_id": task, "map_index": index})
            for index in {-1, attempt.owner.get("map_index", -1)}
        )
        for task in later_jobs
    )


async def _on_every_node(
    attempt: Attempt, cluster: Cluster, kind: str, module: str, request: dict[str, Any]
) -> list[Any]:
    outcome = await run_job(
        attempt, cluster, Job(kind, module=module, requests=[request] * len(cluster.nodes))
    )
    return [state["result"] for state in outcome.states]


def _listed(reports: Sequence[State], key: str) -> set[str]:
    return {item for report in reports for item in report.get(key) or ()}
