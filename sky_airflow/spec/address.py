"""Where data lies: on the nodes, on the Airflow worker, or in a bucket."""

import os
import posixpath
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from sky_airflow.spec.errors import InputError

#: The cloud that each kind of bucket belongs to.
CLOUD_OF = {"s3": "aws", "gs": "gcp"}
_KINDS: dict[str, Literal["s3", "gs"]] = {"s3": "s3", "s3a": "s3", "gs": "gs", "gcs": "gs"}


@dataclass(frozen=True)
class Address:
    kind: Literal["nodes", "worker", "s3", "gs"]
    #: In a bucket, a key or prefix with no slash at its start; empty for all of it.
    path: str
    bucket: str | None = None
    #: The connection named in the address, as in s3://conn_id@bucket/key.
    conn_id: str | None = None

    def __str__(self) -> str:
        if self.bucket:
            return f"{self.kind}://{self.bucket}/{self.path}".removesuffix("" if self.path else "/")
        return self.path if self.kind == "nodes" else f"file://{self.path}"

    def through(self, conn_ids: dict[str, str]) -> "Address":
        """With the connection for its cloud, unless it names its own."""
        return replace(self, conn_id=self.conn_id or conn_ids.get(CLOUD_OF.get(self.kind, "")))

    def joined(self, name: str) -> "Address":
        return replace(self, path=os.path.join(self.path, name))


def parse(value: Any, name: str, base: Path) -> Address:
    """`base` is where a relative path on the worker starts."""
    if not isinstance(value, str | os.PathLike) or not str(value).strip() or "\0" in str(value):
        raise InputError(
            f"{name} must be a path on the nodes or an s3://, gs:// or file:// address, not {value!r}."
        )
    text = str(value).strip()
    scheme = re.match(r"([A-Za-z][A-Za-z0-9+.-]*)://", text)
    if not scheme:
        if re.match(r"(?i)(s3|gs|file):/", text):
            raise InputError(f"{name} is {text!r}. An address has two slashes after its colon.")
        return Address("nodes", text)
    kind, rest = scheme[1].lower(), text[scheme.end() :]
    if kind == "file" and rest:
        return Address("worker", os.path.join(base, os.path.expanduser(rest)))
    if kind not in _KINDS:
        raise InputError(
            f"{name} is {text!r}; only s3://, gs:// and file:// addresses are known. For a store that speaks "
            "S3, write s3://<conn_id>@<bucket>, with an aws connection that has its endpoint_url."
        )
    authority, _, path = rest.partition("/")
    conn_id, _, bucket = authority.rpartition("@")
    if ":" in conn_id:
        raise InputError(
            f"{name} holds a login. Put it in a connection, and write {kind}://<conn_id>@<bucket>."
        )
    if {".", ".."} & set(path.split("/")) or "//" in path:
        raise InputError(f"{name} is {text!r}. A path in a bucket cannot have '.', '..' or an empty part.")
    return Address(_KINDS[kind], path.lstrip("/"), bucket_name(bucket, name), conn_id or None)


def absolute(path: str) -> str:
    """A path on the nodes, in a form that can be compared without asking them."""
    return posixpath.normpath(posixpath.join("/~/sky_workdir", re.sub("^~", "/~", path)))


def is_within(path: str, folder: str) -> bool:
    return f"{absolute(path)}/".startswith(f"{absolute(folder)}/")


def bucket_name(text: str, name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{1,220}[A-Za-z0-9]", text):
        raise InputError(f"{text!r} in {name} is not a bucket's name.")
    return text
