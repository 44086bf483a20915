import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sky_airflow.operators import assets
from sky_airflow.operators.on_cluster import DEFAULT_RECOVERIES, OnCluster, code_of, recovering
from sky_airflow.operators.outputs import argument, later_jobs, outputs_of
from sky_airflow.operators.wiring import companions, may_have
from sky_airflow.spec import units
from sky_airflow.spec.scripts import Command, split_secrets, variables

if TYPE_CHECKING:
    from sky_airflow.lifecycle.attempt import Attempt
    from sky_airflow.lifecycle.history import EarlierJob, History
    from sky_airflow.lifecycle.workdir import Code
    from sky_airflow.operators.turn import TaskAttempt
    from sky_airflow.spec.cluster import Cluster


class RunOperator(OnCluster):
    """Runs a job once, detached from Airflow, and follows it to its end.

    Returns `job_id`, `exit_code`, `duration_s` and `result`: the JSON that rank 0 wrote to `$SKY_RESULT`.

    :param command: A bash script, a function `(node_rank, ip_list)` that returns one or None, or a
        function `(ip_list)` that returns `{ip: script}`.
    :param envs: Environment variables.
    :param secrets: More of them, each naming the Airflow Variable that holds its value.
    :param accelerators: The GPUs to reserve on each node: `"L4:2"`, or a count. By default those
        that the cluster was asked for, and none for a service.
    :param workdir: A working folder to send first, as for SetupOperator.
    :param detach: Return once the job has started. Teardown waits for it, unless it has `ports`.
    :param ports: With `detach`, makes the job a service: the task returns once they answer.
    :param max_recoveries: How often to replace lost machines and start again. It spends no retries.
    """

    template_fields = ("command", "envs", "secrets", "accelerators", "workdir", "detach", "ports")
    template_fields_renderers = {"command": "bash", "envs": "json"}  # noqa: RUF012
    kind = "run"
    ui_color = "#d2f4dc"
    runs_jobs = is_job = True

    def __init__(
        self,
        *,
        command: Command,
        envs: Mapping[str, Any] | None = None,
        secrets: Mapping[str, str] | None = None,
        accelerators: str | float | Mapping[str, float] | None = None,
        workdir: str | os.PathLike[str] | Mapping[str, str] | None = None,
        detach: bool | str = False,
        ports: int | str | Sequence[int | str] | None = None,
        max_recoveries: int = DEFAULT_RECOVERIES,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.command = command
        self.envs = envs
        self.secrets, self.inline_secrets = split_secrets(secrets)
        self.max_recoveries = max_recoveries
        self.accelerators = accelerators
        self.workdir = workdir
        self.detach = detach
        self.ports = ports

    async def perform(self, attempt: "TaskAttempt", context: Any) -> dict[str, Any]:
        from sky_airflow.lifecycle.run import Run, run

        detach = units.flag(self.detach, "detach")
        ports = units.each_port(units.port_ranges(self.ports, "ports")) if self.ports else []
        wish = Run(
            self.command,
            variables(self.envs, "envs"),
            attempt.site.secrets(self.secrets, self.inline_secrets),
            self.accelerators,
            code_of(self, self.workdir),
            detach,
            ports,
            outputs_of(self, attempt.owner, context),
            later_jobs(self, context),
        )

        async def act(part: "Attempt", cluster: "Cluster", history: "History") -> dict[str, Any]:
            code = history.code_for(wish.code) or self._code_of_setup_beside(attempt, context)
            return await run(part, cluster, replace(wish, code=code))

        outcome = await self.on_cluster(attempt, context, act, recovering(self.max_recoveries))
        assets.emit(self, context, attempt.report.pop("uploaded"), outcome["result"])
        return outcome

    def _code_of_setup_beside(self, attempt: "TaskAttempt", context: Any) -> "Code | None":
        """With no `setup >> job`, the job may start first, on whatever an earlier run has left."""
        task: Any = self.dag.get_task(self.task_id)
        ordered = task.get_flat_relative_ids(upstream=True) | task.get_flat_relative_ids(upstream=False)
        senders = [other for other in companions(task) if may_have(other, "workdir")]
        if len(senders) != 1 or senders[0].task_id in ordered or senders[0].operator_class.is_job:
            return None
        (setup,) = senders
        code = code_of(setup, argument(setup, "workdir", context))
        if not code or isinstance(code.origin, Path):
            return code
        inline = getattr(setup, "inline_secrets", {})
        return replace(code, secrets=attempt.site.secrets(argument(setup, "secrets", context), inline))

    @classmethod
    def recall(cls, task: Any, record: dict[str, Any], context: Any) -> "EarlierJob":
        from sky_airflow.lifecycle.history import EarlierJob

        return EarlierJob(task.task_id, record["job_id"], record["ranks"])
