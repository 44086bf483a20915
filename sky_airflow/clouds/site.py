"""What an installation supplies: its settings, its credentials and a place to keep keys."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sky_airflow.clouds.contract import Cloud
    from sky_airflow.transport.ssh import SshEndpoint


@dataclass(frozen=True)
class Settings:
    """The `[sky_airflow]` section, which docs/settings.md describes."""

    deployment: str | None = None
    default_infra: str | None = None
    ssh_pools: dict[str, list[str]] = field(default_factory=dict)
    local_root: Path = Path("~/.sky_airflow/local")
    reconnect_timeout: float = 900
    allowed_cidrs: tuple[str, ...] = ("0.0.0.0/0",)
    price_file: Path | None = None
    reap_after: float = 3 * 86400
    tool_mirror: str | None = None


#: Makes a boto3 client from a service's name, a region and a botocore Config.
AwsClients = Callable[[str, str, Any], Any]


@dataclass(frozen=True)
class GcpLogin:
    credentials: Any
    project: str
    #: Replaces https://compute.googleapis.com/compute/v1/, for a private endpoint.
    compute_endpoint: str | None = None


@dataclass(frozen=True)
class S3Login:
    #: How messages refer to it, such as "the connection 'aws_default'".
    origin: str
    #: A boto3 Session, which has not assumed `role` yet.
    session: Any
    #: The arguments for AssumeRole.
    role: dict[str, Any] | None = None
    endpoint: str | None = None
    sts_endpoint: str | None = None
    #: botocore's arguments of the same names.
    config: Any = None
    verify: bool | str | None = None
    #: Lets nodes have the keys themselves, for a store that is not AWS and refuses to narrow them.
    send_keys: bool = False


@dataclass(frozen=True)
class GcsLogin:
    origin: str
    #: Gives None if there are no credentials. Deferred, since a public bucket needs none.
    find: Callable[[], GcpLogin | None]
    #: Replaces https://storage.googleapis.com.
    endpoint: str | None = None


class Site(ABC):
    """Every method may block."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.clouds: dict[str, Cloud] = {}

    @abstractmethod
    def ssh_endpoint(self, conn_id: str) -> "SshEndpoint":
        """Raises InputError if there is no such connection."""

    @abstractmethod
    def has_credentials(self, cloud: str) -> bool:
        """Whether `aws` or `gcp` has been set up here. Imports no SDK and calls no cloud."""

    def has_machines(self, cloud: str) -> bool:
        """Whether those credentials are for the cloud itself, not only for a store that speaks its API."""
        return self.has_credentials(cloud)

    def command_options(self, cloud: str) -> list[str]:
        """What a `sky-airflow` command needs in order to use the same credentials."""
        return []

    @abstractmethod
    def aws(self) -> AwsClients: ...

    @abstractmethod
    def gcp(self) -> GcpLogin: ...

    @abstractmethod
    def s3_login(self, conn_id: str | None) -> S3Login:
        """None is the site's default. Raises InputError if there is no such connection."""

    @abstractmethod
    def gcs_login(self, conn_id: str | None) -> GcsLogin:
        """Like `s3_login`."""

    @abstractmethod
    def mask(self, text: str) -> None:
        """Keep a secret out of the logs from here on. Any thread may call it."""

    @abstractmethod
    def load(self, key: str) -> str | None:
        """A stored value that every worker can read."""

    @abstractmethod
    def store(self, key: str, value: str) -> None: ...

    @abstractmethod
    def forget(self, key: str) -> None: ...
