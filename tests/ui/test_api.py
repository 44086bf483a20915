"""The Sky page's server side, with Airflow's real login and tables."""

import asyncio
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
from airflow.models import TaskInstance

from sky_airflow.lifecycle import telemetry
from sky_airflow.spec.errors import Unavailable
from sky_airflow.ui import app
from sky_airflow.ui.cache import Cache, Pace
from tests.rig.page import machine, open_records, serve, visitor
from tests.rig.site import OWNER, Driver, PlainSite
from tests.rig.waiting import wait_until

PACE = Pace(clouds=0.2, watched_nodes=0.1, tick=0.02, attention=0.3)


class Listing:
    """A cloud that lists what it is given, or is in trouble."""

    def __init__(self, *nodes):
        self.nodes, self.trouble, self.asked = list(nodes), None, 0

    async def find(self, cluster_id, where):
        self.asked += 1
        if self.trouble:
            await self.trouble()
        return [node for node in self.nodes if where.region in (None, node.region)]


@pytest.fixture
def records(tmp_path):
    with open_records(tmp_path) as records:
        yield records


@pytest.fixture
def site(tmp_path):
    return PlainSite(tmp_path)


@pytest.fixture
def accounts():
    """Sites by the id of their AWS connection."""
    return {}


@pytest.fixture
def server(records, site, accounts):
    cache = Cache(lambda conn_ids: accounts[conn_ids["aws"]] if conn_ids else site, PACE)
    yield serve(cache)
    cache.close()


@pytest.fixture
def editor(server):
    return visitor(server, "editor")


@pytest.fixture
def listing(site, monkeypatch):
    """Stands in for local. A node is busy if its cluster's id says so, and likewise dead."""

    async def look(site, nodes, charts):
        if "dead" in nodes[0].cluster_id:
            await asyncio.Event().wait()
        usage = {"rank": 0, "cpu": 5, "memory_gb": 1, "gpu": 80, "powers_off_at": 2e9}
        return {"nodes": [usage | {"busy": "busy" in nodes[0].cluster_id}], "jobs": [], "charts": {}}

    monkeypatch.setattr(telemetry, "look", look)
    site.clouds["local"] = Listing()
    return site.clouds["local"]


def get(client, path, until=lambda reply: True):
    def ask():
        response = client.get(path)
        assert response.status_code == 200, response.text
        return until(response.json()) and response.json()

    return wait_until(ask, 20)


def clusters(client, until=lambda rows: True):
    def by_id(reply):
        return {row["id"]: row for row in reply["clusters"]}

    return by_id(get(client, "api/clusters", lambda reply: reply["refreshed"] and until(by_id(reply))))


def tear_down(client, cluster_id, force=True, **options):
    return client.post(f"api/clusters/{cluster_id}/teardown", json={"force": force}, **options)


def test_every_route_needs_the_login_and_other_sites_are_refused(records, listing, tmp_path, monkeypatch):
    (tmp_path / "static").mkdir()
    (tmp_path / "static/index.html").write_text("Sky")
    monkeypatch.setattr(app, "STATIC", tmp_path / "static")
    server = serve(cache := Cache(lambda _: PlainSite(tmp_path), PACE))
    stranger, editor = visitor(server), visitor(server, "editor")
    for path in ("", "index.html", "api/clusters", "api/run?dag=a&run=b", "docs", "openapi.json"):
        assert stranger.get(path).status_code == 401
    assert tear_down(stranger, "any").status_code == 401
    assert stranger.post("api/clusters/any/cancel", json={"job_id": "j"}).status_code == 401

    page = editor.get("")
    assert page.text == "Sky"
    assert "frame-ancestors 'self'" in page.headers["content-security-policy"]
    for path in ("docs", "openapi.json", "%2e%2e/airflow.db"):
        assert editor.get(path).status_code == 404
    for headers in (
        {"X-Sky-Request": ""},
        {"Sec-Fetch-Site": "same-site"},
        {"Origin": "http://other.test"},
        {"Origin": "null"},
    ):
        assert tear_down(editor, "any", headers=headers).status_code == 403
    for headers in ({"Sec-Fetch-Site": "same-origin"}, {"Origin": "http://airflow.test"}):
        assert tear_down(editor, "any", headers=headers).status_code == 404
    assert editor.post("api/clusters/any/teardown", json={}).status_code == 422
    cache.close()


