"""A job that fetches a git ref and makes it the working folder, less what this run's jobs wrote there."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import subprocess
import sys
from typing import Iterable

from .edits import Edits
from .job import Job
from .marks import forget_setups
from .node import NodeFolder

_HELPER = '!echo username=x-access-token; echo "password=$GIT_TOKEN"; :'


def main() -> None:
    node = NodeFolder(sys.argv[2])
    job = Job(node.section("jobs") / sys.argv[3])
    request = job.spec["request"]
    if not shutil.which("git"):
        sys.exit("A git workdir needs git on the node.")
    os.environ["GIT_TERMINAL_PROMPT"] = "0"
    if os.environ.get("GIT_TOKEN"):
        os.environ.update(
            GIT_CONFIG_COUNT="1", GIT_CONFIG_KEY_0="credential.helper", GIT_CONFIG_VALUE_0=_HELPER
        )
    try:
        commit = _fetch(request["url"], request["ref"])
        if not request["fetch_only"]:
            _check_out(node, commit)
    except subprocess.CalledProcessError as error:
        sys.exit(error.returncode)  # Git has said why.
    (job.path / "result.json").write_text(json.dumps({"commit": commit}))


def _fetch(url: str, ref: str) -> str:
    _git("-c", "init.defaultBranch=main", "init", "-q")
    _git("config", "--", "remote.origin.url", url)
    _git("config", "remote.origin.fetch", "+refs/heads/*:refs/remotes/origin/*")
    fetch = ["git", "fetch", "-q", "--tags", "--force", "--", "origin"]
    by_name = not subprocess.run([*fetch, ref], capture_output=True).returncode
    if not by_name:  # A short commit id cannot be fetched by name.
        subprocess.run(fetch, check=True)
    return _commit("FETCH_HEAD" if by_name else ref) or sys.exit(f"There is no ref {ref}.")


def _check_out(node: NodeFolder, commit: str) -> None:
    edits, head, wanted = Edits(node), _commit("HEAD"), _names("ls-tree", "-r", commit)
    old, edited, changed = set(), set(), wanted
    if head:
        old, changed = _names("ls-tree", "-r", head), _names("diff", "--no-renames", head, commit)
        edited = _names("-c", "core.fileMode=false", "diff", "--no-renames", "--ignore-submodules", head)
    spared = {path for path in edited - changed if edits.stand_at(path)}
    spared |= {
        path for path in changed if (path in edited or path not in old) and edits.outrank_code_at(path)
    }
    if edited - spared:  # Setup may have made these edits.
        forget_setups(node)
    if spared:
        _git("update-ref", "--no-deref", "HEAD", commit)
        _git("reset", "-q")
        for path in changed - wanted - spared:
            with contextlib.suppress(FileNotFoundError, IsADirectoryError):
                os.unlink(path)
        _git("checkout-index", "-fu", "-z", "--stdin", paths=((changed | edited) & wanted) - spared)
    else:
        _git("checkout", "-q", "--force", "--detach", commit)
    _git("submodule", "-q", "update", "--init", "--recursive")


def _commit(name: str) -> str:
    asked = ["git", "rev-parse", "-q", "--verify", name + "^{commit}"]
    return subprocess.run(asked, stdout=subprocess.PIPE, text=True).stdout.strip()


def _names(*arguments: str) -> set[str]:
    return set(_git(*arguments[:-1], "-z", "--name-only", arguments[-1]).split("\0")[:-1])


def _git(*arguments: str, paths: Iterable[str] = ()) -> str:
    listed = os.fsencode("".join(path + "\0" for path in paths))
    return os.fsdecode(subprocess.check_output(["git", *arguments], input=listed))
