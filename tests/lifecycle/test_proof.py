"""No disk goes without proof that its outputs are saved, and what is kept can be fetched."""

import asyncio
import contextlib
import os
import time
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from sky_airflow.lifecycle.attempt import Runs
from sky_airflow.lifecycle.fetch import fetch
from sky_airflow.lifecycle.reaper import reap
from sky_airflow.lifecycle.teardown import Teardown, tear_down
from sky_airflow.runner import contents as node_contents
from sky_airflow.runner import outputs, saving
from sky_airflow.runner.node import NodeFolder
from sky_airflow.spec.address import Address
from sky_airflow.spec.errors import InputError, JobFailed, SkyError
from tests.rig.folders import contents, write

SAVE = {"sync": "save", "task": "save", "item": -1, "items": 1}
MAKE = "mkdir -p model; echo -n w > model/w"


def model(path="model", **changes):
    return [{"sync": "save", "task": "save", "path": path, **changes}]


def fetched(driver, folder, *paths):
    members = asyncio.run(driver.site.clouds["local"].refresh(driver.cluster.nodes))
    asyncio.run(fetch(driver.site, members, Address("worker", str(folder)), paths))
    return contents(folder)


def reap_all(driver):
    driver.site.settings = replace(driver.site.settings, reap_after=0)
    return asyncio.run(reap(driver.site, driver.request.hardware))[0]


def test_an_unsaved_model_is_kept_for_good_until_it_is_saved(local, tmp_path):
    local.run(MAKE, outputs=model())
    kept = local.tear_down()
    assert kept["kept"] == 1
    for fact in (f"{local.workdir()}/model", "never expires", f"sky-airflow fetch {local.request.id}"):
        assert fact in kept["failure"]
    assert reap_all(local) == []
    local.provision()
    local.sync("./model/", tmp_path / "out")
    assert local.tear_down().items() >= {"removed": 1, "kept": 0, "failure": None}.items()
    assert (local.home().parent.exists(), local.site.stored) == (False, {})


@pytest.mark.parametrize(
    ("change", "kept"),
    [
        ("true", 0),
        ("touch model/w; cp model/w draft; mv draft model/w", 0),
        ("rm -r model", 0),
        ("cp -p model/w old; echo -n x > model/w; touch -r old model/w", 1),
        ("touch -d 2001-01-01 old; mv old model", 1),
        ("mkdir model/locked; mv model/w model/locked/w", 1),
    ],
)
def test_contents_decide_and_not_dates(local, tmp_path, change, kept):
    local.run(MAKE, outputs=model())
    local.sync("model", tmp_path / "out", declared_as=SAVE)
    local.run(change)
    assert local.tear_down()["kept"] == kept


def test_a_save_before_the_job_does_not_count_for_it(local, tmp_path):
    local.run(MAKE)
    local.sync("model", tmp_path / "out", declared_as=SAVE)
    local.run("echo new > modle", outputs=model())
    assert local.tear_down()["kept"] == 1
    assert fetched(local, tmp_path / "fetched")["modle"] == b"new\n"


def test_proof_reads_no_unchanged_file_again(local, tmp_path, monkeypatch):
    local.run("mkdir model; for n in $(seq 50); do echo $n > model/$n; done", outputs=model())
    local.sync("model", tmp_path / "out", declared_as=SAVE)
    (local.workdir() / "model" / "7").touch()
    read, real = [], node_contents.file_digest
    monkeypatch.setenv("HOME", str(local.home()))
    monkeypatch.setattr(node_contents, "file_digest", lambda path: (read.append(path), real(path))[1])
    for _ in range(2):
        ((place,),) = (row["places"] for row in outputs.report(NodeFolder(local.request.id))["outputs"])
        assert (place["files"], place["unsaved"]) == (50, 0)
    assert list(map(os.path.basename, read)) == ["7"]
    assert len(saving.every_save(NodeFolder(local.request.id))) == 1


@pytest.mark.parametrize(
    ("source", "options"),
    [("modle", {}), ("model/*.pt", {}), ("model", {"include": ["*.pt"]}), ("empty", {})],
)
def test_a_save_that_finds_nothing_proves_nothing_and_fetch_finds_the_model(local, tmp_path, source, options):
    local.run("echo -n old > input")
    time.sleep(0.05)
    patterns = {"include": options["include"], "exclude": []} if options else None
    local.run(f"{MAKE}; mkdir empty ~/other; echo -n x > ~/other/x", outputs=model(source, patterns=patterns))
    with pytest.raises(InputError, match="missing_ok"):
        local.sync(source, tmp_path / "out", declared_as=SAVE, **options)
    assert f"has saved nothing new from {source}" in local.tear_down()["failure"]
    assert fetched(local, tmp_path / "fetched") == {"model/w": b"w", "home/other/x": b"x"}
    assert reap_all(local) == []
    assert local.tear_down()["removed"] == 1


