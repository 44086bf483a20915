"""The fake clouds under a real scheduler, and the commands that look after them."""

import json

from tests.rig.airflow import poll
from tests.scheduler.run import WAIT


def test_a_run_marked_failed_mid_job_leaves_no_machine_and_no_key(site):
    site.fake("aws")
    run = site.trigger("cloud_job", WAIT, infra="aws/us-east-1")
    run.wait_for("job", "deferred")
    key = run.machines()[0].tags["sky-key"]
    run.mark_failed()
    run.assert_ends("failed")
    variables = site.airflow.api("GET", "/variables")["variables"]
    assert not [variable for variable in variables if key in variable["key"]]
    assert run.xcom("teardown")["machine_hours"] > 0
    assert "PRIVATE KEY" not in run.log("*")


def test_teardown_finds_the_machines_of_a_provision_that_left_no_xcom(site):
    site.fake("gcp")
    run = site.trigger("cloud_job", infra="gcp", fail=["provision"])
    run.assert_ends("failed")
    assert run.xcom("teardown")["removed"] == 1


def test_a_named_cluster_powers_off_wakes_for_another_dag_and_is_taken_down_by_hand(site):
    site.fake("gcp")
    made = site.trigger("make_named", infra="gcp/us-east1", name="Shared box", idle="15s")
    assert made.wait() == "success", made.report()
    [instance] = made.machines()
    poll(lambda: instance.state == "stopped", "the idle machine to power off")
    instance.machine.path("/home/ubuntu/sky_workdir/kept").write_text("41")

    [row] = [
        row for row in json.loads(site.command("status", "--json").stdout) if row["name"] == "Shared box"
    ]
    assert (row["state"], row["dag_id"], row["run_id"]) == ("stopped", "make_named", made.run_id)
    used = site.trigger("use_named", "cp kept $SKY_RESULT", name="Shared box")
    reaping = site.trigger("reap")
    assert (used.wait(), used.xcom("job")["result"]) == ("success", 41)
    assert (reaping.wait(), reaping.xcom("reap")) == ("success", [])

    site.command("down", "Shared box")
    assert made.machines() == []
    variables = site.airflow.api("GET", "/variables")["variables"]
    assert not [
        each for each in variables if "Shared box" in each["key"] or instance.tags["sky-key"] in each["key"]
    ]


def test_a_two_node_job_that_loses_a_node_finishes_from_its_checkpoint_on_its_first_try(site):
    fake, s3 = site.fake("aws"), site.stores["s3"]
    bucket = s3.new_bucket()
    script = """
    test -e train.sh || exit 1
    [ -e ckpt/step ] && exec sh -c 'cat ckpt/step installed | paste -s >> "$MARKS/resumed"'
    mkdir ckpt; echo 3 > ckpt/step; until [ -e "$MARKS/go" ]; do sleep 0.2; done; echo Before it; sleep 600
    """
    run = site.trigger("spot_pair", script, bucket=bucket)
    poll(lambda: s3.objects(bucket) == {"step": b"3\n"}, "a checkpoint")
    run.wait_for("job", "deferred")
    run.release()
    poll(lambda: "[rank 1] Before it" in run.log("job"), "the triggerer to log a line")
    fake.preempt(run.machines()[1])

    run.assert_ends("success")
    assert run.tasks()["job"]["try_number"] == 1
    shown = site.airflow.api("GET", f"/dags/spot_pair/dagRuns/{run.run_id}/taskInstances/job/logs/1")
    assert str(shown).count("[rank 1] Before it") == 1
    assert sorted(run.marked("resumed")) == [
        f"3\t{rank} {run.run_id} {s3.secret_access_key}" for rank in (0, 1)
    ]
    assert s3.secret_access_key not in str(run.xcom("setup", "sky_record"))
