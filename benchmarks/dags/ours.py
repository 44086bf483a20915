"""The work, from our operators with their defaults."""

from airflow.sdk import DAG, chain
from work import CODE, DOWNLOADS, HOST, JOB, SETUP

from sky_airflow import (
    ProvisionOperator,
    Resources,
    RunOperator,
    SetupOperator,
    StorageSyncOperator,
    TeardownOperator,
)

with DAG("ours"):
    cluster = ProvisionOperator(task_id="provision", hardware=Resources(infra=f"ssh/{HOST}"))
    chain(
        SetupOperator(task_id="setup", cluster=cluster, workdir=CODE, command=SETUP),
        RunOperator(task_id="job", cluster=cluster, command=JOB),
        StorageSyncOperator(task_id="save", cluster=cluster, source="out", destination=f"file://{DOWNLOADS}"),
        TeardownOperator(task_id="teardown", cluster=cluster),
    )
