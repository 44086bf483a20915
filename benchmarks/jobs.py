"""What a job costs without Airflow."""

import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks.hosts import job_output, open_hosts, quiet_job
from benchmarks.rows import row
from tests.rig.waiting import wait_until

SKYPILOT_RUNTIME_MB = 162


def say_hi(cluster):
    with job_output() as lines:
        assert cluster.run("echo hi")["exit_code"] == 0
    assert [line.split()[-1] for line in lines] == ["hi"] * cluster.request.num_nodes, lines


def ssh_true(hosts, _):
    def on_all():
        commands = [[*hosts.ssh, name, "true"] for name in hosts.servers]
        clients = [subprocess.Popen(command, stdin=subprocess.DEVNULL) for command in commands]
        assert {client.wait() for client in clients} == {0}

    return hosts.timed_afresh(on_all)


def on_ready_cluster(folder, nodes):
    with open_hosts(folder, nodes) as hosts, hosts.cluster() as cluster:
        yield lambda _: hosts.timed_afresh(say_hi, cluster), partial(ssh_true, hosts)


@row(peer="ssh host true", at_most=1, warm_up=True)
def warm_job(folder):
    """`echo hi` on a provisioned, unnamed cluster at 40 ms round trip: a new SSH connection and agent,
    the submit, the output and the exit code. Imports are excluded; OpenSSH runs with its defaults."""
    yield from on_ready_cluster(folder / "warm", 1)


@row(peer="ssh host true", at_most=2, warm_up=True)
def first_job(folder):
    """`warm_job` on a host with an empty home folder, so it also covers installing the runner and
    provisioning the cluster, all on one new connection."""

    def ours(_):
        hosts.wipe()
        cluster = hosts.cluster()
        return hosts.timed_afresh(lambda: (cluster.provision(), say_hi(cluster)))

    with open_hosts(folder / "first") as hosts:
        yield ours, partial(ssh_true, hosts)


@row(peer="ssh host true", warm_up=True)
def first_job_provisioned(folder):
    """`warm_job` on a provisioned cluster whose runner was removed: `first_job` less the provisioning."""

    def ours(_):
        hosts.leave()
        shutil.rmtree(hosts.home / ".sky_airflow/runner")
        return hosts.timed_afresh(say_hi, cluster)

    with open_hosts(folder / "install") as hosts, hosts.cluster() as cluster:
        yield ours, partial(ssh_true, hosts)


@row(peer="16 of ssh host true at once", at_most=1.5, warm_up=True)
def fan_out(folder):
    """`warm_job` on a cluster of 16 nodes, each behind an sshd of its own. They all share this machine."""
    yield from on_ready_cluster(folder / "fan", 16)


@row(peer="SkyPilot 0.14.3's runtime (stated, not rerun)", at_most=1 / 5, unit="MB")
def node_memory(folder):
    """Summed PSS of all that runs below the node's sshd while one quiet job is watched, but for the job's
    own command. No rclone runs."""

    def ours(_):
        hosts.leave()
        with ThreadPoolExecutor() as threads, quiet_job(folder) as command:
            job = threads.submit(cluster.run, command)
            wait_until(lambda: any(process.info["name"] == "flock" for process in hosts.processes()))
            time.sleep(1)  # For the watch to be in place.
            own = [process for process in hosts.processes() if process.name() != "flock"]
            megabytes = [[process.name(), process.memory_full_info().pss / 1e6] for process in own]
        assert job.result()["exit_code"] == 0
        return {"value": sum(size for _, size in megabytes), "processes": megabytes}

    with open_hosts(folder / "memory", far=False) as hosts, hosts.cluster() as cluster:
        yield ours, lambda _: SKYPILOT_RUNTIME_MB


@row(unit="lines/s", warm_up=True)
def log_lines(folder):
    """A job prints 500,000 lines of 80 bytes at 40 ms round trip, and all must reach the worker's logger
    in order. The time is the whole job's, connecting included, without Airflow. Larger is better."""
    expected = [f"{number:079}" for number in range(1, 500_001)]

    def ours(_):
        with job_output() as lines:
            seconds = hosts.timed_afresh(cluster.run, f"seq -f %079.0f {len(expected)}")
        assert lines == expected
        return len(lines) / seconds

    with open_hosts(folder / "lines") as hosts, hosts.cluster() as cluster:
        yield ours, None
