"""torch.distributed.checkpoint, with each rank's shard on its own disk. The DAG and job are in sharded/."""

import hashlib
import time
from pathlib import Path

import pytest

from sky_airflow.demo.airflow import EmbeddedAirflow
from tests.frameworks.conftest import PATIENCE_S, SETTINGS, Site
from tests.rig.airflow import FINISHED
from tests.rig.cloud.both import FAKES, connections_to
from tests.rig.cloud.machine import open_to_all
from tests.rig.stores import S3Store
from tests.rig.waiting import wait_until

DAGS = Path(__file__).parent / "sharded"
FILES = {".metadata", "__0_0.distcp", "__1_0.distcp"}
#: Time for several periodic uploads.
UPLOADS_S = 6


@pytest.fixture(scope="module")
def site(tmp_path_factory, datacenter):
    folder = tmp_path_factory.mktemp("sharded")
    with FAKES["gcp"](datacenter) as fake, S3Store(folder / "store") as store:
        store.host = datacenter.gateway_ip
        env = {
            **SETTINGS,
            **connections_to([fake]),
            "AIRFLOW_CONN_STORE": store.connection(),
            "HOME": str(open_to_all(folder / "home")),
        }
        with EmbeddedAirflow(folder / "airflow", DAGS, env=env) as airflow:
            yield Site(airflow, {"gcp": fake}, {"s3": store})


@pytest.mark.timeout(PATIENCE_S)
@pytest.mark.parametrize("lost", [0, 1], ids=["head", "writer"])
def test_training_preempted_mid_save_ends_with_undisturbed_weights(site, datacenter, tmp_path, lost):
    """Rank 0 has overwritten its shard with step 20, and rank 1 is half way. The lost rank's disk goes."""
    fake, store = site.fakes["gcp"], site.stores["s3"]
    bucket, marks = store.new_bucket(), datacenter.share(tmp_path / "marks")
    copies = {step: open_to_all(marks / f"step-{step}") for step in (10, 20, 30)}
    run = site.run("sharded", bucket=bucket, marks=str(marks))

    def written(step):
        return _digests({file.name: file.read_bytes() for file in copies[step].iterdir()})

    def uploaded():
        return _digests({name: content for name, content in store.objects(bucket).items() if name in FILES})

    def meanwhile(predicate, what):
        wait_until(lambda: predicate() or run.state() in FINISHED, PATIENCE_S, interval=1, what=what)
        assert run.state() not in FINISHED, run.failures()

    meanwhile(lambda: written(10).keys() == FILES, "the first checkpoint")
    wait_until(lambda: uploaded() == written(10), 60, interval=1, what="all its files to be in the bucket")
    time.sleep(UPLOADS_S)
    (marks / "go").touch()
    meanwhile((marks / "stalled").exists, "the second save to stall")
    time.sleep(UPLOADS_S)
    address = run.xcom("provision")["nodes"][lost]["ip"]
    [victim] = [instance for instance in fake.instances() if instance.machine.private_ip == address]
    fake.preempt(victim)

    assert run.wait() == "success", run.failures()
    resumed, undisturbed = (run.xcom(task)["result"] for task in ("train", "undisturbed"))
    assert (resumed["resumed_from"], undisturbed["resumed_from"]) == (10, 0)
    assert resumed["weights_sha256"] == undisturbed["weights_sha256"]
    # Since the restore, each rank has also held an old copy of the other's shard.
    assert uploaded() == written(30)
    assert site.leftovers() == []


def _digests(files):
    return {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
