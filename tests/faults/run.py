"""One DAG run with a cloud account and a bucket of its own, held at one moment."""

import contextlib
import json
import os
import subprocess
import sys
import uuid
from pathlib import Path

import psutil
import psycopg

from tests.faults.gate import Gate
from tests.rig.airflow import FINISHED, DagRun
from tests.rig.cloud.both import FAKES, REGIONS
from tests.rig.cloud.machine import open_to_all
from tests.rig.waiting import wait_until

#: Each moment's task. `blocking` is the job again, watched by a worker and not by a triggerer.
TASK_AT = {
    "launch": "provision",
    "provision": "provision",
    "data": "data",
    "setup": "setup",
    "job": "job",
    "blocking": "job",
    "save": "save",
    "teardown": "teardown",
}
PATIENCE_S = 420
INPUT_BYTES = 100_000


def patiently(predicate, what, timeout=PATIENCE_S):
    def attempt():
        with contextlib.suppress(psycopg.OperationalError):  # Postgres is one of the victims.
            return predicate()

    return wait_until(attempt, timeout, interval=1.5, what=what)


class Run(DagRun):
    """A context manager. Its DAG run begins with `trigger`. A `rival`'s cloud account is shared."""

    def __init__(self, site, case, rival=None):
        self.site, self.case, self.rival = site, case, rival
        self.airflow = site.airflow
        self.moment, self.task = case.moment, TASK_AT[case.moment]
        self.dag_id = case.dag_id
        self.run_id = f"{case.fault.name}-{case.moment}-{uuid.uuid4().hex[:4]}"
        self._path = f"/dags/{self.dag_id}/dagRuns/{self.run_id}"
        self.marks = open_to_all(site.marks / self.run_id)
        self.input = os.urandom(INPUT_BYTES)
        self.infra = f"{case.cloud}/{REGIONS[case.cloud][0]}"
        self.stack = contextlib.ExitStack()

    def __enter__(self):
        site, host = self.site, self.site.datacenter.gateway_ip
        if self.rival:
            self.cloud, self.account = self.rival.cloud, self.rival.account
        else:
            self.cloud = self.stack.enter_context(FAKES[self.case.cloud](site.datacenter))
            self.account = self._connect("cloud", self.cloud.connection())
        self.gates = {}
        for task in ("data", "ckpt", "save"):
            self.gates[task] = gate = self.stack.enter_context(Gate(site.store.port, host))
            self._connect(
                task, site.store.connection().replace(site.store.endpoint, f"http://{host}:{gate.port}")
            )
        site.store.client.create_bucket(Bucket=self.run_id)
        site.store.put(self.run_id, "data/input", self.input)
        self.hold(self.moment)
        # Teardown cleans up, and would hide a job that was left running.
        self.hold("teardown")
        return self

    def __exit__(self, *exc_info):
        for moment in TASK_AT:
            self.release(moment)
        with self.stack:
            if exc_info[0] and self.state() == "running":
                self.mark_failed()

    def trigger(self):
        case = self.case
        conf = {"marks": str(self.marks), "cloud": self.account, "nodes": case.nodes, "idle": case.fault.idle}
        conf["infra"] = self.infra
        body = {"dag_run_id": self.run_id, "logical_date": None, "conf": conf}
        self.airflow.api("POST", f"/dags/{self.dag_id}/dagRuns", json=body)

    def hold(self, moment):
        if moment in self.gates:
            self.gates[moment].holding = True
        else:
            self._mark("hold", moment).touch()

    def release(self, moment=None):
        moment = moment or self.moment
        if moment in self.gates:
            self.gates[moment].holding = False
        else:
            self._mark("hold", moment).unlink(missing_ok=True)

    def is_at(self, moment):
        return bool(self.gates[moment].held) if moment in self.gates else self._mark("at", moment).exists()

    def reach(self, moment):
        def reached():
            passed = moment != "teardown" and self.is_at("teardown") and not self.is_at(moment)
            assert not passed and self.state() not in FINISHED, f"The run never came to {moment}"
            return self.is_at(moment)

        patiently(reached, f"the moment {moment}")

    def settle(self):
        """Wait until the run is at its moment, and whoever watches it there has taken over."""
        self.reach(self.moment)
        if self.moment in ("data", "setup", "job", "save"):
            patiently(
                lambda: any(".trigger." in file.name for file in self.log_files(self.task)), "a trigger", 120
            )
        if self.task == "job":
            ends = [f"line {rank}.1.20." for rank in range(self.case.nodes)]
            patiently(lambda: all(end in self.log("job") for end in ends), "the job's first lines", 120)

    def state(self):
        rows = self.site.postgres.rows("SELECT state FROM dag_run WHERE run_id = %s", self.run_id)
        return rows[0][0] if rows else None

    def states(self):
        """Those of the latest tries."""
        query = "SELECT task_id, state FROM task_instance WHERE run_id = %s ORDER BY try_number"
        return dict(self.site.postgres.rows(query, self.run_id))

    def wait(self):
        return patiently(lambda: (state := self.state()) in FINISHED and state, "the run to end")

    def marked(self, name):
        file = self.marks / name
        return file.read_text().splitlines() if file.exists() else []

    def outputs(self):
        """The bytes that each rank last gave each of its files, by rank and path."""
        lines = [(line, *line.split()) for line in self.marked("wrote")]
        return {(int(rank), path): self.input + line.encode() for line, rank, _, path in lines}

    def victim(self):
        """The last node, so that with two the head sees its peer suffer. Of a transfer, the last in it."""
        running = [instance for instance in self.cloud.instances() if instance.state == "running"]
        held = self.gates[self.moment].held if self.moment in self.gates else set()
        waiting = [each for each in running if {each.machine.private_ip, each.machine.public_ip} & held]
        return (waiting or running)[-1]

    def command(self, *arguments, **env):
        """Run `sky-airflow` on this run's cloud account, from an empty home folder."""
        home = open_to_all(self.marks / f"home-{uuid.uuid4().hex[:4]}")
        where = ["--infra", self.infra, f"--{self.case.cloud}-conn-id", self.account]
        done = subprocess.run(
            [Path(sys.executable).with_name("sky-airflow"), *arguments, *where],
            cwd=home,
            env={**self.airflow.env, "AIRFLOW_HOME": str(home), "HOME": str(home), **env},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=PATIENCE_S,
        )
        assert done.returncode == 0, f"sky-airflow {arguments[0]} failed: {done.stderr}"

    def _mark(self, kind, moment):
        return self.marks / f"{kind}-{'job' if moment == 'blocking' else moment}"

    def _connect(self, purpose, connection):
        fields = json.loads(connection)
        fields.update(connection_id=f"{self.run_id}-{purpose}", extra=json.dumps(fields["extra"]))
        self.airflow.api("POST", "/connections", json=fields)
        return fields["connection_id"]


def processes_on(machine):
    """With their `info`, seen from outside the machine."""
    found = []
    for process in psutil.Process(machine.wait_for_ssh()).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.info = process.as_dict(["name", "cmdline", "environ", "status"])
            if process.info["status"] != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found
