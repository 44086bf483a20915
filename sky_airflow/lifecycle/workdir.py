"""Putting the working folder on every node."""

import asyncio
import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sky_airflow.lifecycle import nodes
from sky_airflow.lifecycle.attempt import Attempt
from sky_airflow.lifecycle.jobs import Job, run_job
from sky_airflow.lifecycle.worker_copy import until_stable
from sky_airflow.runner.mirror import key_of, split_keys
from sky_airflow.spec.cluster import Cluster
from sky_airflow.spec.errors import InputError, SourceChanged
from sky_airflow.spec.sync import describe
from sky_airflow.transport import workdir as folders
from sky_airflow.transport.copy import RECEIPT, Place, mirror
from sky_airflow.transport.link import Link
from sky_airflow.transport.threads import in_thread, together

log = logging.getLogger(__name__)

#: Its `source`, the `digest` of its contents, its `commit` if it has one, and whether it `is_git` by URL.
Version = dict[str, Any]

_NAMED_IN_LOG = 10


@dataclass(frozen=True)
class Code:
    #: A folder on the worker, or a git `url` and `ref`.
    origin: Path | Mapping[str, Any]
    #: What an earlier task of this run got from there.
    earlier: Version | None = None
    #: Those of the task that it was borrowed from, which may hold a repository's login.
    secrets: dict[str, str] = field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, version: Version) -> "Code":
        url, _, ref = version["source"].rpartition(" at ")
        return cls({"url": url, "ref": ref} if version.get("is_git") else Path(version["source"]), version)

    @property
    def source(self) -> str:
        return str(self.origin) if isinstance(self.origin, Path) else "{} at {}".format(*self.url_and_ref)

    @property
    def url_and_ref(self) -> tuple[str, str]:
        assert isinstance(self.origin, Mapping)
        url, ref = str(self.origin.get("url") or ""), str(self.origin.get("ref") or "HEAD")
        if not url or self.origin.keys() - {"url", "ref"} or "-" in (url[0], ref[0]):
            raise InputError(
                "A git workdir is {'url': ..., 'ref': ...}, where ref is a branch, tag or commit."
            )
        if re.match(r"(?i)https?://[^/]*@", url):
            raise InputError(
                "The workdir's URL holds a login. Pass it as secrets={'GIT_TOKEN': '<Variable>'} instead."
            )
        return url, ref


async def send(
    attempt: Attempt, cluster: Cluster, code: Code, secrets: dict[str, str], commit: str | None
) -> Version:
    """A repository is sent at `commit`, if given. Where this undoes setup's edits, setup runs again."""
    if isinstance(folder := code.origin, Path):
        return await until_stable(lambda: _send_folder(attempt, cluster, folder))
    return await _check_out(attempt, cluster, code, secrets, commit, fetch_only=False)


async def bring_back(attempt: Attempt, cluster: Cluster, shelves: Sequence[str]) -> None:
    """Each node's own copy of code that other code of this run had replaced."""

    async def on_node(link: Link, shelf: str) -> None:
        manifest, target = await link.ask("versions.read_shelved", path=shelf), Place(".", link)
        keys = {path: key_of(path, entry) for path, entry in manifest.items()}
        held = (await target.do("survey", token=attempt.work, receipt=RECEIPT)).value
        # Setup's edits now pass for the code, so nothing would show that a later sending undoes them.
        await link.ask("marks.forget_setups")
        await mirror(Place(shelf, link), manifest, keys, target, held, attempt.work)

    await together(map(on_node, await nodes.links(attempt.site, cluster.nodes), shelves))


async def todays(attempt: Attempt, cluster: Cluster, code: Code, secrets: dict[str, str]) -> Version:
    """What `send` would send."""
    if isinstance(code.origin, Path):
        return _version(code.origin, await in_thread(folders.read, code.origin))
    return await _check_out(
        attempt, cluster.with_nodes(cluster.nodes[:1]), code, secrets, None, fetch_only=True
    )


async def _check_out(
    attempt: Attempt,
    cluster: Cluster,
    code: Code,
    secrets: dict[str, str],
    commit: str | None,
    fetch_only: bool,
) -> Version:
    url, ref = code.url_and_ref
    requests = [{"url": url, "ref": commit or ref, "fetch_only": fetch_only}] * len(cluster.nodes)
    kind = "fetch" if fetch_only else "checkout"
    job = Job(kind, secrets={**secrets, **code.secrets}, module="checkout", requests=requests)
    commits = {state["result"]["commit"] for state in (await run_job(attempt, cluster, job)).states}
    if len(commits) > 1:
        raise SourceChanged("The ref moved while the nodes were fetching it.")
    return {"source": code.source, "digest": min(commits), "commit": min(commits), "is_git": True}


async def _send_folder(attempt: Attempt, cluster: Cluster, folder: Path) -> Version:
    links = await nodes.links(attempt.site, cluster.nodes)
    targets = [Place(".", link) for link in links]
    # Reading the folder here and looking at it there overlap.
    surveys, workdir = await asyncio.gather(
        together(target.do("survey", token=attempt.work, receipt=RECEIPT) for target in targets),
        in_thread(folders.read, folder),
    )
    await together(
        link.ask("marks.forget_setups")
        for link, survey in zip(links, surveys, strict=True)
        if not workdir.outside_git.isdisjoint(split_keys(survey.value["touched"]))
    )
    for reason, paths in workdir.left_out.items():
        more = f" and {len(paths) - _NAMED_IN_LOG} more" if len(paths) > _NAMED_IN_LOG else ""
        log.info("Left out for %s: %s%s", reason, ", ".join(sorted(paths)[:_NAMED_IN_LOG]), more)
    copies = await together(
        mirror(Place(str(folder)), workdir.manifest, workdir.keys, target, survey.value, attempt.work)
        for target, survey in zip(targets, surveys, strict=True)
    )
    log.info("Working folder %s: %s.", folder, describe(copies))
    return _version(folder, workdir)


def _version(folder: Path, workdir: folders.Workdir) -> Version:
    return {"source": str(folder), "digest": workdir.digest, "commit": workdir.commit}
