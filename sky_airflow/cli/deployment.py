"""What the commands that act on a deployment's clusters share."""

import asyncio
import functools
import logging
import os
import shlex
import sys
from collections.abc import Callable, Coroutine, Iterable
from typing import TYPE_CHECKING, Any

import click

from sky_airflow.spec.errors import InputError, NodeStopped, SkyError, suggestion

if TYPE_CHECKING:
    from sky_airflow.clouds.site import Site
    from sky_airflow.spec.cluster import Node

INTERRUPTED = 130

node_option = click.option("--node", "rank", default=0, show_default=True, help="The node's rank.")


class Deployment:
    def __init__(self, site: "Site", infras: Iterable[str]) -> None:
        from sky_airflow.lifecycle import nodes, reaper
        from sky_airflow.spec.resources import Resources

        self.site = site
        self.places = nodes.placed(site, map(Resources, infras)) or reaper.known_places(site)

    async def cluster(self, name: str) -> "list[Node]":
        """The nodes of the cluster with this name or id."""
        from sky_airflow.lifecycle.reaper import survey
        from sky_airflow.spec.cluster import Cluster, name_key
        from sky_airflow.spec.resources import Resources

        places = self.places
        if described := self.site.load(name_key(name)):
            places = [Resources(Cluster.model_validate_json(described).nodes[0].infra)]
        clusters, problems = await survey(self.site, places)
        by_name = {**clusters, **{nodes[0].cluster_name or key: nodes for key, nodes in clusters.items()}}
        if name not in by_name:
            where = ", ".join(str(place.infra) for place in places)
            raise InputError(
                "\n".join([f"There is no cluster {name!r} on {where}.{suggestion(name, by_name)}", *problems])
            )
        return by_name[name]

    async def running(self, name: str, rank: int | None = None) -> "list[Node]":
        """The cluster's nodes, or only the one of this rank, provided that they are on."""
        members = await self.cluster(name)
        members = members if rank is None else [node_of_rank(members, rank)]
        for node in self.not_on(members):
            if node.state == "pending":
                raise SkyError(f"Node {node.rank} of {name} is still starting. Try again in a moment.")
            start = shlex.join(["sky-airflow", "ssh", node.cluster_id])
            raise NodeStopped(f"Node {node.rank} of {name} is powered off. `{start}` starts it again.")
        return members

    def not_on(self, members: "list[Node]") -> "list[Node]":
        """A stopped node on local or a pool is only a kept folder, which can be reached as ever."""
        from sky_airflow import clouds

        return [
            node
            for node in members
            if node.state != "running" and clouds.named(node.cloud, self.site).powers_off
        ]


def node_of_rank(members: "list[Node]", rank: int) -> "Node":
    by_rank = {node.rank: node for node in members}
    if rank not in by_rank:
        raise InputError(f"The cluster has no node {rank}. Its nodes are {', '.join(map(str, by_rank))}.")
    return by_rank[rank]


def on_deployment(command: Callable[..., Coroutine[Any, Any, int | None]]) -> Callable[..., None]:
    """Gives an async command a Deployment as its first argument, and the options that shape it.

    The site is the context's object, or else Airflow's. What the command returns is the exit code.
    """

    @click.option(
        "--infra", "infras", multiple=True, help="Where to look.  [default: all that is configured]"
    )
    @click.option("--aws-conn-id", default="aws_default", show_default=True)
    @click.option("--gcp-conn-id", default="google_cloud_default", show_default=True)
    @functools.wraps(command)
    def run(infras: tuple[str, ...], aws_conn_id: str, gcp_conn_id: str, **arguments: Any) -> None:
        try:
            site = click.get_current_context().obj or _airflows_site(
                aws=aws_conn_id or None, gcp=gcp_conn_id or None
            )
            show_progress()
            exit_code = asyncio.run(command(Deployment(site, infras), **arguments))
        except SkyError as error:
            raise click.ClickException(str(error)) from None
        except KeyboardInterrupt:
            exit_code = INTERRUPTED
        sys.exit(exit_code)

    return run


def _airflows_site(**conn_ids: str | None) -> "Site":
    # The first lets hooks read connections from the database, as they do in Airflow's own commands.
    os.environ.update(_AIRFLOW_PROCESS_CONTEXT="server", AIRFLOW__LOGGING__LOGGING_LEVEL="ERROR")
    from sky_airflow.operators.database_site import DatabaseSite

    return DatabaseSite(conn_ids)


def show_progress() -> None:
    """What a task would log goes to standard error, and a job's own output to standard output."""
    for name, stream in (("sky_airflow", "stderr"), ("sky_airflow.job", "stdout")):
        logger = logging.getLogger(name)
        logger.handlers = [logging.StreamHandler(getattr(sys, stream))]
        logger.setLevel(logging.INFO)
        logger.propagate = False
    logging.getLogger("sky_airflow.groups").setLevel(logging.WARNING)


def echo_table(header: list[str], rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    for row in (header, *rows):
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())
