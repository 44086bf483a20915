"""What really lies on the nodes' disks and at the destinations."""

import os
from dataclasses import dataclass
from pathlib import Path

_LABEL = ".disk-label"


@dataclass(eq=False)
class Disk:
    number: int
    home: Path
    exists: bool = True
    #: The cloud took it. That is nobody's fault.
    taken: bool = False

    def __str__(self):
        return f"disk {self.number}"


class Disks:
    """A local node's folder comes back under the same name, so each is labelled when it is first seen."""

    def __init__(self, folder):
        self._folder, self.all = folder, []

    @property
    def existing(self):
        return [disk for disk in self.all if disk.exists]

    def survey(self):
        for disk in self.existing:
            disk.exists = (disk.home / _LABEL).exists()
        for home in sorted(self._folder.glob("*/node-*")):
            if not (home / _LABEL).exists():
                (home / _LABEL).touch()
                self.all.append(Disk(len(self.all), home))

    def holding(self, path):
        return next(disk for disk in reversed(self.all) if Path(path).is_relative_to(disk.home))


def contents_under(folder):
    """Of all the files that a script may have written, wherever they have been put."""
    return {
        Path(parent, name).read_text().strip()
        for parent, _, names in os.walk(folder)
        for name in names
        if name.endswith((".pt", ".bin"))
    }
