"""Jobs that share machines: the GPU queue, services, and SSH between nodes."""

import asyncio
import subprocess
import time
from unittest.mock import patch

import psutil
import pytest

from sky_airflow.lifecycle import nodes
from sky_airflow.lifecycle.teardown import Teardown, tear_down
from sky_airflow.spec.errors import InputError, JobFailed
from sky_airflow.transport.keys import Key
from tests.rig.site import Driver, PlainSite, endpoint
from tests.rig.sshd import Sshd, free_port
from tests.rig.waiting import wait_until


@pytest.fixture
def lab(tmp_path):
    """Two hosts with two GPUs each, which honour their own authorized_keys."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "nvidia-smi").write_text(
        "#!/bin/sh\nfor n in 0 1; do echo $n, GPU-$n, NVIDIA L4, 23034; done\n"
    )
    (tmp_path / "bin" / "nvidia-smi").chmod(0o755)

    def host(name):
        folder = tmp_path / name
        keys = f'"{folder}/authorized_keys" "{folder}/home/.ssh/authorized_keys"'
        return Sshd(
            folder,
            AuthorizedKeysFile=keys,
            SetEnv=f'"HOME={folder}/home" "PATH={tmp_path}/bin:/usr/bin:/bin"',
        )

    with host("a") as a, host("b") as b:
        pools = {"ab": ["a", "b"], "ba": ["b", "a"]}
        site = PlainSite(tmp_path, {"a": endpoint(a), "b": endpoint(b)}, ssh_pools=pools)
        site.servers = [a, b]
        yield site


def test_jobs_get_gpus_in_order_and_those_that_fit_run_side_by_side(lab, tmp_path):
    events = tmp_path / "events"
    events.touch()

    def script(name):
        wait = f"until [ -e {tmp_path}/{name} ]; do sleep 0.05; done"
        return f'echo "{name}=$CUDA_VISIBLE_DEVICES" >> {events}\n{wait}'

    async def until(predicate):
        await asyncio.to_thread(wait_until, predicate)

    async def scenario(x, y):
        jobs = []
        for driver, name, gpus in [
            (x, "first", 1),
            (y, "second", 1),
            (x, "both", 2),
            (y, "last", 1),
            (x, "cpu", 0),
        ]:
            jobs.append(asyncio.ensure_future(driver.running(script(name), accelerators=gpus)))
            await until(
                lambda: (
                    sum(
                        job["state"] in ("queued", "running")
                        for d in (x, y)
                        for job in d.ask("jobs.listing")[0]
                    )
                    == len(jobs)
                )
            )
        await until(lambda: len(events.read_text().split()) == 3)
        (tmp_path / "first").touch()
        await jobs[0]
        await asyncio.sleep(0.6)  # A free GPU does not let the last job overtake.
        assert events.read_text().split() == ["first=0", "second=1", "cpu="]
        for name in ("second", "both", "last", "cpu"):
            (tmp_path / name).touch()
        await asyncio.gather(*jobs)

    with Driver(lab, "ssh/a", name="x", accelerators="L4") as x, Driver(lab, "ssh/a", name="y") as y:
        asyncio.run(scenario(x, y))
        with pytest.raises(InputError, match="asks for L4:4 on each node"):
            x.run("true", accelerators="L4:4")
    assert events.read_text().split()[3:] == ["both=0,1", "last=0"]


def test_jobs_on_several_nodes_get_all_or_none_and_never_deadlock(lab, tmp_path):
    events = tmp_path / "events"

    async def six(drivers):
        script = f"echo $N >> {events}; until [ $(grep -c $N {events}) = 2 ]; do sleep 0.05; done"
        await asyncio.gather(*(drivers[n % 2].running(script, envs={"N": str(n)}) for n in range(6)))

    with (
        Driver(lab, "ssh/ab", 2, "x", accelerators="L4:2") as x,
        Driver(lab, "ssh/ba", 2, "y", accelerators="L4:2") as y,
    ):
        asyncio.run(six([x, y]))
    order = events.read_text().split()
    assert order[::2] == order[1::2]
    assert sorted(order[::2]) == list("012345")


def test_a_service_returns_once_it_answers_and_teardown_ends_it(remote, caplog):
    port = free_port()
    serve = f"sleep 0.5; exec python3 -m http.server --bind 127.0.0.1 {port}"
    assert remote.run(serve, detach=True, ports=[port])["exit_code"] is None
    probe = ["bash", "-c", f"exec 3<>/dev/tcp/127.0.0.1/{port}"]
    assert subprocess.run(probe).returncode == 0
    assert f"ssh -N -L {port}:localhost:{port} -p " in caplog.text
    with pytest.raises(JobFailed, match="already in use"):
        remote.run(serve, detach=True, ports=[port])
    with pytest.raises(JobFailed, match="nothing answers on port"):
        remote.run("true", detach=True, ports=[free_port()])
    assert remote.tear_down()["removed"] == 1
    assert subprocess.run(probe, capture_output=True).returncode != 0


def test_teardown_waits_for_a_detached_job_and_reports_its_failure(trio, tmp_path, printed):
    trio.run(
        f"sleep 1; touch {tmp_path}/ended; echo bye; exit $((SKYPILOT_NODE_RANK == 1 ? 3 : 0))", detach=True
    )
    assert not (tmp_path / "ended").exists()
    summary = trio.tear_down(is_leftover=lambda job: True, linger_s=0.2)
    assert "failed with exit code 3 on rank 1" in summary["failure"]
    assert (summary["removed"], "[rank 1] bye" in printed) == (3, True)


@pytest.mark.parametrize(
    ("scripts", "states"),
    [
        (["sleep 600", "sleep 1; exit 3"], ["cancelled", "failed"]),
        (["sleep 1", None], ["succeeded", "succeeded"]),
    ],
    ids=["a-failure-stops-the-rest", "a-rank-with-no-script-frees-its-gpus"],
)
@pytest.mark.parametrize("infra", ["local", "ssh/ab"])
def test_the_ranks_of_a_detached_job_end_together_with_nobody_watching(lab, infra, scripts, states):
    with Driver(lab, infra, 2) as driver:
        driver.run(lambda rank, ips: scripts[rank], detach=True)
        wait_until(lambda: [rows[0]["state"] for rows in driver.ask("jobs.listing")] == states, interval=0.3)


@pytest.mark.parametrize("during", [False, True], ids=["before-teardown", "during-teardown"])
def test_a_detached_job_that_loses_a_node_is_stopped_and_reported(trio, during):
    job_id = trio.run("sleep 600", detach=True)["job_id"]

    async def give_up(step, wait):
        raise KeyError(step)

    attempt, places = trio.attempt(), trio.request.hardware
    wish = Teardown(
        trio.request.id, places, is_leftover=bool, detached_jobs={} if during else {job_id: [0, 1, 2]}
    )
    if during:  # As when it is deferred.
        with patch.object(attempt, "_wait", give_up), pytest.raises(KeyError):
            asyncio.run(tear_down(attempt, wish))
    asyncio.run(nodes.terminate(trio.site, trio.cluster.nodes[1:2]))
    summary = asyncio.run(tear_down(attempt, wish))
    assert (summary["removed"], "the machine of rank 1 is gone" in summary["failure"]) == (2, True)


def test_a_timeout_ends_a_detached_jobs_wait_for_gpus_and_not_the_job(lab):
    with Driver(lab, "ssh/a", accelerators="L4:2") as driver:
        driver.run("sleep 600", driver.attempt(deadline=time.time() + 3), detach=True)
        with pytest.raises(JobFailed, match="execution_timeout"):
            driver.run("true", driver.attempt(deadline=time.time() + 4), detach=True)
        assert [job["state"] for job in driver.ask("jobs.listing")[0]] == ["running", "timed_out"]


@pytest.mark.parametrize("other_script", [None, "true"])
def test_what_a_rank_starts_on_another_node_ends_with_the_job(lab, tmp_path, other_script):
    file = tmp_path / "pid"
    script = (
        f"ssh node-1 'echo $$ > {file}; exec sleep 600' & until [ -s {file} ]; do sleep 0.1; done; exit 1"
    )
    with Driver(lab, "ssh/ab", 2) as driver:
        with pytest.raises(JobFailed, match="exit code 1 on rank 0"):
            driver.run(lambda rank, ips: other_script if rank else script)
        wait_until(lambda: not psutil.pid_exists(int(file.read_text())), 5)


def test_pool_nodes_and_named_people_can_log_in_until_teardown(lab, tmp_path, printed):
    (a, b), person = lab.servers, Key()
    keys = b.home / ".ssh" / "authorized_keys"
    keys.parent.mkdir()
    keys.write_text("# the owner's own line, with no newline")
    with Driver(lab, "ssh/ab", 2, request={"authorized_keys": [person.public]}) as driver:
        driver.run(lambda rank, ips: None if rank else "ssh node-1 'echo $HOME'")
        lab.hosts["person"] = endpoint(b, private_key=person.private)
        with Driver(lab, "ssh/person", name="guest"):
            assert printed == [f"[rank 0] {b.home}"]
    assert keys.read_text() == "# the owner's own line, with no newline"
    assert not (a.home / ".ssh" / "config").exists()


def test_local_nodes_reach_each_other_as_if_by_ssh(trio, printed):
    trio.run(lambda ips: {ips[0]: f"ssh -o BatchMode=yes {ips[2]} -x echo '$HOME'"})
    assert printed == [f"[rank 0] {trio.home(2)}"]
