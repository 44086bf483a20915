"""The operations that make a place one end of a copy, by name. A worker calls them directly."""

from __future__ import annotations

import os
from typing import Any, Callable

from . import activity, manifest, receive
from .node import NodeFolder, make_room

OPERATIONS: dict[str, Callable[..., Any]] = {
    "scan": manifest.scan_matching,
    "pack_files": manifest.pack_files,
    "pack_chunk": manifest.pack_chunk,
    "survey": receive.survey,
    "receive_at_once": receive.receive_at_once,
    "plan": receive.plan,
    "stage_files": receive.stage_files,
    "stage_chunk": receive.stage_chunk,
    "commit": receive.commit,
    "abandon": receive.abandon,
    "is_folder": lambda root: os.path.isdir(root),
}


def on_node(node: NodeFolder, step: str, root: str, **arguments: Any) -> Any:
    if arguments.get("receipt"):
        from .edits import Edits

        arguments.update(receipt=str(node.section("mirrors") / arguments["receipt"]), edits=Edits(node))
    if step == "plan":
        make_room(node.resolve(root))
    with activity.busy():
        return OPERATIONS[step](node.resolve(root), **arguments)
