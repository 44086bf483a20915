"""DAGs to watch. A run's `conf` names a folder, `marks`, and may give the job's `script`."""

from airflow.sdk import DAG

from sky_airflow import (
    ProvisionOperator,
    Resources,
    RunOperator,
    SetupOperator,
    StorageSyncOperator,
    TeardownOperator,
)

MARKS = "{{ dag_run.conf.marks }}"

with DAG("classifier"):
    cluster = ProvisionOperator(task_id="provision", hardware=Resources(infra="local"))
    data = StorageSyncOperator(
        task_id="data", cluster=cluster, source=f"file://{MARKS}/data", destination="data"
    )
    setup = SetupOperator(task_id="setup", cluster=cluster, workdir="project", command="python3 --version")
    train = RunOperator(task_id="train", cluster=cluster, command="python3 train.py", envs={"MARKS": MARKS})
    save = StorageSyncOperator(
        task_id="save", cluster=cluster, source="model", destination=f"file://{MARKS}/saved"
    )
    TeardownOperator(task_id="teardown", cluster=cluster)
    [data, setup] >> train >> save

with DAG("script"):
    cluster = ProvisionOperator(task_id="provision", hardware=Resources(infra="local"))
    RunOperator(task_id="job", cluster=cluster, command="{{ dag_run.conf.script }}")
    TeardownOperator(task_id="teardown", cluster=cluster)

with DAG("no_teardown"):
    cluster = ProvisionOperator(task_id="provision", hardware=Resources(infra="local"))
    RunOperator(task_id="job", cluster=cluster, command="{{ dag_run.conf.script }}", detach=True)

with DAG("two_gpus"):
    hardware = Resources(infra="gcp/us-central1", accelerators="L4")
    cluster = ProvisionOperator(task_id="provision", hardware=hardware, num_nodes=2)
    RunOperator(task_id="train", cluster=cluster, workdir="project", command="MARKS=. python3 train.py")
    TeardownOperator(task_id="teardown", cluster=cluster)
