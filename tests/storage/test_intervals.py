"""Periodic uploads, and what comes back from them."""

import asyncio
import contextlib
import shlex
import time
from pathlib import Path

import pytest

from sky_airflow import Storage
from sky_airflow.lifecycle import grants, nodes
from sky_airflow.lifecycle.fetch import fetch
from sky_airflow.lifecycle.sync import bucket_of
from sky_airflow.spec import address
from sky_airflow.spec.errors import InputError, JobFailed, SkyError
from tests.rig.folders import contents, write
from tests.rig.site import Driver
from tests.rig.waiting import wait_until
from tests.storage.arming import AWAIT, NEXT_RUN, RUN, arm, job


def on_all(driver, name):
    for node in driver.cluster.nodes:
        (driver.workdir(node.rank) / name).touch()


def restored(site, destination, series, num_nodes=1, work=None, **options):
    """What a job finds on each rank of new machines."""
    with Driver(site, name="fresh", num_nodes=num_nodes) as fresh:
        arm(fresh, destination, **series, **options)
        job(fresh, "mkdir -p ckpt; cp -r ckpt found; touch ckpt/begun", options.get("run", RUN), work)
        return [contents(fresh.workdir(rank) / "found") for rank in range(num_nodes)]


def vanish(driver):
    """With no time for a last upload."""
    for home in driver.home().parent.iterdir():
        for grant in home.glob(".sky_airflow/clusters/*/grants/*/grant.json"):
            grant.unlink()
    asyncio.run(nodes.terminate(driver.site, driver.cluster.nodes))


def test_uploads_go_on_with_nobody_watching_and_the_last_is_exact_even_after_a_failure(one, store):
    bucket = store.new_bucket()
    arm(one, f"{store.kind}://{bucket}")
    attempt = one.attempt(owner=RUN)
    script = AWAIT + "mkdir ckpt; echo -n 1 > ckpt/w; await go; echo -n 2 > ckpt/w; exit 7"
    one.run(script, attempt, detach=True)
    wait_until(lambda: store.objects(bucket) == {"w": b"1"})
    on_all(one, "go")
    wait_until(lambda: store.objects(bucket) == {"w": b"2"})
    with pytest.raises(JobFailed, match="exit code 7"):
        one.run(script, one.attempt(attempt.work, id=attempt.id, owner=RUN, try_number=2))
    assert sorted(key.split("/")[2] for key in store.bookkeeping(bucket)) == ["index", "snapshots"]
    assert one.sync(f"{store.kind}://{bucket}", "back", one.attempt(owner=RUN))["files"] == 1
    assert one.tear_down()["removed"] == 1


def test_another_runs_job_leaves_this_runs_destination_alone(one, s3):
    bucket = s3.new_bucket()
    arm(one, f"s3://{bucket}", interval_s=600)
    job(one, "mkdir ckpt; echo -n mine > ckpt/w")
    job(one, "echo -n theirs > ckpt/w", NEXT_RUN)
    assert s3.objects(bucket) == {"w": b"mine"}


def test_new_machines_get_this_runs_state_with_the_files_that_equal_last_weeks(site, one, store, printed):
    bucket = store.new_bucket()
    for name, data in {"config": b"{}", "w": b"last week", "older": b"0"}.items():
        store.put(bucket, f"p/{name}", data)
    destination = f"{store.kind}://{bucket}/p"
    series = arm(one, destination)
    job(one, "test ! -e ckpt && mkdir ckpt && echo -n {} > ckpt/config && echo -n 500 > ckpt/w")
    assert restored(site, destination, series, 2) == [{"config": b"{}", "w": b"500"}] * 2
    assert any(f"Restored ckpt from {destination} as it was at" in line for line in printed)


