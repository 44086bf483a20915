"""Airflow as teams run it: Postgres, Celery on Redis, and components that share no files."""

import contextlib
import itertools
import os
import subprocess
import sys
import threading
from pathlib import Path

import psutil

from sky_airflow.demo.airflow import EmbeddedAirflow
from tests.rig.processes import kill

HERE = Path(__file__).parent
AIRFLOW = ["-m", "airflow"]
WORKER = [
    "-P",
    HERE / "worker.py",
    "celery",
    "worker",
    "--skip-serve-logs",
    "--without-mingle",
    "--without-gossip",
]
WORKERS, TRIGGERERS = ("worker-1", "worker-2"), ("triggerer", "triggerer-2")
COMMANDS = {
    "api-server": [*AIRFLOW, "api-server"],
    "scheduler": [*AIRFLOW, "scheduler", "--skip-serve-logs"],
    "dag-processor": [*AIRFLOW, "dag-processor"],
    **{name: [*AIRFLOW, "triggerer", "--skip-serve-logs"] for name in TRIGGERERS},
    **{name: [*WORKER, "--celery-hostname", name] for name in WORKERS},
}
SETTINGS = {
    "AIRFLOW__CELERY__WORKER_CONCURRENCY": "12",
    "AIRFLOW__CORE__EXECUTOR": "CeleryExecutor",
    "AIRFLOW__CORE__MAX_ACTIVE_RUNS_PER_DAG": "64",
    "AIRFLOW__CORE__PARALLELISM": "64",
    "AIRFLOW__DAG_PROCESSOR__MIN_FILE_PROCESS_INTERVAL": "3600",
    # Airflow's own waits are minutes long. These only make it notice a death sooner.
    "AIRFLOW__SCHEDULER__ORPHANED_TASKS_CHECK_INTERVAL": "15",
    "AIRFLOW__SCHEDULER__TASK_INSTANCE_HEARTBEAT_TIMEOUT": "40",
    "AIRFLOW__SCHEDULER__TASK_INSTANCE_HEARTBEAT_TIMEOUT_DETECTION_INTERVAL": "3",
    "AIRFLOW__SCHEDULER__TASK_QUEUED_TIMEOUT": "90",
    "AIRFLOW__SCHEDULER__TASK_QUEUED_TIMEOUT_CHECK_INTERVAL": "10",
    "AIRFLOW__TRIGGERER__JOB_HEARTBEAT_SEC": "2",
    "AIRFLOW__TRIGGERER__TRIGGERER_HEALTH_CHECK_THRESHOLD": "12",
    # The processors are kept full.
    "AIRFLOW__CELERY__OPERATION_TIMEOUT": "30",
    "AIRFLOW__CORE__DAGBAG_IMPORT_TIMEOUT": "120",
    "AIRFLOW__WORKERS__EXECUTION_API_TIMEOUT": "30",
}


class Deployment(EmbeddedAirflow):
    """A component that exits by itself is started again, as a container's would be."""

    def __init__(self, folder, postgres, redis):
        services = {
            "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN": f"postgresql+psycopg://{postgres.address}",
            "AIRFLOW__CELERY__RESULT_BACKEND": f"db+postgresql+psycopg://{postgres.address}",
            "AIRFLOW__LOGGING__BASE_LOG_FOLDER": str(folder / "logs"),
            "AIRFLOW__CELERY__BROKER_URL": f"redis://127.0.0.1:{redis.port}/0",
        }
        super().__init__(folder, HERE / "dags", SETTINGS | services)
        self._lives = itertools.count()
        self._lock = threading.RLock()
        self._closed = threading.Event()

    def __enter__(self):
        super().__enter__()
        threading.Thread(target=self._restart_the_fallen, daemon=True).start()
        return self

    def start(self, component):
        """Each life of a component begins with an empty home folder."""
        home = self.home / f"{component}.{next(self._lives)}"
        home.mkdir()
        with self._lock, self._log_file(component).open("ab") as log:
            assert not self._closed.is_set(), "Airflow has been stopped"
            self.processes[component] = process = subprocess.Popen(
                [sys.executable, *COMMANDS[component]],
                cwd=home,
                env={**self.env, "AIRFLOW_HOME": str(home), "HOME": str(home)},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            self._started.append(process)

    def kill(self, component):
        """SIGKILL it with all its children, as when its host dies. It stays down until `start`."""
        with self._lock:
            leader = self.processes.pop(component)
            family = []
            with contextlib.suppress(psutil.NoSuchProcess):
                family = psutil.Process(leader.pid).children(recursive=True)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(leader.pid, 9)
            kill(family)
            leader.wait()

    def _create_home(self):
        super()._create_home()
        for component in (*WORKERS, TRIGGERERS[1]):
            self.start(component)

    def _restart_the_fallen(self):
        while not self._closed.wait(1):
            with self._lock:
                for component, process in list(self.processes.items()):
                    if process.poll() is not None and not self._closed.is_set():
                        print(f"     ({component} exited with {process.returncode}, and is started again)")
                        self.kill(component)
                        self.start(component)

    def _stop(self):
        with self._lock:
            self._closed.set()
        super()._stop()
