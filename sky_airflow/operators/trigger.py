"""Waits on behalf of a deferred phase."""

import asyncio
from collections.abc import AsyncIterator
from importlib import import_module
from typing import Any

from airflow.triggers.base import BaseTrigger, TriggerEvent

from sky_airflow.lifecycle.attempt import Wait
from sky_airflow.operators.site import AirflowSite
from sky_airflow.spec.errors import SkyError
from sky_airflow.transport.threads import in_thread

_LINGER_S = 3


class SkyTrigger(BaseTrigger):
    """Its arguments hold no secrets: the triggerer looks up connections and keys for itself."""

    def __init__(self, kind: str, wait: dict[str, Any], conn_ids: dict[str, str | None]) -> None:
        super().__init__()
        self.kind, self.wait, self.conn_ids = kind, wait, conn_ids

    @classmethod
    def taking_over(cls, wait: Wait, site: AirflowSite) -> "SkyTrigger":
        module = type(wait).__module__.rpartition(".")[2]
        return cls(f"{module}.{type(wait).__name__}", wait.model_dump(mode="json"), site.conn_ids)

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return f"{__name__}.SkyTrigger", {"kind": self.kind, "wait": self.wait, "conn_ids": self.conn_ids}

    async def run(self) -> AsyncIterator[TriggerEvent]:
        try:
            event = {"value": await (await in_thread(self._revive)).run(AirflowSite(self.conn_ids))}
        except SkyError as error:
            kind = next(cls for cls in type(error).__mro__ if cls.__module__ == SkyError.__module__)
            event = {"error": kind.__name__, "message": str(error)}
        yield TriggerEvent(event)

    async def on_kill(self) -> None:
        await self._revive().abandon(AirflowSite(self.conn_ids))

    async def cleanup(self) -> None:
        """A triggerer closes a finished trigger's log with lines still unread. The task goes on meanwhile."""
        await asyncio.sleep(_LINGER_S)

    def _revive(self) -> Wait:
        module, name = self.kind.split(".")
        return getattr(import_module(f"sky_airflow.lifecycle.{module}"), name).model_validate(self.wait)
