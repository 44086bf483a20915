"""Submitting a script to a cluster once, and making sense of how it ended."""

import asyncio
import json
import logging
import math
import re
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from sky_airflow.clouds.site import Site
from sky_airflow.lifecycle import grants, nodes, tools
from sky_airflow.lifecycle.attempt import Attempt
from sky_airflow.lifecycle.telemetry import merged_charts
from sky_airflow.lifecycle.watch import JobWait, State, blame, went_wrong
from sky_airflow.spec.cluster import Cluster, Node, fingerprint
from sky_airflow.spec.errors import InputError, JobFailed, NodeLost
from sky_airflow.spec.output import Output
from sky_airflow.transport.threads import together

log = logging.getLogger(__name__)

_TAIL_LINES = 15
_SHUTDOWN_S = 120


@dataclass(frozen=True)
class Job:
    #: Such as run, setup, post_setup, checkout, sync, save or restore. One phase has at most one job of each.
    kind: str
    #: By rank. A rank with none holds its GPUs until the others end.
    scripts: Sequence[str | None] = ()
    envs: dict[str, str] = field(default_factory=dict)
    secrets: dict[str, str] = field(default_factory=dict, repr=False)
    #: On each node. None reserves none and hides none.
    gpus: float | None = None
    detach: bool = False
    ports: Sequence[int] = ()
    #: A node skips the job if it last succeeded there with the same script, variables and this value.
    skip_if_same: object = None
    outputs: Sequence[Output] = ()
    #: In place of scripts: one of the runner's modules, and what it is to do on each node.
    module: str | None = None
    requests: Sequence[dict[str, Any]] = ()


@dataclass(frozen=True)
class Outcome:
    job_id: str
    states: list[State]

    @property
    def duration_s(self) -> float:
        spans = [
            state["ended"] - state["started"] for state in self.states if {"ended", "started"} <= state.keys()
        ]
        return round(max(spans, default=0), 3)


async def run_job(attempt: Attempt, cluster: Cluster, job: Job) -> Outcome:
    """Run the job, or rejoin it, and raise JobFailed unless every rank succeeds."""
    job_id = _job_id(attempt, cluster, job.kind)
    wait = JobWait(
        nodes=cluster.nodes,
        job_id=job_id,
        until="started" if job.detach else "ended",
        title=None if job.kind == "run" else f"Output of the {job.kind} step",
        dag_run=attempt.run,
        reader=f"try{attempt.try_number}",
    )
    attempt.root.under_way = wait
    await attempt.once(f"submit {job.kind}", lambda: _submit(attempt, cluster, job, job_id))
    states = await attempt.wait(f"await {job.kind}", wait)
    if job.kind == "run":
        charts = merged_charts(cluster.nodes, [state.get("charts") for state in states])
        attempt.root.report.update(
            job_id=job_id, charts=charts, duration_s=Outcome(job_id, states).duration_s
        )
    if any(map(went_wrong, states)):
        await _blame_the_machines(attempt, cluster, job_id, states)
    for result in (state.get("result") or {} for state in states if job.module and state.get("exit_code")):
        if result.get("kind") == "input":
            raise InputError(result["error"])
    check(
        states,
        "The job" if job.kind == "run" else f"The {job.kind} step",
        [node.rank for node in cluster.nodes],
    )
    return Outcome(job_id, states)


async def is_submitted(attempt: Attempt, cluster: Cluster, kinds: Iterable[str]) -> bool:
    """Whether any node has any of this attempt's jobs of these kinds."""
    job_ids = [_job_id(attempt, cluster, kind) for kind in kinds]
    lacking = await nodes.ask_all(attempt.site, cluster.nodes, "marks.look", works=[], job_ids=job_ids)
    return any(its != job_ids for its in lacking)


def _job_id(attempt: Attempt, cluster: Cluster, kind: str) -> str:
    """Known beforehand, and new only for a new attempt or on new machines."""
    return f"{attempt.work}-{kind}.{attempt.id}-{cluster.nodes_mark}"


async def retire_lost(attempt: Attempt, cluster: Cluster) -> None:
    """A lost machine's disk may be back in the cluster, with the job that is now to start again."""
    listings = await nodes.ask_all(attempt.site, cluster.nodes, "jobs.listing")
    lost = {row["id"] for rows in listings for row in rows if row["state"] == "lost"}
    if lost := {job_id for job_id in lost if job_id.endswith(f".{attempt.id}-{cluster.nodes_mark}")}:
        for job_id in lost | {_job_id(attempt, cluster, "restore")}:
            await nodes.ask_all(attempt.site, cluster.nodes, "jobs.retire", job_id=job_id)
        await nodes.ask_all(attempt.site, cluster.nodes, "interval.forget_restores", owner=attempt.owner)


async def _blame_the_machines(attempt: Attempt, cluster: Cluster, job_id: str, states: list[State]) -> None:
    """Raise NodeLost if the job failed because a machine was taken, which its scripts may notice first."""
    site, lifetime_s = attempt.site, cluster.request.max_lifetime_s
    if not nodes.can_power_off(site, cluster.nodes):
        return
    shut_down = [node for node, state in zip(cluster.nodes, states, strict=True) if state.get("rebooted")]
    if lifetime_s and any(time.time() >= node.created + lifetime_s for node in shut_down):
        raise JobFailed(f"The machines reached their max_lifetime of {lifetime_s:.0f} s and powered off.")
    await together(_await_return(site, node, job_id) for node in shut_down if node.spot)
    alive = {node.id for node in await nodes.refresh(site, cluster.nodes) if not node.lost}
    for node in cluster.nodes:
        if node.id not in alive:
            raise NodeLost(f"Node {node.rank} ({node.machine_id} in {node.zone}) was taken away.")


