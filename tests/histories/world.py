"""The things that can happen in a history. Each is told in its story and shown to the oracle."""

import itertools
import os
from dataclasses import replace

from tests.histories import dags, deployment, failures
from tests.histories.code import Code
from tests.histories.disks import Disks, contents_under
from tests.histories.machines import Hall
from tests.histories.outputs import KEPT, Outputs
from tests.histories.scheduler import DagRun
from tests.histories.scripts import Script, draw_actions
from tests.histories.story import shortened
from tests.histories.task_instance import FINISHED
from tests.rig.processes import kill
from tests.rig.waiting import wait_until

_NOT_ON_THE_CLUSTER = ("check", "provision_ready", "teardown_result")


class Run(DagRun):
    def __init__(self, plan, setting, folder, all_runs):
        #: `passes` is what the task `check` last decided.
        self.plan, self.passes = plan, True
        super().__init__(dags.build(self, setting, folder), f"run{len(all_runs) + 1}", all_runs)

    def waives(self, task_id):
        chose = self.plan.check in ("branch", "short circuit") and self.instances["check"].state == "success"
        return chose and not self.passes and self.plan.precedes("check", task_id)


class World:
    def __init__(self, folder, setting, dice, story):
        self.folder, self.setting, self.dice, self.story = folder, setting, dice, story
        self.hall = Hall(folder / "nodes", setting.backend == "disk stays", self._halt)
        self.disks, self.code, self.outputs = Disks(folder / "nodes"), Code(), Outputs(folder / "saved")
        self.runs, self.scripts = [], []
        self._numbers, self._preempted = itertools.count(), False
        (folder / "scripts").mkdir()
        os.mkfifo(folder / "scripts" / "silence")

    def live_scripts(self):
        return [script for script in self.scripts if script.is_alive()]

    def is_held_up(self, ti):
        """Whether it has deferred until another task's job ends, which that will not do by itself."""
        wait = "JobWait" if ti.task_id == "teardown" else "FolderWait"
        return ti.state == "deferred" and ti.deferral.trigger.kind.endswith(wait) and self.live_scripts()

    def unfinished_runs(self):
        return [run for run in self.runs if run.state == "running"]

    def start_run(self, plan):
        if not dags.HAS_MISSING_OK:
            saves = {task: replace(save, missing_ok=False) for task, save in plan.saves.items()}
            plan = replace(plan, saves=saves)
        if plan.dag_id not in self.code.today:
            self._write_project(plan, 1)
        kind = "overlapping" if self.unfinished_runs() else "later" if self.runs else "first"
        self.runs.append(run := Run(plan, self.setting, self.folder, self.runs))
        self.story.tell(f"run: {kind}", f"{run.run_id} of {plan.dag_id} starts: {plan}")

    def edit(self, plan):
        self._write_project(plan, self.code.today[plan.dag_id] + 1)
        self.story.tell("edit", f"the code becomes {self.code.label(plan.dag_id)}")

    def advance(self, run, ti):
        task_id = ti.task_id
        if task_id in run.plan.jobs:
            self._advance_job(run, ti)
        else:
            self._advance_other(run, ti)
        if task_id in run.plan.saves:
            delivered = contents_under(dags.destination(self.folder, run.run_id, task_id))
            self.story.note(self.outputs.saved(run, task_id, delivered, ti.state == "success"))
        if not self._preempted and self.disks.existing == self.disks.all:
            self.story.note(failures.needless(run, ti, self.scripts, self.outputs))
        if task_id not in _NOT_ON_THE_CLUSTER:
            self.outputs.acted(teardown_of=run.dag_id if task_id == "teardown" else None)
        self._judge()
        if task_id == "teardown" and ti.state in FINISHED and self.unfinished_runs() in ([], [run]):
            self._expect_removal("teardown")

    def let_go(self, script):
        script.let_go()
        wait_until(script.is_over, interval=0.005, what=f"the end of {script}")
        self.story.tell("job ends unwatched", f"{script.name} runs to its end")
        self._judge()

    def mend(self, run):
        run.plan = replace(run.plan, saves={task: save.mended() for task, save in run.plan.saves.items()})
        run.dag = dags.build(run, self.setting, self.folder)
        self.story.tell("save mended", f"the saves of {run.run_id} are mended")

    def clear(self, run, task_id, downstream):
        self.code.cleared(run, run.clear(task_id, downstream, wipe_store=self.dice.random() < 0.5))
        line = f"{task_id} of {run.run_id} is cleared{' with downstream' * downstream}"
        self.story.tell(f"clear: {task_id}", line)
        self._judge()

    def time_out(self, run, kill):
        run.time_out(kill)
        self.story.tell("dagrun_timeout", f"{run.run_id} times out{' with no triggerer' * (not kill)}")
        self._judge()

    def mark_failed(self, run):
        run.mark_failed()
        self.story.tell("marked failed", f"{run.run_id} is marked failed")
        self._judge()

    def preempt(self, machine):
        disk = self.disks.holding(self.hall.homes[machine.id])
        kind = f"preemption {'in' if self.live_scripts() else 'outside'} a job: {self.setting.backend}"
        for script in self.scripts:
            script.interrupted |= script.is_awaited() and disk in script.disks.values()
        self.hall.preempt(machine.id)
        disk.taken, self._preempted = not self.hall.disks_stay, True
        self.story.tell(kind, f"{machine.id}, with {disk}, is preempted")
        self._judge()

    def power_off(self):
        for machine in self.hall.running():
            self.hall.power_off(machine.id)
        self.story.tell("idle power-off", "the idle machines power off")

    def reap(self, days_later):
        was_off = self.setting.backend != "local" and not self.hall.running()
        if days_later:
            self.outputs.days_passed(self.scripts)
        self._command("reap", days_later=days_later)
        # It cannot ask machines that are off, so it knows only what tasks have seen.
        knows_all = not self._preempted and all(script.watched for script in self.scripts)
        if days_later and was_off and knows_all and not self.unfinished_runs():
            self._expect_removal("the reaper")

    def down(self):
        self._command("down", self._cluster_id())
        if not self.unfinished_runs():
            self._expect_removal("down")

    def fetch(self):
        self._command("fetch", self._cluster_id(), f"file://{self.folder}/saved/fetched/")
        self.outputs.fetched()

    def close(self):
        for script in self.scripts:
            kill([process for processes in script.processes.values() for process in processes])

    def _advance_other(self, run, ti):
        if ti.task_id == "check":
            run.passes = self.dice.random() < 0.35
        run.advance(ti, lambda: self.is_held_up(ti))
        self.disks.survey()
        if ti.task_id in run.plan.senders:
            self.code.sending(run, self.disks.existing, arrived=ti.state == "success")
        if ti.task_id not in ("provision_ready", "teardown_result"):
            self.story.tell_turn(run, ti, None, self.disks.existing)

    def _advance_job(self, run, ti):
        """A script that the task has been waiting for goes on. Whatever starts in this turn is a new one."""
        awaited = [
            old for old in self.scripts if old.is_awaited() and (old.run, old.task) == (run, ti.task_id)
        ]
        for old in awaited:
            if not old.interrupted:
                old.let_go()
        has_company = any(other.run is run and other.task != ti.task_id for other in self.live_scripts())
        state_before, script = ti.state, self._draw_script(run, ti)
        script.write(dags.script_path(self.folder, run.run_id, ti.task_id))
        run.advance(ti, lambda: (script.holds and script.is_ready()) or self.is_held_up(ti))
        self.disks.survey()
        notes = script.notes()
        script.try_number, script.watched = ti.try_number, ti.state != "deferred"
        self.story.tell_turn(run, ti, script if notes else None, self.disks.existing)
        if ti.task_id in run.plan.senders:
            self.code.sending(run, self.disks.existing, arrived=bool(notes))
        for old in awaited:
            old.watched = True
        # This task has started again on other machines, and any other that still waits is about to.
        for old in self.scripts:
            if old.interrupted and ((old.run, old.task) == (run, ti.task_id) or old.is_awaited()):
                self.outputs.recovered(old)
        if notes:
            self.scripts.append(script)
            for rank, each in notes.items():
                script.disks[rank] = self.disks.holding(each.folder)
                script.follow(rank, each.pids)
            self.outputs.began(script, notes)
            self.story.note(self.code.began(script, notes, state_before is None, has_company))
            if awaited or state_before == "up_for_retry":
                self.story.tally["job: recovered" if awaited else "job: retried"] += 1

    def _draw_script(self, run, ti):
        dice, count = self.dice, self.setting.num_nodes
        return Script(
            next(self._numbers),
            run,
            ti.task_id,
            count,
            self.folder / "scripts",
            draw_actions(dice, count, ti.task_id),
            failing=dice.randrange(count) if dice.random() < (0.35 if run.plan.retries else 0.15) else None,
            holds=self.setting.deferrable and dice.random() < 0.6,
        )

    def _halt(self, home):
        for script in self.live_scripts():
            for rank, disk in script.disks.items():
                if disk.exists and disk.home == home:
                    script.interrupted = True
                    kill(script.processes.pop(rank, []))

    def _write_project(self, plan, version):
        self.code.today[plan.dag_id] = version
        project = dags.project(self.folder, plan.dag_id)
        project.mkdir(parents=True, exist_ok=True)
        (project / "version").write_text(f"{self.code.label(plan.dag_id)}\n")
        if plan.ships_model and version == 1:
            (project / "out").mkdir()
            (project / "out" / "a.pt").write_text("shipped-with-the-code.\n")

    def _cluster_id(self):
        return self.disks.existing[0].home.parent.name

    def _command(self, name, *arguments, days_later=False):
        result = deployment.command(self.setting, name, *arguments, days_later=days_later)
        self.disks.survey()
        outcome = "kept" if self.disks.existing else "removed"
        if name == "fetch":
            outcome = "failed" if result.exit_code else "copied"
        kind = f"{name}{' after reap_after' * days_later}: {outcome}"
        self.story.tell(kind, f"{kind}. {shortened(result.stderr)}")
        self.outputs.acted()
        self._judge()

    def _judge(self):
        self.disks.survey()
        for script in self.scripts:
            if not script.is_alive():
                wait_until(script.is_over, interval=0.005, what=f"the end of {script}")
            notes = script.notes()
            script.succeeded = sum(each.succeeded for each in notes.values()) == script.num_nodes
            self.story.note(self.code.went_on(script, notes))
        for run in self.runs:
            if all(ti.state in FINISHED for name, ti in run.instances.items() if name != "teardown_result"):
                self.outputs.run_ended(run)
        self.story.note(self.outputs.losses(self.disks.existing))

    def _expect_removal(self, who):
        if self.disks.existing and not (self.live_scripts() or self.outputs.excuse_keeping()):
            self.story.note([(KEPT, f"{who} left {', '.join(map(str, self.disks.existing))}")])
