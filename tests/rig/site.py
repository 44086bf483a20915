"""The lifecycle without Airflow: a site of plain values, and a driver that calls the phases."""

import asyncio
import itertools
import logging
from functools import partial
from pathlib import Path

from sky_airflow import Resources
from sky_airflow.clouds.site import Settings, Site
from sky_airflow.lifecycle import nodes
from sky_airflow.lifecycle.attempt import Attempt
from sky_airflow.lifecycle.history import History, Preparation
from sky_airflow.lifecycle.provision import provision
from sky_airflow.lifecycle.recovery import with_outputs, with_recovery
from sky_airflow.lifecycle.run import Run, run
from sky_airflow.lifecycle.setup import Setup, set_up
from sky_airflow.lifecycle.sync import recall_sync, sync
from sky_airflow.lifecycle.teardown import Teardown, tear_down
from sky_airflow.lifecycle.workdir import Code
from sky_airflow.spec import address
from sky_airflow.spec.cluster import Request, cluster_id
from sky_airflow.spec.errors import InputError
from sky_airflow.spec.output import Output
from sky_airflow.spec.sync import Sync
from sky_airflow.transport.ssh import SshEndpoint

OWNER = {"dag_id": "dag", "run_id": "run", "task_id": "provision", "map_index": -1}


class PlainSite(Site):
    def __init__(self, folder, hosts=None, **settings):
        super().__init__(
            Settings(**{"deployment": "tests", "local_root": Path(folder) / "local", **settings})
        )
        self.hosts = hosts or {}
        self.stored = {}
        #: Fake clouds, by name.
        self.fakes = {}
        #: Stores, by connection id. "s3" and "gs" are the default connections for buckets.
        self.stores = {}
        self.masked = []

    def has_credentials(self, cloud):
        return cloud in self.fakes

    def aws(self):
        return self.fakes["aws"].credentials()

    def gcp(self):
        return self.fakes["gcp"].credentials()

    def s3_login(self, conn_id):
        return self._store(conn_id or "s3", "s3").login(f"the connection {conn_id or 's3'!r}")

    def gcs_login(self, conn_id):
        return self._store(conn_id or "gs", "gs").login(f"the connection {conn_id or 'gs'!r}")

    def _store(self, conn_id, kind):
        if conn_id not in self.stores or self.stores[conn_id].kind != kind:
            raise InputError(f"There is no connection {conn_id!r} for {kind}:// buckets.")
        return self.stores[conn_id]

    def mask(self, text):
        self.masked.append(text)

    def ssh_endpoint(self, conn_id):
        if conn_id not in self.hosts:
            raise InputError(f"There is no connection {conn_id!r}.")
        return self.hosts[conn_id]

    def load(self, key):
        return self.stored.get(key)

    def store(self, key, value):
        self.stored[key] = value

    def forget(self, key):
        self.stored.pop(key, None)


def endpoint(sshd, **changes):
    settings = {
        "port": sshd.port,
        "user": sshd.user,
        "host_keys": (sshd.host_key,),
        "private_key": sshd.private_key,
    }
    return SshEndpoint("127.0.0.1", **{**settings, **changes})


class Driver:
    """One cluster. Each call is a new task, unless it is given an `attempt`."""

    _numbers = itertools.count()

    def __init__(
        self, site, infra="local", num_nodes=1, name="test", hardware=None, request=None, **resources
    ):
        self.site = site
        self.request = Request(
            id=cluster_id(site.settings.deployment, name, OWNER),
            name=name,
            hardware=tuple(hardware or [Resources(infra, **resources)]),
            num_nodes=num_nodes,
            **(request or {}),
        )
        self.cluster = None
        self.recovers, self.max_recoveries = False, 3
        self.preparations, self.earlier_jobs, self.armed = [], [], {}

    def __enter__(self):
        self.provision()
        return self

    def __exit__(self, *exc_info):
        self.tear_down(force=True)

    def attempt(self, work=None, **fields):
        return Attempt(self.site, work or f"task{next(self._numbers)}", **fields)

    def provision(self):
        self.cluster = asyncio.run(provision(self.attempt(), self.request))
        return self.cluster

    def set_up(self, command=None, attempt=None, workdir=None, **options):
        """By default as if the task had been cleared, so that it sends the folder as it is now."""
        attempt = attempt or self.attempt(clearing=f"clearing{next(self._numbers)}")
        return asyncio.run(self._phase(set_up, attempt, Setup(workdir and Code(workdir), command, **options)))

    def running(self, command, attempt=None, workdir=None, outputs=(), **options):
        """The job declares these outputs, and those of the periodic uploads that its run has armed."""
        attempt = attempt or self.attempt()
        outputs = [*map(Output.model_validate, outputs), *self.armed.get(attempt.run, {}).values()]
        return self._phase(
            run, attempt, Run(command, code=workdir and Code(workdir), outputs=outputs, **options)
        )

    async def _phase(self, phase, attempt, wish):
        """As the operators do, keep what recovery would have to redo."""
        attempt = attempt or self.attempt()
        action = partial(phase, **{"setup" if phase is set_up else "wish": wish})
        history = History(list(self.preparations), self.earlier_jobs)
        if phase is sync and wish.source.kind == "nodes" and not wish.interval_s:
            outcome = await with_outputs(attempt, self.cluster, history, action, wish.all_nodes)
        else:
            outcome = await with_recovery(attempt, self.cluster, history, action, self.max_recoveries)
        if self.recovers and phase is not run and (record := outcome["record"]):
            setup = Preparation("setup", record["work"], record["owner"], action)
            self.preparations.append(setup if phase is set_up else recall_sync("sync", record))
        return outcome

    def run(self, command, attempt=None, **options):
        return asyncio.run(self.running(command, attempt, **options))

    def sync(self, source, destination, attempt=None, **options):
        """A Path is on the worker; text is an address as users write it."""
        texts = [f"file://{end}" if isinstance(end, Path) else end for end in (source, destination)]
        ends = [address.parse(text, "address", Path("/")) for text in texts]
        wish, attempt = Sync(source=ends[0], destination=ends[1], **options), attempt or self.attempt()
        outcome = asyncio.run(self._phase(sync, attempt, wish))
        if wish.interval_s:
            task = attempt.owner.get("task_id", "upload")
            self.armed.setdefault(attempt.run, {})[source] = Output(
                sync=f"{attempt.run}/{attempt.owner.get('task_id')}",
                task=task,
                path=source,
                patterns=wish.patterns,
                all_nodes=wish.all_nodes is not False,
                optional=wish.missing_ok,
                interval=True,
            )
        return outcome

    def tear_down(self, **options):
        places = nodes.placed(self.site, self.request.hardware)
        return asyncio.run(tear_down(self.attempt(), Teardown(self.request.id, places, **options)))

    def ask(self, operation, **arguments):
        return asyncio.run(nodes.ask_all(self.site, self.cluster.nodes, operation, **arguments))

    def home(self, rank=0):
        """Of a local node."""
        return self.site.settings.local_root / self.request.id / f"node-{rank}"

    def workdir(self, rank=0):
        return self.home(rank) / "sky_workdir"


class JobLines(logging.Handler):
    """What jobs printed, as it reaches a task log."""

    def __init__(self):
        super().__init__()
        self.lines = []

    def emit(self, record):
        self.lines += record.getMessage().split("\n")