def test_resume_brings_the_last_runs_state_and_other_tools_files_but_nothing_deleted(site, one, s3):
    bucket = s3.new_bucket()
    s3.put(bucket, "older", b"0")
    arm(one, f"s3://{bucket}")
    job(one, "mkdir -p ckpt/tmp-1; echo -n 1 > ckpt/tmp-1/w")
    job(one, "mv ckpt/tmp-1 ckpt/step-1")
    assert s3.objects(bucket).keys() == {"older", "tmp-1/w", "step-1/w"}
    assert restored(site, f"s3://{bucket}", {}, run=NEXT_RUN, resume=True) == [
        {"older": b"0", "step-1/w": b"1"}
    ]
    assert restored(site, f"s3://{bucket}", {}, run={**RUN, "run_id": "3"}) == [{}]


def test_what_release_0_1_uploaded_comes_back_by_its_date(site, s3):
    bucket = s3.new_bucket()
    s3.put(bucket, "older", b"0")
    time.sleep(0.1)
    series = {"ours_after": time.time()}
    time.sleep(1)
    s3.put(bucket, "ours", b"1")
    assert restored(site, f"s3://{bucket}", series, 2) == [{"ours": b"1"}] * 2


@pytest.mark.parametrize("ending", ["vanishes", "is cancelled"])
def test_half_a_save_never_replaces_a_whole_one(site, one, s3, ending):
    bucket, whole = s3.new_bucket(), {"model": b"\x001", "optim": b"\x001", "step-1/a": b"1"}
    series = arm(one, f"s3://{bucket}")
    script = r"""mkdir -p ckpt/step-1; cd ckpt; echo -n 1 > step-1/a; printf '\0%s' 1 | tee model > optim
        await ../go; exec 3> optim; printf '\0%s' 2 > model; rm -r step-1; printf '\0' >&3
        touch ../half; sleep 600"""
    job_id = job(one, script, detach=True)["job_id"]
    wait_until(lambda: s3.objects(bucket) == whole)
    on_all(one, "go")
    wait_until((one.workdir() / "half").exists)
    time.sleep(3)
    if ending == "vanishes":
        vanish(one)
    else:
        one.ask("jobs.cancel", job_ids=[job_id], leftovers=True)
    assert s3.objects(bucket) == whole
    if ending == "is cancelled":
        job(one, "cp -r ckpt found")
        assert contents(one.workdir() / "found") == whole
    assert restored(site, f"s3://{bucket}", series) == [whole]


def test_a_worker_that_dies_under_its_launcher_leaves_the_whole_checkpoint(one, s3):
    bucket = s3.new_bucket()
    arm(one, f"s3://{bucket}")
    job(one, "mkdir ckpt; echo -n whole > ckpt/w")
    with pytest.raises(JobFailed, match="exit code 1"):
        job(one, "bash -c 'exec > ckpt/w; echo -n ha; sleep 1.5; kill -9 $$'; sleep 3; exit 1")
    assert (s3.objects(bucket), one.tear_down()["kept"]) == ({"w": b"whole"}, 1)


def killed_in(save):
    """Its parent is slow to collect it, which stands in for the time that a large process takes to die."""
    command = f"{save}; sleep 1.5; kill -9 $$"
    parent = f"import os, subprocess, time; child = subprocess.Popen({command!r}, shell=True)"
    parent += "; os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT); time.sleep(1)"
    return f"python3 -c {shlex.quote(parent)}"


@pytest.mark.parametrize(
    ("then", "failure"),
    [
        ("| tee ckpt/train.log", r"killed while it was saving \S*/ckpt/w"),
        ("; sleep 8; exit 1", "exit code 1"),
    ],
)
def test_a_script_that_outlives_a_killed_save_fails_and_leaves_the_whole_checkpoint(one, s3, then, failure):
    bucket = s3.new_bucket()
    arm(one, f"s3://{bucket}")
    job(one, "mkdir ckpt; echo -n whole > ckpt/w")
    with pytest.raises(JobFailed, match=failure):
        job(one, killed_in("exec > ckpt/w; printf ha") + then, work="train")
    assert s3.objects(bucket)["w"] == b"whole"
    job(one, "[ $(cat ckpt/w) = whole ]", work="train")


