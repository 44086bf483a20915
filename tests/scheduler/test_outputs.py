"""No model is lost, and no run executes another's code."""

import json
import re
import shlex
from datetime import UTC, datetime, timedelta

import sqlalchemy

from tests.rig.airflow import poll
from tests.rig.folders import contents, write

SHARDS = "mkdir model; echo -n $SKYPILOT_NODE_RANK > model/shard$SKYPILOT_NODE_RANK.pt"
BOTH = {"shard0.pt": b"0", "shard1.pt": b"1"}
TRAIN = 'mkdir -p model; cat version installed | tee model/w >> "$MARKS/ran"; echo >> "$MARKS/ran"'


def events(run):
    asked = {"source_run_id": run.run_id, "source_task_id": "save"}
    return run.airflow.api("GET", "/assets/events", params=asked)["asset_events"]


def follow_advice(run, notice):
    """Returns what was fetched."""
    fetch, down = (shlex.split(line) for line in re.findall(r"sky-airflow (.*)", notice)[-2:])
    assert run.site.command(*down, check=False).returncode == 1
    run.site.command(*fetch, str(run.marks / "fetched"))
    run.site.command(*down)
    assert run.cluster_folders() == set()
    return contents(run.marks / "fetched")


def with_code(site, version, script=TRAIN, dag_id="own_code", **conf):
    run = site.trigger(dag_id, script, **{**conf, "hold": ["provision", *conf.get("hold", [])]})
    write(run.marks / "code", {"version": version})
    run.release("go-provision")
    return run


def test_a_glob_is_saved_from_every_node(site):
    run = site.trigger("save_from_pair", SHARDS, source="model/*.pt", optional=False)
    run.assert_ends("success")
    assert (contents(run.marks / "saved"), len(events(run))) == (BOTH, 1)


def test_a_misspelt_source_is_red_and_the_advice_gets_the_model(site):
    run = site.trigger("save_from_pair", SHARDS, source="modle", optional=False)
    assert (run.wait(), events(run)) == ("failed", [])
    listed = json.loads(site.command("status", "--json", "--infra", "local").stdout)
    (notice,) = (row["notice"] for row in listed if row["run_id"] == run.run_id)
    assert notice in run.errors("teardown")
    assert follow_advice(run, notice) == {f"model/{name}": data for name, data in BOTH.items()}


def test_an_optional_output_may_be_absent_and_emits_nothing(site):
    run = site.trigger("save_from_pair", source="model", optional=True)
    run.assert_ends("success")
    assert events(run) == []


def test_a_source_that_the_job_names_is_kept_when_the_save_fails(site):
    run = site.trigger(
        "save_what_the_job_names", f"""{SHARDS}; echo '"model"' > $SKY_RESULT; touch $MARKS/saved"""
    )
    assert run.wait() == "failed"
    assert follow_advice(run, run.errors("teardown")) == {"model/shard0.pt": b"0"}


def test_a_timeout_is_no_branch_even_when_teardown_is_cleared(site):
    run = site.trigger("validate_before_save", SHARDS, hold=["validate"])
    run.wait_for("validate", "running")
    default = f"sqlite:///{site.airflow.home}/airflow.db?timeout=60"
    database = sqlalchemy.create_engine(site.airflow.env.get("AIRFLOW__DATABASE__SQL_ALCHEMY_CONN", default))
    runs = sqlalchemy.table(
        "dag_run", sqlalchemy.column("run_id"), sqlalchemy.column("start_date", sqlalchemy.DateTime)
    )
    with database.begin() as connection:
        long_ago = datetime.now(UTC) - timedelta(hours=2)
        connection.execute(runs.update().where(runs.c.run_id == run.run_id).values(start_date=long_ago))
    assert (run.wait(), run.states()["save"]) == ("failed", "skipped")

    run.clear("teardown")
    run.wait_for("teardown_result", "failed")
    assert follow_advice(run, run.errors("teardown")) == {"model/shard0.pt": b"0"}
    run.clear("teardown")
    poll(lambda: "stopped from outside" in run.errors("teardown_result"), "the run to stay red")


def test_runs_that_overlap_on_a_named_cluster_each_save_their_own_model(site):
    first = with_code(site, "A", name="overlap", hold=["job"])
    first.wait_for("setup", "success")
    second = with_code(site, "B", name="overlap")
    second.wait_for("setup", "success")
    first.release("go-job")
    for run, model in (first, b"AA"), (second, b"BB"):
        assert (run.wait(), contents(run.marks / "saved")) == ("success", {"w": model}), run.report()
    site.command("down", "overlap")


def test_a_retry_runs_the_same_code_and_clearing_runs_todays_with_its_setup(site):
    edit = 'echo -n 2 > "$MARKS/code/version"; [ $(wc -l < "$MARKS/ran") != 1 ]'
    run = with_code(site, "1", f"{TRAIN}; {edit}", name="edited")
    assert (run.wait(), run.marked("ran")) == ("success", ["11", "11"]), run.report()
    run.clear("job")
    poll(lambda: contents(run.marks / "saved") == {"w": b"22"}, "today's model")
    assert run.wait() == "success"
    site.command("down", "edited")


def test_a_job_that_starts_before_its_setup_runs_todays_code(site):
    for version in "12":
        run = with_code(site, version, 'cat version > "$MARKS/ran"', "job_beside_setup", hold=["setup"])
        run.wait_for("job", "success")
        run.release("go-setup")
        assert (run.wait(), run.marked("ran")) == ("success", [version])
    site.command("down", "beside")
