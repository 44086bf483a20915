"""Putting the working folder on every node."""

import asyncio
import logging
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from sky_airflow.lifecycle import nodes
from sky_airflow.lifecycle.attempt import Attempt
from sky_airflow.lifecycle.jobs import Job, is_submitted, run_job
from sky_airflow.lifecycle.worker_copy import until_stable
from sky_airflow.runner.mirror import split_keys
from sky_airflow.spec.cluster import Cluster
from sky_airflow.spec.errors import InputError, SourceChanged
from sky_airflow.spec.sync import describe
from sky_airflow.transport import workdir as folders
from sky_airflow.transport.copy import RECEIPT, Place, mirror
from sky_airflow.transport.threads import in_thread, together

log = logging.getLogger(__name__)

#: A folder on the worker, or a git `url` and `ref`.
Source = Path | Mapping[str, Any]

_NAMED_IN_LOG = 10

# The URL and ref arrive as variables, so they are never read as shell text or as options.
_CHECKOUT = r"""
set -e
command -v git >/dev/null || { echo "A git workdir needs git on the node."; exit 1; }
export GIT_TERMINAL_PROMPT=0
if [ -n "$GIT_TOKEN" ]; then
  export GIT_CONFIG_COUNT=1 GIT_CONFIG_KEY_0=credential.helper
  export GIT_CONFIG_VALUE_0='!echo username=x-access-token; echo "password=$GIT_TOKEN"; :'
fi
git -c init.defaultBranch=main init -q
git config -- remote.origin.url "$SKY_GIT_URL"
git config remote.origin.fetch '+refs/heads/*:refs/remotes/origin/*'
if git fetch -q --tags --force -- origin "$SKY_GIT_REF" 2>/dev/null; then
  commit=$(git rev-parse 'FETCH_HEAD^{commit}')
else  # A short commit id cannot be fetched by name.
  git fetch -q --tags --force origin
  commit=$(git rev-parse -q --verify "$SKY_GIT_REF^{commit}") ||
    { echo "There is no ref $SKY_GIT_REF."; exit 1; }
fi
undoes=$(git status --porcelain --untracked-files=no | grep -q . && echo true || echo false)
git checkout -q --force --detach "$commit"
git submodule -q update --init --recursive
echo "Checked out $commit."
printf '{"commit": "%s", "undid_edits": %s}' "$commit" "$undoes" > "$SKY_RESULT"
"""


async def send_workdir(
    attempt: Attempt, cluster: Cluster, source: Source, secrets: dict[str, str], kinds: Iterable[str]
) -> str:
    """Returns a digest of the folder's contents, or the commit. `kinds` are the jobs that will follow.

    Where this undoes an edit, setup may have made it, and so is not skipped next time.
    """
    if isinstance(source, Path):
        return await attempt.once(
            "workdir", lambda: until_stable(lambda: _send_folder(attempt, cluster, source, kinds))
        )
    return await attempt.once("workdir", lambda: _check_out(attempt, cluster, source, secrets))


async def _check_out(
    attempt: Attempt, cluster: Cluster, source: Mapping[str, Any], secrets: dict[str, str]
) -> str:
    job = Job("checkout", [_CHECKOUT] * len(cluster.nodes), _git_envs(source), secrets)
    results = [state["result"] for state in (await run_job(attempt, cluster, job)).states]
    edited = [node for node, result in zip(cluster.nodes, results, strict=True) if result["undid_edits"]]
    await nodes.ask_all(attempt.site, edited, "marks.forget_setups")
    if len({result["commit"] for result in results}) > 1:
        raise SourceChanged("The ref moved while the nodes were fetching it.")
    return results[0]["commit"]


async def _send_folder(attempt: Attempt, cluster: Cluster, folder: Path, kinds: Iterable[str]) -> str:
    links = await nodes.links(attempt.site, cluster.nodes)
    targets = [Place(".", link) for link in links]
    # Connecting, reading the folder here and looking at it there all overlap.
    surveys, rejoining, workdir = await asyncio.gather(
        together(target.do("survey", token=attempt.work, receipt=RECEIPT) for target in targets),
        is_submitted(attempt, cluster, kinds),
        in_thread(folders.read, folder),
    )
    if rejoining:  # The job may have changed its files, which must not be put back.
        return workdir.digest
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
    return workdir.digest


def _git_envs(source: Mapping[str, Any]) -> dict[str, str]:
    url, ref = str(source.get("url") or ""), str(source.get("ref") or "HEAD")
    if not url or source.keys() - {"url", "ref"} or "-" in (url[0], ref[0]):
        raise InputError("A git workdir is {'url': ..., 'ref': ...}, where ref is a branch, tag or commit.")
    if re.match(r"(?i)https?://[^/]*@", url):
        raise InputError(
            "The workdir's URL holds a login. Pass it as secrets={'GIT_TOKEN': '<Variable>'} instead."
        )
    return {"SKY_GIT_URL": url, "SKY_GIT_REF": ref}
