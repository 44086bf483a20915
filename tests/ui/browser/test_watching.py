"""Finding the page, and following a run on it."""

import json
import re
import shlex

import httpx
import pytest
from playwright.sync_api import expect

from tests.rig.cloud import isolation
from tests.ui.browser.parts import chart, cluster_row

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"


@pytest.fixture(scope="module")
def training(site):
    run = site.trigger("classifier")
    run.wait_for("train", "deferred")
    yield run
    run.release()


def wait_for_more_points(figure):
    plot = figure.get_by_role("img")
    expect(plot).not_to_have_attribute("aria-label", plot.get_attribute("aria-label"))


def test_the_plugin_loads_once_with_the_plugins_folder_in_use(site):
    plugins = site.airflow.api("GET", "/plugins")["plugins"]
    assert [plugin["name"] for plugin in plugins].count("Sky") == 1
    assert site.airflow.api("GET", "/plugins/importErrors")["import_errors"] == []


@pytest.mark.parametrize(
    "line", ["GET ", "GET app.js", "GET api/clusters", "GET api/run", "POST api/clusters/any/teardown"]
)
def test_anonymous_requests_get_401(site, line):
    method, path = line.split(" ")
    url = f"{site.airflow.url}/sky/{path}"
    assert httpx.request(method, url, headers={"X-Sky-Request": "1"}, trust_env=False).status_code == 401


def test_the_navigation_leads_to_a_run_and_on_to_its_log(visit, training):
    page = visit("viewer", "/")
    page.get_by_role("link", name="Sky").click()
    sky = page.frame_locator("iframe[title=Sky]")
    sky.get_by_role("region", name="Clusters").get_by_role("link", name=training.run_id).click()
    expect(chart(sky, "loss")).to_be_visible()

    page.get_by_role("button", name="User").click()
    page.get_by_role("menuitem", name="Appearance").click()
    page.get_by_role("menuitemradio", name="Dark").click()
    expect(sky.locator("html")).to_have_css("color-scheme", "dark")

    sky.get_by_role("region", name="Phases").get_by_role("link", name="setup").click()
    expect(page).to_have_url(re.compile(f"/dags/classifier/runs/{training.run_id}/tasks/setup$"))
    expect(page.locator("iframe")).to_have_count(0)


def test_hover_zoom_and_focus_outlast_an_update(visit, training):
    page = visit("editor", training.page)
    loss, cancel = chart(page, "loss"), page.get_by_role("button", name="Cancel train")
    expect(chart(page, "CPU")).to_be_visible()
    area, step = loss.locator(".u-over"), loss.locator(".u-value").first
    area.hover(position={"x": 50, "y": 50})
    page.mouse.down()
    area.hover(position={"x": 300, "y": 50})
    page.mouse.up()
    cancel.focus()
    area.hover(position={"x": 200, "y": 50})
    wait_for_more_points(loss)
    hovered = step.inner_text()

    for _ in range(3):  # Without the zoom, the step under the pointer would rise with each.
        wait_for_more_points(loss)
    assert step.inner_text() == hovered
    expect(cancel).to_be_focused()


def test_the_page_keeps_its_figures_while_the_server_is_away(visit, training):
    page = visit("viewer", training.page, failing=True)
    expect(chart(page, "loss")).to_be_visible()
    page.route("**/sky/api/**", lambda route: route.abort())
    stale = page.get_by_text("This is how things stood")
    expect(stale).to_be_visible()
    expect(chart(page, "loss")).to_be_visible()
    page.unroute("**/sky/api/**")
    expect(stale).to_be_hidden()


def test_an_unknown_run_and_an_ended_session_are_explained(visit):
    page = visit("viewer", "/sky/#/run?dag=classifier&run=nothing", failing=True)
    expect(page.get_by_role("alert")).to_contain_text("There is no such run")
    page.context.clear_cookies()
    expect(page.get_by_role("link", name="Log in")).to_be_visible()


def test_a_finished_run_still_shows_its_charts(site, visit):
    run = site.trigger("classifier")
    page = visit("viewer", run.page)
    wait_for_more_points(chart(page, "CPU"))
    run.release()
    assert run.wait() == "success"

    page.reload()
    expect(page.get_by_role("region", name="Nodes")).to_contain_text("gone")
    expect(chart(page, "CPU")).to_be_visible()
    steps = run.xcom("train")["result"]["steps"]
    expect(chart(page, "loss").locator(".u-value").first).to_have_text(str(steps))
    expect(page.get_by_role("region", name="Transfers")).to_contain_text(f"file://{run.conf['marks']}/saved")


@pytest.mark.skipif(bool(isolation.obstacle), reason="The test cloud cannot boot machines")
def test_a_cloud_cluster_shows_its_price_and_each_nodes_gpu(site, visit):
    run = site.trigger("two_gpus")
    page = visit("viewer", run.page)
    expect(chart(page, "GPU")).to_contain_text("node 1")
    hourly = sum(node["usd_per_hour"] for node in run.xcom("provision")["nodes"])
    page.goto("/sky/")
    for fact in "gcp/us-central1", "L4:1", f"${hourly:.2f}":
        expect(cluster_row(page, run)).to_contain_text(fact)
    run.mark_failed()
    expect(cluster_row(page, run)).to_have_count(0)


def test_a_failure_comes_first_and_markup_stays_text(site, visit):
    metric = shlex.quote(json.dumps({MARKUP: 1}))
    run = site.trigger("script", f'echo {metric} >> "$SKY_METRICS"; echo {shlex.quote(MARKUP)}; exit 3')
    assert run.wait() == "failed"
    page = visit("viewer", run.page)
    expect(page.get_by_role("heading", level=2).first).to_have_text("job failed")
    expect(page.get_by_role("alert")).to_contain_text(MARKUP)
    expect(chart(page, MARKUP)).to_contain_text(MARKUP)
    expect(page.locator("img, b")).to_have_count(0)
