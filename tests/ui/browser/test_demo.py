"""The demo's ResNet, watched while it trains."""

import contextlib
from pathlib import Path

import psutil
from playwright.sync_api import expect

from tests.rig.airflow import poll
from tests.rig.processes import processes_with
from tests.rig.waiting import wait_until
from tests.ui.browser.parts import chart, cluster_row, picture, post
from tests.ui.browser.site import Run


class Trainer:
    """The demo's six epochs take seconds, so its process is paused between them."""

    def __init__(self, site):
        def find():
            for process in processes_with("HOME", site.airflow.local_root):
                with contextlib.suppress(psutil.NoSuchProcess):
                    if process.cmdline() == [".venv/bin/python", "train.py"]:
                        return process

        self.process = wait_until(find, 300, what="the demo to train")
        self.metrics = Path(self.process.environ()["SKY_METRICS"])
        self.process.suspend()

    def epochs(self):
        return self.metrics.read_text().count("\n") if self.metrics.exists() else 0

    def train_an_epoch(self):
        before = self.epochs()
        self.process.resume()
        wait_until(lambda: self.epochs() > before, 120, what="an epoch")
        self.process.suspend()


def test_the_demo_is_watched_from_its_task_and_torn_down_by_an_editor_alone(site, visit, tmp_path):
    run = Run(site.airflow, "resnet_demo", output=str(tmp_path))
    trainer = Trainer(site)
    trainer.train_an_epoch()

    viewer = visit("viewer", f"/dags/resnet_demo/runs/{run.run_id}/tasks/train/details")
    viewer.locator("a[href*='/sky/#/run']").click()
    expect(viewer.locator("header")).to_contain_text(run.run_id)
    expect(viewer.get_by_text("Now: train")).to_be_visible()

    figures = [chart(viewer, title) for title in ("loss", "CPU", "Memory")]
    trainer.train_an_epoch()
    expect(figures[0].locator(".u-value").first).to_have_text("160")  # The step after two epochs.
    before = list(map(picture, figures))
    trainer.train_an_epoch()
    expect(figures[0].locator(".u-value").first).to_have_text("240")
    poll(lambda: all(map(str.__ne__, before, map(picture, figures))), "every chart to move")

    cluster_id = run.xcom("provision")["request"]["id"]
    viewer.goto("/sky/")
    expect(cluster_row(viewer, run).get_by_role("button", name="Tear down")).to_be_disabled()
    assert post(viewer, f"clusters/{cluster_id}/teardown", {"force": True}).status == 403
    assert trainer.process.is_running()

    editor = visit("editor", "/sky/")
    cluster_row(editor, run).get_by_role("button", name="Tear down").click()
    editor.get_by_role("dialog").get_by_role("checkbox", name="Force").check()
    editor.get_by_role("dialog").get_by_role("button", name="Tear down").click()
    expect(cluster_row(editor, run)).to_have_count(0)
    assert not trainer.process.is_running()
    assert run.wait() == "failed"
    assert not list(site.airflow.local_root.glob(f"{cluster_id}*"))
