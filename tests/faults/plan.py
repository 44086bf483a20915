"""The faults, the moments at which they strike, and what docs/guarantees.md promises for each."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass

from tests.faults import checks, outages, strikes
from tests.faults.run import TASK_AT, Run


@dataclass(frozen=True)
class Outcome:
    colour: str = "success"
    #: How often the job starts on each rank.
    starts: int = 1
    #: Whether the machines are left, powered off.
    kept: bool = False
    #: What the error of the task that was hit must say.
    says: str | None = None
    #: Whether setup or a launch may be repeated.
    repeats: bool = False
    #: How many disks the cloud destroys, with the outputs on them.
    lost: int = 0
    #: The state in which teardown ends.
    teardown: str = "success"


def unharmed(moment):
    return Outcome()


def failing(says=None):
    """Once the job has run, its disk holds the only copy of `model/`, so teardown keeps it.

    Teardown fails only if that job succeeded.
    """

    def outcome(moment):
        ran = TASK_AT[moment] in ("job", "save")
        teardown = "failed" if moment == "save" else "success"
        return Outcome("failed", starts=int(ran), kept=ran, says=says, teardown=teardown)

    return outcome


def redone(moment):
    return Outcome(starts=2 if TASK_AT[moment] == "job" else 1, repeats=True)


def cleared(moment):
    return Outcome(starts=2 if TASK_AT[moment] == "job" else 1, repeats=moment == "setup")


def rebooted(moment):
    return unharmed(moment) if moment in ("provision", "teardown") else failing("reboot|shut down")(moment)


def abandoned(moment):
    return Outcome("failed", starts=int(moment != "setup"), kept=True, teardown="skipped")


def disk_destroyed(moment):
    return Outcome("failed", kept=True, says="is gone|are gone|preempted", lost=1, teardown="failed")


@dataclass(frozen=True)
class Fault:
    name: str
    strike: Callable
    moments: str
    outcome: Callable = unharmed
    #: Which DAG it needs. `{}` stands for the moment.
    dag: str = "plain"
    #: Triggers the run, after any preparation.
    begin: Callable = Run.trigger
    #: Checks more, once the run has ended as promised.
    afterwards: Callable = lambda run: None
    idle: str = "30m"
    #: Each is left to the seed unless it is given.
    cloud: str | None = None
    nodes: int | None = None
    #: Whether it mostly waits, and so is best begun first.
    slow: bool = False


OUTAGES = [
    Fault("worker", outages.kill_workers, "launch provision job blocking save teardown"),
    Fault("triggerer", outages.kill_triggerers, "data setup job blocking save"),
    Fault("scheduler", outages.kill_scheduler, "provision data job blocking teardown"),
    Fault("api-server", outages.kill_api_server, "launch provision setup job blocking teardown"),
    Fault("postgres", outages.restart_postgres, "launch data job blocking save teardown"),
    Fault("redis", outages.restart_redis, "provision setup job blocking save"),
    Fault("all-airflow", outages.stop_airflow, "provision data setup job blocking save teardown"),
]
STRIKES = [
    Fault("ssh-cut", strikes.cut_ssh, "data setup job blocking save", slow=True),
    Fault("ssh-silent", strikes.silence_ssh, "setup job blocking save"),
    Fault("max-startups", strikes.crowd_sshd, "provision setup job"),
    Fault("runner", strikes.kill_runner, "data setup job save", failing("runner was killed")),
    Fault("reboot", strikes.reboot, "provision setup job blocking teardown", rebooted),
    Fault(
        "disk-full",
        strikes.fill_disk,
        "data setup job",
        failing("space"),
        begin=strikes.shrink_disk,
        nodes=1,
    ),
    Fault("preempt", strikes.preempt, "provision data setup job blocking", redone, dag="spot"),
    Fault("preempt-ec2", strikes.preempt, "save", redone, dag="spot", cloud="aws", nodes=2),
    Fault("preempt-gce", strikes.preempt, "save", disk_destroyed, dag="spot", cloud="gcp", nodes=2),
    Fault("throttle", strikes.throttle, "launch job teardown"),
    Fault("server-error", strikes.fail_calls, "launch job teardown"),
    Fault("lost-reply", strikes.lose_replies, "launch job teardown"),
    Fault("store-outage", strikes.cut_store, "data job save"),
    Fault("keys-expire", strikes.outlast_keys, "job blocking", begin=strikes.shorten_keys, slow=True),
    Fault("clear", strikes.clear, "provision setup job blocking save", cleared),
    Fault("fail-task", strikes.fail_task, "provision data job blocking", failing()),
    Fault("fail-run", strikes.fail_run, "setup job save", failing()),
    Fault(
        "task-timeout",
        strikes.let_time_run_out,
        "setup job blocking",
        failing("timeout|timed out"),
        dag="timeout_{}",
    ),
    Fault(
        "run-timeout",
        strikes.outlast_run,
        "setup job save",
        abandoned,
        dag="limited",
        begin=strikes.answer_sigterm,
        afterwards=checks.reaper_spares_only_success,
        idle="45s",
        nodes=2,
        slow=True,
    ),
    Fault("pause", strikes.pause, "provision job save", dag="paused_{}"),
    Fault(
        "race", strikes.race, "launch job", lambda moment: Outcome(repeats=moment == "launch"), dag="named"
    ),
]


@dataclass(frozen=True)
class Case:
    fault: Fault
    moment: str
    cloud: str
    nodes: int

    def __str__(self):
        return f"{self.fault.name}:{self.moment} ({self.cloud}, {self.nodes} node{'s' * (self.nodes > 1)})"

    @property
    def outcome(self):
        return self.fault.outcome(self.moment)

    @property
    def dag_id(self):
        dag = self.fault.dag
        return dag.format(self.moment) if "{}" in dag else dag + "_blocking" * (self.moment == "blocking")


def cases(seed, only=(), quick=False):
    """The seed decides the order, and each case's cloud and size whatever else is chosen.

    Half of all cases have two nodes.
    """
    every = [(fault, moment) for fault in OUTAGES + STRIKES for moment in fault.moments.split()]
    pairs = [(fault, moment) for fault, moment in every if fault.nodes == 2]
    undecided = [(fault, moment) for fault, moment in every if not fault.nodes]
    pairs += random.Random(seed).sample(undecided, math.ceil(len(every) / 2) - len(pairs))
    chosen = []
    for fault, moment in every:
        if quick and moment != "job" and "job" in fault.moments.split():
            continue
        if not only or {fault.name, f"{fault.name}:{moment}"} & set(only):
            dice = random.Random(f"{seed} {fault.name} {moment}")
            cloud = fault.cloud or ("aws" if dice.random() < 0.3 else "gcp")
            case = Case(fault, moment, cloud, nodes=2 if (fault, moment) in pairs else 1)
            chosen.append((not fault.slow, dice.random(), case))
    return [case for *_, case in sorted(chosen)]
