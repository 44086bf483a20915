"""Moving data between buckets, the nodes and the Airflow worker, in any direction."""

import logging
import os
from pathlib import Path
from typing import Any

from sky_airflow.lifecycle import buckets, intervals, nodes, saves, worker_copy
from sky_airflow.lifecycle.attempt import Attempt
from sky_airflow.lifecycle.history import Preparation, prepare
from sky_airflow.lifecycle.provision import provision
from sky_airflow.spec import address
from sky_airflow.spec.address import CLOUD_OF, Address
from sky_airflow.spec.cluster import Cluster, Request
from sky_airflow.spec.errors import InputError
from sky_airflow.spec.resources import Resources
from sky_airflow.spec.storage import SCHEMES, Storage
from sky_airflow.spec.sync import Moved, Sync, describe
from sky_airflow.transport.threads import in_thread

log = logging.getLogger(__name__)


async def sync(attempt: Attempt, cluster: Cluster | None, wish: Sync) -> dict[str, Any]:
    """Returns what moved, and as `record` what it takes to do the same on fresh nodes, if that is of use."""
    wish.check()
    record = None
    if cluster and wish.declared_as and wish.source.kind != "nodes":
        await attempt.once("withdraw", lambda: saves.withdraw(attempt, cluster, wish))
    if cluster and (wish.destination.kind == "nodes" or wish.interval_s):
        copied_to = wish.destination.path if wish.is_copy else None
        (wish, moves), doer = await prepare(attempt, cluster, _move(attempt, cluster, wish), copied_to)
        record = {**doer, "sync": wish.plain()}
    else:
        wish, moves = await _move(attempt, cluster, wish)
    what = (
        describe(moves)
        if moves
        else f"every {wish.interval_s:g} s and when a job ends"
        if wish.interval_s
        else "mounted"
    )
    here = (
        f" (file:// is on {os.uname().nodename})"
        if "worker" in (wish.source.kind, wish.destination.kind)
        else ""
    )
    log.info("%s -> %s%s: %s.", wish.source, wish.destination, here, what)
    return {
        "source": str(wish.source),
        "destination": str(wish.destination),
        "files": moves[0]["files"] if moves else 0,
        "bytes_sent": sum(moved["sent_bytes"] for moved in moves),
        "record": record,
    }


async def _move(attempt: Attempt, cluster: Cluster | None, wish: Sync) -> tuple[Sync, list[Moved]]:
    """Also returns the wish for next time."""
    kinds = {wish.source.kind, wish.destination.kind}
    if "nodes" not in kinds and ("worker" in kinds or not cluster):
        return wish, await _on_worker(attempt, wish.unglobbed())
    if not cluster:
        raise InputError(
            "A path with no s3://, gs:// or file:// is on the nodes, so this sync needs a cluster."
        )
    if wish.interval_s:
        return await intervals.arm(attempt, cluster, wish), []
    if wish.source.kind == "nodes":
        return wish, [await saves.save(attempt, cluster, wish)]
    if wish.source.kind == "worker":
        links = await nodes.links(attempt.site, cluster.nodes)
        return wish, await worker_copy.until_stable(
            lambda: worker_copy.to_nodes(wish.unglobbed(), links, attempt.work)
        )
    if wish.mode != "COPY":
        await buckets.mount(attempt, cluster, wish)
        return wish, []
    return wish, await buckets.transfer(attempt, cluster, wish.unglobbed())


def recall_sync(task: str, record: dict[str, Any]) -> Preparation:
    wish = Sync.model_validate(record["sync"])
    if "upload_id" not in record["sync"]:  # Release 0.1 wrote False for its default.
        wish = wish.model_copy(update={"all_nodes": wish.all_nodes or None})
    return Preparation(
        task,
        record["work"],
        record["owner"],
        lambda attempt, cluster: sync(attempt, cluster, wish),
        wish.is_copy,
        wish.source.path if wish.interval_s else wish.destination.path if wish.is_copy else None,
    )


async def bucket_of(
    attempt: Attempt, cluster: Cluster | None, storage: Storage, base: Path, conn_ids: dict[str, str]
) -> Address:
    """A Storage's address, once its bucket exists and holds its local source. Paths start at `base`."""
    if storage.is_address:
        return address.parse(storage.source, "source", base).through(conn_ids)
    from sky_airflow.storage.buckets import ensure_bucket

    kind = await in_thread(_scheme, attempt, cluster, storage, conn_ids)
    bucket = address.parse(f"{kind}://{storage.name}", "name", base).through(conn_ids)

    async def fill() -> None:
        several = isinstance(storage.source, tuple)
        texts = storage.source if isinstance(storage.source, tuple) else filter(None, [storage.source])
        sources = [
            address.parse(f"file://{str(text).removeprefix('file://')}", "source", base) for text in texts
        ]
        if absent := [source.path for source in sources if not os.path.exists(source.path)]:
            raise InputError(f"{absent[0]} does not exist on {os.uname().nodename}.")
        region = cluster.nodes[0].region if cluster and cluster.nodes[0].cloud == CLOUD_OF[kind] else None
        if await in_thread(ensure_bucket, attempt.site, bucket, region):
            log.info("Created the private bucket %s.", bucket)
        for source in sources:
            # As in SkyPilot, one folder gives its contents, and each of several keeps its name.
            inside = bucket.joined(Path(source.path).name) if several else bucket
            await sync(attempt, None, Sync(source=source, destination=inside, missing_ok=True))

    await attempt.once(f"bucket {storage.name}", fill)
    return bucket


def _scheme(attempt: Attempt, cluster: Cluster | None, storage: Storage, conn_ids: dict[str, str]) -> str:
    if storage.store:
        if storage.store not in SCHEMES:
            raise InputError(
                f"The store {storage.store!r} is not supported. "
                "Use s3, with its endpoint in a connection, or gcs."
            )
        return SCHEMES[storage.store]
    home = [kind for kind, cloud in CLOUD_OF.items() if cluster and cluster.nodes[0].cloud == cloud]
    usable = home or [
        kind for kind, cloud in CLOUD_OF.items() if cloud in conn_ids or attempt.site.has_credentials(cloud)
    ]
    if len(usable) != 1:
        raise InputError(f"Say which store the bucket {storage.name!r} is in: store='s3' or store='gcs'.")
    return usable[0]


async def _on_worker(attempt: Attempt, wish: Sync) -> list[Moved]:
    """The worker acts as a node for a moment. This never defers, since the files are here."""
    here = Attempt(attempt.site, attempt.work, owner=attempt.owner, deadline=attempt.deadline)
    request = Request(id=f"{attempt.work}-sync", hardware=(Resources("local"),), owner=attempt.owner)
    cluster = await provision(here, request)
    try:
        return await buckets.transfer(here, cluster, wish)
    finally:
        await nodes.terminate(attempt.site, cluster.nodes)
