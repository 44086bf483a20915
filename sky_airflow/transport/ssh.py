"""A node behind sshd. The host key is always checked, and one connection serves all commands."""

import contextlib
import functools
import io
import logging
import os
import re
import shlex
import socket
import subprocess
import threading
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import paramiko
from paramiko.common import OPEN_FAILED_CONNECT_FAILED

from sky_airflow.runner.wire import HEARTBEAT_S
from sky_airflow.spec.errors import Disconnected, InputError, LoginRefused, Unreachable, WrongHostKey
from sky_airflow.transport import known_hosts
from sky_airflow.transport.endpoint import Stream

SILENCE_LIMIT_S = 4 * HEARTBEAT_S
_WINDOW_BYTES = 64 << 20
_PACKET_BYTES = 32 << 10
_FAST_CIPHERS = ("aes128-gcm@openssh.com", "aes256-gcm@openssh.com")

# paramiko logs a traceback for every dropped connection; we say what matters ourselves.
_LOG_CHANNEL = "sky_airflow.paramiko"
logging.getLogger(_LOG_CHANNEL).setLevel(logging.CRITICAL)


@dataclass(frozen=True)
class SshEndpoint:
    host: str
    port: int = 22
    user: str | None = None
    #: In the form `ssh-ed25519 AAAA...`. With none, `known_hosts` must have the host.
    host_keys: tuple[str, ...] = ()
    known_hosts: str = "~/.ssh/known_hosts"
    private_key: str | None = field(default=None, repr=False)
    key_file: str | None = None
    passphrase: str | None = field(default=None, repr=False)
    password: str | None = field(default=None, repr=False)
    jump: "SshEndpoint | None" = None
    proxy_command: str | None = field(default=None, repr=False)
    timeout_s: float = 10
    #: How the other nodes reach it, if not at the address that we arrive at.
    internal_ip: str | None = field(default=None, compare=False)
    #: Where these settings come from, for messages.
    origin: str = field(default="its connection", compare=False)

    @property
    def label(self) -> str:
        return f"{self.host}:{self.port}"

    def ssh_arguments(self) -> list[str]:
        hops, hop = list[str](), self.jump
        while hop:
            hops, hop = [f"{hop.user + '@' if hop.user else ''}{hop.host}:{hop.port}", *hops], hop.jump
        port = ["-p", str(self.port)] * (self.port != 22)
        return [
            *["-J", ",".join(hops)] * bool(hops),
            *port,
            f"{self.user + '@' if self.user else ''}{self.host}",
        ]

    @property
    def proxy_line(self) -> str:
        """The proxy command, with its tokens filled in."""
        values = {"%h": self.host, "%p": str(self.port), "%r": self.user or ""}
        return re.sub("%[hpr]", lambda token: shlex.quote(values[token[0]]), self.proxy_command or "")

    def trusted_keys(self) -> list[str]:
        if self.host_keys:
            return [known_hosts.checked(key, self.origin) for key in self.host_keys]
        return known_hosts.look_up(self.known_hosts, self.host, self.port)

    def start(self, command: str) -> Stream:
        connection = _connections[self]
        transport = connection.acquire(self)
        try:
            channel = transport.open_session(window_size=_WINDOW_BYTES, timeout=SILENCE_LIMIT_S)
            channel.settimeout(SILENCE_LIMIT_S)
            channel.set_combine_stderr(True)
            # exec_command has no timeout of its own.
            watchdog = threading.Timer(SILENCE_LIMIT_S, transport.close)
            watchdog.daemon = True
            watchdog.start()
            try:
                channel.exec_command(command)
            finally:
                watchdog.cancel()
        except (paramiko.SSHException, EOFError, OSError) as error:
            if not isinstance(error, paramiko.ChannelException):
                transport.close()
            connection.release()
            raise Disconnected(f"{self.label} did not start a command: {error}") from None

        def receive() -> bytes:
            try:
                return channel.recv(1 << 22)
            except TimeoutError:
                transport.close()
                return b""

        def send(data: bytes) -> None:
            # sendall would copy what is left after every packet.
            for start in range(0, len(data), 4 * _PACKET_BYTES):
                channel.sendall(data[start : start + 4 * _PACKET_BYTES])

        def close() -> None:
            with contextlib.suppress(EOFError, OSError):
                channel.close()
            connection.release()

        return Stream(receive, send, close)

    @contextlib.contextmanager
    def tunnel(self, address: tuple[str, int]) -> Iterator[paramiko.Channel]:
        """A TCP connection that the host makes for us. Raises ChannelException if it cannot."""
        connection = _connections[self]
        transport = connection.acquire(self)
        try:
            try:
                channel = transport.open_channel("direct-tcpip", address, ("", 0), timeout=SILENCE_LIMIT_S)
            except paramiko.ChannelException:
                raise
            except (paramiko.SSHException, EOFError, OSError) as error:
                # Of several refusals at once, paramiko reports only one as such.
                if transport.is_active() and "timeout" not in str(error).lower():
                    raise paramiko.ChannelException(OPEN_FAILED_CONNECT_FAILED, str(error)) from None
                transport.close()
                raise Disconnected(f"{self.label} dropped the connection ({error}).") from None
            try:
                yield channel
            finally:
                with contextlib.suppress(EOFError, OSError):
                    channel.close()
        finally:
            connection.release()


