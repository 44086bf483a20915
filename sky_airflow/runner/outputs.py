"""What this node knows about the outputs that its jobs declared. The worker judges all nodes at once."""

from __future__ import annotations

import contextlib
import json
import math
import time
from typing import Any

from . import activity, contents, files, saving, surroundings, workspaces
from .contents import TICK_S
from .job import FINAL_STATES, Job
from .jobs import every_job
from .leftovers import Leftovers, started_jobs, without_printed
from .manifest import digest
from .node import NodeFolder


def report(node: NodeFolder) -> dict[str, Any]:
    """A row for each output of each job that has started, and the snapshots that this node has published."""
    rows, evidence = [], _Evidence(node)
    with activity.busy():
        for job in evidence.started:
            released = _released(job)
            declared = [output for output in job.spec.get("outputs", []) if output["sync"] not in released]
            state = job.state() if declared else {}
            rows += [evidence.about(job, state, output) for output in declared]
    published = [name for save in evidence.saves for name in save.get("published", [])]
    return {"outputs": rows, "published": published}


def release(node: NodeFolder, outputs: list[list[str]]) -> None:
    """These pairs of a job and a sync need no proof from now on."""
    for job_id, sync in outputs:
        job = Job(node.section("jobs") / job_id)
        with contextlib.suppress(OSError):  # The job ran elsewhere, or the disk is full.
            files.save(job.path / "released.json", {"syncs": sorted({*_released(job), sync})})


def note_fetched(node: NodeFolder, place: dict[str, Any]) -> None:
    with contextlib.suppress(OSError), workspaces.changing(node) as record:  # The disk may be full.
        record["fetched"] = [*(each for each in record.get("fetched", []) if each != place), place]


def fetched(node: NodeFolder) -> dict[str, list[dict[str, Any]]]:
    """By workspace, the places that a person has fetched since its run took it."""
    records = {each.workspace: workspaces.read(each) for each in workspaces.every_workspace(node)}
    return {name: record["fetched"] for name, record in records.items() if record.get("fetched")}


def _released(job: Job) -> list[str]:
    return files.load(job.path / "released.json").get("syncs", [])


