"""Machines that are taken away."""

import contextlib
import os
import threading
import time

import pytest

from sky_airflow.lifecycle.attempt import Runs
from sky_airflow.lifecycle.history import EarlierJob
from sky_airflow.spec.errors import InputError, JobFailed
from sky_airflow.transport import ssh
from tests.rig.cloud.both import assert_nothing_left, on_both
from tests.rig.site import Driver
from tests.rig.waiting import wait_until

RUN = {"dag_id": "d", "run_id": "1", "task_id": "t"}
# Counts to 6 from its last checkpoint, and waits at 3 on the machines that it began on.
TRAIN = """
set -e; test -e ~/installed; test -e data/in; mkdir -p ckpt
step=$(cat ckpt/step 2>/dev/null || echo 0); first=$step
while [ $step -lt 6 ]; do
  step=$((step + 1)); [ $SKYPILOT_NODE_RANK != 0 ] || echo $step > ckpt/step
  [ $first != 0 ] || [ $step != 3 ] || { touch /tmp/waiting; sleep 600; }
done
echo "resumed from $first"
"""
METADATA = """
import http.server
class Notice(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        known = self.headers["Metadata-Flavor"] or self.headers["X-aws-ec2-metadata-token"] == "TRUE"
        self.send_response(200 if known or self.command == "PUT" else 401)
        self.end_headers()
        self.wfile.write(b"TRUE")
    do_PUT = do_GET
http.server.HTTPServer(("127.0.0.1", 8169), Notice).serve_forever()
"""


@pytest.fixture(autouse=True)
def quick_to_notice(monkeypatch):
    monkeypatch.setattr(ssh, "SILENCE_LIMIT_S", 6.5)


@pytest.fixture
def bucket(site, s3, datacenter, monkeypatch):
    monkeypatch.setattr(s3, "host", datacenter.gateway_ip)
    site.stores = {"s3": s3}
    return s3.new_bucket()


def spot(site, infra, **options):
    driver = Driver(site, infra, name=None, use_spot=True, **options)
    driver.recovers = True
    return driver


def instance_at(fake, node):
    return next(instance for instance in fake.instances() if instance.machine.private_ip == node.ip)


@contextlib.contextmanager
def meanwhile(action):
    thread = threading.Thread(target=action)
    thread.start()
    yield
    thread.join()


def preempt_when(fake, instance, marker="/tmp/waiting"):
    wait_until(instance.machine.path(marker).exists, 60)
    fake.preempt(instance)


@pytest.mark.parametrize(("fake", "lost"), [("aws", 1), ("gcp", 0)], indirect=["fake"])
def test_a_job_that_loses_a_node_resumes_from_its_checkpoint(fake, site, s3, bucket, tmp_path, printed, lost):
    (tmp_path / "in").write_text("x")
    with spot(site, fake.name, num_nodes=2) as driver:
        driver.sync(tmp_path / "in", "data/")
        driver.set_up("echo >> ~/installed")
        driver.sync("ckpt", f"s3://{bucket}", driver.attempt(owner=RUN), interval_s=1)
        victim, survivor = (instance_at(fake, driver.cluster.nodes[rank]) for rank in (lost, 1 - lost))

        def preempt():
            wait_until(lambda: s3.objects(bucket) == {"step": b"3\n"})
            preempt_when(fake, victim)

        with meanwhile(preempt):
            driver.run(TRAIN, driver.attempt(owner=RUN), later_jobs=None)
        assert sorted(line for line in printed if "resumed" in line) == [
            f"[rank {n}] resumed from 3" for n in (0, 1)
        ]
        assert s3.objects(bucket) == {"step": b"6\n"}
        assert (len(fake.history), survivor in fake.instances()) == (3, True)
        assert survivor.machine.path("/home/ubuntu/installed").read_text() == "\n"
    assert_nothing_left(fake, site)


