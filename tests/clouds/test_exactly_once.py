"""Launches and teardowns under faults, on clouds whose machines are only records."""

import asyncio
import itertools
import random
import threading

import pytest

from sky_airflow import Resources, clouds
from sky_airflow.clouds.provider import Provider
from sky_airflow.clouds.vm import first_contact, tags
from sky_airflow.lifecycle import provision
from sky_airflow.planner.plan import Workload, plan
from sky_airflow.spec.errors import InputError, SkyError, Unavailable
from tests.rig.cloud.both import FAKES, REGIONS, assert_nothing_left, hurry, on_both, site_on
from tests.rig.site import Driver
from tests.rig.waiting import wait_until

FAULTS = ("throttle", "server_error", "lost_reply", "crash before", "crash after")


@pytest.fixture(scope="module")
def fakes():
    with FAKES["aws"]() as aws, FAKES["gcp"]() as gcp:
        yield {"aws": aws, "gcp": gcp}


@pytest.fixture(autouse=True)
def without_ssh(monkeypatch, fakes):
    async def nothing(*_):
        return {tags.READY: "true"}

    async def no_nodes(*_):
        return []

    hurry(monkeypatch)
    monkeypatch.setattr("sky_airflow.lifecycle.teardown._worth_asking", no_nodes)
    monkeypatch.setattr(first_contact, "greet", nothing)
    monkeypatch.setattr(provision.peers, "introduce", nothing)
    monkeypatch.setattr("botocore.endpoint.time", type("Impatient", (), {"sleep": lambda seconds: None}))
    for fake in fakes.values():
        fake.reset()


@pytest.fixture
def fake(request, fakes):
    return fakes[request.param]


@pytest.fixture
def site(tmp_path, fakes):
    return site_on(tmp_path, *fakes.values())


def zones_of(fake, site, region):
    (offer,) = plan(site, [Resources(f"{fake.name}/{region}")], Workload(), live=False)
    return asyncio.run(clouds.named(fake.name, site).zones(offer))


class Crash(BaseException):
    pass


class Worker:
    """Once it has crashed, nothing more that it does reaches the cloud or the stored values."""

    def __init__(self, fake, site):
        self.fake, self.crashed = fake, False
        provider = clouds.named(fake.name, site).provider
        for owner, names in ((provider, Provider.__abstractmethods__), (site, ("store", "forget"))):
            for name in names:
                setattr(owner, name, self._mortal(getattr(owner, name)))

    def _mortal(self, function):
        def call(*arguments):
            try:
                return None if self.crashed else function(*arguments)
            finally:
                if self.crashed:
                    raise Crash

        return call

    def suffer(self, action, fault, position):
        """Run `action` with a fault at one API call. Returns whether it got as far as that call."""
        numbers, hit = itertools.count(), []

        def on_call(operation, _):
            if self.crashed:
                return "deny"
            if next(numbers) != position:
                return None
            hit.append(operation)
            self.crashed = fault.startswith("crash")
            return {"crash before": "deny", "crash after": None}.get(fault, fault)

        self.fake.on_call = on_call
        try:
            action()
        except Crash:
            assert self.crashed
        for thread in threading.enumerate():  # Its threads die with it.
            if self.crashed and thread.name.endswith("(run)"):
                thread.join(5)
        self.fake.on_call, self.crashed = lambda operation, number: None, False
        return bool(hit)


@on_both
def test_a_fault_at_any_call_leaves_no_duplicate_and_no_machine(fake, site, monkeypatch):
    monkeypatch.setattr("sky_airflow.clouds.vm.launcher.LISTING_LAG_S", 0.3)
    # The fake's listing lags by a number of calls, which on a busy machine can outlast any short limit.
    monkeypatch.setattr("sky_airflow.clouds.vm.cloud._may_be_unlisted", lambda node: not node.ready)
    region, dice, provisions = REGIONS[fake.name][0], random.Random(2027), 0
    worker, first_zone = Worker(fake, site), zones_of(fake, site, region)[0]
    for fault in FAULTS:
        for position in itertools.count():
            fake.reset()
            fake.listing_lag, fake.stocked_out = dice.choice([0, 0, 3]), {first_zone}
            driver = Driver(
                site, f"{fake.name}/{region}", num_nodes=dice.choice([1, 3]), name=f"c{provisions}"
            )
            reached = worker.suffer(driver.provision, fault, position)
            provisions += 1
            if dice.random() < 0.6:  # Airflow retries the task; otherwise teardown comes next.
                driver.provision()
                assert len(fake.history) == len(fake.instances()) == driver.request.num_nodes, (
                    fault,
                    position,
                )
            worker.suffer(lambda: driver.tear_down(force=True), fault, dice.randrange(8))  # noqa: B023
            driver.tear_down(force=True, expected=driver.cluster.nodes if driver.cluster else ())
            # A teardown that crashed may have left the cloud still at work on the deletion.
            wait_until(
                lambda: all(instance.state != "terminating" for instance in fake.instances()), interval=0.005
            )
            assert (fake.instances(), list(fake.disks())) == ([], []), (fault, position)
            if driver.cluster:
                assert not site.stored, (fault, position)
            site.stored.clear()
            if not reached and position >= 20:
                break
    assert provisions >= 100


