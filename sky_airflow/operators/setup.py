import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from airflow.sdk._shared.secrets_masker import redact

from sky_airflow.operators.on_cluster import DEFAULT_RECOVERIES, OnCluster, code_of, recovering
from sky_airflow.operators.outputs import argument
from sky_airflow.spec.errors import InputError
from sky_airflow.spec.scripts import Command, split_secrets, variables

if TYPE_CHECKING:
    from sky_airflow.lifecycle.attempt import Attempt
    from sky_airflow.lifecycle.history import History, Preparation
    from sky_airflow.lifecycle.workdir import Code
    from sky_airflow.operators.turn import TaskAttempt
    from sky_airflow.spec.cluster import Cluster

_RECORDED = ("workdir", "command", "post_setup", "envs", "secrets")


class SetupOperator(OnCluster):
    """Sends the working folder to every node and runs a setup script there.

    A node skips the script if it already succeeded there with the same envs and folder contents.

    :param workdir: A folder, relative to the DAG file, or `{"url": ..., "ref": ...}` for git.
    :param command: A bash script, a function `(node_rank, ip_list)` that returns one or None, or a
        function `(ip_list)` that returns `{ip: script}`.
    :param post_setup: Runs once `command` has succeeded on every node. It takes the same forms.
    :param envs: Environment variables for both scripts.
    :param secrets: More of them, each naming the Airflow Variable that holds its value.
    :param max_recoveries: How often to replace lost machines and start again. It spends no retries.
    """

    template_fields = _RECORDED
    template_fields_renderers = {"command": "bash", "post_setup": "bash", "envs": "json"}  # noqa: RUF012
    kind = "setup"
    ui_color = "#e6dcff"
    runs_jobs = True

    def __init__(
        self,
        *,
        workdir: str | os.PathLike[str] | Mapping[str, str] | None = None,
        command: Command | None = None,
        post_setup: Command | None = None,
        envs: Mapping[str, Any] | None = None,
        secrets: Mapping[str, str] | None = None,
        max_recoveries: int = DEFAULT_RECOVERIES,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.workdir = workdir
        self.command = command
        self.post_setup = post_setup
        self.envs = envs
        self.secrets, self.inline_secrets = split_secrets(secrets)
        self.max_recoveries = max_recoveries

    async def perform(self, attempt: "TaskAttempt", context: Any) -> dict[str, Any]:
        arguments = {name: getattr(self, name) for name in _RECORDED}

        async def act(part: "Attempt", cluster: "Cluster", history: "History") -> dict[str, Any]:
            code = history.code_for(code_of(self, self.workdir))
            outcome = await _set_up(self, arguments, code, part, cluster)
            kept = {name: value for name, value in arguments.items() if _can_be_recorded(value)}
            return {**outcome, "record": {**outcome["record"], "arguments": kept}}

        return await self.on_cluster(attempt, context, act, recovering(self.max_recoveries))

    @classmethod
    def recall(cls, task: Any, record: dict[str, Any], context: Any) -> "Preparation":
        from sky_airflow.lifecycle.history import Preparation
        from sky_airflow.lifecycle.workdir import Code

        async def redo(attempt: "Attempt", cluster: "Cluster") -> None:
            # What could not be recorded is read from the DAG again.
            unrecorded = {
                name: argument(task, name, context) for name in _RECORDED if name not in record["arguments"]
            }
            if lost := [name for name, value in unrecorded.items() if value is None]:
                raise InputError(
                    f"{lost[0]} of {task.task_id} cannot be known here. Clear that task and all downstream."
                )
            arguments, version = {**record["arguments"], **unrecorded}, record.get("version")
            code = Code.of(version) if version else code_of(task, arguments["workdir"])
            await _set_up(task, arguments, code, attempt, cluster)

        return Preparation(task.task_id, record["work"], record["owner"], redo, is_setup=True)


async def _set_up(
    task: Any, arguments: dict[str, Any], code: "Code | None", attempt: Any, cluster: "Cluster"
) -> dict[str, Any]:
    from sky_airflow.lifecycle.setup import Setup, set_up

    wish = Setup(
        code,
        arguments["command"],
        arguments["post_setup"],
        variables(arguments["envs"], "envs"),
        attempt.site.secrets(arguments["secrets"], getattr(task, "inline_secrets", {})),
    )
    return await set_up(attempt, cluster, wish)


def _can_be_recorded(value: Any) -> bool:
    """Plain data in which Airflow knows of no secret, such as a connection's password."""
    texts = value.values() if isinstance(value, dict) else [value]
    return all(
        text is None or (type(text) in (str, int, float, bool) and redact(text) == text) for text in texts
    )
