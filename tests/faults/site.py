"""All that the fault runs share."""

import contextlib
import secrets
from dataclasses import dataclass
from pathlib import Path

from tests.faults.deployment import Deployment
from tests.rig.airflow import poll
from tests.rig.cloud.datacenter import Datacenter
from tests.rig.cloud.machine import open_to_all
from tests.rig.services import Postgres, Redis
from tests.rig.sshd import TOOLS
from tests.rig.stores import S3Store


@dataclass
class Site:
    marks: Path
    postgres: Postgres
    redis: Redis
    airflow: Deployment
    datacenter: Datacenter
    store: S3Store
    #: The value of the Variable that every job is given, and prints.
    secret: str


@contextlib.contextmanager
def open_site(folder):
    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        postgres, redis = enter(Postgres(folder / "postgres")), enter(Redis(folder / "redis"))
        store = enter(S3Store(folder / "store"))
        marks = open_to_all(folder / "marks")
        datacenter = enter(Datacenter(folder / "datacenter", shared=[marks]))
        # Or each machine would be sent a copy, which takes more CPU than the rest of its run.
        programs = datacenter.image.layer / "local" / "bin"
        programs.mkdir(parents=True, exist_ok=True)
        (programs / "rclone").symlink_to((TOOLS / "rclone").resolve())
        airflow = enter(Deployment(folder / "airflow", postgres, redis))
        site = Site(marks, postgres, redis, airflow, datacenter, store, secrets.token_hex(16))
        # Airflow would mask the value by itself if the Variable's name looked sensitive.
        airflow.api("POST", "/variables", json={"key": "planted", "value": site.secret})

        def parsed():
            assert not (errors := postgres.rows("SELECT stacktrace FROM import_error")), errors
            return postgres.rows("SELECT 1 FROM serialized_dag")

        poll(parsed, "the DAGs to be parsed")
        yield site
