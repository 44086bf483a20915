"""Two of the fault runs, for `make test`: one against Airflow and one against a node."""

import pytest

from tests.faults.plan import cases
from tests.faults.play import play_all
from tests.faults.site import open_site
from tests.rig.cloud import isolation
from tests.rig.services import PROGRAMS, reachable_folder

QUICK = ["redis:setup", "runner:data"]


@pytest.mark.skipif(
    bool(isolation.obstacle), reason=f"The test cloud cannot boot machines: {isolation.obstacle}"
)
@pytest.mark.skipif(not PROGRAMS.exists(), reason="Postgres and Redis are not installed")
def test_a_deployment_on_celery_survives_faults():
    with reachable_folder() as folder, open_site(folder) as site:
        assert play_all(site, cases(0, QUICK), at_once=7) == [True] * len(QUICK)
