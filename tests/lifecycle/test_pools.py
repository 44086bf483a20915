"""Clusters on the user's own SSH hosts."""

import asyncio
import shlex
import sys
from dataclasses import replace

import pytest

from sky_airflow import Resources
from sky_airflow.lifecycle import nodes
from sky_airflow.spec.errors import HostsDown, InputError
from tests.rig.site import Driver, PlainSite, endpoint
from tests.rig.sshd import Sshd, free_port

RELAY = """
import socket, sys, threading, os
link = socket.create_connection((sys.argv[1], int(sys.argv[2])))
def forward():
    while data := os.read(0, 65536): link.sendall(data)
threading.Thread(target=forward, daemon=True).start()
while data := link.recv(65536): sys.stdout.buffer.write(data); sys.stdout.flush()
"""


def clusters_on(sshd):
    return list(sshd.home.glob(".sky_airflow/clusters/*"))


@pytest.fixture
def other(tmp_path):
    with Sshd(tmp_path / "other") as server:
        yield server


@pytest.fixture
def lab(tmp_path, sshd, other):
    return PlainSite(tmp_path, {"a": endpoint(sshd), "b": endpoint(other)}, ssh_pools={"lab": ["a", "b"]})


def test_a_retry_adopts_and_teardown_removes_only_its_own(lab, sshd, other):
    (sshd.home / "thesis.tex").write_text("mine")
    with Driver(lab, "ssh/lab", 2) as pair, Driver(lab, "ssh/lab", 2, name="neighbour") as neighbour:
        assert [node.host for node in pair.cluster.nodes] == ["a", "b"]
        assert pair.cluster.nodes == pair.provision().nodes
        pair.run("mkdir -p locked/in; chmod 500 locked; ln -s ~ home")
        pair.tear_down()
        assert neighbour.run("true")["exit_code"] == 0
    assert clusters_on(sshd) == clusters_on(other) == []
    assert (sshd.home / "thesis.tex").read_text() == "mine"


def test_clusters_spread_over_the_hosts(lab):
    with Driver(lab, "ssh/lab", name="x") as x, Driver(lab, "ssh/lab", name="y") as y:
        assert {x.cluster.nodes[0].host, y.cluster.nodes[0].host} == {"a", "b"}


def test_two_deployments_keep_clusters_of_one_name_apart(tmp_path, remote, sshd):
    with Driver(PlainSite(tmp_path, remote.site.hosts, deployment="staging"), "ssh/box"):
        assert len(clusters_on(sshd)) == 2
    assert remote.run("true")["exit_code"] == 0


def test_a_host_that_is_down_is_passed_over_but_never_taken_for_clean(lab, sshd, other):
    other.stop()
    driver = Driver(lab, "ssh/lab")
    assert driver.provision().nodes[0].host == "a"
    other.start()
    sshd.stop()
    lab.settings = replace(lab.settings, reconnect_timeout=1)
    with pytest.raises(Exception, match="cannot be reached"):
        driver.tear_down(expected=driver.cluster.nodes)
    with pytest.raises(InputError, match=r"a: .* cannot be reached"):
        Driver(lab, "ssh/lab", 2, name="pair").provision()
    assert clusters_on(other) == []


def test_a_pool_that_is_down_holds_up_no_cluster_elsewhere(lab, sshd, other):
    sshd.stop()
    driver = Driver(lab, hardware=[Resources("ssh/a"), Resources("ssh/b")], request={"ordered": True})
    assert driver.provision().nodes[0].host == "b"
    assert (driver.tear_down()["removed"], clusters_on(other)) == (1, [])
    with pytest.raises(HostsDown):  # A recovery must not conclude that a job there is lost.
        asyncio.run(nodes.find(lab, driver.request.id, driver.request.hardware))


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        ({"num_nodes": 3}, "3 nodes are needed, and ssh/lab has 2"),
        ({"cpus": "4096+"}, r"a: cpus is \d+, not 4096\+"),
        ({"accelerators": "NoSuchCard:2"}, "NoSuchCard:2 is needed, and its GPUs are"),
    ],
)
def test_a_request_that_the_pool_cannot_meet_is_refused(lab, sshd, ask, message):
    with pytest.raises(InputError, match=message):
        Driver(lab, "ssh/lab", **ask).provision()
    assert clusters_on(sshd) == []


