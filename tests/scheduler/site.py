"""The Airflow and the SSH hosts that the scenarios share."""

import contextlib
import json
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import pytest

from sky_airflow.demo.airflow import EmbeddedAirflow
from tests.rig.airflow import poll
from tests.rig.cloud import isolation
from tests.rig.cloud.both import FAKES, connections_to
from tests.rig.cloud.datacenter import Datacenter
from tests.rig.cloud.machine import open_to_all
from tests.rig.processes import kill, processes_with
from tests.rig.proxy import Proxy
from tests.rig.services import Postgres, reachable_folder
from tests.rig.sshd import Sshd, free_port
from tests.rig.stores import GcsStore, S3Store, missing_tools, skip_without_tools
from tests.scheduler.run import Run

DAGS = Path(__file__).parent / "dags"
SETTINGS = {
    "AIRFLOW__CORE__DEFAULT_TASK_RETRY_DELAY": "1",
    "AIRFLOW__CORE__PARALLELISM": "16",
    "AIRFLOW__DAG_PROCESSOR__MIN_FILE_PROCESS_INTERVAL": "3600",
    "AIRFLOW__SCHEDULER__SCHEDULER_IDLE_SLEEP_TIME": "0.5",
    # How soon a running task hears that it was cleared or marked failed.
    "AIRFLOW__WORKERS__MIN_HEARTBEAT_INTERVAL": "2",
    # How soon a new triggerer takes over from a dead one.
    "AIRFLOW__TRIGGERER__JOB_HEARTBEAT_SEC": "1",
    "AIRFLOW__TRIGGERER__TRIGGERER_HEALTH_CHECK_THRESHOLD": "5",
    "AIRFLOW__SKY_AIRFLOW__SSH_POOLS": json.dumps({"lab": ["host1", "host2"]}),
}


class Site:
    def __init__(self, folder, airflow, hosts, fakes, stores, slow_s3):
        self.folder = folder
        self.airflow = airflow
        self.hosts = hosts
        self.fakes = fakes
        self.slow_s3 = slow_s3
        self._stores = stores

    @property
    def stores(self):
        skip_without_tools()
        return self._stores

    def fake(self, name):
        if name not in self.fakes:
            pytest.skip(f"The test cloud cannot boot machines: {isolation.obstacle}")
        return self.fakes[name]

    def command(self, *arguments, check=True):
        """Runs `sky-airflow` where Airflow's config and database can be reached."""
        program = Path(sys.executable).with_name("sky-airflow")
        done = subprocess.run(
            [program, *arguments],
            env=self.airflow.env,
            capture_output=True,
            text=True,
            stdin=subprocess.DEVNULL,
        )
        assert not (check and done.returncode), done.stderr
        return done

    def trigger(self, dag_id, script="true", **conf):
        """Start a run whose job is `script`. See dags/common.py for the rest of `conf`."""
        self.await_dag(dag_id)
        return Run(self, dag_id, open_to_all(tempfile.mkdtemp(dir=self.folder / "marks")), script, conf)

    def await_dag(self, dag_id):
        poll(lambda: self._is_parsed(dag_id), f"the DAG {dag_id} to be parsed")

    def cluster_folders(self):
        roots = [host.home / ".sky_airflow" / "clusters" for host in self.hosts.values()]
        roots.append(self.airflow.local_root)
        return {folder for root in roots for folder in root.glob("*") if folder.is_dir()}

    def _is_parsed(self, dag_id):
        dags = self.airflow.api("GET", "/dags", params={"dag_id_pattern": dag_id})["dags"]
        if any(dag["dag_id"] == dag_id for dag in dags):
            return True
        assert self.airflow.api("GET", "/importErrors")["import_errors"] == []
        return False


@contextlib.contextmanager
def open_site(folder):
    with contextlib.ExitStack() as stack:
        # Jobs outlive Airflow by design, so a scenario that fails halfway leaves some behind.
        stack.callback(lambda: kill(processes_with("HOME", folder)))
        hosts = {name: stack.enter_context(Sshd(folder / name)) for name in ("host1", "host2", "rekeyed")}
        connections = {f"AIRFLOW_CONN_{name.upper()}": host.connection() for name, host in hosts.items()}
        connections["AIRFLOW_CONN_UNREACHABLE"] = hosts["host1"].connection(port=free_port())
        hosts["rekeyed"].change_host_key()
        stores, slow_s3 = {}, None
        if not missing_tools():
            stores = {
                kind.kind: stack.enter_context(kind(folder / kind.kind)) for kind in (S3Store, GcsStore)
            }
            connections |= {
                f"AIRFLOW_CONN_{kind.upper()}_STORE": each.connection() for kind, each in stores.items()
            }
            direct, slow_s3 = (
                stores["s3"].connection(),
                stack.enter_context(Proxy(stores["s3"].port, delay_s=0.3)),
            )
            connections["AIRFLOW_CONN_SLOW_S3"] = direct.replace(f":{stores['s3'].port}", f":{slow_s3.port}")
        marks, fakes = open_to_all(folder / "marks"), {}
        if not isolation.obstacle:
            datacenter = stack.enter_context(Datacenter(folder / "datacenter", shared=[marks]))
            fakes = {name: stack.enter_context(fake(datacenter)) for name, fake in FAKES.items()}
            connections |= connections_to(fakes.values())
            if stores:
                connections["AIRFLOW_CONN_MACHINES_S3"] = direct.replace("127.0.0.1", datacenter.gateway_ip)
        # Nothing that a task caches may land in the real home folder.
        connections["HOME"] = str(open_to_all(folder / "home"))
        if version("apache-airflow-core").startswith("3.3."):
            # Its API server commits on its event loop, which with SQLite locks out requests that overlap.
            address = stack.enter_context(
                Postgres(stack.enter_context(reachable_folder()) / "postgres")
            ).address
            # And its LocalExecutor does not report a dead worker.
            connections["AIRFLOW__SCHEDULER__TASK_INSTANCE_HEARTBEAT_TIMEOUT"] = "40"
            connections["AIRFLOW__DATABASE__SQL_ALCHEMY_CONN"] = f"postgresql+psycopg://{address}"
        airflow = stack.enter_context(EmbeddedAirflow(folder / "airflow", DAGS, env=SETTINGS | connections))
        airflow.api("POST", "/pools", json={"name": "closed", "slots": 0})
        yield Site(folder, airflow, hosts, fakes, stores, slow_s3)
