"""Which operators launch() builds, and in what order they may run."""

import pytest
from airflow.sdk import DAG

from sky_airflow import Resources, Storage, Task, launch
from sky_airflow.spec.errors import InputError
from tests.operators.test_wiring import as_scheduled, upstreams

LOCAL = Resources("local")


def edges(task, **options):
    """Each task's upstream tasks, less provision and the teardown's."""
    with DAG("d") as dag:
        launch(task, group_id="g", **options)
    found = {name[2:]: {up[2:] for up in ups} for name, ups in upstreams(dag).items()}
    return {name: ups - {"provision"} for name, ups in found.items() if "teardown_result" not in name}


def test_only_the_phases_that_are_needed_are_built():
    assert set(edges(Task(run="true", workdir="."))) == {"provision", "run", "teardown"}
    assert set(edges(Task(setup="true"), cluster_name="kept")) == {"provision", "setup"}
    assert "teardown" in edges(Task(run="true"), cluster_name="kept", teardown=True)


@pytest.mark.parametrize("source", ["s3://bucket", "/worker/file", Storage(source="s3://bucket")])
def test_setup_waits_for_every_mount_since_any_file_may_refer_to_one(source):
    found = edges(Task(setup="pip install -r requirements.txt", run="true", file_mounts={"/data": source}))
    assert found["setup"] == {"mount_data"}
    assert found["run"] == {"setup", "mount_data"}


def test_mounts_go_on_top_of_the_working_folder_and_of_each_other():
    mounts = {"/a/b": "s3://two", "/a": "s3://one", "~/sky_workdir/cfg": "/cfg", "/a_b": "s3://three"}
    found = edges(Task(workdir=".", run="true", file_mounts=mounts))
    assert (found["mount_a_b"], found["mount_a_b_2"]) == ({"mount_a"}, set())
    assert found["mount_sky_workdir_cfg"] == {"workdir"}


def test_each_step_of_a_chain_has_its_own_cluster_and_follows_the_last_job():
    found = edges([Task(name="a b", run="true"), Task(run="true")])
    assert found["step_2.provision"] == {"a_b.run"}
    assert found["a_b.teardown"] == {"a_b.provision", "a_b.run"}


def test_what_cannot_be_had_is_refused_before_any_task_exists():
    chain = [
        Task(run="true", resources=LOCAL),
        Task(run="true", resources=Resources("azure", instance_type="NC6")),
    ]
    with DAG("d") as dag:
        with pytest.raises(InputError, match=r"'azure' is not supported.*pass infra"):
            launch(chain)
        with pytest.raises(InputError, match="is a container"):
            launch(Task(run="true", resources=Resources("aws", image_id="docker:x")), infra="local")
        assert not dag.tasks
        launch(chain, infra="gcp")
    assert dag.get_task("sky.step_2.provision").hardware == [Resources("gcp")]


def test_a_files_text_is_data_its_secrets_are_hidden_and_the_callers_envs_are_templates(tmp_path):
    (tmp_path / "beside.txt").touch()
    (tmp_path / "t.yaml").write_text(
        "envs: {FORMAT: '{{.Name}}', DAY: null}\n"
        "secrets: {TOKEN: planted-value, KEY: null}\n"
        "file_mounts: {/in: s3://bucket/$DAY, /b: beside.txt}\n"
        "run: docker ps --format '{{.ID}}' {{ ds }}\n"
    )
    with DAG("d") as dag:
        launch(tmp_path / "t.yaml", infra="local", envs={"DAY": "{{ ds }}"})
    assert "planted-value" not in str(vars(as_scheduled(dag).get_task("t.run")))
    run, data, beside = (dag.get_task(f"t.{name}") for name in ("run", "mount_in", "mount_b"))
    for task in (run, data):
        task.render_template_fields({"ds": "today"})
    assert run.command == "docker ps --format '{{.ID}}' {{ ds }}"
    assert (run.envs, run.secrets) == ({"FORMAT": "{{.Name}}", "DAY": "today"}, {"KEY": "KEY"})
    assert run.inline_secrets == {"TOKEN": "planted-value"}
    assert (data.source, beside.source) == ("s3://bucket/today", f"file://{tmp_path}/beside.txt")
