"""A cloud whose machines are folders. All above the provider's calls is the real code."""

import itertools
import shutil
import time
from dataclasses import dataclass, field, replace

from sky_airflow.clouds.provider import Machine, Provider
from sky_airflow.clouds.vm import tags
from sky_airflow.clouds.vm.cloud import VirtualMachines
from sky_airflow.spec.errors import Disconnected, Unreachable
from sky_airflow.transport import agent
from sky_airflow.transport.link import Link
from sky_airflow.transport.local import LocalEndpoint

CLOUD, REGION, ZONE = "gcp", "us-central1", "us-central1-a"


class Hall:
    """The machines, and what befalls them. `on_halt` gets the home of each that stops running."""

    def __init__(self, folder, disks_stay, on_halt):
        self.folder, self.disks_stay, self.on_halt = folder, disks_stay, on_halt
        self.machines, self.homes, self.reasons = {}, {}, {}
        self._numbers = itertools.count()

    def running(self):
        return [machine for machine in self.machines.values() if machine.state == "running"]

    def endpoint(self, machine_id):
        return _Endpoint(self.homes[machine_id], self, machine_id)

    def add(self, launch, index):
        name, marks = f"node-{next(self._numbers)}", {**launch.tags, **launch.notes}
        self.homes[name] = self.folder / marks[tags.CLUSTER] / name
        self.homes[name].mkdir(parents=True)
        addresses = dict.fromkeys(("public_ip", "private_ip"), f"127.0.1.{len(self.homes)}")
        self.machines[name] = Machine(name, REGION, ZONE, index, "running", marks, time.time(), **addresses)
        return self.machines[name]

    def change(self, machine_id, marks=(), **changes):
        if machine := self.machines.get(machine_id):
            marks = {
                key: value for key, value in {**machine.tags, **dict(marks)}.items() if value is not None
            }
            self.machines[machine_id] = replace(machine, tags=marks, **changes)

    def power_off(self, machine_id):
        if machine_id in self.machines and self.machines[machine_id].state == "running":
            self.change(machine_id, state="stopped", stopped=time.time())
            self.on_halt(self.homes[machine_id])
            agent.disconnect(self.endpoint(machine_id))

    def delete(self, machine_id):
        self.power_off(machine_id)
        if self.machines.pop(machine_id, None):
            shutil.rmtree(self.homes[machine_id])

    def preempt(self, machine_id):
        self.reasons[machine_id] = "it was preempted"
        if self.disks_stay:
            self.power_off(machine_id)
            self.change(machine_id, {"sky-lost": self.reasons[machine_id]})
        else:
            self.delete(machine_id)


@dataclass(frozen=True)
class _Endpoint(LocalEndpoint):
    hall: Hall = field(compare=False)
    machine_id: str

    def start(self, command):
        if self.machine_id not in [machine.id for machine in self.hall.running()]:
            raise Unreachable(f"{self.machine_id} does not answer.")
        return super().start(command)


class _Provider(Provider):
    def __init__(self, site, hall):
        super().__init__(site)
        self.hall = hall

    def machines(self, tags, region):
        return [
            machine for machine in list(self.hall.machines.values()) if tags.items() <= machine.tags.items()
        ]

    def zones(self, offer):
        return [ZONE]

    def prepare(self, launch):
        return {}

    def create(self, launch, prepared, boot):
        known = self.machines({tags.LAUNCH: launch.tags[tags.LAUNCH]}, REGION)
        return known or [self.hall.add(launch, index) for index in range(launch.count)]

    def first_host_keys(self, machine, boot):
        return [boot.host_public_key]

    def why_gone(self, machine_id, zone):
        return self.hall.reasons.get(machine_id)

    def tag(self, machine, changes):
        self.hall.change(machine.id, changes)

    def start(self, machines):
        for machine in machines:
            self.hall.change(
                machine.id, {"sky-lost": None}, state="running", started=time.time(), stopped=None
            )

    def stop(self, machines):
        for machine in machines:
            self.hall.power_off(machine.id)

    def terminate(self, machines):
        for machine in machines:
            self.hall.delete(machine.id)

    def console_url(self, machine_id, zone):
        return ""


class FolderMachines(VirtualMachines):
    def __init__(self, site, hall):
        super().__init__(CLOUD, _Provider(site, hall))

    async def _endpoint(self, node):
        return self.provider.hall.endpoint(node.machine_id)

    async def _greet(self, node, machine):
        """The real first contact waits for cloud-init and replaces the host key, as root."""
        machine = self.provider.hall.machines[machine.id]
        if machine.state != "running":
            raise Disconnected(f"it is {machine.state}")
        link = Link(await self._endpoint(node), node.folder, patience_s=0)
        await link.ask("node.create", record={"dedicated": True, "login": False, "spot": None})
        await link.ask("node.update", changes={"ip": node.ip, "devices": []})
        self.provider.tag(machine, {tags.READY: "true"})
        return tags.node_of(self.name, self.provider.hall.machines[machine.id])
