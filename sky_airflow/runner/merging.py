"""The files of several ranks as one tree. Runs on workers and on nodes."""

from __future__ import annotations

from typing import Collection, Dict, List, Mapping, Tuple

from .manifest import parents_of

#: For each rank, the paths that it puts at the top of the tree and those that it puts in its own folder.
Shares = Dict[int, Tuple[List[str], List[str]]]


def rank_folder(rank: int) -> str:
    return f"rank-{rank}/"


def merge(
    contents: Mapping[int, Mapping[str, object]],
    apart: bool = False,
    yielding: Mapping[int, Collection[str]] | None = None,
) -> Shares:
    """Equal files go once. Where ranks differ, the lowest keeps the name. A single file has the path "".

    A rank's `yielding` files are copies that it was given, which a newer one on another rank replaces.
    """
    if apart:
        return {rank: ([], list(own)) for rank, own in contents.items()}
    given = {rank: set((yielding or {}).get(rank, ())) for rank in contents}
    written = {path for rank, own in contents.items() for path in own.keys() - given[rank]}
    tree: dict[str, object] = {}
    shares: Shares = {}
    for rank, own in sorted(contents.items()):
        folders = parents_of(tree) | {""} if tree else set()
        shares[rank] = top, aside = [], []
        for path, content in own.items():
            if path in written and path in given[rank]:
                continue
            if path in tree:
                aside += [path] * (tree[path] != content)
            elif tree and (path in folders or "" in tree or not tree.keys().isdisjoint(parents_of([path]))):
                aside.append(path)
            else:
                top.append(path)
        tree.update((path, own[path]) for path in top)
    # A rank's own folder may be in use already, as when a job starts from an earlier save.
    while clashes := {
        rank_folder(rank) + path: contents[rank][path]
        for rank, (_, aside) in shares.items()
        for path in aside
        if rank_folder(rank) + path in tree
    }:
        for top, aside in shares.values():
            aside += [path for path in top if path in written and clashes.get(path, tree[path]) != tree[path]]
            top[:] = [path for path in top if path not in clashes]
        tree = {path: content for path, content in tree.items() if path not in clashes}
    return shares
