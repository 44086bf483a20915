"""Copying an output off the nodes, as one tree, and then noting on each node that its files are saved."""

import posixpath
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from sky_airflow.lifecycle import buckets, nodes
from sky_airflow.lifecycle.attempt import Attempt
from sky_airflow.lifecycle.jobs import Job, run_job
from sky_airflow.lifecycle.worker_copy import has_files, nothing_at, until_stable
from sky_airflow.runner.manifest import Manifest, of_kind, parents_of
from sky_airflow.runner.merging import merge, rank_folder
from sky_airflow.spec.address import Address
from sky_airflow.spec.cluster import Cluster
from sky_airflow.spec.errors import InputError
from sky_airflow.spec.sync import Moved, Sync, how_to_mend
from sky_airflow.transport.copy import Place, copy
from sky_airflow.transport.threads import together

#: What `saving.look` returns.
Seen = dict[str, Any]

_ADVICE = how_to_mend("this task")
_PLACEHOLDERS = (".gitkeep", ".keep", ".gitignore")


@dataclass(frozen=True)
class _Share:
    """What one node, by its place in the cluster, copies to one folder."""

    index: int
    destination: Address
    paths: list[str]
    #: What `delete` is to leave besides. None if this share deletes nothing.
    spare: list[str] | None


async def save(attempt: Attempt, cluster: Cluster, wish: Sync, since: float | None = None) -> Moved:
    """With `since`, only the files that have changed after that time."""
    part = attempt.within("save")
    cluster = cluster.with_nodes(cluster.nodes[:1]) if wish.all_nodes is False else cluster
    place = {"path": wish.source.path, "patterns": wish.patterns, **({"since": since} if since else {})}
    asked = {"token": attempt.work, "place": place, "task": wish.declared_as}
    if wish.destination.bucket:
        moves = await _to_bucket(part, cluster, wish, asked)
    else:
        moves = await until_stable(lambda: _to_worker(part, cluster, wish, asked))
    await nodes.ask_all(attempt.site, cluster.nodes, "saving.finish", **asked)
    return {
        "files": sum(moved["files"] for moved in moves),
        "sent_files": sum(moved["sent_files"] for moved in moves),
        "sent_bytes": sum(moved["sent_bytes"] for moved in moves),
    }


async def withdraw(attempt: Attempt, cluster: Cluster, wish: Sync) -> None:
    """Jobs took this sync for a save of theirs, since its source was a template. It is none."""
    await nodes.ask_all(attempt.site, cluster.nodes, "saving.withdraw", task=wish.declared_as)


async def _to_worker(attempt: Attempt, cluster: Cluster, wish: Sync, asked: dict[str, Any]) -> list[Moved]:
    links = await nodes.links(attempt.site, cluster.nodes)
    seen = await together(link.ask("saving.look", **asked, read=True) for link in links)
    await _refuse_leftovers(attempt, cluster, wish, seen)
    is_folder = (await Place(wish.destination.path).do("is_folder")).value
    shares = _shares(cluster, wish, seen, is_folder)

    async def download(number: int, share: _Share) -> Moved:
        own = seen[share.index]
        whole: Manifest = own["manifest"]
        folders = of_kind("dir", whole) if len(share.paths) + len(of_kind("dir", whole)) == len(whole) else {}
        manifest = {path: whole[path] for path in (*share.paths, *parents_of(share.paths), *folders)}
        source, destination = Place(own["root"], links[share.index]), Place(share.destination.path)
        token, delete = f"{attempt.work}-{number}", share.spare is not None
        return await copy(source, manifest, destination, token, delete, own["patterns"], share.spare or ())

    # What is deleted goes last, once all that replaces it is there.
    numbered = list(enumerate(shares))
    moves = await together(download(number, share) for number, share in numbered if share.spare is None)
    return moves + await together(
        download(number, share) for number, share in numbered if share.spare is not None
    )


async def _to_bucket(attempt: Attempt, cluster: Cluster, wish: Sync, asked: dict[str, Any]) -> list[Moved]:
    async def look() -> list[Seen]:
        return await nodes.ask_all(attempt.site, cluster.nodes, "saving.look", **asked, read=False)

    def job(kind: str, grant_ids: list[str]) -> Job:
        return Job(
            kind,
            module="saving",
            requests=[{"token": attempt.work, "withdraw": grant_ids}] * len(cluster.nodes),
        )

    async def assign() -> list[str] | None:
        """Returns the grants that the nodes were given, or None if there is nothing to copy."""
        seen = await look()
        await _refuse_leftovers(attempt, cluster, wish, seen)
        if not wish.all_nodes and _may_be_equal(seen):
            await run_job(attempt, cluster, job("compare", []))
            seen = await look()
        shares = _shares(cluster, wish, seen, is_folder=not wish.destination.path)
        if not shares:
            return None
        beside = {
            share.destination for share in shares if not _is_inside(share.destination, wish.destination)
        }
        ids = {each: f"{attempt.work}-save{n}" for n, each in enumerate([wish.destination, *beside])}
        for address, grant_id in ids.items():
            await buckets.equip(attempt, cluster, grant_id, address, True, attempt.run)
        copies: list[list[dict[str, Any]]] = [[] for _ in cluster.nodes]
        for share in shares:
            destination = buckets.place(share.destination, ids.get(share.destination, ids[wish.destination]))
            deleting = {"delete": share.spare is not None, "spare": share.spare or []}
            copies[share.index].append({"destination": destination, "only": share.paths, **deleting})
        links = await nodes.links(attempt.site, cluster.nodes)
        await together(
            link.ask("saving.assign", token=attempt.work, copies=own)
            for link, own in zip(links, copies, strict=True)
        )
        return list(ids.values())

    if (grant_ids := await attempt.once("assign", assign)) is None:
        return []
    outcome = await run_job(attempt, cluster, job("save", grant_ids))
    return [moved for state in outcome.states for moved in state["result"]]


