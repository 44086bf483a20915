"""Serves one connection from a worker or a triggerer. Jobs do not depend on it."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
import threading
import time
from typing import Any

from . import wire
from .node import NodeFolder

_writing = threading.Lock()
_frames = os.fdopen(os.dup(1), "wb")


def main() -> None:
    for stream in (1, 2):  # A stray warning would land among the frames.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    _send(wire.HELLO)
    threading.Thread(target=_beat, daemon=True).start()
    with contextlib.suppress(EOFError):
        while True:
            request, blob = wire.decode(sys.stdin.buffer.read)
            threading.Thread(target=_serve, args=(request, blob), daemon=True).start()
    os._exit(0)


def _serve(request: dict[str, Any], blob: bytes) -> None:
    answer: dict[str, Any] = {"id": request["id"]}
    arguments = {**request["arguments"], "blob": blob} if request["has_blob"] else request["arguments"]
    blob = b""
    try:
        # An operation is named module.function, and loaded when first used to keep start-up short.
        module, function = request["operation"].split(".")
        operation = getattr(importlib.import_module("." + module, __package__), function)
        value = operation(NodeFolder(request["node"]), **arguments)
        answer["value"], blob = value if isinstance(value, wire.Reply) else (value, b"")
    except wire.Refusal as refusal:
        answer.update(error=str(refusal), kind=refusal.kind)
    except Exception as error:
        message = str(error) if isinstance(error, OSError) else f"{request['operation']} raised {error!r}"
        answer.update(error=f"On {os.uname().nodename}: {message}", kind="node")
    _send(wire.encode(answer, blob))


def _beat() -> None:
    """Silence then means a dead connection, however quiet the job is."""
    while True:
        time.sleep(wire.HEARTBEAT_S)
        _send(wire.encode({}))


def _send(frame: bytes) -> None:
    with _writing:
        try:
            _frames.write(frame)
            _frames.flush()
        except OSError:
            os._exit(0)