def test_the_checkpoint_lands_on_top_of_the_base_weights_on_every_rank(
    fake, site, s3, bucket, tmp_path, printed
):
    (tmp_path / "w").write_text("0\n")
    script = """echo "began at $(cat model/w)"; [ $(cat model/w) = 0 ] || exit 0
        [ $SKYPILOT_NODE_RANK = 1 ] || echo 500 > model/w; touch /tmp/waiting; sleep 600"""
    with spot(site, "gcp", num_nodes=2) as driver:
        driver.sync("model", f"s3://{bucket}", driver.attempt(owner=RUN), interval_s=1)
        driver.sync(tmp_path / "w", "model/")

        def preempt():
            wait_until(lambda: s3.objects(bucket) == {"w": b"500\n"})
            preempt_when(fake, instance_at(fake, driver.cluster.nodes[0]))

        with meanwhile(preempt):
            driver.run(script, driver.attempt(owner=RUN))
        assert sorted(line for line in printed if "began at 500" in line) == [
            f"[rank {n}] began at 500" for n in (0, 1)
        ]
        assert s3.objects(bucket) == {"w": b"500\n"}


@pytest.mark.skipif(not os.access("/dev/fuse", os.W_OK), reason="FUSE is not available")
@pytest.mark.parametrize("fake", ["aws"], indirect=True)
def test_a_mount_is_no_reason_to_start_a_preempted_disk(fake, site, s3, bucket):
    with spot(site, "aws") as driver:
        driver.sync(f"s3://{bucket}", "out", mode="MOUNT")
        first = fake.instances()[0]

        def preempt():
            wait_until(lambda: "begun" in s3.objects(bucket), 60)
            fake.preempt(first)

        with meanwhile(preempt):
            driver.run("[ -e out/begun ] || { echo > out/begun; sleep 600; }")
        assert [instance.spot for instance in fake.history.values()] == [True, True]


@pytest.mark.parametrize("fake", ["aws"], indirect=True)
@pytest.mark.parametrize("is_saved", [False, True])
def test_a_preempted_disk_stays_only_if_it_holds_another_jobs_output(fake, site, tmp_path, is_saved):
    with spot(site, "aws") as driver:
        driver.run("echo -n precious > model", outputs=[{"sync": "save", "task": "save", "path": "model"}])
        if is_saved:
            driver.sync("model", tmp_path / "saved")
        first = fake.instances()[0]
        with meanwhile(lambda: preempt_when(fake, first, "/home/ubuntu/waiting")):
            driver.run("[ -e ~/waiting ] || [ ! -e model ] || { touch ~/waiting; sync; sleep 600; }")
        assert [instance.spot for instance in fake.instances()] == [is_saved]
        if not is_saved:
            driver.sync("model", tmp_path / "saved")
        assert (tmp_path / "saved").read_text() == "precious"
        assert driver.tear_down()["removed"] == 1
    assert_nothing_left(fake, site)


@pytest.mark.parametrize("fake", ["aws"], indirect=True)
def test_a_preempted_disk_stays_for_a_job_that_a_reboot_had_failed(fake, site, tmp_path):
    class Scheduler(Runs):
        def is_under_way(self, owner):
            return owner == RUN

    with spot(site, "aws") as driver:
        first = fake.instances()[0]

        def reboot():
            wait_until(first.machine.path("/tmp/waiting").exists)
            first.machine.reboot()

        outputs = [{"sync": "save", "task": "save", "path": "model"}]
        with meanwhile(reboot), pytest.raises(JobFailed, match="was lost"):
            driver.run("echo -n half > model; touch /tmp/waiting; sleep 600", outputs=outputs)
        with meanwhile(lambda: preempt_when(fake, first, "/home/ubuntu/waiting")):
            script = "[ -e ~/waiting ] || [ ! -e model ] || { touch ~/waiting; sleep 600; }"
            driver.run(script, driver.attempt(owner=RUN, runs=Scheduler()))
        driver.sync("model", tmp_path / "saved")
        assert (tmp_path / "saved").read_text() == "half"


