"""What each cloud does. Everything else is written once, in the lifecycle."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from sky_airflow.clouds.site import Site
from sky_airflow.spec.cluster import Node, Request
from sky_airflow.spec.offer import Offer
from sky_airflow.spec.resources import Resources
from sky_airflow.transport.link import Link


class Cloud(ABC):
    """Every method may be repeated, after a crash at any point."""

    #: Whether a stopped node is really off, so that it cannot be asked anything.
    powers_off = False

    def __init__(self, site: Site) -> None:
        self.site = site

    @abstractmethod
    async def find(self, cluster_id: str | None, where: Resources) -> list[Node]:
        """The nodes of one cluster, or of all this deployment's, in the places that `where` allows."""

    async def find_unlisted(self, cluster_id: str, finish: bool) -> list[Node]:
        """The nodes of a launch that was cut short, which `find` may miss. `finish` also completes it."""
        return []

    @abstractmethod
    async def refresh(self, nodes: Sequence[Node]) -> list[Node]:
        """Those of `nodes` that still exist, as they are now. Raises if it cannot tell."""

    async def zones(self, offer: Offer) -> list[str | None]:
        return [None]

    @abstractmethod
    async def launch(
        self, request: Request, offer: Offer, zone: str | None, ranks: range, siblings: Sequence[Node]
    ) -> list[Node]:
        """Create a node for each rank, or none. Raises Unavailable if they cannot be had now."""

    @abstractmethod
    async def boot(self, nodes: Sequence[Node]) -> list[Node]:
        """Return once new or stopped nodes are ready for jobs."""

    @abstractmethod
    async def stop(self, nodes: Sequence[Node], holds: str) -> None:
        """Power off and leave the disks, marked with what they hold."""

    async def mark(self, nodes: Sequence[Node], holds: str) -> None:  # noqa: B027
        """Set `Node.holds`, on machines that cannot be asked once they are off."""

    async def note_off(self, nodes: Sequence[Node]) -> None:  # noqa: B027
        """Start the clock for nodes that are off since nobody knows when."""

    @abstractmethod
    async def terminate(self, nodes: Sequence[Node]) -> None:
        """Return once the machines and their disks are gone."""

    def console_url(self, node: Node) -> str:
        return ""

    @abstractmethod
    async def link(self, node: Node) -> Link:
        """The way to the node's runner. Nothing is connected yet."""
