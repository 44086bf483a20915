"""Whole syncs between real stores, nodes and the worker."""

import asyncio
import os
import random
import time
from pathlib import Path

import pytest

from sky_airflow import Storage
from sky_airflow.lifecycle import grants
from sky_airflow.lifecycle.sync import bucket_of
from sky_airflow.spec.errors import InputError, JobFailed, SkyError
from tests.rig.site import Driver, PlainSite
from tests.rig.waiting import wait_until

FILES = {
    "empty": b"",
    "a b/é'\"$(x)*.txt": b"odd",
    "-dash": b"1",
    "deep/er/w.pt": random.Random(1).randbytes(300_000),
}
RUN = {"dag_id": "d", "run_id": "1", "task_id": "t"}


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def site(tmp_path, s3, gcs):
    site = PlainSite(tmp_path)
    site.stores = {"s3": s3, "gs": gcs}
    return site


@pytest.fixture
def pair(site):
    with Driver(site, num_nodes=2) as driver:
        yield driver


@pytest.fixture
def one(site):
    with Driver(site) as driver:
        yield driver


@pytest.fixture
def folder(tmp_path):
    for name, content in FILES.items():
        (tmp_path / "folder" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "folder" / name).write_bytes(content)
    return tmp_path / "folder"


def test_every_direction_is_exact(pair, store, s3, gcs, folder, tmp_path):
    other = gcs if store is s3 else s3
    first, second = store.new_bucket(), other.new_bucket()
    here, there = f"{store.kind}://{first}", f"{other.kind}://{second}"
    pair.sync(folder, f"{here}/in")
    assert store.objects(first) == {f"in/{name}": content for name, content in FILES.items()}
    assert pair.sync(f"{here}/in", "data")["files"] == 4
    assert contents(pair.workdir(0) / "data") == contents(pair.workdir(1) / "data") == FILES
    pair.sync("data", f"{here}/out", exclude=["-dash"])
    pair.sync(f"{here}/out", there)
    pair.sync(there, tmp_path / "back")
    assert contents(tmp_path / "back") == {
        name: content for name, content in FILES.items() if name != "-dash"
    }
    assert pair.sync(f"{here}/in", "data")["bytes_sent"] == 0
    assert os.listdir(pair.site.settings.local_root) == [pair.request.id]
    assert not list(pair.home().glob(".sky_airflow/clusters/*/grants/*"))


@pytest.mark.parametrize("key", ["best.pt", "models/best.pt"])
def test_one_object_goes_each_way_with_a_grant_for_it_alone(one, s3, key):
    address, copy = f"s3://{(bucket := s3.new_bucket())}/{key}", f"s3://{bucket}/copy.pt"
    (one.workdir() / "weights").write_text("trained")
    for ends in ("weights", address), (address, copy), (copy, "fetched"):
        assert [one.sync(*ends)["bytes_sent"] for _ in range(2)] == [7, 0]
    assert (one.workdir() / "fetched").read_text() == "trained"


def test_outputs_come_from_rank_0_or_from_each_rank_apart(pair, s3, tmp_path):
    bucket = s3.new_bucket()
    pair.run("mkdir out; echo -n $SKYPILOT_NODE_RANK > out/w.pt; touch out/skip.tmp")
    pair.sync("out/w.pt", f"s3://{bucket}/head.pt")
    pair.sync("out", f"s3://{bucket}/all", all_nodes=True, include=["*.pt"])
    pair.sync("out", tmp_path / "all", all_nodes=True, include=["*.pt"])
    assert s3.objects(bucket) == {"head.pt": b"0", "all/rank-0/w.pt": b"0", "all/rank-1/w.pt": b"1"}
    assert contents(tmp_path / "all") == {"rank-0/w.pt": b"0", "rank-1/w.pt": b"1"}


def test_bad_input_names_the_path_and_changes_nothing(one, s3):
    bucket = s3.new_bucket()
    for source, destination, options, message in [
        (f"s3://{bucket}/typo", "data", {}, "typo"),
        ("s3://no-such-bucket", "data", {}, "no-such-bucket"),
        ("typo", f"s3://{bucket}", {}, "typo"),
        ("a", "b", {}, "both on the nodes"),
        ("a", f"s3://{bucket}", {"mode": "MOUNT"}, "needs a bucket as source"),
        (f"s3://{bucket}", "a", {"interval_s": 5}, "interval needs"),
    ]:
        with pytest.raises(InputError, match=message):
            one.sync(source, destination, **options)
    assert (os.listdir(one.workdir()), s3.objects(bucket)) == ([], {})


def test_a_folder_goes_to_a_named_bucket_that_is_made_on_first_use(one, store, folder):
    storage = Storage(source=folder.name, name=f"named-{time.time_ns()}", store=store.kind)
    address = asyncio.run(bucket_of(one.attempt(), one.cluster, storage, folder.parent, {}))
    assert str(address) == f"{store.kind}://{storage.name}"
    assert store.objects(storage.name) == FILES


