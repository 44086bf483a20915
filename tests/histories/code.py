"""The oracle for promise 4: which version of its working folder each job may read."""

from dataclasses import dataclass, field

WRONG_CODE = "a job read code that is not its run's"
WRONG_HOME = "~/sky_workdir was not the job's working folder"


@dataclass
class _Pin:
    """The versions that a run, or a task for its retries, is held to, and the disks that got them."""

    versions: set[int] = field(default_factory=set)
    disks: set = field(default_factory=set)


class Code:
    def __init__(self):
        #: The newest version of each DAG's working folder.
        self.today = {}
        #: By run, and by run and task.
        self._pins = {}

    def label(self, dag_id):
        return f"{dag_id}:{self.today[dag_id]}"

    def sending(self, run, disks, arrived):
        """A task with a `workdir` has had a turn. One that failed may or may not have sent it."""
        pin = self._pins.setdefault(run, _Pin())
        if not pin.disks or run.clear_number:
            pin.versions.add(self.today[run.dag_id])
            pin.disks = set(disks) if arrived else pin.disks

    def cleared(self, run, task_ids):
        for task_id in task_ids:
            self._pins.pop((run, task_id), None)

    def began(self, script, notes, is_first_try, has_company):
        """`has_company` says that another job of the run was under way, whose code must not change."""
        run, disks = script.run, set(script.disks.values())
        today, own = self.today[run.dag_id], self._pins.get((run, script.task))
        pin = own or self._pins.setdefault(run, _Pin())
        allowed = set(pin.versions)
        if run.clear_number and not own:
            # A try that started no script may still have sent the code of its day.
            oldest = today if is_first_try and not has_company else min(allowed, default=today)
            allowed = set(range(oldest, today + 1))
        elif pin.disks != disks:
            allowed = set(range(min(allowed, default=today), today + 1))
        labels = {f"{run.dag_id}:{version}": version for version in allowed}
        read = {each.code[0] for each in notes.values()}
        if len(read) > 1 or not read <= labels.keys():
            yield (
                WRONG_CODE,
                f"{script.task} of {run.run_id} read {sorted(read)}, not one of {sorted(labels)}",
            )
        versions = {labels[label] for label in read if label in labels} or allowed
        self._pins[run], self._pins[run, script.task] = _Pin(set(versions), disks), _Pin(versions, disks)

    def went_on(self, script, notes):
        for rank, each in notes.items():
            who = f"rank {rank} of {script.task} of {script.run.run_id}"
            if len(set(each.code)) > 1:
                yield WRONG_CODE, f"the code changed under {who}: {each.code}"
            if any(here != home for here, home in zip(each.code, each.home_code, strict=False)):
                yield WRONG_HOME, f"{who} read {each.code} in its folder and {each.home_code} there"
