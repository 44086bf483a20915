"""Teardown runs whatever happened, and the run's colour is true."""

from tests.rig.airflow import poll
from tests.scheduler.run import WAIT

MAKE_MODEL = "mkdir model; echo precious > model/weights"


def assert_model_is_kept(run):
    [folder] = run.cluster_folders()
    assert [file.read_text() for file in folder.glob("*/sky_workdir/model/weights")] == ["precious\n"]


def test_all_well_is_green_and_starts_what_follows(site):
    run = site.trigger("downstream")
    run.assert_ends("success")
    assert set(run.states().values()) == {"success"}


def test_a_failed_provision_is_red(site):
    run = site.trigger("deferred_local", fail=["provision"])
    run.assert_ends("failed")
    assert run.states()["teardown"] == "success"
    assert run.starts() == 0


def test_a_failed_job_is_red_and_starts_nothing_that_follows(site):
    run = site.trigger("downstream", "exit 3")
    run.assert_ends("failed")
    states = run.states()
    assert (states["job"], states["teardown"]) == ("failed", "success")
    assert {states["after_job"], states["after_teardown"]} <= {"upstream_failed", "skipped"}


def test_a_failed_teardown_is_red_until_it_is_cleared(site):
    run = site.trigger("deferred_local", fail=["teardown"])
    assert run.wait() == "failed"
    assert run.states()["job"] == "success", run.report()
    assert len(run.cluster_folders()) == 1

    run.release("fixed")
    run.clear("teardown")
    run.assert_ends("success")
    assert run.starts() == 1


def test_a_run_marked_failed_during_provision_is_red(site):
    run = site.trigger("deferred_ssh", hold=["provision"])
    run.wait_for_mark("clusters")
    assert len(run.cluster_folders()) == 1
    run.mark_failed()
    run.assert_ends("failed")
    assert run.states()["teardown"] == "success"
    assert run.starts() == 0


def test_a_run_marked_failed_during_the_job_is_red(site):
    run = site.trigger("deferred_local", WAIT)
    run.wait_for("job", "deferred")
    assert run.job_processes()
    run.mark_failed()
    run.assert_ends("failed")
    assert run.states()["teardown"] == "success"


def test_a_run_marked_failed_between_two_tasks_is_red(site):
    run = site.trigger("never_queued_local")
    run.wait_for("job", "scheduled")
    run.mark_failed()
    run.assert_ends("failed")
    # No phase failed, so the states alone look like a branch's work.
    states = run.states()
    assert (states["provision"], states["job"], states["teardown"]) == ("success", "skipped", "success")


def test_a_job_that_a_branch_skips_is_green(site):
    run = site.trigger("branch_before_job", branch="other")
    run.assert_ends("success")
    assert run.states()["job"] == "skipped"


def test_a_download_that_a_branch_skips_is_green(site):
    run = site.trigger("branch_before_download", MAKE_MODEL, branch="other")
    run.assert_ends("success")
    states = run.states()
    assert (states["job"], states["download"]) == ("success", "skipped")


def test_a_download_that_a_short_circuit_skips_is_green(site):
    run = site.trigger("short_circuit_before_download", MAKE_MODEL)
    run.assert_ends("success")
    assert run.states()["download"] == "skipped"


def test_a_branch_does_not_explain_the_skip_of_a_download_that_joins_it(site):
    run = site.trigger("join_before_download", MAKE_MODEL, branch="job")
    run.wait_for("download", "scheduled")
    run.mark_failed()
    run.wait_for("teardown_result", "failed")
    assert_model_is_kept(run)


def test_an_interval_after_the_job_is_refused_and_loses_nothing(site):
    run = site.trigger("interval_after_the_job", MAKE_MODEL)
    assert run.wait() == "failed"
    assert "Write late >> job" in run.errors("late")
    assert_model_is_kept(run)


def test_a_detached_job_that_succeeds_is_green(site):
    run = site.trigger("detached_local", WAIT)
    run.wait_for("teardown", "deferred")
    run.release()
    run.assert_ends("success")


def test_a_detached_job_whose_node_vanished_is_red_on_any_try_of_teardown(site):
    run = site.trigger("detached_local", "sleep 600", fail=["teardown"])
    assert run.wait() == "failed"
    site.command("down", "--force", run.marked("clusters")[0], "--infra", "local")
    run.release("fixed")
    run.clear("teardown")
    poll(lambda: "may not have finished" in run.errors("teardown"), "teardown to miss the job")
    run.assert_ends("failed")


def test_a_model_is_kept_until_its_download_succeeds(site):
    # A file lies where the download needs a folder.
    run = site.trigger("download", f'{MAKE_MODEL}; touch "$MARKS/saved"')
    assert run.wait() == "failed"
    states = run.states()
    assert (states["job"], states["download"], states["teardown"]) == ("success", "failed", "failed")
    assert_model_is_kept(run)
    assert "download" in run.errors("teardown")

    (run.marks / "saved").unlink()
    run.clear("download")
    run.assert_ends("success")
    assert run.marked("saved/model/weights") == ["precious"]
    assert run.starts() == 1
