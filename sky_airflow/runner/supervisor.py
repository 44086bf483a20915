"""The detached process that sees one job through on one node."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import sys
import threading
import time
from pathlib import Path
from typing import Any, Callable

from . import activity, files, gpu_queue, processes
from .bell import Bell
from .execution import Execution, storable
from .job import Job, boot_id, socket_address
from .log import Log
from .node import NodeFolder, root

PORT_LIMIT_S = 600
_RESERVE_BYTES = 64 << 10


def main() -> None:
    """Claim the job described on standard input, answer with one line, and go on in the background."""
    request = json.load(sys.stdin)
    if os.fork():
        os._exit(0)
    os.setsid()
    os.chdir("/")
    processes.hold_back_sigterm()
    node = NodeFolder(request["node"])
    job = Job(node.section("jobs") / request["spec"]["id"])
    listener = _claim(
        job, {**request["spec"], "submitted": time.time(), "boot": boot_id()}, request["script"]
    )
    print("claimed", flush=True)
    for stream in (0, 1, 2):
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)
    if listener:
        Supervisor(node, job, request["secrets"], listener).run()


def _claim(job: Job, spec: dict[str, Any], script: str | None) -> socket.socket | None:
    """Make the job's folder appear whole and already supervised. Of two submits, one rename wins."""
    draft = job.path.with_name(f".{job.path.name}.{os.getpid()}")
    draft.mkdir()
    try:
        files.save(draft / "job.json", spec)
        if script is not None:
            (draft / "script.sh").write_bytes(os.fsencode(script))
        (draft / "log").touch()
        # Given up at the end, so that a job that fills the disk still gets its exit recorded.
        (draft / "reserve").write_bytes(os.urandom(_RESERVE_BYTES))
        listener = socket.socket(socket.AF_UNIX)
        with socket_address(draft) as address:
            listener.bind(address)
        listener.listen(128)
        os.rename(draft, job.path)
    except OSError:
        files.remove_tree(draft)
        if job.path.exists():
            return None
        raise
    return listener


class _Stop(Exception):
    def __init__(self, state: str, problem: str | None = None) -> None:
        self.state, self.problem = state, problem


