"""Sharded training on two spot machines, and then the same with no checkpoints, to compare."""

from airflow.sdk import DAG

from sky_airflow import (
    ProvisionOperator,
    Resources,
    RunOperator,
    SetupOperator,
    StorageSyncOperator,
    TeardownOperator,
)

SETUP = "pip install --quiet --no-compile torch==2.13.0 numpy"
TRAIN = """
export MASTER_ADDR=$SKY_HEAD_IP MASTER_PORT=29500 RANK=$SKYPILOT_NODE_RANK WORLD_SIZE=$SKYPILOT_NUM_NODES
python train.py
"""

with DAG("sharded"):
    cluster = ProvisionOperator(
        task_id="provision", hardware=Resources(infra="gcp/us-central1", use_spot=True), num_nodes=2
    )
    setup = SetupOperator(task_id="setup", cluster=cluster, workdir="job", command=SETUP)
    checkpoints = StorageSyncOperator(
        task_id="checkpoints",
        cluster=cluster,
        source="ckpt",
        destination="s3://store@{{ dag_run.conf.bucket }}",
        interval=1,
    )
    train = RunOperator(
        task_id="train", cluster=cluster, command=TRAIN, envs={"MARKS": "{{ dag_run.conf.marks }}"}, retries=0
    )
    undisturbed = RunOperator(task_id="undisturbed", cluster=cluster, command=TRAIN)
    TeardownOperator(task_id="teardown", cluster=cluster)
    [setup, checkpoints] >> train >> undisturbed
