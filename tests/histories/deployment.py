"""The installation that a history runs in: settings, Variables, a cloud and the command line."""

import contextlib
from dataclasses import replace
from unittest import mock

from sky_airflow.cli import main
from sky_airflow.clouds.site import Settings
from sky_airflow.lifecycle.watch import JobWait
from sky_airflow.operators.site import AirflowSite
from sky_airflow.transport import agent
from sky_airflow.transport.local import LocalEndpoint
from tests.cli.command import invoke
from tests.histories.machines import CLOUD, REGION, FolderMachines

HAS_FETCH = "fetch" in main.commands


def infra_of(setting):
    return "local" if setting.backend == "local" else f"{CLOUD}/{REGION}"


@contextlib.contextmanager
def deployed(nodes_folder, hall, runner_folder):
    """All nodes share the runner in `runner_folder`, so that only the first has to install and compile it."""
    settings = Settings(deployment="histories", local_root=nodes_folder, reconnect_timeout=10)
    variables, endpoints = {}, set()
    real_init, real_start = AirflowSite.__init__, LocalEndpoint.start

    def init(site, *arguments, **options):
        real_init(site, *arguments, **options)
        site.clouds[CLOUD] = FolderMachines(site, hall)

    def start(endpoint, command):
        endpoints.add(endpoint)
        with contextlib.suppress(FileExistsError, FileNotFoundError):
            (endpoint.home / ".sky_airflow").mkdir()
            (endpoint.home / ".sky_airflow" / "runner").symlink_to(runner_folder)
        return real_start(endpoint, command)

    with (
        mock.patch.multiple(
            AirflowSite,
            __init__=init,
            connection=lambda _, conn_id: None,
            load=lambda _, key: variables.get(key),
            store=lambda _, key, value: variables.update({key: value}),
            forget=lambda _, key: variables.pop(key, None),
        ),
        mock.patch("sky_airflow.operators.site.read_settings", lambda: settings),
        mock.patch("sky_airflow.cli.deployment.show_progress", lambda: None),
        mock.patch.object(LocalEndpoint, "start", start),
        mock.patch.object(JobWait, "worth_holding_s", 0),
    ):
        try:
            yield
        finally:
            for endpoint in endpoints:
                agent.disconnect(endpoint)


def command(setting, *arguments, days_later=False):
    """Run `sky-airflow`. With `days_later`, whatever is off has been so for longer than reap_after."""
    site = AirflowSite()
    if days_later:
        site.settings = replace(site.settings, reap_after=0)
    return invoke(site, *arguments, "--infra", infra_of(setting))
