"""What a DAG run has done to its working folder, which no later sending of code may undo."""

from __future__ import annotations

import functools
import math
import os
import stat
import subprocess

from . import mirror, workspaces
from .contents import TICK_S
from .jobs import in_workspace
from .node import NodeFolder
from .patterns import Matcher, split_local_glob

_MOST_NAMED = 10


class Edits:
    """Paths start at the working folder. What setup edits is undone, since setup then runs again."""

    def __init__(self, node: NodeFolder) -> None:
        self._node, self._root = node, str(node.workdir)
        self._spans: dict[bool, list[tuple[float, float]]] = {True: [], False: []}
        self._outputs: list[tuple[str, Matcher]] = []
        for job in in_workspace(node):
            state, kind = job.saved_state(), job.spec.get("kind")
            if "started" in state and kind in ("run", "setup", "post_setup"):
                span = (state["started"] - TICK_S, state.get("ended", math.inf))
                self._spans[kind == "run"].append(span)
                for output in job.spec.get("outputs", []):
                    top, patterns = split_local_glob(
                        node.resolve(output["path"] or "."), output.get("patterns")
                    )
                    self._outputs.append((top.rstrip("/"), Matcher(patterns)))
        record = workspaces.read(node)
        self._first_job = min((start for start, _ in self._spans[True]), default=math.inf)
        self._first_sent, self._refreshing = record.get("first_sent", math.inf), record.get("refreshing")
        self.are_possible = bool(self._spans[True])

    def stand_at(self, path: str) -> bool:
        """For a file that has changed here while the code has not. An inbound sync's change stands too."""
        if not os.path.lexists(f"{self._root}/{path}"):
            return self._is_output(path)
        return self._changed_since(path, min(self._first_job, self._first_sent - TICK_S))

    def outrank_code_at(self, path: str) -> bool:
        """For a file that has changed on both sides. Clearing asks for new code, but for no old model."""
        outranks = self._changed_since(path, self._first_job) and (
            not self._refreshing or self._is_output(path)
        )
        if outranks:
            with workspaces.changing(self._node) as record:
                record["outranked"] = sorted({*record.get("outranked", []), path})[:_MOST_NAMED]
        return outranks

    def is_prepared(self, file: str) -> bool:
        """Whether the file at this absolute path came with the code, or was made by setup."""
        path = os.path.relpath(file, os.path.realpath(self._root))
        changed = os.lstat(file).st_ctime
        return (
            path in self._code
            or path.startswith(".git/")
            or any(start <= changed <= end for start, end in self._spans[False])
        )

    @functools.cached_property
    def _code(self) -> set[str]:
        sent = set(mirror.placed(str(self._node.section("mirrors") / "workdir")))
        if not sent and os.path.exists(f"{self._root}/.git"):
            return set(
                os.fsdecode(subprocess.check_output(["git", "ls-files", "-z"], cwd=self._root)).split("\0")
            )
        return sent

    def _changed_since(self, path: str, moment: float) -> bool:
        try:
            status = os.lstat(f"{self._root}/{path}")
        except OSError:
            return False
        by_job, by_setup = (
            any(start <= status.st_ctime <= end for start, end in self._spans[is_job])
            for is_job in (True, False)
        )
        return not stat.S_ISDIR(status.st_mode) and status.st_ctime >= moment and (by_job or not by_setup)

    def _is_output(self, path: str) -> bool:
        file = f"{self._root}/{path}"
        return any(
            file == top or (file.startswith(top + "/") and wanted(file[len(top) + 1 :]))
            for top, wanted in self._outputs
        )
