"""The one rule for deleting a disk: which declared outputs are not proven to be saved.

An output is released if its files on every node match what a sync has saved, if the DAG chose not to save
it, or if its job failed and left nothing there. After a successful job, a save must also have found it.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from sky_airflow.lifecycle import nodes
from sky_airflow.lifecycle.attempt import Attempt
from sky_airflow.runner.job import FINAL_STATES, run_of
from sky_airflow.spec.cluster import Node

Row = dict[str, Any]


@dataclass(frozen=True)
class Claim:
    """One output of one job, as each node reports it."""

    rows: list[tuple[Node, Row]]
    published: frozenset[str]

    def __getitem__(self, key: str) -> Any:
        """What all the nodes say alike."""
        return self.rows[0][1][key]

    @property
    def key(self) -> tuple[str, str]:
        return self["job"], self["sync"]

    @property
    def is_live(self) -> bool:
        return any(row["state"] not in FINAL_STATES for _, row in self.rows)

    @property
    def succeeded(self) -> bool:
        working = [row for _, row in self.rows if not row["standby"]] or [row for _, row in self.rows]
        return all(row["exit_code"] == 0 for row in working)

    @property
    def unsaved(self) -> list[tuple[Node, Row]]:
        places = ((node, place) for node, row in self.rows for place in row["places"])
        return [
            (node, place)
            for node, place in places
            if place["unsaved"] or set(place["awaits"]) - self.published
        ]

    @property
    def is_unaccounted_for(self) -> bool:
        """No save has found it since its job succeeded, so it may lie under another name."""
        rows = [row for _, row in self.rows]
        with_files = [row for row in rows if row["places"]]
        is_left_over = bool(with_files) and all(row["left_over"] for row in with_files)
        return (
            self.succeeded
            and any(row["expected"] for row in rows)
            and (is_left_over or not any(row["confirmed"] for row in rows))
        )

    @property
    def must_be_sought(self) -> bool:
        """For one that is held: what lies at its path is saved, or was there before the jobs."""
        is_new = any(place["is_new"] for _, place in self.unsaved)
        return not self.unsaved or (self.is_unaccounted_for and not is_new)

    def expiry(self, reap_after: float) -> float | None:
        if self.succeeded or self.is_live:
            return None
        return max(row["ended"] for _, row in self.rows) + reap_after


@dataclass(frozen=True)
class Verdict:
    held: list[Claim] = field(default_factory=list)
    released: list[Claim] = field(default_factory=list)
    #: Why mounts have writes that their buckets lack.
    stuck_mounts: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        """Whether anything stands against deleting the disks."""
        return bool(self.held or self.stuck_mounts)

    @property
    def is_precious(self) -> bool:
        return bool(self.stuck_mounts) or any(claim.succeeded or claim.is_live for claim in self.held)

    def only(self, wanted: Callable[[Claim], bool]) -> "Verdict":
        return replace(self, held=list(filter(wanted, self.held)))

    def of_run(self, run: str) -> "Verdict":
        return self.only(lambda claim: run_of(claim["owner"]) == run)


async def judge(attempt: Attempt, members: Sequence[Node]) -> Verdict:
    reports = await nodes.ask_all(attempt.site, members, "outputs.report")
    published = frozenset(name for report in reports for name in report["published"])
    claims: dict[tuple[str, str], Claim] = {}
    for node, report in zip(members, reports, strict=True):
        for row in report["outputs"]:
            claims.setdefault((row["job"], row["sync"]), Claim([], published)).rows.append((node, row))
    verdict, declined = Verdict(), []
    for claim in claims.values():
        expiry = claim.expiry(attempt.site.settings.reap_after)
        if not (claim.is_live or claim.unsaved or claim.is_unaccounted_for) or (
            expiry and expiry < time.time()
        ):
            verdict.released.append(claim)
        elif not claim.is_live and attempt.runs.declined(claim["owner"], claim["task"], claim["item"]):
            declined.append(claim)
        else:
            verdict.held.append(claim)
    # Only a task of that DAG can see its choice, and the next to ask may be the reaper.
    await release(attempt, members, declined)
    return verdict


async def release(attempt: Attempt, members: Sequence[Node], claims: Sequence[Claim]) -> None:
    if claims:
        await nodes.ask_all(attempt.site, members, "outputs.release", outputs=[claim.key for claim in claims])