def test_fetching_again_copies_again_and_overwrites_nothing(local, tmp_path):
    local.run(MAKE, outputs=model())
    assert local.tear_down()["kept"] == 1
    assert fetched(local, tmp_path / "rescue") == {"model/w": b"w"}
    (tmp_path / "rescue/model/w").write_text("another cluster's")
    both = fetched(local, tmp_path / "rescue")
    assert both.pop("model/w") == b"another cluster's"
    assert [(name.partition("/")[2], data) for name, data in both.items()] == [("model/w", b"w")]


def test_fetching_leaves_a_running_jobs_outputs_to_it(local, tmp_path):
    local.run(MAKE, outputs=model())
    local.run("touch half; sleep 600", detach=True, outputs=model("half", sync="later"))
    assert fetched(local, tmp_path / "fetched") == {"model/w": b"w"}


@pytest.mark.parametrize(
    ("script", "missing_ok", "saved"),
    [
        (None, False, None),
        ("echo -n new > modle", False, None),
        ("echo -n new > modle; echo line > model/train.log", False, None),
        ("true", True, {"w": b"w"}),
        (MAKE, False, {"w": b"w"}),
        ("echo -n x > model/x", False, {"w": b"w", "x": b"x"}),
    ],
)
def test_an_earlier_runs_model_does_not_pass_for_todays(local, tmp_path, script, missing_ok, saved):
    def play(run, script, **options):
        owner, key = {"dag_id": "d", "run_id": run, "task_id": "train"}, f"d/{run}/save"
        if script:
            local.run(script, local.attempt(owner=owner), outputs=model(sync=key, optional=missing_ok))
        local.sync(
            "model", tmp_path / run, local.attempt(owner=owner), declared_as={**SAVE, "sync": key}, **options
        )
        return contents(tmp_path / run)

    play("1", MAKE)
    time.sleep(0.05)
    if saved:
        assert play("2", script, missing_ok=missing_ok) == saved
    else:
        with pytest.raises(InputError, match=r"'train' wrote in an earlier run.*Check that train >> save"):
            play("2", script)
        assert not (tmp_path / "2").exists()
    assert local.tear_down()["kept"] == bool(script and not saved)


@pytest.mark.parametrize("old", ["models/.gitkeep", "models/w"])
@pytest.mark.parametrize("way_out", ["correct", "fetch"])
def test_what_came_with_the_code_does_not_pass_for_the_model(trio, tmp_path, old, way_out):
    trio.set_up("sleep 0.1", workdir=write(tmp_path / "code", {old: "old"}))
    trio.run(f"[ $SKYPILOT_NODE_RANK != 1 ] || {{ {MAKE}; }}", outputs=model("models"))
    out = write(tmp_path / "out", {"w": "last week"})
    with pytest.raises(InputError, match=r"before the job.*such as \S*/model/w\. If the source is wrong"):
        trio.sync("models", out, declared_as=SAVE, delete=True)
    assert (contents(out), trio.tear_down()["kept"]) == ({"w": b"last week"}, 3)
    if way_out == "fetch":
        assert fetched(trio, tmp_path / "fetched")["model/w"] == b"w"
    else:
        trio.provision()
        trio.sync("model", out, declared_as=SAVE)
        assert contents(out) == {"w": b"w"}
    assert trio.tear_down()["removed"] == 3


@pytest.mark.parametrize(
    ("code", "script", "cause", "rescued"),
    [
        ("out/.gitkeep", f"{MAKE}; echo line > out/train.log", "only logs.*model/w", "model/w"),
        ("train.py", f"{MAKE}; mkdir out; echo line > out/log.txt", "only logs.*model/w", "model/w"),
        ("out/.gitkeep", f"{MAKE}; mv model .hidden", "only .gitkeep", ".hidden/w"),
    ],
)
def test_a_log_or_a_placeholder_does_not_pass_for_the_model(local, tmp_path, code, script, cause, rescued):
    local.set_up("sleep 0.1", workdir=write(tmp_path / "code", {code: ""}))
    local.run(script, outputs=model("out"))
    with pytest.raises(InputError, match=cause):
        local.sync("out", tmp_path / "out", declared_as=SAVE)
    assert local.tear_down()["kept"] == 1
    assert fetched(local, tmp_path / "fetched")[rescued] == b"w"


