"""Following the task logs of an Airflow on this disk."""

import contextlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sky_airflow.lifecycle import log_groups


@dataclass(frozen=True)
class Line:
    timestamp: str
    task_id: str
    text: str
    is_error: bool


class TaskLogs:
    """What the operators, their jobs and their triggers say in one DAG run, less Airflow's own chatter."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        #: By inode, since a trigger's log is renamed when its task defers again.
        self._offsets: dict[int, int] = {}

    def new_lines(self) -> list[Line]:
        lines = [
            line
            for file in self.folder.glob("task_id=*/*.log")
            for record in self._new_records(file)
            if (line := _line(file.parent.name.removeprefix("task_id="), record))
        ]
        return sorted(lines, key=lambda line: line.timestamp)

    def _new_records(self, file: Path) -> Iterator[dict[str, Any]]:
        with contextlib.suppress(FileNotFoundError), file.open("rb") as stream:
            inode = os.fstat(stream.fileno()).st_ino
            stream.seek(self._offsets.get(inode, 0))
            while (raw := stream.readline()).endswith(b"\n"):  # Anything else is still being written.
                self._offsets[inode] = stream.tell()
                yield json.loads(raw)


def _line(task_id: str, record: dict[str, Any]) -> Line | None:
    timestamp = record.get("timestamp", "")
    if errors := record.get("error_detail"):
        return Line(timestamp, task_id, errors[0]["exc_value"] or errors[0]["exc_type"], is_error=True)
    logger = record.get("logger", "")
    if "sky_airflow" in logger and logger != log_groups.log.name:
        return Line(timestamp, task_id, str(record["event"]), is_error=False)
    return None
