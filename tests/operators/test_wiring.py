"""The edges and settings that the scheduler sees, read back from the serialised DAG."""

import itertools
import subprocess
import sys
from datetime import timedelta

import msgspec
import pytest
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, TaskGroup, task_group
from airflow.serialization.serialized_objects import DagSerialization

from sky_airflow import (
    ProvisionOperator,
    Resources,
    RunOperator,
    SetupOperator,
    StorageSyncOperator,
    TeardownOperator,
)


def as_scheduled(dag):
    dag.validate()
    # The DAG processor sends it through msgpack, which refuses subclasses of str and dict.
    sent = msgspec.msgpack.encode(DagSerialization.to_dict(dag))
    return DagSerialization.from_dict(msgspec.msgpack.decode(sent))


def upstreams(dag):
    return {task.task_id: set(task.upstream_task_ids) for task in as_scheduled(dag).tasks}


def provision(**arguments):
    return ProvisionOperator(task_id="up", hardware=Resources(infra="local"), **arguments)


DECLARATIONS = [
    lambda cluster: SetupOperator(task_id="setup", cluster=cluster),
    lambda cluster: RunOperator.partial(task_id="sweep", cluster=cluster).expand(command=["a", "b"]),
    lambda cluster: StorageSyncOperator.partial(task_id="save", cluster=cluster).expand_kwargs(
        [{"source": "a"}]
    ),
    lambda cluster: TeardownOperator(task_id="down", cluster=cluster),
]


@pytest.mark.parametrize("order", list(itertools.permutations(DECLARATIONS))[::5])
def test_the_order_of_declaration_does_not_matter(order):
    with DAG("d") as dag:
        cluster = provision()
        for declare in order:
            declare(cluster)
    assert upstreams(dag) == {
        "up": set(),
        **{name: {"up"} for name in ("setup", "sweep", "save")},
        "down": {"up", "setup", "sweep", "save"},
        "down_result": {"up", "down"},
    }


def test_teardown_ignores_defaults_that_would_hold_it_back():
    defaults = {"depends_on_past": True, "retries": 2, "trigger_rule": "all_success"}
    with DAG(
        "d", default_args=defaults | {"execution_timeout": timedelta(hours=1), "do_xcom_push": False}
    ) as dag:
        TeardownOperator(task_id="down", cluster=provision())
    assert (dag.get_task("down").execution_timeout, dag.get_task("up").do_xcom_push) == (None, True)
    down, result = map(as_scheduled(dag).get_task, ["down", "down_result"])
    assert [(task.depends_on_past, task.trigger_rule, task.retries) for task in (down, result)] == [
        (False, "all_done", 2),
        (False, "all_done", 3),
    ]
    assert (down.on_failure_fail_dagrun, result.on_failure_fail_dagrun) == (False, True)


def test_a_sync_with_no_cluster_has_nothing_to_do_with_other_tasks():
    with DAG("d") as dag:
        EmptyOperator(task_id="other")
        StorageSyncOperator(task_id="copy", source="s3://a", destination="s3://b", interval=60)
    assert upstreams(dag) == {"other": set(), "copy": set()}


def test_clusters_and_groups_keep_to_themselves():
    def phases(**arguments):
        cluster = provision(**arguments)
        RunOperator(task_id="run", cluster=cluster, command="true")
        TeardownOperator(task_id="down", cluster=cluster)

    with DAG("d") as dag:
        with TaskGroup("a"):
            phases()
        task_group(group_id="b")(lambda count: phases(num_nodes=count)).expand(count=[1, 2])
    edges = upstreams(dag)
    for group in "ab":
        assert edges[f"{group}.down"] == {f"{group}.up", f"{group}.run"}
        assert edges[f"{group}.down_result"] == {f"{group}.up", f"{group}.down"}


def test_other_trigger_rules_still_parse_and_keep_their_meaning():
    with DAG("d") as dag:
        cluster = provision()
        RunOperator(task_id="anyway", cluster=cluster, command="true", trigger_rule="all_done")
        RunOperator(task_id="a", cluster=cluster, command="true") >> RunOperator(
            task_id="join", cluster=cluster, command="true", trigger_rule="one_success"
        )
    edges = upstreams(dag)
    assert (edges["anyway"], edges["up_ready"], edges["join"]) == ({"up_ready"}, {"up"}, {"a"})


def test_what_follows_teardown_also_follows_its_result():
    with DAG("d") as dag:
        down = TeardownOperator(task_id="down", cluster=provision())
        down >> EmptyOperator(task_id="a")
        EmptyOperator(task_id="b") << down
        down >> EmptyOperator(task_id="alert", trigger_rule="one_failed")
    edges = upstreams(dag)
    assert (edges["a"], edges["b"], edges["alert"]) == ({"down", "down_result"},) * 2 + ({"down"},)


def test_spare_retries_never_replace_the_users_own():
    with DAG("d"):
        cluster = provision()
        plain = RunOperator(task_id="a", cluster=cluster, command="true")
        none = RunOperator(task_id="b", cluster=cluster, command="true", retries=0)
        mapped = RunOperator.partial(task_id="c", cluster=cluster).expand(command=["true"])
    tasks = [plain, none, mapped.unmap({"command": "true"})]
    assert [(task.retries, task.retries_are_spare) for task in tasks] == [(3, True), (0, False), (3, True)]


def test_mistakes_are_named_when_the_dag_is_parsed():
    with DAG("d"):
        cluster = provision()
        TeardownOperator(task_id="down", cluster=cluster)
        with pytest.raises(ValueError, match="down already tears down"):
            TeardownOperator(task_id="again", cluster=cluster)
        with pytest.raises(TypeError, match="must be a ProvisionOperator or a cluster's name"):
            RunOperator(task_id="run", cluster=cluster.output, command="true")
        with pytest.raises(TypeError, match="hardware="):
            ProvisionOperator(task_id="other", resources=Resources())


def test_parsing_a_dag_loads_no_ssh_or_cloud_library():
    code = (
        "import sys, sky_airflow; assert 'airflow' not in sys.modules; from sky_airflow import *;"
        "print(list({'paramiko', 'boto3', 'googleapiclient', 'sky_airflow.lifecycle'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()[-1] == "[]"


def test_airflow_discovers_the_provider_and_its_settings():
    from airflow.providers_manager import ProvidersManager

    assert "deployment" in dict(ProvidersManager().provider_configs)["sky-airflow"]["sky_airflow"]["options"]
