"""DAGs that every release can run, steered by a run's `conf`."""

from pathlib import Path

from airflow.sdk import DAG

from sky_airflow import (
    ProvisionOperator,
    Resources,
    RunOperator,
    SetupOperator,
    StorageSyncOperator,
    TeardownOperator,
)

BUCKET = "s3://store@{{ dag_run.conf.bucket }}"
NAMED = {"cluster_name": "Shared box", "idle_timeout": "15s"}


def note_cluster(context, description):
    with open(Path(context["dag_run"].conf["marks"], "clusters"), "a") as clusters:
        clusters.write(description["request"]["id"] + "\n")


def provision(use_spot=False, **arguments):
    return ProvisionOperator(
        task_id="provision",
        hardware=Resources(infra="{{ dag_run.conf.infra }}", use_spot=use_spot),
        num_nodes="{{ dag_run.conf.get('nodes', 1) }}",
        post_execute=note_cluster,
        **arguments,
    )


def set_up_job(cluster, **arguments):
    setup = SetupOperator(task_id="setup", cluster=cluster, workdir="project", command="touch installed")
    return setup >> RunOperator(
        task_id="job",
        cluster=cluster,
        command="source common.sh\n{{ dag_run.conf.script }}",
        envs={"MARKS": "{{ dag_run.conf.marks }}"},
        **arguments,
    )


def job_then_save(cluster):
    save = StorageSyncOperator(task_id="save", cluster=cluster, source="model", destination=BUCKET)
    set_up_job(cluster) >> save
    TeardownOperator(task_id="teardown", cluster=cluster)


def interval_then_job(cluster, **arguments):
    checkpoints = StorageSyncOperator(
        task_id="checkpoints", cluster=cluster, source="ckpt", destination=BUCKET, interval=2
    )
    checkpoints >> set_up_job(cluster, **arguments)
    TeardownOperator(task_id="teardown", cluster=cluster)


with DAG("save"):
    job_then_save(provision())

with DAG("interval"):
    interval_then_job(provision())

with DAG("interval_held"):
    interval_then_job(provision(), pool="closed")

with DAG("interval_spot"):
    interval_then_job(provision(use_spot=True))

with DAG("make_named"):
    set_up_job(provision(**NAMED))

with DAG("use_named"):
    job_then_save(provision(**NAMED))
