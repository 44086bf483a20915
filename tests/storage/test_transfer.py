"""Copies to, from and between real stores."""

import hashlib
import itertools
import json
import os
import shutil
import time
import uuid
from pathlib import Path

import pytest

from sky_airflow.runner import grants, rclone
from sky_airflow.runner import transfer as transfers
from sky_airflow.runner.transfer import End, newest
from sky_airflow.runner.wire import Refusal
from tests.rig.stores import aws_session

RCLONE = shutil.which("rclone")
AWKWARD = {
    "empty": b"",
    "deep/er/file.bin": os.urandom(70_000),
    " spaces and 'quotes\" ": b"1",
    "-dash #hash;[a]*?{b}%41+&:\\": b"2",
    "new\nline\ttab": b"3",
    "caf\u00e9": b"composed",
    "cafe\u0301": b"decomposed",
    "rclone's own \u201b \uff0f \u240a/\uff0e\uff0e": b"4",
    "x" * 200: b"5",
}


def transfer(source, destination, **options):
    ends = (end if isinstance(end, End) else End(str(end)) for end in (source, destination))
    return transfers.transfer(RCLONE, *ends, **options)


def write(folder, contents):
    for name, content in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def read(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


class Granted:
    """A new bucket and a grant for it. Call it for an End."""

    def __init__(self, store, tmp_path, contents=None, **changes):
        self.store, self.name = store, store.new_bucket()
        self.folder = tmp_path / f"grant {uuid.uuid4().hex}"
        self.grant(**changes)
        for key, content in (contents or {}).items():
            store.put(self.name, key, content)

    def __call__(self, path=""):
        return End(path, self.folder)

    def grant(self, **changes):
        grants.store(self.folder, {**self.store.grant(self.name), **changes})

    def objects(self):
        return self.store.objects(self.name)


def refusal(*ends, match, **options):
    with pytest.raises(Refusal, match=match) as caught:
        transfer(*ends, **options)
    return caught.value.kind


def test_every_direction_is_exact_and_a_repeat_sends_nothing(s3, gcs, tmp_path):
    size = sum(map(len, AWKWARD.values()))
    first, second, third, fourth = (Granted(store, tmp_path) for store in (s3, gcs, gcs, s3))
    steps = [write(tmp_path / "in", AWKWARD), first("p"), second("p/"), third("p"), fourth("p")]
    legs = [*itertools.pairwise(steps), (steps[0], third("q"))]
    for ends in [*legs, (third("q"), tmp_path / "a"), (fourth("p"), tmp_path / "b")]:
        whole = {"files": len(AWKWARD), "bytes": size}
        assert transfer(*ends) == {**whole, "sent_files": len(AWKWARD), "sent_bytes": size}
        assert transfer(*ends) == {**whole, "sent_files": 0, "sent_bytes": 0}
    assert first.objects() == second.objects() == {f"p/{name}": data for name, data in AWKWARD.items()}
    assert read(tmp_path / "a") == read(tmp_path / "b") == AWKWARD


def test_an_object_of_several_parts_goes_from_bucket_to_bucket(store, tmp_path):
    weights = os.urandom(70 << 20)
    source, destination = Granted(store, tmp_path), Granted(store, tmp_path)
    transfer(write(tmp_path / "in", {"weights": weights}), source())
    assert [transfer(source(), destination())["sent_files"] for _ in range(2)] == [1, 0]
    assert destination.objects() == {"weights": weights}


def test_a_change_of_equal_size_and_older_date_is_noticed(store, tmp_path):
    bucket, folder = Granted(store, tmp_path, {"a": b"old", "b": b"old"}), tmp_path / "files"
    os.utime(write(folder, {"a": b"new", "b": b"old"}) / "a", (1, 1))
    assert transfer(folder, bucket())["sent_files"] == 1
    os.utime(write(folder, {"b": b"bad"}) / "b", (2e9, 2e9))
    assert transfer(bucket(), folder)["sent_files"] == 1
    assert bucket.objects() == read(folder) == {"a": b"new", "b": b"old"}


def test_an_object_with_no_md5_goes_by_its_date(s3, gcs, tmp_path):
    bucket, other = Granted(s3, tmp_path), Granted(gcs, tmp_path)
    for content in b"first", b"again":
        where = {"Bucket": bucket.name, "Key": "parts"}
        where["UploadId"] = s3.client.create_multipart_upload(**where)["UploadId"]
        parts = [
            {"PartNumber": 1, "ETag": s3.client.upload_part(**where, PartNumber=1, Body=content)["ETag"]}
        ]
        s3.client.complete_multipart_upload(**where, MultipartUpload={"Parts": parts})
        for destination in tmp_path / "out", other():
            assert [transfer(bucket(), destination)["sent_files"] for _ in range(2)] == [1, 0]
        assert read(tmp_path / "out") == other.objects() == {"parts": content}


def test_a_single_file_lands_as_with_cp(store, tmp_path):
    bucket, out = Granted(store, tmp_path, {"same/same": b"inner"}), tmp_path / "out"
    file = write(tmp_path, {"f": b"1"}) / "f"
    for key in "", "dir/", "renamed":
        transfer(file, bucket(key), delete=True)
    assert set(bucket.objects()) == {"f", "dir/f", "renamed", "same/same"}
    assert transfer(file, bucket("renamed"))["sent_files"] == 0
    for destination in f"{out}/new/", out, out / "other":
        transfer(bucket("renamed"), destination)
    transfer(bucket("same"), out / "folder")
    assert read(out) == {"new/renamed": b"1", "renamed": b"1", "other": b"1", "folder/same": b"inner"}


def test_missing_things_change_nothing(store, tmp_path):
    bucket, out = Granted(store, tmp_path, {"data2/a": b"1"}), tmp_path / "out"
    assert refusal(bucket("data"), out, match=f"{bucket.name}/data does not exist") == "input"
    assert refusal(out, bucket(), match=f"{out} does not exist") == "input"
    assert transfer(bucket("data"), out, missing_ok=True, delete=True)["files"] == 0
    assert not out.exists()
    out.mkdir()
    assert refusal(out, bucket(), match="has no files.*missing_ok") == "input"
    assert transfer(out, bucket(), missing_ok=True, delete=True)["files"] == 0
    assert refusal(out, bucket(), delete=True, match="Nothing was deleted") == "input"
    assert refusal(bucket("data2"), bucket(), delete=True, match="inside the other") == "input"
    assert refusal(out, bucket("../other"), match="plainly") == "input"
    assert bucket.objects() == {"data2/a": b"1"}
    store.delete_bucket(bucket.name)
    write(out, {"a": b"1"})
    for ends in (out, bucket()), (out / "a", bucket("a")), (bucket(), out):
        assert refusal(*ends, missing_ok=True, match=f"{bucket.name}.*bucket does not exist") == "input"
    with pytest.raises(Refusal, match="bucket does not exist"):
        newest(RCLONE, bucket())


def test_credentials(s3, tmp_path, monkeypatch):
    bucket, out = Granted(s3, tmp_path, {"a": b"1"}, secret_access_key="wrong"), tmp_path / "out"
    assert refusal(bucket(), out, match=f"{bucket.name}.*access is denied") == "input"
    bucket.grant(auth="anonymous")
    assert refusal(bucket(), out, match="access is denied") == "input"
    bucket.grant(expires=time.time() - 1)
    assert refusal(bucket(), out, match=f"{bucket.name} have expired") == "node"
    assert not out.exists()

    for name, value in {"RCLONE_DRY_RUN": "true", "AWS_PROFILE": "no", "AWS_ACCESS_KEY_ID": "no"}.items():
        monkeypatch.setenv(name, value)
    bucket.grant()
    transfer(bucket(), out)
    assert read(out) == {"a": b"1"}
    assert s3.secret_access_key not in repr(rclone.command(RCLONE, bucket.folder))
    assert {path.stat().st_mode & 0o777 for path in bucket.folder.iterdir()} == {0o600}
    assert bucket.folder.stat().st_mode & 0o777 == 0o700

    public = s3.new_bucket(public=True)
    s3.put(public, "b", b"2")
    bucket.grant(bucket=public, auth="anonymous")
    assert transfer(bucket(), out)["sent_files"] == 1


def test_a_grant_for_one_prefix_is_enough(s3, tmp_path):
    bucket, folder = Granted(s3, tmp_path, {"p/q/stale": b"1"}), write(tmp_path / "in", {"a": b"2"})
    arn = f"arn:aws:s3:::{bucket.name}"
    under = {"StringLike": {"s3:prefix": ["p/q/*"]}}
    rules = [
        {"Effect": "Allow", "Action": ["s3:ListBucket"], "Resource": [arn], "Condition": under},
        {"Effect": "Allow", "Action": ["s3:*"], "Resource": [f"{arn}/p/q", f"{arn}/p/q/*"]},
    ]
    sts = aws_session(s3.access_key_id, s3.secret_access_key).client(
        "sts", s3.region, endpoint_url=s3.endpoint
    )
    policy = json.dumps({"Version": "2012-10-17", "Statement": rules})
    role = {"RoleArn": "arn:aws:iam::123456789012:role/any", "RoleSessionName": "test"}
    keys = sts.assume_role(**role, Policy=policy)["Credentials"]
    names = {"access_key_id": "AccessKeyId", "secret_access_key": "SecretAccessKey"}
    bucket.grant(session_token=keys["SessionToken"], **{ours: keys[its] for ours, its in names.items()})
    transfer(folder, bucket("p/q"), delete=True)
    transfer(bucket("p/q"), tmp_path / "out")
    assert read(tmp_path / "out") == {"a": b"2"}
    assert refusal(folder, bucket("p"), match="access is denied") == "input"
    assert bucket.objects() == {"p/q/a": b"2"}


def test_only_a_recent_rclone_is_usable(tmp_path):
    old = write(tmp_path, {"old": b"#!/bin/sh\necho rclone v1.60.1\n"}) / "old"
    old.chmod(0o700)
    assert [rclone.usable(program) for program in (RCLONE, old, tmp_path / "none")] == [True, False, False]


def test_a_small_disk_is_refused_beforehand(s3, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=999)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    bucket = Granted(s3, tmp_path, {"a": b"1", "b": bytes(1999)})
    assert refusal(bucket(), tmp_path / "out", match="out: it needs 2.0 kB and has 999 B") == "input"
    assert not (tmp_path / "out").exists()


def test_delete_stays_inside_and_spares_what_is_left_out(store, tmp_path):
    old = {"p/stale/a": b"1", "p/keep.tmp": b"2", "p2/a": b"3"}
    bucket, options = Granted(store, tmp_path, old), {"delete": True, "patterns": {"exclude": ["*.tmp"]}}
    transfer(write(tmp_path / "in", {"a": b"4", "no.tmp": b"5"}), bucket("p"), **options)
    assert bucket.objects() == {"p/a": b"4", "p/keep.tmp": b"2", "p2/a": b"3"}
    out = write(tmp_path / "out", {"stale/a": b"1", "a/was a folder": b"6", "mine.tmp": b"7"})
    (out / "link").symlink_to(tmp_path / "in")
    transfer(bucket("p"), out, **options)
    assert sorted(os.listdir(out)) == ["a", "mine.tmp"]
    assert read(tmp_path / "in") == {"a": b"4", "no.tmp": b"5"}


def test_a_link_in_the_destination_leads_nowhere(s3, tmp_path):
    bucket = Granted(s3, tmp_path, {"file": b"new", "dir/sub/file": b"new"})
    outside, out = write(tmp_path / "outside", {"file": b"old", "sub": b"old"}), tmp_path / "out"
    out.mkdir()
    (out / "file").symlink_to(outside / "file")
    (out / "dir").symlink_to(outside)
    assert refusal(bucket(), out, match="dir is a link") == "input"
    assert (out / "file").is_symlink()
    transfer(bucket("file"), out)
    transfer(bucket(), out, delete=True)
    assert read(out) == bucket.objects()
    assert read(outside) == {"file": b"old", "sub": b"old"}


def test_links_are_uploaded_as_their_content(s3, tmp_path):
    bucket, folder, lines = Granted(s3, tmp_path), write(tmp_path / "in", {"d/a": b"1"}), []
    for name, target in {"file": "d/a", "dir": "d", "dangling": "no", "self": "self", "up": "."}.items():
        (folder / name).symlink_to(target)
    os.mkfifo(folder / "pipe")
    transfer(folder, bucket(), say=lines.append)
    assert bucket.objects() == {"d/a": b"1", "dir/a": b"1", "file": b"1"}
    assert len(lines) == 4
    write(folder, {os.fsdecode(b"\xff"): b"2"})
    assert refusal(folder, bucket(), match="not UTF-8") == "input"


def test_the_newest_object_goes_by_the_stores_clock(store, tmp_path):
    bucket, folder = Granted(store, tmp_path, {"p/old": b"1"}), write(tmp_path / "in", {"new": b"2"})
    assert newest(RCLONE, bucket("none")) == 0
    mark = newest(RCLONE, bucket("p"))
    assert mark == pytest.approx(time.time(), abs=30)
    os.utime(folder / "new", (1, 1))
    transfer(folder, bucket("p"))
    assert newest(RCLONE, bucket("p/new")) == pytest.approx(newest(RCLONE, bucket("p")), abs=1)
    assert newest(RCLONE, bucket("p")) > mark


def rclones():
    """The rclone processes that this thread started."""
    pids = Path("/proc/thread-self/children").read_text().split()
    return [int(pid) for pid in pids if Path(f"/proc/{pid}/comm").read_text() == "rclone\n"]


def sha256(path):
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def test_a_large_file_outlasts_a_killed_rclone(s3, gcs, tmp_path, monkeypatch):
    first, second, out = Granted(s3, tmp_path, {"big": b"good"}), Granted(gcs, tmp_path), tmp_path / "out"
    big = write(tmp_path / "in", {"big": os.urandom(1_000_003) * 270}) / "big"
    monkeypatch.setattr(transfers, "REPORT_EVERY_S", 0)
    lines = []
    transfer(big.parent, first(), say=lines.append)
    assert lines[-1].startswith("270.0 MB of 270.0 MB, ") and lines[-1].endswith("B/s, 0:00:00 left")

    def kill(line):
        for pid in rclones() if out.exists() else ():
            os.kill(pid, 9)

    assert refusal(first(), out, say=kill, match="killed by signal 9") == "node"
    assert not (out / "big").exists()
    transfer(first(), out)
    assert os.listdir(out) == ["big"] and sha256(out / "big") == sha256(big)
    transfer(first(), second())
    assert transfer(out, second())["sent_files"] == 0
    for bucket in first, second:
        bucket.store.delete_bucket(bucket.name)
    big.unlink()
    shutil.rmtree(out)


def test_an_outage_is_ridden_out_for_a_while(store, tmp_path, monkeypatch):
    contents = {f"f{number}": os.urandom(1000) for number in range(10)}
    bucket, folder = Granted(store, tmp_path), write(tmp_path / "in", contents)
    monkeypatch.setattr(transfers, "OUTAGE_S", 0.3)
    call = transfers.call
    monkeypatch.setattr(transfers, "call", lambda *arguments: (store.stop(), call(*arguments)))
    try:
        assert refusal(folder, bucket(), match=f"{bucket.name}.*refused") == "node"
        monkeypatch.undo()
        transfer(folder, bucket(), say=lambda line: store.start())
    finally:
        store.start()
    assert bucket.objects() == contents