@pytest.mark.parametrize(
    "script",
    [
        killed_in("exec > ckpt/w; printf ha") + "; printf whole > ckpt/w",
        killed_in("exec > ckpt/w.tmp1; printf ha") + "; sleep 5; printf whole > ckpt/w",
        killed_in("exec > ckpt/x; printf ha") + "; rm ckpt/x; printf whole > ckpt/w",
        killed_in("exec > ckpt/w; printf whole; sleep 1; exec >&-"),
        killed_in("exec > elsewhere; printf ha") + "; printf whole > ckpt/w",
        killed_in("exec > ckpt/output 2> ckpt/errors; echo line; printf whole > ckpt/w"),
    ],
    ids=["saved again", "went on", "deleted", "after the save", "outside the folder", "redirected output"],
)
def test_a_killing_that_tore_no_checkpoint_is_the_scripts_own_business(one, s3, script):
    bucket = s3.new_bucket()
    arm(one, f"s3://{bucket}")
    job(one, f"mkdir ckpt; {script}")
    assert s3.objects(bucket)["w"] == b"whole"


@pytest.mark.parametrize("victim", ["$$", "$PPID $$"], ids=["script", "runner"])
def test_a_retry_after_a_death_in_a_save_starts_from_the_whole_checkpoint(pair, s3, tmp_path, victim):
    bucket, whole = s3.new_bucket(), {"w0": b"whole", "w1": b"whole"}
    arm(pair, f"s3://{bucket}")
    job(pair, "mkdir ckpt; echo -n whole > ckpt/w$SKYPILOT_NODE_RANK")
    script = f"""[ $SKYPILOT_NODE_RANK = 1 ] || {{ echo -n newer > ckpt/w0; sleep 600; }}
        exec 3> ckpt/w1; echo -n ha >&3; sleep 1.5; kill -9 {victim}"""
    with pytest.raises(JobFailed):
        job(pair, script, work="train")
    script = f"cp -r ckpt found; cd {tmp_path}; touch saw$SKYPILOT_NODE_RANK; await saw0; await saw1; exit 7"
    with pytest.raises(JobFailed, match="exit code 7"):
        job(pair, script, work="train")
    assert [contents(pair.workdir(rank) / "found") for rank in (0, 1)] == [whole] * 2
    assert s3.objects(bucket) == whole


def test_the_plain_files_catch_up_when_the_head_dies_in_a_save(pair, s3):
    """Rank 1's large file arrives after the head has looked for a state to publish."""
    bucket = s3.new_bucket()
    arm(pair, f"s3://{bucket}", interval_s=5)
    script = r"""mkdir ckpt; r=$SKYPILOT_NODE_RANK; head -c $((r * 50000000 + 1)) /dev/zero > ckpt/w$r
        await go; exec 3> ckpt/w0; printf '\0\0' >&3; sleep 1; kill -9 $$"""
    job(pair, script, detach=True)
    wait_until(lambda: sum("/snapshots/" in key for key in s3.bookkeeping(bucket)) >= 2, 30)
    (pair.workdir() / "go").touch()
    wait_until(lambda: s3.objects(bucket).keys() == {"w0", "w1"}, 20)
    assert s3.objects(bucket)["w0"] == b"\0"


def test_redirected_output_is_no_unfinished_save(one, s3):
    bucket = s3.new_bucket()
    arm(one, f"s3://{bucket}", interval_s=600)
    with pytest.raises(JobFailed):
        job(one, "mkdir ckpt; echo -n 1 > ckpt/w; (echo line; sleep 1.5; false) > ckpt/output 2> ckpt/errors")
    assert s3.objects(bucket) == {"w": b"1", "output": b"line\n", "errors": b""}


