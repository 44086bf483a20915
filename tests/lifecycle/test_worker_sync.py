"""Data between the worker and the nodes."""

import os
import random

import pytest

from sky_airflow.runner import manifest, receive
from sky_airflow.runner.wire import Refusal
from sky_airflow.spec.errors import InputError, SourceChanged
from sky_airflow.transport import copy
from tests.rig.folders import contents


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
    with pytest.raises(InputError, match="empty has no files"):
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


def test_a_restart_does_not_put_old_data_over_what_a_job_made(local, tmp_path):
    (tmp_path / "last").write_text("epoch 0")
    local.recovers = True
    local.sync(tmp_path / "last", "ckpt/")
    local.run("echo -n 'epoch 90' > ckpt/last")
    (mark,) = local.home().glob(".sky_airflow/clusters/*/marks/*")
    mark.write_text(mark.read_text().replace('"boot": "', '"boot": "earlier '))
    local.run("true")
    assert (local.workdir() / "ckpt" / "last").read_text() == "epoch 90"