def arm(driver, destination, work="save", run=RUN, interval_s=1, **options):
    attempt = driver.attempt(work, owner=run)
    return driver.sync("ckpt", destination, attempt, interval_s=interval_s, **options)["record"]["sync"]


def test_uploads_go_on_with_nobody_watching_and_the_last_is_exact_even_after_a_failure(one, store):
    bucket = store.new_bucket()
    arm(one, f"{store.kind}://{bucket}")
    attempt = one.attempt(owner=RUN)
    script = "mkdir ckpt; echo -n 1 > ckpt/w; until [ -e go ]; do sleep 0.1; done; echo -n 2 > ckpt/w; exit 7"
    one.run(script, attempt, detach=True)
    wait_until(lambda: store.objects(bucket) == {"w": b"1"})
    (one.workdir() / "go").touch()
    wait_until(lambda: store.objects(bucket) == {"w": b"2"})
    with pytest.raises(JobFailed, match="exit code 7"):
        one.run(script, one.attempt(attempt.work, id=attempt.id, owner=RUN))


def test_another_runs_job_leaves_this_runs_destination_alone(one, s3):
    bucket = s3.new_bucket()
    arm(one, f"s3://{bucket}", interval_s=600)
    one.run("mkdir ckpt; echo -n mine > ckpt/w", one.attempt(owner=RUN))
    assert s3.objects(bucket) == {"w": b"mine"}
    one.run("echo -n theirs > ckpt/w", one.attempt(owner={**RUN, "run_id": "2"}))
    assert s3.objects(bucket) == {"w": b"mine"}


def test_fresh_nodes_get_this_runs_uploads_and_older_ones_only_on_request(site, s3):
    bucket = s3.new_bucket()
    s3.put(bucket, "older", b"0")
    time.sleep(1.1)
    with Driver(site) as first:
        record = arm(first, f"s3://{bucket}")
        assert contents(first.workdir()) == {}
        first.run("mkdir ckpt; echo -n 1 > ckpt/ours", first.attempt(owner=RUN))
    with Driver(site, num_nodes=2) as second:
        arm(second, f"s3://{bucket}", ours_after=record["ours_after"])
        assert contents(second.workdir(0)) == contents(second.workdir(1)) == {"ckpt/ours": b"1"}
    with Driver(site) as third:
        arm(third, f"s3://{bucket}", resume=True)
        assert contents(third.workdir()) == {"ckpt/ours": b"1", "ckpt/older": b"0"}


def test_a_failed_last_upload_keeps_the_disk_and_is_retried_without_the_job(one, s3):
    bucket = s3.new_bucket()
    arm(one, f"s3://{bucket}", interval_s=600)
    s3.delete_bucket(bucket)
    first = one.attempt(owner=RUN)
    script, outputs = (
        "mkdir ckpt; echo -n x >> ckpt/w",
        [{"sync": "s", "task": "save", "path": "ckpt", "all_nodes": False}],
    )
    with pytest.raises(SkyError, match="The job succeeded, but its outputs are not in the bucket"):
        one.run(script, first, outputs=outputs)
    assert one.tear_down(may_hold_more=True)["kept"] == 1
    assert not list(one.home().glob(".sky_airflow/clusters/*/grants/*"))
    assert asyncio.run(bucket_of(one.attempt(), None, Storage(name=bucket, store="s3"), Path(), {}))
    assert s3.objects(bucket) == {}
    one.run(script, one.attempt(first.work, id=first.id, owner=RUN, try_number=2), outputs=outputs)
    assert s3.objects(bucket) == {"w": b"x"}
    assert one.tear_down(may_hold_more=True)["removed"] == 1


def test_a_folder_that_never_appears_fails_the_last_job(one, s3):
    arm(one, f"s3://{s3.new_bucket()}")
    output = {"sync": "s", "task": "t", "path": "ckpt", "all_nodes": False}
    one.run("mkdir checkpoints", one.attempt(owner=RUN), outputs=[output])
    with pytest.raises(InputError, match="ckpt"):
        one.run("true", one.attempt(owner=RUN), outputs=[{**output, "must_exist": True}])


def test_credentials_are_renewed_while_a_job_is_watched(one, s3, monkeypatch):
    from sky_airflow.storage import access

    issued, real = [], access.grant_for_worker

    def short_lived(*arguments):
        issued.append(time.time())
        return {**real(*arguments), "expires": time.time() + 2}

    monkeypatch.setattr(access, "grant_for_worker", short_lived)
    monkeypatch.setattr(grants, "SHORTEST_PAUSE_S", 0.2)
    bucket = s3.new_bucket()
    arm(one, f"s3://{bucket}", interval_s=600)
    one.run("sleep 4; mkdir ckpt; echo -n 1 > ckpt/w", one.attempt(owner=RUN))
    assert len(issued) >= 4
    assert s3.objects(bucket) == {"w": b"1"}
