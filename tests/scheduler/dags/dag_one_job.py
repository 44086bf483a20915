"""provision >> job >> teardown, once for each way of setting up the job."""

from datetime import timedelta

from airflow.sdk import DAG
from common import INFRAS, job, provision, teardown

# Long enough for the job to start on a busy machine.
TIMEOUT = timedelta(seconds=15)
JOBS = {
    "deferred": {},
    "deferred_retries": {"retries": 1},
    "deferred_timeout": {"execution_timeout": TIMEOUT},
    "blocking": {"deferrable": False},
    "blocking_retries": {"deferrable": False, "retries": 1},
    "blocking_timeout": {"deferrable": False, "execution_timeout": TIMEOUT},
    "detached": {"detach": True},
    "never_queued": {"pool": "closed"},
    "secret": {"secrets": {"TOKEN": "plain_name"}},
}

for name, infra in INFRAS.items():
    for kind, arguments in JOBS.items():
        with DAG(f"{kind}_{name}"):
            cluster = provision(infra)
            job(cluster, **arguments)
            teardown(cluster)

with DAG("two_hosts"):
    cluster = provision("ssh/lab", num_nodes=2)
    job(cluster)
    teardown(cluster)
