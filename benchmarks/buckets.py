"""Transfers to and from MinIO, with every check on, beside `aws s3 sync`, rclone and S3Hook."""

import contextlib
import json
import os
import random
import shutil
import subprocess
import uuid
from functools import partial
from pathlib import Path

import psutil

from benchmarks.machine import AWS
from benchmarks.rows import contents, row, timed
from sky_airflow.runner import grants, rclone
from sky_airflow.runner.transfer import End, transfer
from tests.rig.stores import S3Store

RCLONE = shutil.which("rclone")
TUNED = (
    "--transfers 32 --checkers 32 --fast-list --use-server-modtime --update --s3-no-check-bucket"
    " --s3-no-head --s3-chunk-size 16M --multi-thread-cutoff 64M --ignore-checksum --s3-disable-checksum"
)
SMALL = [(f"{n % 50}/{n}.jpg", random.Random(n).randint(20_000, 110_000)) for n in range(5000)]
SIZES = {
    "small": dict(SMALL),
    "tenth": dict(SMALL[:500]),
    "large": {f"shard-{n}": 128 << 20 for n in range(4)},
}


@contextlib.contextmanager
def minio(folder):
    with S3Store(folder / "store") as store:
        yield Bucket(store, folder)


class Bucket:
    """Four ways to copy between a folder and one bucket, and the checks on what they did."""

    def __init__(self, store, folder):
        self.store, self.name, self.folder = store, store.new_bucket(), folder
        grants.store(folder / "grant", store.grant(self.name))

    def sides(self, way, data, peer):
        if not (self.folder / data).exists():
            for name, size in SIZES[data].items():
                (self.folder / data / name).parent.mkdir(parents=True, exist_ok=True)
                (self.folder / data / name).write_bytes(os.urandom(size))
            self.ours(End(str(self.folder / data)), self.prefix(data))
        return partial(way, data, self.ours), partial(way, data, peer)

    def down(self, data, copy, _):
        target = self.folder / "downloaded"
        seconds = timed(copy, self.prefix(data), End(str(target)))
        assert contents(target) == contents(self.folder / data)
        shutil.rmtree(target)
        return seconds

    def up(self, data, copy, _):
        """Nothing is deleted, since the store would go on with that during the next run."""
        prefix, before = f"up-{uuid.uuid4().hex}", self.cpu_s()
        seconds = timed(copy, End(str(self.folder / data)), self.prefix(prefix))
        spent = {name: cpu_s - before[name] for name, cpu_s in self.cpu_s().items()}
        assert self.sizes(f"{prefix}/") == SIZES[data]
        return {"value": seconds, **spent}

    def cpu_s(self):
        client, store = psutil.Process().cpu_times(), psutil.Process(self.store.pid).cpu_times()
        return {"client_cpu_s": sum(client[:4]), "store_cpu_s": sum(store[:2])}

    def prefix(self, name):
        return End(name, self.folder / "grant")

    def ours(self, *ends):
        transfer(RCLONE, *ends, say=lambda line: None)

    def aws(self, *ends):
        env = {
            "HOME": str(self.folder),
            "AWS_ACCESS_KEY_ID": self.store.access_key_id,
            "AWS_SECRET_ACCESS_KEY": self.store.secret_access_key,
            "AWS_DEFAULT_REGION": self.store.region,
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        paths = [f"s3://{self.name}/{end.path}" if end.grant else end.path for end in ends]
        options = ["--only-show-errors", "--endpoint-url", self.store.endpoint]
        subprocess.run([AWS, "s3", "sync", *options, *paths], env=env, check=True)

    def rclone(self, *ends):
        argv, env, [remote] = rclone.command(RCLONE, self.folder / "grant")
        paths = [f"{remote}/{end.path}" if end.grant else end.path for end in ends]
        subprocess.run([*argv, "copy", *TUNED.split(), *paths], env=env, check=True)

    def s3hook(self):
        """Returns the way to copy, once it is imported and logged in."""
        from airflow.providers.amazon.aws.hooks.s3 import S3Hook

        login = {"login": self.store.access_key_id, "password": self.store.secret_access_key}
        extra = {"endpoint_url": self.store.endpoint, "region_name": self.store.region}
        os.environ["AIRFLOW_CONN_MINIO"] = json.dumps({"conn_type": "aws", **login, "extra": extra})
        hook = S3Hook("minio")
        assert hook.check_for_bucket(self.name)

        def copy(source, destination):
            if source.grant:
                hook.sync_to_local_dir(self.name, Path(destination.path), f"{source.path}/")
                return
            for file in filter(Path.is_file, Path(source.path).rglob("*")):
                key = f"{destination.path}/{file.relative_to(source.path)}"
                hook.load_file(file, key, self.name, replace=True)

        return copy

    def sizes(self, prefix):
        pages = self.store.client.get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix=prefix)
        return {
            item["Key"].removeprefix(prefix): item["Size"]
            for page in pages
            for item in page.get("Contents", [])
        }


beside_aws = partial(row, rig=minio, peer="aws s3 sync")
beside_rclone = row(rig=minio, peer="rclone, tuned, with checksums off", once=True)
beside_s3hook = row(rig=minio, peer="S3Hook", once=True)


@beside_aws(at_most=1 / 5)
def bucket_small_down(bucket):
    """5,000 objects of 20-110 KB from MinIO on loopback to an empty folder, by the transfer that a node
    runs, with every check on. Starting rclone and aws is timed; SSH and Airflow play no part. The contents
    are compared afterwards."""
    yield bucket.sides(bucket.down, "small", bucket.aws)


@beside_aws(at_most=1 / 3)
def bucket_small_up(bucket):
    """The same files to an empty prefix. Names and sizes are compared afterwards."""
    yield bucket.sides(bucket.up, "small", bucket.aws)


@beside_aws(at_most=0.6)
def bucket_large_down(bucket):
    """`bucket_small_down` with 4 objects of 128 MiB."""
    yield bucket.sides(bucket.down, "large", bucket.aws)


@beside_rclone
def bucket_small_down_vs_rclone(bucket):
    """`bucket_small_down`, run once."""
    yield bucket.sides(bucket.down, "small", bucket.rclone)


@beside_rclone
def bucket_small_up_vs_rclone(bucket):
    """`bucket_small_up`, run once."""
    yield bucket.sides(bucket.up, "small", bucket.rclone)


@beside_rclone
def bucket_large_down_vs_rclone(bucket):
    """`bucket_large_down`, run once."""
    yield bucket.sides(bucket.down, "large", bucket.rclone)


@beside_s3hook
def bucket_small_down_vs_s3hook(bucket):
    """`bucket_small_down` beside `sync_to_local_dir`, run once, both on a tenth of the objects."""
    yield bucket.sides(bucket.down, "tenth", bucket.s3hook())


@beside_s3hook
def bucket_small_up_vs_s3hook(bucket):
    """`bucket_small_up` beside a loop of `load_file`, run once, both on a tenth of the files."""
    yield bucket.sides(bucket.up, "tenth", bucket.s3hook())


@beside_s3hook
def bucket_large_down_vs_s3hook(bucket):
    """`bucket_large_down` beside `sync_to_local_dir`, run once."""
    yield bucket.sides(bucket.down, "large", bucket.s3hook())
