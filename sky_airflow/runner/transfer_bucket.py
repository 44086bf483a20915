"""A prefix or an object in a bucket as one end of a transfer."""

from __future__ import annotations

import datetime
import json
import os
import re
from pathlib import Path
from typing import Any, Callable, Collection

from . import grants, rclone
from .transfer_calls import Hiccup, call, explain, refuse_expired, spell, unspell, uses_kms
from .transfer_folder import Entries, Entry
from .wire import Refusal

_TIME = re.compile(r"(.{19})(\.\d+)?(.*)")
_KMS = ",server_side_encryption='aws:kms'"
#: Or rclone finds one object by listing its parent, which a grant for that object does not allow.
_BY_NAME = "--no-traverse"
_LIST = ["--files-only", "--no-mimetype"]
#: The folder in which periodic uploads keep their records. Copies neither take nor delete it.
BOOKKEEPING = ".sky-checkpoints"


def is_plain(key: str) -> bool:
    """Whether a key, read as a path, names itself and nothing else."""
    return not {"", ".", ".."} & set(key.split("/")) and "\0" not in key


def is_bookkeeping(key: str) -> bool:
    return f"/{BOOKKEEPING}/" in f"/{key}"


class Bucket:
    def __init__(self, program: str, grant_folder: Path, path: str) -> None:
        self.program, self.grant_folder = program, grant_folder
        grant = grants.load(grant_folder)
        self.kind = grant["kind"]
        self.identity = (self.kind, grant.get("endpoint"), grant["bucket"])
        self.key = path.strip("/")
        self.is_folder = path.endswith("/") or not self.key
        self.label = f"{self.kind}://{grant['bucket']}/{path.lstrip('/')}"
        if self.key and not is_plain(self.key):
            raise Refusal(f"{self.label} has `.`, `..` or `//` in it. Write the path plainly.", "input")
        self._remote = rclone.command(program, grant_folder)[2][0]
        self._count = 0

    def child(self, name: str) -> Bucket:
        return Bucket(self.program, self.grant_folder, f"{self.key}/{name}")

    def address(self, single: bool) -> str:
        return f"{self._remote}/{spell(self.key)}".rstrip("/") + ("" if single else "/")

    def offer(self, wanted: Callable[[str], bool], skipped: Callable[[str], None]) -> Entries | None:
        """The wanted objects. None if there is no object at all."""
        found = {key: entry for key, entry in self.listing().items() if not is_bookkeeping(key)}
        if "" in found and self.is_folder:
            raise Refusal(f"{self.label} is an object, not a folder. Leave out the last slash.", "input")
        name = self.key.rpartition("/")[2]
        return {key: entry for key, entry in found.items() if wanted(key or name)} if found else None

    def holdings(self, names: Collection[str], everything: bool) -> Entries:
        found = self.listing()
        if "" in found and "" not in names:
            raise Refusal(f"{self.label} is an object, so a folder cannot be copied into it.", "input")
        return found

    def md5s(self, entries: Entries) -> dict[str, str]:
        """Empty for an object that has none, as most multipart uploads do."""
        lines = self._about(entries, "md5sum").split("\n")[:-1]
        return {"" if "" in entries else unspell(line[34:]): line[:32].strip() for line in lines}

    def discover_kms(self, name: str) -> bool:
        """After a checksum failed to match: stop trusting ETags if KMS is why. Says whether that is new."""
        address = self.address(False) + spell(name) if name else self.address(True)
        if (
            self.kind != "s3"
            or _KMS in self._remote
            or not uses_kms(self.program, self.grant_folder, address)
        ):
            return False
        self._remote = self._remote.replace(":", _KMS + ":")
        return True

    def original_times(self, names: Collection[str]) -> dict[str, float]:
        """The dates that these objects' sources had, which rclone keeps with its copies."""
        found = _entries(self._about(names, "lsjson", "--recursive", *_LIST))
        return {"" if "" in names else name: entry.mtime for name, entry in found.items()}

    def server_times(self) -> dict[str, float]:
        found = self.listing()
        if self.kind == "s3" or not found:
            return {name: entry.mtime for name, entry in found.items()}
        # For Google's objects, rclone tells only the date that the uploader gave.
        start = len(self.key) + 1 if self.key else 0
        times = {item["name"][start:]: _seconds(item["updated"]) for item in self._ask_google("" in found)}
        return {name: times[name] for name in found if name in times}

    def remove(self, names: Collection[str]) -> None:
        self._about(names, "delete", failure=f"Cannot delete from {self.label}")

    def probe(self) -> None:
        """Raises unless the store answers."""
        self._call("lsjson", f"{self.address(False)}.sky-probe/")

    def finding(self, names: Collection[str]) -> list[str]:
        """How rclone finds these soonest: one request each, or one for each thousand in the listing."""
        return [_BY_NAME] if 100 * len(names) < self._count else []

    def listing(self) -> Entries:
        address = self.address(not self.is_folder)
        found = _entries(
            self._call("lsjson", address, "--recursive", "--use-server-modtime", _BY_NAME, *_LIST)
        )
        self._count = len(found)
        name = self.key.rpartition("/")[2]
        # rclone lists the object `a` just as it lists a folder that holds only `a/a`.
        if list(found) == [name] and not json.loads(self._call("lsjson", "--stat", address))["IsDir"]:
            return {"": found[name]}
        return found

    def _about(self, names: Collection[str], *arguments: str, failure: str = "") -> str:
        if "" in names:
            return self._call(*arguments, self.address(True), _BY_NAME, failure=failure)
        if not names:
            return ""
        return self._call(*arguments, self.address(False), *self.finding(names), names=names, failure=failure)

    def _call(self, *arguments: str, names: Collection[str] = (), failure: str = "") -> str:
        failure = failure or f"Cannot read {self.label}"
        return call(self.program, [self.grant_folder], list(arguments), failure, names)

    def _ask_google(self, single: bool) -> list[dict[str, Any]]:
        from http.client import HTTPException  # Slow to import, and seldom needed.
        from urllib.error import HTTPError
        from urllib.parse import quote, urlencode
        from urllib.request import ProxyHandler, Request, build_opener

        def get(url: str, headers: dict[str, str], *handlers: Any) -> Any:
            with build_opener(*handlers).open(Request(url, headers=headers), timeout=30) as answer:
                return json.load(answer)

        grant, failure = grants.load(self.grant_folder), f"Cannot read {self.label}"
        refuse_expired([grant], failure)
        url = f"{rclone.gcs_api(grant)}b/{quote(grant['bucket'])}/o"
        query = {"prefix": self.key and self.key + "/", "fields": "nextPageToken,items(name,updated)"}
        items: list[dict[str, Any]] = []
        try:
            token = grant.get("access_token")
            if grant["auth"] == "identity":
                host = os.environ.get("GCE_METADATA_HOST", "metadata.google.internal")
                source = f"http://{host}/computeMetadata/v1/instance/service-accounts/default/token"
                token = get(source, {"Metadata-Flavor": "Google"}, ProxyHandler({}))["access_token"]
            headers = {"Authorization": f"Bearer {token}"} if token else {}
            if single:
                return [get(f"{url}/{quote(self.key, safe='')}", headers)]
            while True:
                page = get(f"{url}?{urlencode(query)}", headers)
                items += page.get("items", [])
                if not page.get("nextPageToken"):
                    return items
                query["pageToken"] = page["nextPageToken"]
        except HTTPError as error:
            raise explain(f"Error {error.code}: listing the bucket: {error.reason}", failure) from None
        except (OSError, HTTPException, ValueError) as error:
            raise Hiccup(f"{failure}: {error}") from None


def _entries(listing: str) -> Entries:
    items = json.loads(listing or "[]")
    return {unspell(item["Path"]): Entry(item["Size"], _seconds(item["ModTime"])) for item in items}


def _seconds(text: str) -> float:
    whole, fraction, zone = _TIME.findall(text)[0]
    moment = datetime.datetime.fromisoformat(whole + zone.replace("Z", "+00:00"))
    return moment.timestamp() + float(fraction or 0)
