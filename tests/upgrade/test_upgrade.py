"""All scenarios run at once, on one Airflow that is stopped, upgraded and started again."""

from concurrent.futures import ThreadPoolExecutor, wait
from types import SimpleNamespace

import pytest

from tests.rig.cloud import isolation
from tests.upgrade.scenarios import SCENARIOS
from tests.upgrade.site import CHECKOUT, export, open_site, running

#: One released commit for each stored format.
RELEASES = ("3feae0a",)

pytestmark = pytest.mark.skipif(
    bool(isolation.obstacle), reason=f"The test cloud cannot boot machines: {isolation.obstacle}"
)


@pytest.fixture(scope="module", params=RELEASES)
def upgraded(request, tmp_path_factory):
    release = export(request.param, tmp_path_factory.mktemp("release"))
    with open_site(tmp_path_factory.mktemp("site")) as site, ThreadPoolExecutor(len(SCENARIOS)) as pool:
        plays = {scenario: scenario(site) for scenario in SCENARIOS}
        with running(site.airflow, release):
            before = {scenario: pool.submit(next, play) for scenario, play in plays.items()}
            wait(before.values())
        with running(site.airflow, CHECKOUT):
            after = {scenario: pool.submit(list, play) for scenario, play in plays.items()}
            wait(after.values())
            variables = site.airflow.api("GET", "/variables")["variables"]
        yield SimpleNamespace(site=site, before=before, after=after, variables=variables)


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.__name__)
def test_it_finishes_saves_and_tears_down(upgraded, scenario):
    upgraded.before[scenario].result()
    upgraded.after[scenario].result()


def test_nothing_is_left(upgraded):
    site = upgraded.site
    assert [thing for fake in site.fakes.values() for thing in (*fake.instances(), *fake.disks())] == []
    assert site.cluster_folders() == set()
    assert [variable["key"] for variable in upgraded.variables] == []
