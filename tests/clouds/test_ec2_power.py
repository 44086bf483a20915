"""Booting, stopping, starting and terminating on the fake EC2."""

import dataclasses
import os
import subprocess
import time

import pytest
import yaml

from sky_airflow.clouds.aws import api, user_data
from sky_airflow.clouds.provider import Refused
from sky_airflow.spec.errors import InputError
from tests.rig.cloud import ec2_fixtures
from tests.rig.cloud.ec2 import FakeEc2
from tests.rig.cloud.ec2_driver import Ec2Driver
from tests.rig.cloud.ec2_fixtures import L4, assert_nothing_left
from tests.rig.site import PlainSite

cloud, driver, server, site = (
    ec2_fixtures.cloud,
    ec2_fixtures.driver,
    ec2_fixtures.server,
    ec2_fixtures.site,
)


class TestStopAndTerminate:
    def test_stop_start_and_guest_shutdown_keep_the_instance(self, cloud, driver):
        (machine,) = driver.create(driver.launch())
        driver.ec2.stop([machine])
        assert driver.wait_for("stopped")[0].stopped == pytest.approx(time.time(), abs=10)
        driver.ec2.start([machine])
        driver.wait_for("running")
        cloud.powered_off(cloud.history[machine.id])
        driver.ec2.start([machine])
        assert driver.wait_for("running")[0].id == machine.id

    @pytest.mark.parametrize("spot", [False, True])
    def test_machines_that_are_not_listed_yet_are_terminated(self, cloud, driver, spot):
        cloud.listing_lag = 3
        driver.ec2.terminate(driver.create(driver.launch(2, use_spot=spot)))
        assert_nothing_left(cloud)

    def test_instances_are_terminated_though_listing_is_denied(self, cloud, driver):
        machines = driver.create(driver.launch(2))
        cloud.on_call = lambda name, number: "deny" if name.startswith("Describe") else None
        with pytest.raises(InputError):
            driver.ec2.terminate(machines)
        assert_nothing_left(cloud)

    def test_one_bad_id_spares_no_other(self, cloud, driver):
        protected, plain = driver.up(2, use_spot=True)
        cloud.history[protected.id].protected = True
        with pytest.raises(InputError, match="OperationNotPermitted"):
            driver.ec2.terminate([dataclasses.replace(plain, id="i-0", started=0), protected, plain])
        assert [each.id for each in cloud.instances()] == [protected.id]
        assert cloud.disks() == [cloud.history[protected.id].root.id]


class TestKeptDisks:
    def test_a_stopped_spot_machine_keeps_its_tags_and_index(self, cloud, driver):
        first, second = driver.up(2, use_spot=True)
        driver.ec2.tag(second, {"sky-hold": "yes", "sky-owner": None})
        cloud.powered_off(cloud.history[first.id])
        driver.ec2.stop([second])
        assert len(driver.machines()) == 2
        driver.wait_for("stopped", "stopped")
        cloud.forget_terminated()

        disks = driver.machines()
        assert [(each.index, each.tags) for each in disks] == [
            (0, first.tags),
            (1, {**driver.tags, "sky-hold": "yes"}),
        ]
        assert disks[1].stopped == pytest.approx(time.time(), abs=10)
        driver.ec2.tag(disks[1], {"sky-hold": None})
        assert driver.machines()[1].tags == driver.tags
        driver.ec2.terminate([dataclasses.replace(first, started=0)])
        assert cloud.disks() == [disks[1].id]
        driver.ec2.terminate(disks)
        assert_nothing_left(cloud)

    def test_a_preemption_is_remembered_after_ec2_forgets_it(self, cloud, driver):
        (machine,) = driver.up(use_spot=True)
        cloud.preempt(cloud.history[machine.id])
        driver.wait_for("stopped")
        cloud.forget_terminated()

        assert "SpotInstanceTermination" in driver.machines()[0].tags["sky-lost"]
        assert "SpotInstanceTermination" in driver.ec2.why_gone(machine.id, machine.zone)
        driver.ec2.start(driver.machines())
        assert driver.wait_for("running")[0].tags == machine.tags

    def test_a_death_at_launch_is_reported_as_lost(self, cloud, driver):
        cloud.failing_late.add("us-east-1a")
        driver.create(driver.launch(2, use_spot=True))
        alive, dead = driver.wait_for("running", "stopped")

        assert "sky-lost" not in alive.tags
        assert (dead.index, dead.tags["sky-lost"].split(":")[0]) == (1, "Server.InsufficientInstanceCapacity")
        driver.ec2.terminate([alive, dead])
        assert_nothing_left(cloud)

    def test_the_disk_of_an_instance_that_is_slow_to_start_is_not_lost(self, cloud, driver, monkeypatch):
        monkeypatch.setattr(api, "LISTING_GRACE_S", 0)
        monkeypatch.setattr("tests.rig.cloud.ec2.TRANSITION_S", 1)
        launched = driver.create(driver.launch(2, use_spot=True))
        assert [each.id for each in driver.machines()] == [each.id for each in launched]

    def test_start_puts_the_disk_under_a_like_instance(self, cloud, driver):
        cloud.profiles.add("trainer")
        cloud.listing_lag = 2
        machines = driver.up(2, use_spot=True, identity="trainer", labels={"team": "a"}, private_ips=True)
        old = cloud.history[machines[1].id]
        disk = old.root
        driver.ec2.stop(machines[1:])
        for _ in range(2):
            driver.ec2.start([dataclasses.replace(machines[1], id=disk.id)])
        revived = driver.wait_for("running", "running")[1]

        new = cloud.history[revived.id]
        assert (revived.index, revived.tags, new.tags["team"]) == (1, machines[1].tags, "a")
        assert (new.root, new.spot, len(cloud.history), len(cloud.disks())) == (disk, False, 3, 2)
        for key in ("InstanceType", "NetworkInterfaces", "IamInstanceProfile", "MetadataOptions"):
            assert new.request[key] == old.request[key]
        driver.ec2.terminate(driver.machines())
        assert_nothing_left(cloud)

    @pytest.mark.parametrize("then", ["start", "terminate"])
    @pytest.mark.parametrize(
        "step",
        ["RunInstances", "StopInstances", "DetachVolume", "DeleteVolume", "CreateTags", "AttachVolume"],
    )
    def test_a_crash_after_any_step_of_a_start(self, cloud, driver, step, then):
        disk = driver.kept_disk()
        cloud.listing_lag, before = 3, len(cloud.calls)
        cloud.on_call = lambda name, number: "deny" if step in cloud.calls[before:-1] else None
        with pytest.raises(InputError):
            driver.ec2.start([disk])
        cloud.on_call = lambda name, number: None
        driver.ec2.tag(disk, {"sky-since": "crash"})
        (machine,) = driver.machines()
        assert machine.state == "stopped"

        if then == "start":
            driver.ec2.start([machine])
            assert driver.wait_for("running")[0].tags == {**disk.tags, "sky-since": "crash"}
            assert ([each.root.id for each in cloud.instances()], cloud.disks()) == ([disk.id], [disk.id])
        else:
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(api, "LISTING_GRACE_S", 1)
                driver.ec2.terminate([machine])
            assert_nothing_left(cloud)

    @pytest.mark.parametrize("trouble", ["stocked_out", "failing_late"])
    def test_a_refused_start_keeps_the_disk_for_the_next(self, cloud, driver, trouble):
        disk = driver.kept_disk()
        getattr(cloud, trouble).add(disk.zone)
        with pytest.raises(Refused):
            driver.ec2.start([disk])
        assert driver.machines() == [disk]
        getattr(cloud, trouble).clear()
        driver.ec2.start([disk])
        assert cloud.history[driver.wait_for("running")[0].id].root.id == disk.id

    def test_a_disk_that_someone_is_reading_is_left_to_them(self, cloud, site, driver):
        disk = driver.kept_disk()
        (reader,) = Ec2Driver(site).up()
        cloud.volumes[disk.id].holder = cloud.history[reader.id]
        for action in (driver.ec2.start, driver.ec2.terminate):
            with pytest.raises(InputError, match=f"attached to {reader.id}"):
                action(driver.machines())
        assert cloud.history[reader.id].state == "running" and disk.id in cloud.disks()


