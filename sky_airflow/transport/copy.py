"""Copying between the worker and a node: compare manifests, then stream what differs."""

import asyncio
import contextlib
import os
from collections.abc import Awaitable, Callable, Generator, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from isal import isal_zlib

from sky_airflow.runner import copying
from sky_airflow.runner.manifest import CHUNK_BYTES, DIGEST_CHARS, Manifest, of_kind, parents_of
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
_BYTES_PER_LANE = 32 << 20
# Parcels under way at once, so that reading, sending and writing overlap.
_CARRIERS = 8
_UNASKED_BYTES = 64 << 20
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

    async def pack(self, kind: str, **arguments: Any) -> Reply:
        """A worker deflates several times as fast as a node's standard library can."""
        if not self.link:
            arguments["deflate"] = isal_zlib.compress
        return await self.do(f"pack_{kind}", **arguments)


async def copy(
    source: Place,
    manifest: Manifest,
    destination: Place,
    token: str,
    delete: bool = False,
    patterns: Patterns | None = None,
    spare: Sequence[str] = (),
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
    agreement = {"manifest": manifest, "delete": delete, "patterns": patterns, "spare": spare}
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
    different.update(_folders_above(different, manifest))
    agreement: dict[str, Any] = {"manifest": different, "receipt": RECEIPT, "dropped": dropped}
    sizes = {path: entry[2] for path, entry in of_kind("file", different).items()}
    if len(sizes) > _FILES_PER_BATCH or sum(sizes.values()) > CHUNK_BYTES:
        return _moved(manifest, await _transfer(source, destination, token, agreement, single=False))
    packed, blob = await source.pack("files", sizes=sizes) if sizes else (False, b"")
    await destination.do("receive_at_once", token=token, packed=packed, blob=blob, **agreement)
    return _moved(manifest, list(sizes))


def _moved(manifest: Manifest, sent: list[str]) -> Moved:
    files = sum(entry[0] != "dir" for entry in manifest.values())
    return {"files": files, "sent_files": len(sent), "sent_bytes": sum(manifest[path][2] for path in sent)}


async def _transfer(
    source: Place, destination: Place, token: str, agreement: dict[str, Any], single: bool
) -> list[str]:
    manifest = agreement["manifest"]
    planning = asyncio.ensure_future(destination.do("plan", token=token, **agreement))
    wanted = of_kind("file", manifest)
    # A mirror is sent only what differs, so all is likely to be needed and need not wait for the plan.
    if "receipt" not in agreement or _size(wanted) > _UNASKED_BYTES:
        wanted = {path: manifest[path] for path in (await planning).value}
    # On the worker, threads that read many small files would only fight over the interpreter's lock.
    parcels, turns = _parcels(wanted, manifest, single), asyncio.Semaphore(_CARRIERS if source.link else 1)

    async def carry(lane: int) -> None:
        for kind, packing, check in parcels:
            async with turns:
                packed, blob = await source.pack(kind, **packing)
            await destination.do(f"stage_{kind}", lane, token=token, packed=packed, blob=blob, **check)

    try:
        lanes = min(LANES, 1 + _size(wanted) // _BYTES_PER_LANE) if destination.link else 1
        await _settle([planning, *(carry(number % lanes) for number in range(_CARRIERS))], parcels.close)
        committed = (await destination.do("commit", token=token)).value
    except SkyError:
        with contextlib.suppress(SkyError, TimeoutError):
            await asyncio.wait_for(destination.do("abandon", token=token), 10)
        raise
    if not committed:
        raise SourceChanged(f"The copy to {destination.path} was interrupted.")
    return planning.result().value


async def _settle(steps: list[Awaitable[Any]], stop: Callable[[], None]) -> None:
    """After a failure, what is under way may finish, so that nothing lands after the clean-up."""
    failures: list[Exception] = []

    async def attempt(step: Awaitable[Any]) -> None:
        try:
            await step
        except Exception as error:
            failures.append(error)
            stop()

    await together(map(attempt, steps))
    if failures:
        raise failures[0]


def _folders_above(paths: Iterable[str], manifest: Manifest) -> Manifest:
    return {folder: manifest[folder] for folder in parents_of(paths)}


def _size(files: Manifest) -> int:
    return sum(entry[2] for entry in files.values())


async def _file_target(source: Place, destination: Place) -> tuple[Place, str]:
    """As with cp, a file goes into a destination that is a folder, and otherwise takes its name."""
    if destination.path.endswith("/") or (await destination.do("is_folder")).value:
        return destination, os.path.basename(source.path)
    folder, name = os.path.split(destination.path)
    return replace(destination, path=folder or "."), name


_Parcel = tuple[str, dict[str, Any], dict[str, Any]]  # What kind, how to pack it, how to check it.


def _parcels(wanted: Manifest, manifest: Manifest, single: bool) -> Generator[_Parcel, None, None]:
    """Chunks of large files, and batches of small ones. A `single` file is read under the name ""."""
    batches: list[Manifest] = []
    room = 0
    for path, entry in wanted.items():
        _, _, size, _, content = entry
        if size > CHUNK_BYTES:
            for index, offset in enumerate(range(0, size, CHUNK_BYTES)):
                expected = content[index * DIGEST_CHARS : (index + 1) * DIGEST_CHARS]
                check = {"path": path, "offset": offset, "expected": expected}
                check["folders"] = _folders_above([path], manifest)
                yield "chunk", {"path": "" if single else path, "offset": offset}, check
            continue
        if not batches or size > room or len(batches[-1]) == _FILES_PER_BATCH:
            batches.append({})
            room = CHUNK_BYTES
        batches[-1][path] = entry
        room -= size
    for batch in batches:
        sizes = {"" if single else path: entry[2] for path, entry in batch.items()}
        yield "files", {"sizes": sizes}, {"entries": batch | _folders_above(batch, manifest)}
