"""A cluster's jobs as people see them: each one once, however many ranks it has."""

import asyncio
import time
import zlib
from collections.abc import Callable, Sequence
from typing import Any

from sky_airflow.clouds.site import Site
from sky_airflow.lifecycle.nodes import ask_all, links
from sky_airflow.lifecycle.watch import blame
from sky_airflow.runner.job import FINAL_STATES
from sky_airflow.runner.manifest import CHUNK_BYTES
from sky_airflow.spec.cluster import Node, fingerprint
from sky_airflow.spec.errors import InputError, suggestion
from sky_airflow.transport.link import Link
from sky_airflow.transport.threads import together

Row = dict[str, Any]

# Of ranks that disagree, the state that comes first here speaks for the job.
_LIVE = {
    "running": "running",
    "finishing": "finishing",
    "queued": "queued",
    "held": "queued",
    "ready": "queued",
}


async def jobs_of(site: Site, nodes: Sequence[Node]) -> list[Row]:
    """Every job, oldest first, as plain data. Users' jobs have the kind "run"; `gpus` is for each node."""
    parts: dict[str, list[Row]] = {}
    for node, listing in zip(nodes, await ask_all(site, nodes, "jobs.listing"), strict=True):
        for row in listing:
            parts.setdefault(row["id"], []).append({**row, "rank": node.rank})
    return sorted(map(_merged, parts.values()), key=lambda job: job["submitted"])


async def cancel(site: Site, nodes: Sequence[Node], job_id: str) -> None:
    """Return once the job's processes are gone, with any that it left in the background."""

    async def cancel_on(link: Link) -> bool:
        if known := any(row["id"] == job_id for row in await link.ask("jobs.listing")):
            await link.ask("jobs.cancel", job_ids=[job_id], leftovers=True)
        return known

    # A node in trouble must not leave the job running on the others.
    answers = await asyncio.gather(*map(cancel_on, await links(site, nodes)), return_exceptions=True)
    for answer in answers:
        if isinstance(answer, BaseException):
            raise answer
    if not any(answers):
        raise InputError(f"The cluster has no job {job_id!r}.")


async def read_logs(
    site: Site, nodes: Sequence[Node], job: Row, write: Callable[[int, bytes], None], follow: bool
) -> None:
    """Pass each rank's log to `write`. Unlike a task's watcher, this gives no orders and leaves no trace."""
    by_rank = {node.rank: node for node in nodes}
    parts = job["ranks"]

    async def to_the_end(part: Row, link: Link) -> None:
        news = {"offset": 0, "state": None, "ended": False}
        while not news["ended"]:
            news, data = await link.call(
                "jobs.read", job_id=job["id"], reader=None, offset=news["offset"], seen=news["state"]
            )
            write(part["rank"], data)

    async def so_far(part: Row, link: Link) -> None:
        # Read as a file, since jobs.read holds back a line that is not finished.
        offset, more = 0, True
        while more:
            deflated, data = await link.call(
                "copying.on_node", step="pack_chunk", root=part["folder"], path="log", offset=offset
            )
            data = zlib.decompress(data) if deflated else data
            if more := len(data) == CHUNK_BYTES:
                data = data[: data.rfind(b"\n") + 1] or data
            write(part["rank"], data)
            offset += len(data)

    its_links = await links(site, [by_rank[part["rank"]] for part in parts])
    if follow:
        await together(map(to_the_end, parts, its_links))
    else:
        for part, link in zip(parts, its_links, strict=True):
            await (to_the_end if part["state"] in FINAL_STATES else so_far)(part, link)


def named(jobs: Sequence[Row], name: str) -> list[Row]:
    """The jobs of the task with this id, or else the one job that has `name` in its id."""
    if of_task := [job for job in jobs if name in (job["task_id"], task_label(job))]:
        return of_task
    found = [job for job in jobs if name and (name in job["id"] or job["short_id"].startswith(name))]
    if not found:
        tasks = {job["task_id"] for job in jobs if job["task_id"]}
        raise InputError(f"The cluster has no job {name!r}.{suggestion(name, tasks)}")
    return [only(found, name)]


def only(jobs: Sequence[Row], name: str) -> Row:
    if len(jobs) > 1:
        raise InputError(f"{name!r} fits {len(jobs)} jobs. Name one: {', '.join(map(title, jobs))}.")
    return jobs[0]


def task_label(job: Row) -> str | None:
    return job["task_id"] if job["map_index"] in (None, -1) else f"{job['task_id']}[{job['map_index']}]"


def title(job: Row) -> str:
    return f"{job['short_id']} ({task_label(job) or job['kind']})"


def _merged(parts: list[Row]) -> Row:
    head, states = parts[0], {part["state"] for part in parts}
    started = min((part["started"] for part in parts if part["started"]), default=None)
    if states <= set(FINAL_STATES):
        cause = min(parts, key=blame)
        state, exit_code = cause["state"], cause["exit_code"]
        ended = max((part["ended"] for part in parts if part["ended"]), default=started)
    else:
        state = next((shown for live, shown in _LIVE.items() if live in states), "starting")
        exit_code = ended = None
    return {
        "id": head["id"],
        "short_id": fingerprint(head["id"])[:8],
        **{key: (head["owner"] or {}).get(key) for key in ("dag_id", "run_id", "task_id", "map_index")},
        **{key: head[key] for key in ("kind", "gpus", "detached", "service")},
        "ports": [port for part in parts for port in part["ports"] or ()],
        "state": state,
        "exit_code": exit_code,
        "submitted": min(part["submitted"] or 0 for part in parts),
        "started": started,
        "ended": ended,
        "duration_s": started and round(max(0, (ended or time.time()) - started), 3),
        "ranks": [
            {key: part[key] for key in ("rank", "state", "exit_code", "devices", "folder")} for part in parts
        ],
    }
