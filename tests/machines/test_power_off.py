"""Machines that look after themselves while nothing watches them."""

import asyncio
import contextlib
import time
from dataclasses import replace

import pytest

from sky_airflow import Resources
from sky_airflow.lifecycle import nodes, reaper
from sky_airflow.lifecycle.fetch import fetch
from sky_airflow.spec.address import Address
from sky_airflow.spec.errors import JobFailed
from sky_airflow.transport import ssh
from tests.rig.cloud.both import assert_nothing_left, on_both
from tests.rig.site import Driver
from tests.rig.waiting import wait_until

MODEL = [{"sync": "save", "task": "save", "path": "model", "all_nodes": False}]
IDLE_S = 3


def idle_soon(site, infra, **options):
    return Driver(site, infra, request={"idle_timeout_s": IDLE_S}, **options)


def are_on(fake):
    return [instance.state == "running" for instance in fake.instances()]


def await_all_off(fake):
    wait_until(lambda: all(instance.state == "stopped" for instance in fake.instances()), what="power-off")


def reap(site, infra, **options):
    reaped, problems = asyncio.run(reaper.reap(site, [Resources(infra)], **options))
    assert not problems
    return reaped


@on_both
def test_a_job_on_one_node_keeps_all_up_and_then_they_stop_with_their_disks(fake, site):
    with idle_soon(site, fake.name, num_nodes=2) as driver:
        script = f"sleep {2.5 * IDLE_S}; echo 7 > kept; touch /tmp/done"
        driver.run(lambda rank, ips: script if rank == 1 else None, detach=True)
        driver.run("python3 -m http.server 8000", detach=True, ports=[8000])
        done = max(
            fake.instances(), key=lambda i: i.machine.private_ip == driver.cluster.ips[1]
        ).machine.path("/tmp/done")
        while not done.exists():
            assert are_on(fake) == [True, True]
            time.sleep(0.2)
        await_all_off(fake)
        assert (
            driver.run("[ $SKYPILOT_NODE_RANK = 0 ] && ssh node-1 cat sky_workdir/kept > $SKY_RESULT; true")[
                "result"
            ]
            == 7
        )
    assert_nothing_left(fake, site)


@on_both
def test_a_machine_that_was_never_reached_powers_off(fake, site, monkeypatch):
    class WorkerDied(BaseException):
        pass

    async def die(*_):
        raise WorkerDied

    driver = idle_soon(site, fake.name)
    monkeypatch.setattr("sky_airflow.lifecycle.provision.booted", die)
    with pytest.raises(WorkerDied):
        driver.provision()
    assert len(fake.instances()) == 1
    await_all_off(fake)
    driver.tear_down()
    assert_nothing_left(fake, site)


def test_a_person_logged_in_keeps_it_up_and_a_reboot_does_not_disarm_it(fake, site):
    with idle_soon(site, "gcp") as driver, contextlib.ExitStack() as route:
        (link,) = asyncio.run(nodes.links(site, driver.cluster.nodes))
        terminal = ssh._log_in(link.endpoint, ssh._reach(link.endpoint, route), route).open_session()
        terminal.get_pty()
        terminal.invoke_shell()
        time.sleep(2 * IDLE_S)
        assert are_on(fake) == [True]
        fake.instances()[0].machine.reboot()
        await_all_off(fake)


def test_a_job_that_ended_while_nobody_watched_is_not_run_again(fake, site):
    with idle_soon(site, "gcp") as driver:
        attempt, script = driver.attempt(), "echo x >> starts; sleep 0.5; exit 5"
        driver.run(script, attempt, detach=True)
        await_all_off(fake)
        with pytest.raises(JobFailed, match="exit code 5"):
            driver.run(script, driver.attempt(attempt.work, id=attempt.id))
        assert fake.instances()[0].machine.path("/home/ubuntu/sky_workdir/starts").read_text() == "x\n"


@on_both
def test_max_lifetime_cuts_a_job_short_and_the_reaper_takes_the_disk_later(fake, site):
    driver = Driver(site, fake.name, request={"max_lifetime_s": 4})
    driver.provision()
    driver.run("sleep 600", detach=True)
    await_all_off(fake)
    assert reap(site, fake.name) == []
    site.settings = replace(site.settings, reap_after=0)
    assert len(reap(site, fake.name, dry_run=True)) == len(fake.instances()) == 1
    assert len(reap(site, fake.name)) == 1
    assert_nothing_left(fake, site)


@pytest.mark.parametrize("is_saved", [False, True])
def test_the_reaper_asks_a_machine_that_no_teardown_has_seen(fake, site, tmp_path, is_saved):
    driver = idle_soon(site, "gcp")
    driver.provision()
    driver.run("mkdir model; echo weights > model/w", outputs=MODEL)
    if is_saved:
        driver.sync("model", tmp_path / "model")
    await_all_off(fake)
    site.settings = replace(site.settings, reap_after=0)
    assert len(reap(site, "gcp")) == is_saved
    if not is_saved:
        members = asyncio.run(nodes.refresh(site, driver.cluster.nodes))
        assert (members[0].keep, are_on(fake)) == (True, [False])
        asyncio.run(fetch(site, members, Address("worker", str(tmp_path))))
        assert are_on(fake) == [False]
        assert len(reap(site, "gcp")) == 1
    assert (tmp_path / "model" / "w").read_text() == "weights\n"
    assert_nothing_left(fake, site)


@pytest.mark.parametrize(("fake", "spot"), [("aws", False), ("aws", True), ("gcp", True)], indirect=["fake"])
def test_an_unsaved_model_outlives_teardown_and_the_reaper(fake, site, tmp_path, spot):
    driver = Driver(site, fake.name, use_spot=spot)
    driver.provision()
    driver.run("mkdir model; echo weights > model/w", outputs=MODEL)
    assert "only copy" in driver.tear_down()["failure"]
    assert not any(are_on(fake))
    site.settings = replace(site.settings, reap_after=0)
    assert reap(site, fake.name) == []
    driver.provision()
    driver.sync("model", tmp_path / "out")
    assert (tmp_path / "out" / "w").read_text() == "weights\n"
    assert driver.tear_down()["removed"] == 1
    assert_nothing_left(fake, site)
