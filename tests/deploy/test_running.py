"""The compose deployment at work, as plain processes."""

import contextlib
import json
import os
import tempfile
from pathlib import Path
from types import SimpleNamespace

import httpx
import psycopg
import pytest

from tests.deploy.compose import SERVICES, Compose
from tests.rig.airflow import DagRun, poll
from tests.rig.cloud import isolation
from tests.rig.services import Postgres

pytestmark = pytest.mark.skipif(
    bool(isolation.obstacle), reason=f"Its fixed ports need a network of their own: {isolation.obstacle}"
)


@contextlib.contextmanager
def postgres(compose):
    """What its image does with the service's variables. Its user cannot enter pytest's folders."""
    env = SERVICES["postgres"]["environment"]
    user, password = (
        env["POSTGRES_USER"],
        compose.path("postgres", env["POSTGRES_PASSWORD_FILE"]).read_text(),
    )
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        server = Postgres(Path(folder, "data"))
        server.address, server.port = server.address.replace(f":{server.port}/", ":5432/"), 5432
        rules = server.folder / "pg_hba.conf"
        rules.write_text(f"host {user} all 127.0.0.1/32 scram-sha-256\n{rules.read_text()}")
        with server:
            with psycopg.connect(f"postgresql://{server.address}", autocommit=True) as connection:
                connection.execute(f"ALTER ROLE {user} PASSWORD '{password}'")
                connection.execute(f"CREATE DATABASE {user}")
            yield


@pytest.fixture(scope="module")
def compose(tmp_path_factory):
    with Compose(tmp_path_factory.mktemp("compose")) as compose:
        compose.run("secrets").check_returncode()
        with postgres(compose):
            for service in ("redis", "store", "node1", "node2"):
                compose.start(service)
            for service in ("postgres", "redis", "store", "node1", "node2"):
                compose.wait_until_healthy(service)
            prepared = compose.run("prepare")
            assert prepared.returncode == 0, prepared.stdout + prepared.stderr
            for service in ("api-server", "scheduler", "dag-processor", "triggerer", "worker"):
                compose.start(service)
            compose.wait_until_healthy("api-server")
            yield compose


@pytest.fixture(scope="module")
def airflow(compose):
    password = json.loads(compose.path("api-server", "/secrets/airflow/passwords.json").read_text())["admin"]
    options = {"timeout": 120, "trust_env": False}
    login = {"username": "admin", "password": password}
    token = httpx.post("http://127.0.0.1:8080/auth/token", json=login, **options).json()["access_token"]

    def api(method, path, **arguments):
        url, headers = f"http://127.0.0.1:8080/api/v2{path}", {"Authorization": f"Bearer {token}"}
        return httpx.request(method, url, headers=headers, **options, **arguments).raise_for_status().json()

    return SimpleNamespace(api=api, home=compose.path("api-server", "/opt/airflow"))


def unpause(airflow, dag_id):
    poll(lambda: dag_id in [dag["dag_id"] for dag in airflow.api("GET", "/dags")["dags"]], dag_id)
    airflow.api("PATCH", f"/dags/{dag_id}", json={"is_paused": False})


def test_the_examples_run_on_the_nodes_and_the_store(airflow):
    runs = []
    for dag_id in ("retrain", "hello_nodes"):
        unpause(airflow, dag_id)
        runs.append(DagRun(airflow, dag_id))
    retrain, hello = runs
    for run in runs:
        assert run.wait() == "success", run.errors("*")
    assert "Hello from rank 1 of 2. The head is at 127.0.0.11." in hello.log("*")
    assert retrain.states()["promote"] == "success"
    assert json.loads(airflow.api("GET", "/variables/retrain_current")["value"])["accuracy"] > 0.9


def test_the_demo_defaults_to_the_nodes_and_every_dag_parses(airflow):
    unpause(airflow, "resnet_demo")
    assert airflow.api("GET", "/dags/resnet_demo/details")["params"]["infra"]["value"] == "ssh/nodes"
    assert airflow.api("GET", "/importErrors")["import_errors"] == []


def test_the_doctor_finds_no_problem(compose):
    done = compose.run("worker", "sky-airflow", "doctor", "--bucket", "s3://store@sky")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "triggerer: One is running" in done.stdout and "node2: It has Python" in done.stdout


@pytest.mark.parametrize("service", ["scheduler", "dag-processor", "triggerer", "worker"])
def test_the_health_check_passes(compose, service):
    compose.wait_until_healthy(service)


def test_the_doctor_names_a_stopped_triggerer_beside_wrong_settings(compose):
    compose.processes["triggerer"].terminate()
    compose.processes["triggerer"].wait(60)
    wrong = {"AIRFLOW__SKY_AIRFLOW__REAP_AFTER": "soon", "AIRFLOW__SKY_AIRFLOW__ALLOWED_CIDRS": "office"}
    done = compose.run("worker", "sky-airflow", "doctor", **wrong)
    assert done.returncode == 1 and done.stdout.endswith("3 problems.\n"), done.stdout + done.stderr
    for text in ("reap_after", "allowed_cidrs", "Start `airflow triggerer`", "node2: It has Python"):
        assert text in done.stdout
