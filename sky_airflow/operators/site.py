"""Airflow's settings, connections and Variables, as the lifecycle needs them."""

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from airflow.sdk import Connection, Variable, conf
from airflow.sdk.exceptions import AirflowException, AirflowNotFoundException, AirflowRuntimeError, ErrorType
from airflow.sdk.execution_time.comms import GetConnection, GetVariable
from airflow.sdk.log import mask_secret

from sky_airflow.clouds.sdk_site import GOOGLE_DEFAULTS, default_gcp_login, find_gcp_login, needs_extra
from sky_airflow.clouds.settings import parse_settings
from sky_airflow.clouds.site import AwsClients, GcpLogin, GcsLogin, S3Login, Settings, Site
from sky_airflow.spec import scripts, units
from sky_airflow.spec.errors import Disconnected, InputError, Undefined

if TYPE_CHECKING:
    from sky_airflow.transport.ssh import SshEndpoint

DEFAULT_CONN_IDS: dict[str, str | None] = {"aws": "aws_default", "gcp": "google_cloud_default"}
_CONN_TYPES = {"aws": "aws", "gcp": "google_cloud_platform"}
_MOST_JUMPS = 4


class AirflowSite(Site):
    def __init__(self, conn_ids: Mapping[str, str | None] | None = None) -> None:
        super().__init__(read_settings())
        self.conn_ids = {**DEFAULT_CONN_IDS, **(conn_ids or {})}

    def has_credentials(self, cloud: str) -> bool:
        conn_id = self.conn_ids[cloud]
        return bool(conn_id and self.connection(conn_id))

    def has_machines(self, cloud: str) -> bool:
        if not self.has_credentials(cloud):
            return False
        extra = self.connection(str(self.conn_ids[cloud])).extra_dejson
        return not units.flag(extra.get("buckets_only", False), "buckets_only")

    def command_options(self, cloud: str) -> list[str]:
        conn_id = self.conn_ids.get(cloud)
        return [] if conn_id == DEFAULT_CONN_IDS.get(cloud) else [f"--{cloud}-conn-id", conn_id or ""]

    def aws(self) -> AwsClients:
        with needs_extra("aws"):
            from airflow.providers.amazon.aws.hooks.base_aws import AwsBaseHook

        conn_id = self._checked_conn_id("aws")

        def client(service: str, region: str, config: Any) -> Any:
            hook = AwsBaseHook(aws_conn_id=conn_id, client_type=service, region_name=region)
            # The connection's own botocore settings, such as a proxy, win over ours.
            return hook.get_client_type(region, config.merge(hook.config))

        return client

    def gcp(self) -> GcpLogin:
        conn_id = self._checked_conn_id("gcp")
        login = _gcp_login(conn_id) if conn_id else default_gcp_login()
        if not login:
            raise InputError(
                f"The connection {conn_id!r} gives no Google credentials. Give it a key, "
                "or run `gcloud auth application-default login`."
            )
        return login

    def s3_login(self, conn_id: str | None) -> S3Login:
        with needs_extra("aws"):
            from airflow.providers.amazon.aws.hooks.base_aws import AwsBaseHook, SessionFactory

        conn_id = self._bucket_conn_id("aws", conn_id)
        hook = AwsBaseHook(aws_conn_id=conn_id, client_type="s3")
        conn = hook.conn_config
        # A session policy of ours would replace the connection's own, or add to it.
        narrowable = conn.assume_role_method == "assume_role" and not (
            {"Policy", "PolicyArns"} & set(conn.assume_role_kwargs)
        )
        return S3Login(
            origin=f"the connection {conn_id!r}" if conn_id else "the AWS SDK's own credentials",
            session=SessionFactory(conn).basic_session if narrowable else hook.get_session(),
            role={**conn.assume_role_kwargs, "RoleArn": conn.role_arn} if narrowable else None,
            endpoint=conn.get_service_endpoint_url("s3"),
            sts_endpoint=conn.get_service_endpoint_url("sts", sts_connection_assume=True),
            config=hook.config,
            verify=hook.verify,
            send_keys=conn.extra_config.get("send_keys") is True,
        )

    def gcs_login(self, conn_id: str | None) -> GcsLogin:
        found = self._bucket_conn_id("gcp", conn_id)
        if not found:
            return GcsLogin(GOOGLE_DEFAULTS, find_gcp_login)
        endpoint = self.connection(found).extra_dejson.get("storage_endpoint")
        return GcsLogin(f"the connection {found!r}", lambda: _gcp_login(found), endpoint)

    def mask(self, text: str) -> None:
        mask_secret(text)

    def _bucket_conn_id(self, cloud: str, named: str | None) -> str | None:
        if not named:
            return self._checked_conn_id(cloud)
        connection = self.connection(named)
        if not connection:
            raise Undefined(f"There is no connection {named!r}, which a bucket's address names.")
        if connection.conn_type not in (None, _CONN_TYPES[cloud]):
            raise InputError(
                f"The connection {named!r} has the type {connection.conn_type}, "
                f"but this bucket needs one of the type {_CONN_TYPES[cloud]}."
            )
        return named

    def _checked_conn_id(self, cloud: str) -> str | None:
        """None stands for the SDK's own credentials. A misspelt id must not fall back to those."""
        conn_id = self.conn_ids[cloud]
        if self.has_credentials(cloud):
            return conn_id
        if conn_id not in (None, DEFAULT_CONN_IDS[cloud]):
            raise Undefined(f"There is no connection {conn_id!r}, which {cloud}_conn_id names.")
        return None

    def ssh_endpoint(self, conn_id: str, jumps: int = 0) -> "SshEndpoint":
        from sky_airflow.transport.ssh import SshEndpoint  # Local clusters need no paramiko.

        origin = f"the connection {conn_id!r}"
        connection = self.connection(conn_id)
        if not connection:
            raise Undefined(
                f"There is no connection {conn_id!r}. A pool is an Airflow SSH connection, "
                "or a list of them in [sky_airflow] ssh_pools."
            )
        if not connection.host:
            raise InputError(f"Give {origin} a host.")
        extra = connection.extra_dejson
        if jumps > _MOST_JUMPS:
            raise InputError(f"The jump hosts of {origin} go round in a circle.")
        host_keys = extra.get("host_key") or []
        host_keys = host_keys.strip().splitlines() if isinstance(host_keys, str) else host_keys
        jump = extra.get("jump_conn_id")
        return SshEndpoint(
            host=connection.host.strip(),
            port=connection.port or 22,
            user=connection.login or None,
            # As for Airflow's SSH hook, a key with no type is an RSA key.
            host_keys=tuple(key.strip() if " " in key.strip() else f"ssh-rsa {key}" for key in host_keys),
            known_hosts=extra.get("known_hosts") or "~/.ssh/known_hosts",
            private_key=extra.get("private_key"),
            key_file=extra.get("key_file"),
            passphrase=extra.get("private_key_passphrase"),
            password=connection.password or None,
            jump=self.ssh_endpoint(jump, jumps + 1) if jump else None,
            proxy_command=extra.get("proxy_command"),
            timeout_s=units.number(extra.get("conn_timeout") or 10, f"conn_timeout in {origin}"),
            internal_ip=extra.get("internal_ip"),
            origin=origin,
        )

    def connection(self, conn_id: str) -> Any:
        try:
            return Connection.get(conn_id)
        except AirflowNotFoundException:
            _confirm_absence(GetConnection(conn_id=conn_id))
            return None

    def load(self, key: str) -> str | None:
        value = Variable.get(key, default=None)
        if value is None:
            _confirm_absence(GetVariable(key=key))
        return value

    def store(self, key: str, value: str) -> None:
        Variable.set(key, value, description="Kept by sky-airflow, which also removes it.")

    def forget(self, key: str) -> None:
        Variable.delete(key)

    def secrets(self, variables: Any, inline: Mapping[str, str]) -> dict[str, str]:
        """The values behind an operator's `secrets`, masked from here on."""
        values = dict(inline)
        for name, key in scripts.variables(variables, "secrets").items():
            value = self.load(key)
            if value is None:
                # The key is not shown: it may be the secret itself, put there by mistake.
                raise Undefined(
                    f"The secret {name} names an Airflow Variable that does not exist. Create it."
                )
            values[name] = value
        for value in values.values():
            mask_secret(value)
        return scripts.variables(values, "secrets")


