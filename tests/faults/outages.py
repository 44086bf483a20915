"""Faults that hit all of Airflow. Each is given a wave of runs, held at different moments."""

import contextlib
import time

from sky_airflow.demo.airflow import AirflowError
from tests.faults.deployment import COMMANDS, TRIGGERERS, WORKERS
from tests.faults.run import patiently

DOWN_S = 15


def kill_workers(site, runs):
    """One after the other, so that no task escapes by being on the other."""
    for worker in WORKERS:
        site.airflow.kill(worker)
        site.airflow.start(worker)
        time.sleep(5)


def kill_triggerers(site, runs):
    """The second takes over from the first, and then dies too."""
    first, second = TRIGGERERS
    site.airflow.kill(first)
    time.sleep(DOWN_S)
    site.airflow.start(first)
    with _down(site, second):
        _go_on(runs)


def kill_scheduler(site, runs):
    with _down(site, "scheduler"):
        _go_on(runs)


def kill_api_server(site, runs):
    with _down(site, "api-server"):
        _go_on(runs)


def restart_postgres(site, runs):
    _restart(site.postgres, runs)


def restart_redis(site, runs):
    _restart(site.redis, runs)


def stop_airflow(site, runs):
    """Until every job that was running has ended, and has uploaded its last checkpoint by itself."""
    with _down(site, *COMMANDS):
        _go_on(runs)
        for run in runs:
            if run.task == "job":
                patiently(
                    lambda run=run: len(site.store.objects(run.run_id, "ckpt/late-")) == run.case.nodes,
                    "each rank's upload without Airflow",
                    60,
                )


def _go_on(runs):
    for run in runs:
        run.release()
    time.sleep(DOWN_S)


def _restart(service, runs):
    service.stop()
    try:
        _go_on(runs)
    finally:
        service.start()


@contextlib.contextmanager
def _down(site, *components):
    def answers():
        with contextlib.suppress(AirflowError):
            return site.airflow.api("GET", "/version")

    for component in components:
        site.airflow.kill(component)
    try:
        yield
    finally:
        for component in components:
            site.airflow.start(component)
        patiently(answers, "the API server")
