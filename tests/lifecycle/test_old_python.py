"""The runner on the oldest Python that nodes may have."""

from pathlib import Path

import pytest

from sky_airflow.transport import bundle
from tests.rig.site import Driver

PYTHON = Path(__file__).parents[2] / ".tools" / "python3.8" / "bin" / "python3.8"


@pytest.mark.skipif(not PYTHON.exists(), reason="scripts/install-test-tools installs Python 3.8")
def test_every_phase_works_on_python_3_8(site, s3, tmp_path, monkeypatch, printed):
    command = bundle.start_command().replace("/usr/bin/python3", str(PYTHON))
    monkeypatch.setattr(bundle, "start_command", lambda: command)
    site.stores, bucket = {"s3": s3}, s3.new_bucket()
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "a").write_text("a")
    importer = "import pkgutil, sky_runner as r\n"
    importer += "for m in pkgutil.iter_modules(r.__path__, 'sky_runner.'): __import__(m.name)"
    with Driver(site, num_nodes=2) as driver:
        driver.set_up("test -e a", workdir=tmp_path / "code")
        driver.sync("out", f"s3://{bucket}", interval_s=1)
        driver.run(
            """set -e; runner=$(echo ~/.sky_airflow/runner/*)
            PYTHONPATH=$runner $runner/sky-runner -c "$IMPORTER"; /proc/$PPID/exe -V
            mkdir out; cp a out; echo '{"loss": 1}' >> $SKY_METRICS; sleep 3.5""",
            envs={"IMPORTER": importer},
        )
        driver.sync(f"s3://{bucket}", "back")
        driver.sync("back", tmp_path / "saved")
        assert driver.tear_down()["removed"] == 2
    assert sum(" Python 3.8." in line for line in printed) == 2
    assert (tmp_path / "saved" / "a").read_text() == "a"
