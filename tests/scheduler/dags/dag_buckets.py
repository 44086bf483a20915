"""Buckets in, periodic uploads and buckets out, with a named connection for each store."""

from airflow.sdk import DAG
from common import INFRAS, MARKS, job, provision, teardown

from sky_airflow import RunOperator, Storage, StorageSyncOperator

S3, GS = "{{ dag_run.conf.s3 }}", "{{ dag_run.conf.gs }}"

with DAG("buckets"):
    cluster = provision(INFRAS["ssh"])
    data = StorageSyncOperator(
        task_id="data",
        cluster=cluster,
        source=Storage(source=f"{MARKS}/data", name=S3 + "-made", store="s3", mode="COPY"),
        destination="data",
        aws_conn_id="s3_store",
    )
    checkpoints = StorageSyncOperator(
        task_id="checkpoints",
        cluster=cluster,
        source="ckpt",
        destination=f"s3://s3_store@{S3}/ckpt",
        interval="2s",
    )
    save = StorageSyncOperator(
        task_id="save", cluster=cluster, source="model", destination=f"gs://{GS}", gcp_conn_id="gs_store"
    )
    mirror = StorageSyncOperator(
        task_id="mirror", source=f"gs://gs_store@{GS}", destination=f"s3://s3_store@{S3}/mirror"
    )
    [data, checkpoints] >> job(cluster) >> save >> mirror
    teardown(cluster)

with DAG("sweep_with_checkpoints"):
    cluster, trials = provision(), ["a", "b"]
    checkpoints = StorageSyncOperator.partial(
        task_id="checkpoints", cluster=cluster, interval="10m"
    ).expand_kwargs([{"source": name, "destination": f"s3://s3_store@{S3}/{name}"} for name in trials])
    checkpoints >> RunOperator.partial(task_id="job", cluster=cluster).expand(
        command=[f"mkdir {name}; echo -n {name} > {name}/w" for name in trials]
    )
    teardown(cluster)

with DAG("download_on_a_worker"):
    cluster = provision()
    data = StorageSyncOperator(
        task_id="data",
        cluster=cluster,
        source=f"s3://slow_s3@{S3}",
        destination=f"{MARKS}/data",
        deferrable=False,
    )
    teardown(cluster)