async def _await_return(site: Site, node: Node, job_id: str) -> None:
    """A preemption and a reboot begin alike. The link raises NodeLost once the cloud says that it is gone."""
    (link,), deadline = await nodes.links(site, [node]), time.monotonic() + _SHUTDOWN_S
    while not await link.ask("jobs.predates_boot", job_id=job_id) and time.monotonic() < deadline:
        await asyncio.sleep(1)


def check(states: list[State], subject: str, ranks: Sequence[int]) -> None:
    for rank, state in zip(ranks, states, strict=True):
        if state.get("upload_problem") and went_wrong(state):
            log.warning("The last upload of rank %d failed too: %s", rank, state["upload_problem"])
        if state.get("log_gap"):
            log.warning("Output of rank %d is missing: %s.", rank, state["log_gap"])
    troubled = [(rank, state) for rank, state in zip(ranks, states, strict=True) if went_wrong(state)]
    if not troubled:
        return
    rank, state = min(troubled, key=lambda pair: blame(pair[1]))
    what = {
        "cancelled": "was cancelled",
        "timed_out": "ran past its execution_timeout and was stopped",
        "lost": "was lost",
    }.get(state["state"], "failed")
    cause = f": {state['problem']}" if state.get("problem") else ""
    if state.get("exit_code"):
        what += f" with exit code {state['exit_code']}"
    tail = [line.rpartition("\r")[2][:500] for line in re.split(r"\r*\n", state.get("tail", "").rstrip())]
    last_lines = "\nIts last lines:\n" + "\n".join(tail[-_TAIL_LINES:]) if any(tail) else ""
    raise JobFailed(f"{subject} {what} on rank {rank}{cause}.{last_lines}", state.get("exit_code"))


async def _submit(attempt: Attempt, cluster: Cluster, job: Job, job_id: str) -> None:
    links = await nodes.links(attempt.site, cluster.nodes)
    if attempt.try_number > 1 and len(links) > 1:
        # A node does this by itself, but no rank may start while another's old attempt still runs.
        await together(link.ask("jobs.supersede", job_id=job_id) for link in links)
    if job.kind == "run":
        log.info("Job %s on cluster %s.", job_id, cluster.name)

    async def submit(rank: int, renewed: bool) -> bool:
        spec, script = _spec(attempt, cluster, job, job_id, rank), job.scripts[rank] if job.scripts else None
        return await links[rank].ask(
            "jobs.submit", spec=spec, script=script, secrets=job.secrets, renewed=renewed
        )

    if not all(await together(submit(rank, renewed=bool(job.module)) for rank in range(len(links)))):
        await grants.renew(attempt.site, links, attempt.run)
        await together(submit(rank, renewed=True) for rank in range(len(links)))


def _spec(attempt: Attempt, cluster: Cluster, job: Job, job_id: str, rank: int) -> dict[str, Any]:
    script, gpus = job.scripts[rank] if job.scripts else None, math.ceil(job.gpus or 0)
    serves = script is not None and all(earlier is None for earlier in job.scripts[:rank])
    receipt = {
        "key": fingerprint(job.kind, script),
        "fingerprint": fingerprint(cluster.id, job.envs, job.secrets, job.skip_if_same),
    }
    return {
        "id": job_id,
        "kind": job.kind,
        "owner": attempt.owner,
        "envs": {**_standard_envs(attempt, cluster, job, rank), **job.envs},
        "hostfile": "".join(f"{ip} slots={gpus or 1}\n" for ip in cluster.ips),
        "tools": tools.called_by(script),
        "mirror": attempt.site.settings.tool_mirror,
        "gpus": job.gpus,
        "gang": len(cluster.nodes) > 1,
        "detached": job.detach,
        # Nobody watches a detached job, so its ranks keep each other in step.
        "rank": rank,
        "peers": [
            {"rank": other, "folder": node.folder, "works": job.scripts[other] is not None}
            for other, node in enumerate(cluster.nodes)
            if job.detach and other != rank
        ],
        "service": bool(job.detach and job.ports),
        "ports": list(job.ports) if serves else [],
        "timeout_s": attempt.seconds_left(),
        "once": receipt if job.skip_if_same is not None and script is not None else None,
        "module": job.module,
        "request": job.requests[rank] if job.module else None,
        "outputs": [output.plain() for output in job.outputs],
        "reserved_by": attempt.root.work if rank == 0 and job.scripts else None,
    }


def _standard_envs(attempt: Attempt, cluster: Cluster, job: Job, rank: int) -> dict[str, str]:
    head = cluster.nodes[0]
    number = int(datetime.strptime(attempt.id, "%Y-%m-%d-%H-%M-%S-%f").replace(tzinfo=UTC).timestamp())
    placement = {
        "NODE_RANK": rank,
        "NODE_IPS": "\n".join(cluster.ips),
        "NUM_GPUS_PER_NODE": math.ceil((job.gpus or 0) if job.kind == "run" else cluster.gpus_per_job),
    }
    info = {"cluster_name": cluster.name, "cloud": head.cloud, "region": head.region, "zone": head.zone}
    values = {
        **placement,
        **({} if job.kind == "run" else {f"SETUP_{name}": value for name, value in placement.items()}),
        "NUM_NODES": len(cluster.nodes),
        "TASK_ID": f"sky-{attempt.id}_{cluster.name}_{number}",
        "INTERNAL_JOB_ID": number,
        "CLUSTER_INFO": json.dumps(info),
        "USER": attempt.owner.get("user", ""),
    }
    return {"SKY_HEAD_IP": head.ip, **{f"SKYPILOT_{name}": str(value) for name, value in values.items()}}
