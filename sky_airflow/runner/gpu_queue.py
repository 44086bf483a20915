"""The line in which jobs wait for one machine's GPUs, whichever cluster they belong to."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import Any

from . import files
from .job import FINAL_STATES, Job


def take(folder: Path, job: Job, count: float, usable: list[int]) -> list[int] | None:
    """Join the line if need be. Returns the job's devices once they are free and it is its turn."""
    folder.mkdir(parents=True, exist_ok=True)
    # Hosts can share a home folder, so each has a line of its own.
    path = folder / f"{os.uname().nodename}.json"
    with files.locked(path.with_suffix(".lock")):
        before = files.load(path).get("line", [])
        if _waits_behind_another(before, job, usable):
            return None
        line = [dict(place) for place in before if _is_active(place)]
        mine = next((place for place in line if place["job"] == str(job.path)), None)
        if mine is None:
            mine = {"job": str(job.path), "count": count, "usable": usable, "devices": None}
            line.append(mine)
        if not _waits_behind_another(line, job, usable):
            load = {
                device: sum(min(1, place["count"]) for place in line if device in (place["devices"] or ()))
                for device in usable
            }
            # Fullest first, so that fractions share a card and leave whole ones free.
            free = sorted((d for d in usable if load[d] + min(1, count) <= 1.0001), key=lambda d: -load[d])
            if len(free) >= math.ceil(count):
                mine["devices"] = sorted(free[: math.ceil(count)])
        if line != before:
            files.save(path, {"line": line})
        return mine["devices"]


def _waits_behind_another(line: list[dict[str, Any]], job: Job, usable: list[int]) -> bool:
    """Asks only as many jobs as it must, since everyone in a long line does this all the time."""
    paths = [place["job"] for place in line]
    ahead = line[: paths.index(str(job.path))] if str(job.path) in paths else []
    rivals = (
        place for place in reversed(ahead) if place["devices"] is None and set(place["usable"]) & set(usable)
    )
    return any(map(_is_active, rivals))


def _is_active(place: dict[str, Any]) -> bool:
    job = Job(Path(place["job"]))
    # Asking for a dead supervisor's state also ends what it left on the GPU.
    return job.path.exists() and job.state()["state"] not in (*FINAL_STATES, "finishing")