@pytest.mark.parametrize(
    ("folder", "rest", "others"),
    [
        ("logs", "touch data", []),
        ("out", "true", []),
        ("out", f"touch data; {MAKE}", ["model"]),
        ("out", "touch data; false", []),
    ],
    ids=["named for logs", "nothing else written", "beside the model", "of a failed job"],
)
def test_a_folder_of_logs_can_be_saved(local, tmp_path, folder, rest, others):
    outputs = model(folder) + [each for path in others for each in model(path, sync="other", task="other")]
    with contextlib.suppress(JobFailed):
        local.run(f"mkdir {folder}; echo -n line > {folder}/train.log; {rest}", outputs=outputs)
    local.sync(folder, tmp_path / "out", declared_as=SAVE)
    assert contents(tmp_path / "out") == {"train.log": b"line"}


@pytest.mark.parametrize(
    ("script", "source", "missing_ok"),
    [
        (f"{MAKE}; mkdir __pycache__; touch __pycache__/a.pyc .history train.log", "configs", False),
        (f"{MAKE}; touch metrics.json", "configs/a", False),
        ("touch stray", "configs", True),
    ],
)
def test_a_file_of_the_code_can_be_saved_beside_the_model(local, tmp_path, script, source, missing_ok):
    local.set_up("sleep 0.1", workdir=write(tmp_path / "code", {"configs/a": "c"}))
    local.run(script, outputs=[*model(source), *model(sync="other", task="other")])
    local.sync(source, f"file://{tmp_path}/out/", declared_as=SAVE, missing_ok=missing_ok)
    assert contents(tmp_path / "out") == {"a": b"c"}


def test_the_notice_of_a_named_cluster_says_whose_model_it_holds(local):
    for run in "12":
        owner = {"dag_id": "d", "run_id": run, "task_id": "train"}
        local.run(MAKE, local.attempt(owner=owner), outputs=model("modle", sync=run))
    notice = local.tear_down()["notice"]
    assert all(f"Run d/{run}: Whatever 'train' made" in notice for run in "12")


def test_a_misspelt_source_is_shown_what_is_there_and_correcting_it_is_enough(local, tmp_path):
    local.run(MAKE, outputs=model("modle"))
    with pytest.raises(InputError, match=r"sky_workdir: model\. If the source is wrong, correct it"):
        local.sync("modle", tmp_path / "out", declared_as=SAVE)
    local.sync("model", tmp_path / "out", declared_as=SAVE)
    assert local.tear_down()["removed"] == 1


def test_a_model_out_of_sight_is_fetched_by_its_path(local, tmp_path):
    local.run("mkdir ~/.hidden; echo -n w > ~/.hidden/w", outputs=model())
    with pytest.raises(SkyError, match="Name any other with --path"):
        fetched(local, tmp_path / "fetched")
    with pytest.raises(InputError, match=r"no file at ~/\.hiden"):
        fetched(local, tmp_path / "fetched", "~/.hiden")
    assert fetched(local, tmp_path / "fetched", "~/.hidden") == {"home/.hidden/w": b"w"}
    assert local.tear_down()["removed"] == 1


@pytest.mark.parametrize(("script", "kept"), [("mkdir model", 0), (MAKE, 1)])
def test_an_optional_output_needs_proof_only_if_it_is_there(local, script, kept):
    local.run(script, outputs=model(optional=True))
    assert local.tear_down()["kept"] == kept


@pytest.mark.parametrize("exit_code", [0, 1])
@pytest.mark.parametrize("beginning", [None, "out"])
def test_a_source_that_the_job_cannot_know_keeps_whatever_it_wrote(local, tmp_path, beginning, exit_code):
    with contextlib.suppress(JobFailed):
        local.run(f"{MAKE}; exit {exit_code}", outputs=model(beginning, exact=False, optional=True))
    summary = local.tear_down()
    assert (summary["kept"], bool(summary["failure"])) == (1, not exit_code)
    assert fetched(local, tmp_path / "fetched") == {"model/w": b"w"}
    assert local.tear_down()["removed"] == 1


def test_once_such_a_save_has_run_only_its_source_counts(local, tmp_path):
    local.run("mkdir -p out/{best,worst}; touch out/{best,worst}/w", outputs=model("out", exact=False))
    local.sync("out/best", tmp_path / "out", declared_as=SAVE)
    assert local.tear_down()["removed"] == 1


