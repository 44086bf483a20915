"""Running the job itself."""

import logging
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from sky_airflow.lifecycle import disposal, intervals, nodes
from sky_airflow.lifecycle.attempt import Attempt
from sky_airflow.lifecycle.jobs import Job, run_job
from sky_airflow.lifecycle.versions import using
from sky_airflow.lifecycle.workdir import Code
from sky_airflow.spec import gpus, units
from sky_airflow.spec.cluster import Cluster
from sky_airflow.spec.errors import InputError
from sky_airflow.spec.output import Output
from sky_airflow.spec.scripts import Command, for_each_node

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    command: Command
    envs: dict[str, str] = field(default_factory=dict)
    secrets: dict[str, str] = field(default_factory=dict, repr=False)
    accelerators: Any = None
    code: Code | None = None
    detach: bool = False
    ports: Sequence[int] = ()
    outputs: Sequence[Output] = ()
    #: The cluster's other jobs that do not come before this one, by task id. None if it has no others at all.
    later_jobs: Sequence[str] | None = ()


async def run(attempt: Attempt, cluster: Cluster, wish: Run) -> dict[str, Any]:
    scripts = for_each_node(wish.command, cluster.ips)
    if not any(script and script.strip() for script in scripts):
        raise InputError("command is empty on every node, so there is nothing to run.")
    count = _gpu_count(cluster, wish)
    job = Job(
        "run",
        scripts,
        wish.envs,
        wish.secrets,
        count,
        wish.detach,
        wish.ports if wish.detach else (),
        outputs=wish.outputs,
    )
    async with using(attempt, cluster, wish.code, wish.secrets, ["run"]) as version:
        if "submit run" not in attempt.done:
            await _get_ready(attempt, cluster, wish, scripts)
        outcome = await run_job(attempt, cluster, job)
    ended = all(state["state"] == "succeeded" for state in outcome.states)
    uploaded = (
        await intervals.conclude(attempt, cluster, outcome, wish.outputs, wish.later_jobs or ())
        if ended
        else []
    )
    attempt.root.report["uploaded"] = uploaded
    log.info("The job %s.", f"succeeded in {outcome.duration_s:.1f} s" if ended else "runs on, detached")
    ranks = [rank for rank, script in enumerate(scripts) if script is not None]
    return {
        # A service makes nothing that later tasks could miss.
        "record": None
        if wish.detach and wish.ports
        else {
            "job_id": outcome.job_id,
            "ranks": ranks,
            "detached": not ended,
            "version": version if wish.code else None,
            "result": outcome.states[0].get("result"),
        },
        "job_id": outcome.job_id,
        "exit_code": 0 if ended else None,
        "duration_s": outcome.duration_s if ended else None,
        "result": outcome.states[0].get("result"),
    }


async def _get_ready(attempt: Attempt, cluster: Cluster, wish: Run, scripts: Sequence[str | None]) -> None:
    if wish.outputs:
        alone = wish.later_jobs is None
        await attempt.once("expect outputs", lambda: disposal.expect_outputs(attempt, cluster, alone))
    if any(output.interval for output in wish.outputs):
        await intervals.restore(attempt, cluster)
    if wish.ports:
        rank = next(rank for rank, script in enumerate(scripts) if script is not None)
        log.info("%s", await _how_to_reach(attempt, cluster, rank, wish.ports))


async def _how_to_reach(attempt: Attempt, cluster: Cluster, rank: int, ports: Sequence[int]) -> str:
    (link,), shown = await nodes.links(attempt.site, [cluster.nodes[rank]]), ports[:10]
    if cluster.nodes[rank].cloud == "local":
        return f"It will listen on this worker, on port {', '.join(map(str, shown))}."
    tunnels = [part for port in shown for part in ("-L", f"{port}:localhost:{port}")]
    forward = ["sky-airflow", "forward", cluster.name, *map(str, shown), *["--node", str(rank)] * bool(rank)]
    ssh = ["ssh", "-N", *tunnels, *link.endpoint.ssh_arguments()]
    return f"To reach it: {shlex.join(ssh)}\nor: {shlex.join(forward)}"


def _gpu_count(cluster: Cluster, wish: Run) -> float | None:
    """A job gets the GPUs that the cluster was asked for, and a service none, unless they say otherwise."""
    if wish.accelerators is None:
        if not cluster.gpus_per_job:
            return None
        return 0 if wish.detach and wish.ports else cluster.gpus_per_job
    if str(wish.accelerators).replace(".", "", 1).isdigit():
        name, count = None, units.number(wish.accelerators, "accelerators")
    else:
        ((name, count),) = gpus.parse(wish.accelerators).items()
    for node in cluster.nodes:
        if node.gpu_count < count or (name and not node.has_gpus(name, count)):
            raise InputError(
                f"The job asks for {name or 'GPU'}:{count:g} on each node, "
                f"and node {node.rank} has {node.gpus_text}."
            )
    return count