def test_a_job_beside_it_neither_stops_the_restore_nor_uploads_before_it(site, one, s3):
    bucket = s3.new_bucket()
    series = arm(one, f"s3://{bucket}")
    job(one, "mkdir ckpt; echo -n 500 > ckpt/w")
    with Driver(site, name="fresh") as fresh:
        job(fresh, "mkdir ckpt; echo -n 0 > ckpt/w; sleep 600", detach=True)
        arm(fresh, f"s3://{bucket}", **series)
        armed, fresh.armed = fresh.armed, {}
        job(fresh, "sleep 2.5", detach=True)
        time.sleep(3)
        fresh.armed = armed
        job(fresh, "[ $(cat ckpt/w) = 500 ]")
    assert s3.objects(bucket) == {"w": b"500"}


def test_clearing_a_sweep_keeps_the_progress_of_the_item_that_failed(site, one, s3):
    bucket = s3.new_bucket()
    series = arm(one, f"s3://{bucket}")
    job(one, "mkdir ckpt; echo -n done > ckpt/0", work="item0")
    with pytest.raises(JobFailed):
        job(one, "echo -n 500 > ckpt/1; false", work="item1")
    assert restored(site, f"s3://{bucket}", series, work="item0")[0]["1"] == b"500"


def test_a_restore_leaves_todays_code_and_setup_alone(site, s3, tmp_path):
    bucket, series = s3.new_bucket(), {}
    for version, resumed in ("1", ""), ("2", "x"):
        with Driver(site) as driver:
            code = write(tmp_path / "code", {"version": version, f"new{version}": ""})
            driver.set_up(f"echo {version} > env{version}", driver.attempt(owner=RUN), workdir=code)
            series = arm(driver, f"s3://{bucket}", source=".", **series)
            checks = (
                f'[ $(cat version) = {version} -a "$(cat w)" = "{resumed}" ] && ls new{version} env{version}'
            )
            job(driver, f"{checks} && echo -n x >> w")
    assert s3.objects(bucket)["w"] == b"xx"


def test_a_source_that_jobs_cannot_know_is_known_to_every_rank(pair, s3):
    arm(pair, f"s3://{s3.new_bucket()}", interval_s=600)
    (output,) = pair.armed.pop("d/1").values()
    unknown = output.model_copy(update={"path": None, "exact": False})
    job(pair, "mkdir ckpt; touch ckpt/w stray; sleep $SKYPILOT_NODE_RANK", outputs=[unknown])
    assert pair.tear_down()["removed"] == 2


def test_what_a_job_saves_when_it_is_told_to_stop_is_uploaded(one, s3):
    bucket = s3.new_bucket()
    arm(one, f"s3://{bucket}", interval_s=600)
    saver = "trap 'sleep 0.3; echo -n last > ckpt/w; exit' TERM; touch ready; sleep 600 & wait"
    job_id = job(one, f'mkdir ckpt; bash -c "{saver}"; true', detach=True)["job_id"]
    wait_until((one.workdir() / "ready").exists)
    one.ask("jobs.cancel", job_ids=[job_id], leftovers=True)
    assert s3.objects(bucket) == {"w": b"last"}


def test_logs_and_files_that_never_settle_hold_no_checkpoint_back(one, s3):
    bucket = s3.new_bucket()
    arm(one, f"s3://{bucket}")
    script = r"""mkdir ckpt; cd ckpt; printf '\0w' > w
        exec 3> notes 4> events.out.tfevents.1; printf '\0' >&4
        for n in $(seq 6000); do echo $n >&3; echo -n $n > draft; mv draft progress; sleep 0.2; done"""
    job(one, script, detach=True)
    wait_until(lambda: s3.objects(bucket).keys() >= {"w", "notes", "events.out.tfevents.1", "progress"}, 30)
    assert s3.objects(bucket)["notes"].startswith(b"1\n2\n")


