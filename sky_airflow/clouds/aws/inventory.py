"""Instances and kept disks, and the machines that they amount to.

A spot instance terminates where another would stop, and its root volume is *kept*. That disk then stands
for the machine until a *carrier*, a new on-demand instance, has it attached.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

from sky_airflow.clouds.aws import api
from sky_airflow.clouds.aws.api import Filters, Json, Region
from sky_airflow.clouds.provider import Machine

DEPLOYMENT = "sky-deployment"
#: Why a kept disk's instance ended, if it was not powered off.
LOST = "sky-lost"

#: Tags that start so are this package's own, and no Machine shows them.
PRIVATE = "sky-ec2-"
#: On a kept disk from the start: its launch's token, and what it takes to launch a carrier.
TOKEN = "sky-ec2-token"
RECIPE = "sky-ec2-recipe"
PROFILE = "sky-ec2-profile"
#: On a kept disk once it has been seen attached. One launch cannot tag its disks differently.
INSTANCE = "sky-ec2-instance"
INDEX = "sky-ec2-index"
#: On a kept disk, as EC2 forgets a terminated instance within the hour.
ENDED = "sky-ec2-ended"
#: On a carrier and on the blank disk that it is born with: the id of the kept disk.
CARRIES = "sky-ec2-carries"

_POWERED_OFF = ("Client.UserInitiatedShutdown", "Client.InstanceInitiatedShutdown")


@dataclass
class Resource:
    raw: Json

    @cached_property
    def tags(self) -> dict[str, str]:
        return {tag["Key"]: tag["Value"] for tag in self.raw.get("Tags", [])}

    @property
    def shown_tags(self) -> dict[str, str]:
        return {k: v for k, v in self.tags.items() if k.startswith("sky-") and not k.startswith(PRIVATE)}


class Instance(Resource):
    @property
    def id(self) -> str:
        return self.raw["InstanceId"]

    @property
    def state(self) -> Any:
        return self.raw["State"]["Name"]

    @property
    def alive(self) -> bool:
        return self.state not in ("shutting-down", "terminated")

    @property
    def spot(self) -> bool:
        return self.raw.get("InstanceLifecycle") == "spot"

    @property
    def index(self) -> int:
        return int(self.tags[INDEX]) if INDEX in self.tags else self.raw["AmiLaunchIndex"]

    @property
    def root(self) -> str | None:
        """None for the first seconds, and after termination."""
        disks = {disk["DeviceName"]: disk["Ebs"] for disk in self.raw.get("BlockDeviceMappings", [])}
        return disks.get(self.raw.get("RootDeviceName"), {}).get("VolumeId")

    @property
    def reason(self) -> str | None:
        return self.raw.get("StateReason", {}).get("Message")

    @property
    def ended(self) -> float | None:
        when = re.search(r"\((\d{4}-\d\d-\d\d \d\d:\d\d:\d\d) ", self.raw.get("StateTransitionReason", ""))
        return datetime.fromisoformat(when[1]).replace(tzinfo=UTC).timestamp() if when else None

    def facts(self) -> dict[str, str]:
        """What its kept disk has to remember."""
        facts = {INSTANCE: self.id, INDEX: str(self.index)}
        if not self.alive and self.ended:
            facts[ENDED] = str(self.ended)
        if not self.alive and self.reason and self.raw["StateReason"]["Code"] not in _POWERED_OFF:
            facts[LOST] = self.reason[:255]
        return facts

    def machine(self, region: str) -> Machine:
        return Machine(
            id=self.id,
            region=region,
            zone=self.raw["Placement"]["AvailabilityZone"],
            index=self.index,
            state=self.state,
            tags=self.shown_tags,
            started=self.raw["LaunchTime"].timestamp(),
            stopped=self.ended if self.state in ("stopping", "stopped") else None,
            public_ip=self.raw.get("PublicIpAddress"),
            private_ip=self.raw.get("PrivateIpAddress"),
        )


class Disk(Resource):
    @property
    def id(self) -> str:
        return self.raw["VolumeId"]

    @property
    def attachment(self) -> Json:
        return next((each for each in self.raw.get("Attachments", []) if each["State"] != "detached"), {})

    @property
    def holder(self) -> str | None:
        return self.attachment.get("InstanceId")

    @property
    def owner(self) -> str | None:
        """The instance that it belongs to. Someone may have attached it to another, to read it."""
        return self.tags.get(INSTANCE, self.holder)

    def note(self, region: Region, facts: Mapping[str, str]) -> None:
        """Writes only what is new, so as not to undo another worker's change."""
        with api.ignoring("InvalidVolume.NotFound"):
            region.tag([self.id], dict(facts.items() - self.tags.items()))
        self.tags.update(facts)

    def machine(self, region: str) -> Machine:
        return Machine(
            id=self.id,
            region=region,
            zone=self.raw["AvailabilityZone"],
            index=int(self.tags.get(INDEX, 0)),
            state="stopping" if self.holder and self.holder == self.owner else "stopped",
            tags=self.shown_tags,
            started=self.raw["CreateTime"].timestamp(),
            stopped=float(self.tags[ENDED]) if ENDED in self.tags else None,
        )


