"""The Sky page with no Airflow running: its real login and tables, on a database that we fill."""

import contextlib
import os
import secrets
import time
import uuid
from datetime import UTC, datetime
from unittest import mock

from airflow import settings
from airflow.api_fastapi import app as airflow_app
from airflow.api_fastapi.auth.managers.simple.simple_auth_manager import SimpleAuthManager
from airflow.api_fastapi.auth.managers.simple.user import SimpleAuthManagerUser
from airflow.models import Base, DagModel, DagRun, TaskInstance, import_all_models, xcom
from airflow.models.dagbundle import DagBundleModel
from fastapi import FastAPI
from fastapi.testclient import TestClient
from sqlalchemy import create_engine, event, insert, select
from sqlalchemy.orm import scoped_session, sessionmaker

from sky_airflow.spec.cluster import Node, overview
from sky_airflow.ui.app import create_app
from sky_airflow.ui.plugin import LazyApp


class PerDagAuthManager(SimpleAuthManager):
    """A user named `only-<dag id>` has their role on that DAG alone."""

    def is_authorized_dag(self, *, method, user, access_entity=None, details=None):
        if details and user.username.startswith("only-") and user.username != f"only-{details.id}":
            return False
        return super().is_authorized_dag(method=method, user=user, details=details)


class Records:
    """Writes what a scheduler and its tasks would have."""

    def __init__(self, engine):
        self.engine, self.dags = engine, set()
        self.add(DagBundleModel, name="dags")

    def add(self, model, **values):
        with self.engine.begin() as connection:
            connection.execute(insert(model.__table__), values)

    def run(self, dag_id, run_id, state="running"):
        if dag_id not in self.dags:
            self.dags.add(dag_id)
            limits = {"max_active_tasks": 1, "max_consecutive_failed_dag_runs": 0}
            self.add(
                DagModel,
                dag_id=dag_id,
                bundle_name="dags",
                timetable_type="none",
                has_task_concurrency_limits=False,
                **limits,
            )
        now = datetime.now(UTC)
        self.add(
            DagRun,
            dag_id=dag_id,
            run_id=run_id,
            state=state,
            run_type="manual",
            run_after=now,
            start_date=now,
            end_date=None if state == "running" else now,
            log_template_id=None,
        )

    def task(self, dag_id, run_id, kind, state="success", returned=None, columns=None, **facts):
        """A task named after its kind, which has left a summary if there are `facts`."""
        key, now = uuid.uuid4(), datetime.now(UTC)
        row = {"task_id": kind, "operator": f"{kind.title()}Operator", "start_date": now if state else None}
        row |= {"pool": "default_pool", "try_number": 1, **(columns or {})}
        self.add(TaskInstance, id=key, dag_id=dag_id, run_id=run_id, state=state, **row)
        if facts:
            summary = {"format": 1, "kind": kind, "error": None, "recoveries": [], **facts}
            self.xcom(key, "sky_summary", summary)
        if returned:
            self.xcom(key, "return_value", returned)

    def xcom(self, task_instance_id, key, value):
        if hasattr(xcom, "XComModelV2"):
            return self.add(xcom.XComModelV2, task_instance_id=task_instance_id, key=key, value=value)
        ti = TaskInstance  # Before Airflow 3.4, a row names its task in full.
        owner = select(ti.dag_id, ti.run_id, ti.task_id, ti.map_index, DagRun.id.label("dag_run_id"))
        with self.engine.connect() as connection:
            found = connection.execute(owner.join(ti.dag_run).where(ti.id == task_instance_id)).one()
        self.add(xcom.XComModel, **found._asdict(), key=key, value=value)

    def provision(self, dag_id, run_id, nodes, **more):
        facts = {"cluster": overview(nodes), "nodes": [node.plain() for node in nodes]}
        self.task(dag_id, run_id, "provision", cluster_id=nodes[0].cluster_id, **facts, **more)


def machine(cluster_id, dag_id, run_id, **changes):
    """A node that has been on for an hour, at two dollars. Nothing may try to reach it."""
    facts = {
        "id": f"{cluster_id}-0",
        "rank": 0,
        "cluster_id": cluster_id,
        "cluster_size": 1,
        "owner": {"dag_id": dag_id, "run_id": run_id, "task_id": "provision", "map_index": -1},
        "created": time.time() - 3600,
        "cloud": "local",
        "host": "nowhere",
        "ip": "127.0.0.1",
        "folder": cluster_id,
        "cpus": 4,
        "memory_gb": 16,
        "usd_per_hour": 2,
    }
    return Node(**facts | changes)


@contextlib.contextmanager
def open_records(folder):
    import_all_models()
    engine = create_engine(f"sqlite:///{folder}/airflow.db")
    event.listen(engine, "connect", lambda connection, _: connection.execute("PRAGMA synchronous=OFF"))
    Base.metadata.create_all(engine)
    sessions = sessionmaker(engine, expire_on_commit=False)
    with (
        mock.patch.multiple(settings, Session=scoped_session(sessions), NonScopedSession=sessions),
        mock.patch.dict(os.environ, AIRFLOW__API_AUTH__JWT_SECRET=secrets.token_urlsafe(64)),
        mock.patch.object(airflow_app._AuthManagerState, "instance", PerDagAuthManager()),
    ):
        yield Records(engine)
    engine.dispose()


def serve(cache):
    """Mounted as Airflow mounts it."""
    server = FastAPI()
    server.mount("/sky", LazyApp(lambda: create_app(cache)))
    return server


def visitor(server, name=None, role="user"):
    client = TestClient(server, base_url="http://airflow.test/airflow/sky/", root_path="/airflow")
    if name:
        token = airflow_app.get_auth_manager().generate_jwt(SimpleAuthManagerUser(username=name, role=role))
        client.headers.update({"Cookie": f"_token={token}", "X-Sky-Request": "1"})
    return client