def test_an_endless_stream_of_files_and_an_open_database_are_uploaded_too(one, s3):
    bucket = s3.new_bucket()
    arm(one, f"s3://{bucket}")
    script = r"""mkdir ckpt; cd ckpt; exec 3<> database; printf '\0' >&3
        for n in $(seq 6000); do printf '\0' > part$n; sleep 0.2; done"""
    job(one, script, detach=True)
    wait_until(lambda: s3.objects(bucket).keys() >= {"database", "part1", "part20"}, 40)


def test_ranks_come_back_at_one_step_and_each_gets_every_shard(site, pair, s3):
    bucket = s3.new_bucket()
    series = arm(pair, f"s3://{bucket}")
    script = r"""r=$SKYPILOT_NODE_RANK; mkdir ckpt; printf '\0%s' 1 > ckpt/shard$r; echo -n $r > ckpt/rng
        await go
        exec 3> ckpt/shard$r; printf '\0%s' 2 >&3; [ $r = 1 ] || exec 3>&-; sleep 600"""
    job(pair, script, detach=True)
    shards = {"shard0": b"\x001", "shard1": b"\x001"}
    wait_until(lambda: s3.objects(bucket) == {**shards, "rng": b"0", "rank-1/rng": b"1"})
    (pair.workdir(1) / "go").touch()
    wait_until(lambda: (pair.workdir(1) / "ckpt/shard1").read_bytes() == b"\x002")
    (pair.workdir(0) / "go").touch()
    wait_until(lambda: any(key.endswith("/shard0") for key in s3.bookkeeping(bucket)))
    time.sleep(1.5)
    vanish(pair)
    with Driver(site, name="fresh", num_nodes=2) as fresh:
        arm(fresh, f"s3://{bucket}", **series)
        job(fresh, r"cp -r ckpt found; printf '\0%s' 3 > ckpt/shard$SKYPILOT_NODE_RANK")
        assert [contents(fresh.workdir(n) / "found") for n in (0, 1)] == [
            {**shards, "rng": b"%d" % n} for n in (0, 1)
        ]
        # Each rank's old copy of the other's shard must not pass for the new one.
        latest = {"shard0": b"\x003", "shard1": b"\x003", "rng": b"0", "rank-1/rng": b"1"}
        fresh.sync("ckpt", site.settings.local_root / "saved", fresh.attempt(owner=RUN))
        assert s3.objects(bucket) == contents(site.settings.local_root / "saved") == latest
        assert fresh.tear_down()["removed"] == 2


def test_a_file_keeps_its_contents_when_its_place_in_the_tree_changes(pair, store):
    bucket = store.new_bucket()
    arm(pair, f"{store.kind}://{bucket}", interval_s=600, delete=True)
    job(pair, "mkdir ckpt; echo -n same > ckpt/w")
    assert store.objects(bucket) == {"w": b"same"}
    job(pair, "[ $SKYPILOT_NODE_RANK = 1 ] || echo -n mine > ckpt/w")
    assert store.objects(bucket) == {"w": b"mine", "rank-1/w": b"same"}
    job(pair, "[ $SKYPILOT_NODE_RANK = 1 ] || rm ckpt/w")
    assert store.objects(bucket) == {"w": b"same"}


@pytest.mark.parametrize(
    ("all_nodes", "tree", "back"),
    [(True, {"rank-0/w": b"0", "rank-1/w": b"1"}, b"01"), (False, {"w": b"0"}, b"00")],
)
def test_ranks_apart_or_the_head_alone(site, pair, s3, all_nodes, tree, back):
    bucket = s3.new_bucket()
    series = arm(pair, f"s3://{bucket}", all_nodes=all_nodes)
    job(pair, "mkdir ckpt; echo -n $SKYPILOT_NODE_RANK > ckpt/w")
    assert (s3.objects(bucket), pair.tear_down()["removed"]) == (tree, 2)
    assert (
        b"".join(own["w"] for own in restored(site, f"s3://{bucket}", series, 2, all_nodes=all_nodes)) == back
    )


