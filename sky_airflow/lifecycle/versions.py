"""Seeing to it that a script runs on its own run's code, and that the code holds still meanwhile.

A run keeps the version that it first sent. Only clearing a task, or losing a machine, sends it again.
"""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any, ClassVar

from sky_airflow.clouds.site import Site
from sky_airflow.lifecycle import nodes, workdir
from sky_airflow.lifecycle.attempt import Attempt, Wait
from sky_airflow.lifecycle.jobs import is_submitted
from sky_airflow.lifecycle.workdir import Code, Version
from sky_airflow.spec.cluster import Cluster, Node
from sky_airflow.spec.errors import InputError, JobFailed, SkyError, SourceChanged
from sky_airflow.transport.threads import together

log = logging.getLogger(__name__)

_LONGEST_PAUSE_S = 2.0
#: How often to go back and ask Airflow whether a task that has reserved the folder is still there.
RESERVATION_CHECK_S = 30.0


class FolderWait(Wait):
    """Until the jobs that are using a working folder have ended."""

    worth_holding_s: ClassVar[float] = 2

    node: Node
    task: dict[str, Any]
    source: str | None
    #: Those that were in the way at first. Their successors may run on the very code that the task wants.
    jobs: list[str]
    deadline: float | None = None

    async def run(self, site: Site) -> None:
        (link,) = await nodes.links(site, [self.node])
        pause_s, check_at = 0.05, time.time() + RESERVATION_CHECK_S
        while time.time() < (self.deadline or math.inf):
            await asyncio.sleep(pause_s := min(1.5 * pause_s, _LONGEST_PAUSE_S))
            answer = await link.ask("versions.ask", task=self.task, source=self.source)
            has_changed = set(self.jobs).isdisjoint(answer["jobs"]) if self.jobs else time.time() > check_at
            if answer["turn"] != "wait" or has_changed:
                return


@contextlib.asynccontextmanager
async def using(
    attempt: Attempt, cluster: Cluster, code: Code | None, secrets: dict[str, str], kinds: Sequence[str]
) -> AsyncIterator[Version | None]:
    """The folder holds `code`, or whatever it had, until a job of one of these `kinds` is submitted."""
    if not (code or cluster.is_shared or "run" not in kinds):
        yield None
        return
    part = attempt.within("code")
    try:
        yield await attempt.once("version", lambda: _settle(part, cluster, code, secrets, kinds))
    except (InputError, JobFailed, SourceChanged):
        with contextlib.suppress(SkyError):
            await nodes.ask_all(attempt.site, cluster.nodes[:1], "versions.release", work=attempt.root.work)
        raise


async def _settle(
    attempt: Attempt, cluster: Cluster, code: Code | None, secrets: dict[str, str], kinds: Sequence[str]
) -> Version | None:
    site, memory = attempt.site, attempt.root.done.setdefault("versions", {})
    # A job that is being rejoined needs nothing from the folder, which this worker may no longer have.
    if attempt.may_rejoin and await attempt.once("rejoining", lambda: is_submitted(attempt, cluster, kinds)):
        return (await nodes.ask_all(site, cluster.nodes[:1], "versions.current"))[0]
    task = {
        "work": attempt.root.work,
        "attempt": attempt.id,
        "owner": attempt.owner,
        "clearing": attempt.clearing,
    }
    turn = await attempt.once("turn", lambda: _await_turn(attempt, cluster, code, secrets, task))
    version = turn["version"]
    if code and turn["turn"] == "send":
        earlier = memory.get(code.source) or turn["earlier"] or (None if attempt.clearing else code.earlier)
        pinned = None if turn["refreshes"] else earlier
        if pinned and all(turn["shelved"]):
            await workdir.bring_back(attempt, cluster, turn["shelved"])
            version = pinned
        else:
            version = await workdir.send(
                attempt, cluster, code, secrets, pinned["commit"] if pinned else None
            )
        outranked = await nodes.ask_all(
            site, cluster.nodes, "versions.note", task=task, version=version, keep=bool(kinds)
        )
        if paths := sorted({path for paths in outranked for path in paths}):
            log.warning(
                "A job of this run wrote these, so the working folder's were not sent: %s", ", ".join(paths)
            )
        if earlier and earlier["digest"] != version["digest"]:
            why = (
                "the task was cleared"
                if turn["refreshes"]
                else "a machine that lacked it had to get it from the worker"
            )
            log.warning(
                "The code has changed since this run got %s, and is newer now: %s.", _text(earlier), why
            )
    elif not kinds:
        await nodes.ask_all(site, cluster.nodes[:1], "versions.release", work=task["work"])
    if version:
        memory[version["source"]] = version
        log.info("Code: %s.", _text(version))
    return version


