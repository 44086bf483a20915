"""A real OpenSSH server on loopback, with keys and a home folder of its own."""

import contextlib
import json
import os
import pwd
import shutil
import socket
import subprocess
from pathlib import Path

import psutil
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, PublicFormat

from tests.rig.waiting import wait_until

TOOLS = Path(__file__).resolve().parents[2] / ".tools" / "bin"


class Sshd:
    """Logs in the current user. `options` are sshd_config keywords, such as `MaxStartups=2`."""

    def __init__(self, folder, **options):
        self.folder = Path(folder).resolve()
        self.home = self.folder / "home"
        self.home.mkdir(parents=True, exist_ok=True)
        self.user = pwd.getpwuid(os.getuid()).pw_name
        self.port = free_port()
        self.log_file = self.folder / "sshd.log"
        self.key_file = self.folder / "client_key"
        (self.folder / "authorized_keys").write_text(write_key(self.key_file) + "\n")
        self.private_key = self.key_file.read_text()
        self.host_key = write_key(self.folder / "host_key")
        self._options = options
        self._process = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exc_info):
        self.stop()

    def connection(self, port=None, **extra):
        """The value of an AIRFLOW_CONN_* variable. Pass a proxy's `port` to go through it."""
        return json.dumps(
            {
                "conn_type": "ssh",
                "host": "127.0.0.1",
                "port": port or self.port,
                "login": self.user,
                "extra": {"private_key": self.private_key, "host_key": self.host_key, **extra},
            }
        )

    def start(self):
        sshd = find_sshd()
        if os.getuid() == 0:
            # Root's sshd needs this empty folder, which only the system service creates.
            os.makedirs("/run/sshd", mode=0o755, exist_ok=True)
        config = self.folder / "sshd_config"
        config.write_text("".join(f"{name} {value}\n" for name, value in self._config().items()))
        self.log_file.write_text("")
        command = [sshd, "-D", "-f", config, "-E", self.log_file]
        self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
        wait_until(self._listening, what="sshd to listen")

    def stop(self):
        """Stop listening and drop open connections. What they started in the background runs on."""
        if self._process is None:
            return
        with contextlib.suppress(psutil.NoSuchProcess):
            for child in psutil.Process(self._process.pid).children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    if child.name().startswith("sshd"):
                        child.kill()
        self._process.kill()
        self._process.wait()
        self._process = None

    def change_host_key(self):
        """Come back on the same port as a stranger. Connections made up earlier keep the old key."""
        self.stop()
        self.host_key = write_key(self.folder / "host_key")
        self.start()

    def _config(self):
        return {
            # Newer servers lock out an address that fails to log in; older ones refuse the keyword.
            **({"PerSourcePenalties": "no"} if knows_keyword("PerSourcePenalties") else {}),
            "ListenAddress": f"127.0.0.1:{self.port}",
            "HostKey": f'"{self.folder}/host_key"',
            "AuthorizedKeysFile": f'"{self.folder}/authorized_keys"',
            "PidFile": "none",
            "StrictModes": "no",  # The keys lie below a world-writable temporary folder.
            "PasswordAuthentication": "no",
            "KbdInteractiveAuthentication": "no",
            "AcceptEnv": "LANG LC_*",  # As on Debian and Ubuntu.
            "PermitUserRC": "no",
            # sshd takes both HOME and the first folder from the password file.
            "SetEnv": f'"HOME={self.home}"',
            "ForceCommand": 'cd && eval "$SSH_ORIGINAL_COMMAND"',
            **self._options,
        }

    def _listening(self):
        assert self._process.poll() is None, f"sshd did not start: {self.log_file.read_text()}"
        return "Server listening" in self.log_file.read_text()


def find_sshd():
    path = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin", str(TOOLS)])
    sshd = shutil.which("sshd", path=path)
    assert sshd, f"These tests need OpenSSH's sshd on PATH, in /usr/sbin or in {TOOLS}"
    return os.path.abspath(sshd)


def knows_keyword(keyword):
    check = [find_sshd(), "-t", "-f", os.devnull, "-o", f"{keyword}=no"]
    return b"Bad configuration option" not in subprocess.run(check, capture_output=True).stderr


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def write_key(path):
    """Write a new private key and return its public half."""
    key = Ed25519PrivateKey.generate()
    path.touch(mode=0o600)
    path.write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption()))
    return key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH).decode()
