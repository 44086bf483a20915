"""Nodes that are folders on the Airflow worker, each with a home and a loopback address of its own."""

import contextlib
import os
import uuid
from collections.abc import Sequence
from pathlib import Path

from sky_airflow.clouds.hosts import ExistingHosts, create_node, usable_gpus
from sky_airflow.runner import files, machine, processes
from sky_airflow.spec.cluster import Node, Request, fingerprint
from sky_airflow.spec.errors import InputError, NodeLost
from sky_airflow.spec.offer import Offer
from sky_airflow.spec.resources import Resources
from sky_airflow.transport import agent
from sky_airflow.transport.link import Link
from sky_airflow.transport.local import LocalEndpoint
from sky_airflow.transport.threads import in_thread, together


class Local(ExistingHosts):
    async def find(self, cluster_id: str | None, where: Resources) -> list[Node]:
        paths = self._root.glob(f"{cluster_id or '*'}/node-*/.sky_airflow/clusters/*/node.json")
        return self._select(map(files.load, paths), cluster_id)

    async def launch(
        self, request: Request, offer: Offer, zone: str | None, ranks: range, siblings: Sequence[Node]
    ) -> list[Node]:
        hardware = offer.hardware
        if hardware.region:
            raise InputError(f"local has no regions. Write infra='local', not {hardware.infra!r}.")
        host = await in_thread(machine.describe)
        try:
            cards = usable_gpus(host, hardware, request.num_nodes)
        except InputError as error:
            raise InputError(f"This worker, {host['hostname']}, is too small: {error}.") from None
        # An address range for each cluster, so that two can listen on the same port.
        network = bytes.fromhex(fingerprint(request.id))

        async def create(rank: int) -> Node:
            home = self._home(request.id, rank)
            home.mkdir(mode=0o700, parents=True, exist_ok=True)
            return await create_node(
                Link(LocalEndpoint(home), request.id, patience_s=5),
                request,
                host,
                # Nodes that competed for one card could each hold what the other waits for.
                cards[rank :: request.num_nodes] if len(cards) >= request.num_nodes else cards,
                id=f"local-{uuid.uuid4().hex[:8]}",
                rank=rank,
                deployment=self.site.settings.deployment,
                cloud="local",
                host=host["hostname"],
                ip=f"127.{1 + network[0] % 250}.{network[1] // 2 * 2 + rank // 250}.{1 + rank % 250}",
                dedicated=True,
                login=False,
                gpu_queue=str(self._root / ".gpu-queue"),
            )

        try:
            return await together(map(create, ranks))
        except OSError as error:
            raise InputError(f"[sky_airflow] local_root cannot be written: {error}") from None

    async def terminate(self, nodes: Sequence[Node]) -> None:
        await together(map(self._remove, nodes))

    async def link(self, node: Node) -> Link:
        if node.host != os.uname().nodename:
            raise InputError(
                f"This local cluster lives on {node.host}, but this is {os.uname().nodename}. local needs "
                "the workers and the triggerer on one host. With several, use an SSH pool or a cloud."
            )
        return Link(LocalEndpoint(self._home(node.folder, node.rank)), node.folder, patience_s=10)

    async def _remove(self, node: Node) -> None:
        link, home = await self.link(node), self._home(node.folder, node.rank)
        with contextlib.suppress(NodeLost):
            await link.ask("closing.vacate")
        agent.disconnect(link.endpoint)
        await in_thread(processes.end_all, str(home))  # The agents of other processes, such as a triggerer.
        # The record goes last, so that a folder that cannot be removed is found again.
        for part in home.glob("*"):
            if part.is_dir() and not part.is_symlink() and part.name != ".sky_airflow":
                await in_thread(files.remove_tree, part)
        await in_thread(files.remove_tree, home)
        # An agent that started meanwhile would bring the folder back, to keep its bytecode in.
        await in_thread(processes.end_all, str(home))
        await in_thread(files.remove_tree, home)
        with contextlib.suppress(OSError):
            home.parent.rmdir()

    @property
    def _root(self) -> Path:
        return self.site.settings.local_root.expanduser().absolute()

    def _home(self, cluster_id: str, rank: int) -> Path:
        return self._root / cluster_id / f"node-{rank}"
