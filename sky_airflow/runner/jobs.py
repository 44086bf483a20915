"""What a worker can ask about a node's jobs. Every operation may be repeated."""

from __future__ import annotations

import contextlib
import json
import select
import socket
import subprocess
import time
from typing import Any

from . import files
from .job import FINAL_STATES, Job
from .node import NodeFolder, update
from .processes import end_all, runner_command
from .wire import Refusal, Reply

READ_BYTES = 1 << 20
_UNFINISHED_LINE_WAIT_S = 1.0


def every_job(node: NodeFolder) -> list[Job]:
    return [Job(path) for path in node.section("jobs").iterdir() if not path.name.startswith(".")]


def in_workspace(node: NodeFolder) -> list[Job]:
    """Those that have used the working folder since its present DAG run took it."""
    own = (job for job in every_job(node) if not job.is_displaced)
    return [job for job in own if job.spec.get("workspace", "") == node.workspace]


def submit(
    node: NodeFolder, spec: dict[str, Any], script: str | None, secrets: dict[str, str], renewed: bool = True
) -> bool:
    """Start the job unless its id is known, after ending any earlier attempt at the same work.

    Returns False, having done nothing, if the node holds grants that have not been `renewed`.
    """
    if not renewed and (node.path / "wishes").exists():
        return False
    if not (node.section("jobs") / spec["id"]).exists():
        _start(node, spec, script, secrets)
    if spec.get("reserved_by") and (node.workspace_path / "workspace.json").exists():
        from .versions import release

        release(node, spec["reserved_by"])  # From here on, the job itself keeps the code from changing.
    return True


def _start(node: NodeFolder, spec: dict[str, Any], script: str | None, secrets: dict[str, str]) -> None:
    supersede(node, spec["id"])
    if node.record.get("state") == "stopped":  # Teardown kept it, and the reaper would take it.
        update(node, {"state": "running", "stopped_at": None, "keep": False, "holds": "unchecked"})
    if (node.path / "mounts").exists():
        from .mounts import restore

        restore(node)
    spec = {**spec, "workspace": node.workspace}
    request = json.dumps({"node": node.address, "spec": spec, "script": script, "secrets": secrets})
    done = subprocess.run(runner_command("supervisor"), input=request, capture_output=True, text=True)
    if done.stdout != "claimed\n":
        raise Refusal("The job could not be submitted: " + done.stderr.strip().rpartition("\n")[2])


def supersede(node: NodeFolder, job_id: str) -> None:
    """End the other attempts at this work."""
    work = job_id.rpartition(".")[0]
    attempts = [job.path.name for job in every_job(node) if job.work == work]
    cancel(node, [attempt for attempt in attempts if attempt != job_id], leftovers=True)


def retire(node: NodeFolder, job_id: str) -> None:
    """Free the id of a job that lost a machine, so that it can start again on that machine's disk."""
    cancel(node, [job_id], leftovers=True)
    folder = node.section("jobs") / job_id
    if folder.exists():
        folder.rename(folder.with_name(f"{job_id}_lost{time.time_ns()}"))


def predates_boot(node: NodeFolder, job_id: str) -> bool:
    return _existing(node, job_id).predates_boot()


def tell(node: NodeFolder, job_id: str, order: str) -> None:
    _existing(node, job_id).tell(order)


def cancel(node: NodeFolder, job_ids: list[str], leftovers: bool = False) -> None:
    """Return once the jobs' processes are gone. `leftovers` includes those of jobs that succeeded."""
    known = [Job(node.section("jobs") / job_id) for job_id in job_ids]
    jobs = [job for job in known if job.path.exists() and job.is_supervised()]
    jobs = [job for job in jobs if leftovers or job.saved_state()["state"] not in FINAL_STATES]
    for job in jobs:
        job.tell("cancel")
    for job in known:
        if job in jobs:
            job.wait_until_ended(leftovers)
        elif job.path.exists():
            job.state()
            if job.spec.get("gang"):  # What other ranks started here has no supervisor.
                end_all(job.marker)


def listing(node: NodeFolder) -> list[dict[str, Any]]:
    shown = ("kind", "owner", "detached", "service", "ports", "gpus", "submitted")
    rows = []
    for job in every_job(node):
        spec, state = job.spec, job.state()
        rows.append(
            {
                **{key: spec.get(key) for key in shown},
                **{key: state.get(key) for key in ("state", "exit_code", "started", "ended", "devices")},
                "id": job.path.name,
                "folder": str(job.path),
            }
        )
    return sorted(rows, key=lambda row: row["submitted"] or 0)


def read(
    node: NodeFolder, job_id: str, reader: str | None, offset: int, seen: dict[str, Any] | None
) -> Reply:
    """Block until the log has more than `offset` or the state differs from `seen`, and return both.

    Asking for an offset confirms all before it. That is remembered for a named `reader`, so that
    a triggerer that takes over from a dead one carries on where it stopped.
    """
    job = _existing(node, job_id)
    if reader:
        cursor = job.path / f"cursor-{reader}"
        remembered = files.load(cursor).get("offset", 0)
        if seen is None:
            offset = max(offset, remembered)
        if offset > remembered:
            with contextlib.suppress(OSError):
                files.save(cursor, {"offset": offset})
    bell = job.connect()
    impatient_at = None
    try:
        while True:
            # The state is read first: once it is final, the log is whole.
            state = job.saved_state() if bell else _existing(node, job_id).state()
            with open(job.path / "log", "rb") as log:
                log.seek(offset)
                data = log.read(READ_BYTES)
            ended = state["state"] in FINAL_STATES and len(data) < READ_BYTES
            lines = data[: max(data.rfind(b"\n"), data.rfind(b"\r")) + 1]
            if data and impatient_at is None:
                impatient_at = time.monotonic() + _UNFINISHED_LINE_WAIT_S
            patience = None if impatient_at is None else max(0, impatient_at - time.monotonic())
            if ended or (not lines and (patience == 0 or len(data) == READ_BYTES)):
                lines = data
            if lines or ended or state != seen or not bell:
                return Reply({"state": state, "offset": offset + len(lines), "ended": ended}, lines)
            if select.select([bell], [], [], patience)[0] and not _hear(bell):
                bell.close()
                bell = None
    finally:
        if bell:
            bell.close()


def _existing(node: NodeFolder, job_id: str) -> Job:
    job = Job(node.section("jobs") / job_id)
    if not job.path.exists():
        raise Refusal(f"This node has no job {job_id}.", "gone")
    return job


def _hear(bell: socket.socket) -> bool:
    try:
        return bool(bell.recv(4096))
    except ConnectionError:
        return False