class _Evidence:
    def __init__(self, node: NodeFolder) -> None:
        self._node, self.saves, self.started = node, saving.every_save(node), started_jobs(node)
        self._saved = contents.saved(node)
        # A save that a later try knows as optional has been made so for the earlier ones too.
        declared = (output for job in every_job(node) for output in job.spec.get("outputs", []))
        self._optional = {output["sync"] for output in declared if output.get("optional")}
        self._compared: dict[str, dict[str, Any]] = {}
        self._leftovers: dict[tuple[str, str], Leftovers] = {}

    def about(self, job: Job, state: dict[str, Any], output: dict[str, Any]) -> dict[str, Any]:
        """`places` are where files lie. `confirmed` says that a save has found the output since the job."""
        node, ended = self._node.at(job.spec.get("workspace", "")), state.get("ended", math.inf)
        saves, all_began = self._saves_for(output)
        expected = output.get("expected", "ever")
        in_time = all(save["done"] and (expected != "after" or save["began"] >= ended) for save in saves)
        confirmed = all_began and in_time
        # What a sync took for its source counts for more than what a job could guess of a template.
        sources = [source for source in saves + [output] * (not all_began) if source["path"]]
        is_known = all_began or bool(output["path"] and output.get("exact", True))
        places, covered = [], is_known
        if job.spec.get("rank") and not output["all_nodes"]:  # Given up. Only how the job ended here counts.
            covered = False
        elif state["state"] in FINAL_STATES:
            sources += [] if is_known else surroundings.places(node, output["path"], state["started"])
            places = [self._compare(node, source, "expected" not in output) for source in sources]
            covered = is_known and all(place["files"] and place["saved_at"] >= ended for place in places)
        if "expected" not in output and not confirmed:
            confirmed = _saved_by_first_release(node, output, ended)
            places = places if is_known or not confirmed else []
        leftovers = self._leftovers_for(node, output)
        began = leftovers.began or state["started"] - TICK_S
        return {
            **{key: output.get(key) for key in ("sync", "task", "path", "item")},
            **{key: state.get(key) for key in ("state", "exit_code", "started", "ended", "standby")},
            "job": job.path.name,
            "owner": job.spec.get("owner") or {},
            "workspace": node.workspace,
            "expected": bool(expected) and not (output["sync"] in self._optional and is_known),
            "confirmed": confirmed or covered,
            # A plain save refuses such files by itself. A periodic one cannot tell before its job has ended.
            "left_over": bool(output.get("interval"))
            and all(leftovers.are_all_at(place["where"], place["patterns"]) for place in places),
            "sought": [source["path"] for source in sources if "since" not in source],
            "places": [
                {**place, "is_new": place["newest"] >= began}
                for place in places
                if place["files"] and (expected or "since" not in place)
            ],
        }

    def _leftovers_for(self, node: NodeFolder, output: dict[str, Any]) -> Leftovers:
        key = node.workspace, output["sync"]
        if key not in self._leftovers:
            self._leftovers[key] = Leftovers(node, output, self.started)
        return self._leftovers[key]

    def _saves_for(self, output: dict[str, Any]) -> tuple[list[dict[str, Any]], bool]:
        """Also whether every instance of a mapped sync that is meant for this job has begun."""
        saves = [save for save in self.saves if save["sync"] == output["sync"]]
        if output.get("item") is not None:
            saves = [save for save in saves if save["item"] == output["item"]]
            return saves, bool(saves)
        items = max(saves, key=lambda save: save["began"])["items"] if saves else 1
        saves = [save for save in saves if save["item"] < items]
        return saves, len(saves) >= items

    def _compare(self, node: NodeFolder, source: dict[str, Any], by_date_too: bool) -> dict[str, Any]:
        place = {"path": source["path"], "patterns": source.get("patterns")}
        place.update({"since": source["since"]} if "since" in source else {})
        key = json.dumps([node.workspace, place, by_date_too])
        if key not in self._compared:
            where = node.resolve(place["path"])
            self._compared[key] = {
                **place,
                "where": where,
                "inside": f"{where}/".startswith(
                    f"{node.workspace_path if node.workspace else node.workdir}/"
                ),
                **self._count(node, place, by_date_too and _date_of_first_release(node, source)),
            }
        return self._compared[key]

    def _count(self, node: NodeFolder, place: dict[str, Any], saved_until: float) -> dict[str, Any]:
        try:
            folder, entries = contents.files_at(node.resolve(place["path"]), place["patterns"])
        except OSError:  # A folder that we may not read may hold anything.
            return {"files": 1, "unsaved": 1, "saved_at": 0, "awaits": [], "newest": time.time()}
        entries = {
            name: entry for name, entry in entries.items() if entry.changed_ns > place.get("since", 0) * 1e9
        }
        open_ = {
            name: entry for name, entry in entries.items() if entry.changed_ns > (saved_until - TICK_S) * 1e9
        }
        rows = {name: self._saved.get(folder.path(name), [None]) for name in open_}
        alike = {name: entry for name, entry in open_.items() if rows[name][0] == entry.size}
        equal = [
            rows[name] for name, now in contents.digests(node, folder, alike).items() if now == rows[name][1]
        ]
        unsaved, work = len(open_) - len(equal), without_printed(place, entries)
        return {
            "files": len(entries),
            "newest": max((entry.changed_ns for entry in work.values()), default=0) / 1e9,
            "unsaved": unsaved,
            "saved_at": 0 if unsaved else min((row[2] for row in equal), default=saved_until),
            "awaits": sorted({row[3] for row in equal if row[3]}),
        }


def _date_of_first_release(node: NodeFolder, source: dict[str, Any]) -> float:
    """Release 0.1 noted only when it had saved a path."""
    name = digest(json.dumps([node.resolve(source["path"]), source.get("patterns")], sort_keys=True).encode())
    return files.load(node.path / "saved" / name).get("since", 0)


def _saved_by_first_release(node: NodeFolder, output: dict[str, Any], ended: float) -> bool:
    if output["path"]:
        return _date_of_first_release(node, output) > 0
    return any(files.load(path).get("since", 0) >= ended for path in (node.path / "saved").glob("[!.]*"))
