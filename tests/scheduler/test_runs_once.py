"""A crash of Airflow never starts a job again. Only a retry of a failed script does."""

import re
import time

import psutil
import pytest

from tests.rig.airflow import kill_triggerer, poll
from tests.scheduler.run import WAIT

# Prints before the crash, while nobody listens, and after Airflow is back.
COUNTING = f"""
count() {{ for n in $(seq "$1" "$2"); do echo "step $n."; done; }}
count 1 20
until [ -e "$MARKS/crashed" ]; do sleep 0.2; done
count 21 40
echo done > "$MARKS/unheard"
{WAIT}
count 41 60
"""


def steps(run):
    return [int(step) for step in re.findall(r"step (\d+)\.", run.log("job"))]


def print_unheard(run):
    run.release("crashed")
    run.wait_for_mark("unheard")


def finish_and_check(run, exit_code):
    poll(lambda: 40 in steps(run), "Airflow to reattach")
    run.release()
    run.assert_ends("failed" if exit_code else "success")
    assert run.starts() == 1
    assert set(steps(run)) == set(range(1, 61))
    if exit_code:
        assert re.search(rf"code {exit_code}\b", run.errors("job"))
    else:
        assert run.xcom("job")["exit_code"] == 0


@pytest.mark.parametrize(
    ("dag_id", "supervisor", "exit_code"),
    [
        pytest.param("blocking_retries_local", True, 0, id="retries"),
        pytest.param("blocking_ssh", True, 42, id="no-retries"),
        pytest.param("blocking_local", False, 0, id="no-retries-task-process-only"),
    ],
)
def test_a_job_outlives_its_worker(site, dag_id, supervisor, exit_code):
    run = site.trigger(dag_id, f"{COUNTING}exit {exit_code}")
    poll(lambda: 20 in steps(run), "the job's first lines")
    run.kill_worker("job", supervisor=supervisor)
    print_unheard(run)
    finish_and_check(run, exit_code)
    assert run.tasks()["job"]["try_number"] == 2


@pytest.mark.group("triggerer")
def test_jobs_outlive_the_triggerer(site):
    exit_codes = {"deferred_local": 42, "deferred_ssh": 0}
    runs = [site.trigger(dag_id, f"{COUNTING}exit {code}") for dag_id, code in exit_codes.items()]
    for run in runs:
        run.wait_for_trigger("job")

    kill_triggerer(site.airflow)
    try:
        for run in runs:
            print_unheard(run)
    finally:
        site.airflow.start("triggerer")

    for run in runs:
        finish_and_check(run, exit_codes[run.dag_id])
        assert run.tasks()["job"]["try_number"] == 1


@pytest.mark.group("busy triggerer")
def test_a_busy_triggerer_loses_none_of_a_jobs_last_lines(site):
    runs = [site.trigger("deferred_local", f"{WAIT}\nseq -f 'step %g.' 20") for _ in range(3)]
    for run in runs:
        run.wait_for_trigger("job")
    log_writer = psutil.Process(site.airflow.processes["triggerer"].pid)
    for run in runs:
        log_writer.suspend()
        try:
            run.release()
            time.sleep(1.5)
        finally:
            log_writer.resume()
        time.sleep(0.1)
    for run in runs:
        run.assert_ends("success")
    assert [steps(run) for run in runs] == [list(range(1, 21))] * len(runs)


@pytest.mark.parametrize("dag_id", ["deferred_ssh", "blocking_ssh"])
def test_a_minute_of_silence_is_no_fault(site, dag_id):
    run = site.trigger(dag_id, "sleep 61; echo awake")
    run.assert_ends("success")
    assert (run.starts(), run.tasks()["job"]["try_number"]) == (1, 1)
    assert "awake" in run.log("job") and "Trying again" not in run.log("job")


def test_a_retry_of_a_failed_script_is_a_new_attempt(site):
    run = site.trigger("deferred_retries_local", '[ "$(wc -l < "$MARKS/starts")" -eq 2 ]')
    run.assert_ends("success")
    assert run.starts() == 2
    assert run.tasks()["job"]["try_number"] == 2


@pytest.mark.parametrize("dag_id", ["deferred_ssh", "blocking_local"])
def test_a_failed_script_without_retries_runs_once_and_says_why(site, dag_id):
    run = site.trigger(dag_id, 'echo "loss is $((6 * 9))" >&2; exit 42')
    run.assert_ends("failed")
    assert run.starts() == 1
    assert run.tasks()["job"]["try_number"] == 1
    for fact in "rank 0", "code 42", "loss is 54":
        assert fact in run.errors("job").lower()