class Supervisor:
    def __init__(self, node: NodeFolder, job: Job, secrets: dict[str, str], listener: socket.socket) -> None:
        self.node, self.job, self.spec = node, job, job.spec
        self.state: dict[str, Any] = {"state": "starting"}
        self.wake = threading.Event()
        self.bell = Bell(listener, on_connect=self.wake.set)
        self.log = Log(job.path / "log", list(secrets.values()), on_write=self.bell.ring)
        self.execution = Execution(node, job, secrets, self.log, on_exit=self.wake.set)
        self.deadline = time.monotonic() + (self.spec.get("timeout_s") or float("inf"))

    def run(self) -> None:
        with contextlib.ExitStack() as held:
            try:
                ending = self._perform(held)
            except _Stop as stop:
                ending = {"state": stop.state, "problem": stop.problem}
            except Exception as error:
                ending = {"state": "failed", "problem": f"the runner could not start it: {error}"}
            self._finish(ending)
        self._mind_leftovers()

    def _perform(self, held: contextlib.ExitStack) -> dict[str, Any]:
        once = self.spec.get("once")
        if once:
            # Setups on one node take turns, so that the second can see that the first did its work.
            self._wait(lambda: self._try_lock(held), poll_s=0.1)
            receipt = self.node.section("setups") / once["key"]
            if files.load(receipt).get("fingerprint") == once["fingerprint"]:
                return {"state": "succeeded", "exit_code": 0, "skipped": True}
            files.save(receipt, {})
        devices = self._await_turn()
        if self.spec.get("module") or (self.job.path / "script.sh").exists():
            if not self.spec.get("service"):
                held.enter_context(activity.busy())
            exit_code = self._execute(devices)
        else:  # This rank only holds its GPUs for the ranks that have a script.
            self.execution.enter_users_shell()
            self.execution.start_uploads()
            self._publish(state="running", started=time.time(), standby=True)
            self._wait(lambda: self.job.was_told("release") or self._peers_have_succeeded())
            exit_code = 0
        # A script may well save its state and exit with 0 when it is told to stop.
        sender = processes.asked_to_stop_by()
        if sender == 1 or (exit_code and sender is not None):
            return {"state": "lost", "problem": "the machine shut down", "rebooted": True}
        if exit_code:
            return {"state": "failed", "exit_code": exit_code}
        if torn := self.execution.torn_files():
            return {"state": "failed", "problem": f"a process was killed while it was saving {torn[0]}"}
        if once:
            files.save(self.node.section("setups") / once["key"], once)
        return {"state": "succeeded", "exit_code": 0}

    def _peers_have_succeeded(self) -> bool:
        working = [peer["rank"] for peer in self.spec.get("peers", ()) if peer["works"]]
        return bool(working) and all(self.job.was_told(f"done-{rank}") for rank in working)

    def _try_lock(self, held: contextlib.ExitStack) -> bool:
        try:
            held.enter_context(files.locked(self.node.path / "setup.lock", wait=False))
        except BlockingIOError:
            return False
        return True

    def _await_turn(self) -> list[int]:
        """Wait for GPUs. In a gang, the watcher admits the nodes one by one and then starts them all."""
        count, gang = self.spec.get("gpus"), self.spec.get("gang")
        if not count:
            return []
        if gang:
            self._publish(state="held")
            self._wait(lambda: self.job.was_told("admit"))
        record = self.node.record
        line = Path(record.get("gpu_queue") or root() / "gpu-queue")

        def take() -> list[int] | None:
            return gpu_queue.take(line, self.job, count, record["devices"])

        devices = take()
        if devices is None:
            self._publish(state="queued")
            self.log.note(f"Waiting for {count:g} GPU(s), which other jobs hold or asked for first.")
        while devices is None:
            self._check_orders()
            time.sleep(0.2)
            devices = take()
        self._publish(state="ready", devices=devices)
        if gang:
            self._wait(lambda: self.job.was_told("go"))
        return devices

    def _execute(self, devices: list[int]) -> int:
        execution, ports = self.execution, self.spec.get("ports", [])
        for port in filter(self._answers, ports):
            raise _Stop("failed", f"port {port} is already in use")
        execution.enter_users_shell()
        installer = execution.start_installer()
        if installer:
            self._wait(installer.ended.is_set)
            if installer.exit_code:
                raise _Stop("failed", "a tool that it calls could not be installed")
            execution.enter_users_shell()
        self._check_orders()
        # On disk first, since a job with no start is taken to have written nothing.
        self.state["started"] = time.time()
        files.save(self.job.path / "state.json", self.state)
        child = execution.start_module() if self.spec.get("module") else execution.start_script(devices)
        self._publish(state="running", serving=not ports)
        if ports:
            self._await_ports(ports, child)
        self._wait(child.ended.is_set)
        return child.exit_code or 0

    def _await_ports(self, ports: list[int], bash: processes.Child) -> None:
        limit = time.monotonic() + PORT_LIMIT_S
        self._wait(
            lambda: bash.ended.is_set() or all(map(self._answers, ports)) or time.monotonic() > limit, 0.1
        )
        silent = [port for port in ports if not self._answers(port)]
        if silent and not bash.exit_code:
            raise _Stop("failed", f"nothing answers on port {silent[0]}")
        self._publish(serving=not silent)

    def _answers(self, port: int) -> bool:
        for host in ("localhost", self.node.record["ip"]):
            with contextlib.suppress(OSError), socket.create_connection((host, port), timeout=1):
                return True
        return False

    def _finish(self, ending: dict[str, Any]) -> None:
        (self.job.path / "reserve").unlink()
        ending["ended"] = time.time()
        succeeded = ending["state"] == "succeeded"
        if not succeeded:
            # Said at once, so that the other ranks need not wait for our clean-up.
            self._publish(failing=True)
            self.execution.end_all()
        if self.spec.get("peers") and ending["state"] != "cancelled" and not self.state.get("standby"):
            self.execution.tell_peers(f"done-{self.spec['rank']}" if succeeded else "cancel")
        self.execution.drain(0.5 if succeeded else 5)
        ending["tail"] = storable(self.log.tail.decode(errors="backslashreplace"))
        ending["script_status"] = self.execution.script_status
        self._publish(state="finishing", cleared=not succeeded, ending=dict(ending))
        try:
            ending["result"] = self.execution.result()
        except ValueError as error:
            if succeeded:
                ending.update(state="failed", problem=f"what it wrote to $SKY_RESULT is not usable: {error}")
        self._publish(
            **ending, **self.execution.upload_last(), charts=self.execution.charts(), log_gap=self.log.gap
        )

    def _mind_leftovers(self) -> None:
        """What a successful script left in the background lives on, until it is cancelled."""
        while not self.execution.family.empty.is_set():
            if self.job.was_told("cancel"):
                if self.spec.get("once"):  # What that setup started is gone, so it must not be skipped.
                    files.save(self.node.section("setups") / self.spec["once"]["key"], {})
                return self.execution.end_all()
            self.wake.wait()
            self.wake.clear()

    def _wait(self, condition: Callable[[], bool], poll_s: float = 3600) -> None:
        if self.spec.get("peers"):  # Their orders come with no ring.
            poll_s = min(poll_s, 1)
        while not condition():
            self._check_orders()
            self.wake.wait(min(poll_s, self.deadline - time.monotonic()))
            self.wake.clear()

    def _check_orders(self) -> None:
        if self.job.was_told("cancel"):
            raise _Stop("cancelled")
        if time.monotonic() >= self.deadline:
            raise _Stop("timed_out")

    def _publish(self, **changes: Any) -> None:
        self.state.update(changes)
        if self.spec.get("detached") and (self.state.get("serving") or self.state.get("standby")):
            self.deadline = float("inf")  # Its task is over, and with it the task's timeout.
        files.save(self.job.path / "state.json", self.state)
        self.bell.ring()
