"""Requests to one node that outlast broken connections."""

import asyncio
import logging
import random
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from sky_airflow.runner.wire import Reply
from sky_airflow.spec.errors import Disconnected, Unreachable, WrongHostKey
from sky_airflow.transport import agent
from sky_airflow.transport.endpoint import Endpoint

log = logging.getLogger(__name__)

_LONGEST_PAUSE_S = 8


@dataclass
class Link:
    endpoint: Endpoint
    #: The address of the cluster's folder on the node, as `NodeFolder` takes it.
    folder: str
    #: How long to keep trying when connections break, and when nothing answers at all.
    patience_s: float = 60
    unreachable_patience_s: float | None = None
    #: Called between tries. It may raise NodeLost, or return a better endpoint.
    recheck: Callable[[], Awaitable[Endpoint]] | None = None

    async def ask(self, operation: str, **arguments: Any) -> Any:
        return (await self.call(operation, **arguments)).value

    async def call(self, operation: str, lane: int = 0, **arguments: Any) -> Reply:
        """Run one of the runner's operations, all of which are safe to repeat."""
        trouble_since, pause = None, 0.1
        while True:
            try:
                connected = await agent.connect(self.endpoint, lane)
                connected_at = time.monotonic()
                try:
                    return await connected.call(self.folder, operation, **arguments)
                finally:
                    # A request can wait for hours, so an outage long ago must not count against this one.
                    if time.monotonic() - connected_at > 2 * _LONGEST_PAUSE_S:
                        trouble_since, pause = None, 0.1
            except WrongHostKey:
                # A cloud may have given the address to another machine.
                stale, self.endpoint = self.endpoint, await self.recheck() if self.recheck else self.endpoint
                if self.endpoint == stale:
                    raise
            except Disconnected as error:
                patience = self.patience_s
                if isinstance(error, Unreachable) and self.unreachable_patience_s is not None:
                    patience = self.unreachable_patience_s
                elif trouble_since is None and patience:
                    log.warning("%s Trying again for up to %d s.", error, patience)
                trouble_since = trouble_since or time.monotonic()
                if time.monotonic() - trouble_since >= patience:
                    raise
            await asyncio.sleep(pause * random.uniform(0.5, 1.5))
            pause = min(2 * pause, _LONGEST_PAUSE_S)
            if self.recheck:
                self.endpoint = await self.recheck()