def test_a_second_loss_in_one_zone_moves_the_cluster_and_the_limit_holds(fake, site):
    sizes = []

    def waiting():
        booted = [each for each in fake.instances() if each.machine]
        return [each for each in booted if each.machine.path("/tmp/waiting").exists()]

    def preempt_three_times():
        for _ in range(3):
            wait_until(lambda: len(waiting()) == 3, 60)
            sizes.append({(each.id, each.zone) for each in fake.instances()})
            for each in waiting():
                each.machine.path("/tmp/waiting").unlink()
            each.machine.power_off()
            fake.preempt(each)

    with spot(site, "gcp", num_nodes=3) as driver:
        driver.max_recoveries = 2
        with meanwhile(preempt_three_times), pytest.raises(JobFailed, match="max_recoveries is 2"):
            driver.run("touch /tmp/waiting; sleep 600")
    first, second, third = sizes
    assert len(first & second) == 2
    assert not {zone[:-2] for _, zone in second} & {zone[:-2] for _, zone in third}
    assert_nothing_left(fake, site)


def test_a_loss_during_setup_is_recovered_and_a_failing_script_is_not(fake, site):
    with spot(site, "gcp") as driver:
        first = fake.instances()[0]
        first.machine.run("touch /tmp/first")
        with meanwhile(lambda: preempt_when(fake, first)):
            driver.set_up("[ ! -e /tmp/first ] || { touch /tmp/waiting; sleep 600; }")
        with pytest.raises(JobFailed, match="exit code 1"):
            driver.set_up("false")
        assert len(fake.history) == 2


def test_an_earlier_job_is_not_replayed(fake, site, tmp_path):
    with spot(site, "gcp") as driver:
        driver.earlier_jobs = [EarlierJob("preprocess", driver.run("touch features")["job_id"], [0])]
        fake.preempt(fake.instances()[0])
        for phase in (lambda: driver.run("true"), lambda: driver.sync("features", tmp_path / "out")):
            with pytest.raises(InputError, match="Clear preprocess and all downstream"):
                phase()
        assert len(fake.history) == 1


@pytest.mark.parametrize("use_spot", [False, True])
def test_a_reboot_fails_the_job_and_the_next_one_has_its_data_back(fake, site, tmp_path, use_spot):
    (tmp_path / "in").write_text("x")
    with Driver(site, "gcp", use_spot=use_spot) as driver:
        driver.recovers = True
        driver.sync(tmp_path / "in", "/tmp/data/")
        machine = fake.instances()[0].machine

        def reboot():
            wait_until(machine.path("/tmp/waiting").exists)
            machine.reboot()

        with meanwhile(reboot), pytest.raises(JobFailed, match="was lost on rank 0: the machine"):
            driver.run("trap 'exit 0' TERM; rm -r /tmp/data; touch /tmp/waiting; sleep 600 & wait")
        assert driver.run("test -e /tmp/data/in")["exit_code"] == 0
        assert len(fake.history) == 1


def test_a_cluster_that_is_forced_down_mid_job_does_not_come_back(fake, site):
    driver = spot(site, "gcp")
    driver.provision()

    def force():
        wait_until(fake.instances()[0].machine.path("/tmp/waiting").exists)
        driver.tear_down(force=True)

    with meanwhile(force), pytest.raises(JobFailed, match="was cancelled"):
        driver.run("touch /tmp/waiting; sleep 600")
    assert_nothing_left(fake, site)


@on_both
def test_a_preemption_notice_brings_an_upload_at_once(fake, site, s3, bucket):
    with spot(site, fake.name) as driver:
        driver.sync("ckpt", f"s3://{bucket}", driver.attempt(owner=RUN), interval_s=3600)
        driver.run("mkdir ckpt; echo 1 > ckpt/step; sleep 600", driver.attempt(owner=RUN), detach=True)
        time.sleep(2)
        assert s3.objects(bucket) == {}
        driver.run('python3 -c "$CODE"', envs={"CODE": METADATA}, detach=True, ports=[8169])
        wait_until(lambda: s3.objects(bucket) == {"step": b"1\n"})
