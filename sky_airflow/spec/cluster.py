"""Clusters as they are asked for and as they exist. All of it is free of secrets, for XCom."""

import hashlib
import json
import re
import time
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, PlainSerializer

from sky_airflow.spec import gpus
from sky_airflow.spec.resources import Resources

MAX_NODES = 256

#: No job with an output has run on the machine.
NO_OUTPUTS = "no-outputs"
#: Only the machine itself can tell. Release 0.1 left no mark, so its machines are these.
UNCHECKED = "unchecked"
#: It was asked before it was stopped, and has nothing that may not expire.
EXPIRING = "expiring"
#: It has what a successful job made and no save has taken.
PRECIOUS = "precious"


class Record(BaseModel):
    """Stored data. Keys that a later release adds are ignored."""

    model_config = ConfigDict(frozen=True, defer_build=True, arbitrary_types_allowed=True)

    def plain(self) -> dict[str, Any]:
        return self.model_dump(mode="json")


StoredResources = Annotated[
    Any,
    BeforeValidator(lambda value: Resources(**value) if isinstance(value, dict) else value),
    PlainSerializer(Resources.serialize),
]


class Request(Record):
    """A cluster's identity and what it should be made of."""

    id: str
    name: str | None = None
    #: Whether several runs may use it even though it has no name.
    reused: bool = False
    hardware: tuple[StoredResources, ...]
    num_nodes: int = 1
    #: Who asked: dag_id, run_id, task_id and map_index.
    owner: dict[str, Any] = {}
    authorized_keys: tuple[str, ...] = ()
    ordered: bool = False
    retry_until_up: bool = False
    idle_timeout_s: float | None = 1800
    max_lifetime_s: float | None = None
    estimated_hours: float = 1
    #: Gigabytes by address, for the planner.
    inputs: dict[str, float] = {}
    outputs: dict[str, float] = {}
    #: Airflow connection ids, by cloud.
    conn_ids: dict[str, str | None] = {}


class Node(Record):
    id: str
    rank: int
    cluster_id: str
    cluster_name: str | None = None
    cluster_size: int
    owner: dict[str, Any] = {}
    state: Literal["pending", "running", "stopped"] = "running"
    #: Whether it has ever been fit for jobs.
    ready: bool = True
    created: float
    stopped_at: float | None = None
    #: It holds the only copy of an output, so it never expires.
    keep: bool = False
    #: What is known of its disk while it is off: one of the marks above, or one that recovery goes by.
    holds: str = UNCHECKED
    #: Why the cloud took the machine, if only its disk is left.
    lost: str | None = None
    cloud: str
    #: For `ssh`, the pool.
    region: str | None = None
    zone: str | None = None
    #: Where we reach it: a host name for `local`, a connection id for `ssh`, else an address.
    host: str
    #: Where the other nodes reach it.
    ip: str
    #: The name of the cluster's folder on it.
    folder: str
    #: The working folder there that a task uses. Empty for the main one.
    workspace: str = ""
    cpus: float
    memory_gb: float
    gpu_name: str | None = None
    gpu_count: int = 0
    gpu_memory_gb: float = 0
    # The rest is for cloud machines.
    machine_id: str | None = None
    #: The fingerprint of the cluster's SSH key.
    key: str | None = None
    jump_conn_id: str | None = None
    proxy_command: str | None = None
    instance_type: str | None = None
    spot: bool = False
    usd_per_hour: float | None = None

    @property
    def summary(self) -> str:
        what = " ".join(filter(None, (self.machine_id, self.instance_type, "spot" * self.spot))) or self.host
        return f"{what} on {self.infra}, {self.cpus:g} CPUs, {self.memory_gb:.0f} GB, {self.gpus_text}"

    @property
    def hours(self) -> float:
        """From its creation until it stopped, or until now. Earlier stops are not subtracted."""
        return max(0, (self.stopped_at or time.time()) - self.created) / 3600

    @property
    def infra(self) -> str:
        return "/".join(filter(None, (self.cloud, self.region, self.zone)))

    @property
    def gpus_text(self) -> str:
        return gpus.describe({self.gpu_name: self.gpu_count} if self.gpu_name else None)

    def has_gpus(self, name: str, count: float) -> bool:
        return self.gpu_count >= count and gpus.matches(name, self.gpu_name or "", self.gpu_memory_gb)


class Cluster(Record):
    format: int = 1
    request: Request
    nodes: tuple[Node, ...]
    #: The GPUs on each node that a job gets unless it asks otherwise.
    gpus_per_job: float = 0
    #: The cloud in which the machines have an identity of their own, if they do.
    identity: str | None = None

    @property
    def id(self) -> str:
        return self.request.id

    @property
    def name(self) -> str:
        return self.request.name or self.id

    @property
    def ips(self) -> list[str]:
        return [node.ip for node in self.nodes]

    @property
    def is_shared(self) -> bool:
        return bool(self.request.name) or self.request.reused

    @property
    def nodes_mark(self) -> str:
        """New whenever a machine is."""
        return fingerprint([node.id for node in self.nodes])[:4]

    def in_workspace(self, name: str) -> "Cluster":
        return self.with_nodes(node.model_copy(update={"workspace": name}) for node in self.nodes)

    def with_nodes(self, nodes: Iterable[Node]) -> "Cluster":
        return self.model_copy(update={"nodes": tuple(nodes)})


def identity(label: str, *parts: object) -> str:
    """A name that clouds and file systems accept: a readable label, and a hash of all the parts."""
    readable = re.sub(r"[^a-z0-9]+", "-", label.lower())[:24].strip("-")
    return f"{readable or 'sky'}-{fingerprint(*parts)[:12]}"


def cluster_id(deployment: str | None, name: str | None, owner: dict[str, Any]) -> str:
    if name:
        return identity(name, deployment or "", name)
    parts = [owner[key] for key in ("dag_id", "run_id", "task_id", "map_index")]
    return identity(owner["dag_id"], deployment or "", *parts)


def name_key(cluster_name: str) -> str:
    """The stored value that tells tasks of other DAGs where to look for a named cluster."""
    return f"sky_airflow_cluster_{cluster_name.strip()}"


def notice_key(cluster_id: str) -> str:
    """The stored value that says what a kept cluster holds, which its machines cannot while they are off."""
    return f"sky_airflow_kept_{cluster_id}"


def cost_usd(nodes: Iterable[Node]) -> float | None:
    """An estimate for the machines alone, or None if a price is unknown."""
    costs = [None if node.usd_per_hour is None else node.hours * node.usd_per_hour for node in nodes]
    return None if None in costs else round(sum(filter(None, costs)), 4)


def overview(nodes: Sequence[Node]) -> dict[str, Any]:
    """A cluster in one row."""
    head, states = nodes[0], {node.state for node in nodes}
    kind = " ".join(filter(None, (head.instance_type or f"{head.cpus:g} CPUs", "spot" * head.spot)))
    return {
        "id": head.cluster_id,
        "name": head.cluster_name or head.cluster_id,
        "state": next(state for state in ("pending", "running", "stopped") if state in states),
        "keep": any(node.keep for node in nodes),
        "infra": head.infra,
        "num_nodes": len(nodes),
        "hardware": f"{len(nodes)} x {kind}" + f", {head.gpus_text}" * bool(head.gpu_count),
        "created": min(node.created for node in nodes),
        "usd_per_hour": None if head.usd_per_hour is None else sum(node.usd_per_hour or 0 for node in nodes),
        "cost_usd": cost_usd(nodes),
        **{key: head.owner.get(key) for key in ("dag_id", "run_id", "task_id", "map_index")},
    }


def fingerprint(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()
