"""Arming a periodic upload, and running jobs under it."""

RUN = {"dag_id": "d", "run_id": "1", "task_id": "t"}
NEXT_RUN = {**RUN, "run_id": "2"}
AWAIT = 'await() { until [ -e "$1" ]; do sleep 0.05; done; }\n'


def arm(driver, destination, run=RUN, source="ckpt", interval_s=1, **options):
    """Returns what a recovery passes to carry the series on."""
    attempt = driver.attempt(f"save{run['run_id']}", owner=run)
    record = driver.sync(source, destination, attempt, interval_s=interval_s, **options)["record"]["sync"]
    return {key: record[key] for key in ("ours_after", "upload_id")}


def job(driver, script, run=RUN, work=None, **options):
    return driver.run(AWAIT + script, driver.attempt(work, owner=run), **options)
