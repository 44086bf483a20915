"""Starting a job's processes, and finding and ending all of them."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from typing import Any, Callable

MARKER = "SKY_JOB_MARKER"
#: The job's id, for what it starts on other nodes. sshd commonly accepts no variables but LC_*.
GUEST_MARKER = "LC_SKY_JOB"
GRACE_S = 5
_PR_SET_CHILD_SUBREAPER = 36


def runner_command(module: str, *arguments: str) -> list[str]:
    """Runs the `main` of another module of this version of the runner."""
    return [sys.executable, "-IS", sys.path[0], module, *arguments]


def hold_back_sigterm() -> None:
    """It stays pending, so that its sender can be looked up. Call this before starting any thread."""
    signal.signal(signal.SIGTERM, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def asked_to_stop_by() -> int | None:
    """The id of the first process that sent us SIGTERM. In a shutdown that is init, whose id is 1."""
    told = signal.sigtimedwait([signal.SIGTERM], 0)
    return told.si_pid if told else None


class Child:
    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self.process = process
        self.ended = threading.Event()
        self.exit_code: int | None = None

    def end(self) -> None:
        """Kill its process group, and wait for it."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.ended.wait()


class Family:
    """This process's descendants. Orphans are handed to us, so that no daemon can slip away."""

    def __init__(self, on_exit: Callable[[], None]) -> None:
        import ctypes  # Only supervisors pay for this import.

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self._on_exit = on_exit
        self._children: dict[int, Child] = {}
        self._spawned = threading.Condition()
        self.empty = threading.Event()
        threading.Thread(target=self._reap, daemon=True).start()

    def spawn(self, argv: list[str], **options: Any) -> Child:
        with self._spawned:
            held = signal.pthread_sigmask(signal.SIG_SETMASK, [])  # The child would inherit it.
            try:
                process = subprocess.Popen(argv, stdin=subprocess.DEVNULL, start_new_session=True, **options)
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, held)
            child = Child(process)
            self._children[child.process.pid] = child
            self.empty.clear()
            self._spawned.notify()
        return child

    def _reap(self) -> None:
        while True:
            try:
                pid, status = os.wait()
            except ChildProcessError:
                with self._spawned:
                    if not self._children:
                        self.empty.set()
                        self._on_exit()
                        self._spawned.wait()
                continue
            with self._spawned:
                child = self._children.pop(pid, None)
            if child:
                signalled = os.WIFSIGNALED(status)
                child.exit_code = 128 + os.WTERMSIG(status) if signalled else os.WEXITSTATUS(status)
                child.process.returncode = child.exit_code
                child.ended.set()
                self._on_exit()


def end_all(marker: str, ancestor: int | None = None) -> list[int]:
    """End every process that carries `marker` or descends from `ancestor`. Returns the survivors."""
    members = _members(marker, {ancestor} if ancestor else set())
    _send(members, signal.SIGTERM)
    started = time.monotonic()
    while members and time.monotonic() - started < 3 * GRACE_S:
        time.sleep(0.02)
        if time.monotonic() - started > GRACE_S:
            _send(members, signal.SIGKILL)
        members = _members(marker, {*members, ancestor} if ancestor else set(members))
    return sorted(members)


def _members(marker: str, known: set[int]) -> list[int]:
    """Parents come first: a script that saw its command end would go on to the next one."""
    own, guest = f"{MARKER}={marker}\0".encode(), f"{GUEST_MARKER}={os.path.basename(marker)}\0".encode()
    children: dict[int, list[int]] = {}
    found = set()
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(OSError, ValueError):
            with open(f"/proc/{pid}/stat", "rb") as file:
                state, parent = file.read().rpartition(b") ")[2].split()[:2]
            if state == b"Z":
                continue
            children.setdefault(int(parent), []).append(pid)
            if pid in known:
                found.add(pid)
                continue
            with open(f"/proc/{pid}/environ", "rb") as file:
                variables = file.read()
            if own in variables or (guest in variables and MARKER.encode() not in variables):
                found.add(pid)
    unvisited = list(found)
    while unvisited:
        offspring = set(children.get(unvisited.pop(), ())) - found
        found |= offspring
        unvisited += offspring
    parents = {pid: parent for parent, pids in children.items() for pid in pids}

    def depth(pid: int) -> int:
        ancestors = set()
        while pid in found and pid not in ancestors:  # Ids are reused, so there could be a circle.
            ancestors.add(pid)
            pid = parents[pid]
        return len(ancestors)

    return sorted(found - {os.getpid()}, key=depth)


def _send(pids: list[int], number: int) -> None:
    for pid in pids:
        try:
            os.kill(pid, number)
        except ProcessLookupError:
            pass
        except PermissionError:  # The job started it through sudo.
            with contextlib.suppress(OSError):
                subprocess.run(["sudo", "-n", "kill", f"-{int(number)}", str(pid)], capture_output=True)
