"""The five phases, which can each be held. A run is steered by its `conf` and by files in `conf.marks`.

A step that finds the file `hold-<moment>` there writes `at-<moment>`, and waits until the first is gone.
"""

import time
from datetime import timedelta
from pathlib import Path

from airflow.sdk import DAG, get_parsing_context

from sky_airflow import (
    ProvisionOperator,
    Resources,
    RunOperator,
    SetupOperator,
    StorageSyncOperator,
    TeardownOperator,
)

NAME = "{{ run_id }}"
ENVS = {"MARKS": "{{ dag_run.conf.marks }}"}
SETUP = """
set -e
echo "$SKYPILOT_NODE_RANK" >> "$MARKS/setups"
touch "$MARKS/at-setup"
while [ -e "$MARKS/hold-setup" ]; do sleep 1; done
head -c 100000 /dev/zero > installed
"""
# `wrote` and `printed` are the job's own account of what must not be lost. Each file is the run's input,
# followed by its line in `wrote`, so no two files, ranks or attempts have the same bytes.
JOB = """
set -e
rank=$SKYPILOT_NODE_RANK
exec 9> "$MARKS/lock-$rank"
flock -n 9 || touch "$MARKS/overlap"
echo "$rank" >> "$MARKS/starts"
pwd -P >> "$MARKS/folders"
start=$(grep -cx "$rank" "$MARKS/starts") n=0
say() { n=$((n + 1)); echo "line $rank.$start.$n."; }
last_words() { for _ in {1..20}; do say; done; echo "$rank.$start $n" >> "$MARKS/printed"; }
write() {
    for path in "ckpt/$1" "model/$1"; do
        cp data/input draft; printf %s "$rank $start $path" >> draft
        mkdir -p "${path%/*}"; mv draft "$path"; echo "$rank $start $path" >> "$MARKS/wrote"
    done
}
[ ! -e "$MARKS/answer-sigterm" ] || trap 'trap "" TERM; last_words; exit 143' TERM
test -e installed
echo "token $TOKEN"
printf %s "$TOKEN" | sha256sum > "$MARKS/token"
write shared
write "early-$rank"
while [ $n -lt 20 ]; do say; done
touch "$MARKS/at-job"
while [ -e "$MARKS/hold-job" ]; do say; sleep 1; done
write "late-$rank"
last_words
"""


def hold(moment):
    def wait(context, *result):
        marks = Path(context["dag_run"].conf["marks"])
        (marks / f"at-{moment}").touch()
        while (marks / f"hold-{moment}").exists():
            time.sleep(0.5)

    return wait


def bucket(task_id):
    return f"s3://{NAME}-{task_id}@{NAME}/{task_id}"


def phases(dag_id, options={}, cluster_name=None, **dag_options):  # noqa: B006
    """`options` holds more arguments, by task."""
    if get_parsing_context().dag_id not in (None, dag_id):
        return
    with DAG(dag_id, **dag_options):
        cluster = ProvisionOperator(
            task_id="provision",
            hardware=Resources(infra="{{ dag_run.conf.infra }}", use_spot=dag_id.startswith("spot")),
            num_nodes="{{ dag_run.conf.nodes }}",
            cluster_name=cluster_name,
            idle_timeout="{{ dag_run.conf.idle }}",
            aws_conn_id="{{ dag_run.conf.cloud }}",
            gcp_conn_id="{{ dag_run.conf.cloud }}",
            pre_execute=hold("launch"),
            post_execute=hold("provision"),
        )

        def task(operator, task_id, **arguments):
            return operator(task_id=task_id, cluster=cluster, **arguments, **options.get(task_id, {}))

        (
            task(StorageSyncOperator, "data", source=bucket("data"), destination="data")
            >> task(SetupOperator, "setup", command=SETUP, envs=ENVS)
            >> task(StorageSyncOperator, "ckpt", source="ckpt", destination=bucket("ckpt"), interval=15)
            >> task(RunOperator, "job", command=JOB, envs=ENVS, secrets={"TOKEN": "planted"})
            >> task(StorageSyncOperator, "save", source="model", destination=bucket("save"))
        )
        task(TeardownOperator, "teardown", pre_execute=hold("teardown"))


BLOCKING = {"deferrable": False}
TIMEOUT = {"execution_timeout": timedelta(seconds=45)}

for kind in ("plain", "spot"):
    phases(kind)
    phases(f"{kind}_blocking", {"job": BLOCKING})
for task_id in ("data", "setup", "job", "save"):
    phases(f"timeout_{task_id}", {task_id: TIMEOUT})
phases("timeout_blocking", {"job": TIMEOUT | BLOCKING})
for moment in ("provision", "job", "save"):
    phases(f"paused_{moment}")
phases("limited", dagrun_timeout=timedelta(hours=1))
phases("named", cluster_name="{{ dag_run.conf.cloud }}")
