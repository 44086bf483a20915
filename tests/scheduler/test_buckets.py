"""Buckets under a real scheduler."""

import random

from tests.rig.airflow import PATIENCE_S, poll
from tests.rig.processes import processes_naming
from tests.rig.waiting import wait_until
from tests.scheduler.run import WAIT


def test_data_comes_in_and_checkpoints_and_the_model_go_out(site):
    s3, gs = site.stores["s3"], site.stores["gs"]
    buckets = {"s3": s3.new_bucket(), "gs": gs.new_bucket()}
    script = f"mkdir ckpt model; cp data/in ckpt/first; {WAIT}; cp data/in model/w; echo -n last > ckpt/last"
    run = site.trigger("buckets", script, hold=["provision"], **buckets)
    (run.marks / "data").mkdir()
    (run.marks / "data" / "in").write_text("x")
    run.release("go-provision")
    poll(lambda: s3.objects(buckets["s3"]) == {"ckpt/first": b"x"}, "the periodic upload")
    run.release()

    run.assert_ends("success")
    assert s3.objects(buckets["s3"]) == {"ckpt/first": b"x", "ckpt/last": b"last", "mirror/w": b"x"}
    asked = {"source_run_id": run.run_id, "source_task_id": "job"}
    [event] = site.airflow.api("GET", "/assets/events", params=asked)["asset_events"]
    assert event["extra"] == {"address": f"s3://{buckets['s3']}/ckpt", "result": None}
    links = site.airflow.api("GET", f"/dags/buckets/dagRuns/{run.run_id}/taskInstances/save/links")[
        "extra_links"
    ]
    assert links["Bucket"].endswith(f"/browser/{buckets['gs']}/")
    assert links["Sky"].startswith("/sky/#/run?dag=buckets&run=")
    assert s3.secret_access_key not in run.log("*") + str(run.xcom("checkpoints"))


def test_each_item_of_a_sweep_answers_for_its_own_checkpoints(site):
    bucket = site.stores["s3"].new_bucket()
    site.trigger("sweep_with_checkpoints", s3=bucket).assert_ends("success")
    assert site.stores["s3"].objects(bucket) == {"a/w": b"a", "b/w": b"b"}


def test_a_sync_outlives_its_worker(site):
    s3, noise = site.stores["s3"], random.Random(4)
    bucket, files = s3.new_bucket(), {f"f{number}": noise.randbytes(200_000) for number in range(100)}
    for name, content in files.items():
        s3.put(bucket, name, content)
    run = site.trigger("download_on_a_worker", s3=bucket)
    run.wait_for_mark("clusters")
    cluster_id = run.marked("clusters")[0]
    wait_until(lambda: processes_naming(f"'syncing', '{cluster_id}'"), PATIENCE_S, interval=0.2)
    site.slow_s3.freeze()
    run.kill_worker("data")
    site.slow_s3.restore()

    run.assert_ends("success")
    assert {path.name: path.read_bytes() for path in (run.marks / "data").iterdir()} == files
    assert run.tasks()["data"]["try_number"] == 2
