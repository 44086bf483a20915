"""SSH between the nodes of a cluster, with a key that belongs to it."""

from __future__ import annotations

import getpass
import os
import shlex
import shutil
from pathlib import Path
from typing import Any

from . import files, watchdog
from .node import NodeFolder
from .processes import GUEST_MARKER

_LOCAL_SSH = """given=("$@")
skip_options() {
  while [[ $1 == -* ]]; do [[ $1 == -[BbcDEeFIiJLlmOoPpQRSWw] ]] && shift; shift; done
  rest=("$@")
}
skip_options "$@"
case ${rest[0]#*@} in
CASES
  *) exec REAL "${given[@]}" ;;
esac
skip_options "${rest[@]:1}"
cd "$home" && HOME=$home exec bash -c "${rest[*]}"
"""


def describe(node: NodeFolder) -> dict[str, Any]:
    """How to log in here, and a lasting random seed. The head's seed gives the cluster's key."""
    record = node.section("ssh") / "seed.json"
    with files.locked(node.path / "lock"):
        if not files.load(record):
            files.save(record, {"seed": os.urandom(32).hex()})
    port = os.environ.get("SSH_CONNECTION", "22").split()[-1]
    return {**files.load(record), "user": getpass.getuser(), "port": int(port), "home": str(Path.home())}


def introduce(node: NodeFolder, private_key: str, public_key: str, peers: list[dict[str, Any]]) -> None:
    """`peers` has each rank's ip, port, user and host_keys."""
    folder = node.section("ssh")
    (folder / "key").touch(mode=0o600)
    (folder / "key").write_text(private_key)
    (folder / "known_hosts").write_text(
        "".join(f"node-{rank} {key}\n" for rank, peer in enumerate(peers) for key in peer["host_keys"])
    )
    (folder / "config").write_text(
        "".join(
            f"Host {peer['ip']} node-{rank}\n  HostName {peer['ip']}\n  Port {peer['port']}\n"
            f"  User {peer['user']}\n  HostKeyAlias node-{rank}\n  IdentitiesOnly yes\n"
            f"  SendEnv {GUEST_MARKER}\n"
            f'  IdentityFile "{folder}/key"\n  UserKnownHostsFile "{folder}/known_hosts"\n'
            for rank, peer in enumerate(peers)
        )
    )
    (folder / "config").chmod(0o600)
    _keep_lines(node, "authorized_keys", "peer", [public_key])
    if node.record["dedicated"]:
        _keep_lines(node, "config", "peers", [f'Include "{folder}/config"'])
    else:  # On a shared host, only this cluster's jobs are to use its key.
        includes = [f'"{folder}/config"', "~/.ssh/config", "/etc/ssh/ssh_config"]
        (folder / "whole_config").write_text("".join(f"Include {path}\n" for path in includes))
        for name, program in filter(
            lambda pair: pair[1], ((name, shutil.which(name)) for name in ("ssh", "scp"))
        ):
            _wrap(node, name, f'exec {program} -F {shlex.quote(str(folder / "whole_config"))} "$@"\n')
    if os.access(watchdog.PEERS, os.W_OK):
        watchdog.PEERS.write_text("\n".join(peer["ip"] for peer in peers if peer["ip"] != node.record["ip"]))


def introduce_locally(node: NodeFolder, homes: list[list[str]]) -> None:
    """Local nodes have no sshd, so their `ssh` runs a command in a peer's home, given each one's address."""
    cases = "".join(
        f"  {ip}|node-{rank}) home={shlex.quote(home)} ;;\n" for rank, (ip, home) in enumerate(homes)
    )
    _wrap(node, "ssh", _LOCAL_SSH.replace("CASES\n", cases).replace("REAL", shutil.which("ssh") or "false"))


def telling(rank: int, folder: str, job_id: str, order: str) -> list[str]:
    """The command that leaves an order for a job's supervisor on another node."""
    path = shlex.quote(f".sky_airflow/clusters/{folder}/jobs/{job_id}/{order}")
    return ["ssh", "-oBatchMode=yes", "-oConnectTimeout=10", f"node-{rank}", f"touch ~/{path}"]


def authorize(node: NodeFolder, keys: list[str]) -> None:
    _keep_lines(node, "authorized_keys", "person", keys)


def revoke(node: NodeFolder) -> None:
    if (node.path / "ssh").exists():
        for purpose in ("peer", "person"):
            _keep_lines(node, "authorized_keys", purpose, [])


def _wrap(node: NodeFolder, name: str, script: str) -> None:
    """Jobs find these programs first."""
    program = node.section("ssh") / "bin" / name
    program.parent.mkdir(exist_ok=True)
    program.write_text("#!/usr/bin/env bash\n" + script)
    program.chmod(0o700)


def _keep_lines(node: NodeFolder, name: str, purpose: str, lines: list[str]) -> None:
    """Make `lines` this cluster's only lines for a purpose in ~/.ssh/`name`, and leave all others."""
    path, mark = (Path.home() / ".ssh" / name).resolve(), os.fsencode(f" #sky-airflow:{node.name}:{purpose}")
    path.parent.mkdir(mode=0o700, exist_ok=True)
    node.section("ssh")
    with files.locked(node.path.parent.parent / "ssh.lock"):
        before = path.read_bytes() if path.exists() else b""
        others = [line for line in before.splitlines(keepends=True) if not line.rstrip().endswith(mark)]
        after = b"".join([*(line.encode() + mark + b"\n" for line in lines), *others])
        if after != before:
            draft = path.with_name(f"{name}.sky-airflow")
            draft.touch(mode=0o600)
            draft.write_bytes(after)
            os.replace(draft, path)
