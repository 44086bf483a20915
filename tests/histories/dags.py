"""From a plan to a real DAG."""

import inspect
import shlex

from airflow.providers.standard.operators.python import (
    BranchPythonOperator,
    PythonOperator,
    ShortCircuitOperator,
)
from airflow.sdk import DAG, chain
from airflow.sdk.exceptions import AirflowFailException, AirflowSkipException

from sky_airflow import (
    ProvisionOperator,
    Resources,
    RunOperator,
    SetupOperator,
    StorageSyncOperator,
    TeardownOperator,
)
from tests.histories.deployment import infra_of
from tests.histories.plans import FORMS

HAS_MISSING_OK = "missing_ok" in inspect.signature(StorageSyncOperator.__init__).parameters


def script_path(folder, run_id, task_id):
    """Where a job finds what it is to do this time."""
    return folder / "scripts" / f"{run_id}-{task_id}.sh"


def destination(folder, run_id, task_id):
    return folder / "saved" / str(run_id) / task_id


def project(folder, dag_id):
    return folder / "projects" / dag_id


def build(run, setting, folder):
    """The DAG of `run.plan`. Its task `check` lets what follows it run if `run.passes`."""
    plan = run.plan
    size = {} if setting.backend == "local" else {"instance_type": "n2-standard-2"}
    defaults = {"retries": plan.retries, "deferrable": setting.deferrable}
    with DAG(plan.dag_id, default_args=defaults) as dag:
        cluster = ProvisionOperator(
            task_id="provision",
            hardware=Resources(infra_of(setting), **size),
            num_nodes=setting.num_nodes,
            cluster_name="shared" if setting.named else None,
        )
        tasks = {task_id: _task(task_id, plan, cluster, folder, lambda: run.passes) for task_id in plan.tasks}
        for task_ids in plan.chains:
            chain(*map(tasks.get, task_ids))
        if plan.tears_down:
            TeardownOperator(task_id="teardown", cluster=cluster)
    return dag


def _task(task_id, plan, cluster, folder, passes):
    workdir = project(folder, plan.dag_id) if task_id in plan.senders else None
    if task_id == "setup":
        return SetupOperator(task_id=task_id, cluster=cluster, workdir=workdir)
    if task_id in plan.jobs:
        script = shlex.quote(str(script_path(folder, "{{ run_id }}", task_id)))
        return RunOperator(task_id=task_id, cluster=cluster, workdir=workdir, command=f"source {script}")
    if task_id == "check":
        return _check(plan.check, passes)
    save = plan.saves[task_id]
    options = {"missing_ok": True} if save.missing_ok else {}
    options |= {} if save.all_nodes is None else {"all_nodes": save.all_nodes}
    # /dev/null is no folder, so nothing can be made under it.
    target = "/dev/null/saved" if save.blocked else destination(folder, "{{ run_id }}", task_id)
    return StorageSyncOperator(
        task_id=task_id,
        cluster=cluster,
        destination=f"file://{target}/",
        trigger_rule=save.trigger_rule,
        **FORMS[save.form][0],
        **options,
    )


def _check(kind, passes):
    def choose(task):
        return sorted(task.downstream_task_ids) if passes() else None

    def insist():
        if not passes():
            raise AirflowSkipException if kind == "skips itself" else AirflowFailException

    operator, function = {
        "branch": (BranchPythonOperator, choose),
        "short circuit": (ShortCircuitOperator, passes),
    }.get(kind, (PythonOperator, insist))
    return operator(task_id="check", python_callable=function)