@pytest.mark.parametrize(("key", "name"), [("dir/", "dir/last.pt"), ("best.pt", "best.pt")])
def test_a_source_that_is_one_file(site, pair, s3, key, name):
    bucket = s3.new_bucket()
    series = arm(pair, f"s3://{bucket}/{key}", source="last.pt", interval_s=600)
    job(pair, "[ $SKYPILOT_NODE_RANK = 1 ] || echo -n 1 > last.pt")
    assert (s3.objects(bucket), pair.tear_down()["removed"]) == ({name: b"1"}, 2)
    with Driver(site, num_nodes=2) as fresh:
        arm(fresh, f"s3://{bucket}/{key}", source="last.pt", **series)
        job(fresh, "[ $(cat last.pt) = 1 ]")
        assert fresh.tear_down()["removed"] == 2


@pytest.mark.parametrize(
    ("exit_code", "resume", "found"), [(0, False, {}), (0, True, {"w": b"1"}), (1, False, {"w": b"1"})]
)
def test_a_cleared_job_starts_afresh_only_if_it_had_succeeded(
    site, one, s3, printed, exit_code, resume, found
):
    bucket = s3.new_bucket()
    series = arm(one, f"s3://{bucket}", resume=resume)
    with pytest.raises(JobFailed) if exit_code else contextlib.nullcontext():
        job(one, f"mkdir ckpt; echo -n 1 > ckpt/w; exit {exit_code}", work="train")
    assert restored(site, f"s3://{bucket}", series, work="train", resume=resume) == [found]
    assert any("starts afresh" in line for line in printed) == (not found)


def test_a_checkpoint_that_something_else_overwrote_is_refused(site, one, s3):
    bucket = s3.new_bucket()
    series = arm(one, f"s3://{bucket}")
    job(one, "mkdir ckpt; echo -n 1 > ckpt/w")
    s3.put(bucket, "w", b"2")
    with Driver(site, name="fresh") as fresh:
        arm(fresh, f"s3://{bucket}", **series)
        with pytest.raises(InputError, match=r"no longer holds a whole checkpoint.*To start afresh, clear t"):
            job(fresh, "true")
        arm(fresh, f"s3://{bucket}")
        job(fresh, "test ! -e ckpt/w && mkdir -p ckpt && echo -n 3 > ckpt/w")
    assert s3.objects(bucket) == {"w": b"3"}


def test_a_failed_last_upload_keeps_the_disk_and_is_retried_without_the_job(one, s3):
    bucket = s3.new_bucket()
    arm(one, f"s3://{bucket}", interval_s=600)
    s3.delete_bucket(bucket)
    first, script = one.attempt(owner=RUN), "mkdir ckpt; echo -n x >> ckpt/w"
    with pytest.raises(SkyError, match="The job succeeded, but its outputs are not in the bucket"):
        one.run(script, first)
    assert one.tear_down()["kept"] == 1
    assert not list(one.home().glob(".sky_airflow/clusters/*/grants/*"))
    assert asyncio.run(bucket_of(one.attempt(), None, Storage(name=bucket, store="s3"), Path(), {}))
    assert s3.objects(bucket) == {}
    one.run(script, one.attempt(first.work, id=first.id, owner=RUN, try_number=2))
    assert s3.objects(bucket) == {"w": b"x"}
    assert one.tear_down()["removed"] == 1


def test_fetching_to_a_bucket_overwrites_nothing(one, s3):
    bucket = s3.new_bucket()
    for text in "ab":
        one.run(f"echo -n {text} > w", outputs=[{"sync": text, "task": "save", "path": "w"}])
        asyncio.run(fetch(one.site, one.cluster.nodes, address.parse(f"s3://{bucket}/rescue", "", Path())))
    objects = s3.objects(bucket)
    assert (objects.pop("rescue/w"), list(objects.values())) == (b"a", [b"b"])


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
    job(one, "sleep 4; mkdir ckpt; echo -n 1 > ckpt/w")
    assert len(issued) >= 4
    assert s3.objects(bucket) == {"w": b"1"}
