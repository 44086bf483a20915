"""Each scenario runs on the release up to its `yield`, and from there on this checkout.

Their scripts follow dags/project/common.sh.
"""

import json

from tests.rig.airflow import poll


def deferred_two_node_job(site):
    store = site.stores["s3"]
    bucket = store.new_bucket()
    script = "write model/early-$rank before$rank; await_upgrade; write model/late after"
    run = site.trigger("save", script, infra="ssh/lab", nodes=2, bucket=bucket)
    yield from _deferred_across_the_upgrade(run, nodes=2)
    run.release()

    _assert_succeeds(run, ranks=["0", "1"])
    assert store.objects(bucket) == {"early-0": b"before0", "early-1": b"before1", "late": b"after"}


def interval_under_a_running_job(site):
    store = site.stores["s3"]
    bucket = store.new_bucket()
    script = "write ckpt/early before; write ckpt/step 1; await_upgrade; write ckpt/step 2"
    run = site.trigger("interval", script, infra="ssh/host1", bucket=bucket)
    poll(lambda: store.objects(bucket) == {"early": b"before", "step": b"1"}, "a periodic upload")
    yield from _deferred_across_the_upgrade(run)
    run.release()

    _assert_succeeds(run, ranks=["0"])
    assert store.objects(bucket) == {"early": b"before", "step": b"2"}


def interval_whose_job_starts_afterwards(site):
    store = site.stores["s3"]
    bucket = store.new_bucket()
    site.airflow.api("POST", "/pools", json={"name": "closed", "slots": 0})
    script = "write ckpt/shard-$rank $rank; write ckpt/step 1; await_upgrade; write ckpt/step 2"
    run = site.trigger("interval_held", script, infra="ssh/lab", nodes=2, bucket=bucket)
    run.wait_for("job", "scheduled")
    assert run.states()["checkpoints"] == "success"
    yield
    assert run.marked("ranks") == []
    site.airflow.api("PATCH", "/pools/closed", json={"pool": "closed", "slots": 1, "include_deferred": False})
    shards = {"shard-0": b"0", "shard-1": b"1"}
    poll(lambda: store.objects(bucket) == {**shards, "step": b"1"}, "a periodic upload")
    run.release()

    _assert_succeeds(run, ranks=["0", "1"])
    assert store.objects(bucket) == {**shards, "step": b"2"}


def kept_cluster(site):
    """The save fails for as long as its bucket does not exist."""
    store, bucket = site.stores["s3"], "made-too-late"
    run = site.trigger("save", "write model/weights precious", infra="aws/us-east-1", bucket=bucket)
    assert run.wait() == "failed"
    states = run.states()
    assert (states["job"], states["save"], states["teardown"]) == ("success", "failed", "failed")
    [instance] = run.machines()
    poll(lambda: instance.state == "stopped", "the kept machine to stop")
    yield
    row = _status(site, run)
    assert (row["state"], row["keep"]) == ("stopped", True)
    store.client.create_bucket(Bucket=bucket)
    run.clear("save")

    _assert_succeeds(run, ranks=["0"])
    assert store.objects(bucket) == {"weights": b"precious"}


def stopped_cloud_cluster(site):
    store = site.stores["s3"]
    bucket = store.new_bucket()
    made = site.trigger("make_named", "write cache/features 41", infra="gcp/us-east1")
    assert made.wait() == "success", made.report()
    [instance] = made.machines()
    poll(lambda: instance.state == "stopped", "the idle machine to power off")
    yield
    used = site.trigger("use_named", "cp -r cache model", infra="gcp/us-east1", bucket=bucket)

    _assert_succeeds(used, ranks=["0"])
    assert made.marked("ranks") == ["0"]
    assert store.objects(bucket) == {"features": b"41"}


def spot_job_preempted_afterwards(site):
    """On Compute Engine the disk goes with the machine, so only the bucket has the checkpoint."""
    store = site.stores["s3"]
    bucket = store.new_bucket()
    script = """
    [ -e ckpt/step ] || { write ckpt/step 3; write ckpt/state/weights early; await_upgrade; }
    write ckpt/step "$(cat ckpt/step) and on from $(cat ckpt/state/weights)"
    """
    run = site.trigger("interval_spot", script, infra="gcp/us-central1", bucket=bucket)
    poll(lambda: store.objects(bucket) == {"step": b"3", "state/weights": b"early"}, "a checkpoint")
    yield from _deferred_across_the_upgrade(run)
    [instance] = run.machines()
    site.fakes["gcp"].preempt(instance)
    poll(lambda: len(run.marked("ranks")) == 2 or run.state() == "failed", "the job to start again")
    run.release()

    _assert_succeeds(run, ranks=["0", "0"])
    assert run.marked("waiting") == ["0"], "The job began again from nothing"
    assert store.objects(bucket) == {"step": b"3 and on from early", "state/weights": b"early"}


SCENARIOS = [
    stopped_cloud_cluster,
    kept_cluster,
    spot_job_preempted_afterwards,
    deferred_two_node_job,
    interval_under_a_running_job,
    interval_whose_job_starts_afterwards,
]


def _deferred_across_the_upgrade(run, nodes=1):
    """Goes on once the new triggerer, which has a log of its own, watches the job."""
    run.wait_for_mark("waiting", nodes)
    run.wait_for_trigger("job")
    logs = run.log_files("job")
    yield
    poll(lambda: run.log_files("job") != logs, "the new triggerer to take over")


def _assert_succeeds(run, ranks):
    """`ranks` has an entry for each start of the job's script."""
    run.assert_ends("success")
    assert set(run.states().values()) == {"success"}
    assert sorted(run.marked("ranks")) == ranks
    assert run.tasks()["job"]["try_number"] == 1
    assert "The trigger failed" not in run.log("job")


def _status(site, run):
    rows = json.loads(site.command("status", "--json", "--infra", "aws/us-east-1").stdout)
    [row] = [row for row in rows if row["id"] in run.marked("clusters")]
    return row
