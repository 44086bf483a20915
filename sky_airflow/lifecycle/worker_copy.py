"""Syncs from the Airflow worker to the nodes."""

import logging
import os
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from sky_airflow.runner.manifest import IF_OPTIONAL, Manifest
from sky_airflow.spec.errors import InputError, SourceChanged
from sky_airflow.spec.sync import Moved, Sync
from sky_airflow.transport.copy import Place, copy
from sky_airflow.transport.link import Link
from sky_airflow.transport.threads import together

log = logging.getLogger(__name__)

Result = TypeVar("Result")


async def to_nodes(wish: Sync, links: Sequence[Link], token: str) -> list[Moved]:
    source = Place(wish.source.path)
    # The nodes are greeted meanwhile, so that connecting and reading overlap.
    greetings = (link.call("node.records") for link in links)
    (manifest, _), *_ = await together([source.do("scan", patterns=wish.patterns), *greetings])
    if not has_files(manifest):
        return nothing_at(wish, os.path.exists(source.path))
    return await together(
        copy(source, manifest, Place(wish.destination.path, link), token, wish.delete, patterns=wish.patterns)
        for link in links
    )


def has_files(manifest: Manifest) -> bool:
    return any(entry[0] != "dir" for entry in manifest.values())


def nothing_at(
    wish: Sync, exists: bool, where: str = "", is_glob: bool = False, advice: str = IF_OPTIONAL
) -> list[Moved]:
    what = (
        "does not exist" if not exists else "matches no file" if wish.patterns or is_glob else "has no files"
    )
    source = wish.source.path + "".join(wish.glob).lstrip("/")
    finding = f"{source} {what} on {where or os.uname().nodename}."
    if not wish.missing_ok:
        raise InputError(f"{finding} Nothing was copied or deleted. {advice}")
    log.info("%s It is optional.", finding)
    return [{"files": 0, "sent_files": 0, "sent_bytes": 0}]


async def until_stable(action: Callable[[], Awaitable[Result]]) -> Result:
    for _ in range(2):
        try:
            return await action()
        except SourceChanged as error:
            log.info("%s Starting again.", error)
    return await action()
