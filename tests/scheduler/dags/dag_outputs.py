"""Saves that go wrong, and runs that share a cluster."""

from datetime import timedelta

from airflow.sdk import DAG, task
from common import MARKS, interfere, job, provision, teardown

from sky_airflow import SetupOperator, StorageSyncOperator


def save(cluster, source="model", **options):
    return StorageSyncOperator(
        task_id="save", cluster=cluster, source=source, destination=f"file://{MARKS}/saved", **options
    )


with DAG("save_from_pair"):
    cluster = provision(num_nodes=2)
    job(cluster) >> save(cluster, "{{ dag_run.conf.source }}", missing_ok="{{ dag_run.conf.optional }}")
    teardown(cluster)

with DAG("save_what_the_job_names"):
    cluster = provision()
    job(cluster) >> save(cluster, "{{ ti.xcom_pull('job').result }}")
    teardown(cluster)

with DAG("validate_before_save", dagrun_timeout=timedelta(hours=1)):

    @task
    def validate(**context):
        interfere(context)

    cluster = provision()
    job(cluster) >> validate() >> save(cluster)
    teardown(cluster)

with DAG("own_code"):
    cluster = provision(cluster_name="{{ dag_run.conf.name }}")
    setup = SetupOperator(
        task_id="setup", cluster=cluster, workdir=f"{MARKS}/code", command="cp version installed"
    )
    setup >> job(cluster, retries=1, pre_execute=interfere) >> save(cluster)

with DAG("job_beside_setup"):
    cluster = provision(cluster_name="beside")
    SetupOperator(task_id="setup", cluster=cluster, workdir=f"{MARKS}/code", pre_execute=interfere)
    job(cluster)
