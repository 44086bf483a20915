import pytest

from tests.rig.site import Driver, PlainSite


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
def trio(site):
    with Driver(site, num_nodes=3) as driver:
        yield driver