def _confirm_absence(question: GetConnection | GetVariable) -> None:
    """Airflow's lookups report an outage of its API server or database as "not found"."""
    supervisor = getattr(sys.modules.get("airflow.sdk.execution_time.task_runner"), "SUPERVISOR_COMMS", None)
    if not supervisor:
        return
    try:
        answer = supervisor.send(question)
    except AirflowRuntimeError as error:
        answer = error.error
    absent = getattr(answer, "error", None) in (ErrorType.CONNECTION_NOT_FOUND, ErrorType.VARIABLE_NOT_FOUND)
    if not (absent or getattr(answer, "value", "") is None):
        raise Disconnected("Airflow's API server or database did not answer.")


def _gcp_login(conn_id: str) -> GcpLogin | None:
    """None if the connection leaves it to Google's default credentials, and there are none."""
    with needs_extra("gcp"):
        from airflow.providers.google.common.hooks.base_google import GoogleBaseHook
        from google.auth.exceptions import DefaultCredentialsError, GoogleAuthError

    hook = GoogleBaseHook(gcp_conn_id=conn_id)
    try:
        credentials, project = hook.get_credentials_and_project_id()
    except (GoogleAuthError, AirflowException, OSError, ValueError) as error:
        if isinstance(error, DefaultCredentialsError) and not hook.extras.get("credential_config_file"):
            return None
        raise InputError(f"The connection {conn_id!r} gives no Google credentials: {error}") from None
    return GcpLogin(
        credentials, project or hook.extras.get("project", ""), hook.extras.get("compute_endpoint")
    )


def read_settings() -> Settings:
    return parse_settings(lambda name: conf.get("sky_airflow", name, fallback=None))
