"""What local clusters and pools share: the machine is already there, and a node is a folder on it."""

import math
import time
from collections.abc import Iterable, Sequence
from typing import Any

from sky_airflow.clouds.contract import Cloud
from sky_airflow.spec import gpus
from sky_airflow.spec.cluster import PRECIOUS, Node, Request
from sky_airflow.spec.errors import InputError, NodeLost
from sky_airflow.spec.resources import Resources
from sky_airflow.transport.link import Link
from sky_airflow.transport.threads import together


class ExistingHosts(Cloud):
    async def refresh(self, nodes: Sequence[Node]) -> list[Node]:
        async def record_of(node: Node) -> dict[str, Any] | None:
            try:
                return (await (await self.link(node)).ask("node.records")).get(node.folder)
            except NodeLost:
                return None

        return [Node.model_validate(record) for record in await together(map(record_of, nodes)) if record]

    async def boot(self, nodes: Sequence[Node]) -> list[Node]:
        await self._note(nodes, state="running", stopped_at=None)
        return await self.refresh(nodes)

    async def stop(self, nodes: Sequence[Node], holds: str) -> None:
        await self._note(nodes, state="stopped", stopped_at=time.time(), holds=holds, keep=holds == PRECIOUS)

    def _select(self, records: Iterable[dict[str, Any]], cluster_id: str | None) -> list[Node]:
        ours = [
            record for record in records if record and record["deployment"] == self.site.settings.deployment
        ]
        return [Node.model_validate(record) for record in ours if cluster_id in (None, record["cluster_id"])]

    async def _note(self, nodes: Sequence[Node], **changes: Any) -> None:
        links = await together(map(self.link, nodes))
        await together(link.ask("node.update", changes=changes) for link in links)


def usable_gpus(machine: dict[str, Any], hardware: Resources, nodes: int = 1) -> list[dict[str, Any]]:
    """The machine's GPUs that the cluster may use. Raises InputError if the machine is too small."""
    if shortfall := hardware.shortfall(machine["cpus"], machine["memory_gb"], exact=False):
        raise InputError(shortfall)
    if not hardware.gpu:
        return machine["gpus"]
    name, count = hardware.gpu
    cards = [card for card in machine["gpus"] if gpus.matches(name, card["name"], card["memory_gb"])]
    if len(cards) < math.ceil(count * nodes):
        found = ", ".join(card["name"] for card in machine["gpus"]) or f"none ({machine['gpu_problem']})"
        raise InputError(f"{name}:{count * nodes:g} is needed, and its GPUs are: {found}")
    return cards


async def create_node(
    link: Link, request: Request, machine: dict[str, Any], cards: list[dict[str, Any]], **details: Any
) -> Node:
    """`details` are the fields of the node's record that differ between local clusters and pools."""
    record = {
        "cluster_id": request.id,
        "cluster_name": request.name,
        "owner": request.owner,
        "cluster_size": request.num_nodes,
        "folder": link.folder,
        "cpus": machine["cpus"],
        "memory_gb": round(machine["memory_gb"], 1),
        "devices": [card["index"] for card in cards],
        "gpu_count": len(cards),
        "gpu_name": cards[0]["name"] if cards else None,
        "gpu_memory_gb": cards[0]["memory_gb"] if cards else 0,
        **details,
    }
    return Node.model_validate(await link.ask("node.create", record=record))