def test_a_name_is_not_reused_for_other_hardware(lab):
    with Driver(lab, "ssh/lab"), pytest.raises(InputError, match=r"it has 1 node\(s\), not 2"):
        Driver(lab, "ssh/lab", 2).provision()


def test_host_keys_are_always_checked(site, sshd, other, tmp_path):
    known_hosts = tmp_path / "known_hosts"

    def provision(**changes):
        site.hosts["box"], site.clouds = endpoint(sshd, known_hosts=str(known_hosts), **changes), {}
        return Driver(site, "ssh/box").provision()

    with pytest.raises(InputError, match=r"host key of .* has changed"):
        provision(host_keys=(other.host_key,))
    with pytest.raises(InputError, match="is not known") as unknown:
        provision(host_keys=())
    assert f'"host_key": "{sshd.host_key}"' in str(unknown.value)
    with pytest.raises(InputError, match="must look like"):
        provision(host_keys=("ssh-ed25519 nonsense",))
    with pytest.raises(InputError, match="refused the login"):
        provision(private_key=other.private_key)
    assert not (sshd.home / ".sky_airflow").exists()
    known_hosts.write_text(f"# comment\nbroken line\n[127.0.0.1]:{sshd.port} {sshd.host_key}\n")
    assert provision(host_keys=(), private_key=None, key_file=str(sshd.key_file)).nodes


def test_a_jump_host_and_a_proxy_command(site, sshd, other, printed):
    relay = shlex.join([sys.executable, "-c", RELAY]) + " %h %p"
    site.hosts = {
        "jumped": endpoint(sshd, jump=endpoint(other)),
        "proxied": endpoint(sshd, proxy_command=relay),
    }
    for name in site.hosts:
        with Driver(site, f"ssh/{name}") as driver:
            driver.run("echo $HOME")
    assert printed == [str(sshd.home)] * 2
    assert "Accepted publickey" in other.log_file.read_text()


def test_a_wrong_address_is_reported_at_teardown_too(site, sshd):
    site.hosts["box"] = endpoint(sshd, port=free_port())
    with pytest.raises(HostsDown, match="cannot be reached"):
        Driver(site, "ssh/box").tear_down()


def test_thirty_tasks_get_through_a_strict_sshd(tmp_path, printed):
    with Sshd(tmp_path / "strict", MaxStartups=2) as sshd:
        with Driver(PlainSite(tmp_path, {"box": endpoint(sshd)}), "ssh/box") as first:
            # Endpoints that differ do not share a connection, just as separate workers do not.
            sites = [PlainSite(tmp_path, {"box": endpoint(sshd, timeout_s=20 + n)}) for n in range(30)]
            drivers = [Driver(site, "ssh/box") for site in sites]

            async def all_at_once():
                for driver in drivers:
                    driver.cluster = first.cluster
                await asyncio.gather(*(driver.running("echo ok") for driver in drivers))

            asyncio.run(all_at_once())
        assert "MaxStartups" in sshd.log_file.read_text()
    assert printed == ["ok"] * 30


def test_a_named_cluster_whose_host_is_down_is_not_made_again_elsewhere(lab, sshd, other):
    lab.settings = replace(lab.settings, reconnect_timeout=1)
    driver = Driver(lab, "ssh/lab")
    its, spare = (sshd, other) if driver.provision().nodes[0].host == "a" else (other, sshd)
    its.stop()
    with pytest.raises(Exception, match="cannot be reached"):
        driver.provision()
    assert clusters_on(spare) == []
