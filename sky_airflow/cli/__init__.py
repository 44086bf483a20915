"""The `sky-airflow` command. Each subcommand has a module, and imports what is slow only when it runs."""

import click

from sky_airflow.cli.check import check
from sky_airflow.cli.clusters import down, fetch, reap, status
from sky_airflow.cli.demo import demo
from sky_airflow.cli.doctor import doctor
from sky_airflow.cli.forward import forward
from sky_airflow.cli.jobs import cancel, logs, queue
from sky_airflow.cli.plan import plan
from sky_airflow.cli.run import run
from sky_airflow.cli.ssh import ssh, ssh_config


@click.group(
    commands=[
        demo,
        check,
        plan,
        run,
        status,
        queue,
        logs,
        cancel,
        ssh,
        ssh_config,
        forward,
        fetch,
        down,
        reap,
        doctor,
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="sky-airflow")
def main() -> None:
    """Run training jobs from Airflow, on machines that exist only for that job."""
