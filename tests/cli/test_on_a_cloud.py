import asyncio
import subprocess

from sky_airflow.lifecycle import nodes
from tests.cli.command import invoke
from tests.machines.conftest import fake  # noqa: F401
from tests.rig.cloud.both import site_on
from tests.rig.site import Driver


def test_only_ssh_starts_a_machine_that_is_off(fake, tmp_path, monkeypatch, capfd):  # noqa: F811
    site = site_on(tmp_path, fake)
    with Driver(site, "gcp") as driver:
        driver.run("echo trained | tee model")
        asyncio.run(
            nodes.by_cloud(site, driver.cluster.nodes, lambda cloud, own: cloud.stop(own, "unchecked"))
        )
        for command, *rest in (["queue"], ["logs"], ["cancel", "run"], ["ssh-config"], ["forward", "80:0"]):
            result = invoke(site, command, "test", *rest)
            assert result.exit_code == 1 and "is powered off" in result.stderr
        assert [instance.state for instance in fake.instances()] == ["stopped"]

        capfd.readouterr()
        result = invoke(site, "ssh", "test", "--", "cat", "model")
        assert "Starting it again" in result.stderr
        assert (result.exit_code, capfd.readouterr().out) == (0, "trained\n")
        assert invoke(site, "logs", "test").stdout.endswith("trained\n")

        monkeypatch.setenv("HOME", str(tmp_path))
        (tmp_path / "config").write_text(invoke(site, "ssh-config", "test", "--with-key").stdout)
        client = ["ssh", "-F", tmp_path / "config", "test", "cat sky_workdir/model"]
        assert subprocess.check_output(client) == b"trained\n"
