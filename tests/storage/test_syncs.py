"""Whole syncs between real stores, nodes and the worker."""

import asyncio
import os
import random
import time

import pytest

from sky_airflow import Storage
from sky_airflow.lifecycle.sync import bucket_of
from sky_airflow.spec.errors import InputError
from tests.rig.folders import contents

FILES = {
    "empty": b"",
    "a b/é'\"$(x)*.txt": b"odd",
    "-dash": b"1",
    "deep/er/w.pt": random.Random(1).randbytes(300_000),
}


@pytest.fixture
def folder(tmp_path):
    for name, content in FILES.items():
        (tmp_path / "folder" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "folder" / name).write_bytes(content)
    return tmp_path / "folder"


def test_every_direction_is_exact(pair, store, s3, gcs, folder, tmp_path):
    other = gcs if store is s3 else s3
    first, second = store.new_bucket(), other.new_bucket()
    here, there = f"{store.kind}://{first}", f"{other.kind}://{second}"
    pair.sync(folder, f"{here}/in")
    assert store.objects(first) == {f"in/{name}": content for name, content in FILES.items()}
    assert pair.sync(f"{here}/in", "data")["files"] == 4
    assert contents(pair.workdir(0) / "data") == contents(pair.workdir(1) / "data") == FILES
    pair.sync("data", f"{here}/out", exclude=["-dash"])
    pair.sync(f"{here}/out", there)
    pair.sync(there, tmp_path / "back")
    assert contents(tmp_path / "back") == {
        name: content for name, content in FILES.items() if name != "-dash"
    }
    assert pair.sync(f"{here}/in", "data")["bytes_sent"] == 0
    assert os.listdir(pair.site.settings.local_root) == [pair.request.id]
    assert not list(pair.home().glob(".sky_airflow/clusters/*/grants/*"))


@pytest.mark.parametrize("key", ["best.pt", "models/best.pt"])
def test_one_object_goes_each_way_with_a_grant_for_it_alone(one, s3, key):
    address, copy = f"s3://{(bucket := s3.new_bucket())}/{key}", f"s3://{bucket}/copy.pt"
    (one.workdir() / "weights").write_text("trained")
    for ends in ("weights", address), (address, copy), (copy, "fetched"):
        assert [one.sync(*ends)["bytes_sent"] for _ in range(2)] == [7, 0]
    assert (one.workdir() / "fetched").read_text() == "trained"


def test_outputs_come_from_rank_0_or_from_each_rank_apart(pair, s3, tmp_path):
    bucket = s3.new_bucket()
    pair.run("mkdir out; echo -n $SKYPILOT_NODE_RANK > out/w.pt; touch out/skip.tmp")
    pair.sync("out/w.pt", f"s3://{bucket}/head.pt", all_nodes=False)
    pair.sync("out", f"s3://{bucket}/all", all_nodes=True, include=["*.pt"])
    pair.sync("out", tmp_path / "all", all_nodes=True, include=["*.pt"])
    assert s3.objects(bucket) == {"head.pt": b"0", "all/rank-0/w.pt": b"0", "all/rank-1/w.pt": b"1"}
    assert contents(tmp_path / "all") == {"rank-0/w.pt": b"0", "rank-1/w.pt": b"1"}


def test_bad_input_names_the_path_and_changes_nothing(one, s3):
    bucket = s3.new_bucket()
    for source, destination, options, message in [
        (f"s3://{bucket}/typo", "data", {}, "typo"),
        ("s3://no-such-bucket", "data", {}, "no-such-bucket"),
        ("typo", f"s3://{bucket}", {}, "typo"),
        ("a", "b", {}, "both on the nodes"),
        ("a", f"s3://{bucket}", {"mode": "MOUNT"}, "needs a bucket as source"),
        (f"s3://{bucket}", "a", {"interval_s": 5}, "interval needs"),
    ]:
        with pytest.raises(InputError, match=message):
            one.sync(source, destination, **options)
    assert (os.listdir(one.workdir()), s3.objects(bucket)) == ([], {})


def test_a_folder_goes_to_a_named_bucket_that_is_made_on_first_use(one, store, folder):
    storage = Storage(source=folder.name, name=f"named-{time.time_ns()}", store=store.kind)
    address = asyncio.run(bucket_of(one.attempt(), one.cluster, storage, folder.parent, {}))
    assert str(address) == f"{store.kind}://{storage.name}"
    assert store.objects(storage.name) == FILES


