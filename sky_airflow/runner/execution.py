"""The processes that a supervisor starts for its job, and what they see."""

from __future__ import annotations

import contextlib
import json
import os
import threading
from pathlib import Path
from typing import Any, Callable

from . import activity, files, home, processes, shell, tools
from .job import Job
from .log import Log, Masker
from .node import NodeFolder
from .processes import Child, runner_command

MAX_RESULT_BYTES = 1 << 20


def storable(value: Any) -> Any:
    """With the characters escaped that Postgres refuses in JSON: NUL and lone surrogates."""
    if isinstance(value, dict):
        return {storable(key): storable(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(storable, value))
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode().replace("\0", "\\x00")
    return value


class Execution:
    def __init__(
        self, node: NodeFolder, job: Job, secrets: dict[str, str], log: Log, on_exit: Callable[[], None]
    ) -> None:
        self.node, self.job, self.spec, self.secrets, self.log = node, job, job.spec, secrets, log
        self.family = processes.Family(on_exit)
        self._env = dict(os.environ)
        self._drains: list[threading.Thread] = []
        self._bash: Child | None = None
        self._uploader: Child | None = None
        self._owes_upload = False

    @property
    def script_status(self) -> int | None:
        """How bash ended, even if the job was stopped."""
        return self._bash.exit_code if self._bash else None

    def enter_users_shell(self) -> None:
        programs, login = self.node.path / "tools" / "bin", self.node.record["login"]
        if not self.spec.get("module"):
            home.provide(self.node, self.job)
        given = {**os.environ, "HOME": str(self.node.home)}
        env = shell.user_environment(
            self.family, self.job.path, {**given, processes.MARKER: self.job.marker}, login, programs
        )
        if env is None:
            self.log.note("The shell's start-up files exit, hang or start another shell; going without them.")
        self._env = env or {**given, "PATH": os.pathsep.join([*os.get_exec_path(), str(programs)])}
        if (self.node.path / "ssh" / "bin").exists():
            self._env["PATH"] = os.pathsep.join([str(self.node.path / "ssh" / "bin"), self._env["PATH"]])

    def start_installer(self) -> Child | None:
        """Of the tools that the script calls and the node lacks, if there are any."""
        lacking = tools.missing(self.node, self.spec.get("tools", []), self._env)
        return self._start_runner("tools", self.spec.get("mirror") or "", *lacking) if lacking else None

    def start_module(self) -> Child:
        return self._start_runner(self.spec["module"], self.spec["id"], **self.secrets)

    def start_script(self, devices: list[int]) -> Child:
        script, rerun, envs = self.job.path / "script.sh", self.job.path / "rerun.sh", self._job_envs(devices)
        rerun.write_bytes(
            os.fsencode(shell.rerun_script(self.node.workdir, script, envs, list(self.secrets)))
        )
        rerun.chmod(0o700)
        self.start_uploads()
        if self.spec.get("gang"):
            envs[processes.GUEST_MARKER] = self.spec["id"]
        # Its real path has the task's name, by which a script's `pkill -f train` would end its own bash.
        nameless = f"/proc/{os.getpid()}/fd/{os.open(self.job.path, os.O_RDONLY)}/script.sh"
        self._bash = bash = self._start(["bash", nameless], {**envs, **self.secrets})
        if self.spec.get("kind") == "run":
            threading.Thread(target=self._sample, args=(devices, bash), daemon=True).start()
        return bash

    def start_uploads(self) -> None:
        """From now on, the job's end waits for its uploads and for the writes to mounts."""
        periodic = self.spec.get("kind") == "run" and (self.node.workspace_path / "uploads").exists()
        self._owes_upload = periodic or (self.node.path / "mounts").exists()
        if periodic:
            self._uploader = self._start_runner("uploads", self.spec["id"], "periodic")

    def torn_files(self) -> list[str]:
        """Those in periodically uploaded folders whose writers were killed in the middle of a save."""
        if not self.job.killings.exists():
            return []
        from .interval import covering
        from .killings import torn_files

        intervals = covering(self.node, self.spec["owner"])
        return [path for interval in intervals for path in torn_files(self.job, interval)]

    def drain(self, patience_s: float) -> None:
        """Wait for the output. A process left in the background may keep its pipe open for good."""
        if self._uploader:
            self._uploader.end()
            self._uploader = None
        while self._drains:
            self._drains.pop().join(patience_s)

    def upload_last(self) -> dict[str, Any]:
        if not self._owes_upload:
            return {}
        with activity.busy():
            self._start_runner("uploads", self.spec["id"], "last").ended.wait()
        self.drain(5)
        report = files.load(self.job.path / "upload.json") or {"error": "it was interrupted"}
        return {
            "upload_problem": report.pop("error", None),
            "uploaded": report.pop("addresses", None),
            **report,
        }

    def result(self) -> Any:
        """Raises ValueError if what the job wrote is not usable."""
        path = self.job.path / "result.json"
        size = path.stat().st_size if path.exists() else 0
        if size > MAX_RESULT_BYTES:
            raise ValueError(f"it has {size} bytes and the limit is {MAX_RESULT_BYTES}")
        if not size:
            return None
        # NaN and Infinity become text: they are not JSON, and databases refuse them.
        return storable(json.loads(Masker(self.secrets.values()).mask(path.read_bytes()), parse_constant=str))

    def charts(self) -> dict[str, Any] | None:
        if not any((self.job.path / name).exists() for name in ("samples.jsonl", "metrics.jsonl")):
            return None
        from .samples import charts

        return charts(self.job.path)

    def _sample(self, devices: list[int], bash: Child) -> None:
        if not bash.ended.wait(1):  # A short job is spared the import.
            from .samples import keep_sampling

            keep_sampling(
                self.job.path, devices or self.node.record.get("devices", []), lambda: not bash.ended.is_set()
            )

    def tell_peers(self, order: str) -> None:
        from .peers import telling

        for peer in self.spec["peers"]:
            with contextlib.suppress(OSError):  # Teardown's watcher still does it.
                self.family.spawn(
                    telling(peer["rank"], peer["folder"], self.spec["id"], order), env=self._env
                )

    def end_all(self) -> None:
        survivors = processes.end_all(self.job.marker, ancestor=os.getpid())
        if survivors:
            self.log.note(f"These processes could not be ended: {survivors}")

    def _job_envs(self, devices: list[int]) -> dict[str, str]:
        hostfile = self.job.path / "hostfile"
        hostfile.write_text(self.spec.get("hostfile", ""))
        envs = {
            "PYTHONUNBUFFERED": "1",
            "SKY_HOSTFILE": str(hostfile),
            "SKY_RESULT": str(self.job.path / "result.json"),
            "SKY_METRICS": str(self.job.path / "metrics.jsonl"),
        }
        if self.node.home != Path.home():
            envs["HOME"] = str(self.node.home)
        if self.spec.get("gpus") is not None:
            envs["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, devices))
            envs["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # The order in which nvidia-smi counts.
        return {**envs, **self.spec.get("envs", {})}

    def _start_runner(self, module: str, /, *arguments: str, **envs: str) -> Child:
        argv = runner_command(module, self.node.address, *arguments)
        return self._start(argv, {**envs, "HOME": os.environ["HOME"]})  # Where the runner has its files.

    def _start(self, argv: list[str], envs: dict[str, str]) -> Child:
        """Start a process in the working folder, with its output going to the log."""
        workdir, env = self.node.workdir, {**self._env, **envs, processes.MARKER: self.job.marker}
        workdir.mkdir(exist_ok=True)
        output, drain = self.log.pipe()
        self._drains.append(drain)
        try:
            return self.family.spawn(argv, cwd=workdir, env=env, stdout=output, stderr=output)
        finally:
            os.close(output)