async def _refuse_leftovers(attempt: Attempt, cluster: Cluster, wish: Sync, seen: list[Seen]) -> None:
    """Files that no job of the run made would pass for its output, and the real one would be deleted."""
    found, path = [own for own in seen if has_files(own["manifest"])], wish.source.path
    if wish.missing_ok or not (found and wish.declared_as):
        return
    if all(own["left_by"] for own in found):
        writer = found[0]["left_by"]
        raise InputError(
            f"{path} holds only what the task {writer!r} wrote in an earlier run, so nothing was copied. "
            f"Check that {writer} >> {wish.declared_as['task']}, and that the job writes there. {_ADVICE}"
        )
    if all(own["predates_jobs"] for own in found):
        asked = {"save": wish.declared_as, "source": {"path": path, "patterns": wish.patterns}}
        answers = await nodes.ask_all(attempt.site, cluster.nodes, "surroundings.strays", **asked)
        if strays := next(filter(None, answers), None):
            raise InputError(
                f"{path} holds only logs or files that were there before the job, so nothing was copied. "
                f"The job wrote others, such as {', '.join(strays)}. {_ADVICE}"
            )
        names = {name for own in found for name in of_kind("file", own["manifest"])}
        if names and all(posixpath.basename(name) in _PLACEHOLDERS for name in names):
            raise InputError(f"{path} holds only {min(names)}, so nothing was copied. {_ADVICE}")


def _shares(cluster: Cluster, wish: Sync, seen: list[Seen], is_folder: bool) -> list[_Share]:
    """Empty if there is nothing to copy and that is no failure."""
    absent = [str(node.rank) for node, own in zip(cluster.nodes, seen, strict=True) if not own["exists"]]
    if not any(has_files(own["manifest"]) for own in seen):
        is_glob = any("glob" in (own["patterns"] or {}) for own in seen)
        advice = " ".join(filter(None, (seen[0]["nearby"], _ADVICE)))
        if wish.declared_as or not wish.missing_ok:  # A fetch searches, and mostly finds nothing.
            nothing_at(wish, len(absent) < len(seen), "the nodes", is_glob, advice)
        return []
    if wish.all_nodes and absent:
        nothing_at(wish, False, f"rank {', '.join(absent)}")
    ranks = [node.rank for node in cluster.nodes]
    contents = {rank: _contents(rank, own["manifest"]) for rank, own in zip(ranks, seen, strict=True)}
    given = {rank: own["given"] for rank, own in zip(ranks, seen, strict=True)}
    merged = merge(contents, bool(wish.all_nodes), given)
    top = wish.destination
    names_a_file = any("" in paths for paths, _ in merged.values()) and not (
        is_folder or top.path.endswith("/")
    )
    tree = [
        prefix + path
        for rank, both in merged.items()
        for prefix, paths in zip(("", rank_folder(rank)), both, strict=True)
        for path in paths
    ]
    shares: list[_Share] = []
    for index, rank in enumerate(ranks):
        named, aside = merged[rank]
        if named:
            shares.append(_Share(index, top, named, tree if wish.delete and not shares else None))
        if aside:
            folder, name = posixpath.split(top.path) if names_a_file else (top.path, "")
            destination = replace(top, path=posixpath.join(folder, rank_folder(rank), name))
            shares.append(_Share(index, destination, aside, [] if wish.delete and wish.all_nodes else None))
    return shares


def _contents(rank: int, manifest: Manifest) -> dict[str, object]:
    """A file that could not be read equals no other."""
    return {
        path: (entry[2], entry[4] or (rank if entry[2] else "")) if entry[0] == "file" else entry
        for path, entry in manifest.items()
        if entry[0] != "dir"
    }


def _may_be_equal(seen: list[Seen]) -> bool:
    """Whether ranks have files of one name and size that have not been read."""
    entries = [(path, entry) for own in seen for path, entry in own["manifest"].items()]
    alike = Counter((path, entry[2]) for path, entry in entries)
    return any(alike[path, entry[2]] > 1 and entry[4] is None for path, entry in entries)


def _is_inside(address: Address, folder: Address) -> bool:
    return address == folder or address.path.startswith(posixpath.join(folder.path, ""))