def test_ranks_make_one_tree(trio, store, tmp_path):
    trio.run(
        """r=$SKYPILOT_NODE_RANK; mkdir out; cd out
        echo -n same > config; echo -n $r > shard$r; echo -n $((r > 0)) > log
        if [ $r = 0 ]; then echo -n file > odd; else mkdir odd; echo -n $r > odd/inner; fi""",
        outputs=[{"sync": "save", "task": "save", "path": "out"}],
    )
    tree = {"config": b"same", "log": b"0", "odd": b"file", "rank-1/log": b"1", "rank-2/log": b"1"}
    tree |= {f"shard{n}": b"%d" % n for n in range(3)} | {f"rank-{n}/odd/inner": b"%d" % n for n in (1, 2)}
    bucket = store.new_bucket()
    store.put(bucket, "rank-1/stale", b"x")
    saved = trio.sync("out", f"{store.kind}://{bucket}", delete=True)
    assert (store.objects(bucket), saved["files"], saved["bytes_sent"]) == (
        tree,
        10,
        len(b"".join(tree.values())),
    )
    assert trio.sync("out", f"{store.kind}://{bucket}", delete=True)["bytes_sent"] == 0
    assert store.objects(bucket) == tree
    assert trio.tear_down()["removed"] == 3


def test_a_file_that_differs_between_ranks_goes_beside_the_one_object(pair, s3, tmp_path):
    bucket = s3.new_bucket()
    pair.run("echo -n $SKYPILOT_NODE_RANK > w; echo -n same > config")
    for source, key in [("w", "one/best"), ("w", "two/"), ("config", "three")]:
        pair.sync(source, f"s3://{bucket}/{key}")
        pair.sync(source, f"file://{tmp_path}/saved/{key}")
    tree = {"one/best": b"0", "one/rank-1/best": b"1", "two/w": b"0", "two/rank-1/w": b"1", "three": b"same"}
    assert s3.objects(bucket) == contents(tmp_path / "saved") == tree


def test_a_source_may_be_a_glob_wherever_it_lies(one, s3, tmp_path):
    bucket, wanted = s3.new_bucket(), {"a.pt": b"", "b.pt/inner": b""}
    one.run("mkdir -p 'out[1]'/{b.pt,deep}; cd out?1?; touch a.pt b.pt/inner c.txt deep/d.pt")
    for destination in (tmp_path / "first", f"s3://{bucket}/first"):
        one.sync("out[1]/*.pt", destination)
    one.sync("out[1]", tmp_path / "all")
    one.sync("out[1]", f"s3://{bucket}/all")
    one.sync(tmp_path / "all" / "*.pt", "second")
    one.sync(f"s3://{bucket}/all/*.pt", "third")
    assert s3.objects(bucket, "first") == {f"first/{name}": data for name, data in wanted.items()}
    for folder in (tmp_path / "first", one.workdir() / "second", one.workdir() / "third"):
        assert contents(folder) == wanted
    assert one.sync("out[1]/**/*.pt", tmp_path / "deep")["files"] == 3


def test_a_source_with_no_file_fails_unless_it_may_be_missing(one, s3, tmp_path):
    bucket = s3.new_bucket()
    s3.put(bucket, "full/a.txt", b"1")
    one.run(f"mkdir -p empty full {tmp_path}/empty; touch full/a.txt")
    there = [f"s3://{bucket}/full", tmp_path / "saved"]
    cases = [(source, end, {}) for source in ("absent", "empty", "full/*.pt") for end in there]
    cases += [("full", end, {"include": ["*.pt"]}) for end in there]
    cases += [
        (source, "in", {}) for source in (f"s3://{bucket}/absent", tmp_path / "absent", tmp_path / "empty")
    ]
    for source, destination, options in cases:
        with pytest.raises(InputError, match="missing_ok=True"):
            one.sync(source, destination, **options)
        assert one.sync(source, destination, **options, missing_ok=True, delete=True)["files"] == 0
    assert (s3.objects(bucket), (tmp_path / "saved").exists()) == ({"full/a.txt": b"1"}, False)