def instances(region: Region, filters: Filters) -> list[Instance]:
    """Terminated ones too."""
    found = region.find("describe_instances", "Reservations[].Instances[]", filters, MaxResults=1000)
    return list(map(Instance, found))


def new_instances(region: Region, filters: Filters, count: int, wait_s: float) -> list[Instance]:
    """Waits for `count` of them to be listed."""
    for _ in api.polls(wait_s):
        if len(found := instances(region, filters)) >= count:
            break
    return found


def volumes(region: Region, filters: Filters) -> list[Disk]:
    found = region.find("describe_volumes", "Volumes[]", filters, MaxResults=500)
    return [Disk(volume) for volume in found if volume["State"] not in ("deleting", "deleted")]


def kept_disks(region: Region, filters: Filters) -> list[Disk]:
    # An image's further disks get the same tags as its root, but go with their instance.
    found = volumes(region, {"tag-key": TOKEN, **filters})
    return [disk for disk in found if not disk.attachment.get("DeleteOnTermination")]


def machines(region: Region, listed: list[Instance], disks: list[Disk]) -> list[Machine]:
    """Each machine once. On the way, disks are told what only their instances know."""
    by_id = {instance.id: instance for instance in listed}
    kept = {disk.id for disk in disks}
    found = [
        instance.machine(region.name)
        for instance in listed
        if instance.alive and (instance.tags.get(CARRIES) not in kept or instance.root in kept)
    ]
    shown = {machine.id for machine in found}
    owners = {disk.owner for disk in disks}
    stillborn = [each for each in listed if each.spot and not each.alive and each.id not in owners]
    for disk in disks:
        if owner := by_id.get(disk.owner or ""):
            disk.note(region, owner.facts())
            orphaned = owner.id not in shown
        elif disk.owner:
            orphaned = disk.holder != disk.owner  # If it is attached, its instance is listed late.
        else:
            orphaned = _never_ran(disk, listed, stillborn)
        if orphaned:
            found.append(disk.machine(region.name))
    return found


def _never_ran(disk: Disk, listed: list[Instance], stillborn: list[Instance]) -> bool:
    """A disk that was never seen attached is either about to be, or left by a launch that came to nothing."""
    launched = [each for each in listed if each.raw.get("ClientToken") == disk.tags[TOKEN]]
    dead = next((each for each in stillborn if each in launched), None)
    disk.tags[LOST] = "It ended before it was seen running."
    if dead and disk.raw["State"] == "available":
        stillborn.remove(dead)
        disk.tags.update(dead.facts())
        return True
    is_awaited = any(each.alive and each.root in (None, disk.id) for each in launched)
    return not is_awaited and api.grace_left(disk.raw["CreateTime"].timestamp()) <= 0
