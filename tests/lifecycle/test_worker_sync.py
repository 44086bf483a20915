"""Data between the worker and the nodes, and what teardown does about data that was not saved."""

import asyncio
import os
import random
from dataclasses import replace

import pytest

from sky_airflow.lifecycle.reaper import reap
from sky_airflow.runner import manifest, receive
from sky_airflow.runner.wire import Refusal
from sky_airflow.spec.errors import InputError, SourceChanged
from sky_airflow.transport import copy

MODEL = [{"sync": "save", "task": "save", "path": "model", "all_nodes": False}]


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_round_trip_is_exact(remote, tmp_path):
    source, noise = tmp_path / "source", random.Random(1)
    (source / "deep" / "empty folder").mkdir(parents=True)
    sizes = {
        "empty": 0,
        "-x": 1,
        "a\nb\\c": 5,
        os.fsdecode(b"\xff"): 9,
        "é" * 120: 3,
        "edge": 4 << 20,
        "big": (40 << 20) + 1,
    }
    for name, size in {**sizes, **{f"n{n}": n for n in range(1200)}}.items():
        (source / "deep" / name).write_bytes(noise.randbytes(size))
    remote.sync(source, "in/put")
    assert remote.sync("in/put", tmp_path / "back")["files"] == 1207
    assert contents(tmp_path / "back") == contents(source)
    assert (tmp_path / "back" / "deep" / "empty folder").is_dir()
    assert remote.sync(source, "in/put")["bytes_sent"] == 0


def test_data_goes_to_every_node_and_a_file_lands_as_with_cp(trio, tmp_path):
    (tmp_path / "w.bin").write_text("weights")
    for destination in ("renamed.bin", "folder/", "."):
        trio.sync(tmp_path / "w.bin", destination)
    for rank in range(3):
        assert contents(trio.workdir(rank)) == dict.fromkeys(
            ["renamed.bin", "folder/w.bin", "w.bin"], b"weights"
        )
    trio.sync("renamed.bin", tmp_path / "out" / "final.bin")
    assert contents(tmp_path / "out") == {"final.bin": b"weights"}


def test_a_link_that_leaves_the_folder_is_saved_as_its_content(local, tmp_path):
    local.run(
        "mkdir m; echo w > ~/blob; echo c > m/step1\n"
        "ln -s ~/blob m/cached; ln -s step1 m/latest; ln -s $PWD/m m/loop"
    )
    local.sync("m", tmp_path / "out")
    local.tear_down()
    assert (tmp_path / "out" / "cached").read_text() == "w\n"
    assert os.readlink(tmp_path / "out" / "latest") == "step1"


def test_nothing_is_deleted_unless_asked_and_never_outside(local, tmp_path):
    out, outside = tmp_path / "out", tmp_path / "outside"
    for folder in (out / "old", outside):
        folder.mkdir(parents=True)
        (folder / "file").write_text("keep")
    local.run("mkdir -p m/sub empty; echo 1 > m/sub/new")
    (out / "sub").symlink_to(outside)
    with pytest.raises(InputError, match="in the way of a folder"):
        local.sync("m", out)
    with pytest.raises(InputError, match="would empty"):
        local.sync("empty", out, delete=True)
    with pytest.raises(InputError, match="typo does not exist"):
        local.sync("typo", out)
    assert sorted(os.listdir(out)) == ["old", "sub"]
    local.sync("m", out, delete=True)
    assert contents(out) == {"sub/new": b"1\n"}
    assert contents(outside) == {"file": b"keep"}


@pytest.mark.parametrize("paths", [["../x"], ["/etc/x"], ["a/../../x"], ["link", "link/x"]])
def test_a_path_cannot_lead_outside_the_destination(tmp_path, paths):
    with pytest.raises(Refusal, match="outside the destination"):
        receive.plan(str(tmp_path / "out"), "t", {path: ["link", "/"] for path in paths})
    assert not (tmp_path / "out").exists()


def test_a_file_that_keeps_changing_never_replaces_a_good_copy(local, tmp_path, monkeypatch):
    source = tmp_path / "source"
    source.mkdir()
    (source / "a").write_text("good")
    local.sync(source, "data")

    def scan_then_change(root, patterns):
        (source / "a").write_text("next")
        scanned = manifest.scan(root)
        (source / "a").write_text("torn")
        return scanned

    monkeypatch.setitem(copy.copying.OPERATIONS, "scan", scan_then_change)
    with pytest.raises(SourceChanged, match="a changed while"):
        local.sync(source, "data")
    assert os.listdir(local.workdir() / "data") == ["a"]
    assert (local.workdir() / "data" / "a").read_text() == "good"


def test_teardown_keeps_an_unsaved_model_until_it_is_saved(local, tmp_path):
    local.run("mkdir model; echo w > model/w", outputs=MODEL)
    kept = local.tear_down()
    assert kept["kept"] == 1
    assert f"{local.workdir()}/model" in kept["failure"]
    local.provision()
    local.sync("./model/", tmp_path / "out")
    assert local.tear_down().items() >= {"removed": 1, "kept": 0, "failure": None}.items()
    assert not local.home().parent.exists()


def test_a_sync_before_the_job_does_not_count_for_it(local, tmp_path):
    local.run("mkdir model; echo 1 > model/w")
    local.sync("model", tmp_path / "out")
    local.run("echo 2 > model/w", outputs=MODEL)
    assert local.tear_down()["kept"] == 1


def test_a_failed_jobs_checkpoint_is_kept_without_failing_teardown(local):
    with pytest.raises(Exception, match="exit code 1"):
        local.run("mkdir model; echo w > model/w; false", outputs=MODEL)
    assert local.tear_down().items() >= {"removed": 0, "kept": 1, "failure": None}.items()


@pytest.mark.parametrize("used_again", [False, True])
def test_the_reaper_takes_a_kept_cluster_unless_a_job_has_used_it_since(local, used_again):
    with pytest.raises(Exception, match="exit code 1"):
        local.run("touch model; false", outputs=MODEL)
    assert local.tear_down()["kept"] == 1
    if used_again:
        local.run("sleep 600", detach=True)
    local.site.settings = replace(local.site.settings, reap_after=0)
    asyncio.run(reap(local.site, local.request.hardware))
    assert local.workdir().exists() == used_again


@pytest.mark.parametrize(("script", "options"), [("mkdir model", {}), ("touch model", {"waived": ["save"]})])
def test_nothing_is_kept_without_files_or_for_a_sync_skipped_on_purpose(local, script, options):
    local.run(script, outputs=MODEL)
    assert local.tear_down(**options)["removed"] == 1


@pytest.mark.parametrize(("declared", "pending"), [("model", "out/-1"), ("None", "model"), (None, None)])
def test_either_reading_of_a_templated_source_keeps_the_model(local, declared, pending):
    local.run("touch model", outputs=[{**MODEL[0], "path": declared}])
    assert local.tear_down(pending={"save": pending})["kept"] == 1


def test_a_restart_does_not_put_old_data_over_what_a_job_made(local, tmp_path):
    (tmp_path / "last").write_text("epoch 0")
    local.recovers = True
    local.sync(tmp_path / "last", "ckpt/")
    local.run("echo -n 'epoch 90' > ckpt/last")
    (mark,) = local.home().glob(".sky_airflow/clusters/*/marks/*")
    mark.write_text(mark.read_text().replace('"boot": "', '"boot": "earlier '))
    local.run("true")
    assert (local.workdir() / "ckpt" / "last").read_text() == "epoch 90"
