"""A job's folder.

job.json     what was submitted, less the secrets
state.json   how far it is; only its supervisor writes this, for as long as it lives
socket       answers while the supervisor lives, and sends a byte whenever there is news
script.sh, rerun.sh, log, result.json, metrics.jsonl
released.json   those of its outputs that need no proof any more
killings.json   the files whose writers were killed in the middle of a save, and when
displaced       there once another DAG run has taken over its working folder
admit, go, release, cancel, done-<rank>   empty files through which the supervisor is told what to do
"""

from __future__ import annotations

import contextlib
import functools
import os
import socket
import time
from pathlib import Path
from typing import Any, Iterator

from . import files, processes

FINAL_STATES = ("succeeded", "failed", "cancelled", "timed_out", "lost")


@contextlib.contextmanager
def socket_address(folder: Path) -> Iterator[str]:
    """A short name for the folder's socket, since such names end at 108 bytes."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{descriptor}/socket"
    finally:
        os.close(descriptor)


class Job:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.marker = str(path)
        self.killings = path / "killings.json"

    @functools.cached_property
    def spec(self) -> dict[str, Any]:
        return files.load(self.path / "job.json")

    @property
    def work(self) -> str:
        """An id is the work's name, a dot, the attempt, a dash and a mark of the job's nodes."""
        return self.path.name.rpartition(".")[0]

    @property
    def attempt(self) -> str:
        return self.path.name.rpartition(".")[2].rpartition("-")[0]

    @property
    def nodes(self) -> str:
        return self.path.name.rpartition("-")[2].partition("_")[0]

    @property
    def is_displaced(self) -> bool:
        return (self.path / "displaced").exists()

    def is_live(self) -> bool:
        return self.state()["state"] not in FINAL_STATES

    def is_writing(self) -> bool:
        """Whether its script may be changing outputs. A service is taken only to read them."""
        return not self.spec.get("service") and self.state()["state"] == "running"

    def ending(self) -> dict[str, Any]:
        """How its script ended, which is known before its last upload. Empty until then."""
        state = self.state()
        return state if state["state"] in FINAL_STATES else state.get("ending", {})

    def connect(self) -> socket.socket | None:
        """A connection to the supervisor, which also wakes it. None if it is dead."""
        connection = socket.socket(socket.AF_UNIX)
        try:
            with socket_address(self.path) as address:
                connection.connect(address)
        except (ConnectionError, FileNotFoundError):
            connection.close()
            return None
        return connection

    def is_supervised(self) -> bool:
        connection = self.connect()
        if connection:
            connection.close()
        return connection is not None

    def saved_state(self) -> dict[str, Any]:
        return files.load(self.path / "state.json") or {"state": "starting"}

    def state(self) -> dict[str, Any]:
        """The true state. A job whose supervisor died is ended here, since nobody could record its exit."""
        state = self.saved_state()
        if state["state"] in FINAL_STATES or self.is_supervised():
            return state
        state = self.saved_state()
        if state["state"] not in FINAL_STATES:
            processes.end_all(self.marker)
            rebooted = self.predates_boot()
            cause = "the machine restarted" if rebooted else "the runner was killed"
            state = {**state, "state": "lost", "problem": cause, "rebooted": rebooted, "ended": time.time()}
            with contextlib.suppress(OSError):
                files.save(self.path / "state.json", state)
        return state

    def predates_boot(self) -> bool:
        return self.spec.get("boot") != boot_id()

    def tell(self, order: str) -> None:
        (self.path / order).touch()
        self.is_supervised()

    def was_told(self, order: str) -> bool:
        return (self.path / order).exists()

    def wait_until_ended(self, leftovers: bool) -> None:
        """Wait until the script's processes are gone and, with `leftovers`, the supervisor too."""
        connection = self.connect()
        if connection:
            with connection, contextlib.suppress(ConnectionError):
                while (leftovers or not self.saved_state().get("cleared")) and connection.recv(4096):
                    pass
        if not self.is_supervised():
            self.state()


def run_of(owner: dict[str, Any] | None) -> str:
    return "/".join(str((owner or {}).get(key)) for key in ("dag_id", "run_id"))


def boot_id() -> str:
    """Changes when the machine, or the container that stands for one, starts again."""
    kernel = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    try:
        init_started = int(Path("/proc/1/stat").read_bytes().rpartition(b") ")[2].split()[19])
    except OSError:  # Hosts with hidepid do not show init.
        return kernel
    return f"{kernel}-{init_started}"