def test_people_see_and_touch_only_their_own_dags(records, listing, server, editor):
    for dag_id in "ab":
        records.run(dag_id, "r")
    listing.nodes = [machine(dag_id, dag_id, "r") for dag_id in ("a", "b", "deleted")]
    viewer, narrow = visitor(server, "viewer", "viewer"), visitor(server, "only-a")
    for client, may_edit in (
        (editor, {"a": True, "b": True, "deleted": True}),
        (viewer, {"a": False, "b": False}),
        (narrow, {"a": True}),
    ):
        assert {key: row["can_edit"] for key, row in clusters(client).items()} == may_edit
        assert {dag["dag_id"] for dag in get(client, "api/clusters")["dags"]} == set(may_edit)
    assert tear_down(viewer, "a").status_code == 403
    assert [tear_down(narrow, key).status_code for key in ("b", "deleted")] == [404, 404]
    assert narrow.get("api/run?dag=b&run=r").status_code == 403
    assert narrow.get("api/run?dag=a&run=other").status_code == 404
    assert get(editor, "api/clusters")["actions"] == []

    # This cloud cannot remove anything.
    assert tear_down(editor, "b").status_code == 202
    get(editor, "api/clusters", lambda reply: reply["actions"][0]["state"] == "failed")
    assert get(narrow, "api/clusters")["actions"] == []


def test_idle_orphaned_and_kept_stand_out_past_a_dead_node_and_a_slow_cloud(records, site, listing, editor):
    records.run("a", "going")
    records.run("a", "over", "failed")
    listing.nodes = [
        machine("dead", "a", "going"),
        machine("busy", "a", "going"),
        machine("left", "a", "over"),
        machine("named", "a", "over", cluster_name="dev"),
        machine("off", "a", "deleted", state="stopped", keep=True),
    ]
    site.fakes["aws"] = site.clouds["aws"] = Listing()
    site.clouds["aws"].trouble = asyncio.Event().wait
    reply = get(
        editor, "api/clusters", lambda reply: [row["gpu"] for row in reply["clusters"]].count(80) == 3
    )
    assert reply["refreshed"] is None
    flags = {row["id"]: {f for f in ("idle", "orphaned", "kept") if row[f]} for row in reply["clusters"]}
    assert flags == {
        "dead": set(),
        "busy": set(),
        "left": {"idle", "orphaned"},
        "named": {"idle"},
        "off": {"orphaned", "kept"},
    }

    async def refuse():
        raise Unavailable("Try later.")

    listing.trouble = refuse
    reply = get(editor, "api/clusters", lambda reply: reply["problems"])
    assert (reply["problems"], len(reply["clusters"])) == (["local: Try later."], 5)

    time.sleep(PACE.attention + 0.1)
    asked = listing.asked
    time.sleep(2 * PACE.clouds)
    assert listing.asked == asked


def test_a_named_cluster_is_charged_once_for_each_life(records, listing, editor):
    def use(run_id, creator, **teardown):
        records.run("a", run_id, "success")
        records.provision("a", run_id, [node := machine("dev", "a", creator, cluster_name="dev")])
        if teardown:
            records.task("a", run_id, "teardown", cluster_id="dev", **teardown)
        return node

    use("1", "1", removed=0, kept=1, cost_usd=3)
    use("2", "1", removed=1, kept=0, cost_usd=5)
    use("3", "3", removed=0, kept=1, cost_usd=1)
    listing.nodes = [use("4", "3")]
    clusters(editor, len)
    (dag,) = get(editor, "api/clusters")["dags"]
    assert (dag["cost_usd"], dag["usd_per_hour"]) == (pytest.approx(7, abs=0.05), 2)
    assert [run["cost_usd"] for run in dag["runs"]] == [None, pytest.approx(2, abs=0.05), None, 5]


def test_clusters_are_found_where_the_settings_do_not_lead(
    records, site, accounts, listing, editor, tmp_path
):
    on_host = machine("on-host", "a", "1", cloud="ssh", region="box")
    elsewhere = machine("elsewhere", "a", "2", cloud="aws", region="eu-west-1", zone="eu-west-1a")
    site.clouds["ssh"] = Listing(on_host)
    accounts["research"] = PlainSite(tmp_path)
    accounts["research"].clouds["aws"] = Listing(elsewhere)
    for run_id, node in (("1", on_host), ("2", elsewhere)):
        records.run("a", run_id)
        records.provision("a", run_id, [node], returned={"request": {"conn_ids": {"aws": "research"}}})
    assert set(clusters(editor, lambda rows: len(rows) == 2)) == {"on-host", "elsewhere"}


