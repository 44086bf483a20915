"""The operators among Airflow's own: downstream tasks and branches."""

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, task
from common import MARKS, job, provision, teardown

from sky_airflow import StorageSyncOperator


def download(cluster, **options):
    return StorageSyncOperator(
        task_id="download",
        cluster=cluster,
        source="model",
        destination=f"file://{MARKS}/saved/model",
        **options,
    )


@task.branch
def choose(dag_run=None):
    return dag_run.conf["branch"]


@task.short_circuit
def stop():
    return False


with DAG("downstream"):
    cluster = provision()
    job(cluster) >> EmptyOperator(task_id="after_job")
    teardown(cluster) >> EmptyOperator(task_id="after_teardown")

with DAG("download"):
    cluster = provision()
    job(cluster) >> download(cluster)
    teardown(cluster)

with DAG("branch_before_job"):
    cluster = provision()
    choose() >> [job(cluster), EmptyOperator(task_id="other")]
    teardown(cluster)

with DAG("branch_before_download"):
    cluster = provision()
    job(cluster) >> choose() >> [download(cluster), EmptyOperator(task_id="other")]
    teardown(cluster)

with DAG("join_before_download"):
    cluster = provision()
    # It stays queued, so that the run can be marked failed just then.
    joined = download(cluster, trigger_rule="none_failed_min_one_success", pool="closed")
    cluster >> choose() >> [job(cluster), EmptyOperator(task_id="other")] >> joined
    teardown(cluster)

with DAG("short_circuit_before_download"):
    cluster = provision()
    job(cluster) >> stop() >> EmptyOperator(task_id="other") >> download(cluster, trigger_rule="none_failed")
    teardown(cluster)

with DAG("interval_after_the_job"):
    cluster = provision()
    late = StorageSyncOperator(
        task_id="late", cluster=cluster, source="model", destination="s3://any", interval=60
    )
    job(cluster) >> late
    teardown(cluster)
