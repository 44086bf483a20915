"""Cancelling and tearing down, as someone who may and someone who may not."""

import psutil
from playwright.sync_api import expect

from tests.rig.airflow import poll
from tests.ui.browser.parts import cluster_row, post


def start_sleeper(site, dag_id, tmp_path):
    file = tmp_path / "pid"
    run = site.trigger(dag_id, f"echo $$ > {file}; exec sleep 600")
    return run, psutil.Process(int(poll(lambda: file.exists() and file.read_text(), "the job to start")))


def test_an_editor_cancels_a_job_and_a_viewer_cannot(site, visit, tmp_path):
    run, process = start_sleeper(site, "script", tmp_path)
    viewer = visit("viewer", run.page)
    expect(viewer.get_by_role("button", name="Cancel job")).to_be_disabled()
    view = viewer.request.get("/sky/api/run", params={"dag": run.dag_id, "run": run.run_id}).json()
    (job,) = view["jobs"]
    assert post(viewer, f"clusters/{job['cluster_id']}/cancel", {"job_id": job["id"]}).status == 403

    editor = visit("editor", run.page)
    cancel = editor.get_by_role("region", name="Jobs").get_by_role("button", name="Cancel job")
    cancel.click()
    editor.keyboard.press("Enter")  # The focus starts on the harmless choice.
    expect(editor.get_by_role("dialog")).to_be_hidden()
    expect(cancel).to_be_focused()
    assert process.is_running()

    cancel.click()
    editor.get_by_role("dialog").get_by_role("button", name="Cancel job").click()
    expect(editor.get_by_text("The job was cancelled.", exact=False).first).to_be_visible()
    assert run.wait() == "failed"
    assert not process.is_running()


def test_an_editor_tears_down_a_cluster_and_a_viewer_cannot(site, visit, tmp_path):
    run, process = start_sleeper(site, "no_teardown", tmp_path)
    assert run.wait() == "success"
    cluster_id = run.xcom("provision")["request"]["id"]
    (folder,) = site.airflow.local_root.glob(f"{cluster_id}*")

    viewer = visit("viewer", "/sky/")
    expect(cluster_row(viewer, run)).to_contain_text("orphaned")
    expect(cluster_row(viewer, run).get_by_role("button", name="Tear down")).to_be_disabled()
    assert post(viewer, f"clusters/{cluster_id}/teardown", {"force": True}).status == 403

    editor = visit("editor", "/sky/")
    dialog = editor.get_by_role("dialog")
    cluster_row(editor, run).get_by_role("button", name="Tear down").click()
    dialog.get_by_role("button", name="Tear down").click()
    waiting = cluster_row(editor, run).get_by_role("button", name="Tearing down")
    waiting.click()
    assert process.is_running()
    assert folder.exists()

    dialog.get_by_role("checkbox", name="Force").check()
    dialog.get_by_role("button", name="Tear down").click()
    expect(editor.get_by_text("The cluster was removed.").last).to_be_visible()
    expect(cluster_row(editor, run)).to_have_count(0)
    assert not process.is_running()
    assert not folder.exists()
