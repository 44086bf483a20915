"""Reading the `[sky_airflow]` section."""

import ipaddress
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from sky_airflow.clouds.site import Settings
from sky_airflow.provider import SETTINGS
from sky_airflow.spec import units
from sky_airflow.spec.errors import InputError


def parse_settings(text_of: Callable[[str], str | None]) -> Settings:
    values = {}
    for name, (_, default, _) in SETTINGS.items():
        if text := (text_of(name) or "").strip() or default:
            values[name] = _READERS.get(name, lambda text, name: text)(text, f"[sky_airflow] {name}")
    return Settings(**values)


def _pools(text: str, name: str) -> dict[str, list[str]]:
    try:
        pools = json.loads(text)
        if all(isinstance(hosts, list) and hosts and all(map(str.strip, hosts)) for hosts in pools.values()):
            return pools
    except (ValueError, AttributeError, TypeError):
        pass
    raise InputError(f'{name} must be JSON such as {{"lab": ["gpu1", "gpu2"]}}, not {text!r}.')


def _cidrs(text: str, name: str) -> tuple[str, ...]:
    try:
        return tuple(str(ipaddress.IPv4Network(part.strip())) for part in text.split(","))
    except ValueError as error:
        raise InputError(f"{name} must be IPv4 ranges between commas: {error}.") from None


def _mirror(text: str, name: str) -> str:
    if "@" in urlsplit(text).netloc:
        raise InputError(f"{name} cannot hold a login, since it is shown in logs and on the nodes.")
    return text


_READERS: dict[str, Callable[[str, str], Any]] = {
    "ssh_pools": _pools,
    "local_root": lambda text, name: Path(text),
    "price_file": lambda text, name: Path(text),
    "reconnect_timeout": units.seconds,
    "reap_after": units.seconds,
    "allowed_cidrs": _cidrs,
    "tool_mirror": _mirror,
}