def test_a_finished_run_is_told_from_its_summaries(records, listing, editor):
    run_id = "manual__2027-01-01T00:00:00+00:00"
    records.run("a", run_id, "failed")
    task = partial(records.task, "a", run_id, cluster_id="c")
    records.provision("a", run_id, [machine("c", "a", run_id)])
    if hasattr(TaskInstance, "working_set"):  # From Airflow 3.4, earlier tries stay in the table.
        task("run", job_id="earlier-try", columns={"working_set": None, "try_number": 0})
    task(
        "run",
        "failed",
        job_id="j",
        exit_code=7,
        duration_s=4,
        error="<b>Exit code 7</b>",
        result={"note": "\ud800"},
        charts={"system": [], "metrics": {"loss": {"x": [1, 2], "y": [0.5, None]}}, "x": "step"},
        recoveries=[{"place": "aws/us-east-1", "ranks": [0], "time": 5}],
    )
    task("sync", source="out", destination="s3://b/out", files=2, bytes_sent=9)
    task("teardown", removed=1, kept=0, cost_usd=1.5)
    records.task("a", run_id, "setup", None)
    records.task("a", run_id, "bash")
    view = get(editor, f"api/run?dag=a&run={run_id.replace('+', '%2B')}")
    assert (view["state"], view["live"], view["cost_usd"]) == ("failed", False, 1.5)
    assert [phase["kind"] for phase in view["phases"]] == ["provision", "run", "sync", "teardown", "setup"]
    assert [(c["state"], len(c["nodes"])) for c in view["clusters"]] == [("gone", 1)]
    (job,) = view["jobs"]
    assert (job["state"], job["exit_code"], job["result"]) == ("failed", 7, {"note": "?"})
    assert job["charts"]["metrics"]["loss"]["y"] == [0.5, None]
    assert view["errors"] == [{"task_id": "run", "map_index": -1, "message": "<b>Exit code 7</b>"}]
    assert view["recoveries"][0]["place"] == "aws/us-east-1"
    assert view["transfers"][0]["bytes_sent"] == 9


def test_a_real_job_is_watched_and_cancelled_and_its_cluster_torn_down(records, site, server, editor):
    records.run("dag", "run")
    watch = partial(get, editor, "api/run?dag=dag&run=run")
    with Driver(site, request={"owner": OWNER}) as driver:
        records.provision("dag", "run", driver.cluster.nodes)
        script = """echo '{"step": 1, "loss": 0.5}' >> "$SKY_METRICS"; sleep 60"""
        for name in ("first", "second"):
            driver.run(script, driver.attempt(owner=OWNER | {"task_id": name}), detach=True)
        view = watch(
            lambda view: [bool((job["charts"] or {}).get("metrics")) for job in view["jobs"]] == [1, 1]
        )
        (cluster,), job = view["clusters"], view["jobs"][0]
        assert job["charts"]["metrics"]["loss"] == {"x": [1], "y": [0.5]}
        assert job["can_cancel"] and cluster["nodes"][0]["busy"]

        address, order = f"api/clusters/{cluster['id']}/cancel", {"job_id": job["id"]}
        assert visitor(server, "viewer", "viewer").post(address, json=order).status_code == 403
        assert editor.post(address, json={"job_id": "unknown"}).status_code == 404
        assert editor.post(address, json=order).status_code == 202
        watch(lambda view: [job["state"] for job in view["jobs"]] == ["cancelled", "running"])

        # Without force it waits for the second job.
        assert [tear_down(editor, cluster["id"], force=False).status_code for _ in "12"] == [202, 409]
        assert driver.home().exists()
        assert tear_down(editor, cluster["id"]).status_code == 202
        view = watch(lambda view: all(action["ended"] for action in view["actions"]))
        assert [action["state"] for action in view["actions"]] == ["done", "done"]
        assert not driver.home().exists()
        assert clusters(editor) == {}


def test_the_plugin_loads_once_and_lightly(tmp_path):
    script = """
import sys
from airflow import plugins_manager
(plugin,) = [info for info in plugins_manager.get_plugin_info() if info["name"] == "Sky"]
assert not plugins_manager.get_import_errors()
assert plugin["external_views"][0]["href"] == "/airflow/sky/"
assert not {"sky_airflow.ui.app", "sky_airflow.lifecycle"} & set(sys.modules)
"""
    settings = {
        "AIRFLOW__CORE__PLUGINS_FOLDER": str(Path(__file__).parents[2] / "plugins"),
        "AIRFLOW__API__BASE_URL": "http://airflow.test/airflow/",
    }
    # In the checkout, Python would take its egg-info for a second installation.
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=os.environ | settings, check=True)
