"""The DAGs that histories run, as plain values."""

import itertools
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

#: For each way to write a save: its arguments, and the paths that it takes.
FORMS = {
    "folder": ({"source": "out"}, "out/*"),
    "from home": ({"source": "~/sky_workdir/out"}, "out/*"),
    "file": ({"source": "out/a.pt"}, "out/a.pt"),
    "glob": ({"source": "out/*.pt"}, "out/*.pt"),
    "include": ({"source": "out", "include": "*.pt"}, "out/*.pt"),
    "template": ({"source": "{{ ti.xcom_pull(task_ids='train')['result']['folder'] }}"}, "out/*"),
    "typo": ({"source": "otu"}, "otu/*"),
    "no match": ({"source": "out", "include": "*.onnx"}, "out/*.onnx"),
    "logs": ({"source": "logs"}, "logs/*"),
}
_FORM_WEIGHTS = {**dict.fromkeys(FORMS, 1), "folder": 8, "glob": 2, "template": 2, "typo": 1.5, "logs": 0}


@dataclass(frozen=True)
class Save:
    form: str
    all_nodes: bool | None = None
    missing_ok: bool = False
    #: Its destination cannot be written.
    blocked: bool = False
    trigger_rule: str = "all_success"

    def covers(self, rank):
        return rank == 0 or self.all_nodes is not False

    def takes(self, rank, path):
        return self.covers(rank) and fnmatchcase(path, FORMS[self.form][1])

    def mended(self):
        return replace(self, form="folder" if self.form in ("typo", "no match") else self.form, blocked=False)

    def __str__(self):
        notes = [f"all_nodes={self.all_nodes}"] * (self.all_nodes is not None)
        notes += ["missing_ok"] * self.missing_ok + ["blocked"] * self.blocked
        return ", ".join([self.form, *notes, *["all_done"] * (self.trigger_rule == "all_done")])


@dataclass(frozen=True)
class Plan:
    dag_id: str
    #: Each lists tasks in the order in which they run. Provision and teardown come round them.
    chains: tuple[tuple[str, ...], ...]
    saves: dict[str, Save]
    #: The tasks that have a `workdir`.
    senders: tuple[str, ...]
    #: What the task `check` is: a branch, a short circuit, or a task that may skip itself or fail.
    check: str | None
    tears_down: bool
    retries: int
    #: The working folder comes with an old out/a.pt.
    ships_model: bool

    @property
    def tasks(self):
        return list(dict.fromkeys(task for chain in self.chains for task in chain))

    @property
    def jobs(self):
        return [task for task in self.tasks if task in ("train", "evaluate")]

    def precedes(self, first, second):
        pairs = [pair for chain in self.chains for pair in itertools.pairwise(chain)]
        return any(up == first and (down == second or self.precedes(down, second)) for up, down in pairs)

    def __str__(self):
        def shown(task):
            notes = [self.saves.get(task), task == "check" and self.check, task in self.senders and "workdir"]
            return task + "".join(f"({note})" for note in notes if note)

        notes = [f"retries={self.retries}", "teardown" if self.tears_down else "no teardown"]
        notes += ["ships out/a.pt"] * self.ships_model
        return "; ".join([*(" >> ".join(map(shown, chain)) for chain in self.chains), *notes])


@dataclass(frozen=True)
class Setting:
    """What all the runs of a history share. They have one cluster."""

    #: `local`, or a cloud on which a preempted machine's `disk stays` or its `disk goes`.
    backend: str
    num_nodes: int
    named: bool
    deferrable: bool

    def __str__(self):
        kind = "named cluster" if self.named else "cluster of its own"
        return f"{kind}, {self.num_nodes} node(s), {self.backend}, deferrable={self.deferrable}"


def pick(dice, weights):
    return dice.choices(list(weights), list(weights.values()))[0]


def draw_setting(dice):
    return Setting(
        backend=pick(dice, {"local": 1, "disk stays": 3, "disk goes": 2}),
        num_nodes=pick(dice, {1: 12, 2: 6, 3: 1}),
        named=dice.random() < 0.45,
        deferrable=dice.random() < 0.6,
    )


def draw_plan(dice, dag_id, setting):
    start = ["setup"] if dice.random() < 0.5 else []
    check = pick(dice, {None: 12, "branch": 2, "short circuit": 2, "skips itself": 1, "fails": 1})
    second = pick(dice, {None: 12, "before the save": 3, "after the save": 2, "beside": 3})
    saves = {} if dice.random() < 0.05 else {"save": _draw_save(dice, may_follow_failure=not check)}
    check = check if saves else None
    middle = ["check"] * bool(check) + ["evaluate"] * (second == "before the save")
    dice.shuffle(middle)
    chains = [(*start, "train", *middle, *saves, *["evaluate"] * (second == "after the save"))]
    if second == "beside":
        chains.append((*start, "evaluate", *(saves if not check and dice.random() < 0.6 else ())))
    if dice.random() < 0.1:
        saves["save_logs"] = Save("logs", missing_ok=dice.random() < 0.5)
        chains.append(("train", "save_logs"))
    senders = start or ["train"]
    if second and (dice.random() < 0.5 or (second == "beside" and not start)):
        senders = [*senders, "evaluate"]
    return Plan(
        dag_id,
        tuple(chains),
        saves,
        tuple(senders),
        check,
        tears_down=not setting.named or dice.random() < 0.6,
        retries=pick(dice, {0: 2, 1: 1}),
        ships_model=not setting.named and dice.random() < (0.5 if len(senders) > 1 else 0.05),
    )


def _draw_save(dice, may_follow_failure):
    form = pick(dice, _FORM_WEIGHTS)
    return Save(
        form,
        all_nodes=pick(dice, {None: 6, False: 1, True: 1}),
        missing_ok=form != "template" and dice.random() < 0.15,
        blocked=dice.random() < 0.12,
        trigger_rule="all_done" if may_follow_failure and dice.random() < 0.1 else "all_success",
    )
