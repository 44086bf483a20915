"""Train on a named cluster, beside TensorBoard. Watch with `sky-airflow forward tb 6006`."""

from airflow.sdk import DAG, Param

from sky_airflow import (
    ProvisionOperator,
    Resources,
    RunOperator,
    SetupOperator,
    StorageSyncOperator,
    TeardownOperator,
)

FORM = {
    "size": Param("full", enum=["full", "small"], description="small takes seconds on a CPU."),
    "infra": Param("aws", type="string"),
    "gpus": Param("L4:1", type=["null", "string"], description="Empty for none."),
    "cluster_name": Param("tb", type="string"),
    "steps": Param(5000, type="integer", minimum=1),
    "output": Param(type="string", pattern="^(s3|gs)://", description="Gets a folder for each run."),
    "linger": Param("20m", type="string", description="How long TensorBoard stays up after training."),
}

SETUP = """
set -e
conda activate resnet 2>/dev/null || conda create --yes --quiet --name resnet 'python>=3.11,<3.14' pip
conda activate resnet
pip install --quiet --no-compile -r requirements.txt
if [ "$SIZE" = full ]; then pip install --quiet -r requirements.txt 'jax[cuda12]'; fi
"""
TRAIN = 'conda activate resnet && python main.py --size "$SIZE" --steps "$STEPS" --workdir "runs/$RUN"'
SERVE = "conda activate resnet && tensorboard --logdir runs --host 127.0.0.1 --port 6006"

with DAG("tensorboard", description=__doc__, params=FORM, is_paused_upon_creation=True, max_active_runs=1):
    cluster = ProvisionOperator(
        task_id="provision",
        hardware=Resources(infra="{{ params.infra }}", accelerators="{{ params.gpus or '' }}"),
        cluster_name="{{ params.cluster_name }}",
    )
    # With the folder named on each job, clearing one runs it on today's edits.
    on_cluster = {"cluster": cluster, "workdir": "jobs/resnet"}
    size = {"SIZE": "{{ params.size }}"}
    setup = SetupOperator(task_id="setup", command=SETUP, envs=size, **on_cluster)
    upload = StorageSyncOperator(
        task_id="upload", cluster=cluster, source="runs", destination="{{ params.output }}", interval="60s"
    )
    envs = {**size, "STEPS": "{{ params.steps }}", "RUN": "{{ dag_run.run_after | ts_nodash }}"}
    train = RunOperator(task_id="train", command=TRAIN, envs=envs, detach=True, **on_cluster)
    # A service reserves no GPU, so it does not queue behind the training.
    serve = RunOperator(task_id="serve", command=SERVE, detach=True, ports=6006, **on_cluster)
    # This waits for the training. Without it, the cluster stays until `sky-airflow down`.
    TeardownOperator(task_id="teardown", cluster=cluster, linger="{{ params.linger }}")
    [setup, upload] >> train >> serve
