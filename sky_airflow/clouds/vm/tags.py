"""What a machine's tags say. They are the only record that a cluster exists."""

import re
import time
from typing import Any

from sky_airflow.clouds.provider import Launch, Machine
from sky_airflow.spec.cluster import NO_OUTPUTS, PRECIOUS, UNCHECKED, Node, Request, identity
from sky_airflow.spec.errors import InputError
from sky_airflow.spec.offer import Offer

FORMAT = 1
CLUSTER, DEPLOYMENT, KEY, LAUNCH = "sky-cluster", "sky-deployment", "sky-key", "sky-launch"
READY, HOLDS, KEEP, OFF_SINCE = "sky-ready", "sky-holds", "sky-keep", "sky-off-since"
_NOTE_CHARS = 255


def deployment_tag(deployment: str | None) -> dict[str, str]:
    if not deployment:
        raise InputError(
            "Set [sky_airflow] deployment (AIRFLOW__SKY_AIRFLOW__DEPLOYMENT) to a name that no other Airflow "
            "in this cloud account uses. It marks which machines are ours to remove."
        )
    fits = re.fullmatch(r"[a-z0-9_-]{1,63}", deployment)
    return {DEPLOYMENT: deployment if fits else identity(deployment, deployment)}


def new_launch(
    request: Request, offer: Offer, zone: str, ranks: range, token: str, tags: dict[str, str]
) -> Launch:
    route = {"sky-jump": offer.hardware.jump_conn_id, "sky-proxy": offer.hardware.proxy_command}
    if any(len(text or "") > _NOTE_CHARS for text in route.values()):
        raise InputError(f"proxy_command is limited to {_NOTE_CHARS} characters. Put it in a script.")
    notes = {
        **route,
        **{f"sky-{name.replace('_', '-')}": value for name, value in request.owner.items()},
        "sky-name": request.name,
        "sky-created": time.time(),
        "sky-type": offer.instance_type,
        "sky-usd-per-hour": offer.usd_per_hour,
    }
    return Launch(
        token=token,
        name=f"sky-{request.id}-{token[:8]}",
        offer=offer,
        zone=zone,
        count=len(ranks),
        tags={
            **tags,
            **size_tags(offer.cpus, offer.memory_gb, offer.gpu_name, offer.gpu_count, offer.gpu_memory_gb),
            "sky-format": str(FORMAT),
            CLUSTER: request.id,
            HOLDS: NO_OUTPUTS,
            LAUNCH: token[:12],
            "sky-first-rank": str(ranks[0]),
            "sky-nodes": str(request.num_nodes),
            "sky-market": "spot" if offer.hardware.use_spot else "on-demand",
            "sky-address": "private" if offer.hardware.private_ips else "public",
        },
        notes={name: str(value)[:_NOTE_CHARS] for name, value in notes.items() if value not in (None, "")},
        max_lifetime_s=request.max_lifetime_s,
    )


def holding(holds: str) -> dict[str, str | None]:
    return {HOLDS: holds, KEEP: "true" if holds == PRECIOUS else None}


def size_tags(
    cpus: float, memory_gb: float, gpu: str | None, gpus: float, gpu_memory_gb: float
) -> dict[str, str]:
    numbers = {"cpus": cpus, "memory-gb": memory_gb, "gpus": gpus, "gpu-memory-gb": gpu_memory_gb}
    return {
        "sky-gpu": re.sub(r"[^a-z0-9]+", "-", (gpu or "none").lower())[:63],
        **{f"sky-{name}": str(-int(-value // 1)) for name, value in numbers.items()},
    }


def node_of(cloud: str, machine: Machine) -> Node:
    tags: Any = {name.removeprefix("sky-"): value for name, value in machine.tags.items()}
    if int(tags["format"]) > FORMAT:
        raise InputError(
            f"The machine {machine.id} was made by a newer sky-airflow. Upgrade this Airflow's copy."
        )
    rank, off = int(tags["first-rank"]) + machine.index, machine.state in ("stopping", "stopped")
    off_since = float(tags.get("off-since", 0))
    owner = {name: tags.get(name.replace("_", "-")) for name in ("dag_id", "run_id", "task_id", "user")}
    return Node(
        id=f"{tags['launch']}-{rank}",
        rank=rank,
        cluster_id=tags["cluster"],
        cluster_name=tags.get("name"),
        cluster_size=tags["nodes"],
        owner={**owner, "map_index": int(tags.get("map-index", -1))},
        state="stopped"
        if off
        else "running"
        if machine.state == "running" and "ready" in tags
        else "pending",
        ready="ready" in tags,
        created=tags.get("created", machine.started),
        # A note from before its last start is out of date.
        stopped_at=(machine.stopped or (off_since if off_since >= int(machine.started) else None))
        if off
        else None,
        keep="keep" in tags,
        holds=PRECIOUS if "keep" in tags else tags.get("holds", UNCHECKED),
        lost=tags.get("lost"),
        cloud=cloud,
        region=machine.region,
        zone=machine.zone,
        host=(machine.private_ip if tags["address"] == "private" else machine.public_ip) or "",
        ip=machine.private_ip or "",
        folder=tags["cluster"],
        machine_id=machine.id,
        key=tags["key"],
        jump_conn_id=tags.get("jump"),
        proxy_command=tags.get("proxy"),
        instance_type=tags.get("type"),
        spot=tags["market"] == "spot",
        usd_per_hour=tags.get("usd-per-hour"),
        cpus=tags["cpus"],
        memory_gb=tags["memory-gb"],
        gpu_name=None if tags["gpu"] == "none" else tags["gpu"].upper(),
        gpu_count=tags["gpus"],
        gpu_memory_gb=tags["gpu-memory-gb"],
    )
