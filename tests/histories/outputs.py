"""The oracle for promise 5: which bytes must still exist, and when nothing is left to keep.

Where the promise leaves a choice, a file is neither owed nor held against the cluster that keeps it.
"""

from dataclasses import dataclass, field

from tests.histories.disks import Disk, contents_under
from tests.histories.plans import Save
from tests.histories.scripts import Script

LOST = "the only copy of a declared output was destroyed"
UNPROVEN = "a disk was deleted although no save had proved anything"
FOREIGN = "a save delivered another run's bytes"
KEPT = "a cluster was kept with nothing left to save"


@dataclass(eq=False)
class Copy:
    """One file on one disk."""

    content: str
    disk: Disk
    rank: int
    path: str
    #: None for a file that came with the code.
    writer: Script | None
    #: The script that put it where it is.
    mover: Script | None
    #: The runs whose jobs have had it in their working folder.
    users: set = field(default_factory=set)
    #: No script has deleted or overwritten it.
    present: bool = True
    #: It has been at a destination, or it went when nothing stood against that.
    released: bool = False
    #: The path from which it was last saved.
    saved_from: str | None = None
    #: Its run has been over at some time, so a later run may have been given its folder.
    left_behind: bool = False


@dataclass(eq=False)
class Claim:
    """A save that is declared for a script that ran."""

    script: Script
    task: str
    #: As it was written when the script ran.
    save: Save
    #: Since the script, the save has passed and taken some file.
    proven: bool = False
    #: The script was recovered, or something acted while a branch waived the save.
    given_up: bool = False
    #: A teardown has run under the present waiver.
    waiver_seen: bool = False
    fetched: bool = False

    @property
    def run(self):
        return self.script.run

    def is_in_doubt(self):
        """The job's model may lie under any name."""
        follows = self.run.plan.precedes(self.script.task, self.task)
        return self.script.succeeded and follows and not (self.proven or self.save.missing_ok)


class Outputs:
    def __init__(self, destinations):
        self._destinations = destinations
        self.copies, self.claims = [], []
        #: The scripts that had failed when reap_after last passed.
        self._expired = set()

    def began(self, script, notes):
        plan = script.run.plan
        declared = [task for task in plan.saves if not plan.precedes(task, script.task)]
        self.claims += [Claim(script, task, plan.saves[task]) for task in declared]
        for rank, each in notes.items():
            disk = script.disks[rank]
            known = {copy.content: copy for copy in self.copies if copy.disk is disk and copy.present}
            before, after = (
                {text: path for path, text in files.items()} for files in (each.before, each.after)
            )
            for content, path in {**before, **after}.items():
                if not (copy := known.get(content)):
                    writer = None if content in before else script
                    self.copies.append(copy := Copy(content, disk, rank, path, writer, writer))
                copy.users.add(script.run)
                is_own = bool(copy.writer) and copy.writer.run is script.run
                if content not in after:
                    copy.present, copy.released = False, copy.released or is_own
                elif path != copy.path:
                    copy.path, copy.mover = path, script

    def recovered(self, script):
        for copy in self.copies:
            copy.released |= copy.mover is script
        for claim in self.claims:
            claim.given_up |= claim.script is script

    def run_ended(self, run):
        for copy in self.copies:
            copy.left_behind |= bool(copy.writer) and copy.writer.run is run

    def days_passed(self, scripts):
        self._expired |= {script for script in scripts if not (script.succeeded or script.is_alive())}

    def acted(self, teardown_of=None):
        """A task or a command may have noticed what branches chose. Only a teardown of their DAG must."""
        for claim in self.claims:
            is_waived = claim.run.waives(claim.task)
            claim.given_up |= is_waived
            claim.waiver_seen = is_waived and (claim.waiver_seen or claim.run.dag_id == teardown_of)

    def files_for(self, run, task):
        save = run.plan.saves[task]
        return [copy for copy in self._lying_for(run) if save.takes(copy.rank, copy.path)]

    def saved(self, run, task, delivered, passed):
        files = self.files_for(run, task)
        for copy in files if passed else ():
            copy.saved_from = copy.path if copy.content in delivered else copy.saved_from
        for claim in self.claims:
            if claim.run is run and claim.task == task and passed and files:
                claim.proven = not claim.script.is_alive()
        inherited = {copy.content for copy in self.copies if copy.left_behind and run in copy.users}
        for copy in self.copies:
            if copy.writer and copy.writer.run is not run and copy.content in delivered - inherited:
                yield FOREIGN, f"{task} of {run.run_id} delivered {copy.content} of {copy.writer.run.run_id}"

    def fetched(self):
        for claim in self.claims:
            claim.fetched = True
            claim.proven |= bool(self.files_for(claim.run, claim.task))
        for copy in self.copies:
            copy.saved_from = copy.path

    def losses(self, disks):
        delivered = contents_under(self._destinations)
        for copy in self.copies:
            copy.released |= copy.content in delivered
        claims = [claim for claim in self.claims if not claim.given_up]
        owed = [copy for copy in self.copies if any(self._owes(claim, copy) for claim in claims)]
        for copy in self.copies:  # What went while it was free to go is owed to no later claim.
            copy.released |= copy not in owed and not (copy.present and copy.disk.exists)
        on_disks = set().union(*(contents_under(disk.home) for disk in disks)) if owed else set()
        for copy in owed:
            if copy.content not in on_disks:
                yield LOST, f"{copy.path} ({copy.content}) of {copy.writer.run.run_id} on {copy.disk} is gone"
        for claim in claims:
            for rank, disk in claim.script.disks.items() if claim.is_in_doubt() and not claim.fetched else ():
                if claim.save.covers(rank) and not (disk.exists or disk.taken):
                    yield UNPROVEN, f"{disk} is gone, and {claim.task} of {claim.run.run_id} took nothing"

    def excuse_keeping(self):
        return any(self._excuses(claim) for claim in self.claims if not claim.waiver_seen)

    def _excuses(self, claim):
        script, save, left = claim.script, claim.save, [disk.exists for disk in claim.script.disks.values()]
        # The nodes that are left may all have seen it succeed.
        may_have_succeeded = script.succeeded or script.interrupted or not all(left)
        has_unsaved = any(copy.saved_from != copy.path for copy in self.files_for(claim.run, claim.task))
        proved_nothing = may_have_succeeded and not (claim.proven or save.missing_ok)
        source_unknown = save.form == "template" and not (claim.proven or claim.fetched)
        # No script may have seen the old model that a cleared task sent again.
        sent_again = claim.run.plan.ships_model and claim.run.clear_number and not claim.fetched
        return any(left) and (has_unsaved or proved_nothing or source_unknown or sent_again)

    def _owes(self, claim, copy):
        if copy.released or copy.disk.taken or not copy.writer or copy.writer.run is not claim.run:
            return False
        if copy.writer is claim.script and claim.is_in_doubt() and claim.save.covers(copy.rank):
            return True
        is_declared = copy.disk in claim.script.disks.values() and claim.save.takes(copy.rank, copy.path)
        return is_declared and copy.mover not in self._expired

    def _lying_for(self, run):
        return [copy for copy in self.copies if copy.present and copy.disk.exists and run in copy.users]
