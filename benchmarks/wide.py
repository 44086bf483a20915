"""Each interface on a small input and a large one. They have no target, and show what grows too fast."""

import asyncio
import os
import subprocess
import sys
from pathlib import Path

from benchmarks.hosts import open_hosts
from benchmarks.rows import row, timed
from sky_airflow.transport.threads import together
from tests.rig.site import Driver, PlainSite

PROGRAM = Path(sys.executable).with_name("sky-airflow")
TASK = "workdir: .\nsetup: 'true'\nrun: echo hi\n"


def at_sizes(*sizes):
    """Makes a row, run once, for each size that a function of a folder and a size times."""

    def make(measure):
        for size in sizes:

            def sides(folder, size=size):
                (own := folder / f"{measure.__name__}_{size}").mkdir()
                yield lambda _: measure(own, size), None

            sides.__name__, sides.__doc__ = f"{measure.__name__}_{size}", measure.__doc__
            globals()[sides.__name__] = row(once=True)(sides)

    return make


def write_files(folder, count):
    for number in range(count):
        file = folder / f"part{number % 97}" / f"sub{number % 13}" / f"{number}.json"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(os.urandom(number % 1500).hex().encode())


def command(folder, *arguments):
    env = {**os.environ, "HOME": str(folder / "home")}
    return timed(subprocess.run, [PROGRAM, *arguments], env=env, cwd=folder, check=True, capture_output=True)


def building(declare):
    from airflow.sdk import DAG

    def build():
        with DAG("wide"):
            declare()

    build()  # For the imports.
    return timed(build)


@at_sizes(5, 500)
def build_jobs(_, count):
    """Building a DAG with this many RunOperators on one cluster, each with a sync."""
    from sky_airflow import ProvisionOperator, RunOperator, StorageSyncOperator, TeardownOperator

    def declare():
        cluster = ProvisionOperator(task_id="up")
        TeardownOperator(task_id="down", cluster=cluster)
        for number in range(count):
            job = RunOperator(task_id=f"job{number}", cluster=cluster, command="true")
            job >> StorageSyncOperator(
                task_id=f"save{number}", cluster=cluster, source="a", destination="s3://b"
            )

    return building(declare)


@at_sizes(1, 200)
def build_launches(folder, count):
    """Building a DAG with this many calls of `launch()` on a task file."""
    from sky_airflow import launch

    (folder / "task.yaml").write_text(TASK)
    return building(lambda: [launch(folder / "task.yaml", group_id=f"g{number}") for number in range(count)])


@at_sizes(1, 200)
def command_check(folder, count):
    """`sky-airflow check` on this many task files, start-up included."""
    files = [folder / f"{number}.yaml" for number in range(count)]
    for file in files:
        file.write_text(TASK)
    return command(folder, "check", *files)


@at_sizes(10, 50_000)
def command_run(folder, count):
    """`sky-airflow run` on `local`, from start-up to teardown, with this many files in the working folder."""
    write_files(folder / "code", count)
    (folder / "code/task.yaml").write_text(TASK)
    (folder / "code/.gitignore").write_text(
        "".join(f"*.x{number}\nbuild{number}/\n" for number in range(100))
    )
    return command(folder, "run", "code/task.yaml", "--infra", "local")


@at_sizes(10, 50_000)
def download_files(folder, count):
    """A sync of this many small files from a node 40 ms away to the worker."""
    with open_hosts(folder) as hosts, hosts.cluster() as cluster:
        write_files(hosts.workdir(cluster) / "out", count)
        return hosts.timed_afresh(cluster.sync, "out", folder / "saved")


@at_sizes(1, 1000)
def download_mb(folder, size):
    """A sync of one file of this many MiB from a node 40 ms away to the worker."""
    with open_hosts(folder) as hosts, hosts.cluster() as cluster:
        with open(hosts.workdir(cluster) / "weights", "wb") as file:
            file.writelines(os.urandom(1 << 20) for _ in range(size))
        return hosts.timed_afresh(cluster.sync, "weights", folder / "saved")


@at_sizes(2, 64)
def local_nodes(folder, count):
    """Provision, `echo hi` and teardown on this many local nodes."""

    def life():
        with Driver(PlainSite(folder), num_nodes=count) as cluster:
            cluster.run("echo hi")

    return timed(life)


@at_sizes(4, 200)
def sweep(folder, count):
    """This many jobs that do nothing, submitted at once to one local node, and then its teardown."""

    def life():
        with Driver(PlainSite(folder)) as cluster:
            asyncio.run(together(cluster.running("true") for _ in range(count)))
            cluster.tear_down()

    return timed(life)
