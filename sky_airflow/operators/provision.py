import re
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from airflow.sdk import XComArg

from sky_airflow.operators.links import ConsoleLink, RunLink
from sky_airflow.operators.phase import Phase
from sky_airflow.spec import units
from sky_airflow.spec.errors import InputError
from sky_airflow.spec.resources import Resources

if TYPE_CHECKING:
    from sky_airflow.clouds.site import Site
    from sky_airflow.operators.turn import TaskAttempt
    from sky_airflow.spec.cluster import Request


class ProvisionOperator(Phase):
    """Creates a cluster, or adopts the one that an earlier try created, and returns its description.

    :param hardware: What each node needs and where: one `Resources`, or alternatives in a list.
    :param num_nodes: How many nodes, the head included.
    :param cluster_name: Keeps one cluster across tasks, runs and DAGs. Without it, each run has its own.
    :param retry_until_up: Keep trying, deferred, while the machines cannot be had.
    :param authorized_keys: Public SSH keys whose owners may log in for as long as the cluster exists.
    :param ordered: Try the alternatives in the order given, not cheapest first.
    :param idle_timeout: A cloud cluster with no job, upload or login for this long powers itself off.
    :param max_lifetime: Cloud machines power off at this age, even in the middle of a job.
    :param inputs: Gigabytes to be read, by address, so that the planner can count egress.
    :param outputs: Likewise for what will be written.
    :param estimated_duration: How long the machines will be needed, to weigh price against egress.
    """

    template_fields = (
        "hardware",
        "num_nodes",
        "cluster_name",
        "retry_until_up",
        "authorized_keys",
        "ordered",
        "idle_timeout",
        "max_lifetime",
        "inputs",
        "outputs",
        "estimated_duration",
        "aws_conn_id",
        "gcp_conn_id",
    )
    template_fields_renderers = {"hardware": "json"}  # noqa: RUF012
    operator_extra_links = (RunLink(), ConsoleLink())
    kind = "provision"
    ui_color = "#d6e8ff"

    def __init__(
        self,
        *,
        hardware: Resources | Sequence[Resources] | None = None,
        num_nodes: int | str = 1,
        cluster_name: str | None = None,
        retry_until_up: bool | str = False,
        authorized_keys: str | Sequence[str] = (),
        ordered: bool | str = False,
        idle_timeout: units.Duration | None = timedelta(minutes=30),
        max_lifetime: units.Duration | None = None,
        inputs: Mapping[str, float] | None = None,
        outputs: Mapping[str, float] | None = None,
        estimated_duration: units.Duration = timedelta(hours=1),
        **kwargs: Any,
    ) -> None:
        if isinstance(kwargs.get("resources"), Resources):
            raise TypeError("Pass Resources as hardware=...; Airflow's own operators use the name resources.")
        # The other phases read the cluster's description, whatever default_args say.
        super().__init__(**{**kwargs, "do_xcom_push": True})
        self.hardware = hardware
        self.num_nodes = num_nodes
        self.cluster_name = cluster_name
        self.retry_until_up = retry_until_up
        self.authorized_keys = authorized_keys
        self.ordered = ordered
        self.idle_timeout = idle_timeout
        self.max_lifetime = max_lifetime
        self.inputs = inputs
        self.outputs = outputs
        self.estimated_duration = estimated_duration
        nested = [dict(item.given) for item in _as_list(hardware) if isinstance(item, Resources)]
        XComArg.apply_upstream_relationship(self, nested)

    async def perform(self, attempt: "TaskAttempt", context: Any) -> dict[str, Any]:
        from sky_airflow import clouds
        from sky_airflow.lifecycle.provision import provision
        from sky_airflow.spec.cluster import overview

        request = self.request(attempt.site, attempt.owner)
        attempt.report["cluster_id"] = request.id
        cluster = await provision(attempt, request)
        attempt.report.update(cluster=overview(cluster.nodes), nodes=[node.plain() for node in cluster.nodes])
        self.outside_url = clouds.named(cluster.nodes[0].cloud, attempt.site).console_url(cluster.nodes[0])
        return cluster.plain()

    def request(self, site: "Site", owner: dict[str, Any]) -> "Request":
        from sky_airflow.operators.site import DEFAULT_CONN_IDS
        from sky_airflow.spec.cluster import MAX_NODES, Request, cluster_id

        hardware = [Resources(**item) if isinstance(item, dict) else item for item in _as_list(self.hardware)]
        if not hardware or not all(isinstance(item, Resources) for item in hardware):
            raise InputError(f"hardware must be a Resources or a list of them, not {self.hardware!r}.")
        name = None if self.cluster_name is None else str(self.cluster_name).strip() or None
        return Request(
            id=cluster_id(site.settings.deployment, name, owner),
            name=name,
            hardware=tuple(hardware),
            num_nodes=units.count(self.num_nodes, "num_nodes", MAX_NODES),
            owner=owner,
            authorized_keys=_public_keys(self.authorized_keys),
            ordered=units.flag(self.ordered, "ordered"),
            retry_until_up=units.flag(self.retry_until_up, "retry_until_up"),
            idle_timeout_s=_limit(self.idle_timeout, "idle_timeout"),
            max_lifetime_s=_limit(self.max_lifetime, "max_lifetime"),
            estimated_hours=units.seconds(self.estimated_duration, "estimated_duration") / 3600,
            inputs=_sizes(self.inputs, "inputs"),
            outputs=_sizes(self.outputs, "outputs"),
            conn_ids={**DEFAULT_CONN_IDS, **self.conn_ids},
        )


def _as_list(hardware: Any) -> list[Any]:
    return list(hardware) if isinstance(hardware, list | tuple) else [hardware or Resources()]


def _limit(value: units.Duration | None, name: str) -> float | None:
    seconds = None if value is None else units.seconds(value, name)
    if seconds is not None and seconds < 1:
        raise InputError(f"{name} must be at least a second. Use None for no limit.")
    return seconds


def _sizes(sizes: Any, name: str) -> dict[str, float]:
    if not isinstance(sizes, Mapping | None):
        raise InputError(f"{name} must map addresses to gigabytes, such as {{'s3://data': 150}}.")
    return {str(address): units.gigabytes(size, name) for address, size in (sizes or {}).items()}


def _public_keys(keys: Any) -> tuple[str, ...]:
    texts = [keys] if isinstance(keys, str) else keys or []
    lines = [
        line.strip() for text in texts for line in str(text).splitlines() if line.strip()[:1] not in ("", "#")
    ]
    for number, line in enumerate(lines, start=1):
        # The line is not shown: it may be a private key, given by mistake.
        if not re.fullmatch(r"(ssh|ecdsa|sk)-[\w@.-]+ +AAAA[\w+/]+=*( .*)?", line):
            raise InputError(
                f"Line {number} of authorized_keys is not a public key such as 'ssh-ed25519 AAAA...'."
            )
    return tuple(lines)
