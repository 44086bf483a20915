"""Which phases a Task needs, and which of them must wait for which."""

import logging
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from sky_airflow.spec import address
from sky_airflow.spec.address import absolute, is_within
from sky_airflow.spec.errors import InputError
from sky_airflow.spec.resources import Resources, is_template
from sky_airflow.spec.storage import SCHEMES, Storage
from sky_airflow.spec.support import check_supported
from sky_airflow.spec.task import Task

log = logging.getLogger(__name__)

_CLOUD_BOUND = ("instance_type", "image_id", "subnet", "security_group", "identity")


@dataclass(frozen=True)
class Step:
    """A phase between provision and teardown."""

    name: str
    kind: Literal["setup", "sync", "run"]
    #: As its operator takes them.
    arguments: dict[str, Any]
    after: list[str] = field(default_factory=list)


def hardware_of(task: Task, infra: str | None) -> list[Resources]:
    """The alternatives that can be had, moved to `infra` if it is given."""
    usable, refusals = [], []
    for wanted in task.resources:
        if infra:
            moved = wanted.cloud and not is_template(infra) and wanted.cloud != Resources(infra).cloud
            # A container is refused, not dropped: the job would run without what it holds.
            dropped = [
                key
                for key in _CLOUD_BOUND
                if moved and key in wanted.given and "docker:" not in str(wanted.given[key])
            ]
            if dropped:
                log.warning("On %s, %s of %s does not apply.", infra, " and ".join(dropped), wanted.cloud)
            wanted = wanted.copy(infra=infra, **dict.fromkeys(dropped))
        try:
            check_supported(wanted)
            usable.append(wanted)
        except InputError as refusal:
            hint = " To run it elsewhere unchanged, pass infra." * str(refusal).startswith("The infra")
            refusals.append(f"{_label(task)}: {refusal}{hint}")
    if not usable:
        raise InputError("\n".join(dict.fromkeys(refusals)))
    for reason in dict.fromkeys(refusals):
        log.warning("Passing over an alternative. %s", reason)
    return list(dict.fromkeys(usable))


def steps_of(task: Task, dag_folder: Path) -> list[Step]:
    """Each step comes after those that it waits for."""
    workdir = task.workdir
    if workdir is not None and not isinstance(workdir, Mapping):
        workdir = _local_path(task, workdir, dag_folder)
    mounts = {
        path: _source(task, source, dag_folder)
        for path, source in sorted(task.file_mounts.items(), key=lambda item: absolute(item[0]))
    }
    shell = {"envs": dict(task.envs), "secrets": dict(task.secrets)}
    steps: list[Step] = []
    # Mounts that land inside the working folder go on top of it.
    if workdir and any(is_within(path, ".") or is_within(".", path) for path in mounts):
        steps.append(Step("workdir", "setup", {"workdir": workdir, "secrets": shell["secrets"]}))
    sent_early, names = bool(steps), dict[str, str]()
    for path, source in mounts.items():
        stem = "mount_" + (re.sub(r"[^A-Za-z0-9]+", "_", path).strip("_")[-40:] or "root")
        name = next(
            name
            for n in range(1, len(mounts) + 2)
            if (name := stem + f"_{n}" * (n > 1)) not in names.values()
        )
        after = [names[outer] for outer in names if is_within(path, outer)]
        after += ["workdir"] * (sent_early and (is_within(path, ".") or is_within(".", path)))
        # A task file has no way to say missing_ok, and may well mount a folder that is empty.
        optional = {"missing_ok": True} if _is_empty_folder(source) else {}
        steps.append(Step(name, "sync", {"source": source, "destination": path, **optional}, after))
        names[path] = name
    if task.setup or task.post_setup or (workdir and not task.run and not sent_early):
        # Sending the folder again would undo the mounts on top of it.
        folder = None if sent_early else workdir
        arguments = {"workdir": folder, "command": task.setup, "post_setup": task.post_setup, **shell}
        steps.append(Step("setup", "setup", arguments, [step.name for step in steps]))
        sent_early = True
    if task.run:
        arguments = {"workdir": None if sent_early else workdir, "command": task.run, **shell}
        steps.append(Step("run", "run", arguments, [step.name for step in steps]))
    return steps


def _is_empty_folder(source: str | Storage) -> bool:
    path = (
        Path(source.removeprefix("file://"))
        if isinstance(source, str) and source.startswith("file://")
        else None
    )
    return bool(path and path.is_dir() and not any(each.is_file() for each in path.rglob("*")))


def _source(task: Task, source: Any, dag_folder: Path) -> str | Storage:
    if not isinstance(source, Storage):
        text = str(source)
        return _checked(task, text) if "://" in text else f"file://{_local_path(task, text, dag_folder)}"
    if source.store and source.store not in SCHEMES and not is_template(source.store):
        raise InputError(f"{_label(task)}: the store {source.store!r} is not supported. Use s3 or gcs.")
    if source.is_address:
        _checked(task, str(source.source))
    elif isinstance(source.source, tuple):
        return replace(source, source=tuple(_local_path(task, path, dag_folder) for path in source.source))
    elif source.source:
        return replace(source, source=_local_path(task, source.source, dag_folder))
    return source


def _checked(task: Task, text: str) -> str:
    if not is_template(text):
        address.parse(text, f"A source in {_label(task)}", Path())
    return text


def _local_path(task: Task, path: Any, dag_folder: Path) -> str:
    """A task file's path starts at that file or, if it exists only there, at the DAG's folder."""
    text = os.path.expanduser(str(path).removeprefix("file://"))
    if os.path.isabs(text) or not task.file:
        return text
    beside_file, beside_dag = task.file.parent / text, dag_folder / text
    chosen, where = (
        (beside_dag, "since there is none beside the file")
        if beside_dag.exists() and not beside_file.exists()
        else (beside_file, "beside the file")
    )
    log.info("%s: %s is %s, %s.", task.file.name, text, chosen, where)
    return str(chosen)


def _label(task: Task) -> str:
    return str(task.file or f"the task {task.name or ''}".strip())
