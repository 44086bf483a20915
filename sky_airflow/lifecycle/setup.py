"""Preparing the nodes: the working folder, the setup script, and a step that needs all of them ready."""

import logging
from dataclasses import dataclass, field
from typing import Any

from sky_airflow.lifecycle.attempt import Attempt
from sky_airflow.lifecycle.history import prepare
from sky_airflow.lifecycle.jobs import Job, run_job
from sky_airflow.lifecycle.versions import using
from sky_airflow.lifecycle.workdir import Code, Version
from sky_airflow.spec.cluster import Cluster
from sky_airflow.spec.scripts import Command, for_each_node

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Setup:
    code: Code | None = None
    command: Command | None = None
    post_setup: Command | None = None
    envs: dict[str, str] = field(default_factory=dict)
    secrets: dict[str, str] = field(default_factory=dict, repr=False)


async def set_up(attempt: Attempt, cluster: Cluster, setup: Setup) -> dict[str, Any]:
    version, record = await prepare(attempt, cluster, _apply(attempt, cluster, setup))
    own = version if setup.code else None
    return {"workdir": own and own["digest"], "record": {**record, "version": own}}


async def _apply(attempt: Attempt, cluster: Cluster, setup: Setup) -> Version | None:
    commands = {"setup": setup.command, "post_setup": setup.post_setup}
    scripts = {
        kind: for_each_node(command, cluster.ips, kind) for kind, command in commands.items() if command
    }
    async with using(attempt, cluster, setup.code, setup.secrets, list(scripts)) as version:
        contents = version and version["digest"]
        # What post_setup does to one node usually concerns the others, and builds on setup.
        inputs = {"setup": [contents], "post_setup": [contents, scripts, [node.id for node in cluster.nodes]]}
        for kind, by_rank in scripts.items():
            job = Job(kind, by_rank, setup.envs, setup.secrets, skip_if_same=inputs[kind])
            outcome = await run_job(attempt, cluster, job)
            if skipped := [str(rank) for rank, state in enumerate(outcome.states) if state.get("skipped")]:
                log.info(
                    "Skipped %s on rank %s: the same script, envs and code already succeeded there.",
                    kind,
                    ", ".join(skipped),
                )
    return version
