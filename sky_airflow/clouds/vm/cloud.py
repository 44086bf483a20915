"""The cloud contract for EC2 and Compute Engine."""

import asyncio
import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from sky_airflow.clouds.contract import Cloud
from sky_airflow.clouds.provider import LOGIN, Machine, Provider
from sky_airflow.clouds.vm import first_contact, launcher, tags
from sky_airflow.clouds.vm.boot_script import first_boot, lasting_host_key
from sky_airflow.clouds.vm.launcher import Launcher, key_variable
from sky_airflow.spec.cluster import Node, Request
from sky_airflow.spec.errors import (
    Disconnected,
    InputError,
    LoginRefused,
    NodeLost,
    NodeStopped,
    SkyError,
    Unreachable,
    WrongHostKey,
)
from sky_airflow.spec.offer import Offer
from sky_airflow.spec.resources import Resources
from sky_airflow.transport.keys import Key
from sky_airflow.transport.link import Link
from sky_airflow.transport.ssh import SshEndpoint
from sky_airflow.transport.threads import in_thread, together

log = logging.getLogger(__name__)

BOOT_LIMIT_S = 1200.0
# sshd can be up before the machine has installed our key, or settled on its own.
LOGIN_LIMIT_S = 180.0
POLL_S = 5.0


class VirtualMachines(Cloud):
    powers_off = True

    def __init__(self, name: str, provider: Provider) -> None:
        super().__init__(provider.site)
        self.name, self.provider = name, provider
        self._deployment = tags.deployment_tag(self.site.settings.deployment)
        self._keys: dict[str, Key] = {}
        self._gone: dict[str, NodeLost] = {}

    async def find(self, cluster_id: str | None, where: Resources) -> list[Node]:
        marks = {**self._deployment, **({tags.CLUSTER: cluster_id} if cluster_id else {})}
        return self._nodes(await in_thread(self.provider.machines, marks, where.region))

    async def find_unlisted(self, cluster_id: str, finish: bool) -> list[Node]:
        launches = self._launcher(cluster_id)
        return self._nodes(await in_thread(launches.resume if finish else launches.await_listing))

    async def refresh(self, nodes: Sequence[Node]) -> list[Node]:
        listed = await self._machines(nodes)
        late = [node for node in nodes if node.id not in listed and _may_be_unlisted(node)]
        reasons = await together(map(self._why_gone, late))
        return self._nodes(list(listed.values())) + [
            node for node, why in zip(late, reasons, strict=True) if not why
        ]

    async def zones(self, offer: Offer) -> list[str | None]:
        return list(await in_thread(self.provider.zones, offer))

    async def launch(
        self, request: Request, offer: Offer, zone: str | None, ranks: range, siblings: Sequence[Node]
    ) -> list[Node]:
        if offer.hardware.jump_conn_id:  # A mistake in it should show before anything is paid for.
            await in_thread(self.site.ssh_endpoint, offer.hardware.jump_conn_id)
        key = await self._key(siblings[0]) if siblings else None
        return self._nodes(
            await in_thread(self._launcher(request.id).launch, request, offer, zone, ranks, key)
        )

    async def boot(self, nodes: Sequence[Node]) -> list[Node]:
        """Raises NodeLost if a machine dies meanwhile."""
        progress = {node.id: _BootProgress(node) for node in nodes}
        limit, pause = time.time() + BOOT_LIMIT_S, 0.2
        while True:
            machines = await self._machines(nodes)
            await together(self._check_alive(node, machines.get(node.id)) for node in nodes)
            if stopped := [machine for machine in machines.values() if machine.state == "stopped"]:
                log.info("Starting %s again.", ", ".join(machine.id for machine in stopped))
                await in_thread(self.provider.start, stopped)
            # Ready nodes are greeted again, which keeps them from going idle while the others boot.
            await together(self._advance(progress[key], machine) for key, machine in machines.items())
            slow = next((each for each in progress.values() if each.obstacle), None)
            if not slow:
                break
            if time.time() > limit:
                raise InputError(
                    f"Node {slow.node.rank} was not ready in {BOOT_LIMIT_S:.0f} s: {slow.obstacle}"
                )
            await asyncio.sleep(pause := min(POLL_S, 1.5 * pause))
        await in_thread(self._launcher(nodes[0].cluster_id).settle, set(map(_launch_of, nodes)))
        return [each.node for each in progress.values()]

    async def stop(self, nodes: Sequence[Node], holds: str) -> None:
        machines = await self._tag(nodes, {**tags.holding(holds), tags.OFF_SINCE: str(int(time.time()))})
        await in_thread(self.provider.stop, machines)
        limit = time.time() + BOOT_LIMIT_S
        while any(machine.state != "stopped" for machine in (await self._machines(nodes)).values()):
            if time.time() > limit:
                raise SkyError(f"{self.name} has not confirmed that the machines are off.")
            await asyncio.sleep(min(POLL_S, launcher.POLL_S))

    async def note_off(self, nodes: Sequence[Node]) -> None:
        await self._tag(nodes, {tags.OFF_SINCE: str(int(time.time()))})

    async def mark(self, nodes: Sequence[Node], holds: str) -> None:
        await self._tag(nodes, tags.holding(holds))

    async def terminate(self, nodes: Sequence[Node]) -> None:
        try:
            listed = await self._machines(nodes)
            doomed = [node for node in nodes if node.id in listed or _may_be_unlisted(node)]
        except SkyError:  # Not being able to look is no reason to leave them running.
            listed, doomed = {}, list(nodes)
        if doomed:
            await in_thread(
                self.provider.terminate, [listed.get(node.id) or _remembered(node) for node in doomed]
            )
        for cluster_id, key, region in {(node.cluster_id, str(node.key), node.region) for node in nodes}:
            await in_thread(self._launcher(cluster_id).release_key, key, region)
            await in_thread(self._launcher(cluster_id).settle, set(map(_launch_of, nodes)))

    def console_url(self, node: Node) -> str:
        return self.provider.console_url(str(node.machine_id), str(node.zone))

    async def link(self, node: Node) -> Link:
        if node.machine_id in self._gone:  # Its address would only time out, or be someone else's.
            raise self._gone[node.machine_id]

        async def recheck() -> SshEndpoint:
            try:
                machine = (await self._machines([node])).get(node.id)
            except Disconnected:
                return link.endpoint  # type: ignore[return-value]
            await self._check_alive(node, machine, booting=False)
            assert machine
            if machine.state != "running":
                raise NodeStopped(f"Node {node.rank} ({machine.id}) has powered off.")
            return await self._endpoint(tags.node_of(self.name, machine))

        link = Link(
            await self._endpoint(node), node.folder, self.site.settings.reconnect_timeout, recheck=recheck
        )
        return link

    async def _tag(self, nodes: Sequence[Node], marks: Mapping[str, str | None]) -> list[Machine]:
        machines = list((await self._machines(nodes)).values())
        await together(in_thread(self.provider.tag, machine, marks) for machine in machines)
        return machines

    async def _advance(self, progress: "_BootProgress", machine: Machine) -> None:
        try:
            progress.node = await self._greet(tags.node_of(self.name, machine), machine)
            progress.obstacle = None
        except (Disconnected, LoginRefused, WrongHostKey) as error:
            if str(error) != progress.obstacle:
                # A closed port is what a healthy boot looks like, until the time is up.
                why = "sshd does not answer yet" if isinstance(error, Unreachable) else error
                log.info("Node %d is not ready: %s", progress.node.rank, why)
            progress.obstacle = str(error)
            if isinstance(error, InputError):
                progress.refused_since = progress.refused_since or time.time()
                if time.time() - progress.refused_since > LOGIN_LIMIT_S:
                    hint = "The image must take keys from the cloud, and OS Login must not be enforced."
                    raise InputError(f"{error} {hint}") from None

    async def _greet(self, node: Node, machine: Machine) -> Node:
        if machine.state != "running" or not node.host:
            raise Disconnected(f"it is {machine.state}")
        key = await self._key(node)
        first_keys = (
            [] if node.ready else await in_thread(self.provider.first_host_keys, machine, first_boot(key))
        )
        if not (node.ready or first_keys):
            raise Disconnected("it has not published its host key")
        marks = await first_contact.greet(node, await self._endpoint(node), key, first_keys)
        if marks:
            await in_thread(self.provider.tag, machine, marks)
        return tags.node_of(self.name, replace(machine, tags={**machine.tags, **marks}))

    async def _check_alive(self, node: Node, machine: Machine | None, booting: bool = True) -> None:
        # A disk that outlived its machine can be started again, but only if it ever held a job.
        if machine and not ("sky-lost" in machine.tags and not (booting and node.ready)):
            return
        reason = machine.tags["sky-lost"] if machine else await self._why_gone(node)
        if reason or not _may_be_unlisted(node):
            where = f"Node {node.rank} ({node.machine_id} in {node.zone})"
            raise self._gone.setdefault(
                str(node.machine_id), NodeLost(f"{where} is gone: {reason or 'it was deleted'}.")
            )

    async def _endpoint(self, node: Node) -> SshEndpoint:
        key = await self._key(node)
        return SshEndpoint(
            node.host,
            user=LOGIN,
            host_keys=(lasting_host_key(key).public,),
            private_key=key.private,
            jump=await in_thread(self.site.ssh_endpoint, node.jump_conn_id) if node.jump_conn_id else None,
            proxy_command=node.proxy_command,
            timeout_s=5,
            origin=f"the network settings of {node.machine_id}",
        )

    async def _key(self, node: Node) -> Key:
        name = key_variable(str(node.key))
        if name not in self._keys:
            text = await in_thread(self.site.load, name)
            if not text:
                if not await self._machines([node]):
                    raise NodeLost(f"Node {node.rank} ({node.machine_id}) has been removed.")
                raise InputError(
                    f"The Variable {name}, the only key to cluster {node.cluster_id}, is gone. "
                    "Tear it down with force=True."
                )
            self._keys[name] = Key.read(text)
        return self._keys[name]

    async def _machines(self, nodes: Sequence[Node]) -> dict[str, Machine]:
        """Those that are listed, by node id."""
        searches = {(node.cluster_id, node.region) for node in nodes}
        found = await together(
            in_thread(self.provider.machines, {**self._deployment, tags.CLUSTER: cluster_id}, region)
            for cluster_id, region in searches
        )
        by_id = {tags.node_of(self.name, machine).id: machine for machines in found for machine in machines}
        return {node.id: by_id[node.id] for node in nodes if node.id in by_id}

    async def _why_gone(self, node: Node) -> str | None:
        return await in_thread(self.provider.why_gone, str(node.machine_id), str(node.zone))

    def _nodes(self, machines: Sequence[Machine]) -> list[Node]:
        return [tags.node_of(self.name, machine) for machine in machines]

    def _launcher(self, cluster_id: str) -> Launcher:
        return Launcher(self.name, self.provider, cluster_id)


@dataclass
class _BootProgress:
    node: Node
    obstacle: str | None = "it is not listed yet"
    refused_since: float | None = None


def _may_be_unlisted(node: Node) -> bool:
    return not node.ready and time.time() < node.created + 2 * launcher.LISTING_LAG_S


def _launch_of(node: Node) -> str:
    return node.id.rpartition("-")[0]


def _remembered(node: Node) -> Machine:
    marks = {tags.CLUSTER: node.cluster_id, tags.LAUNCH: _launch_of(node)}
    return Machine(
        str(node.machine_id), str(node.region), str(node.zone), node.rank, "pending", marks, node.created
    )
