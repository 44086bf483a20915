"""Buckets on cloud machines, where the login is not root and rclone has to be brought along."""

import os
import shutil
import zipfile
from dataclasses import replace

import pytest

from sky_airflow.runner.releases import RELEASES
from sky_airflow.spec.errors import InputError, JobFailed
from tests.rig.site import Driver
from tests.rig.waiting import wait_until


@pytest.fixture
def reachable(site, s3, gcs, datacenter, monkeypatch):
    for store in (s3, gcs):
        monkeypatch.setattr(store, "host", datacenter.gateway_ip)
    site.stores = {"s3": s3, "gs": gcs}


@pytest.mark.skipif(not os.access("/dev/fuse", os.W_OK), reason="FUSE is not available")
def test_mounts_at_root_paths_take_last_writes_and_survive_a_reboot(fake, site, reachable, s3, gcs, caplog):
    data, out = gcs.new_bucket(), s3.new_bucket()
    gcs.put(data, "in.txt", b"input")
    with Driver(site, "gcp") as driver:
        driver.sync(f"gs://{data}", "/data/set", mode="MOUNT_CACHED")
        driver.sync(f"s3://{out}/run", "out", mode="MOUNT")
        driver.sync(f"gs://{data}", "/copied")
        assert "Copying this worker's rclone" in caplog.text
        with pytest.raises(JobFailed, match="exit code 7"):
            driver.run("cat /data/set/in.txt /copied/in.txt > out/log; echo -n ' more' >> out/log; exit 7")
        assert s3.objects(out) == {"run/log": b"inputinput more"}

        machine = fake.instances()[0].machine
        secret = s3.grant(out)["secret_access_key"]
        assert machine.run(f"grep -rlsF {secret} /home/ubuntu/.sky_airflow/clusters/*/grants; true") == ""
        machine.reboot()
        driver.run("cp /data/set/in.txt out/again")
        assert s3.objects(out)["run/again"] == b"input"
        driver.run("(sleep 0.5; echo -n late > out/late; touch done) &")
        wait_until(machine.path("/home/ubuntu/sky_workdir/done").exists)
        assert driver.tear_down()["removed"] == 1
    assert s3.objects(out) == {"run/log": b"inputinput more", "run/again": b"input", "run/late": b"late"}


@pytest.mark.skipif(not os.access("/dev/fuse", os.W_OK), reason="FUSE is not available")
def test_delete_stops_at_a_mount(site, reachable, s3, tmp_path):
    mounted, code = s3.new_bucket(), s3.new_bucket()
    s3.put(mounted, "precious", b"1")
    s3.put(code, "train.py", b"2")
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "train.py").write_text("3")
    with Driver(site, "gcp") as driver:
        driver.sync(f"s3://{mounted}", "data", mode="MOUNT")
        for source in (f"s3://{code}", tmp_path / "code"):
            driver.run("touch stale")
            driver.sync(source, ".", delete=True)
            driver.run("test ! -e stale")
    assert s3.objects(mounted) == {"precious": b"1"}


def test_a_single_object_keeps_its_name_below_a_folder_of_roots(site, reachable, s3):
    bucket = s3.new_bucket()
    s3.put(bucket, "weights", b"1")
    with Driver(site, "gcp") as driver:
        driver.sync(f"s3://{bucket}/weights", "/models/best.bin")
        driver.run("test -f /models/best.bin")
        with pytest.raises(InputError, match="not permitted"):
            driver.sync(f"s3://{bucket}/weights", "/usr/best.bin")
        driver.run("test ! -e /usr/best.bin")


def test_an_output_that_the_login_cannot_read_is_not_taken_for_empty(site):
    outputs = [{"sync": "save", "task": "save", "path": "model", "all_nodes": False}]
    with Driver(site, "gcp") as driver:
        driver.run("mkdir -p model/final; touch model/final/weights; chmod 0 model/final", outputs=outputs)
        assert driver.tear_down()["kept"] == 1


def test_with_no_rclone_on_the_worker_the_node_installs_the_release(
    site, reachable, s3, mirror, monkeypatch, tmp_path
):
    url, publish = mirror
    site.settings = replace(site.settings, tool_mirror=url)
    with zipfile.ZipFile(tmp_path / "release.zip", "w") as archive:
        arch = "amd64" if os.uname().machine == "x86_64" else "arm64"
        folder = f"rclone-v{RELEASES['rclone'].version}-linux-{arch}"
        archive.write(shutil.which("rclone"), f"{folder}/rclone")
    publish("rclone", (tmp_path / "release.zip").read_bytes(), name=f"{folder}.zip")
    monkeypatch.setattr(
        "sky_airflow.lifecycle.buckets.shutil", type("Bare", (), {"which": lambda name: None})
    )
    bucket = s3.new_bucket()
    s3.put(bucket, "a", b"1")
    with Driver(site, "gcp") as driver:
        assert driver.sync(f"s3://{bucket}", "data")["files"] == 1