class TestUserData:
    def test_the_longest_script_fits(self, driver):
        boot = dataclasses.replace(driver.boot, script='"\t' * 4096)
        assert len(user_data.first_boot(boot, install_driver=True).encode()) < 16000

    @pytest.mark.parametrize("apt_status", [0, 1])
    def test_booting_lasts_as_long_as_the_driver_install(self, driver, tmp_path, apt_status):
        text = user_data.first_boot(driver.boot, install_driver=True)
        config = yaml.safe_load(text.replace("/var/lib/sky-airflow", str(tmp_path)))
        watch = f"ls {tmp_path}/booting >> {tmp_path}/seen; exit {apt_status}"
        tools = {"nvidia-smi": "exit 127", "apt-get": watch, "dpkg": "", "modprobe": "", "sleep": ""}
        for name, script in tools.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
            (tmp_path / name).chmod(0o755)
        for script in ("\n".join(config["bootcmd"]), config["write_files"][0]["content"]):
            subprocess.run(["sh", "-c", script], env={"PATH": f"{tmp_path}:{os.defpath}"}, check=True)

        assert len((tmp_path / "seen").read_text().split()) == (3 if apt_status else 2)
        assert not (tmp_path / "booting").exists()


def test_a_kept_disk_boots_again_with_its_data_script_and_host_key(datacenter, tmp_path):
    with FakeEc2(datacenter) as cloud:
        site = PlainSite(tmp_path)
        site.fakes["aws"] = cloud
        driver = Ec2Driver(site, script="#!/bin/sh\necho 'booted $HOME' >> /var/lib/sky-airflow/boots\n")
        (machine,) = driver.up(use_spot=True, **L4)
        guest = cloud.history[machine.id].machine
        assert guest.run("cat /etc/ssh/ssh_host_*.pub").split() == driver.boot.host_public_key.split()
        assert driver.boot.public_key in guest.run("cat ~ubuntu/.ssh/authorized_keys")
        # As the first contact does. Neither user data may undo it.
        key = "/etc/ssh/ssh_host_ed25519_key"
        replaced = guest.run(f"sudo rm {key}*; sudo ssh-keygen -qt ed25519 -N '' -f {key}; cat {key}.pub")
        driver.ec2.stop([machine])
        driver.ec2.start(driver.wait_for("stopped"))
        (machine,) = driver.wait_for("running")

        guest = cloud.history[machine.id].machine
        assert machine.public_ip == guest.public_ip
        assert guest.run("cat /var/lib/sky-airflow/boots") == "booted $HOME\n" * 2
        assert guest.run("cat /etc/ssh/ssh_host_*.pub") == replaced