@on_both
def test_a_new_machine_that_is_not_listed_is_expected_only_for_a_while(fake, site, monkeypatch):
    driver = Driver(site, f"{fake.name}/{REGIONS[fake.name][0]}")
    driver.provision()
    new = [node.model_copy(update={"ready": False}) for node in driver.cluster.nodes]
    fake.instances()[0].hidden_for = 1000
    for lag_s, expected in ((600, new), (0, [])):
        monkeypatch.setattr("sky_airflow.clouds.vm.launcher.LISTING_LAG_S", lag_s)
        assert asyncio.run(clouds.named(fake.name, site).refresh(new)) == expected


@on_both
def test_machines_go_when_they_cannot_be_looked_at_after_launch(fake, site):
    looks = ("DescribeInstances", "instances.list", "instances.aggregatedList")
    launched = []

    def on_call(operation, _):
        launched.extend(fake.instances())
        return "deny" if launched and operation in looks else None

    fake.on_call = on_call
    with pytest.raises(InputError):
        Driver(site, f"{fake.name}/{REGIONS[fake.name][0]}").provision()
    assert launched
    assert [instance for instance in fake.instances() if instance.state != "terminating"] == []


@on_both
def test_failover_goes_by_zone_then_region_and_says_why(fake, site):
    first, second = REGIONS[fake.name]
    zones = zones_of(fake, site, second)
    fake.quota, fake.stocked_out, fake.failing_late = {first: 1}, {zones[0]}, {zones[1]}
    driver = Driver(
        site,
        num_nodes=2,
        hardware=[Resources(f"{fake.name}/{region}") for region in (first, second)],
        request={"ordered": True},
    )
    assert {node.zone for node in driver.provision().nodes} == {zones[2]}
    assert len(fake.instances()) == 2
    driver.tear_down(force=True)

    fake.stocked_out, fake.failing_late = set(zones), set()
    with pytest.raises(Unavailable) as failure:
        driver.provision()
    reasons = str(failure.value).splitlines()[1:]
    assert (
        sum(first in reason.partition(": ")[0] for reason in reasons) == 1
    )  # A quota holds for all its zones.
    assert [zone for zone in zones if any(f" in {zone}: " in reason for reason in reasons)] == zones
    assert_nothing_left(fake, site)


def test_with_no_infra_the_other_cloud_takes_over(fakes, site):
    with Driver(site, None, accelerators="L4") as driver:
        cheaper = driver.cluster.nodes[0].cloud
    fakes[cheaper].quota = {
        offer.region: 0 for offer in plan(site, [Resources(cheaper, accelerators="L4")], Workload())
    }
    with Driver(site, None, accelerators="L4") as driver:
        assert driver.cluster.nodes[0].cloud != cheaper


@on_both
def test_retry_until_up_waits_for_capacity(fake, site, monkeypatch, caplog):
    monkeypatch.setattr(provision, "SEARCH_AGAIN_S", 0.2)
    region = REGIONS[fake.name][0]
    fake.quota = {region: 0}
    fake.on_call = lambda *_: fake.quota.clear() if caplog.text.count("Trying again in") == 2 else None
    with Driver(site, f"{fake.name}/{region}", request={"retry_until_up": True}):
        assert len(fake.instances()) == 1


@on_both
def test_two_launches_of_one_name_end_on_the_same_machines(fake, site, tmp_path):
    infra, together = f"{fake.name}/{REGIONS[fake.name][0]}", threading.Barrier(2, timeout=10)
    rival = site_on(tmp_path, fake)
    rival.stored = site.stored
    drivers = [Driver(each, infra, num_nodes=2) for each in (site, rival)]
    for each in (site, rival):
        provider = clouds.named(fake.name, each).provider
        provider.prepare = lambda launch, prepare=provider.prepare: (prepare(launch), together.wait())[0]
    threads = [threading.Thread(target=driver.provision) for driver in drivers]
    for step in ("start", "join"):
        for thread in threads:
            getattr(thread, step)()
    assert len(fake.history) == 4
    winners = {instance.id for instance in fake.instances()}
    assert [{node.machine_id for node in driver.cluster.nodes} for driver in drivers] == [winners] * 2
    drivers[0].tear_down(force=True)
    assert_nothing_left(fake, site)


@on_both
def test_a_name_can_be_used_again_and_another_deployments_cluster_is_untouched(fake, site, tmp_path):
    infra = f"{fake.name}/{REGIONS[fake.name][0]}"
    with Driver(site_on(tmp_path, fake, deployment="staging"), infra) as theirs:
        for _ in range(2):
            with Driver(site, infra):
                assert len(fake.instances()) == 2
        assert [instance.id for instance in fake.instances()] == [theirs.cluster.nodes[0].machine_id]


@on_both
def test_a_named_cluster_that_cannot_serve_a_request_names_the_difference(fake, site):
    infra = f"{fake.name}/{REGIONS[fake.name][0]}"
    with Driver(site, infra, accelerators="L4"), pytest.raises(InputError, match="it has L4:1, not A100:8"):
        Driver(site, infra, accelerators="A100:8").provision()


def test_the_clouds_need_a_deployment_name_and_no_job_falls_back_to_the_worker(fakes, tmp_path):
    with pytest.raises(SkyError, match=r"Set \[sky_airflow\] deployment"):
        Driver(site_on(tmp_path, fakes["aws"], deployment=None), "aws").provision()
    with pytest.raises(InputError, match="Say where to run"):
        Driver(site_on(tmp_path), None).provision()
    assert fakes["aws"].calls == []
