"""The Airflow that the browser visits."""

import contextlib
import json
import tempfile
from pathlib import Path
from urllib.parse import urlencode

from sky_airflow.demo.airflow import EmbeddedAirflow
from tests.rig.airflow import DagRun, poll
from tests.rig.cloud import isolation
from tests.rig.cloud.both import FAKES, connections_to
from tests.rig.cloud.datacenter import Datacenter
from tests.rig.processes import kill, processes_with

DAGS = Path(__file__).with_name("dags")
CHECKOUT = Path(__file__).parents[3]
SETTINGS = {
    "AIRFLOW__CORE__PARALLELISM": "4",
    "AIRFLOW__CORE__PLUGINS_FOLDER": str(CHECKOUT / "plugins"),
    # Airflow makes up the passwords that its file lacks.
    "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_USERS": "admin:admin,editor:user,viewer:viewer",
    "AIRFLOW__DAG_PROCESSOR__MIN_FILE_PROCESS_INTERVAL": "3600",
    # For the demo's setup. `make test-ui` downloads the wheels.
    "PIP_NO_INDEX": "1",
    "PIP_FIND_LINKS": str(CHECKOUT / ".tools" / "wheels"),
}


class Run(DagRun):
    def __init__(self, airflow, dag_id, **conf):
        super().__init__(airflow, dag_id, conf)
        self.conf = conf
        self.page = f"/sky/#/run?{urlencode({'dag': dag_id, 'run': self.run_id})}"

    def release(self):
        Path(self.conf["marks"], "release").touch()


class Site:
    def __init__(self, folder, airflow):
        self.folder = folder
        self.airflow = airflow

    def password(self, user):
        return json.loads((self.airflow.home / "passwords.json").read_text())[user]

    def trigger(self, dag_id, script=""):
        marks = Path(tempfile.mkdtemp(dir=self.folder))
        (marks / "data").mkdir()
        (marks / "data" / "rows.csv").write_text("1,2\n" * 1000)
        return Run(self.airflow, dag_id, marks=str(marks), script=script)


@contextlib.contextmanager
def open_site(folder):
    with contextlib.ExitStack() as stack:
        # Jobs outlive Airflow by design.
        stack.callback(lambda: kill(processes_with("HOME", folder)))
        (folder / "home").mkdir()
        env = SETTINGS | {"HOME": str(folder / "home")}
        if not isolation.obstacle:
            datacenter = stack.enter_context(Datacenter(folder / "datacenter"))
            env |= connections_to([stack.enter_context(FAKES["gcp"](datacenter))])
        airflow = stack.enter_context(EmbeddedAirflow(folder / "airflow", DAGS, env=env))
        poll(lambda: airflow.api("GET", "/dags")["total_entries"] == 5, "the DAGs to be parsed")
        yield Site(folder, airflow)
