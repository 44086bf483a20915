"""Runs `sky-airflow demo` as a user does, and checks what it leaves behind."""

import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

import psutil

from tests.rig.processes import kill, processes_with
from tests.rig.waiting import wait_until

PATIENCE_S = 600
INSTALLED = Path(sys.executable).with_name("sky-airflow")


class Demo:
    """The command, started in `cwd`. With `terminal`, a pseudo-terminal is its input and output."""

    def __init__(self, cwd, *arguments, program=INSTALLED, env=None, terminal=False):
        self.folder = cwd / "the demo"
        self._output = b""
        self._reader, writer = os.openpty() if terminal else os.pipe()
        os.set_blocking(self._reader, False)
        self.process = subprocess.Popen(
            [program, "demo", "--folder", self.folder, *arguments],
            cwd=cwd,
            env={**os.environ, **(env or {})},
            stdin=writer if terminal else subprocess.DEVNULL,
            stdout=writer,
            stderr=writer,
        )
        os.close(writer)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        print(self.output)  # Shown when the test fails.
        self.process.kill()
        self.process.wait()
        kill(self.processes())
        os.close(self._reader)

    @property
    def output(self):
        with contextlib.suppress(OSError):  # Nothing new, or the terminal has closed.
            while chunk := os.read(self._reader, 65536):
                self._output += chunk
        return re.sub(r"\x1b\[\d+m|\r", "", self._output.decode(errors="replace"))

    def wait_for(self, pattern):
        def found():
            ended = self.process.poll() is not None
            match = re.search(pattern, self.output)
            assert match or not ended, f"The demo ended without printing {pattern}"
            return match

        return wait_until(found, PATIENCE_S, what=pattern)

    def wait(self):
        wait_until(
            lambda: self.output and self.process.poll() is not None, PATIENCE_S, what="the demo to end"
        )
        return self.process.returncode

    def processes(self):
        """Airflow's, and those on its local nodes."""
        return processes_in(self.folder) + processes_with("HOME", self.folder)

    def assert_trained(self):
        assert self.wait() == 0
        assert float(re.search(r"^test accuracy: (\d\.\d\d)$", self.output, re.M)[1]) >= 0.93
        assert Path(re.search(r"^model: (.+)$", self.output, re.M)[1]).stat().st_size > 100_000
        assert re.findall(r"train \| .*epoch (\d)/6", self.output) == list("123456")
        assert "::group::" not in self.output
        self.assert_cleaned_up()

    def assert_cleaned_up(self):
        left = [process.as_dict(["pid", "ppid", "status", "cmdline"]) for process in self.processes()]
        assert not left, left
        assert list(self.folder.rglob("train.py")) == []


def processes_in(folder):
    """By working directory, since Airflow's process titles overwrite the environment that /proc shows."""
    return [p for p in psutil.process_iter(["cwd"]) if Path(p.info["cwd"] or "/").is_relative_to(folder)]
