"""A task that Airflow stops leaves no process behind."""

import pytest

from tests.rig.waiting import wait_until

# Every process inherits the lock, so it is free only when all of them have ended.
STUBBORN = """
exec 9> "$MARKS/lock"
flock -n 9 || echo yes > "$MARKS/overlap"
[ -e "$MARKS/second" ] && exit 0
trap '' TERM
bash -c 'sleep 600 & wait' &
(setsid sleep 600 &)
echo yes > "$MARKS/ready"
sleep 600
"""


def start_stubborn_job(site, dag_id, **conf):
    run = site.trigger(dag_id, STUBBORN, **conf)
    run.wait_for_mark("ready")
    wait_until(lambda: sum(process.name() == "sleep" for process in run.job_processes()) == 3, interval=0.5)
    return run


def wait_until_watched(run):
    if run.dag_id.startswith("deferred"):
        run.wait_for_trigger("job")


def assert_ends_before_teardown(run):
    """Teardown is held back, since it would clean up too and so hide a job that was left running."""
    run.wait_for("job", "failed")
    try:
        wait_until(lambda: not run.job_processes(), 45, interval=1, what="the job's processes to end")
    finally:
        run.release("go-teardown")
    run.assert_ends("failed")
    assert run.starts() == 1


@pytest.mark.parametrize(
    ("dag_id", "task_id"), [("deferred_ssh", "job"), ("blocking_local", "job"), ("deferred_local", None)]
)
def test_clearing_ends_the_old_job_before_the_new_one_starts(site, dag_id, task_id):
    run = start_stubborn_job(site, dag_id)
    wait_until_watched(run)
    run.release("second")
    run.clear(task_id)
    run.assert_ends("success")
    assert run.starts() == 2
    assert not run.marked("overlap")


@pytest.mark.parametrize("dag_id", ["deferred_local", "blocking_ssh"])
def test_marking_the_task_failed_ends_the_job(site, dag_id):
    run = start_stubborn_job(site, dag_id, hold=["teardown"])
    wait_until_watched(run)
    run.mark_task_failed("job")
    assert_ends_before_teardown(run)


@pytest.mark.parametrize("dag_id", ["deferred_timeout_ssh", "blocking_timeout_local"])
def test_the_execution_timeout_ends_the_job(site, dag_id):
    run = start_stubborn_job(site, dag_id, hold=["teardown"])
    assert_ends_before_teardown(run)
    assert "timeout" in run.errors("job").lower()


def test_an_error_of_ours_on_the_last_try_ends_the_job(site):
    run = site.trigger("broken_watcher", "echo hello; sleep 600", hold=["teardown"])
    run.wait_for("job", "failed")
    assert (run.starts(), run.job_processes()) == (1, [])
    run.release("go-teardown")
    run.assert_ends("failed")
