import json
import subprocess
import sys
from unittest.mock import Mock

import pytest
from airflow.sdk.exceptions import AirflowRuntimeError, ErrorType
from airflow.sdk.execution_time import task_runner
from airflow.sdk.execution_time.comms import ErrorResponse

from sky_airflow.lifecycle.reaper import known_places
from sky_airflow.operators.site import AirflowSite
from sky_airflow.spec.errors import Disconnected, InputError


def test_a_default_connection_to_a_mere_store_is_not_searched_for_machines(monkeypatch):
    monkeypatch.setenv("AIRFLOW__SKY_AIRFLOW__DEPLOYMENT", "tests")
    for extra, infras in (({}, ["local", "aws"]), ({"buckets_only": True}, ["local"])):
        monkeypatch.setenv("AIRFLOW_CONN_AWS_DEFAULT", json.dumps({"conn_type": "aws", "extra": extra}))
        assert [place.infra for place in known_places(AirflowSite())] == infras


@pytest.mark.parametrize("lookup", ["load", "connection"])
def test_an_outage_of_airflow_is_not_taken_for_absence(monkeypatch, lookup):
    def answer_with(error):
        supervisor = Mock(send=Mock(side_effect=AirflowRuntimeError(ErrorResponse(error=error))))
        monkeypatch.setattr(task_runner, "SUPERVISOR_COMMS", supervisor, raising=False)

    answer_with(ErrorType.VARIABLE_NOT_FOUND if lookup == "load" else ErrorType.CONNECTION_NOT_FOUND)
    assert getattr(AirflowSite(), lookup)("name") is None
    answer_with(ErrorType.API_SERVER_ERROR)
    with pytest.raises(Disconnected):
        getattr(AirflowSite(), lookup)("name")


def test_a_mirror_with_a_login_is_refused_without_showing_it(monkeypatch):
    monkeypatch.setenv("AIRFLOW__SKY_AIRFLOW__TOOL_MIRROR", "https://me:hunter2@mirror.invalid")
    with pytest.raises(InputError, match="cannot hold a login") as refusal:
        AirflowSite()
    assert "hunter2" not in str(refusal.value)


def test_the_first_query_has_no_model_left_to_import():
    """It would import them under SQLAlchemy's lock, which deadlocks with other threads' imports."""
    program = """
import sys, sqlalchemy.orm, sky_airflow.operators.database_site
before = set(sys.modules)
sqlalchemy.orm.configure_mappers()
print("late:", [name for name in set(sys.modules) - before if name.startswith("airflow.models")])
"""
    assert "late: []" in subprocess.check_output([sys.executable, "-c", program], text=True)