async def _await_turn(
    attempt: Attempt, cluster: Cluster, code: Code | None, secrets: dict[str, str], task: dict[str, Any]
) -> dict[str, Any]:
    head, *others = await nodes.links(attempt.site, cluster.nodes)
    source, finished = code.source if code else None, list[str]()
    task = {**task, "resend": attempt.done.get("resend", False)}
    while True:
        if "waiting" in attempt.done:
            index, jobs = attempt.done["waiting"]
            node, asking = cluster.nodes[index], {**task, "resend": bool(index) or task["resend"]}
            wait = FolderWait(node=node, task=asking, source=source, jobs=jobs, deadline=attempt.deadline)
            await attempt.wait("folder", wait)
            attempt.forget("waiting", "folder")
            attempt.seconds_left()
        turn = await head.ask("versions.reserve", task=task, source=source, finished=finished)
        if turn["turn"] == "send":
            theirs = await together(
                link.ask("versions.begin_change", task=task, turn=turn) for link in others
            )
            changes = [turn.pop("change"), *theirs]
            if busy := [index for index, change in enumerate(changes) if change["jobs"]]:
                # A rank has outlasted the head's. Its task's retry may need the turn in order to end it.
                await head.ask("versions.release", work=task["work"])
                _wait_at(attempt, busy[0], changes[busy[0]]["jobs"], {})
                continue
            earlier = next(filter(None, (change["earlier"] for change in changes)), None)
            return {**turn, "earlier": earlier, "shelved": [change["shelved"] for change in changes]}
        if turn["turn"] == "use":
            theirs = await together(link.ask("versions.current") for link in others if code)
            if all(version == turn["version"] for version in theirs):
                return turn
            task["resend"] = attempt.done["resend"] = True
        elif finished := [
            work for work, owner in turn["tasks"].items() if not attempt.runs.is_under_way(owner)
        ]:
            continue
        elif (
            code and turn["refreshes"] and await _is_current(attempt, cluster, code, secrets, turn["version"])
        ):
            await head.ask("versions.note", task=task, version=turn["version"], keep=False)
        else:
            _wait_at(attempt, 0, turn["jobs"], turn["tasks"])


def _wait_at(attempt: Attempt, index: int, jobs: list[str], tasks: dict[str, dict[str, Any]]) -> None:
    users = jobs or [str(owner.get("task_id")) for owner in tasks.values()]
    log.info("Waiting for %s, since code cannot change while it is in use.", ", ".join(users))
    attempt.done["waiting"] = [index, jobs]


async def _is_current(
    attempt: Attempt, cluster: Cluster, code: Code, secrets: dict[str, str], version: Version | None
) -> bool:
    """Then a cleared task need not wait for the other jobs."""
    today = await attempt.once("today", lambda: workdir.todays(attempt, cluster, code, secrets))
    return version is not None and (version["source"], version["digest"]) == (
        today["source"],
        today["digest"],
    )


def _text(version: Version) -> str:
    commit = f"commit {version['commit'][:12]}" if version["commit"] else "no commit"
    return f"{version['source']} ({commit}, digest {version['digest'][:12]})"
