"""What it costs to wait for many quiet jobs."""

import asyncio
import contextlib
import ctypes
import json
import os
import subprocess
import sys
import time

import psutil
from airflow.providers.ssh.triggers.ssh_remote_job import SSHRemoteJobTrigger
from airflow.providers.ssh.utils.remote_job import RemoteJobPaths, build_posix_wrapper_command

from benchmarks.hosts import open_hosts, quiet_job
from benchmarks.rows import row
from sky_airflow.lifecycle.attempt import Attempt
from sky_airflow.operators.site import AirflowSite
from sky_airflow.operators.trigger import SkyTrigger
from tests.rig.waiting import wait_until

HOSTS, JOBS_EACH = 20, 10
JOBS = HOSTS * JOBS_EACH
#: Two of the peer's polls, and two of our heartbeats.
WINDOW_S = 10


class Deferred(Exception):
    pass


class DeferringAttempt(Attempt):
    async def _wait(self, step, wait):
        raise Deferred(wait)


def submit_ours(hosts, host, command):
    cluster = hosts.cluster(host)
    cluster.provision()

    async def submit(number):
        try:
            await cluster.running(command, DeferringAttempt(hosts.site, f"job{number}"))
        except Deferred as deferred:
            return SkyTrigger.taking_over(deferred.args[0], AirflowSite())

    return [asyncio.run(submit(number)) for number in range(JOBS_EACH)]


def submit_peers(hosts, host, command):
    """With the operator's own wrapper, and the trigger that it would defer to."""
    base = str(hosts.servers[host].home / "peer")
    jobs = [RemoteJobPaths(f"job{number}", "posix", base) for number in range(JOBS_EACH)]
    script = "".join(build_posix_wrapper_command(command, job) for job in jobs)
    subprocess.run(
        [*hosts.ssh, host, script], stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, check=True
    )
    return [
        SSHRemoteJobTrigger(host, None, job.job_id, job.job_dir, job.log_file, job.exit_code_file, "posix")
        for job in jobs
    ]


class TriggerLoop:
    """A process that runs one side's triggers."""

    def __init__(self, stack, hosts, triggers, connections):
        env = {**os.environ, **hosts.connections()}
        command = [sys.executable, "-m", "benchmarks.trigger_loop"]
        self.process = psutil.Popen(
            command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        stack.enter_context(self.process)
        stack.callback(lambda: self.process.poll() is None and self.process.kill())
        print(json.dumps([trigger.serialize() for trigger in triggers]), file=self.process.stdin, flush=True)
        self.bytes_before = int(self.process.stdout.readline())
        wait_until(lambda: len(self.process.net_connections()) >= connections, 300, interval=1)

    def cpu_percent(self, _):
        cpu, wall = self._cpu_s(), time.monotonic()
        time.sleep(WINDOW_S)
        return 100 * (self._cpu_s() - cpu) / (time.monotonic() - wall)

    def kilobytes_per_job(self, _):
        return (self.process.memory_info().rss - self.bytes_before) / JOBS / 1e3

    def events(self):
        return [json.loads(line) for line in self.process.communicate(timeout=300)[0].splitlines()]

    def _cpu_s(self):
        """From the process's own CPU clock, since psutil counts in steps of 10 ms."""
        clock = ctypes.c_int()
        assert ctypes.CDLL(None).clock_getcpuclockid(self.process.pid, ctypes.byref(clock)) == 0
        return time.clock_gettime(clock.value)


@contextlib.contextmanager
def watched_jobs(folder):
    # The peer's documentation asks for a higher MaxStartups when many tasks share a host.
    with open_hosts(folder, HOSTS, far=False, MaxStartups=100) as hosts, contextlib.ExitStack() as stack:
        with quiet_job(folder) as command:
            ours, peers = (
                [trigger for host in hosts.servers for trigger in submit(hosts, host, command)]
                for submit in (submit_ours, submit_peers)
            )
            hosts.disconnect()
            wait_until(
                lambda: sum(job.info["name"] == "flock" for job in hosts.processes()) == 2 * JOBS, interval=1
            )
            loops = TriggerLoop(stack, hosts, ours, HOSTS), TriggerLoop(stack, hosts, peers, JOBS)
            time.sleep(WINDOW_S)  # For the logins and the first requests to be over.
            yield loops
        # Every trigger must have been watching all along, and see its job succeed now.
        assert [event["value"][0]["state"] for event in loops[0].events()] == ["succeeded"] * JOBS
        assert [event["exit_code"] for event in loops[1].events()] == [0] * JOBS


@row(rig=watched_jobs, peer="SSHRemoteJobOperator's trigger", at_most=1 / 4, unit="% core")
def idle_watch(loops):
    """CPU over 10 s while 200 quiet jobs wait on 20 sshd servers on loopback. Each side's 200 real triggers
    run in one asyncio loop in a process of their own, not in a triggerer, so Airflow's own bookkeeping, which
    both sides would pay, is left out."""
    yield [loop.cpu_percent for loop in loops]


@row(rig=watched_jobs, peer="SSHRemoteJobOperator's trigger", unit="KB", once=True)
def watch_memory(loops):
    """How much the resident memory of `idle_watch`'s processes has grown since just before their triggers
    started, for each job. Modules that load on first use are part of it."""
    yield [loop.kilobytes_per_job for loop in loops]
