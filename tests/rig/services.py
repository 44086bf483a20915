"""Real Postgres and Redis, on loopback in the tests' own network."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import psycopg

from tests.rig.sshd import TOOLS, free_port
from tests.rig.waiting import wait_until

PROGRAMS = TOOLS.parent / "envs" / "services" / "bin"


@contextlib.contextmanager
def reachable_folder():
    """A temporary one that Postgres can enter, as it cannot pytest's when it runs as another user."""
    with tempfile.TemporaryDirectory(prefix="sky-services-") as folder:
        os.chmod(folder, 0o711)
        yield Path(folder)


class Service:
    """A server that keeps its port and its data across `stop` and `start`."""

    crash_signal = signal.SIGKILL
    user = None

    def __init__(self, folder):
        self.folder = folder
        self.port = free_port()
        self._process = None
        folder.mkdir()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exc_info):
        self.stop()

    def start(self):
        self._process = self._spawn(*self._command())
        wait_until(self._answers, 60, interval=0.2, what=f"the server in {self.folder}")

    def stop(self):
        """Without warning, as in a crash."""
        self._process.send_signal(self.crash_signal)
        self._process.wait()

    def _spawn(self, program, *arguments):
        with self.folder.with_suffix(".log").open("ab") as log:
            return subprocess.Popen(
                [PROGRAMS / program, *map(str, arguments)],
                cwd=self.folder,
                user=self.user,
                env={"LC_ALL": "C"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )


class Postgres(Service):
    crash_signal = signal.SIGQUIT  # No checkpoint, so the next start goes through recovery.
    user = "nobody" if os.getuid() == 0 else None  # It refuses to run as root.

    def __init__(self, folder):
        super().__init__(folder)
        self.address = f"airflow@127.0.0.1:{self.port}/postgres"
        if self.user:
            shutil.chown(folder, self.user)
        made = self._spawn("initdb", "-D", ".", "-U", "airflow", "-A", "trust", "-E", "UTF8", "--no-sync")
        assert made.wait() == 0, folder.with_suffix(".log").read_text()

    def rows(self, query, *values):
        with psycopg.connect(f"postgresql://{self.address}") as connection:
            return connection.execute(query, values).fetchall()

    def dump(self):
        return subprocess.check_output(
            [PROGRAMS / "pg_dump", "--data-only", f"postgresql://{self.address}"], stderr=subprocess.DEVNULL
        )

    def _command(self):
        return "postgres", "-D", ".", "-h", "127.0.0.1", "-p", self.port, "-k", "", "-N", 300, "-F"

    def _answers(self):
        with contextlib.suppress(psycopg.OperationalError):
            return self.rows("SELECT 1")


class Redis(Service):
    def _command(self):
        return "redis-server", "--bind", "127.0.0.1", "--port", self.port, "--appendonly", "yes"

    def _answers(self):
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return True
