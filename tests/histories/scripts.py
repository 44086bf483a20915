"""One start of a job: what its script does, and the notes that each rank keeps outside its node."""

import contextlib
import shlex
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import psutil

from tests.histories.plans import pick

PATHS = {"out/a.pt": 5, "out/b.pt": 3, "out/c.bin": 2, "tmp/a.pt": 1, "logs/d.bin": 1}

# Nearly all of it is built into bash, since starting programs is most of what a history costs.
_SCRIPT = """
rank=$SKYPILOT_NODE_RANK; cd -P .
note() {{ echo "$*" >> {notes}/$rank; }}
look() {{ for path in {{out,tmp,logs}}/*; do [ -f $path ] && note $1 $path $(< $path); done; }}
code() {{ note code $(< version); note home_code $(< ~/sky_workdir/version); }}
room() {{ [ -d ${{1%/*}} ] || mkdir ${{1%/*}}; }}
nap() {{ read -t 0.01 <> {folder}/silence; }}
note began $PPID $$ $PWD; code; look before
{actions}
look after; : > {notes}/$rank.ready
for other in {ranks}; do until [ -e {notes}/$other.ready ] || [ ! -e {notes} ]; do nap; done; done
while [ -e {notes}/hold ]; do nap; done
code; echo '{{"folder": "out"}}' > "$SKY_RESULT"
[ $rank != {failing} ] || exit 1
note succeeded
"""


class Processes(NamedTuple):
    """In the order in which to kill them, so that the runner records nothing."""

    runner: psutil.Process
    shell: psutil.Process


@dataclass
class Notes:
    """What one rank saw. Files are given as {path: content}."""

    folder: str
    before: dict[str, str]
    after: dict[str, str]
    #: The code's version when it began and when it ended, read here and through ~/sky_workdir.
    code: list[str]
    home_code: list[str]
    succeeded: bool
    pids: list[int]


@dataclass(eq=False)
class Script:
    number: int
    run: object
    task: str
    num_nodes: int
    folder: object
    #: Each is a verb, its paths, and the ranks that do it.
    actions: list[tuple[str, tuple[str, ...], tuple[int, ...]]]
    failing: int | None
    #: It waits, with its files written, until it is let go.
    holds: bool
    #: Once it has begun: each rank's disk, and the processes that may still be there.
    disks: dict[int, object] = field(default_factory=dict)
    processes: dict[int, Processes] = field(default_factory=dict)
    succeeded: bool = False
    #: It lost a machine while it ran.
    interrupted: bool = False
    #: The try that started it, and whether that has seen it end.
    try_number: int = 0
    watched: bool = False

    @property
    def name(self):
        return f"script{self.number:03}"

    @property
    def notes_folder(self):
        return self.folder / str(self.number)

    def write(self, path):
        self.notes_folder.mkdir()
        if self.holds:
            (self.notes_folder / "hold").touch()
        text = _SCRIPT.format(
            folder=shlex.quote(str(self.folder)),
            notes=shlex.quote(str(self.notes_folder)),
            actions="\n".join(map(self._line, range(len(self.actions)))),
            ranks=" ".join(map(str, range(self.num_nodes))),
            failing=self.failing,
        )
        path.unlink(missing_ok=True)
        path.write_text(text)

    def is_ready(self):
        return all((self.notes_folder / f"{rank}.ready").exists() for rank in range(self.num_nodes))

    def let_go(self):
        (self.notes_folder / "hold").unlink(missing_ok=True)

    def notes(self):
        """By rank, for those that have done their writing."""
        ready = [rank for rank in range(self.num_nodes) if (self.notes_folder / f"{rank}.ready").exists()]
        return {rank: _read(self.notes_folder / str(rank)) for rank in ready}

    def follow(self, rank, pids):
        with contextlib.suppress(psutil.NoSuchProcess):
            if self.holds:
                self.processes[rank] = Processes(*map(psutil.Process, pids))

    def is_alive(self):
        return any(_is_alive(processes.shell) for processes in self.processes.values())

    def is_over(self):
        """Its runners too have recorded its end, and left."""
        return not any(_is_alive(processes.runner) for processes in self.processes.values())

    def is_awaited(self):
        ti = self.run.instances[self.task]
        return not self.watched and (ti.state, ti.try_number) == ("deferred", self.try_number)

    def _line(self, index):
        verb, paths, ranks = self.actions[index]
        # All contents have one length, so that a comparison of sizes proves nothing.
        stem = f"{self.name}-write{index}"
        command = {
            "write": f"room {paths[0]}; echo {stem}-rank$rank > {paths[0]}",
            "write equal": f"room {paths[0]}; echo {stem}-equal > {paths[0]}",
            "move": f"[ -f {paths[0]} ] && room {paths[-1]} && mv {paths[0]} {paths[-1]}",
            "delete": f"rm -rf {paths[0]}",
            "make folder": f"room {paths[0]}/",
        }[verb]
        return f"case $rank in {'|'.join(map(str, ranks))}) {command} ;; esac"

    def __str__(self):
        def shown(verb, paths, ranks):
            where = f" on {','.join(map(str, ranks))}" * (len(ranks) < self.num_nodes)
            return f"{verb} {' to '.join(paths)}{where}"

        parts = [shown(*action) for action in self.actions] + ["hold"] * self.holds
        parts += [] if self.failing is None else [f"fail on {self.failing}"]
        return f"{self.name}: {'; '.join(parts) or 'nothing'}"


def draw_actions(dice, num_nodes, task):
    first = {"write": 14, "write equal": 3, "make folder": 1}
    later = {"write": 4, "write equal": 1, "move": 3, "delete": 2}
    count = pick(dice, {0: 1, 1: 5, 2: 5, 3: 3} if task == "train" else {0: 2, 1: 4, 2: 1})
    actions = []
    for index in range(count):
        verb = pick(dice, first if task == "train" and not index else later)
        path = pick(dice, PATHS)
        paths = {
            "move": (path, dice.choice([other for other in PATHS if other != path])),
            "delete": (dice.choice([path, "out"]),),
            "make folder": ("out",),
        }.get(verb, (path,))
        everywhere = verb == "write equal" or dice.random() < 0.6
        actions.append((verb, paths, tuple(range(num_nodes)) if everywhere else (dice.randrange(num_nodes),)))
    return actions


def _read(path):
    lines = defaultdict(list)
    for line in path.read_text().splitlines():
        word, _, rest = line.partition(" ")
        lines[word].append(rest)
    *pids, folder = lines["began"][0].split(" ", 2)
    before, after = (dict(rest.split() for rest in lines[word]) for word in ("before", "after"))
    succeeded = bool(lines["succeeded"])
    return Notes(folder, before, after, lines["code"], lines["home_code"], succeeded, list(map(int, pids)))


def _is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