class _Connection:
    """Open for as long as something uses it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._transport: paramiko.Transport | None = None
        self._route = contextlib.ExitStack()

    def acquire(self, endpoint: SshEndpoint) -> paramiko.Transport:
        with self._lock:
            if not (self._transport and self._transport.is_active()):
                self._route.close()
                with contextlib.ExitStack() as route:
                    self._transport = _log_in(endpoint, _reach(endpoint, route), route)
                    self._route = route.pop_all()
            self._users += 1
            return self._transport

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._route.close()


_connections: defaultdict[SshEndpoint, _Connection] = defaultdict(_Connection)


def _reach(endpoint: SshEndpoint, route: contextlib.ExitStack) -> Any:
    """A socket, or something like one, that leads to the host's sshd."""
    address = (endpoint.host, endpoint.port)
    try:
        if endpoint.jump:
            jump = _connections[endpoint.jump]
            transport = jump.acquire(endpoint.jump)
            route.callback(jump.release)
            try:
                return transport.open_channel(
                    "direct-tcpip", address, ("", 0), _WINDOW_BYTES, timeout=endpoint.timeout_s
                )
            except paramiko.ChannelException:
                raise
            except paramiko.SSHException:
                transport.close()  # It may have gone silent, and would never be replaced.
                raise
        if endpoint.proxy_command:
            return _proxy(endpoint.proxy_line, route)
        direct = route.enter_context(socket.create_connection(address, timeout=endpoint.timeout_s))
        direct.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return direct
    except (OSError, EOFError, paramiko.SSHException) as error:
        raise Unreachable(f"{endpoint.label} cannot be reached ({error}). Check {endpoint.origin}.") from None


def _proxy(command: str, route: contextlib.ExitStack) -> socket.socket:
    # paramiko's own ProxyCommand spins when the command exits and never reaps it.
    ours, theirs = socket.socketpair()
    with theirs:
        proxy = subprocess.Popen(
            ["sh", "-c", f"exec {command}"], stdin=theirs.fileno(), stdout=theirs.fileno()
        )
    route.callback(proxy.wait)
    route.callback(proxy.kill)
    return route.enter_context(ours)


def _log_in(endpoint: SshEndpoint, sock: Any, route: contextlib.ExitStack) -> paramiko.Transport:
    client = route.enter_context(paramiko.SSHClient())
    client.set_log_channel(_LOG_CHANNEL)
    trusted = endpoint.trusted_keys()
    # The client is given no keys, so that every host comes before this policy.
    client.set_missing_host_key_policy(_OnlyTrusted(endpoint, trusted))
    key_file = endpoint.key_file and os.path.expanduser(endpoint.key_file)
    if key_file and not os.access(key_file, os.R_OK):
        raise InputError(f"The key file {key_file}, named by {endpoint.origin}, cannot be read here.")
    has_credentials = bool(endpoint.private_key or key_file or endpoint.password)
    try:
        client.connect(
            endpoint.host,
            endpoint.port,
            endpoint.user,
            endpoint.password,
            pkey=_read_key(endpoint),
            key_filename=key_file,
            passphrase=endpoint.passphrase,
            allow_agent=not has_credentials,
            look_for_keys=not has_credentials,
            sock=sock,
            timeout=2 * endpoint.timeout_s,
            banner_timeout=endpoint.timeout_s,
            transport_factory=functools.partial(_transport, trusted),
        )
    except (paramiko.SSHException, EOFError, OSError) as error:
        # A login that was cut short raises the same errors as one that was turned down.
        transport = client.get_transport()
        alive = transport and transport.is_active() and transport.initial_kex_done
        if alive and "timeout" not in str(error).lower():
            raise LoginRefused(
                f"{endpoint.label} refused the login of {endpoint.user} ({error}). "
                f"Check the user and the key in {endpoint.origin}."
            ) from None
        raise Disconnected(f"{endpoint.label} dropped the connection ({error or 'no answer'}).") from None
    transport = client.get_transport()
    assert transport
    transport.set_keepalive(30)
    sock.settimeout(1)  # paramiko's thread would wake ten times a second, for every idle host.
    return transport


class _OnlyTrusted(paramiko.MissingHostKeyPolicy):
    def __init__(self, endpoint: SshEndpoint, trusted: list[str]) -> None:
        self.endpoint, self.trusted = endpoint, trusted

    def missing_host_key(self, client: paramiko.SSHClient, hostname: str, key: paramiko.PKey) -> None:
        shown, label, origin = known_hosts.as_text(key), self.endpoint.label, self.endpoint.origin
        if not self.trusted:
            raise WrongHostKey(
                f"The host key of {label} is not known. It shows {key.fingerprint}. "
                f'If that is right, add this to the extras of {origin}: "host_key": "{shown}"'
            )
        if shown not in self.trusted:
            raise WrongHostKey(
                f"The host key of {label} has changed, to {key.fingerprint}. If the machine was "
                f"reinstalled, update host_key in {origin}; "
                "if not, someone may be intercepting the connection."
            )


def _read_key(endpoint: SshEndpoint) -> paramiko.PKey | None:
    if not endpoint.private_key:
        return None
    for kind in (paramiko.Ed25519Key, paramiko.ECDSAKey, paramiko.RSAKey):
        with contextlib.suppress(paramiko.SSHException, ValueError, IndexError):
            return kind.from_private_key(io.StringIO(endpoint.private_key), endpoint.passphrase)
    raise InputError(f"private_key in {endpoint.origin} is not a key, or its passphrase is wrong or missing.")


def _transport(trusted: list[str], sock: Any, **options: Any) -> paramiko.Transport:
    transport = paramiko.Transport(sock, **options)
    security = transport.get_security_options()
    security.ciphers = sorted(security.ciphers, key=lambda cipher: cipher not in _FAST_CIPHERS)
    kinds = {key.split()[0] for key in trusted}
    kinds |= {"rsa-sha2-512", "rsa-sha2-256"} if "ssh-rsa" in kinds else set()
    security.key_types = sorted(security.key_types, key=lambda kind: kind not in kinds)
    return transport
