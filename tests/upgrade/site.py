"""An Airflow that can be started on one version of the package after another."""

import contextlib
import subprocess
from pathlib import Path

from sky_airflow.demo.airflow import COMPONENTS, EmbeddedAirflow
from tests.rig.cloud.both import FAKES, connections_to
from tests.rig.cloud.datacenter import Datacenter
from tests.rig.cloud.machine import open_to_all
from tests.rig.processes import kill, processes_with
from tests.rig.sshd import TOOLS, Sshd
from tests.rig.stores import S3Store
from tests.scheduler.site import SETTINGS, Site

CHECKOUT = Path(__file__).resolve().parents[2]
DAGS = Path(__file__).parent / "dags"
#: Every process of Airflow imports this, and so says which code it got.
LOCAL_SETTINGS = """
import os, sys, sky_airflow
with open(os.path.join(os.environ["AIRFLOW_HOME"], "imported"), "a") as file:
    print(sys.argv[1:2], sky_airflow.__path__[0], sep="\\t", file=file)
"""


def export(commit, folder):
    """The package as it was at this commit, which a shallow clone may lack."""
    archive = subprocess.check_output(["git", "archive", commit, "sky_airflow"], cwd=CHECKOUT)
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    return folder


@contextlib.contextmanager
def running(airflow, code):
    """Airflow is up for the `with` block, on the package in the folder `code` and on no other."""
    imported = airflow.home / "imported"
    imported.write_text("")
    airflow.env["PYTHONPATH"] = str(code)
    with airflow:
        yield
    commands, packages = zip(*(line.split("\t") for line in imported.read_text().splitlines()), strict=True)
    assert set(packages) == {str(code / "sky_airflow")}
    assert set(commands) >= {str([component]) for component in COMPONENTS}


@contextlib.contextmanager
def open_site(folder):
    """Its Airflow has not been started."""
    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        # Jobs outlive Airflow by design, so a scenario that fails halfway leaves some behind.
        stack.callback(lambda: kill(processes_with("HOME", folder)))
        hosts = {name: enter(Sshd(folder / name)) for name in ("host1", "host2")}
        datacenter = enter(Datacenter(folder / "datacenter", shared=[folder / "marks"]))
        # Or each machine would be sent a copy.
        programs = datacenter.image.layer / "local" / "bin"
        programs.mkdir(parents=True, exist_ok=True)
        (programs / "rclone").symlink_to((TOOLS / "rclone").resolve())
        fakes = {name: enter(fake(datacenter)) for name, fake in FAKES.items()}
        store = enter(S3Store(folder / "store"))
        store.host = datacenter.gateway_ip
        env = {
            **SETTINGS,
            **connections_to(fakes.values()),
            **{f"AIRFLOW_CONN_{name.upper()}": host.connection() for name, host in hosts.items()},
            "AIRFLOW_CONN_STORE": store.connection(),
            "AIRFLOW__CORE__PARALLELISM": "6",
            # Nothing that a task caches may land in the real home folder.
            "HOME": str(open_to_all(folder / "home")),
        }
        airflow = EmbeddedAirflow(folder / "airflow", DAGS, env=env)
        (airflow.home / "config").mkdir(parents=True)
        (airflow.home / "config" / "airflow_local_settings.py").write_text(LOCAL_SETTINGS)
        yield Site(folder, airflow, hosts, fakes, {"s3": store}, slow_s3=None)
