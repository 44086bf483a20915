"""`sky-airflow status`, `down`, `fetch` and `reap`."""

import json
import re
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from sky_airflow.cli.deployment import Deployment, echo_table, on_deployment
from sky_airflow.spec.errors import SkyError

if TYPE_CHECKING:
    from sky_airflow.spec.cluster import Node


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
@on_deployment
async def status(deployment: Deployment, as_json: bool) -> None:
    """List this deployment's clusters."""
    from sky_airflow.lifecycle.notices import stored
    from sky_airflow.lifecycle.reaper import survey

    clusters, problems = await survey(deployment.site, deployment.places)
    _show([(members, stored(deployment.site, members)) for members in clusters.values()], as_json)
    _fail_on(problems)


@click.command()
@click.argument("cluster")
@click.option("--force", is_flag=True, help="Wait for no job and keep no output.")
@on_deployment
async def down(deployment: Deployment, cluster: str, force: bool) -> None:
    """Tear down a cluster, by name or id, as TeardownOperator would."""
    from sky_airflow.lifecycle.teardown import tear_down_by_hand

    summary = await tear_down_by_hand(deployment.site, await deployment.cluster(cluster), force)
    if summary["kept"]:
        raise SkyError(
            "It was stopped and not removed. Fetch what it holds, or else discard that with --force."
        )


@click.command()
@click.argument("cluster")
@click.argument("destination", required=False)
@click.option("--path", "paths", multiple=True, help="Also copy this path on the nodes.")
@on_deployment
async def fetch(
    deployment: Deployment, cluster: str, destination: str | None, paths: tuple[str, ...]
) -> None:
    """Copy what a kept cluster holds, so that it can be removed.

    DESTINATION is a folder on this machine or a bucket's address. By default it is a new folder here.
    Unless it is empty, the files go into a new folder inside it.
    """
    from sky_airflow.lifecycle import fetch
    from sky_airflow.spec import address

    members = await deployment.cluster(cluster)
    destination = destination or fetch.new_folder(members)
    written = destination if re.match(r"(?i)\w+://|(s3|gs|file):/", destination) else f"file://{destination}"
    click.echo(
        await fetch.fetch(deployment.site, members, address.parse(written, "DESTINATION", Path.cwd()), paths)
    )


@click.command()
@click.option("--dry-run", is_flag=True, help="List what would be deleted.")
@on_deployment
async def reap(deployment: Deployment, dry_run: bool) -> None:
    """Delete the machines and disks that have been off for [sky_airflow] reap_after."""
    from sky_airflow.lifecycle import reaper
    from sky_airflow.spec.cluster import EXPIRING, NO_OUTPUTS

    reaped, problems = await reaper.reap(deployment.site, deployment.places, dry_run)
    for node in reaped:
        is_known = node.holds in (NO_OUTPUTS, EXPIRING)
        verb = (
            "Deleted"
            if not dry_run
            else "Would delete"
            if is_known
            else "Would check for outputs, and delete"
        )
        click.echo(f"{verb} {node.cluster_name or node.cluster_id}: {node.summary}")
    if not reaped:
        click.echo("Nothing has expired.")
    _fail_on(problems)


def _show(clusters: "list[tuple[list[Node], str | None]]", as_json: bool) -> None:
    import humanize

    from sky_airflow.spec.cluster import overview

    rows: list[dict[str, Any]] = [{**overview(members), "notice": notice} for members, notice in clusters]
    rows.sort(key=lambda row: row["created"])
    if as_json:
        click.echo(json.dumps(rows, indent=2))
    elif not rows:
        click.echo("There are no clusters.")
    else:
        echo_table(
            ["CLUSTER", "STATE", "WHERE", "HARDWARE", "AGE", "COST", "DAG RUN"],
            [
                [
                    row["name"],
                    row["state"] + ", kept" * bool(row["keep"] or row["notice"]),
                    row["infra"],
                    row["hardware"],
                    humanize.naturaldelta(time.time() - row["created"]),
                    "-" if row["cost_usd"] is None else f"${row['cost_usd']:.2f}",
                    " ".join(filter(None, (row["dag_id"], row["run_id"]))),
                ]
                for row in rows
            ],
        )
        for notice in filter(None, (row["notice"] for row in rows)):
            click.echo(f"\n{notice}")


def _fail_on(problems: list[str]) -> None:
    if problems:
        raise SkyError("\n".join(problems))
