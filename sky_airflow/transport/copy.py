"""Copying between the worker and a node: compare manifests, then stream what differs as tar."""

import asyncio
import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from sky_airflow.runner import copying
from sky_airflow.runner.manifest import CHUNK_BYTES, DIGEST_CHARS, Manifest
from sky_airflow.runner.mirror import split_keys
from sky_airflow.runner.patterns import Patterns
from sky_airflow.runner.wire import Refusal, Reply
from sky_airflow.spec.errors import InputError, SkyError, SourceChanged
from sky_airflow.spec.sync import Moved
from sky_airflow.transport.agent import error_of_kind
from sky_airflow.transport.link import Link
from sky_airflow.transport.threads import in_thread, together

RECEIPT = "workdir"
# sshd lets 2 MB be under way on a channel, so a long link needs several to fill it.
LANES = 4
_BYTES_PER_LANE = 16 << 20
_FILES_PER_BATCH = 500


@dataclass(frozen=True)
class Place:
    """A path on a node, or on the worker if there is no link."""

    path: str
    link: Link | None = None

    async def do(self, step: str, lane: int = 0, **arguments: Any) -> Reply:
        if self.link:
            return await self.link.call("copying.on_node", lane, step=step, root=self.path, **arguments)
        try:
            value = await in_thread(copying.OPERATIONS[step], self.path, **arguments)
        except Refusal as refusal:
            raise error_of_kind(refusal.kind, str(refusal)) from None
        except OSError as error:
            raise SkyError(f"On {os.uname().nodename}, for {self.path}: {error}") from None
        return value if isinstance(value, Reply) else Reply(value)


async def copy(
    source: Place,
    manifest: Manifest,
    destination: Place,
    token: str,
    delete: bool = False,
    patterns: Patterns | None = None,
) -> Moved:
    """Make `destination` hold what `manifest` says that `source` does, or leave it as it was.

    `token` names the staging folder, so a retry clears what a killed try left there.
    """
    single = "" in manifest
    if single:
        if delete:
            raise InputError(f"delete=True needs a folder as its source, and {source.path} is a file.")
        destination, name = await _file_target(source, destination)
        manifest = {name: manifest[""]}
    if delete and all(entry[0] == "dir" for entry in manifest.values()):
        raise InputError(f"{source.path} has no files, so delete=True would empty {destination.path}.")
    agreement = {"manifest": manifest, "delete": delete, "patterns": patterns}
    return _moved(manifest, await _transfer(source, destination, token, agreement, single))


async def mirror(
    source: Place,
    manifest: Manifest,
    keys: dict[str, str],
    destination: Place,
    held: dict[str, str],
    token: str,
) -> Moved:
    """As `copy`, for a destination that remembers what it was sent. `held` is its answer to `survey`."""
    intact, touched = split_keys(held["intact"]), split_keys(held["touched"])
    different = {path: manifest[path] for path, key in keys.items() if key not in intact}
    dropped = list((intact | touched).difference(keys.values()))
    if not (different or dropped):
        return _moved(manifest, [])
    for folder in {path.rpartition("/")[0] for path in different}:
        while folder:
            different[folder], folder = manifest[folder], folder.rpartition("/")[0]
    agreement: dict[str, Any] = {"manifest": different, "receipt": RECEIPT, "dropped": dropped}
    sizes = {path: entry[2] for path, entry in different.items() if entry[0] == "file"}
    if len(sizes) > _FILES_PER_BATCH or sum(sizes.values()) > CHUNK_BYTES:
        return _moved(manifest, await _transfer(source, destination, token, agreement, single=False))
    packed, blob = await source.do("pack_files", paths=list(sizes)) if sizes else (False, b"")
    await destination.do("receive_at_once", token=token, packed=packed, blob=blob, **agreement)
    return _moved(manifest, list(sizes))


def _moved(manifest: Manifest, sent: list[str]) -> Moved:
    files = sum(entry[0] != "dir" for entry in manifest.values())
    return {"files": files, "sent_files": len(sent), "sent_bytes": sum(manifest[path][2] for path in sent)}


async def _transfer(
    source: Place, destination: Place, token: str, agreement: dict[str, Any], single: bool
) -> list[str]:
    manifest, needed = agreement["manifest"], (await destination.do("plan", token=token, **agreement)).value
    wanted = {path: manifest[path] for path in needed}
    size = sum(entry[2] for entry in wanted.values())
    batches: dict[str, int] = {}
    try:
        parcels = _parcels(wanted, batches, single)
        lanes = min(LANES, 1 + size // _BYTES_PER_LANE) if destination.link else 1
        # Several carriers to a lane, so that reading, sending and writing overlap.
        await together(_carry(parcels, source, destination, token, n % lanes) for n in range(2 + lanes))
        committed = (await destination.do("commit", token=token, batches=batches)).value
    except SkyError:
        with contextlib.suppress(SkyError, TimeoutError):
            await asyncio.wait_for(destination.do("abandon", token=token), 10)
        raise
    if not committed:
        raise SourceChanged(f"The copy to {destination.path} was interrupted.")
    return needed


async def _file_target(source: Place, destination: Place) -> tuple[Place, str]:
    """As with cp, a file goes into a destination that is a folder, and otherwise takes its name."""
    if destination.path.endswith("/") or (await destination.do("is_folder")).value:
        return destination, os.path.basename(source.path)
    folder, name = os.path.split(destination.path)
    return replace(destination, path=folder or "."), name


_Parcel = tuple[str, dict[str, Any], dict[str, Any]]  # What kind, how to pack it, how to check it.


def _parcels(wanted: Manifest, batches: dict[str, int], single: bool) -> Iterator[_Parcel]:
    """Archives of small files and chunks of large ones. Notes in `batches` where each file is staged."""
    groups: list[dict[str, str]] = []
    room = 0
    for path, (_, _, size, _, content) in wanted.items():
        if single or size > CHUNK_BYTES:
            batches[path] = -1
            for index, offset in enumerate(range(0, size or 1, CHUNK_BYTES)):
                expected = content[index * DIGEST_CHARS : (index + 1) * DIGEST_CHARS]
                check = {"batch": -1, "path": path, "offset": offset, "expected": expected}
                yield "chunk", {"path": "" if single else path, "offset": offset}, check
            continue
        if not groups or size > room or len(groups[-1]) == _FILES_PER_BATCH:
            groups.append({})
            room = CHUNK_BYTES
        groups[-1][path], batches[path] = content, len(groups)
        room -= size
    for batch, digests in enumerate(groups, start=1):
        yield "files", {"paths": list(digests)}, {"batch": batch, "digests": digests}


async def _carry(
    parcels: Iterator[_Parcel], source: Place, destination: Place, token: str, lane: int
) -> None:
    for kind, packing, check in parcels:
        packed, blob = await source.do(f"pack_{kind}", **packing)
        await destination.do(f"stage_{kind}", lane, token=token, packed=packed, blob=blob, **check)