def test_every_instance_of_a_mapped_save_must_have_run(local, tmp_path):
    local.run("touch 0 1", outputs=model(None, exact=False))
    for item in (0, 1):
        assert local.tear_down()["kept"] == 1
        local.sync(str(item), tmp_path / str(item), declared_as={**SAVE, "item": item, "items": 2})
    assert local.tear_down()["removed"] == 1


def test_every_node_counts_unless_the_others_are_given_up(trio, tmp_path):
    script = "mkdir model; echo -n $SKYPILOT_NODE_RANK | tee model/log > model/shard$SKYPILOT_NODE_RANK"
    trio.run(script, outputs=model())
    trio.sync("model", tmp_path / "head", all_nodes=False, declared_as=SAVE)
    notice = trio.tear_down()["failure"]
    assert ["on node 0" in notice, "on node 1" in notice, "on node 2" in notice] == [False, True, True]
    tree = {"log": b"0", "rank-1/log": b"1", "rank-2/log": b"2"} | {f"shard{n}": b"%d" % n for n in range(3)}
    assert fetched(trio, tmp_path / "fetched") == {f"model/{name}": data for name, data in tree.items()}
    assert trio.tear_down()["removed"] == 3

    trio.provision()
    trio.run(script, outputs=model(all_nodes=False))
    trio.sync("model", tmp_path / "head", all_nodes=False, declared_as=SAVE)
    assert trio.tear_down()["removed"] == 3


@pytest.mark.parametrize(
    ("script", "more"), [("true", {}), ("echo -n mine > rank-1/log", {"rank-0/rank-1/log": b"mine"})]
)
def test_a_job_may_start_from_an_earlier_save_of_several_ranks(trio, tmp_path, script, more):
    trio.sync(write(tmp_path / "current", {"log": "old", "rank-1/log": "old"}), "model")
    time.sleep(0.05)
    trio.run(f"cd model; echo -n $((SKYPILOT_NODE_RANK == 1)) > log; {script}", outputs=model())
    trio.sync("model", tmp_path / "current")
    assert contents(tmp_path / "current") == {"log": b"0", "rank-1/log": b"1", **more}
    assert trio.tear_down()["removed"] == 3


def test_a_link_whose_target_the_glob_leaves_out_is_saved_as_its_content(local, tmp_path):
    local.run("mkdir m; echo -n w > m/e3.bin; ln -s e3.bin m/best.pt", outputs=model("m/*.pt"))
    local.sync("m/*.pt", tmp_path / "out")
    assert local.tear_down()["removed"] == 1
    assert contents(tmp_path / "out") == {"best.pt": b"w"}


def test_a_failed_jobs_files_are_kept_until_the_date_that_the_notice_gives(local):
    with pytest.raises(JobFailed):
        local.run(f"{MAKE}; false", outputs=model())
    summary = local.tear_down()
    assert summary.items() >= {"removed": 0, "kept": 1, "failure": None}.items()
    assert f"expires on {datetime.now(UTC) + timedelta(days=3):%Y-%m-%d}" in summary["notice"]
    assert asyncio.run(reap(local.site, local.request.hardware)) == ([], [])
    assert len(reap_all(local)) == 1
    assert (local.workdir().exists(), local.site.stored) == (False, {})


def test_the_reaper_leaves_a_kept_cluster_that_a_job_has_used_since(local):
    with pytest.raises(JobFailed):
        local.run("touch model; false", outputs=model())
    assert local.tear_down()["kept"] == 1
    local.run("sleep 600", detach=True)
    assert reap_all(local) == []


@pytest.mark.parametrize("all_nodes", [True, False])
def test_a_job_that_failed_on_any_rank_and_left_nothing_keeps_nothing(trio, all_nodes):
    script = "mkdir model; touch elsewhere; [ $SKYPILOT_NODE_RANK != 2 ] || { sleep 0.5; false; }"
    with pytest.raises(JobFailed):
        trio.run(script, outputs=model(all_nodes=all_nodes))
    assert trio.tear_down()["removed"] == 3


def test_a_save_that_the_dag_declined_is_released_for_whoever_asks_next(local, tmp_path):
    class Branched(Runs):
        def declined(self, owner, task, item):
            return task == "save"

    local.run(f"{MAKE}; touch other", outputs=[*model(), {"sync": "other", "task": "other", "path": "other"}])
    wish = Teardown(local.request.id, local.request.hardware)
    assert "/model" not in asyncio.run(tear_down(local.attempt(runs=Branched()), wish))["failure"]
    assert fetched(local, tmp_path / "fetched") == {"other": b""}
    assert local.tear_down()["removed"] == 1
